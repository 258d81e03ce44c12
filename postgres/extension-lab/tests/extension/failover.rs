//! Loses the primary and a whole zone under load, again and again. Each time it promotes the
//! standby that `syncrepctl` picks, and counts the rows.
//!
//! Just before that, the other zones are cut off. A policy that went by the number of standbys
//! would go on acknowledging commits, which the doomed zone would then take with it.
//!
//! While commits wait, they are cancelled and terminated, and the primary may crash and restart. A reader and a
//! logical consumer look on. Stock PostgreSQL gets the same, under a rule that survives the loss of a zone.
//!
//! `SYNCREP_FAILOVER_ROUNDS` sets how often; by default three times.

use std::fs;
use std::sync::atomic::Ordering::SeqCst;

use fastrand::Rng;
use pg_syncrep_lab::{configuration, lab, local_sql, primary};
use syncrep_lab::{Lab, Server, Signal, conninfo, conninfo_of_primary, free_port, until};

use crate::rig::{signal, until_signals_are_taken};
use crate::witnesses::Witnesses;

/// The first letter is the zone. The primary is among them, and never connects.
const NAMES: [&str; 5] = ["a1", "a2", "b1", "b2", "c1"];
const POLICIES: [&str; 2] = [
    "ANY 2 (ANY 1 (a1, a2), ANY 1 (b1, b2), c1)",
    "ANY 2 (FIRST 1 (a2, a1), FIRST 1 (b1, b2), c1)",
];
const STOCK_RULE: &str = "ANY 3 (a1, a2, b1, b2, c1)";
const COMMON: &str =
    "wal_level = logical\nwal_keep_size = 32MB\nmax_wal_size = 16MB\nshared_buffers = 8MB\n";
const WRITERS: usize = 4;

#[test]
fn whatever_anybody_was_told_of_survives() {
    assert_eq!(lost_rows(true), [0; 3]);
}

#[test]
fn on_stock_postgresql_it_does_not() {
    assert!(lost_rows(false).iter().all(|&rows| rows > 0));
}

/// Of those that were acknowledged, read and decoded.
fn lost_rows(has_module: bool) -> [usize; 3] {
    let rounds = std::env::var("SYNCREP_FAILOVER_ROUNDS").map_or(3, |it| it.parse().unwrap());
    let (lab, mut rng) = (lab().unwrap(), Rng::with_seed(17));
    let (mut cluster, witnesses) = (Cluster::new(&lab, has_module), Witnesses::default());
    let (mut kept, mut lost) = ([0; 3], [0; 3]);
    for round in 0..rounds {
        let doomed_zone = rng.choice(["a", "b", "c"]).unwrap();
        cluster.run_until_the_primary_dies(&witnesses, doomed_zone, round % 2 == 1, &mut rng);
        cluster.fail_over(doomed_zone, round + 1);
        for (kind, counts) in witnesses.count(&lab, cluster.primary()).into_iter().enumerate() {
            (kept[kind], lost[kind]) = (counts[0], lost[kind] + counts[1]);
        }
    }
    println!(
        "module: {has_module}; {rounds} failovers; acknowledged, read, decoded: kept {kept:?}, lost: {lost:?}"
    );
    assert!(kept.iter().all(|&rows| rows > 0));
    lost
}

struct Cluster<'a> {
    /// The primary first.
    nodes: Vec<Server>,
    ports: [u16; 5],
    has_module: bool,
    lab: &'a Lab,
}

impl<'a> Cluster<'a> {
    fn new(lab: &'a Lab, has_module: bool) -> Self {
        let stock = format!("synchronous_standby_names = '{STOCK_RULE}'\n");
        let lines = if has_module { configuration(POLICIES[0]) } else { stock } + COMMON;
        let primary = primary(lab, NAMES[0], 1, &lines).unwrap();
        local_sql(lab, &primary, Witnesses::SCHEMA).unwrap();
        let mut ports = NAMES.map(|_| free_port().unwrap());
        ports[0] = primary.port;
        let mut cluster = Self { nodes: vec![primary], ports, has_module, lab };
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

    fn run_until_the_primary_dies(
        &mut self,
        witnesses: &Witnesses,
        doomed_zone: &str,
        crashes: bool,
        rng: &mut Rng,
    ) {
        /// Also when the test fails, or the clients would never be joined.
        struct Stop<'a>(&'a Witnesses, &'a mut Server);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.should_stop.store(true, SeqCst);
                self.1.process.stop(Signal::QUIT).unwrap();
            }
        }
        let (lab, (primary, standbys)) = (self.lab, self.nodes.split_first_mut().unwrap());
        let (consumer, port) = (Witnesses::start_consumer(lab, primary), primary.port);
        witnesses.should_stop.store(false, SeqCst);
        std::thread::scope(|scope| {
            let stop = Stop(witnesses, primary);
            let primary = &*stop.1;
            (0..WRITERS).for_each(|_| drop(scope.spawn(move || witnesses.write(port))));
            scope.spawn(move || witnesses.read(port));
            witnesses.until_more_commits();
            if self.has_module {
                let policy = rng.choice(POLICIES).unwrap();
                lab.sql(primary, &format!("ALTER SYSTEM SET syncrep.policy = '{policy}'")).unwrap();
                lab.sql(primary, "SELECT pg_reload_conf()").unwrap();
            }
            witnesses.until_more_commits();

            // One after another, so that they end at different places and the choice matters.
            let mut others: Vec<_> =
                standbys.iter_mut().filter(|it| !it.name.starts_with(doomed_zone)).collect();
            rng.shuffle(&mut others);
            others.iter_mut().for_each(|it| _ = it.process.stop(Signal::QUIT).unwrap());
            for signals in
                [[Signal::INT; WRITERS], [Signal::INT, Signal::INT, Signal::TERM, Signal::TERM]]
            {
                for (pid, it) in stalled_writers(lab, primary).iter().zip(signals) {
                    signal(pid, it);
                    until_signals_are_taken(pid);
                }
            }
            let writers = stalled_writers(lab, primary);
            if crashes {
                signal(&writers[0], Signal::KILL);
                crate::until("it restarts", || primary.process.log().contains("reinitializing"));
                lab.until_true(primary, "SELECT true").unwrap();
            }
            witnesses.until_read_again();
        });
        witnesses.note_decoded(&consumer);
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
        let policies = if self.has_module { &POLICIES[..] } else { &[STOCK_RULE] };
        let options =
            [format!("--primary={}", self.primary().name), format!("--timeline={timeline}")];
        let options = options.into_iter().chain(policies.iter().map(|it| format!("--policy={it}")));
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

/// Waits until all of them wait, and each replication client has all that it will be sent. Returns their ids.
fn stalled_writers(lab: &Lab, primary: &Server) -> Vec<String> {
    let query = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND usename = 'app' \
        AND NOT EXISTS (SELECT FROM pg_stat_replication JOIN pg_stat_activity USING (pid) \
            WHERE sent_lsn < pg_current_wal_flush_lsn() - 8192 AND wait_event IS DISTINCT FROM 'Extension')";
    let pids = || Some(Vec::from_iter(lab.sql(primary, query).ok()?.lines().map(String::from)));
    until("commits stall", || pids().filter(|pids| pids.len() == WRITERS)).unwrap()
}
