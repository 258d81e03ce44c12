use std::task::Waker;
use std::time::{Duration, Instant};

use syncrep::failover::Publishes::AfterSync;
use syncrep::failover::{History, Term};
use syncrep::primary::Unwelcome;
use syncrep::sender::{Config, Disconnect, Output, Sender, StandbyMessage, Step};
use syncrep::{Level, Lsn, Policy, Standby, SyncRep, Unconfirmed};

use crate::machine::{Machine, cluster, history};
use crate::support::{Wakes, at, connect_at, flush_wait, flushed, peek, policy};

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
        (Err(Disconnect::Deposed(later)), Some(Err(Unconfirmed::Closed)))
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
fn a_standby_with_the_primarys_name_is_refused() {
    let (store, primary, [_, b]) = cluster("ANY 1 (a, b)", AfterSync);
    let refused =
        primary.office().welcome(&Machine::new("A", &store).hello(), Config::default(), b.now);
    assert_eq!(refused.err(), Some(Unwelcome::SameName("a".into())));
}

#[test]
fn what_is_confirmed_travels_with_wal_or_else_after_a_delay() {
    let (rep, start, wakes) = (in_term("ANY 2 (a, b)"), Instant::now(), Wakes::default());
    let (mut a, mut b) = (sender(&rep, "a"), connect_at(&rep, "b", 200));
    let poll = |a: &mut Sender, millis| {
        a.poll(start + Duration::from_millis(millis), Output::Ready, &wakes.waker())
    };
    a.start_from_history(rep.history().unwrap(), Lsn::new(200), Term::new(3), start).unwrap();
    a.receive(reply(200), start).unwrap();
    assert_eq!(poll(&mut a, 0), Step::Sleep(Some(start + Duration::from_millis(5))));

    rep.advance_wal_end(Lsn::new(300));
    assert_eq!(
        (poll(&mut a, 1), a.confirmed()),
        (Step::Send(Lsn::new(200)..Lsn::new(300)), Lsn::new(200))
    );
    a.sent(Lsn::new(300));
    a.receive(reply(300), start).unwrap();
    // With no news it sleeps until its ping, however the policy changes meanwhile.
    for text in ["", "ANY 2 (a, b)"] {
        rep.set_policy(policy(text));
        assert_eq!(poll(&mut a, 6), Step::Sleep(Some(start + Duration::from_secs(30))));
    }

    let before = wakes.count();
    b.reply(at(300)).unwrap();
    assert_eq!(wakes.count(), before + 1);
    assert_eq!(
        poll(&mut a, 7),
        Step::Keepalive { position: Lsn::new(300), reply_requested: false }
    );
    assert_eq!(
        (a.confirmed(), poll(&mut a, 50)),
        (Lsn::new(300), Step::Sleep(Some(start + Duration::from_secs(30))))
    );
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
