//! Publications, and where a copy meets the stream.

use super::*;

#[test]
fn a_subscription_starts_exactly_where_its_copy_ends() {
    let directory = scratch();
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
    let directory = scratch();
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
fn one_of_two_subscribers_copies_a_table_again_alone() {
    let (directory, publication) = (scratch(), Publication::new());
    publication.add_table(T, Lsn::ZERO).unwrap();
    publication.advance(Lsn::MAX);
    let store = SlotStore::open(&directory, Lsn::ZERO).unwrap();
    let [mut damaged, mut sound] = ["damaged", "sound"].map(|name| {
        let slot = NewSlot::logical(name, Lsn::ZERO, Lsn::ZERO).temporary(true);
        let lease = store.create(slot, "test").unwrap();
        Subscriber::create(&lease, &publication, Some(Lsn::ZERO)).unwrap();
        Subscriber::open(lease, &publication, Lsn::ZERO, 0).unwrap()
    });
    damaged.copy_again(T).unwrap();
    let wal = [(1, change(1)), (2, change(2)), (3, commit(1))];
    assert_eq!([push(&mut damaged, &wal), push(&mut sound, &wal)], [vec![], vec![1]]);
    assert_eq!([damaged.tables_to_copy(), sound.tables_to_copy()], [vec![T], vec![]]);

    damaged.begin_copy(T, Lsn::new(3)).unwrap().finish().unwrap();
    assert_eq!([&mut damaged, &mut sound].map(|it| push(it, &[(4, commit(2))])), [[2], [2]]);
}

#[test]
fn a_table_that_is_removed_and_added_where_it_was_first_added_is_still_delivered() {
    let (directory, publication) = (scratch(), Publication::new());
    let (lease, lsn) = (slot(&directory).1, Lsn::new(5));
    Subscriber::create(&lease, &publication, None).unwrap();
    let mut subscriber = Subscriber::open(lease, &publication, Lsn::ZERO, 0).unwrap();
    for _ in 0..2 {
        publication.add_table(T, lsn).unwrap();
        push(&mut subscriber, &[(5, Record::Silence)]);
        subscriber.begin_copy(T, lsn).unwrap().finish().unwrap();
        publication.remove_table(T, lsn).unwrap();
        push(&mut subscriber, &[(5, Record::Silence)]);
        assert_eq!(subscriber.tables_to_copy(), []);
    }
    publication.add_table(T, lsn).unwrap();
    assert_eq!(subscriber.tables_to_copy(), [T]);
}

#[test]
fn twenty_tables_added_under_load_and_restarts_all_match() {
    let totals = (0..200).map(|seed| cdc::run(seed).unwrap());
    let (rows, kills) = totals.fold((0, 0), |sum, run| (sum.0 + run.0, sum.1 + run.1));
    assert!(rows > 100_000 && kills > 2000, "{rows} rows, {kills} kills");
}
