//! The log is cut back to 50, and goes on with other commits.

use super::*;

const FORK: Lsn = Lsn::new(50);
const U: TableId = TableId::new(2);

#[test]
fn a_consumer_beyond_the_fork_is_refused_whatever_it_had_acknowledged() {
    for acknowledged in [100, 40] {
        let directory = scratch();
        let (store, lease) = slot(&directory);
        let mut buffer = ReorderBuffer::open(lease, Lsn::ZERO, 0).unwrap();
        drop(buffer.push(Lsn::new(100), Record::Silence).unwrap());
        buffer.acknowledge(Lsn::new(acknowledged)).unwrap();
        store.rewind(FORK).unwrap();
        assert!(buffer.push(Lsn::new(120), Record::Silence).is_err());
        drop((buffer, store));

        let resume = |from| ReorderBuffer::open(slot(&directory).1, Lsn::new(from), 0).is_ok();
        let goes_on = acknowledged == 40;
        assert_eq!([100, 50, 100].map(resume), [false, goes_on, goes_on]);
    }
}

#[test]
fn a_change_that_was_cut_away_is_no_longer_expected() {
    let directory = scratch();
    let (store, lease) = slot(&directory);
    let mut buffer = ReorderBuffer::open(lease, Lsn::ZERO, 0).unwrap();
    drop(buffer.push(FORK, change(1)).unwrap());
    buffer.acknowledge(Lsn::new(40)).unwrap();
    drop(buffer);
    store.rewind(FORK).unwrap();
    let mut buffer = ReorderBuffer::open(store.acquire("s", "test").unwrap(), FORK, 0).unwrap();
    drop(buffer.push(Lsn::new(70), change(2)).unwrap());
    assert_eq!(read(buffer.push(Lsn::new(80), commit(2)).unwrap()).unwrap(), [70]);
}

#[test]
fn a_table_whose_copy_or_removal_was_cut_away_is_copied_again() {
    let published = || {
        let publication = Publication::new();
        [T, U].into_iter().for_each(|table| publication.add_table(table, Lsn::ZERO).unwrap());
        publication
    };
    for (snapshot, removed) in [(100, None), (10, Some(70))] {
        let (directory, before) = (scratch(), published());
        removed.inspect(|&lsn| before.remove_table(T, Lsn::new(lsn)).unwrap());
        before.advance(Lsn::MAX);
        let (store, lease) = slot(&directory);
        Subscriber::create(&lease, &before, None).unwrap();
        let mut subscriber = Subscriber::open(lease, &before, Lsn::ZERO, 0).unwrap();
        subscriber.begin_copy(T, Lsn::new(snapshot)).unwrap().finish().unwrap();
        subscriber.begin_copy(U, FORK).unwrap().finish().unwrap();
        push(&mut subscriber, &[(100, Record::Silence)]);
        store.rewind(FORK).unwrap();
        drop((subscriber, store));

        let after = published();
        after.advance(Lsn::MAX);
        // Opening the slot for something else must not make it forget.
        drop(ReorderBuffer::open(slot(&directory).1, FORK, 0).unwrap());
        let reopen = || Subscriber::open(slot(&directory).1, &after, FORK, 0).unwrap();
        assert_eq!(reopen().tables_to_copy(), [T]);
        reopen().begin_copy(T, Lsn::new(120)).unwrap().finish().unwrap();
        assert_eq!(reopen().tables_to_copy(), []);
    }
}

#[test]
fn a_removal_that_was_cut_away_leaves_the_publication() {
    let (directory, publication) = (scratch(), Publication::new());
    publication.add_table(T, Lsn::ZERO).unwrap();
    publication.remove_table(T, Lsn::new(70)).unwrap();
    let (store, lease) = slot(&directory);
    Subscriber::create(&lease, &publication, Some(Lsn::ZERO)).unwrap();
    drop(lease);
    store.rewind(FORK).unwrap();

    let lease = store.acquire("s", "test").unwrap();
    let mut subscriber = Subscriber::open(lease, &publication, Lsn::ZERO, 0).unwrap();
    publication.add_table(U, Lsn::new(60)).unwrap();
    publication.advance(Lsn::new(200));
    assert_eq!(push(&mut subscriber, &[(110, change(1)), (120, commit(1))]), [110]);
}
