use crate::cluster::engine::rig::*;

#[test]
fn a_promise_is_durable_before_the_report() {
    let (mut cluster, _) = Cluster::led("ANY 1 (a, b, c)");
    cluster.node("b").hangs = &["store"];
    let fence = Message::Fence(cluster.fence("c"));
    let peer = cluster.call("b", &fence);
    assert_eq!(cluster.heard(peer), []);
    cluster.heal("b");
    assert!(
        matches!(&cluster.heard(peer)[..], [Message::Report(report)] if report.promised.get() == 3)
    );
    assert_eq!(cluster.state("b").promised.get(), 3);
}

#[test]
fn a_fence_ends_the_term_at_once_and_says_when_the_disk_keeps_it_from_an_answer() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    cluster.node("a").hangs = &["append", "store", "record"];
    assert!(cluster.commit(&leader, b"two ").is_pending());
    let fence = Message::Fence(cluster.fence("c"));
    let peer = cluster.call("a", &fence);
    assert!(leader.rep().is_closed());
    cluster.pass(TIMEOUT);
    assert_eq!(cluster.refusal(peer), Some(Error::DiskStalled.to_string()));
}

#[test]
fn an_earlier_fence_is_refused() {
    let (mut cluster, _) = Cluster::led("ANY 1 (a, b, c)");
    let [earlier, later] = [(); 2].map(|()| Message::Fence(cluster.fence("c")));
    cluster.call("b", &later);
    let peer = cluster.call("b", &earlier);
    assert_eq!(cluster.refusal(peer), Some(Error::Promised(Term::new(4)).to_string()));
}

#[test]
fn a_poll_changes_nothing_and_says_if_the_log_cannot_be_read() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    let poll = Message::Poll(cluster.hello("b"));
    assert!(cluster.commit(&leader, b"two ").is_ready());
    cluster.node("a").fails = &["read"];
    let peer = cluster.call("a", &poll);
    let [Message::Polled(report)] = &cluster.heard(peer)[..] else { panic!() };
    assert_eq!(report.unreadable.as_deref(), Some("the log could not be read: on purpose"));
    assert!(!leader.rep().is_closed() && cluster.trace("a", &["store"]).is_empty());
}

#[test]
fn a_log_is_handed_on_only_in_the_term_that_it_has_promised() {
    let (mut cluster, _) = Cluster::led("ANY 1 (a, b, c)");
    let mut fetch = cluster.hello("c");
    (fetch.promised, fetch.flushed) = (Term::new(3), Lsn::ZERO);
    let peer = cluster.call("b", &Message::Fetch(fetch.clone()));
    assert_eq!(cluster.refusal(peer), Some(Error::LogChanged.to_string()));

    let fence = Message::Fence(cluster.fence("c"));
    cluster.call("b", &fence);
    let peer = cluster.call("b", &Message::Fetch(fetch));
    assert!(matches!(cluster.heard(peer)[..], [Message::Welcome(_)]));
    let fence = Message::Fence(cluster.fence("a"));
    cluster.call("b", &fence);
    assert_eq!(cluster.refusal(peer), Some(Error::Promised(Term::new(4)).to_string()));
}
