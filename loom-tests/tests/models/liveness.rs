//! Events that only together confirm a commit: one of them must notice.

use syncrep_modelled::{Level, Lsn, Positions, State};

use crate::explore::{Bound, explore};
use crate::world::{BOTH, Task, World};

#[test]
fn two_replies_that_make_a_quorum_release() {
    for policy in BOTH {
        // First flushes, replies that go by the hints, and one of each.
        for (a, b) in [(0, 0), (10, 10), (10, 0)] {
            explore(policy, Bound::Preemptions(2), move || {
                let world = World::hinted(policy);
                let (a, b) =
                    (world.connect_at("a", 10).replying(a), world.connect_at("b", 10).replying(b));
                let mut commit = Task::new(world.wait(100));
                let a = a.replying_meanwhile(100);
                let _peers = (b.replying(100), a.join().unwrap());
                commit.assert_succeeded();
                assert_eq!(world.flushed(), world.held_by(&["a", "b"]));
            });
        }
    }
}

#[test]
fn each_level_finds_its_own_quorum() {
    explore("", Bound::Preemptions(2), || {
        let world = World::hinted("ANY 2 (a, b, c)");
        let at = |write, flush| Positions::new(Lsn::new(write), Lsn::new(flush), Lsn::ZERO);
        let [a, b, c] = ["a", "b", "c"].map(|name| world.connect(name).reporting(at(10, 10)));
        let _c = c.reporting(at(10, 50));
        let a = loom::thread::spawn(move || a.reporting(at(100, 10)));
        let _peers = (b.reporting(at(90, 60)), a.join().unwrap());
        assert_eq!((world.rep.watermark(Level::Write).get(), world.flushed()), (90, 50));
    });
}

#[test]
fn three_replies_that_make_a_quorum_release() {
    explore("", Bound::Preemptions(2), || {
        let world = World::hinted("ANY 3 (*)");
        let [a, b, c] = ["a", "b", "c"].map(|name| world.connect_at(name, 10));
        let (a, b) = (a.replying_meanwhile(100), b.replying_meanwhile(100));
        let _peers = (c.replying(100), a.join().unwrap(), b.join().unwrap());
        assert_eq!(world.flushed(), world.held_by(&["a", "b", "c"]));
    });
}

#[test]
fn a_standby_that_was_already_ahead_still_decides() {
    for policy in BOTH {
        explore(policy, Bound::Preemptions(3), move || {
            let world = World::hinted(policy);
            let (a, b) = (world.connect_at("a", 10), world.connect_at("b", 10));
            let a = a.replying(50).replying_meanwhile(100);
            let _peers = (b.replying(100), a.join().unwrap());
            assert_eq!(world.flushed(), world.held_by(&["a", "b"]));
        });
    }
}

#[test]
fn the_next_standby_takes_over_while_it_replies() {
    for policy in ["a, b", "FIRST 1 (ANY 1 (a, x), b)"] {
        for disconnects in [true, false] {
            explore(policy, Bound::Preemptions(2), move || {
                let world = World::hinted(policy);
                let (a, b) = (world.connect_at("a", 10), world.connect_at("b", 10));
                let mut commit = Task::new(world.wait(100));
                let b = b.replying_meanwhile(100);
                // A flush of 0 is below the watermark, and yet ends a candidacy.
                let _a = (!disconnects).then(move || a.replying(0));
                let _b = b.join().unwrap();
                commit.assert_succeeded();
            });
        }
    }
}

#[test]
fn the_end_of_catch_up_completes_a_quorum() {
    for policy in BOTH {
        explore(policy, Bound::Preemptions(2), move || {
            let world = World::hinted(policy);
            let (mut a, b) = (world.connect_at("a", 10), world.connect_at("b", 10));
            a.handle.set_state(State::Catchup);
            let mut a = a.replying(100);
            let mut commit = Task::new(world.wait(100));
            let b = b.replying_meanwhile(100);
            a.handle.set_state(State::Streaming);
            let _b = b.join().unwrap();
            commit.assert_succeeded();
        });
    }
}

/// The hints may leave a laggard out under ANY. Under FIRST that would promote the next in line.
#[test]
fn a_lagging_first_standby_is_not_skipped() {
    explore("", Bound::Preemptions(3), || {
        let world = World::hinted("a, b");
        let (a, b) = (world.connect_at("a", 10), world.connect_at("b", 10));
        let a = a.replying_meanwhile(20);
        let _peers = (b.replying(100), a.join().unwrap());
        assert_eq!(world.flushed(), world.held_by(&["a"]));
    });
}

#[test]
fn a_lagging_standby_of_a_quorum_is_not_left_out() {
    withdraws_during_a_reply("ANY 2 (a, b)");
}

#[test]
fn a_zone_that_withdraws_is_not_left_out() {
    withdraws_during_a_reply("ALL (ANY 1 (a, x), ANY 1 (b, y))");
}

/// Enough hints are ahead, but one of those standbys withdraws before it is copied.
fn withdraws_during_a_reply(policy: &'static str) {
    explore("", Bound::Preemptions(2), move || {
        let world = World::hinted(policy);
        let (mut a, b) = (world.connect_at("a", 10), world.connect_at("b", 10));
        a = a.replying(20);
        let a = loom::thread::spawn(move || (a.handle.set_voting(false), a));
        let _peers = (b.replying(100), a.join().unwrap());
        world.assert_confirms_only_what_is_held_by(&["a", "b"]);
    });
}
