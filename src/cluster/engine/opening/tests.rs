use crate::cluster::engine::Task;
use crate::cluster::engine::rig::*;

/// b has stopped with a record beyond its stored mark, and part of another.
fn with_a_doubtful_tail() -> Cluster {
    let (mut cluster, _) = Cluster::led("ANY 1 (a, b, c)");
    cluster.crash("b");
    cluster.node("b").log.extend(b"two th");
    cluster
}

#[test]
fn the_tail_beyond_the_mark_is_written_again() {
    let mut cluster = with_a_doubtful_tail();
    cluster.open("b");
    let steps = cluster.trace("b", &["read", "store", "truncate", "append"]);
    let [before, after] = [4, 8].map(|mark| format!("store promise 2, history 2, synced {mark}"));
    assert_eq!(steps, ["read 4..8", &before, "truncate 4", "append 4..8", &after]);
    assert_eq!(cluster.node("b").log, b"one two ");
    assert_eq!(cluster.state("b").rewriting, None);
}

#[test]
fn a_crash_in_the_middle_of_that_loses_nothing() {
    let mut cluster = with_a_doubtful_tail();
    cluster.node("b").hangs = &["append"];
    cluster.open("b");
    assert_eq!(cluster.node("b").log, b"one ");
    cluster.node("b").hangs = &[];
    cluster.open("b");
    assert_eq!(cluster.node("b").log, b"one two ");
    assert!(!cluster.state("b").is_rebuilding());
}

#[test]
fn a_log_that_is_shorter_than_its_mark_is_rebuilding_until_it_has_caught_up() {
    let (mut cluster, _) = Cluster::led("ANY 1 (a, b, c)");
    cluster.node("b").log.clear();
    cluster.open("b");
    assert!(cluster.state("b").is_rebuilding());
    cluster.pass(MOMENT);
    assert!(!cluster.state("b").is_rebuilding() && cluster.node("b").log == b"one ");
}

#[test]
fn a_new_node_promises_the_records_term() {
    let (mut cluster, _) = Cluster::led("ANY 1 (a, b, c)");
    cluster.fence("c");
    cluster.wipe("b");
    assert_eq!((cluster.state("b").promised.get(), cluster.state("b").is_rebuilding()), (3, true));
}

#[test]
fn the_swap_of_an_earlier_opening_does_no_harm_whenever_it_lands() {
    for lands_first in [true, false] {
        let mut cluster = with_a_doubtful_tail();
        cluster.node("b").hangs = &["store"];
        cluster.open("b");
        assert_eq!(cluster.node("b").log, b"one two th");
        let (_, Task::Swap { old, new, .. }) = cluster.node("b").held.remove(0) else { panic!() };

        cluster.open("b");
        if lands_first {
            cluster.node("b").state = Some(new);
        }
        cluster.heal("b");
        assert!(cluster.node("b").state != old && cluster.node("b").stopped.is_none());
        assert_eq!(cluster.node("b").log, b"one two ");
    }
}

#[test]
fn a_state_of_version_1_keeps_all_that_it_says() {
    let sample = include_bytes!("../../../../tests/data/formats/node-state-v1/state");
    let mut cluster = Cluster::new("b", &[]);
    (cluster.node("b").state, cluster.node("b").log) = (Some(sample.into()), b"one ".into());
    cluster.open("b");
    let (old, new) = (NodeState::decode(sample).unwrap(), cluster.state("b"));
    assert!(new.runs.latest().is_some() && cluster.node("b").log == b"one ");
    assert_eq!(NodeState { revision: 0, runs: Default::default(), synced: Lsn::ZERO, ..new }, old);
}

#[test]
fn what_the_host_has_trimmed_of_that_tail_is_left_out() {
    let mut cluster = with_a_doubtful_tail();
    cluster.node("b").log_start = Lsn::new(6);
    cluster.open("b");
    let steps = cluster.trace("b", &["read", "truncate", "append"]);
    assert_eq!(steps, ["read 6..8", "truncate 6", "append 6..8"]);
}

#[test]
fn a_node_that_cannot_read_that_tail_does_not_open() {
    let mut cluster = with_a_doubtful_tail();
    cluster.node("b").fails = &["read 4"];
    cluster.open("b");
    assert!(matches!(cluster.node("b").stopped, Some(Error::Disk(_))));
    assert_eq!(cluster.node("b").log, b"one two th");
}
