//! The ways to wait, the ways a wait ends, and wakers that misbehave.

use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use support::*;
use syncrep::{Level, Lsn, Policy, SyncRep, Unconfirmed};

fn until_waiting(rep: &SyncRep, waits: u64) {
    while rep.status().waits(Level::Flush).waiting() < waits {
        thread::yield_now();
    }
}

#[test]
fn blocked_threads_are_released() {
    let rep = coordinator("a");
    thread::scope(|scope| {
        let blocked = [
            scope.spawn(|| flush_wait(&rep, 7).block()),
            scope.spawn(|| flush_wait(&rep, 7).block_for(Duration::MAX)),
            scope.spawn(|| flush_wait(&rep, 7).block_for(Duration::from_secs(3600))),
        ];
        until_waiting(&rep, 3);
        let _a = connect_at(&rep, "a", 9);
        for thread in blocked {
            let confirmed = thread.join().unwrap().unwrap();
            assert_eq!((confirmed.lsn(), confirmed.level()), (Lsn::new(7), Level::Flush));
        }
    });
}

#[tokio::test]
async fn a_wait_survives_a_lost_select_and_moves_between_tasks() {
    let rep = coordinator("a");
    let mut wait = flush_wait(&rep, 7);
    assert!(tokio::time::timeout(Duration::ZERO, &mut wait).await.is_err());
    let task = tokio::spawn(wait);
    tokio::task::yield_now().await;
    let _a = connect_at(&rep, "a", 7);
    assert!(task.await.unwrap().is_ok());
}

#[test]
fn waits_in_any_order_are_woken_exactly_when_due() {
    let rep = coordinator("a");
    let mut a = connect(&rep, "a");
    let mut offsets: Vec<u64> = (1..=200).flat_map(|offset| [offset; 3]).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut offsets);
    let wakes = Wakes::default();
    let _waits: Vec<_> = offsets.iter().map(|&n| wakes.watch(flush_wait(&rep, n))).collect();
    for offset in 1..=200 {
        a.reply(at(offset)).unwrap();
        assert_eq!(wakes.count() as u64, offset * 3);
    }
}

#[test]
fn only_the_latest_waker_is_woken() {
    let rep = coordinator("a");
    let (old, new) = (Wakes::default(), Wakes::default());
    let _wait = new.watch(old.watch(flush_wait(&rep, 1)));
    let _a = connect_at(&rep, "a", 1);
    assert_eq!((old.count(), new.count()), (0, 1));
}

#[test]
fn an_outcome_is_final() {
    let rep = coordinator("a");
    let (mut late, mut cancelled) = (flush_wait(&rep, 1), flush_wait(&rep, 1));
    assert_eq!(late.block_until(Instant::now()), Err(Unconfirmed::TimedOut));
    assert_eq!(cancelled.cancel(), Err(Unconfirmed::Cancelled));
    let _a = connect_at(&rep, "a", 1);
    assert_eq!(late.cancel(), Err(Unconfirmed::TimedOut));
    assert_eq!(cancelled.block(), Err(Unconfirmed::Cancelled));
}

#[test]
fn confirmation_wins_over_everything_and_closing_over_an_empty_policy() {
    let rep = coordinator("a");
    let mut queued = flush_wait(&rep, 1);
    let _a = connect_at(&rep, "a", 1);
    rep.set_policy(Policy::empty());
    assert_eq!(flush_wait(&rep, 2).block(), Err(Unconfirmed::NotRequired));
    rep.close();
    assert!(rep.is_closed());
    assert!(queued.canceller().cancel().is_ok() && queued.cancel().is_ok());
    assert!(flush_wait(&rep, 1).block_for(Duration::ZERO).is_ok());
    assert_eq!(flush_wait(&rep, 2).canceller().cancel(), Err(Unconfirmed::Closed));
}

#[test]
fn another_thread_cancels_a_blocked_wait() {
    let rep = coordinator("a");
    let mut wait = flush_wait(&rep, 1);
    let canceller = wait.canceller();
    let blocked = thread::spawn(move || wait.block());
    assert_eq!(canceller.cancel(), Err(Unconfirmed::Cancelled));
    assert_eq!(blocked.join().unwrap(), Err(Unconfirmed::Cancelled));
}

#[test]
fn a_policy_emptied_and_set_again_is_noticed_by_a_wait_that_was_never_polled() {
    let rep = coordinator("a");
    let mut wait = flush_wait(&rep, 1);
    rep.set_policy(Policy::empty());
    rep.set_policy(policy("a"));
    assert_eq!(peek(&mut wait), Some(Err(Unconfirmed::NotRequired)));
}

#[test]
fn dropping_the_last_handle_closes() {
    let rep = coordinator("a");
    let (a, wakes) = (connect(&rep, "a"), Wakes::default());
    let mut wait = wakes.watch(flush_wait(&rep, 1));
    drop(rep);
    assert_eq!(wakes.count(), 0, "a sender can still confirm it");
    drop(a);
    assert_eq!((wakes.count(), wait.block()), (1, Err(Unconfirmed::Closed)));
}

#[test]
fn a_wait_that_timed_out_can_be_explained_after_its_coordinator_has_gone() {
    let rep = coordinator("a");
    let mut waits = [1, 2].map(|offset| flush_wait(&rep, offset));
    waits.iter_mut().for_each(|wait| assert!(wait.block_for(Duration::ZERO).is_err()));
    drop((connect_at(&rep, "a", 1), rep));
    let expected = [syncrep::Explanation::Met, syncrep::Explanation::Closed];
    assert_eq!(waits.map(|wait| wait.explain()), expected.map(Some));
}

#[test]
fn a_polled_wait_times_out_as_a_blocked_one_does_unless_it_has_ended() {
    let (rep, wakes) = (coordinator("a"), Wakes::default());
    let mut late = wakes.watch(flush_wait(&rep, 20));
    let mut in_time = flush_wait(&rep, 10);
    let mut a = connect_at(&rep, "a", 10);
    assert!(in_time.time_out().is_ok() && flush_wait(&rep, 5).time_out().is_ok());
    assert_eq!(late.time_out(), Err(Unconfirmed::TimedOut));
    assert!(late.explain().unwrap().to_string().ends_with("a is 10 bytes behind"));

    a.reply(at(20)).unwrap();
    assert_eq!([late.time_out(), late.block(), late.cancel()], [Err(Unconfirmed::TimedOut); 3]);
    let counts = rep.status().waits(Level::Flush);
    assert_eq!(
        (counts.timed_out(), counts.cancelled(), counts.waiting(), wakes.count()),
        (1, 0, 0, 0)
    );
}

#[test]
fn a_panicking_waker_strands_nobody() {
    let rep = coordinator("a");
    let wakes = Wakes::default();
    let _before = wakes.watch(flush_wait(&rep, 1));
    let mut bad = flush_wait(&rep, 2);
    assert!(bad.poll_with(&waker(|| panic!("a bad waker"))).is_pending());
    let _after = [3, 4].map(|offset| wakes.watch(flush_wait(&rep, offset)));
    let mut a = connect_at(&rep, "a", 3);
    assert_eq!((wakes.count(), peek(&mut bad)), (2, Some(Ok(()))));
    a.reply(at(4)).unwrap();
    assert_eq!(wakes.count(), 3);
}

#[test]
fn a_waker_whose_panic_panics_when_it_is_dropped_strands_nobody() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            std::panic::panic_any(Bomb);
        }
    }
    let (rep, wakes) = (coordinator("a"), Wakes::default());
    let mut bad = flush_wait(&rep, 1);
    assert!(bad.poll_with(&waker(|| std::panic::panic_any(Bomb))).is_pending());
    let _next = wakes.watch(flush_wait(&rep, 2));
    // The test harness could not drop such a payload either.
    let reply = std::panic::AssertUnwindSafe(|| connect_at(&rep, "a", 2));
    let escaped = std::panic::catch_unwind(reply).map_err(std::mem::forget).is_err();
    assert_eq!((wakes.count(), escaped), (1, false));
}

#[test]
fn a_waker_may_call_back_whatever_woke_it() {
    type Event = fn(&SyncRep, syncrep::SenderHandle);
    let events: [Event; 5] = [
        |_, mut a| a.reply(at(10)).unwrap(),
        |_, a| drop(a),
        |_, mut a| a.set_voting(false),
        |rep, _a| _ = rep.set_policy(policy("b, a")),
        |rep, _a| _ = rep.set_policy(Policy::empty()),
    ];
    for event in events {
        let rep = coordinator("a, b");
        let (a, _b) = (connect_at(&rep, "a", 1), connect_at(&rep, "b", 10));
        let (wakes, inner) = (Wakes::default(), rep.clone());
        let mut first = flush_wait(&rep, 5);
        let _others = [6, 20].map(|offset| wakes.watch(flush_wait(&rep, offset)));
        let reenter = waker(move || {
            inner.set_policy(policy("c"));
            drop(flush_wait(&inner, 30));
            let _c = connect_at(&inner, "c", 20);
            assert!(inner.status().standbys().len() >= 2);
        });
        assert!(first.poll_with(&reenter).is_pending());
        event(&rep, a);
        assert_eq!((wakes.count(), flushed(&rep)), (2, 20));
    }
}

#[test]
fn a_slow_waker_delays_only_its_own_batch() {
    let rep = coordinator("ANY 1 (a, b)");
    let (mut a, mut b) = (connect(&rep, "a"), connect(&rep, "b"));
    let (stall, wakes) = (Arc::new(Barrier::new(2)), Wakes::default());
    let mut slow = flush_wait(&rep, 1);
    let stalled = Arc::clone(&stall);
    assert!(slow.poll_with(&waker(move || _ = (stalled.wait(), stalled.wait()))).is_pending());
    let _later = wakes.watch(flush_wait(&rep, 2));

    let replier = thread::spawn(move || a.reply(at(1)));
    stall.wait();
    b.reply(at(2)).unwrap();
    let woken_meanwhile = wakes.count();
    stall.wait();
    replier.join().unwrap().unwrap();
    assert_eq!(woken_meanwhile, 1);
}

#[test]
fn looking_at_a_wait_that_is_due_does_not_cost_it_its_wake_up() {
    let (rep, wakes) = (coordinator("a"), Wakes::default());
    let later = Arc::new(Mutex::new(wakes.watch(flush_wait(&rep, 1))));
    // Write is released first, so this waker runs while the other wait is due but not woken.
    let (mut first, watched) = (rep.wait(Lsn::new(1), Level::Write), Arc::clone(&later));
    let look = move || assert_eq!(watched.lock().unwrap().explain(), None);
    assert!(first.poll_with(&waker(look)).is_pending());
    let _a = connect_at(&rep, "a", 1);
    assert_eq!(wakes.count(), 1);
}

#[test]
fn a_waker_that_panics_when_it_is_dropped_does_not_disturb_blocking_or_cancelling() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("a bad waker");
        }
    }
    let (rep, bomb) = (coordinator("a"), Bomb);
    let mut wait = flush_wait(&rep, 1);
    let mut bad = Some(waker(move || _ = &bomb));
    assert!(wait.poll_with(bad.as_ref().unwrap()).is_pending());
    bad.take();
    assert_eq!(wait.block_for(Duration::ZERO), Err(Unconfirmed::TimedOut));
    assert_eq!(rep.status().waits(Level::Flush).waiting(), 0);

    let (mut wait, bomb) = (flush_wait(&rep, 1), Bomb);
    let mut bad = Some(waker(move || _ = &bomb));
    assert!(wait.poll_with(bad.as_ref().unwrap()).is_pending());
    bad.take();
    assert_eq!(wait.cancel(), Err(Unconfirmed::Cancelled));
}

#[test]
fn a_wait_that_is_given_up_drops_its_waker_at_once() {
    let rep = coordinator("a");
    let _others: Vec<_> = (1..10).map(|offset| flush_wait(&rep, offset)).collect();
    let task = Arc::new(Mutex::new(()));
    let (mut wait, held) = (flush_wait(&rep, 99), Arc::clone(&task));
    assert!(wait.poll_with(&waker(move || drop(held.lock()))).is_pending());
    drop(wait);
    assert_eq!(Arc::strong_count(&task), 1);
}

#[test]
fn the_status_counts_waits_by_level_and_outcome() {
    let rep = coordinator("a");
    let mut waits = [40, 10, 20, 30, 50].map(|offset| flush_wait(&rep, offset));
    let _applied = rep.wait(Lsn::new(99), Level::Apply);
    let mut feed = rep.subscribe(Level::Write);
    assert!(feed.poll_with(&Wakes::default().waker()).is_pending());
    let waiting = |level| {
        let counts = rep.status().waits(level);
        (counts.waiting(), counts.oldest().map(Lsn::get))
    };
    assert_eq!(Level::ALL.map(waiting), [(0, None), (5, Some(10)), (1, Some(99))]);

    let _ = (waits[1].cancel(), waits[2].block_for(Duration::ZERO));
    assert_eq!(waiting(Level::Flush), (3, Some(30)));
    let _a = connect_at(&rep, "a", 40);
    assert_eq!(waiting(Level::Flush), (1, Some(50)));
    rep.set_policy(Policy::empty());
    drop(flush_wait(&rep, 60));
    rep.close();
    let _ = [60, 70, 80].map(|offset| flush_wait(&rep, offset));

    let flush = rep.status().waits(Level::Flush);
    assert_eq!((flush.waiting(), flush.oldest()), (0, None));
    assert_eq!((flush.confirmed(), flush.cancelled(), flush.timed_out()), (2, 1, 1));
    assert_eq!((flush.not_required(), flush.closed()), (2, 3));
}
