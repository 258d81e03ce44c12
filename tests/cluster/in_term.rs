//! A coordinator and its senders in a term, for a host with a cluster record of its own.

use std::task::Waker;
use std::time::Instant;

use support::{at, connect_at, flush_wait, flushed, peek, policy};
use syncrep::failover::{History, Term};
use syncrep::sender::{Config, Disconnect, Output, Sender, StandbyMessage, Step};
use syncrep::{Level, Lsn, Policy, Standby, SyncRep, Unconfirmed};

use crate::rig::history;

/// Term 3 starts at 100, and has written up to 200.
fn in_term(text: &str) -> SyncRep {
    SyncRep::in_term("", history(&[(3, 100)]), policy(text), Lsn::new(200), 8).unwrap()
}

fn sender(rep: &SyncRep, name: &str) -> Sender {
    Sender::new(rep, Standby::new(name), Config::default()).unwrap()
}

fn reply(offset: u64) -> StandbyMessage {
    StandbyMessage::Reply {
        positions: at(offset),
        time: Default::default(),
        reply_requested: false,
    }
}

#[test]
fn a_flush_counts_only_from_the_floor() {
    let rep = in_term("ANY 2 (a, b)");
    let (_a, mut b) = (connect_at(&rep, "a", 150), connect_at(&rep, "b", 99));
    assert_eq!(Level::ALL.map(|level| rep.watermark(level)), [Lsn::ZERO; 3]);
    assert_eq!(b.snapshot().positions(), at(99));
    assert_eq!(
        rep.explain(Lsn::new(50), Level::Flush).to_string(),
        "needs 2 of (a, b), has 1: b has not reached the start of this term"
    );
    b.reply(at(100)).unwrap();
    assert_eq!((flushed(&rep), rep.term()), (100, Some(Term::new(3))));

    // Falling below it gives up the seat, as a flush of 0 does.
    let rep = in_term("FIRST 1 (a, b)");
    let (mut a, _b) = (connect_at(&rep, "a", 100), connect_at(&rep, "b", 150));
    a.reply(at(99)).unwrap();
    assert_eq!(flushed(&rep), 150);
}

#[test]
fn a_standby_with_a_dead_primarys_tail_cannot_vote_with_it() {
    let (rep, now, diverged) = (in_term("a"), Instant::now(), history(&[(2, 80)]));
    assert_eq!(sender(&rep, "a").start(Lsn::new(150), now), Err(Disconnect::NoHistory));

    let mut unchecked =
        Sender::new(&rep, Standby::new("a").voting(false), Config::default()).unwrap();
    unchecked.start(Lsn::new(200), now).unwrap();
    unchecked.set_voting(true);
    assert!(!unchecked.handle().snapshot().is_voting());

    let mut a = sender(&rep, "a");
    assert_eq!(a.start_from_history(&diverged, Lsn::new(150), Term::new(2), now), Ok(Lsn::new(80)));
    assert!(matches!(a.poll(now, Output::Ready, Waker::noop()), Step::Sleep(_)));
    assert_eq!(a.receive(reply(150), now), Err(Disconnect::NotTruncated(Lsn::new(80))));
    assert_eq!(flushed(&rep), 0);
}

#[test]
fn a_standby_that_has_promised_a_later_term_deposes_the_primary() {
    let (rep, later) = (in_term("a"), Term::new(4));
    let mut commit = flush_wait(&rep, 200);
    let started =
        sender(&rep, "a").start_from_history(&History::default(), Lsn::ZERO, later, Instant::now());
    assert_eq!(
        (started, peek(&mut commit)),
        (Err(Disconnect::Deposed(4)), Some(Err(Unconfirmed::Closed)))
    );
}

#[test]
fn a_primary_that_has_lost_wal_of_its_own_term_truncates_nobody() {
    let rep = in_term("a");
    let started = sender(&rep, "a").start_from_history(
        rep.history().unwrap(),
        Lsn::new(201),
        Term::new(3),
        Instant::now(),
    );
    assert!(matches!(started, Err(Disconnect::StartBeyondWalEnd { .. })));
}

#[test]
fn the_coordinator_says_under_which_policies_a_commit_was_confirmed() {
    let rep = SyncRep::new(policy("a"), Lsn::ZERO, 8).unwrap();
    assert_eq!((rep.term(), rep.history()), (None, None));
    let versions = |offset| {
        let range = rep.confirmed_under(flush_wait(&rep, offset).block().unwrap());
        range.start().get()..=range.end().get()
    };
    rep.advance_wal_end(Lsn::new(10));
    let _a = connect_at(&rep, "a", 10);
    assert_eq!(versions(10), 1..=1);
    rep.set_policy(Policy::empty());
    rep.set_policy(policy("b"));
    assert_eq!(versions(10), 1..=3);
    rep.advance_wal_end(Lsn::new(20));
    let _b = connect_at(&rep, "b", 20);
    assert_eq!((versions(10), versions(20)), (3..=3, 3..=3));
}
