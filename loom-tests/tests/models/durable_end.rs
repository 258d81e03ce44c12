//! The primary's own sync races with replies, waits and changes of policy.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use loom::thread::{self, JoinHandle};
use syncrep_modelled::{DurableEnd, Lsn, Unconfirmed};

use crate::explore::{Bound, explore};
use crate::world::{BOTH, Task, World};

/// The log is synced up to 10, and written up to 100.
fn syncing(policy: &str) -> (World, DurableEnd) {
    let world = World::with_wal(policy, 10);
    let durable_end = world.rep.overlap_syncs();
    world.rep.advance_wal_end(Lsn::new(100));
    (world, durable_end)
}

/// The flag says that the sync has returned. Loom does not see it, so it orders nothing.
fn sync_meanwhile(durable_end: DurableEnd) -> (JoinHandle<()>, Arc<AtomicBool>) {
    let is_synced = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&is_synced);
    let sync = move || {
        flag.store(true, Ordering::Relaxed);
        durable_end.advance(Lsn::new(100));
    };
    (thread::spawn(sync), is_synced)
}

#[test]
fn the_later_of_a_reply_and_the_sync_releases_the_commit() {
    for policy in BOTH {
        explore(policy, Bound::Preemptions(3), move || {
            let (world, durable_end) = syncing(policy);
            let (a, _b) = (world.connect_at("a", 10), world.connect_at("b", 100));
            let mut commit = Task::new(world.wait(100));
            let (sync, is_synced) = sync_meanwhile(durable_end);
            let _a = a.replying(100);
            assert!(world.flushed() == 10 || is_synced.load(Ordering::Relaxed), "it is not synced");
            sync.join().unwrap();
            commit.assert_succeeded();
        });
    }
}

#[test]
fn under_an_empty_policy_a_new_wait_ends_with_the_sync() {
    explore("", Bound::Preemptions(3), || {
        let (world, durable_end) = syncing("");
        let (sync, is_synced) = sync_meanwhile(durable_end);
        let mut commit = Task::new(world.wait(100));
        assert!(
            commit.polled.is_pending() || is_synced.load(Ordering::Relaxed),
            "it is not synced"
        );
        sync.join().unwrap();
        assert_eq!(commit.outcome(), Some(Err(Unconfirmed::NotRequired)));
    });
}

#[test]
fn the_later_of_an_emptied_policy_and_the_sync_ends_the_wait() {
    explore("", Bound::Preemptions(2), || {
        let (world, durable_end) = syncing("a");
        let mut commit = Task::new(world.wait(100));
        let (sync, is_synced) = sync_meanwhile(durable_end);
        world.set_policy("");
        assert!(commit.latch.wakes() == 0 || is_synced.load(Ordering::Relaxed), "it is not synced");
        sync.join().unwrap();
        assert_eq!(commit.outcome(), Some(Err(Unconfirmed::NotRequired)));
    });
}

#[test]
fn a_policy_that_is_set_before_the_sync_is_not_waived() {
    explore("", Bound::Preemptions(3), || {
        let (world, durable_end) = syncing("");
        let host = world.spawn(move |world| {
            world.set_policy("a");
            durable_end.advance(Lsn::new(100));
        });
        let mut commit = Task::new(world.wait(100));
        host.join().unwrap();
        assert_eq!(commit.outcome(), None);
        let _a = world.connect_at("a", 100);
        commit.assert_succeeded();
    });
}
