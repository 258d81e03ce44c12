//! The reorder buffer and its spill files.

use super::*;

#[test]
fn transactions_come_out_whole_in_commit_order_less_what_was_rolled_back() {
    let wal = [
        change(1),
        change(2),
        Record::Silence,
        change_in(1, Some(3)),
        change_in(1, Some(4)),
        abort_in(1, 4),
        abort_in(1, 3),
        change(1),
        abort_in(8, 9),
        change_in(1, Some(5)),
        change(6),
        commit(2),
        abort(6),
        commit(1),
        commit(9),
    ];
    for budget in [0, 300, usize::MAX] {
        let directory = scratch();
        let mut buffer = ReorderBuffer::open(slot(&directory).1, Lsn::ZERO, budget).unwrap();
        assert_eq!(feed(&mut buffer, &wal).unwrap(), [2, 1, 8, 10]);
        assert_eq!(spill_bytes(directory.path()), 0);
    }
}

#[test]
fn the_slot_keeps_the_start_of_every_transaction_that_is_still_needed() {
    let directory = scratch();
    let (store, lease) = slot(&directory);
    let wal = [
        change(1),
        change(2),
        commit(1),
        change(3),
        commit(2),
        Record::Silence,
        commit(3),
        Record::Silence,
    ];
    let mut buffer = ReorderBuffer::open(lease, Lsn::ZERO, 0).unwrap();
    feed(&mut buffer, &wal[..6]).unwrap();
    for (acknowledged, expected) in [(2, (1, 2)), (3, (2, 3)), (99, (4, 6))] {
        buffer.acknowledge(Lsn::new(acknowledged)).unwrap();
        assert_eq!((store.list()[0].restart().get(), store.list()[0].confirmed().get()), expected);
    }
    let reopen =
        |from| ReorderBuffer::open(store.take_over("s", "test").unwrap(), Lsn::new(from), 0);
    assert!(matches!(reopen(5), Err(LogicalError::Slot(SlotError::Gap { .. }))));
    assert_eq!(feed(&mut reopen(6).unwrap(), &wal).unwrap(), [4]);
    assert_eq!(feed(&mut reopen(7).unwrap(), &wal).unwrap(), [0; 0]);
}

#[test]
fn records_out_of_order_are_errors_and_the_buffer_then_refuses_everything() {
    let directory = scratch();
    let (store, _) = slot(&directory);
    for (lsn, bad) in [(4, change(1)), (5, commit(1))] {
        let mut buffer =
            ReorderBuffer::open(store.take_over("s", "test").unwrap(), Lsn::ZERO, 0).unwrap();
        feed(&mut buffer, &[change(1), change(2), change(3), change(3), commit(3)]).unwrap();
        assert!(buffer.push(Lsn::new(lsn), bad).is_err(), "{bad:?}");
        assert!(matches!(buffer.push(Lsn::new(10), commit(1)), Err(LogicalError::Failed)));
        assert!(matches!(buffer.acknowledge(Lsn::new(10)), Err(LogicalError::Failed)));
    }
    let physical = store.create(NewSlot::physical("p", Lsn::ZERO), "test").unwrap();
    assert!(matches!(ReorderBuffer::open(physical, Lsn::ZERO, 0), Err(LogicalError::PhysicalSlot)));
}

/// Two long transactions, interleaved.
fn long_wal() -> Vec<Record<'static>> {
    (0..6000).map(|n| change(n % 2)).chain([commit(0), commit(1)]).collect()
}

#[test]
fn whatever_a_predecessor_left_each_change_arrives_once() {
    let wal = long_wal();
    let open =
        |directory: &Path| ReorderBuffer::open(slot(directory).1, Lsn::ZERO, BUDGET).unwrap();
    if let Some(directory) = child::directory() {
        let mut buffer = open(&directory);
        for lsn in 1.. {
            read(buffer.push(Lsn::new(lsn), change(lsn % 2)).unwrap()).unwrap();
            if lsn % 500 == 0 {
                child::say(lsn);
            }
        }
    }
    let mut rng = fastrand::Rng::with_seed(6);
    let run = |directory: &Path| {
        let mut buffer = open(directory);
        feed(&mut buffer, &wal[..6000]).unwrap();
        let spilled = spill_bytes(directory);
        let commits = [0, 1]
            .map(|xid| read(buffer.push(Lsn::new(6001 + xid), commit(xid)).unwrap()).unwrap());
        (spilled, commits)
    };
    let clean = run(tempfile::tempdir().unwrap().path());
    assert!(
        clean.0 > 0 && clean.1 == [1, 2].map(|first| Vec::from_iter((first..=6000).step_by(2)))
    );

    let directory = tempfile::tempdir().unwrap();
    for _ in 0..10 {
        // A dropped connection, and then two deaths in mid-spill.
        feed(&mut open(directory.path()), &wal[..rng.usize(..6000)]).unwrap();
        (0..2).for_each(|_| drop(child::kill_after(rng.usize(1..10), directory.path(), &mut rng)));
        assert!(spill_bytes(directory.path()) > 0);
        assert!(run(directory.path()) == clean);
    }
}

#[test]
fn a_damaged_spill_or_a_full_disk_is_an_error_and_a_restart_loses_nothing() {
    fn rewrite(path: &Path, edit: fn(&mut Vec<u8>)) {
        let mut bytes = fs::read(path).unwrap();
        edit(&mut bytes);
        fs::write(path, bytes).unwrap();
    }
    let accidents: &[fn(&Path)] = &[
        |path| rewrite(path, |bytes| bytes[5000] ^= 1),
        |path| rewrite(path, |bytes| bytes[5] ^= 1),
        |path| rewrite(path, |bytes| bytes.truncate(100)),
        |path| rewrite(path, |bytes| bytes.fill(0)),
        |path| fs::remove_file(path).unwrap(),
        #[cfg(target_os = "linux")]
        |path| {
            fs::remove_file(path)
                .and_then(|()| std::os::unix::fs::symlink("/dev/full", path))
                .unwrap()
        },
    ];
    let (directory, wal) = (scratch(), long_wal());
    let open = || ReorderBuffer::open(slot(&directory).1, Lsn::ZERO, BUDGET).unwrap();
    for accident in accidents {
        let mut buffer = open();
        feed(&mut buffer, &wal[..3000]).unwrap();
        let file = &spill_files(directory.path())[0];
        accident(file);
        let error = feed(&mut buffer, &wal).unwrap_err().to_string();
        assert!(error.contains(file.to_str().unwrap()), "{error}");
        assert!(buffer.acknowledge(Lsn::MAX).is_err());
        drop(buffer);
        assert_eq!(feed(&mut open(), &wal).unwrap().len(), 6000);
    }
}

#[test]
fn a_second_commit_at_an_acknowledged_position_is_refused() {
    let directory = scratch();
    let mut buffer = ReorderBuffer::open(slot(&directory).1, Lsn::ZERO, 0).unwrap();
    feed(&mut buffer, &[change(1), change(2), commit(1)]).unwrap();
    buffer.acknowledge(Lsn::new(3)).unwrap();
    assert!(matches!(buffer.push(Lsn::new(3), commit(2)), Err(LogicalError::OutOfOrder { .. })));
}

/// The consumer may have stored that position, and would then skip the commit after a restart.
#[test]
fn a_commit_at_the_position_of_the_record_before_it_is_refused() {
    for before in [Record::Silence, abort(9), abort_in(1, 9), change(1), commit(9)] {
        let directory = scratch();
        let mut buffer = ReorderBuffer::open(slot(&directory).1, Lsn::ZERO, 0).unwrap();
        feed(&mut buffer, &[change(1), before]).unwrap();
        let refused = buffer.push(Lsn::new(2), commit(1)).map(drop);
        assert!(matches!(refused, Err(LogicalError::OutOfOrder { .. })), "{before:?}");
    }
}

#[test]
fn a_displaced_subscriber_hands_nothing_over() {
    type Attempt = fn(&mut Subscriber, &dyn Fn()) -> Result<(), LogicalError>;
    let attempts: [Attempt; 4] = [
        |it, displace| (displace(), it.begin_copy(T, Lsn::new(9)).map(drop)).1,
        |it, displace| (displace(), it.push(Lsn::new(9), commit(1)).map(drop)).1,
        |it, displace| (displace(), it.push(Lsn::new(9), Record::Silence).map(drop)).1,
        |it, displace| read((it.push(Lsn::new(9), commit(1))?, displace()).0).map(drop),
    ];
    for attempt in attempts {
        let (directory, publication) = (scratch(), Publication::new());
        let (store, lease) = slot(&directory);
        publication.add_table(T, Lsn::ZERO).unwrap();
        publication.advance(Lsn::MAX);
        Subscriber::create(&lease, &publication, None).unwrap();
        let mut old = Subscriber::open(lease, &publication, Lsn::ZERO, BUDGET).unwrap();
        push(&mut old, &[(1, change(1))]);
        let refused = attempt(&mut old, &|| drop(store.take_over("s", "new").unwrap()));
        assert!(matches!(refused, Err(LogicalError::Slot(SlotError::Displaced(_)))), "{refused:?}");
    }
}

#[test]
fn tokens_rise_across_takeovers_restarts_and_a_slot_that_is_made_again() {
    let directory = scratch();
    let token = |lease: syncrep::replslot::Lease| lease.new_token().unwrap();
    let (store, lease) = slot(&directory);
    let mut tokens = vec![token(lease), token(store.take_over("s", "test").unwrap())];
    drop(store);
    tokens.push(token(slot(&directory).1));
    slot(&directory).1.remove().unwrap();
    tokens.push(token(slot(&directory).1));
    assert!(tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
}

#[cfg(unix)]
#[test]
fn nobody_else_may_read_what_is_stored() {
    use std::os::unix::fs::PermissionsExt;

    let (parent, publication) = (scratch(), Publication::new());
    let directory = parent.path().join("new/slots");
    let lease = slot(&directory).1;
    Subscriber::create(&lease, &publication, None).unwrap();
    let mut subscriber = Subscriber::open(lease, &publication, Lsn::ZERO, 0).unwrap();
    push(&mut subscriber, &[(1, change(1)), (2, abort_in(1, 2))]);

    let (mut paths, mut files) = (vec![parent.path().join("new")], 0);
    while let Some(path) = paths.pop() {
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o077, 0, "{path:?}");
        match fs::read_dir(&path) {
            Ok(entries) => paths.extend(entries.map(|entry| entry.unwrap().path())),
            Err(_) => files += 1,
        }
    }
    assert_eq!(files, 5, "the lock, the slot, its tables, and two spill files");
}

#[test]
fn a_displaced_buffer_stops_once_it_learns_of_it() {
    let directory = scratch();
    let (store, lease) = slot(&directory);
    let mut buffer = ReorderBuffer::open(lease, Lsn::ZERO, BUDGET).unwrap();
    let _successor = store.take_over("s", "test").unwrap();
    assert!(buffer.acknowledge(Lsn::ZERO).is_err());
    assert!(matches!(feed(&mut buffer, &[change(1), commit(1)]), Err(LogicalError::Failed)));
}

#[test]
fn a_temporary_slot_leaves_no_spill_however_it_ends() {
    let directory = scratch();
    let spill = directory.path().join("slot-t.spill");
    fs::create_dir_all(spill.join("left by a crash")).unwrap();
    let store = SlotStore::open(&directory, Lsn::ZERO).unwrap();
    let survived_the_crash = spill.exists();
    let lease = store.create(NewSlot::logical("t", Lsn::ZERO, Lsn::ZERO).temporary(true), "test");
    feed(&mut ReorderBuffer::open(lease.unwrap(), Lsn::ZERO, 0).unwrap(), &[change(1)]).unwrap();
    assert_eq!([survived_the_crash, spill.exists()], [false; 2]);
}

#[test]
fn thousands_of_subtransactions_abort_in_any_order_under_any_budget() {
    let (directory, mut rng) = (scratch(), fastrand::Rng::with_seed(15));
    for (budget, count, is_shuffled) in
        [(0, 200, true), (BUDGET, 20_000, true), (4000, 20_000, false)]
    {
        let mut ids = Vec::from_iter((0..count).map(|_| rng.u64(2..)));
        if !is_shuffled {
            ids.sort_unstable();
        }
        let (mut wal, mut kept, mut doomed) = (Vec::new(), Vec::new(), Vec::new());
        for id in ids {
            wal.push(change_in(1, Some(id)));
            if rng.bool() {
                kept.push(wal.len() as u64)
            } else {
                doomed.push(id)
            }
            // A parent is rolled back long after its children.
            let parents = if rng.u8(..10) == 0 { 0 } else { doomed.len().min(1) };
            wal.extend(doomed.drain(parents..).map(|id| abort_in(1, id)));
        }
        wal.extend(doomed.into_iter().map(|id| abort_in(1, id)).chain([commit(1)]));
        let mut buffer = ReorderBuffer::open(slot(&directory).1, Lsn::ZERO, budget).unwrap();
        assert!(feed(&mut buffer, &wal).unwrap() == kept, "with a budget of {budget}");
        assert_eq!(spill_files(directory.path()), [] as [PathBuf; 0]);
    }
}
