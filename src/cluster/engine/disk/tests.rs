use super::MOST_UNSYNCED_BYTES;
use crate::cluster::engine::rig::*;

const CHANGES: &[&str] = &["append", "truncate", "sync", "store"];

/// b leads term 3 from 4. a has a tail of its own after that, and has heard nothing.
fn with_a_dead_tail() -> Cluster {
    let (mut cluster, old) = Cluster::led("ANY 1 (a, b, c)");
    (cluster.node("a").is_cut_off, cluster.node("a").hangs) = (true, &["record"]);
    assert!(cluster.commit(&old, b"dead ").is_pending());
    cluster.pass(TIMEOUT / 5);
    cluster.take_over("b").unwrap();
    cluster.node("a").trace.clear();
    cluster
}

#[test]
fn a_cut_is_durable_before_the_history_is_stored_and_after_the_mark_is() {
    let mut cluster = with_a_dead_tail();
    cluster.heal("a");
    cluster.pass(MOMENT);
    let steps = cluster.trace("a", &[CHANGES, &["send reply"]].concat());
    let expected = [
        "store promise 3, history 2, synced 9",
        "store promise 3, history 2, synced 4",
        "truncate 4",
        "sync",
        "store promise 3, history 3, synced 4",
        "send reply 4/4",
    ];
    assert_eq!(steps, expected);
}

#[test]
fn a_truncation_waits_for_a_read() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    cluster.node("b").hangs = &["sync", "read"];
    assert!(cluster.commit(&leader, b"two ").is_ready());
    let mut behind = cluster.hello("c");
    behind.flushed = Lsn::ZERO;
    cluster.call("b", &Message::Poll(behind));
    let fence = Message::Fence(cluster.fence("c"));
    cluster.call("b", &fence);

    cluster.node("b").hangs = &["read"];
    cluster.settle();
    assert_eq!(cluster.trace("b", &["read", "truncate"]), ["read 0..1"]);
    cluster.heal("b");
    assert_eq!(cluster.trace("b", &["read", "truncate"]), ["truncate 4"]);
}

#[test]
fn no_more_than_the_limit_is_ever_unsynced() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    assert!(cluster.commit(&leader, &vec![b' '; MOST_UNSYNCED_BYTES + 1]).is_ready());
    let limit = MOST_UNSYNCED_BYTES + 4;
    let steps = cluster.trace("a", CHANGES);
    let [.., before, first_sync, last, second_sync] = &steps[..] else { panic!() };
    assert!(
        before.ends_with(&format!("..{limit}")) && last.starts_with(&format!("append {limit}.."))
    );
    assert_eq!([first_sync, second_sync], ["sync"; 2]);
}

#[test]
fn the_marks_are_stored_now_and_then_and_at_a_shutdown() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    let marks = |state: NodeState| (state.synced.get(), state.confirmed.get());
    (0..10).for_each(|_| assert!(cluster.commit(&leader, b" ").is_ready()));
    assert_eq!(marks(cluster.state("a")), (4, 4), "a commit does not wait for the state");
    cluster.pass(TIMEOUT / 10);
    assert_eq!((marks(cluster.state("a")), cluster.trace("a", &["store"]).len()), ((14, 14), 1));

    assert!(cluster.commit(&leader, b" ").is_ready());
    let now = cluster.now;
    cluster.engine("a").shut_down(now);
    cluster.settle();
    assert_eq!(marks(cluster.state("a")), (15, 15));
}

#[test]
fn a_node_whose_state_something_else_has_changed_stops() {
    let (mut cluster, _) = Cluster::led("ANY 1 (a, b, c)");
    cluster.node("b").state = None;
    let fence = Message::Fence(cluster.fence("c"));
    let peer = cluster.call("b", &fence);
    assert!(
        cluster
            .refusal(peer)
            .unwrap()
            .ends_with("something else has changed or removed the node's state")
    );
    assert!(matches!(cluster.node("b").stopped, Some(Error::Disk(_))));
}
