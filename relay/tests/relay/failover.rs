//! Kills everything under load, promotes the standby that the library picks, and counts the rows.
//!
//! `SYNCREP_FAILOVER_ROUNDS` sets how often; by default twice.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};

use fastrand::Rng;
use syncrep::choose_promotion;

use crate::cluster::{Signal, conninfo};
use crate::postgres::{primary_and_relay, standby};
use crate::{lab, until};

const POLICY: &str = "ANY 2 (a, b, c)";
const OPTIONS: &[&str] = &["--policy", POLICY];
const NAMES: [&str; 3] = ["a", "b", "c"];

#[test]
fn every_acknowledged_commit_survives() {
    let rounds =
        std::env::var("SYNCREP_FAILOVER_ROUNDS").map_or(2, |rounds| rounds.parse().unwrap());
    let commits: usize = (0..rounds).map(|seed| round(&mut Rng::with_seed(seed))).sum();
    println!("{commits} acknowledged commits survived {rounds} failovers");
}

/// Stops the writers even if the test fails, so that it can end.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

fn round(rng: &mut Rng) -> usize {
    let lab = lab();
    let (primary, mut relay) = primary_and_relay(&lab, OPTIONS);
    let mut standbys = NAMES.map(|name| standby(&lab, &primary, name, &relay, &[]));
    lab.set_synchronous(&primary, "relay").unwrap();
    lab.sql(&primary, "ALTER TABLE t ADD padding text").unwrap();

    let (target, relay_port) = (conninfo(primary.port, "writer"), relay.port);
    let (next_id, acknowledged, stop) =
        (AtomicI64::new(0), Mutex::new(Vec::new()), AtomicBool::new(false));
    let write = || {
        let mut client = ::postgres::Client::connect(&target, ::postgres::NoTls).unwrap();
        while !stop.load(SeqCst) {
            let id = next_id.fetch_add(1, SeqCst);
            match client.batch_execute(&format!("INSERT INTO t VALUES ({id}, repeat('x', 1800))")) {
                Ok(()) => acknowledged.lock().unwrap().push(id),
                Err(_) => return,
            }
        }
    };
    let count = || acknowledged.lock().unwrap().len();
    let make_progress = || {
        let goal = count() + 100;
        until("commits go on", || count() >= goal);
    };
    std::thread::scope(|scope| {
        // Moved in, so that a failure stops it before the writers are waited for.
        let (mut primary, _stop) = (primary, SetOnDrop(&stop));
        (0..4).for_each(|_| drop(scope.spawn(write)));
        for _ in 0..4 {
            make_progress();
            if let Some(victim) = standbys.get_mut(rng.usize(..5)) {
                victim.process.stop(Signal::KILL).unwrap();
                make_progress();
                *victim = lab.follow(&victim.name, relay_port, &[]).unwrap();
            } else {
                relay.process.stop(Signal::KILL).unwrap();
                relay = lab.relay(&conninfo(primary.port, "relay"), relay_port, OPTIONS).unwrap();
            }
        }
        // One standby is left behind, so that the choice matters.
        let laggard = &mut standbys[rng.usize(..3)];
        laggard.process.stop(Signal::KILL).unwrap();
        make_progress();
        relay.process.signal(Signal::KILL).unwrap();
        primary.process.stop(Signal::KILL).unwrap();
        *laggard = lab.follow(&laggard.name, relay_port, &[]).unwrap();
    });

    let unreachable = rng.usize(..4);
    let members: Vec<_> = (standbys.iter().enumerate())
        .map(|(index, standby)| {
            // Replay has then read all that is on its disk, and is waiting for more.
            let is_idle = "SELECT wait_event = 'RecoveryRetrieveRetryInterval' FROM pg_stat_activity WHERE backend_type = 'startup'";
            lab.until_true(standby, is_idle).unwrap();
            let position = lab.sql(standby, "SELECT greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn())");
            (&standby.name, (index != unreachable).then(|| position.unwrap().parse().unwrap()))
        })
        .collect();
    let chosen = &standbys[choose_promotion(&[POLICY.parse().unwrap()], &members).unwrap()];
    lab.sql(chosen, "SELECT pg_promote()").unwrap();

    let rows = lab.sql(chosen, "SELECT id FROM t").unwrap();
    let rows: std::collections::HashSet<i64> = rows.lines().map(|id| id.parse().unwrap()).collect();
    let lost: Vec<_> =
        acknowledged.lock().unwrap().iter().copied().filter(|id| !rows.contains(id)).collect();
    assert_eq!(lost, [0; 0], "promoted {} of {members:?}", chosen.name);
    count()
}
