//! Decisions finish out of order.

use syncrep_modelled::{Level, Lsn, Positions};

use crate::explore::{Bound, explore};
use crate::world::{Task, World};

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

/// A decision that is the same at every level is raised in a cell of its own.
#[test]
fn a_decision_for_all_levels_and_one_for_a_single_level_both_count() {
    explore("", Bound::Preemptions(2), || {
        let world = World::hinted("ANY 1 (a, b)");
        let (a, b) = (world.connect_at("a", 10), world.connect_at("b", 10));
        let mut written = Task::new(world.rep.wait(Lsn::new(50), Level::Write));
        let a = loom::thread::spawn(move || a.reporting(Positions::all(Lsn::new(50))));
        let _peers = (b.replying(100), a.join().unwrap());
        assert_eq!(Level::ALL.map(|level| world.rep.watermark(level).get()), [50, 100, 50]);
        written.assert_succeeded();
    });
}
