//! A slot changes hands while it is being read.

use std::sync::atomic::{AtomicBool, Ordering};

use syncrep_modelled::{Lsn, Positions};

use crate::explore::{Bound, explore};
use crate::world::{BOTH, World};

#[test]
fn an_unlisted_standby_cannot_vote_from_a_reused_slot() {
    for policy in BOTH {
        for new in [World::new, World::hinted] {
            explore(policy, Bound::Preemptions(1), move || {
                let world = new(policy);
                let (a, b) = (world.connect_at("a", 10), world.connect_at("b", 10));
                let z = world.spawn(|world| (drop(a), world.connect_at("z", 100)).1);
                let (_b, z) = (b.replying(100), z.join().unwrap());
                assert_eq!(z.handle.snapshot().slot(), 0);
                world.assert_confirms_only_what_is_held_by(&["a", "b"]);
            });
        }
    }
}

#[test]
fn a_snapshot_outlives_its_sender() {
    static CONFIRMED_AFTER_IT_LEFT: AtomicBool = AtomicBool::new(false);
    explore("", Bound::Preemptions(3), || {
        let world = World::new("ANY 2 (a, b)");
        let (a, b) = (world.connect_at("a", 100), world.connect_at("b", 10));
        let b = b.replying_meanwhile(100);
        drop(a);
        let when_it_left = world.flushed();
        let _b = b.join().unwrap();
        assert!(when_it_left >= 10, "a confirmation left with its standby");
        world.assert_confirms_only_what_is_held_by(&["a", "b"]);
        CONFIRMED_AFTER_IT_LEFT.fetch_or(world.flushed() > when_it_left, Ordering::Relaxed);
    });
    assert!(CONFIRMED_AFTER_IT_LEFT.load(Ordering::Relaxed));
}

#[test]
fn no_snapshot_mixes_two_replies_or_two_owners() {
    explore("", Bound::Exhaustive, || {
        let world = World::new("a");
        let at = |offset| Positions::all(Lsn::new(offset));
        let a = world.connect("a").reporting(at(10));
        let churn = world.spawn(move |world| {
            drop(a.reporting(at(20)));
            world.connect("z").reporting(at(30))
        });
        for (name, snapshot) in world.rep.snapshots().iter() {
            let replies = if name == "a" { [10, 20] } else { [0, 30] };
            let replies = replies.map(at);
            assert!(replies.contains(&snapshot.positions()), "{name} never said {snapshot:?}");
        }
        churn.join().unwrap();
    });
}
