//! Aimed faults, each of which could cost acknowledged commits.

use support::{record_of_version_1, with_right_checksum};
use syncrep::driver::{Config, Error};
use syncrep::failover::{ClusterRecord, RecordError};
use syncrep::{Lsn, Unconfirmed};
use tokio::io::AsyncWriteExt;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn an_opening_that_was_given_up_harms_no_later_one() {
    for (state_op, log_op) in [(Some(Op::Swap), None), (None, Some(Op::Truncate))] {
        let (cluster, leader) = Cluster::start("b", &["a", "b"], Config::default()).await;
        let (_, disk) = (cluster.stop("b").await, Disk::default());
        disk.state.faults.set(state_op.as_slice(), Fault::Takes(3 * MOMENT));
        disk.faults.set(log_op.as_slice(), Fault::Takes(3 * MOMENT));
        let first = timeout(MOMENT, cluster.open("b", disk.clone())).await;
        disk.faults.clear();
        disk.state.faults.clear();
        if first.is_err() {
            cluster.open("b", disk).await.unwrap();
        }
        let commits = commit_many(&leader, 100).await;
        sleep(TIMEOUT).await;
        assert_eq!(cluster.log("b"), commits);
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_of_the_log_stops_the_node_as_an_error_does() {
    let (cluster, leader) = Cluster::of_three().await;
    let disk = cluster.disk("a");
    let b = cluster.stop("b").await;
    leader.commit(b"read ").await.unwrap();
    disk.faults.set(&[Op::Read], Fault::Hangs);
    cluster.open("b", b).await.unwrap();
    sleep(MOMENT).await;
    disk.faults.set(&[Op::Append], Fault::Panics);
    assert_eq!(leader.commit(b"lost").await, Err(Unconfirmed::Closed));
    assert!(matches!(cluster.node("a").stopped().await, Error::Disk(_)));

    // The host now does as it likes with its log. No read of the old node may come back.
    disk.content().bytes = b"other".into();
    disk.faults.clear();
    sleep(MOMENT).await;
    assert_eq!(cluster.log("b"), b"");
}

#[tokio::test(start_paused = true)]
async fn a_volume_of_an_earlier_cluster_of_the_same_name_is_refused() {
    let (earlier, leader) = Cluster::of_three().await;
    commit_many(&leader, 5).await;
    let old_volume = earlier.stop("c").await;

    let (cluster, leader) = Cluster::of_three().await;
    commit_many(&leader, 8).await;
    cluster.stop("c").await;
    cluster.open("c", old_volume).await.unwrap();
    let error = cluster.take_over("c").await.unwrap_err();
    assert!(
        error.to_string().ends_with(r#"another cluster, which was created as "test""#),
        "{error}"
    );
    assert!(commits_within(&leader, MOMENT).await && cluster.log("c").len() == 5);
}

#[tokio::test(start_paused = true)]
async fn take_overs_that_race_on_a_store_that_reads_back_get_a_term_each() {
    let (cluster, _) = Cluster::of_three().await;
    for name in ["b", "c"] {
        cluster.path(name, "store").set(&[Op::Swap], Fault::Takes(MOMENT / 10));
    }
    let before = record_in(&cluster.record).term().get();
    let _ = tokio::join!(cluster.take_over("b"), cluster.take_over("c"));
    assert_eq!(record_in(&cluster.record).term().get(), before + 2);
}

#[tokio::test(start_paused = true)]
async fn of_two_running_nodes_with_one_name_the_second_is_refused_and_both_are_told() {
    for is_copy in [false, true] {
        let (cluster, leader) = Cluster::of_three().await;
        let disk = if is_copy { cluster.disk("b").copy() } else { Disk::default() };
        cluster.open("b'", disk).await.unwrap();
        sleep(MOMENT).await;
        for machine in ["a", "b", "b'"] {
            assert!(
                cluster.has_complained(machine, r#"two running nodes are called"#),
                "{machine}"
            );
        }
        let c = cluster.stop("c").await;
        commit_many(&leader, 10).await;
        assert_eq!((cluster.log("b").len(), cluster.log("b'").len()), (10, 0));

        // The namesake cannot answer for b's votes.
        cluster.stop("a").await;
        cluster.open("c", c).await.unwrap();
        let dial = |peer: String| cluster.dial("c", &peer.replace('b', "b'"));
        assert!(matches!(cluster.node("c").take_over(dial).await, Err(Error::Refused { .. })));
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_that_was_replaced_and_comes_back_does_not_answer_for_its_successor() {
    let (cluster, leader) = Cluster::of_three().await;
    let (old_b, c) = (cluster.stop("b").await, cluster.stop("c").await);
    cluster.open("b", Disk::default()).await.unwrap();
    commit_many(&leader, 10).await;
    let (_, new_b) = (cluster.stop("a").await, cluster.stop("b").await);
    cluster.open("b", old_b).await.unwrap();
    cluster.open("c", c).await.unwrap();
    assert!(matches!(cluster.take_over("c").await, Err(Error::Refused { .. })));

    cluster.stop("b").await;
    cluster.open("b", new_b).await.unwrap();
    cluster.take_over("c").await.unwrap();
    assert_eq!(cluster.log("c").len(), 10);
}

#[tokio::test(start_paused = true)]
async fn a_fence_for_a_term_that_the_record_never_had_does_not_end_the_cluster() {
    for (term, has_store) in [(1 << 40, true), (u64::MAX, false), (5, true), (900, false)] {
        // Nodes take messages of version 1 only in a cluster that began with it.
        let cluster = Cluster::default();
        *cluster.record.value() = Some(record_of_version_1(ALL));
        for name in ["a", "b", "c"] {
            cluster.open(name, Disk::default()).await.unwrap();
        }
        let leader = cluster.take_over("a").await.unwrap();
        let commits = commit_many(&leader, 3).await;

        if !has_store {
            cluster.silence("b", &["store"]);
        }
        let fence =
            [&[0, 0, 0, 18, 1, b'F', 0, 0, 0, 4][..], b"test", &u64::to_be_bytes(term), &[0; 4]];
        let mut stream = cluster.dial("stranger", "b").await.unwrap();
        stream.write_all(&with_right_checksum(fence.concat())).await.unwrap();
        stream.flush().await.unwrap();
        sleep(TIMEOUT).await;
        cluster.heal();
        assert!(commits_within(&leader, MOMENT).await, "{term}");

        let leader = cluster.take_over("b").await.unwrap();
        assert!(commits_within(&leader, MOMENT).await && cluster.log("b").starts_with(&commits));
    }
}

#[tokio::test(start_paused = true)]
async fn a_log_that_is_shorter_than_its_stored_mark_is_rebuilding() {
    let (cluster, leader) = Cluster::of_three().await;
    let commits = commit_many(&leader, 100).await;
    let a = cluster.stop("a").await;
    a.cut(10);
    cluster.silence("a", &["b", "c"]);
    cluster.open("a", a).await.unwrap();
    assert!(cluster.node("a").state().is_rebuilding());
    assert!(matches!(cluster.take_over("a").await, Err(Error::Refused { .. })));

    cluster.heal();
    cluster.take_over("a").await.unwrap();
    assert_eq!(cluster.log("a"), commits);
}

#[tokio::test(start_paused = true)]
async fn standbys_keep_what_was_confirmed_from_a_primary_that_has_lost_it_unawares() {
    for restarts in [false, true] {
        let (cluster, leader) = Cluster::of_three().await;
        sleep(2 * MOMENT).await;
        let commits = commit_many(&leader, 100).await;
        let a = cluster.kill("a").await;
        a.cut(10);
        for name in ["b", "c"].into_iter().filter(|_| restarts) {
            cluster.open(name, cluster.stop(name).await).await.unwrap();
        }
        cluster.silence("a", &["b", "c"]);
        cluster.open("a", a).await.unwrap();
        let leader = cluster.take_over("a").await.unwrap();
        cluster.heal();
        assert!(!commits_within(&leader, 2 * TIMEOUT).await);
        assert_eq!([cluster.log("b"), cluster.log("c")], [&commits[..]; 2]);
        assert!(cluster.has_complained("b", "it has lost WAL"));

        // Its later term does not make its log the one to go on from.
        let leader = cluster.take_over("b").await.unwrap();
        assert!(commits_within(&leader, MOMENT).await);
        sleep(MOMENT).await;
        assert_eq!(cluster.log("a"), [&commits[..], b"!"].concat());
    }
}

/// a and c have 100 commits that b lacks, and b leads a term that began from a restored record.
async fn after_a_restored_record() -> (Cluster, Vec<u8>) {
    let (cluster, leader) =
        Cluster::start("ANY 2 (a, b, c)", &["a", "b", "c"], Config::default()).await;
    let backup = cluster.record.value().clone();
    let b = cluster.stop("b").await;
    leader.set_policy(policy(ALL)).await.unwrap();
    let commits = commit_many(&leader, 100).await;
    let (a, c) = (cluster.stop("a").await, cluster.stop("c").await);

    *cluster.record.value() = backup;
    cluster.open("b", b).await.unwrap();
    cluster.take_over("b").await.unwrap();
    cluster.open("a", a).await.unwrap();
    cluster.open("c", c).await.unwrap();
    sleep(2 * TIMEOUT).await;
    (cluster, commits)
}

#[tokio::test(start_paused = true)]
async fn a_record_from_a_backup_of_the_same_term_truncates_nobody() {
    let (cluster, commits) = after_a_restored_record().await;
    assert_eq!([cluster.log("a"), cluster.log("c")], [&commits[..]; 2]);
    assert!(cluster.has_complained("a", "has seen a later revision"));
    assert!(cluster.has_complained("c", "restored from a backup"));
}

#[tokio::test(start_paused = true)]
async fn accepting_a_loss_loses_nothing_that_some_node_still_has() {
    let (cluster, commits) = after_a_restored_record().await;
    ClusterRecord::accept_loss(&cluster.record, policy(ALL)).await.unwrap();
    let leader = cluster.take_over("b").await.unwrap();
    assert!(commits_within(&leader, MOMENT).await && cluster.log("b").starts_with(&commits));
}

#[tokio::test(start_paused = true)]
async fn once_a_loss_is_accepted_a_node_may_cut_what_was_confirmed() {
    let (cluster, _) = after_a_restored_record().await;
    ClusterRecord::accept_loss(&cluster.record, policy("b")).await.unwrap();
    let leader = cluster.take_over("b").await.unwrap();
    leader.set_policy(policy("ALL (a, c)")).await.unwrap();
    assert!(commits_within(&leader, MOMENT).await);
    assert_eq!([cluster.log("a"), cluster.log("c")], [b"!"; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_record_from_a_backup_is_refused_however_often_it_is_tried() {
    let (cluster, _) = Cluster::start("ANY 1 (a, b)", &["a", "b"], Config::default()).await;
    let backup = cluster.record.value().clone();
    cluster.take_over("b").await.unwrap();
    cluster.record.value().clone_from(&backup);
    for _ in 0..3 {
        let outcome = cluster.take_over("a").await;
        assert!(matches!(outcome, Err(Error::Record(RecordError::Mismatch { .. }))));
    }
    assert_eq!(*cluster.record.value(), backup);
}

#[tokio::test(start_paused = true)]
async fn wal_whose_sync_failed_is_written_again_before_it_is_confirmed() {
    let (cluster, leader) = Cluster::start("b", &["a", "b"], Config::default()).await;
    leader.commit(b"one ").await.unwrap();
    let disk = cluster.disk("b");
    disk.faults.set(&[Op::Sync], Fault::Fails);
    let end = leader.submit(b"two").await.unwrap().lsn();
    assert!(matches!(cluster.node("b").stopped().await, Error::Disk(_)));

    disk.faults.clear();
    cluster.open("b", disk.clone()).await.unwrap();
    assert_eq!(leader.rep().wait(end, syncrep::Level::Flush).await.unwrap().lsn(), Lsn::new(7));
    assert_eq!(disk.content().durable, b"one two");
}
