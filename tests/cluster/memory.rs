//! A cluster's memory, whatever its standbys and committers do.

use support::counting::live_bytes;
use support::run_alone;
use syncrep::driver::{Config, Leader};
use tokio::task::JoinSet;

use crate::rig::*;

const QUEUE_BYTES: usize = 256 * 1024;
const SEND_BYTES: usize = 16 * 1024;
const RECORD: &[u8] = &[7; 4096];
const RECORDS: usize = 2000;
/// Its task, its place in the line and its wait. A copy of its record would not fit.
const COMMITTER_BYTES: usize = 1024;

/// Returns the most that was allocated after any of its commits.
async fn commit_in_turn(leader: Leader, count: usize) -> isize {
    let mut peak = 0;
    for _ in 0..count {
        leader.commit(RECORD).await.unwrap();
        peak = peak.max(live_bytes());
    }
    peak
}

#[tokio::test(start_paused = true)]
async fn neither_a_stalled_standby_nor_more_committers_take_more_than_the_queue() {
    run_alone!();
    for (committers, is_stalled) in [(200, false), (200, true), (2000, false), (2000, true)] {
        let config = Config::default().queue_bytes(QUEUE_BYTES).send_bytes(SEND_BYTES);
        let (cluster, leader) = Cluster::start(ALL, &["a", "b", "c"], config).await;
        for disk in ["a", "b", "c"].map(|name| cluster.disk(name)) {
            let Content { bytes, durable, .. } = &mut *disk.content();
            bytes.reserve(RECORDS * RECORD.len());
            durable.reserve(RECORDS * RECORD.len());
        }
        if is_stalled {
            cluster.path("a", "c").set(&[Op::Carry], Fault::Hangs);
        }
        let before = live_bytes();
        let tasks = (0..committers).map(|_| commit_in_turn(leader.clone(), RECORDS / committers));
        let peak = JoinSet::from_iter(tasks).join_all().await.into_iter().max().unwrap() - before;
        println!("{committers} committers, stalled: {is_stalled}, {peak} bytes");
        assert!(peak as usize <= 4 * QUEUE_BYTES + committers * COMMITTER_BYTES, "{peak}");
        assert_eq!(cluster.log("c").is_empty(), is_stalled);
        for name in ["a", "b", "c"] {
            cluster.stop(name).await;
        }
    }
}
