//! The queue's own machinery. Under loom a segment has two cells, a pass has two steps, and a
//! thread's fourth wait in a row goes to a shard of its own.

use syncrep_modelled::{Level, Unconfirmed, live_segments};

use crate::explore::{Bound, explore};
use crate::world::{Task, World};

#[test]
fn waits_that_race_for_a_new_segment_are_all_released() {
    for earlier in [0, 2] {
        explore("", Bound::Preemptions(2), move || {
            let world = World::hinted("a");
            let a = world.connect_at("a", 10);
            let mut commits: Vec<_> = (0..earlier).map(|_| Task::new(world.wait(100))).collect();
            let other = world.spawn(|world| Task::new(world.wait(100)));
            commits.extend([Task::new(world.wait(100)), other.join().unwrap()]);
            let _a = a.replying(100);
            commits.iter_mut().for_each(Task::assert_succeeded);
        });
    }
}

/// The reply of 20 makes a pass, which may come to the cell between its claim and its publication.
#[test]
fn a_wait_whose_cell_is_skipped_takes_another() {
    explore("", Bound::Preemptions(2), || {
        let world = World::hinted("a");
        let a = world.connect_at("a", 10).replying_meanwhile(20);
        let mut commit = Task::new(world.wait(100));
        let a = a.join().unwrap();
        assert_eq!(world.rep.status().waits(Level::Flush).waiting(), 1);
        let _a = a.replying(100);
        commit.assert_succeeded();
    });
}

#[test]
fn a_drain_of_several_passes_is_finished_by_somebody() {
    explore("", Bound::Preemptions(2), || {
        let world = World::hinted("ANY 1 (a, b)");
        let (a, b) = (world.connect_at("a", 10), world.connect_at("b", 10));
        let mut commits = [50, 100, 50].map(|offset| Task::new(world.wait(offset)));
        let a = a.replying_meanwhile(50);
        let _peers = (b.replying(100), a.join().unwrap());
        commits.iter_mut().for_each(Task::assert_succeeded);
    });
}

#[test]
fn the_first_wait_in_a_bulk_shard_is_released() {
    explore("", Bound::Preemptions(2), || {
        let world = World::hinted("a");
        let a = world.connect_at("a", 10);
        let _earlier = [(); 3].map(|()| world.wait(200));
        let a = a.replying_meanwhile(100);
        let mut commit = Task::new(world.wait(100));
        let _a = a.join().unwrap();
        commit.assert_succeeded();
    });
}

#[test]
fn threads_that_sleep_on_one_futex_are_all_woken() {
    explore("", Bound::Preemptions(1), || {
        let world = World::hinted("a");
        let a = world.connect_at("a", 10);
        let waits = [world.wait(100), world.wait(100)];
        let blocked = waits.map(|mut wait| loom::thread::spawn(move || wait.block()));
        let a = a.replying_meanwhile(100);
        blocked.into_iter().for_each(|thread| assert!(thread.join().unwrap().is_ok()));
        a.join().unwrap();
    });
}

#[test]
fn a_canceller_wakes_a_thread_that_was_polled_and_then_blocked() {
    explore("", Bound::Preemptions(3), || {
        let world = World::hinted("a");
        let mut commit = Task::new(world.wait(100));
        let canceller = commit.wait.canceller();
        let cancel = loom::thread::spawn(move || canceller.cancel());
        assert_eq!(commit.wait.block(), Err(Unconfirmed::Cancelled));
        assert_eq!(cancel.join().unwrap(), Err(Unconfirmed::Cancelled));
    });
}

#[test]
fn a_wait_may_outlive_its_coordinator_and_the_last_of_them_frees_everything() {
    explore("", Bound::Preemptions(2), || {
        let world = World::hinted("a");
        let mut wait = world.wait(100);
        let waiter = loom::thread::spawn(move || wait.cancel());
        drop(world);
        assert!(waiter.join().unwrap().is_err());
        assert_eq!(live_segments(), 0);
    });
}

#[test]
fn a_segment_is_freed_only_after_its_last_reader() {
    explore("", Bound::Preemptions(3), || {
        let world = World::hinted("a");
        let a = world.connect_at("a", 10);
        let [mut first, second, _in_next_segment] = [20, 20, 200].map(|offset| world.wait(offset));
        let _a = a.replying(20);
        let other = loom::thread::spawn(move || drop(second));
        assert!(first.cancel().is_ok());
        other.join().unwrap();
        assert_eq!(live_segments(), 1);
    });
}
