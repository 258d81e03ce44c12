use crate::cluster::engine::rig::*;

#[test]
fn a_fence_ends_a_dial_that_is_not_answered_and_says_whom_to_follow() {
    let (mut cluster, _) = Cluster::led("ANY 1 (a, b, c)");
    cluster.node("a").is_cut_off = true;
    cluster.open("c");
    cluster.pass(MOMENT);
    cluster.node("c").hangs = &["record"];
    let leader = cluster.take_over("b").unwrap();
    cluster.pass(MOMENT / 6);
    assert_eq!(cluster.trace("c", &["dial"]), ["dial a", "dial b"]);
    assert!(cluster.commit(&leader, b"two ").is_ready());
}

#[test]
fn a_fenced_node_never_goes_back_to_the_primary_of_an_earlier_term() {
    let (mut cluster, _) = Cluster::led("ANY 1 (a, b, c)");
    cluster.crash("b");
    let fence = Message::Fence(cluster.fence("b"));
    cluster.call("c", &fence);
    cluster.pass(MOMENT);
    let mut dials = cluster.trace("c", &["dial"]);
    dials.dedup();
    assert_eq!(dials, ["dial b"]);
}

#[test]
fn while_the_store_hangs_it_follows_the_primary_that_it_last_knew() {
    let (mut cluster, leader) = Cluster::led("ALL (b, c)");
    cluster.node("b").hangs = &["record"];
    let earlier = cluster.engine("b").follow();
    cluster.pass(2 * MOMENT);
    assert!(matches!(cluster.outcome("b", earlier), Some(Err(Error::Replaced))));
    assert!(cluster.commit(&leader, b"two ").is_ready());
}

#[test]
fn the_primary_waits_and_a_node_with_none_says_so() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    cluster.pass(2 * TIMEOUT);
    assert!(cluster.unfollowed("a").is_none());
    leader.step_down();
    cluster.settle();
    assert!(matches!(cluster.unfollowed("a"), Some(Error::NoPrimary)));
}
