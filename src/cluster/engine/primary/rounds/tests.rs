use std::task::Poll;

use crate::Unconfirmed;
use crate::cluster::engine::rig::*;

const ALL: &str = "ANY 1 (a, b, c)";

#[test]
fn a_barrier_covers_every_commit_and_writes_nothing() {
    let (mut cluster, leader) = Cluster::led(ALL);
    assert_eq!(cluster.commit(&leader, b"two "), Poll::Ready(Ok(())));
    ["a", "b"].iter().for_each(|name| drop(cluster.trace(name, &[])));
    for name in ["a", "b"] {
        let barrier = cluster.read_barrier(name);
        assert_eq!(cluster.passed(name, barrier), Some(8));
        assert!(cluster.trace(name, &["append", "sync", "store", "record"]).is_empty());
    }
}

#[test]
fn barriers_share_a_probe_but_never_one_that_was_sent_before_them() {
    let (mut cluster, _) = Cluster::led("ALL (b, c)");
    cluster.cuts = vec![("c", "a")];
    let first = cluster.read_barrier("a");
    assert_eq!(cluster.passed("a", first), None);
    let later = [(); 5].map(|()| cluster.read_barrier("a"));
    cluster.settle();
    // Only the echo of the first probe gets through.
    cluster.cuts = vec![("a", "c")];
    assert_eq!((cluster.passed("a", first), cluster.passed("a", later[0])), (Some(4), None));
    cluster.cuts.clear();
    assert_eq!(later.map(|barrier| cluster.passed("a", barrier)), [Some(4); 5]);
    assert_eq!(cluster.trace("a", &["send probe"]).len(), 4);
}

#[test]
fn a_new_primary_passes_no_barrier_before_all_that_it_inherited_is_confirmed() {
    let (mut cluster, leader) = Cluster::led(ALL);
    cluster.node("c").hangs = &["sync"];
    cluster.part("a", &["c"]);
    assert_eq!(cluster.commit(&leader, b"two "), Poll::Ready(Ok(())));
    cluster.crash("a");
    cluster.node("c").hangs = &["append"];
    cluster.take_over("b").unwrap();
    let barrier = cluster.read_barrier("b");
    cluster.pass(MOMENT);
    assert_eq!(cluster.passed("b", barrier), None);
    cluster.heal("c");
    assert_eq!(cluster.passed("b", barrier), Some(8));
}

#[test]
fn a_deposed_primary_passes_no_barrier_for_itself_or_a_standby() {
    let (mut cluster, _) =
        Cluster::automatic_under(&["ANY 2 (a, b, c, d, e)"], &["a", "b", "c", "d", "e"]);
    for name in ["a", "b"] {
        cluster.part(name, &["c", "d", "e"]);
        cluster.node(name).hangs = &["record"];
    }
    cluster.pass(2 * SILENCE);
    assert!(cluster.can_commit("c") && cluster.leader("a").is_some());
    let barriers = ["a", "b"].map(|name| (name, cluster.read_barrier(name)));
    cluster.pass(SILENCE);
    assert_eq!(barriers.map(|(name, barrier)| cluster.passed(name, barrier)), [None; 2]);

    cluster.cuts.clear();
    ["a", "b"].iter().for_each(|name| cluster.heal(name));
    cluster.pass(3 * SILENCE);
    assert_eq!(barriers.map(|(name, barrier)| cluster.passed(name, barrier)), [Some(9); 2]);
}

#[test]
fn a_primary_that_runs_alone_passes_no_barrier_once_it_is_fenced() {
    let (mut cluster, leader) = Cluster::led(ALL);
    assert!(matches!(cluster.set_policy(&leader, ""), Poll::Ready(Ok(()))));
    let barrier = cluster.read_barrier("a");
    assert_eq!(cluster.passed("a", barrier), Some(4));

    cluster.node("a").hangs = &["record"];
    cluster.take_over("b").unwrap();
    cluster.part("a", &["b"]);
    assert!(cluster.can_commit("b"));
    let barrier = cluster.read_barrier("a");
    assert_eq!(cluster.passed("a", barrier), None);
}

#[test]
fn a_barrier_covers_what_was_acknowledged_just_as_an_empty_policy_ended() {
    let (mut cluster, leader) = Cluster::led(ALL);
    assert!(matches!(cluster.set_policy(&leader, ""), Poll::Ready(Ok(()))));
    ["b", "c"].iter().for_each(|name| cluster.node(name).hangs = &["sync"]);
    cluster.node("a").hangs = &["sync", "record swap"];
    let mut commit = Box::pin(leader.commit(b"two "));
    assert!(
        cluster.drive(&mut commit).is_pending() && cluster.set_policy(&leader, ALL).is_pending()
    );
    cluster.heal("a");
    assert_eq!(poll_once(commit).map_ok(drop), Poll::Ready(Err(Unconfirmed::NotRequired)));
    let barrier = cluster.read_barrier("a");
    assert_eq!(cluster.passed("a", barrier), Some(8));
}

#[test]
fn a_standby_passes_a_barrier_only_once_it_has_applied_that_far() {
    let (mut cluster, leader) = Cluster::of_replicas(ALL);
    cluster.node("b").hangs = &["apply"];
    cluster.commit_many(&leader, 1);
    let barrier = cluster.read_barrier("b");
    assert_eq!(cluster.passed("b", barrier), None);
    cluster.heal("b");
    assert_eq!(cluster.passed("b", barrier), Some(8));
}

#[test]
fn a_barrier_times_out_and_says_why() {
    let (mut cluster, _) = Cluster::led(ALL);
    cluster.crash("a");
    let barrier = cluster.read_barrier("b");
    cluster.pass(TIMEOUT + MOMENT);
    let why = cluster.outcome("b", barrier).unwrap().unwrap_err().to_string();
    assert_eq!(why, "the read has timed out: no primary with a quorum has answered");
}
