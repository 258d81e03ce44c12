//! Replication slots, on a real directory.

use loom::thread;
use syncrep_modelled::Lsn;
use syncrep_modelled::replslot::{NewSlot, SlotError, SlotStore};

use crate::explore::{Bound, explore};

const START: Lsn = Lsn::new(10);
const LATER: Lsn = Lsn::new(100);

#[test]
fn a_new_slot_keeps_its_wal_or_is_refused() {
    explore("", Bound::Exhaustive, || {
        let directory = tempfile::tempdir().unwrap();
        let store = SlotStore::open(&directory, Lsn::ZERO).unwrap();
        let trimmer = store.clone();
        let trim = thread::spawn(move || trimmer.trim(LATER));
        let created = store.create(NewSlot::physical("a", START), "first");
        let removed_below = trim.join().unwrap();
        match created {
            Ok(_) => assert!(removed_below <= START, "the slot's WAL was removed"),
            Err(error) => assert!(matches!(error, SlotError::Gap { oldest: LATER, .. })),
        }
    });
}

#[test]
fn a_displaced_holder_changes_nothing() {
    for removes in [false, true] {
        explore("", Bound::Exhaustive, move || {
            let directory = tempfile::tempdir().unwrap();
            let file = || std::fs::read(directory.path().join("slot-a.state")).ok();
            let store = SlotStore::open(&directory, Lsn::ZERO).unwrap();
            let old = store.create(NewSlot::physical("a", START), "old").unwrap();
            let stale = thread::spawn(move || match removes {
                true => old.remove(),
                false => old.advance(LATER, LATER).and_then(|()| old.sync()),
            });
            let new = store.take_over("a", "new");
            let found = (file(), store.list());
            let _ = stale.join().unwrap();
            assert_eq!((file(), store.list()), found);
            assert!(new.is_ok() || removes);
        });
    }
}
