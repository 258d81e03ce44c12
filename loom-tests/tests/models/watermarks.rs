//! Decisions finish out of order.

use crate::explore::{Bound, explore};
use crate::world::World;

#[test]
fn watermarks_never_go_back() {
    for policy in ["ANY 1 (a, b)", "FIRST 1 (a, b)", "ALL (ANY 1 (a, b))"] {
        explore(policy, Bound::Preemptions(3), move || {
            let world = World::new(policy);
            let (a, b) = (world.connect_at("a", 10), world.connect_at("b", 10));
            let b = world.spawn(|world| (world.flushed(), b.replying(50), world.flushed()));
            // A decision from before this reply, or after it, may be the last to publish.
            let _a = a.replying(100);
            let (before, _b, after) = b.join().unwrap();
            assert!(before <= after, "the watermark went from {before} to {after}");
            assert_eq!(world.flushed(), world.held_by(&["a"]));
        });
    }
}
