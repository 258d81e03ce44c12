//! The policy changes under replies and waits.

use syncrep_modelled::{Lsn, Unconfirmed};

use crate::explore::{Bound, explore};
use crate::world::{BOTH, Task, World};

/// Both orders need `b`. Only `a`'s old rank beside `c`'s new one could leave it out.
#[test]
fn reordered_priorities_are_never_mixed() {
    explore("", Bound::Preemptions(3), || {
        let world = World::hinted("FIRST 2 (a, b, c)");
        let [a, _b, _c] = [("a", 90), ("b", 10), ("c", 100)].map(|(n, at)| world.connect_at(n, at));
        let a = a.replying_meanwhile(100);
        world.set_policy("FIRST 2 (c, b, a)");
        let _a = a.join().unwrap();
        world.assert_confirms_only_what_is_held_by(&["b"]);
    });
}

#[test]
fn a_replaced_policy_confirms_no_later_wal() {
    for tighter in BOTH {
        explore(tighter, Bound::Preemptions(2), move || {
            let world = World::with_wal("ANY 1 (a, b)", 20);
            let (a, b) = (world.connect_at("a", 10), world.connect_at("b", 10));
            let b = b.replying_meanwhile(20);
            world.set_policy(tighter);
            world.rep.advance_wal_end(Lsn::new(100));
            let _peers = (a.replying(100), b.join().unwrap());
            world.assert_confirms_only_what_is_held_by(&["b"]);
        });
    }
}

#[test]
fn a_policy_is_out_of_force_once_its_successor_can_be_read() {
    explore("", Bound::Preemptions(3), || {
        // The scan of `b`, which is outranked, may be the one to find the reply of `a`.
        let world = World::with_wal("a, b", 100);
        let (a, b) = (world.connect_at("a", 10), world.connect_at("b", 10));
        let b = b.replying_meanwhile(20);
        let change = world.spawn(|world| world.set_policy("c"));
        let _a = if world.rep.policy() == "c".parse().unwrap() { a.replying(100) } else { a };
        let _done = (b.join().unwrap(), change.join().unwrap());
        assert_eq!(world.flushed(), 10);
    });
}

#[test]
fn a_relaxed_policy_releases_without_another_reply() {
    for policy in BOTH {
        explore(policy, Bound::Preemptions(2), move || {
            let world = World::hinted(policy);
            let (a, _b) = (world.connect_at("a", 10), world.connect_at("b", 10));
            let mut commit = Task::new(world.wait(100));
            let a = a.replying_meanwhile(100);
            world.set_policy("a");
            let _a = a.join().unwrap();
            commit.assert_succeeded();
        });
    }
}

#[test]
fn an_emptied_policy_ends_a_wait_truthfully() {
    explore("", Bound::Preemptions(3), || {
        let world = World::hinted("a");
        let _a = world.connect_at("a", 50);
        let change = world.spawn(|world| world.set_policy(""));
        let mut commit = Task::new(world.wait(100));
        change.join().unwrap();
        assert_eq!(commit.outcome(), Some(Err(Unconfirmed::NotRequired)));
    });
}

#[test]
fn a_policy_emptied_and_set_again_ends_the_waits_before_it_only() {
    explore("", Bound::Preemptions(2), || {
        let world = World::hinted("a");
        let a = world.connect_at("a", 10);
        let before = world.wait(100);
        // This moves it from the inbox to the backlog.
        let a = a.replying(20);
        let change = world.spawn(|world| (world.set_policy(""), world.set_policy("a")));
        let (mut before, mut during) = (Task::new(before), Task::new(world.wait(100)));
        change.join().unwrap();
        assert_eq!(before.outcome(), Some(Err(Unconfirmed::NotRequired)));
        assert_ne!(during.outcome(), Some(Ok(())));

        let mut after = Task::new(world.wait(100));
        assert_eq!(after.outcome(), None);
        let _a = a.replying(100);
        after.assert_succeeded();
        assert!(during.outcome().is_some(), "the wait is stranded");
    });
}

#[test]
fn a_policy_that_can_be_read_is_never_not_required() {
    explore("", Bound::Preemptions(3), || {
        let world = World::new("");
        let change = world.spawn(|world| world.set_policy("a"));
        let was_set = !world.rep.policy().is_empty();
        let mut commit = Task::new(world.wait(100));
        change.join().unwrap();
        assert!(!was_set || commit.outcome().is_none());
    });
}

#[test]
fn of_two_racing_changes_the_later_governs() {
    explore("", Bound::Preemptions(1), || {
        let world = World::hinted("ANY 2 (a, b)");
        let (a, _b) = (world.connect_at("a", 10), world.connect_at("b", 10));
        let a = a.replying_meanwhile(100);
        let emptied = world.spawn(|world| world.set_policy(""));
        let relaxed = world.set_policy("ANY 1 (a, b)");
        let (emptied, _a) = (emptied.join().unwrap(), a.join().unwrap());

        assert_ne!(emptied, relaxed);
        assert_eq!(world.rep.policy().is_empty(), emptied > relaxed);
        let mut unreplicated = Task::new(world.wait(200));
        if emptied > relaxed {
            assert_eq!(unreplicated.outcome(), Some(Err(Unconfirmed::NotRequired)));
        } else {
            assert_eq!((unreplicated.outcome(), world.flushed()), (None, world.held_by(&["a"])));
        }
    });
}

/// The policy may be back before the thread that emptied it gets to the waiters.
#[test]
fn a_policy_set_again_by_another_thread_hides_no_emptying() {
    explore("", Bound::Preemptions(3), || {
        let world = World::new("a");
        let mut commit = Task::new(world.wait(100));
        let emptied = world.spawn(|world| world.set_policy(""));
        world.set_policy("a");
        emptied.join().unwrap();
        assert_eq!(commit.outcome(), Some(Err(Unconfirmed::NotRequired)));
    });
}

#[test]
fn a_newly_listed_standby_decides() {
    explore("", Bound::Preemptions(2), || {
        let world = World::hinted("a");
        let b = world.connect_at("b", 10).replying_meanwhile(100);
        world.set_policy("b");
        let _b = b.join().unwrap();
        assert_eq!(world.flushed(), world.held_by(&["b"]));
    });
}
