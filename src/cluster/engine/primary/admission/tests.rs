use crate::cluster::engine::rig::*;

#[test]
fn a_second_node_of_one_name_is_refused_and_both_are_told() {
    let (mut cluster, leader) = Cluster::led("ALL (b, c)");
    cluster.open("b2");
    cluster.pass(2 * TIMEOUT);
    for name in ["b", "b2"] {
        let why = cluster.unfollowed(name).unwrap().to_string();
        assert!(why.contains("two running nodes are called"), "{why}");
    }
    assert!(cluster.commit(&leader, b"two ").is_ready());
    assert_eq!((cluster.node("b").log.len(), cluster.node("b2").log.len()), (8, 0));
}

#[test]
fn a_node_takes_the_place_of_one_that_does_not_answer_which_must_then_rebuild() {
    let (mut cluster, leader) = Cluster::led("ALL (b, c)");
    cluster.node("b").is_cut_off = true;
    cluster.open("b2");
    cluster.pass(2 * MOMENT);
    assert!(cluster.commit(&leader, b"two ").is_ready());

    cluster.crash("b2");
    let hello = Message::Hello(cluster.hello("b"));
    let peer = cluster.call("a", &hello);
    assert_eq!(cluster.refusal(peer), Some(Error::MustRebuild("b".into()).to_string()));
}

#[test]
fn a_new_disk_streams_only_once_it_is_on_the_roster() {
    let (mut cluster, _) = Cluster::led("ANY 1 (a, b, c)");
    cluster.node("a").hangs = &["record swap"];
    cluster.wipe("b");
    cluster.pass(MOMENT);
    assert!(cluster.node("b").log.is_empty());
    cluster.heal("a");
    assert_eq!(cluster.node("b").log, b"one ");
    assert_eq!(cluster.record().roster.get("b").copied(), cluster.state("b").runs.latest());
}

#[test]
fn a_disk_that_lacks_what_it_voted_for_in_this_term_must_rebuild() {
    let (mut cluster, leader) = Cluster::led("ALL (b, c)");
    let backup = (cluster.node("b").log.clone(), cluster.node("b").state.clone());
    assert!(cluster.commit(&leader, b"two ").is_ready());
    (cluster.node("b").log, cluster.node("b").state) = backup;
    cluster.open("b");
    cluster.pass(MOMENT / 6);
    assert!(cluster.state("b").is_rebuilding());
    cluster.pass(MOMENT);
    assert!(!cluster.state("b").is_rebuilding() && cluster.node("b").log == b"one two ");
}

#[test]
fn nobody_streams_under_the_primarys_own_name() {
    let (mut cluster, _) = Cluster::led("ANY 1 (a, b, c)");
    let mut hello = cluster.hello("b");
    hello.name = "A".into();
    let peer = cluster.call("a", &Message::Hello(hello));
    assert_eq!(cluster.refusal(peer), Some(Error::NameInUse("a".into()).to_string()));
}

#[test]
fn a_node_does_not_answer_for_a_copy_of_its_disk_that_has_voted_since() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    (cluster.node("b2").log, cluster.node("b2").state) =
        (cluster.node("b").log.clone(), cluster.node("b").state.clone());
    cluster.node("b").is_cut_off = true;
    cluster.crash("c");
    cluster.open("b2");
    cluster.pass(2 * MOMENT);
    assert!(cluster.commit(&leader, b"two ").is_ready());
    cluster.crash("a");
    cluster.heal("b");
    cluster.open("c");
    assert!(matches!(cluster.take_over("c"), Err(Error::Refused { .. })));
}

#[test]
fn a_node_that_restarts_again_and_again_with_no_primary_still_counts() {
    let (mut cluster, _) = Cluster::led("ANY 1 (a, b, c)");
    cluster.open("b");
    cluster.pass(TIMEOUT);
    cluster.crash("a");
    (0..200).for_each(|_| cluster.open("b"));
    cluster.take_over("c").unwrap();
}
