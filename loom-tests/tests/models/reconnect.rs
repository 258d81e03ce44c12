//! One standby is in two slots during a scan.

use crate::explore::{Bound, explore};
use crate::world::World;

const TWO_COPIES: [&str; 3] = ["ANY 2 (a, b)", "FIRST 2 (a, b)", "ALL (ANY 2 (a, b))"];

#[test]
fn overlapping_connections_are_one_vote() {
    for policy in TWO_COPIES {
        explore(policy, Bound::Preemptions(2), move || {
            let world = World::hinted(policy);
            let (_old, b) = (world.connect_at("a", 100), world.connect_at("b", 10));
            let new = world.spawn(|world| world.connect_at("a", 100));
            let _peers = (b.replying(20), new.join().unwrap());
            world.assert_confirms_only_what_is_held_by(&["a", "b"]);
        });
    }
}

/// The identity is interned anew here, so the tally could not tell that the two are one.
#[test]
fn leaving_and_returning_to_a_later_slot_is_one_vote() {
    for policy in TWO_COPIES {
        explore(policy, Bound::Preemptions(2), move || {
            let world = World::new(policy);
            let (old, b) = (world.connect_at("a", 100), world.connect_at("b", 10));
            let b = b.replying_meanwhile(20);
            drop(old);
            let (_z, new) = (world.connect("z"), world.connect_at("a", 100));
            assert_eq!(new.handle.snapshot().slot(), 2);
            let _b = b.join().unwrap();
            world.assert_confirms_only_what_is_held_by(&["a", "b"]);
        });
    }
}
