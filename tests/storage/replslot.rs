//! Replication slots: leases, retention, and what is on disk.

use std::fs;
use std::path::Path;

use support::child::{self, scratch};
use syncrep::replslot::{Lease, NewSlot, SlotError, SlotStore};
use syncrep::{Feedback, Kind, Lsn};

fn open(directory: impl AsRef<Path>) -> SlotStore {
    SlotStore::open(directory, Lsn::ZERO).unwrap()
}

fn create(store: &SlotStore, name: &str, offset: u64) -> Lease {
    store.create(NewSlot::physical(name, offset.into()), "creator").unwrap()
}

fn advance(lease: &Lease, offset: u64) {
    lease.advance(offset.into(), offset.into()).unwrap();
}

fn positions(store: &SlotStore) -> Vec<(u64, u64)> {
    store.list().iter().map(|slot| (slot.restart().get(), slot.confirmed().get())).collect()
}

#[test]
fn positions_only_advance_and_only_synced_ones_survive_or_free_wal() {
    let directory = scratch();
    let store = open(&directory);
    let lease = store.create(NewSlot::logical("a", 10.into(), 20.into()), "me").unwrap();
    lease.advance(99.into(), 30.into()).unwrap();
    advance(&lease, 5);
    assert_eq!((positions(&store), store.trim(Lsn::MAX).get()), (vec![(30, 30)], 10));
    store.sync().unwrap();
    advance(&lease, 40);
    assert_eq!([25, 99].map(|wanted| store.trim(Lsn::new(wanted)).get()), [25, 30]);

    drop((lease, store));
    let store = open(&directory);
    assert_eq!((positions(&store), store.list()[0].kind()), (vec![(30, 30)], Kind::Logical));
    store.acquire("a", "me").unwrap().remove().unwrap();
    drop(store);
    assert_eq!(open(&directory).list(), []);
}

#[test]
fn a_temporary_slot_holds_wal_until_its_lease_goes() {
    let directory = scratch();
    let store = open(&directory);
    let lease = store.create(NewSlot::physical("t", 10.into()).temporary(true), "me").unwrap();
    advance(&lease, 20);
    lease.sync().unwrap();
    assert_eq!((store.trim(99.into()).get(), fs::read_dir(&directory).unwrap().count()), (20, 1));
    drop(lease);
    assert_eq!((store.trim(99.into()).get(), store.list()), (99, vec![]));
}

#[test]
fn a_lease_is_exclusive() {
    let directory = scratch();
    let store = open(&directory);
    let old = create(&store, "a", 10);
    let refusal = store.acquire("a", "second").unwrap_err().to_string();
    assert_eq!(refusal, r#"replication slot "a" is in use by "creator""#);
    let again = store.create(NewSlot::physical("a", 99.into()), "second");
    assert!(matches!(again, Err(SlotError::AlreadyExists(_))));
    assert!(matches!(store.acquire("b", "second"), Err(SlotError::NotFound(_))));

    let new = store.take_over("a", "second").unwrap();
    for attempt in
        [old.advance(99.into(), 99.into()), old.sync(), old.check_resume(10.into()), old.remove()]
    {
        assert!(matches!(attempt, Err(SlotError::Displaced(_))));
    }
    assert_eq!((new.info().unwrap().holder(), positions(&store)), (Some("second"), vec![(10, 10)]));
}

#[test]
fn starting_before_what_is_kept_is_a_gap() {
    let directory = scratch();
    let store = SlotStore::open(&directory, 10.into()).unwrap();
    let oldest = |result: Result<(), SlotError>| match result {
        Err(SlotError::Gap { oldest, .. }) => Some(oldest.get()),
        other => other.map(|()| None).unwrap(),
    };
    assert_eq!(oldest(store.create(NewSlot::physical("p", 9.into()), "me").map(drop)), Some(10));
    let physical = create(&store, "p", 50);
    let logical = store.create(NewSlot::logical("l", 30.into(), 40.into()), "me").unwrap();
    assert_eq!(store.trim(99.into()).get(), 30);
    assert_eq!([49, 50].map(|from| oldest(physical.check_resume(from.into()))), [Some(50), None]);
    assert_eq!([39, 40].map(|from| oldest(logical.check_resume(from.into()))), [Some(40), None]);
}

#[test]
fn a_slot_past_the_cap_is_lost_for_good() {
    let directory = scratch();
    let store = open(&directory);
    store.set_cap(Some(50));
    let leases =
        [("behind", 49), ("edge", 50), ("unsynced", 10)].map(|(n, at)| create(&store, n, at));
    advance(&leases[2], 70);
    assert_eq!(store.trim(100.into()).get(), 50);
    assert!(matches!(leases[0].advance(99.into(), 99.into()), Err(SlotError::Lost(_))));
    assert!(matches!(leases[0].check_resume(99.into()), Err(SlotError::Lost(_))));
    drop((leases, store));

    let lost = |store: SlotStore| Vec::from_iter(store.list().iter().map(|slot| slot.is_lost()));
    assert_eq!(lost(open(&directory)), [true, false, false]);
    assert_eq!(lost(SlotStore::open(&directory, 51.into()).unwrap()), [true, true, false]);
}

#[test]
fn names_follow_the_rule_of_postgres() {
    let directory = scratch();
    let store = open(&directory);
    for name in ["", "A", "../a", "a/b", "a.b", "a b", "é", "a\0", &"n".repeat(64)] {
        let created = store.create(NewSlot::physical(name, Lsn::ZERO), "me");
        assert!(matches!(created, Err(SlotError::InvalidName(_))), "{name:?}");
    }
    let _valid = ["0_z", "lock", &"n".repeat(63)].map(|name| create(&store, name, 1));
    assert!(matches!(SlotStore::open(&directory, Lsn::ZERO), Err(SlotError::Locked(_))));
}

#[test]
fn a_damaged_or_later_file_is_named_and_left_alone() {
    let directory = scratch();
    drop(create(&open(&directory), "a", 10));
    let path = directory.path().join("slot-a.state");
    let good = fs::read(&path).unwrap();
    let refusal = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        let error = SlotStore::open(&directory, Lsn::ZERO).unwrap_err();
        assert!(error.to_string().contains("slot-a.state") && fs::read(&path).unwrap() == bytes);
        error
    };
    for index in 0..good.len() {
        let mut flipped = good.clone();
        flipped[index] ^= 1;
        assert!(matches!(refusal(&flipped), SlotError::Damaged(_)));
        assert!(matches!(refusal(&good[..index]), SlotError::Damaged(_)));
    }
    assert!(matches!(
        refusal(include_bytes!("../data/formats/slot-v1/slot-sample.state")),
        SlotError::Damaged(_)
    ));
    let later = b"SYNCSLOT\0\0\0\x04";
    let later = [&later[..], &crc32fast::hash(later).to_be_bytes()].concat();
    assert!(matches!(refusal(&later), SlotError::UnknownVersion { version: 4, .. }));
}

#[test]
fn the_stored_sample_opens() {
    let directory = scratch();
    let sample = include_bytes!("../data/formats/slot-v1/slot-sample.state");
    fs::write(directory.path().join("slot-sample.state"), sample).unwrap();
    assert_eq!(positions(&open(&directory)), [(0x1_0000_0010, 0x1_0000_0020)]);
}

#[test]
fn the_sample_of_version_2_opens_with_its_feedback() {
    let directory = scratch();
    let sample = include_bytes!("../data/formats/slot-v2/slot-sample.state");
    fs::write(directory.path().join("slot-sample.state"), sample).unwrap();
    let store = open(&directory);
    assert_eq!(positions(&store), [(0x1_0000_0010, 0x1_0000_0010)]);
    assert_eq!(store.list()[0].feedback(), Feedback::new(Some(1 << 32 | 700), Some(650)));
}

#[test]
fn the_sample_of_version_3_opens_with_its_fork() {
    let directory = scratch();
    let sample = include_bytes!("../data/formats/slot-v3/slot-sample.state");
    fs::write(directory.path().join("slot-sample.state"), sample).unwrap();
    let store = open(&directory);
    assert_eq!(positions(&store), [(0x1_0000_0010, 0x1_0000_0010)]);
    assert_eq!(store.list()[0].feedback(), Feedback::new(Some(1 << 32 | 700), Some(650)));
    let refusal = store.acquire("sample", "me").unwrap().check_resume(Lsn::MAX);
    assert!(matches!(refusal, Err(SlotError::Rewound { fork, .. }) if fork.get() == 0x1_0000_0010));
}

#[test]
fn feedback_outlives_its_lease_and_a_restart_but_not_its_slot() {
    let directory = scratch();
    let store = open(&directory);
    create(&store, "a", 10).set_feedback(Feedback::new(Some(700), None)).unwrap();
    create(&store, "b", 500).set_feedback(Feedback::new(Some(900), Some(800))).unwrap();
    store.sync().unwrap();
    drop(store);
    let store = open(&directory);
    assert_eq!(store.oldest_feedback(), Feedback::new(Some(700), Some(800)));
    store.set_cap(Some(100));
    assert_eq!(store.trim(Lsn::new(500)).get(), 500);
    assert_eq!(store.oldest_feedback(), Feedback::new(Some(900), Some(800)), "a is lost");
}

#[test]
fn a_rewind_moves_physical_slots_back_and_loses_logical_ones_beyond_the_fork() {
    let directory = scratch();
    let store = open(&directory);
    drop((create(&store, "a", 10), create(&store, "b", 90)));
    for (name, confirmed) in [("c", 51), ("d", 50)] {
        drop(store.create(NewSlot::logical(name, 40.into(), confirmed.into()), "me").unwrap());
    }
    store.rewind(Lsn::new(50)).unwrap();
    drop(store);
    let store = open(&directory);
    assert_eq!(positions(&store), [(10, 10), (50, 50), (40, 51), (40, 50)]);
    let lost = Vec::from_iter(store.list().iter().map(|slot| slot.is_lost()));
    assert_eq!(lost, [false, false, true, false]);
}

/// The slot cannot know how much its standby has, only how much it has acknowledged.
#[test]
fn after_a_rewind_a_standby_must_resume_at_the_fork_or_before() {
    let directory = scratch();
    let store = open(&directory);
    let lease = create(&store, "a", 10);
    [50, 70].into_iter().try_for_each(|fork| store.rewind(Lsn::new(fork))).unwrap();
    assert!(lease.advance(90.into(), 90.into()).is_err(), "a late reply about the old WAL");
    drop((lease, store));

    let resume = |from: u64| open(&directory).acquire("a", "me").unwrap().check_resume(from.into());
    let refusal = resume(51).unwrap_err().to_string();
    assert!(refusal.contains("cut back to 0/32"), "{refusal}");
    assert!(resume(50).is_ok() && resume(120).is_ok());
}

#[cfg(unix)]
#[test]
fn a_store_whose_lock_or_directory_is_deleted_writes_nothing_and_frees_no_wal() {
    for is_whole in [false, true] {
        let parent = scratch();
        let directory = parent.path().join("slots");
        let store = open(&directory);
        let lease = create(&store, "a", 10);
        if is_whole {
            fs::remove_dir_all(&directory).unwrap();
        } else {
            fs::remove_file(directory.join("lock")).unwrap();
        }
        let second = SlotStore::open(&directory, Lsn::ZERO);
        assert_eq!(second.is_ok(), is_whole);

        let created = store.create(NewSlot::physical("b", 10.into()), "me").map(drop);
        for attempt in [store.sync(), lease.sync(), created, lease.remove()] {
            assert!(attempt.unwrap_err().to_string().contains("deleted"));
        }
        assert_eq!(store.trim(99.into()), Lsn::ZERO);
    }
}

#[test]
fn a_slot_whose_file_is_deleted_is_written_again() {
    let directory = scratch();
    let store = open(&directory);
    drop(create(&store, "a", 10));
    fs::remove_file(directory.path().join("slot-a.state")).unwrap();
    store.sync().unwrap();
    drop(store);
    assert_eq!(positions(&open(&directory)), [(10, 10)]);
}

/// Until it executes, a child shares every file that is open, and with it the file's lock.
#[cfg(unix)]
#[test]
fn a_store_opens_again_while_another_thread_starts_children() {
    let directory = scratch();
    let run = || std::process::Command::new("true").status().unwrap();
    let children = std::thread::spawn(move || (0..300).for_each(|_| assert!(run().success())));
    while !children.is_finished() {
        open(&directory);
    }
    children.join().unwrap();
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_an_error_that_keeps_the_old_state() {
    let directory = scratch();
    let fill = |name| std::os::unix::fs::symlink("/dev/full", directory.path().join(name)).unwrap();
    let store = open(&directory);
    let lease = create(&store, "a", 10);
    advance(&lease, 20);
    fill("slot-a.tmp");
    fill("slot-b.tmp");
    for attempt in [lease.sync(), store.create(NewSlot::physical("b", 5.into()), "me").map(drop)] {
        let Err(SlotError::Io { error, .. }) = attempt else { panic!("{attempt:?}") };
        assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
    }
    assert_eq!(store.trim(99.into()).get(), 10);
    drop((lease, store));
    assert_eq!(positions(&open(&directory)), [(10, 10)]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_rewind_keeps_its_wal_even_if_it_cannot_be_stored() {
    let directory = scratch();
    let store = open(&directory);
    drop(create(&store, "a", 90));
    std::os::unix::fs::symlink("/dev/full", directory.path().join("slot-a.tmp")).unwrap();
    assert!(store.rewind(Lsn::new(50)).is_err());
    assert_eq!(store.trim(Lsn::new(99)), Lsn::new(50));
}

#[test]
fn after_kill_9_a_slot_is_where_it_really_was() {
    if let Some(directory) = child::directory() {
        let store = open(directory);
        let lease = store.acquire("a", "child").unwrap();
        for confirmed in (lease.info().unwrap().confirmed().get()..).step_by(10).skip(1) {
            child::say(confirmed);
            lease.advance((confirmed - 7).into(), confirmed.into()).unwrap();
            lease.sync().unwrap();
            let fleeting = store.acquire("b", "child");
            let fleeting = fleeting.unwrap_or_else(|_| create(&store, "b", 77));
            fleeting.remove().unwrap();
        }
    }
    let (directory, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(5));
    drop(open(&directory).create(NewSlot::logical("a", 3.into(), 10.into()), "parent").unwrap());
    for _ in 0..200 {
        let attempted =
            *child::kill_after(rng.usize(1..4), directory.path(), &mut rng).last().unwrap();
        let found = positions(&open(&directory));
        assert!(
            [attempted - 10, attempted].map(|at| (at - 7, at)).contains(&found[0]),
            "{found:?}"
        );
        assert!(matches!(found[1..], [] | [(77, 77)]));
    }
}
