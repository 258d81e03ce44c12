use crate::cluster::engine::rig::*;

#[test]
fn a_peer_of_another_cluster_changes_nothing_even_under_the_same_name() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    let (mut other, _) = Cluster::led("ANY 1 (a, b, c)");
    let hello = other.hello("b");
    for message in
        [Message::Fence(other.fence("b")), Message::Poll(hello.clone()), Message::Hello(hello)]
    {
        let peer = cluster.call("a", &message);
        let refusal = cluster.refusal(peer);
        assert_eq!(
            refusal.as_deref(),
            Some(r#"the peer belongs to another cluster, which was created as "test""#)
        );
    }
    assert!(cluster.commit(&leader, b"two ").is_ready() && !leader.rep().is_closed());
}

#[test]
fn the_record_of_another_cluster_is_refused() {
    let (mut cluster, _) = Cluster::led("ANY 1 (a, b, c)");
    cluster.record = Cluster::led("ANY 1 (a, b, c)").0.record;
    let error = cluster.take_over("b").unwrap_err();
    assert!(
        matches!(error, Error::Record(RecordError::Mismatch { is_same_cluster: false, .. })),
        "{error}"
    );
}

#[test]
fn a_node_that_has_seen_a_later_revision_of_the_record_says_so() {
    let (mut cluster, leader) = Cluster::led("ANY 2 (a, b, c)");
    let backup = cluster.record.clone();
    cluster.node("b").hangs = &["record"];
    assert!(cluster.set_policy(&leader, "ANY 1 (a, b, c)").is_ready());
    cluster.pass(TIMEOUT);
    cluster.crash("a");
    cluster.open("b");
    cluster.record = backup;

    let error = cluster.take_over("c").unwrap_err();
    assert!(
        matches!(error, Error::Record(RecordError::Mismatch { is_same_cluster: true, .. })),
        "{error}"
    );
    // b has seen no more than the backup has, and by that it needs nobody's word.
    cluster.heal("b");
    cluster.node("c").hangs = &["record"];
    let leader = cluster.take_over("b").unwrap();
    cluster.pass(TIMEOUT);
    assert!(cluster.commit(&leader, b"two ").is_pending());
    assert_eq!(cluster.state("c").promised.get(), 2);
}

#[test]
fn a_promise_gives_up_the_wal_that_is_not_durable_yet() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    cluster.node("b").hangs = &["sync"];
    assert!(cluster.commit(&leader, b"two ").is_ready());
    let fence = Message::Fence(cluster.fence("c"));
    let peer = cluster.call("b", &fence);
    assert!(
        matches!(&cluster.heard(peer)[..], [Message::Report(report)] if report.log.flushed.get() == 4)
    );
    cluster.heal("b");
    assert_eq!(cluster.node("b").log, b"one ", "the log must stay as it was reported");
}

#[test]
fn a_record_that_went_back_is_refused_however_many_terms_it_has_had_since() {
    let (mut cluster, leader) = Cluster::led("ANY 2 (a, b, c)");
    let backup = cluster.record.clone();
    cluster.crash("b");
    assert!(cluster.set_policy(&leader, "ANY 1 (a, b, c)").is_ready());
    cluster.pass(TIMEOUT);
    assert!(cluster.commit(&leader, b"two ").is_ready());
    // Neither has stored yet that this commit is confirmed.
    ["a", "c"].into_iter().for_each(|name| cluster.crash(name));
    cluster.record = backup;
    cluster.open("b");
    (0..20).for_each(|_| drop(cluster.take_over("b").unwrap()));
    cluster.open("c");
    cluster.pass(MOMENT);
    assert!(matches!(cluster.unfollowed("c"), Some(Error::Record(RecordError::Mismatch { .. }))));
    assert_eq!(cluster.node("c").log, b"one two ");
}

#[test]
fn an_accepted_loss_overrules_all_that_the_nodes_have_seen() {
    let (mut cluster, _) = Cluster::led("ANY 1 (a, b, c)");
    let backup = cluster.record.clone();
    for _ in 0..2 {
        (0..5).for_each(|_| drop(cluster.take_over("a").unwrap()));
        let leader = cluster.take_over("a").unwrap();
        cluster.pass(TIMEOUT);
        cluster.record.clone_from(&backup);
        cluster
            .change_record(|record| record.give_up_on_the_rest("ANY 1 (a, b, c)".parse().unwrap()));
        cluster.pass(TIMEOUT);
        assert!(leader.rep().is_closed());
        let leader = cluster.take_over("b").unwrap();
        cluster.pass(MOMENT);
        assert_eq!(cluster.commit(&leader, b" ").map(|it| it.is_ok()), true.into());
    }
}
