use support::with_right_checksum;

use super::*;
use crate::Unconfirmed;
use crate::cluster::engine::rig::*;
use crate::cluster::failover::codec::Version;
use crate::cluster::protocol::Welcome;

#[test]
fn a_shutdown_fails_commits_and_requests_at_once_and_stops_only_after_the_append() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    cluster.node("a").hangs = &["append", "record"];
    assert!(cluster.commit(&leader, b"two ").is_pending());
    let (request, now) = (cluster.engine("a").check_take_over(), cluster.now);
    cluster.engine("a").shut_down(now);
    assert!(matches!(cluster.outcome("a", request), Some(Err(Error::Stopped))));
    assert!(leader.rep().is_closed() && cluster.node("a").stopped.is_none());

    let request = cluster.engine("a").take_over();
    assert!(matches!(cluster.outcome("a", request), Some(Err(Error::Stopped))));
    cluster.pass(2 * TIMEOUT);
    assert!(cluster.node("a").stopped.is_none(), "the append could harm the next to open the log");
    cluster.heal("a");
    assert!(matches!(cluster.node("a").stopped, Some(Error::Stopped)));
}

#[test]
fn a_shutdown_does_not_wait_for_a_sync_that_hangs() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    cluster.node("a").hangs = &["sync", "store"];
    assert!(cluster.commit(&leader, b"two ").is_pending());
    let now = cluster.now;
    cluster.engine("a").shut_down(now);
    cluster.pass(TIMEOUT / 10);
    assert!(matches!(cluster.node("a").stopped, Some(Error::Stopped)));
}

#[test]
fn after_a_failed_sync_the_disk_is_asked_nothing_more() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    cluster.node("a").fails = &["sync"];
    assert_eq!(cluster.commit(&leader, b"two "), Poll::Ready(Err(Unconfirmed::Closed)));
    assert!(matches!(cluster.node("a").stopped, Some(Error::Disk(_))));
    assert_eq!(cluster.trace("a", &["append", "sync", "store"]), ["append 4..8", "sync"]);
}

#[test]
fn a_take_over_that_is_cancelled_goes_no_further() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    cluster.node("b").hangs = &["record load"];
    let request = cluster.engine("b").take_over();
    cluster.settle();
    cluster.engine("b").cancel(request);
    cluster.heal("b");
    assert!(cluster.outcome("b", request).is_none());
    assert_eq!(cluster.commit(&leader, b"two "), Poll::Ready(Ok(())));
}

#[test]
fn an_answer_of_the_wrong_kind_stops_the_node() {
    let mut cluster = Cluster::new("a", &[]);
    cluster.node("a").hangs = &["load state"];
    cluster.open("a");
    let ((call, _), now) = (cluster.node("a").held.remove(0), cluster.now);
    cluster.engine("a").handle(Event::Answered(call, Ok(Answer::Done)), now);
    cluster.settle();
    let why = cluster.node("a").stopped.take().unwrap();
    assert!(why.to_string().ends_with("the answer does not fit its task"), "{why}");
}

/// Each byte in turn at its lowest, at its highest, and with its last bit flipped.
fn nonsense(bytes: Vec<u8>) -> impl Iterator<Item = Vec<u8>> {
    (0..bytes.len() - 4).flat_map(move |at| {
        [0, 0xff, bytes[at] ^ 1]
            .map(|byte| with_right_checksum([&bytes[..at], &[byte], &bytes[at + 1..]].concat()))
    })
}

/// What a buggy writer could produce.
#[test]
fn nonsense_with_the_right_checksum_causes_no_panic_and_cuts_nothing_confirmed() {
    let (mut original, _) = Cluster::led("ANY 1 (a, b, c)");
    let (record, state) = (original.record.clone(), original.state("b"));
    let b_with = |record: &[u8], state: Vec<u8>| {
        let mut cluster = Cluster::new("a", &[]);
        (cluster.record, cluster.node("b").state, cluster.node("b").log) =
            (record.into(), Some(state), b"one ".into());
        cluster.open("b");
        cluster
    };
    let stored = nonsense(record.clone()).map(|record| b_with(&record, state.encode()));
    for mut cluster in stored.chain(nonsense(state.encode()).map(|state| b_with(&record, state))) {
        if cluster.node("b").engine.is_some() {
            cluster.engine("b").take_over();
            cluster.pass(MOMENT);
        }
        assert_eq!(cluster.node("b").log, b"one ");
    }

    let (hello, welcome) =
        (original.hello("c"), Welcome::of(&original.state("a"), Lsn::new(4), Lsn::new(4)));
    let greetings = [Message::Hello, Message::Fetch, Message::Poll].map(|kind| kind(hello.clone()));
    for message in greetings
        .into_iter()
        .chain([Message::Fence(original.fence("c")), Message::Welcome(welcome)])
    {
        let mut bytes = Vec::new();
        message.encode(Version::LATEST, &mut bytes);
        for bytes in nonsense(bytes) {
            let Ok((_, message)) = Message::decode(&bytes) else { continue };
            let mut cluster = b_with(&record, state.encode());
            let primary = cluster.play("a");
            cluster.say(primary, &message);
            cluster.call("b", &message);
            assert_eq!(cluster.node("b").log, b"one ", "{message:?}");
        }
    }
}
