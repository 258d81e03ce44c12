//! Mistakes that a host can make after a restart. Each must give the rows, or an error.

use super::*;

const ADD: bool = true;
const REMOVE: bool = false;

/// A publication with these turns of the table, and known everywhere.
fn replayed(turns: &[(bool, u64)]) -> Publication {
    let publication = Publication::new();
    replay(&publication, turns);
    publication
}

fn replay(publication: &Publication, turns: &[(bool, u64)]) {
    for &(turn, lsn) in turns {
        let set = if turn == ADD { Publication::add_table } else { Publication::remove_table };
        set(publication, T, Lsn::new(lsn)).unwrap();
    }
    publication.advance(Lsn::MAX);
}

/// Subscribes, and copies the table at 10.
fn first_run(directory: &Path, publication: &Publication) -> (SlotStore, Subscriber) {
    let (store, lease) = slot(directory);
    Subscriber::create(&lease, publication, None).unwrap();
    let mut subscriber = Subscriber::open(lease, publication, Lsn::ZERO, 0).unwrap();
    push(&mut subscriber, &[(10, Record::Silence)]);
    subscriber.begin_copy(T, Lsn::new(10)).unwrap().finish().unwrap();
    (store, subscriber)
}

fn settle(store: SlotStore, mut subscriber: Subscriber, lsn: u64) {
    push(&mut subscriber, &[(lsn, Record::Silence)]);
    subscriber.acknowledge(Lsn::new(lsn)).unwrap();
    store.sync().unwrap();
}

/// What becomes of a row at 100 after a restart. The host replays `turns` before or after opening.
fn second_run(directory: &Path, from: u64, turns: &[(bool, u64)]) -> [String; 2] {
    second_run_after(&[], directory, from, turns)
}

/// `wal` is what the first run decoded beyond the slot.
fn second_run_after(
    wal: &[(u64, Record<'_>)],
    directory: &Path,
    from: u64,
    turns: &[(bool, u64)],
) -> [String; 2] {
    [true, false].map(|replays_first| {
        let run = || {
            let publication = if replays_first { replayed(turns) } else { Publication::new() };
            let mut subscriber = Subscriber::open(slot(directory).1, &publication, from.into(), 0)?;
            if !replays_first {
                replay(&publication, turns);
            }
            for &(lsn, record) in wal.iter().chain(&[(100, change(9))]) {
                read(subscriber.push(Lsn::new(lsn), record)?)?;
            }
            let rows = read(subscriber.push(Lsn::new(101), commit(9))?)?;
            Ok(format!("rows {rows:?}, {} to copy", subscriber.tables_to_copy().len()))
        };
        run().unwrap_or_else(|error: LogicalError| error.to_string())
    })
}

#[track_caller]
fn assert_differs_at(outcomes: [String; 2], lsn: u64) {
    let start = format!(
        "the publication differs from what the subscription saw of table 1 at {}",
        Lsn::new(lsn)
    );
    assert!(outcomes.iter().all(|outcome| outcome.starts_with(&start)), "{outcomes:?}");
}

#[test]
fn an_addition_that_is_replayed_elsewhere_or_not_at_all_is_an_error() {
    let directory = scratch();
    let (store, subscriber) = first_run(directory.path(), &replayed(&[(ADD, 10)]));
    settle(store, subscriber, 50);
    for turns in [&[(ADD, 0)][..], &[(ADD, 50)], &[(ADD, 200)], &[], &[(ADD, 0), (ADD, 10)]] {
        assert_differs_at(second_run(directory.path(), 50, turns), 10);
    }
    assert_eq!(second_run(directory.path(), 50, &[(ADD, 10)]), ["rows [100], 0 to copy"; 2]);
}

#[test]
fn a_removal_that_the_subscription_never_saw_is_an_error() {
    let directory = scratch();
    let (store, subscriber) = first_run(directory.path(), &replayed(&[(ADD, 10), (REMOVE, 150)]));
    settle(store, subscriber, 50);
    for removed in [10, 20, 49] {
        assert_differs_at(
            second_run(directory.path(), 50, &[(ADD, 10), (REMOVE, removed)]),
            removed,
        );
    }
    let truth = [(ADD, 10), (REMOVE, 150)];
    assert_eq!(second_run(directory.path(), 50, &truth), ["rows [100], 0 to copy"; 2]);
}

/// The consumer has gone past a row that was not published, and the slot was not synced since.
#[test]
fn a_forgotten_removal_is_an_error() {
    let directory = scratch();
    let truth = [(ADD, 10), (REMOVE, 20), (ADD, 30)];
    let (store, mut subscriber) = first_run(directory.path(), &replayed(&truth));
    let wal = [(22, change(1)), (25, commit(1))];
    assert_eq!(push(&mut subscriber, &wal), [0; 0]);
    drop((subscriber, store));
    for turns in [&[(ADD, 10)][..], &[(ADD, 10), (REMOVE, 28), (ADD, 30)]] {
        assert_differs_at(second_run_after(&wal, directory.path(), 25, turns), 20);
    }
    assert_eq!(second_run_after(&wal, directory.path(), 25, &truth), ["rows [], 1 to copy"; 2]);
}

#[test]
fn a_table_that_was_removed_before_the_slots_position_may_be_left_out_or_is_copied_again() {
    let directory = scratch();
    let (store, subscriber) = first_run(directory.path(), &replayed(&[(ADD, 10), (REMOVE, 20)]));
    settle(store, subscriber, 50);
    assert_eq!(second_run(directory.path(), 50, &[]), ["rows [], 0 to copy"; 2]);
    for added in [0, 10, 30] {
        assert_eq!(second_run(directory.path(), 50, &[(ADD, added)]), ["rows [], 1 to copy"; 2]);
    }
}

#[test]
fn the_slot_waits_for_the_publication_so_that_a_late_removal_is_no_error() {
    let directory = scratch();
    let publication = Publication::new();
    publication.add_table(T, Lsn::new(10)).unwrap();
    let (store, subscriber) = first_run(directory.path(), &publication);
    settle(store, subscriber, 50);
    publication.remove_table(T, Lsn::new(20)).unwrap();
    publication.advance(Lsn::MAX);
    let (store, lease) = slot(&directory);
    publication.trim(store.trim(Lsn::MAX));
    Subscriber::open(lease, &publication, Lsn::new(50), 0).unwrap();
}

#[test]
fn feeding_the_wal_from_the_consumers_position_is_an_error() {
    let directory = scratch();
    let wal = [Record::Silence, change(1), change(2), commit(2), change(1), commit(1)];
    let (store, lease) = slot(&directory);
    let mut buffer = ReorderBuffer::open(lease, Lsn::ZERO, 0).unwrap();
    feed(&mut buffer, &wal[..4]).unwrap();
    buffer.acknowledge(Lsn::new(4)).unwrap();
    store.sync().unwrap();
    drop((buffer, store));

    let reopen = || ReorderBuffer::open(slot(&directory).1, Lsn::new(4), 0).unwrap();
    let mut buffer = reopen();
    buffer.acknowledge(Lsn::new(4)).unwrap();
    let error = buffer.push(Lsn::new(5), change(1)).unwrap_err().to_string();
    assert!(error.starts_with("the change at 0/2 was left out"), "{error}");
    drop(buffer);
    assert_eq!(feed(&mut reopen(), &wal).unwrap(), [2, 5]);
}

#[test]
fn that_holds_too_if_the_consumer_had_not_acknowledged_up_to_the_transaction() {
    let directory = scratch();
    let wal = [change(1), commit(1), Record::Silence, change(2), Record::Silence, commit(2)];
    let (store, lease) = slot(&directory);
    let mut buffer = ReorderBuffer::open(lease, Lsn::ZERO, 0).unwrap();
    feed(&mut buffer, &wal[..5]).unwrap();
    buffer.acknowledge(Lsn::new(2)).unwrap();
    store.sync().unwrap();
    drop((buffer, store));

    let reopen = || ReorderBuffer::open(slot(&directory).1, Lsn::new(5), 0).unwrap();
    assert!(matches!(reopen().push(Lsn::new(6), commit(2)), Err(LogicalError::MissedChange(_))));
    assert_eq!(feed(&mut reopen(), &wal).unwrap(), [4]);
}

#[test]
fn that_holds_too_if_the_host_has_not_synced_the_slot_since_the_transaction_began() {
    let directory = scratch();
    let wal = [change(1), commit(1), change(2), change(3), commit(3), commit(2)];
    let (store, lease) = slot(&directory);
    let mut buffer = ReorderBuffer::open(lease, Lsn::ZERO, 0).unwrap();
    feed(&mut buffer, &wal[..2]).unwrap();
    buffer.acknowledge(Lsn::new(2)).unwrap();
    store.sync().unwrap();
    (3..=5).for_each(|lsn| drop(buffer.push(Lsn::new(lsn), wal[lsn as usize - 1]).unwrap()));
    drop((buffer, store));

    let reopen = || ReorderBuffer::open(slot(&directory).1, Lsn::new(5), 0).unwrap();
    assert!(matches!(reopen().push(Lsn::new(6), commit(2)), Err(LogicalError::MissedChange(_))));
    assert_eq!(feed(&mut reopen(), &wal).unwrap(), [3]);
}

#[test]
fn a_table_of_the_first_copy_cannot_be_left_out_by_trimming() {
    let (directory, start) = (scratch(), Lsn::new(50));
    let store = SlotStore::open(&directory, Lsn::ZERO).unwrap();
    let lease = store.create(NewSlot::logical("s", start, start), "test").unwrap();
    Subscriber::create(&lease, &replayed(&[(ADD, 10)]), Some(start)).unwrap();
    let without = replayed(&[]);
    without.trim(start);
    let opened = Subscriber::open(lease, &without, start, 0);
    assert!(matches!(opened, Err(LogicalError::PublicationDiffers { .. })));
}

/// The table is copied although it has been removed, since the host has not said so yet.
#[test]
fn a_removal_that_is_made_known_late_and_trimmed_at_once_is_no_error() {
    for is_copied_first in [false, true] {
        let (directory, publication) = (scratch(), Publication::new());
        let (store, start) = (SlotStore::open(&directory, Lsn::ZERO).unwrap(), Lsn::new(50));
        let lease = store.create(NewSlot::logical("s", start, start), "test").unwrap();
        publication.add_table(T, Lsn::new(10)).unwrap();
        Subscriber::create(&lease, &publication, is_copied_first.then_some(start)).unwrap();
        let mut subscriber = Subscriber::open(lease, &publication, start, 0).unwrap();
        if !is_copied_first {
            subscriber.begin_copy(T, start).unwrap().finish().unwrap();
        }
        replay(&publication, &[(REMOVE, 20)]);
        publication.trim(store.trim(Lsn::MAX));
        let wal = [(60, change(1)), (61, commit(1))];
        assert_eq!(push(&mut subscriber, &wal), [0; 0]);
        drop((subscriber, store));
        assert_eq!(second_run_after(&wal, directory.path(), 61, &[]), ["rows [], 0 to copy"; 2]);
    }
}

#[test]
fn a_removal_before_the_copy_cannot_be_invented_and_a_copy_can_be_given_up_unchecked() {
    let (directory, publication) = (scratch(), replayed(&[(ADD, 10)]));
    let (store, mut subscriber) = first_run(directory.path(), &publication);
    subscriber.copy_again(T).unwrap();
    subscriber.begin_copy(T, Lsn::new(50)).unwrap().finish().unwrap();
    settle(store, subscriber, 50);
    let wrong = [(ADD, 10), (REMOVE, 20), (ADD, 30)];
    assert_differs_at(second_run(directory.path(), 50, &wrong), 20);

    let unchecked = Subscriber::open(slot(&directory).1, &Publication::new(), Lsn::new(50), 0);
    unchecked.unwrap().copy_again(T).unwrap();
    assert_eq!(second_run(directory.path(), 50, &wrong), ["rows [], 1 to copy"; 2]);
}
