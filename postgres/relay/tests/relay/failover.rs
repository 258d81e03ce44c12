//! Kills the primary under load, again and again, with the relay in one directory throughout. Each
//! time it promotes the standby that `syncrepctl` picks, and counts the rows.
//!
//! `SYNCREP_FAILOVER_ROUNDS` sets how often; by default three times.

use fastrand::Rng;
use syncrep::Lsn;
use syncrep_lab::{Lab, Load, Server, Signal, conninfo, conninfo_of_primary, free_port};

use crate::script::Peer;
use crate::{lab, status, until_status_says};

/// The primary is among them, and never connects.
const NAMES: [&str; 4] = ["a", "b", "c", "d"];
const POLICY: &str = "ANY 2 (a, b, c, d)";

#[test]
fn every_acknowledged_commit_survives() {
    let rounds = std::env::var("SYNCREP_FAILOVER_ROUNDS").map_or(3, |it| it.parse().unwrap());
    let (lab, mut rng) = (lab(), Rng::with_seed(16));
    let (mut cluster, load) = (Cluster::new(&lab), Load::default());
    for round in 0..rounds {
        let kills_relay = round % 2 == 0;
        cluster.run_until_the_primary_dies(&load, kills_relay, &mut rng);
        cluster.fail_over(kills_relay, round + 1, &mut rng);
        assert_eq!(load.missing_from(&lab, cluster.primary()), [0; 0], "in round {round}");
    }
    assert_eq!(status(&lab, &cluster.relay)["timeline"], rounds + 1);
    println!("{} acknowledged commits survived {rounds} failovers", load.count());
}

struct Cluster<'a> {
    /// The primary first.
    nodes: Vec<Server>,
    relay: Server,
    upstream: String,
    lab: &'a Lab,
}

impl<'a> Cluster<'a> {
    fn new(lab: &'a Lab) -> Self {
        let primary = lab.primary(NAMES[0], 1).unwrap();
        lab.sql(&primary, Load::TABLE).unwrap();
        lab.sql(&primary, "ALTER SYSTEM SET wal_keep_size = '8MB'").unwrap();
        lab.sql(&primary, "ALTER SYSTEM SET max_wal_size = '16MB'").unwrap();
        lab.sql(&primary, "ALTER SYSTEM SET shared_buffers = '8MB'").unwrap();
        lab.set_synchronous(&primary, "relay").unwrap();
        let ports =
            [primary.port, free_port().unwrap(), free_port().unwrap(), free_port().unwrap()];
        let upstream = conninfo_of_primary(&ports, "relay");
        let relay = Self::start_relay(lab, &upstream, free_port().unwrap());
        for name in NAMES {
            Peer::client(&relay, "test").query(&format!("CREATE_REPLICATION_SLOT {name} PHYSICAL"));
        }
        let mut cluster = Self { nodes: vec![primary], relay, upstream, lab };
        for (name, port) in NAMES.into_iter().zip(ports).skip(1) {
            lab.copy(cluster.primary(), name).unwrap();
            cluster.nodes.push(cluster.follow(name, port));
        }
        cluster
    }

    fn start_relay(lab: &Lab, upstream: &str, port: u16) -> Server {
        lab.relay(upstream, port, &["--policy", POLICY, "--keep", "0"]).unwrap()
    }

    fn primary(&self) -> &Server {
        &self.nodes[0]
    }

    fn follow(&self, name: &str, port: u16) -> Server {
        self.lab
            .follow_on(port, name, self.relay.port, &[&format!("primary_slot_name={name}")])
            .unwrap()
    }

    fn restart(&mut self, node: usize) {
        self.nodes[node] = self.follow(&self.nodes[node].name, self.nodes[node].port);
    }

    fn run_until_the_primary_dies(&mut self, load: &Load, kills_relay: bool, rng: &mut Rng) {
        std::thread::scope(|scope| {
            // Moved in, so that a failure stops it before the writers are waited for.
            let mut primary = self.nodes.remove(0);
            let port = primary.port;
            (0..4).for_each(|_| drop(scope.spawn(move || load.write(port))));
            load.make_progress();
            if rng.bool() {
                self.relay.process.stop(Signal::KILL).unwrap();
                self.relay = Self::start_relay(self.lab, &self.upstream, self.relay.port);
                load.make_progress();
            }
            // One standby is left behind, so that the choice matters.
            let laggard = rng.usize(..3);
            self.nodes[laggard].process.stop(Signal::KILL).unwrap();
            load.make_progress();
            if kills_relay {
                self.relay.process.stop(Signal::KILL).unwrap();
            }
            primary.process.stop(Signal::QUIT).unwrap();
            self.restart(laggard);
            self.nodes.insert(0, primary);
        });
    }

    /// Where a standby's WAL ends, once nothing more can come.
    fn final_position(&self, standby: &Server, relay_is_down: bool) -> Lsn {
        let settled = if relay_is_down {
            // Replay has then read all that is on its disk, and is waiting for more.
            "SELECT wait_event = 'RecoveryRetrieveRetryInterval' FROM pg_stat_activity WHERE backend_type = 'startup'".into()
        } else {
            until_status_says(self.lab, &self.relay, "not streaming from the upstream");
            let end = &status(self.lab, &self.relay)["wal_end"];
            format!("SELECT pg_last_wal_receive_lsn() >= '{}'", end.as_str().unwrap())
        };
        self.lab.until_true(standby, &settled).unwrap();
        let position = "SELECT greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn())";
        self.lab.sql(standby, position).unwrap().parse().unwrap()
    }

    fn fail_over(&mut self, relay_is_down: bool, timeline: u32, rng: &mut Rng) {
        let positions: Vec<_> =
            self.nodes[1..].iter().map(|it| self.final_position(it, relay_is_down)).collect();
        let unreachable = rng.usize(..6);
        let mut arguments = vec![
            "candidate".to_owned(),
            format!("--policy={POLICY}"),
            format!("--primary={}", self.primary().name),
            format!("--timeline={timeline}"),
        ];
        arguments.extend(
            (!relay_is_down).then(|| format!("--relay={}", conninfo(self.relay.port, "ctl"))),
        );
        let reachable =
            self.nodes[1..].iter().enumerate().filter(|&(index, _)| index != unreachable);
        arguments
            .extend(reachable.map(|(_, it)| format!("{}={}", it.name, conninfo(it.port, "ctl"))));
        let outcome = syncrepctl::run(&arguments);
        let chosen = self.nodes[1..].iter().position(|it| it.name == outcome.stdout.trim_end());
        let chosen = chosen.unwrap_or_else(|| panic!("{outcome:#?}"));
        self.lab.sql(&self.nodes[chosen + 1], "SELECT pg_promote(); CHECKPOINT").unwrap();
        if relay_is_down {
            self.relay = Self::start_relay(self.lab, &self.upstream, self.relay.port);
        }

        // The old primary is rebuilt, and so is a standby that had more than the new one.
        self.nodes.swap(0, chosen + 1);
        for node in (0..3).filter(|&node| node == chosen || positions[node] > positions[chosen]) {
            let stale = &mut self.nodes[node + 1];
            stale.process.stop(Signal::QUIT).unwrap();
            std::fs::remove_dir_all(self.lab.path(&stale.name)).unwrap();
            self.lab.copy(self.primary(), &self.nodes[node + 1].name).unwrap();
            self.restart(node + 1);
        }
        // Positions can be compared only on one timeline.
        let end = self.lab.sql(self.primary(), "SELECT pg_current_wal_flush_lsn()").unwrap();
        for standby in &self.nodes[1..] {
            let has_caught_up = format!("SELECT pg_last_wal_replay_lsn() >= '{end}'");
            if let Err(error) = self.lab.until_true(standby, &has_caught_up) {
                panic!("{error}\n{}\n{}", standby.process.log(), self.relay.process.log());
            }
        }
    }
}
