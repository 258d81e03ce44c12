//! Loses the primary and a whole zone under load, again and again. Each time it promotes the standby
//! that the library picks, and counts the rows.
//!
//! Just before that, the other zones are cut off. A policy that went by the number of standbys would
//! go on acknowledging commits, which the doomed zone would then take with it.
//!
//! `SYNCREP_FAILOVER_ROUNDS` sets how often; by default three times.

use std::fs;

use fastrand::Rng;
use pg_syncrep_lab::{configuration, lab, local_sql, primary};
use syncrep::{Lsn, Policy, choose_promotion};
use syncrep_lab::{Lab, Load, Server, Signal, conninfo_of_primary, free_port};

/// The first letter is the zone. The primary is among them, and never connects.
const NAMES: [&str; 5] = ["a1", "a2", "b1", "b2", "c1"];
const POLICIES: [&str; 2] = [
    "ANY 2 (ANY 1 (a1, a2), ANY 1 (b1, b2), c1)",
    "ANY 2 (FIRST 1 (a2, a1), FIRST 1 (b1, b2), c1)",
];
const SMALL: &str = "wal_keep_size = 32MB\nmax_wal_size = 16MB\nshared_buffers = 8MB";

#[test]
fn every_acknowledged_commit_survives() {
    let rounds = std::env::var("SYNCREP_FAILOVER_ROUNDS").map_or(3, |it| it.parse().unwrap());
    let (lab, mut rng) = (lab().unwrap(), Rng::with_seed(17));
    let (mut cluster, load) = (Cluster::new(&lab), Load::default());
    for round in 0..rounds {
        let doomed_zone = rng.choice(["a", "b", "c"]).unwrap();
        cluster.run_until_the_primary_dies(&load, doomed_zone, &mut rng);
        cluster.fail_over(doomed_zone);
        assert_eq!(load.missing_from(&lab, cluster.primary()), [0; 0], "in round {round}");
    }
    println!("{} acknowledged commits survived {rounds} failovers", load.count());
}

struct Cluster<'a> {
    /// The primary first.
    nodes: Vec<Server>,
    ports: [u16; 5],
    lab: &'a Lab,
}

impl<'a> Cluster<'a> {
    fn new(lab: &'a Lab) -> Self {
        let primary = primary(lab, NAMES[0], 1, &(configuration(POLICIES[0]) + SMALL)).unwrap();
        local_sql(lab, &primary, Load::TABLE).unwrap();
        let mut ports = NAMES.map(|_| free_port().unwrap());
        ports[0] = primary.port;
        let mut cluster = Self { nodes: vec![primary], ports, lab };
        for (name, port) in NAMES.into_iter().zip(ports).skip(1) {
            lab.copy(cluster.primary(), name).unwrap();
            cluster.nodes.push(cluster.follow(name, port));
        }
        cluster
    }

    fn primary(&self) -> &Server {
        &self.nodes[0]
    }

    fn follow(&self, name: &str, port: u16) -> Server {
        let others: Vec<_> = self.ports.into_iter().filter(|&other| other != port).collect();
        let upstream = format!("primary_conninfo={}", conninfo_of_primary(&others, name));
        self.lab.start(name, port, &[&upstream, "wal_retrieve_retry_interval=100ms"]).unwrap()
    }

    fn restart(&mut self, node: usize) {
        self.nodes[node] = self.follow(&self.nodes[node].name, self.nodes[node].port);
    }

    fn run_until_the_primary_dies(&mut self, load: &Load, doomed_zone: &str, rng: &mut Rng) {
        let lab = self.lab;
        std::thread::scope(|scope| {
            // Moved in, so that a failure stops it before the writers are waited for.
            let mut primary = self.nodes.remove(0);
            let port = primary.port;
            (0..4).for_each(|_| drop(scope.spawn(move || load.write(port))));
            load.make_progress();
            let policy = rng.choice(POLICIES).unwrap();
            lab.sql(&primary, &format!("ALTER SYSTEM SET syncrep.policy = '{policy}'")).unwrap();
            lab.sql(&primary, "SELECT pg_reload_conf()").unwrap();
            load.make_progress();

            // One after another, so that they end at different places and the choice matters.
            let mut others: Vec<_> =
                self.nodes.iter_mut().filter(|it| !it.name.starts_with(doomed_zone)).collect();
            rng.shuffle(&mut others);
            others.iter_mut().for_each(|it| _ = it.process.stop(Signal::QUIT).unwrap());
            let has_stalled = "SELECT (SELECT sum(waiting) FROM syncrep.levels) = 4 AND NOT EXISTS \
                (SELECT FROM syncrep.standbys WHERE flush_lsn < pg_current_wal_flush_lsn())";
            lab.until_true(&primary, has_stalled).unwrap();
            primary.process.stop(Signal::QUIT).unwrap();
            self.nodes.insert(0, primary);
        });
        for node in 1..self.nodes.len() {
            if self.nodes[node].name.starts_with(doomed_zone) {
                self.nodes[node].process.stop(Signal::QUIT).unwrap();
            } else {
                self.restart(node);
            }
        }
    }

    /// Where a standby's WAL ends, once it has replayed all that is on its disk.
    fn final_position(&self, standby: &Server) -> Lsn {
        let settled = "SELECT wait_event = 'RecoveryRetrieveRetryInterval' FROM pg_stat_activity WHERE backend_type = 'startup'";
        self.lab.until_true(standby, settled).unwrap();
        let position = "SELECT greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn())";
        self.lab.sql(standby, position).unwrap().parse().unwrap()
    }

    fn fail_over(&mut self, lost_zone: &str) {
        let position =
            |it: &Server| (!it.name.starts_with(lost_zone)).then(|| self.final_position(it));
        let mut members: Vec<_> =
            self.nodes[1..].iter().map(|it| (it.name.clone(), position(it))).collect();
        // The old primary has confirmed nothing, which is the same as having no WAL.
        members.insert(0, (self.primary().name.clone(), Some(Lsn::ZERO)));
        let chosen =
            choose_promotion(&POLICIES.map(|it| it.parse::<Policy>().unwrap()), &members).unwrap();
        self.lab.sql(&self.nodes[chosen], "SELECT pg_promote(); CHECKPOINT").unwrap();

        // The old primary and the lost zone are rebuilt.
        self.nodes.swap(0, chosen);
        for node in
            (1..self.nodes.len()).filter(|&node| node == chosen || members[node].1.is_none())
        {
            fs::remove_dir_all(self.lab.path(&self.nodes[node].name)).unwrap();
            self.lab.copy(self.primary(), &self.nodes[node].name).unwrap();
            self.restart(node);
        }
        // Positions can be compared only on one timeline.
        let end = self.lab.sql(self.primary(), "SELECT pg_current_wal_flush_lsn()").unwrap();
        for standby in &self.nodes[1..] {
            self.lab
                .until_true(standby, &format!("SELECT pg_last_wal_replay_lsn() >= '{end}'"))
                .unwrap();
        }
    }
}
