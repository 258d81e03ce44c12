//! A wait against everything that can end it: one outcome, one wake-up, nothing left behind.
//!
//! Loom itself fails a model that leaks a waiter's node, or touches its cells out of turn.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use loom::sync::Notify;
use syncrep_modelled::Unconfirmed;

use crate::explore::{Bound, explore};
use crate::world::{Latch, Peer, Task, World};

fn world() -> (World, Peer) {
    let world = World::hinted("ANY 1 (a, b)");
    let a = world.connect_at("a", 10);
    (world, a)
}

#[test]
fn a_new_wait_is_released() {
    // A releaser that finds nobody queued does not become the combiner.
    for others in [0, 1] {
        explore("", Bound::Preemptions(3), move || {
            let (world, a) = world();
            let _others: Vec<_> = (0..others).map(|_| world.wait(200)).collect();
            let a = a.replying_meanwhile(100);
            let mut commit = Task::new(world.wait(100));
            assert!(commit.polled.is_pending() || world.flushed() == 100);
            let _a = a.join().unwrap();
            commit.assert_succeeded();
        });
    }
}

#[test]
fn a_blocked_thread_is_released() {
    explore("", Bound::Preemptions(3), || {
        let (world, a) = world();
        let a = a.replying_meanwhile(100);
        assert!(world.wait(100).block().is_ok());
        assert_eq!((world.held_by(&["a"]), world.flushed()), (100, 100));
        a.join().unwrap();
    });
}

#[test]
fn a_wait_beyond_the_reply_stays() {
    explore("", Bound::Preemptions(3), || {
        let (world, a) = world();
        let a = a.replying_meanwhile(99);
        let mut commit = Task::new(world.wait(100));
        let a = a.join().unwrap();
        assert_eq!(commit.outcome(), None);
        let _a = a.replying(100);
        commit.assert_succeeded();
    });
}

#[test]
fn a_canceller_and_the_waiter_agree() {
    explore("", Bound::Preemptions(2), || {
        let (world, a) = world();
        let wait = world.wait(100);
        let canceller = wait.canceller();
        let a = a.replying_meanwhile(100);
        let cancel = world.spawn(move |world| {
            let was_confirmed = world.flushed() == 100;
            let outcome = canceller.cancel().map(drop);
            assert!(outcome.is_ok() || !was_confirmed, "confirmation must win");
            assert!(outcome.is_err() || world.held_by(&["a"]) == 100);
            outcome
        });
        let mut commit = Task::new(wait);
        let (told, _a) = (cancel.join().unwrap(), a.join().unwrap());
        assert_eq!(commit.outcome(), Some(told));
    });
}

#[test]
fn explaining_a_wait_does_not_cost_it_its_wake_up() {
    explore("", Bound::Preemptions(2), || {
        let (world, a) = world();
        let mut commit = Task::new(world.wait(100));
        let a = a.replying_meanwhile(100);
        commit.wait.explain();
        let _a = a.join().unwrap();
        commit.assert_succeeded();
    });
}

#[test]
fn a_deadline_loses_to_an_earlier_confirmation() {
    explore("", Bound::Preemptions(3), || {
        let (world, a) = world();
        let mut wait = world.wait(100);
        let a = a.replying_meanwhile(100);
        let was_confirmed = world.flushed() == 100;
        let outcome = wait.block_for(Duration::ZERO);
        match outcome {
            Ok(_) => assert_eq!(world.held_by(&["a"]), 100),
            Err(why) => assert_eq!((why, was_confirmed), (Unconfirmed::TimedOut, false)),
        }
        let _a = a.join().unwrap();
        assert_eq!(wait.block(), outcome);
    });
}

#[test]
fn a_dropped_wait_takes_nobody_with_it() {
    explore("", Bound::Preemptions(3), || {
        let (world, a) = world();
        let (dropped, mut kept) = (Task::new(world.wait(100)), Task::new(world.wait(100)));
        let a = a.replying_meanwhile(100);
        drop(dropped.wait);
        let _a = a.join().unwrap();
        assert_eq!(Arc::strong_count(&dropped.latch), 1, "the waker has leaked");
        kept.assert_succeeded();
    });
}

#[test]
fn cancelled_waits_are_freed_without_a_reply() {
    explore("", Bound::Preemptions(3), || {
        let world = World::new("a");
        // Two to a segment. The last segment always stays, for the next wait.
        let [first, second, _third] = [100, 200, 300].map(|offset| world.wait(offset));
        let other = loom::thread::spawn(move || drop(first));
        drop(second);
        other.join().unwrap();
        assert_eq!(syncrep_modelled::live_segments(), 1);
    });
}

#[test]
fn the_latest_waker_is_woken() {
    explore("", Bound::Preemptions(4), || {
        let (world, a) = world();
        let first = Task::new(world.wait(100));
        let a = a.replying_meanwhile(100);
        let mut second = Task::new(first.wait);
        let _a = a.join().unwrap();
        assert_eq!(Arc::strong_count(&first.latch), 1, "the old waker has leaked");
        second.assert_succeeded();
    });
}

#[test]
fn closing_ends_a_new_wait() {
    explore("", Bound::Preemptions(3), || {
        let (world, _a) = world();
        let close = world.spawn(|world| world.rep.close());
        let mut commit = Task::new(world.wait(100));
        close.join().unwrap();
        assert_eq!(commit.outcome(), Some(Err(Unconfirmed::Closed)));
    });
}

#[test]
fn closing_ends_a_wait_in_the_backlog() {
    explore("", Bound::Preemptions(2), || {
        let world = World::hinted("a");
        let a = world.connect_at("a", 10);
        let mut commit = Task::new(world.wait(100));
        // This moves it from the inbox to the backlog.
        let replying = a.replying(20).replying_meanwhile(30);
        world.rep.close();
        let _a = replying.join().unwrap();
        assert_eq!(commit.outcome(), Some(Err(Unconfirmed::Closed)));
    });
}

#[test]
fn a_confirmation_before_closing_wins() {
    type End = fn(&World);
    for end in [(|world| world.rep.close()) as End, |world| _ = world.set_policy("")] {
        explore("", Bound::Preemptions(3), move || {
            let (world, a) = world();
            let a = world.spawn(move |world| (a.replying(100), end(&world)));
            let mut commit = Task::new(world.wait(100));
            let _a = a.join().unwrap();
            commit.assert_succeeded();
        });
    }
}

#[test]
fn a_combiner_takes_on_the_work_that_is_left_to_it() {
    explore("", Bound::Preemptions(2), || {
        let (world, a) = world();
        let b = world.connect_at("b", 10);
        let (mut low, mut high) = (Task::new(world.wait(50)), Task::new(world.wait(100)));
        let a = a.replying_meanwhile(50);
        let _peers = (b.replying(100), a.join().unwrap());
        low.assert_succeeded();
        high.assert_succeeded();
    });
}

#[test]
fn a_wait_that_arrives_during_a_drain_is_kept() {
    explore("", Bound::Preemptions(2), || {
        let (world, a) = world();
        let abandoned = world.wait(200);
        let cancel = loom::thread::spawn(move || drop(abandoned));
        let a = a.replying_meanwhile(100);
        let mut commit = Task::new(world.wait(100));
        let _done = (cancel.join().unwrap(), a.join().unwrap());
        commit.assert_succeeded();
    });
}

/// The slow waker returns only once a later wait has been woken.
#[test]
fn a_stalled_waker_holds_up_no_later_batch() {
    struct Stall {
        entered: Notify,
        later: Arc<Latch>,
        resume: Notify,
    }
    impl Wake for Stall {
        fn wake(self: Arc<Self>) {
            self.later.waker().wake();
            self.entered.notify();
            while self.later.wakes() < 2 {
                self.resume.wait();
            }
        }
    }
    explore("", Bound::Exhaustive, || {
        let (world, a) = world();
        let b = world.connect_at("b", 10);
        let stall =
            Arc::new(Stall { entered: Notify::new(), later: Latch::new(), resume: Notify::new() });
        let (mut slow, mut later) = (world.wait(50), world.wait(100));
        assert!(slow.poll_with(&Waker::from(Arc::clone(&stall))).is_pending());
        assert!(later.poll_with(&stall.later.waker()).is_pending());

        let a = a.replying_meanwhile(50);
        while stall.later.wakes() == 0 {
            stall.entered.wait();
        }
        let _b = b.replying(100);
        assert_eq!(stall.later.wakes(), 2, "the later wait is held up");
        stall.resume.notify();
        a.join().unwrap();
    });
}
