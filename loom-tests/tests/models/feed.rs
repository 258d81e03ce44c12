//! A consumer follows a watermark, or the end of the WAL.

use syncrep_modelled::{Horizon, Level, Lsn};

use crate::explore::{Bound, explore};
use crate::world::World;

#[test]
fn a_consumer_sees_the_last_value_and_then_the_end() {
    explore("", Bound::Preemptions(2), || {
        let world = World::hinted("a");
        let (a, mut feed) = (world.connect("a"), world.rep.subscribe(Level::Flush));
        let a = world.spawn(|world| (a.replying(100), world.rep.close()));
        assert_eq!(feed.block().map(|horizon| horizon.lsn().get()), Some(100));
        assert_eq!(world.held_by(&["a"]), 100);
        assert_eq!(feed.block(), None);
        a.join().unwrap();
    });
}

#[test]
fn a_sender_is_woken_by_new_wal() {
    explore("", Bound::Preemptions(3), || {
        let world = World::with_wal("a", 0);
        let mut feed = world.rep.subscribe_wal_end();
        let writer = world.spawn(|world| world.rep.advance_wal_end(Lsn::new(100)));
        assert_eq!(feed.block(), Some(Horizon::WalEnd(Lsn::new(100))));
        writer.join().unwrap();
    });
}

#[test]
fn wal_written_under_a_new_policy_is_held_back() {
    explore("", Bound::Preemptions(2), || {
        let world = World::with_wal("", 0);
        let mut feed = world.rep.subscribe(Level::Flush);
        let writer = world.spawn(|world| {
            world.set_policy("a");
            world.rep.advance_wal_end(Lsn::new(100));
        });
        assert!(feed.poll_with(std::task::Waker::noop()).is_pending());
        writer.join().unwrap();
    });
}

#[test]
fn a_feed_turns_to_the_end_of_wal_when_the_policy_empties() {
    explore("", Bound::Preemptions(2), || {
        let world = World::with_wal("a", 100);
        let mut feed = world.rep.subscribe(Level::Flush);
        let change = world.spawn(|world| world.set_policy(""));
        assert_eq!(feed.block(), Some(Horizon::WalEnd(Lsn::new(100))));
        change.join().unwrap();
    });
}
