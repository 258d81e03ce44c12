//! Loses the primary and a whole zone under load, again and again. Each time it promotes the
//! standby that `syncrepctl` picks, and counts the rows.
//!
//! Just before that, the other zones are cut off. A policy that went by the number of standbys
//! would go on acknowledging commits, which the doomed zone would then take with it.
//!
//! `SYNCREP_FAILOVER_ROUNDS` sets how often; by default three times.

use std::fs;

use fastrand::Rng;
use pg_syncrep_lab::{configuration, lab, local_sql, primary};
use syncrep_lab::{Lab, Load, Server, Signal, conninfo, conninfo_of_primary, free_port, until};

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
        cluster.fail_over(doomed_zone, round + 1);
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

    /// It refuses until the standbys that have just restarted can say how much they have.
    fn candidate(&self, timeline: u32) -> usize {
        let members =
            self.nodes[1..].iter().map(|it| format!("{}={}", it.name, conninfo(it.port, "ctl")));
        let options = [
            format!("--primary={}", self.primary().name),
            format!("--timeline={timeline}"),
            format!("--policy={}", POLICIES[0]),
            format!("--policy={}", POLICIES[1]),
        ];
        let arguments =
            Vec::from_iter(["candidate".into()].into_iter().chain(options).chain(members));
        let ask = || Some(syncrepctl::run(&arguments)).filter(|outcome| outcome.code == 0);
        let outcome = until("a standby is safe", ask).unwrap();
        self.nodes.iter().position(|it| it.name == outcome.stdout.trim_end()).unwrap()
    }

    fn fail_over(&mut self, lost_zone: &str, timeline: u32) {
        let chosen = self.candidate(timeline);
        self.lab.sql(&self.nodes[chosen], "SELECT pg_promote(); CHECKPOINT").unwrap();

        // The old primary and the lost zone are rebuilt, and so is a standby that could not yet say
        // how much it had, if that turns out to be more than the new primary began with.
        self.nodes.swap(0, chosen);
        let history = self
            .lab
            .path(&self.primary().name)
            .join(format!("pg_wal/{:08X}.history", timeline + 1));
        let history = fs::read_to_string(history).unwrap();
        let fork = history.lines().last().unwrap().split('\t').nth(1).unwrap();
        for node in 1..self.nodes.len() {
            let is_lost = node == chosen || self.nodes[node].name.starts_with(lost_zone);
            if is_lost || !self.can_follow(&self.nodes[node], timeline + 1, fork) {
                self.nodes[node].process.stop(Signal::QUIT).unwrap();
                fs::remove_dir_all(self.lab.path(&self.nodes[node].name)).unwrap();
                self.lab.copy(self.primary(), &self.nodes[node].name).unwrap();
                self.restart(node);
            }
        }
    }

    fn can_follow(&self, standby: &Server, timeline: u32, fork: &str) -> bool {
        let refusal =
            format!("new timeline {timeline} forked off current database system timeline");
        let has_crossed = format!(
            "SELECT received_tli = {timeline} AND pg_last_wal_replay_lsn() > '{fork}' FROM pg_stat_wal_receiver"
        );
        let outcome = || match self.lab.sql(standby, &has_crossed).unwrap().as_str() {
            "t" => Some(true),
            _ => standby.process.log().contains(&refusal).then_some(false),
        };
        until("the standby crosses to the new timeline, or cannot", outcome).unwrap()
    }
}
