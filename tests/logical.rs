//! The three hand-offs of logical replication.

#[allow(dead_code)]
#[path = "../examples/cdc.rs"]
mod cdc;
#[path = "support/child.rs"]
mod child;

use std::fs;
use std::path::{Path, PathBuf};

use syncrep::Lsn;
use syncrep::logical::{
    LogicalError, Publication, Record, ReorderBuffer, Subscriber, TableId, Transaction, Xid,
};
use syncrep::replslot::{Lease, NewSlot, SlotError, SlotStore};

const T: TableId = TableId::new(1);

fn change(xid: u64) -> Record<'static> {
    change_in(xid, None)
}

fn change_in(xid: u64, subtransaction: Option<u64>) -> Record<'static> {
    Record::Change {
        xid: Xid::new(xid),
        subtransaction: subtransaction.map(Xid::new),
        table: T,
        data: &[7; 100],
    }
}

fn commit(xid: u64) -> Record<'static> {
    Record::Commit { xid: Xid::new(xid) }
}

fn abort_in(xid: u64, subtransaction: u64) -> Record<'static> {
    Record::AbortSubtransaction { xid: Xid::new(xid), subtransaction: Xid::new(subtransaction) }
}

fn abort(xid: u64) -> Record<'static> {
    Record::Abort { xid: Xid::new(xid) }
}

/// The store in `directory`, and its slot, which starts at 0.
fn slot(directory: impl AsRef<Path>) -> (SlotStore, Lease) {
    let store = SlotStore::open(directory, Lsn::ZERO).unwrap();
    let lease = store
        .acquire("s", "test")
        .or_else(|_| store.create(NewSlot::logical("s", Lsn::ZERO, Lsn::ZERO), "test"));
    (store, lease.unwrap())
}

/// The positions of a transaction's changes.
fn read(transaction: Option<Transaction<'_>>) -> Result<Vec<u64>, LogicalError> {
    let (Some(mut transaction), mut changes) = (transaction, Vec::new()) else {
        return Ok(Vec::new());
    };
    while let Some(change) = transaction.next_change()? {
        assert_eq!(change.data(), [7; 100]);
        changes.push(change.lsn().get());
    }
    Ok(changes)
}

/// Record `n` is at position `n + 1`. Feeds those from the buffer's position on.
fn feed(buffer: &mut ReorderBuffer, wal: &[Record<'_>]) -> Result<Vec<u64>, LogicalError> {
    let (start, mut changes) = (buffer.position().get(), Vec::new());
    for (lsn, &record) in (1..).zip(wal).filter(|&(lsn, _)| lsn >= start) {
        changes.extend(read(buffer.push(Lsn::new(lsn), record)?)?);
    }
    Ok(changes)
}

fn spill_files(directory: &Path) -> Vec<PathBuf> {
    let list = |path: PathBuf| fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
    list(directory.join("slot-s.spill")).flat_map(list).collect()
}

fn spill_bytes(directory: &Path) -> u64 {
    spill_files(directory).iter().map(|path| fs::metadata(path).unwrap().len()).sum()
}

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
        let (directory, _guard) = child::scratch();
        let mut buffer = ReorderBuffer::open(slot(&directory).1, Lsn::ZERO, budget).unwrap();
        assert_eq!(feed(&mut buffer, &wal).unwrap(), [2, 1, 8, 10]);
        assert_eq!(spill_bytes(directory.path()), 0);
    }
}

#[test]
fn the_slot_keeps_the_start_of_every_transaction_that_is_still_needed() {
    let (directory, _guard) = child::scratch();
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
    let (directory, _guard) = child::scratch();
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

const BUDGET: usize = 32 * 1024;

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
    let (_alone, mut rng) = (child::alone(), fastrand::Rng::with_seed(6));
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
    let ((directory, _guard), wal) = (child::scratch(), long_wal());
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
fn a_table_added_in_mid_transaction_streams_exactly_the_later_rows() {
    let (directory, _guard) = child::scratch();
    let mut buffer = ReorderBuffer::open(slot(&directory).1, Lsn::ZERO, BUDGET).unwrap();
    let publication = Publication::new();
    publication.add_table(T, Lsn::new(2)).unwrap();
    publication.advance(Lsn::new(9));
    let mut reader = publication.reader(Lsn::ZERO).unwrap();

    let mut rows = feed(
        &mut buffer,
        &[change(1), Record::Silence, change(1), commit(1), change(2), commit(2)],
    )
    .unwrap();
    rows.retain(|&lsn| reader.lookup(T, Lsn::new(lsn)).unwrap().is_published());
    assert_eq!(rows, [3, 5]);
}

#[test]
fn an_answer_carries_its_interval_and_the_unknown_is_refused() {
    let publication = Publication::new();
    let mut reader = publication.reader(Lsn::new(5)).unwrap();
    publication.add_table(T, Lsn::new(10)).unwrap();
    publication.add_table(T, Lsn::new(15)).unwrap();
    publication.remove_table(T, Lsn::new(20)).unwrap();
    publication.advance(Lsn::new(30));
    let mut answer = |lsn| {
        reader
            .lookup(T, Lsn::new(lsn))
            .map(|m| (m.is_published(), m.interval().start.get()..m.interval().end.get()))
    };
    assert_eq!(
        [9, 10, 20, 19].map(|lsn| answer(lsn).unwrap()),
        [(false, 5..10), (true, 10..20), (false, 20..30), (true, 10..20)]
    );
    assert!(matches!(answer(30), Err(LogicalError::NotYetKnown(_))));
    assert!(matches!(answer(4), Err(LogicalError::Forgotten(_))));
    assert!(matches!(publication.add_table(T, Lsn::new(29)), Err(LogicalError::OutOfOrder { .. })));
    reader.forget_before(Lsn::new(12));
    publication.trim(Lsn::MAX);
    assert!(matches!(publication.reader(Lsn::new(11)), Err(LogicalError::Forgotten(_))));
}

fn push(subscriber: &mut Subscriber, records: &[(u64, Record<'_>)]) -> Vec<u64> {
    records
        .iter()
        .flat_map(|&(lsn, record)| read(subscriber.push(Lsn::new(lsn), record).unwrap()).unwrap())
        .collect()
}

#[test]
fn a_subscription_starts_exactly_where_its_copy_ends() {
    let (directory, _guard) = child::scratch();
    let (store, lease) = slot(&directory);
    let publication = Publication::new();
    publication.add_table(T, Lsn::ZERO).unwrap();
    publication.advance(Lsn::MAX);
    let create =
        |lease: &Lease, copy| Subscriber::create(lease, &publication, Some(Lsn::new(copy)));
    let late = store.create(NewSlot::logical("late", Lsn::ZERO, Lsn::new(11)), "test").unwrap();
    assert!(matches!(create(&late, 10), Err(LogicalError::Slot(SlotError::Gap { .. }))));
    assert!(matches!(
        Subscriber::open(late, &publication, Lsn::new(11), 0),
        Err(LogicalError::NotSubscribed)
    ));

    create(&lease, 10).unwrap();
    assert!(matches!(create(&lease, 20), Err(LogicalError::AlreadySubscribed)));
    drop((lease, store));
    let mut subscriber =
        Subscriber::open(slot(&directory).1, &publication, Lsn::new(10), 0).unwrap();
    assert_eq!(
        push(&mut subscriber, &[(1, change(1)), (2, change(2)), (10, commit(1)), (11, commit(2))]),
        [2]
    );
    assert_eq!(subscriber.tables_to_copy(), []);
}

#[test]
fn a_new_tables_copy_waits_for_the_transactions_that_were_open() {
    let (directory, _guard) = child::scratch();
    let (publication, lease) = (Publication::new(), slot(&directory).1);
    Subscriber::create(&lease, &publication, None).unwrap();
    let mut subscriber = Subscriber::open(lease, &publication, Lsn::ZERO, 0).unwrap();
    publication.add_table(T, Lsn::new(5)).unwrap();
    publication.remove_table(T, Lsn::new(30)).unwrap();
    publication.add_table(T, Lsn::new(40)).unwrap();
    publication.advance(Lsn::MAX);

    push(&mut subscriber, &[(1, change(1)), (6, change(2)), (7, change(3))]);
    assert!(matches!(subscriber.begin_copy(T, Lsn::new(7)), Err(LogicalError::NotReadyToCopy(T))));
    assert_eq!(
        (push(&mut subscriber, &[(8, commit(1))]), subscriber.tables_to_copy()),
        (vec![], vec![T])
    );
    assert!(matches!(
        subscriber.begin_copy(T, Lsn::new(7)),
        Err(LogicalError::Slot(SlotError::Gap { .. }))
    ));
    subscriber.begin_copy(T, Lsn::new(10)).unwrap().finish().unwrap();
    assert_eq!(push(&mut subscriber, &[(10, commit(2)), (11, commit(3))]), [7]);

    let while_out_and_back = [(35, change(4)), (45, change(4)), (50, commit(4))];
    assert_eq!(
        (push(&mut subscriber, &while_out_and_back), subscriber.tables_to_copy()),
        (vec![], vec![T])
    );
}

#[test]
fn the_stored_sample_opens() {
    let (directory, _guard) = child::scratch();
    fs::write(
        directory.path().join("slot-s.state"),
        include_bytes!("data/formats/subscription-v1/slot-s.state"),
    )
    .unwrap();
    let publication = Publication::new();
    publication.add_table(T, Lsn::new(2)).unwrap();
    publication.advance(Lsn::MAX);
    let mut subscriber =
        Subscriber::open(slot(&directory).1, &publication, Lsn::new(4), 0).unwrap();
    assert_eq!(
        push(&mut subscriber, &[(5, change(1)), (6, change(2)), (10, commit(1)), (11, commit(2))]),
        [6]
    );
}

#[test]
fn twenty_tables_added_under_load_and_restarts_all_match() {
    let _guard = child::scratch();
    let totals = (0..200).map(|seed| cdc::run(seed).unwrap());
    let (rows, kills) = totals.fold((0, 0), |sum, run| (sum.0 + run.0, sum.1 + run.1));
    assert!(rows > 100_000 && kills > 2000, "{rows} rows, {kills} kills");
}

#[test]
fn a_second_commit_at_an_acknowledged_position_is_refused() {
    let (directory, _guard) = child::scratch();
    let mut buffer = ReorderBuffer::open(slot(&directory).1, Lsn::ZERO, 0).unwrap();
    feed(&mut buffer, &[change(1), change(2), commit(1)]).unwrap();
    buffer.acknowledge(Lsn::new(3)).unwrap();
    assert!(matches!(buffer.push(Lsn::new(3), commit(2)), Err(LogicalError::OutOfOrder { .. })));
}

#[test]
fn a_displaced_buffer_stops_once_it_learns_of_it() {
    let (directory, _guard) = child::scratch();
    let (store, lease) = slot(&directory);
    let mut buffer = ReorderBuffer::open(lease, Lsn::ZERO, BUDGET).unwrap();
    let _successor = store.take_over("s", "test").unwrap();
    assert!(buffer.acknowledge(Lsn::ZERO).is_err());
    assert!(matches!(feed(&mut buffer, &[change(1), commit(1)]), Err(LogicalError::Failed)));
}

#[test]
fn a_reader_that_was_away_finds_its_versions() {
    let publication = Publication::new();
    let [away, mut other] = [50, 100].map(|from| publication.reader(Lsn::new(from)).unwrap());
    drop(away);
    other.forget_before(Lsn::new(200));
    assert!(publication.reader(Lsn::new(50)).is_ok());
}

#[test]
fn a_temporary_slot_leaves_no_spill_however_it_ends() {
    let (directory, _guard) = child::scratch();
    let spill = directory.path().join("slot-t.spill");
    fs::create_dir_all(spill.join("left by a crash")).unwrap();
    let store = SlotStore::open(&directory, Lsn::ZERO).unwrap();
    let survived_the_crash = spill.exists();
    let lease = store.create(NewSlot::logical("t", Lsn::ZERO, Lsn::ZERO).temporary(true), "test");
    feed(&mut ReorderBuffer::open(lease.unwrap(), Lsn::ZERO, 0).unwrap(), &[change(1)]).unwrap();
    assert_eq!([survived_the_crash, spill.exists()], [false; 2]);
}
