//! A policy is established when its own standbys have the WAL that it inherited, and no sooner.

use syncrep_modelled::Lsn;

use crate::explore::{Bound, explore};
use crate::world::{Task, World};

#[test]
fn a_reply_below_the_watermark_establishes() {
    explore("", Bound::Preemptions(3), || {
        let world = World::with_wal("a", 100);
        let (_a, b) = (world.connect_at("a", 100), world.connect_at("b", 10));
        let b = b.replying_meanwhile(100);
        world.set_policy("b");
        let mut established = Task::new(world.rep.wait_established());
        assert!(established.polled.is_pending() || world.held_by(&["b"]) == 100);
        let _b = b.join().unwrap();
        established.assert_succeeded();
    });
}

#[test]
fn an_established_policy_covers_all_that_the_old_one_confirmed() {
    explore("", Bound::Preemptions(3), || {
        let world = World::with_wal("a", 10);
        let (a, _b) = (world.connect_at("a", 10), world.connect_at("b", 10));
        let a = world.spawn(|world| {
            world.rep.advance_wal_end(Lsn::new(100));
            a.replying(100)
        });
        world.set_policy("b");
        let _a = a.join().unwrap();
        if world.rep.is_established() {
            world.assert_confirms_only_what_is_held_by(&["b"]);
        }
    });
}
