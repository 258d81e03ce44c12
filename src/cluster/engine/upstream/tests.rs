use crate::Level;
use crate::cluster::engine::rig::*;
use crate::cluster::protocol::{Fence, Welcome};

/// The test plays a, the primary of term 2, to which b has said hello with a log that ends at 4.
fn greeted() -> (Cluster, Peer, Box<Welcome>) {
    let (mut cluster, _) = Cluster::led("ANY 1 (a, b, c)");
    cluster.crash("c");
    let (welcome, peer) =
        (Welcome::of(&cluster.state("a"), Lsn::new(4), Lsn::new(4)), cluster.play("a"));
    assert!(matches!(cluster.heard(peer)[..], [Message::Hello(_)]));
    (cluster.node("b").trace, cluster.node("b").unfollowed) = Default::default();
    (cluster, peer, welcome)
}

fn streaming() -> (Cluster, Peer) {
    let (mut cluster, peer, welcome) = greeted();
    cluster.say(peer, &Message::Welcome(welcome));
    assert_eq!(cluster.trace("b", &["send"]), ["send reply 4/4"]);
    (cluster, peer)
}

/// As from a primary of term 3 that has nothing.
fn without_the_log(cluster: &mut Cluster, welcome: Welcome) -> Box<Welcome> {
    let Fence { term, seen, .. } = *cluster.fence("a");
    let history = welcome.history.begin(term, Lsn::ZERO).unwrap();
    Box::new(Welcome { term, seen, history, start: Lsn::ZERO, wal_end: Lsn::ZERO, ..welcome })
}

#[test]
fn a_reply_comes_only_after_the_sync() {
    let (mut cluster, peer) = streaming();
    cluster.say(peer, &wal(4, b"two ", 8));
    assert_eq!(
        cluster.trace("b", &["append", "sync", "send"]),
        ["append 4..8", "sync", "send reply 8/8"]
    );
}

#[test]
fn a_flush_is_reported_only_up_to_an_end_that_the_primary_published() {
    let (mut cluster, peer) = streaming();
    [wal(4, b"tw", 8), wal(6, b"o th", 14), wal(10, b"ree ", 14)]
        .iter()
        .for_each(|it| cluster.say(peer, it));
    assert_eq!(
        cluster.trace("b", &["send"]),
        ["send reply 6/4", "send reply 10/8", "send reply 14/14"]
    );
}

#[test]
fn a_gap_a_repeat_and_a_message_out_of_place_end_the_connection() {
    let welcome = Message::Welcome(greeted().2);
    for message in
        [wal(5, b"two ", 9), wal(0, b"one ", 4), welcome, Message::Echo(1, Default::default())]
    {
        let (mut cluster, peer) = streaming();
        cluster.say(peer, &message);
        assert!(matches!(cluster.unfollowed("b"), Some(Error::Unexpected)), "{message:?}");
        assert_eq!(cluster.node("b").log, b"one ");
    }
    let (mut cluster, peer, _) = greeted();
    cluster.say(peer, &wal(4, b"two ", 8));
    assert!(matches!(cluster.unfollowed("b"), Some(Error::Unexpected)));
}

#[test]
fn a_welcome_must_start_at_the_common_prefix() {
    let (mut cluster, peer, welcome) = greeted();
    cluster.say(peer, &Message::Welcome(Box::new(Welcome { start: Lsn::new(2), ..*welcome })));
    assert!(matches!(cluster.unfollowed("b"), Some(Error::Unexpected)));
}

#[test]
fn what_is_confirmed_is_cut_only_once_a_loss_has_been_accepted() {
    for losses in [0, 1] {
        let (mut cluster, peer, welcome) = greeted();
        let mut welcome = without_the_log(&mut cluster, *welcome);
        welcome.seen.losses = losses;
        cluster.say(peer, &Message::Welcome(welcome));
        let is_refused = matches!(cluster.unfollowed("b"), Some(Error::WouldCutConfirmed { .. }));
        assert_eq!((is_refused, cluster.node("b").log.is_empty()), (losses == 0, losses == 1));
    }
}

#[test]
fn what_has_been_applied_is_never_cut() {
    let (mut cluster, peer, welcome) = greeted();
    let mut welcome = without_the_log(&mut cluster, *welcome);
    welcome.seen.losses = 1;
    cluster.engine("b").applied(Lsn::new(4));
    cluster.say(peer, &Message::Welcome(welcome));
    assert!(matches!(cluster.unfollowed("b"), Some(Error::WouldCutConfirmed { .. })));
}

#[test]
fn a_promise_ends_the_stream_and_shuts_out_the_old_term() {
    let (mut cluster, peer) = streaming();
    let fence = Message::Fence(cluster.fence("a"));
    cluster.call("b", &fence);
    cluster.say(peer, &wal(4, b"two ", 8));
    assert!(matches!(cluster.unfollowed("b"), Some(Error::Promised(_))));

    let (welcome, peer) =
        (Welcome::of(&cluster.state("a"), Lsn::new(4), Lsn::new(4)), cluster.play("a"));
    cluster.say(peer, &Message::Welcome(welcome));
    assert!(matches!(cluster.unfollowed("b"), Some(Error::Promised(_))));
    assert_eq!(cluster.node("b").log, b"one ");
}

#[test]
fn it_learns_what_is_confirmed_as_far_as_its_own_durable_log_goes() {
    let (mut cluster, peer) = streaming();
    cluster.node("b").hangs = &["sync"];
    cluster.say(peer, &wal(4, b"two ", 14));
    cluster.say(peer, &Message::Confirmed(Lsn::new(14)));
    assert_eq!(cluster.engine("b").confirmed().get(), 4);
    cluster.heal("b");
    assert_eq!(cluster.engine("b").confirmed().get(), 8);
}

#[test]
fn what_a_later_term_has_confirmed_is_shown_only_once_that_term_is_stored() {
    let (mut cluster, peer) = streaming();
    cluster.say(peer, &wal(4, b"two ", 8));
    let (end, peer) = (Lsn::new(8), cluster.play("a"));
    let (welcome, fence) = (Welcome::of(&cluster.state("a"), end, end), cluster.fence("a"));
    let Fence { term, seen, .. } = *fence;
    let history = welcome.history.begin(term, end).unwrap();
    cluster.node("b").hangs = &["store"];
    cluster.say(peer, &Message::Welcome(Box::new(Welcome { term, seen, history, ..*welcome })));
    cluster.say(peer, &Message::Confirmed(end));
    assert_eq!(cluster.engine("b").confirmed().get(), 4);
    cluster.heal("b");
    assert_eq!(cluster.engine("b").confirmed(), end);
}

#[test]
fn a_silent_primary_is_pinged_and_then_given_up() {
    let (mut cluster, _) = streaming();
    cluster.pass(TIMEOUT - MOMENT);
    assert_eq!(cluster.trace("b", &["send"]), ["send ping 4/4"]);
    assert!(cluster.unfollowed("b").is_none());
    cluster.pass(MOMENT);
    assert!(matches!(cluster.unfollowed("b"), Some(Error::Connection(_))));
}

#[test]
fn a_node_whose_disk_hangs_falls_silent() {
    let (mut cluster, leader) = Cluster::led("FIRST 1 (b, c)");
    cluster.node("b").hangs = &["sync"];
    assert!(cluster.commit(&leader, b"two ").is_pending());
    cluster.pass(TIMEOUT);
    assert!(leader.rep().is_confirmed(Lsn::new(8), Level::Flush), "c has taken its seat");
}

#[test]
fn a_node_is_rebuilding_until_it_has_all_that_the_primary_had_when_it_came() {
    let (mut cluster, _, welcome) = greeted();
    cluster.wipe("b");
    let peer = cluster.play("a");
    cluster.say(peer, &Message::Welcome(Box::new(Welcome { start: Lsn::ZERO, ..*welcome })));
    cluster.say(peer, &wal(0, b"one", 4));
    assert!(cluster.state("b").is_rebuilding());
    cluster.say(peer, &wal(3, b" ", 4));
    assert!(!cluster.state("b").is_rebuilding());
}
