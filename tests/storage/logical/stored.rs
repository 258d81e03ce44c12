//! What a subscription stores: its journal, and the samples of each version.

use super::*;

fn published(tables: u64) -> Publication {
    let publication = Publication::new();
    (0..tables).for_each(|table| publication.add_table(TableId::new(table), Lsn::ZERO).unwrap());
    publication.advance(Lsn::MAX);
    publication
}

fn reopen(directory: &Path, publication: &Publication) -> Result<Subscriber, LogicalError> {
    Subscriber::open(slot(directory).1, publication, Lsn::new(4), 0)
}

fn lacking(subscriber: &Subscriber) -> Vec<u64> {
    subscriber.tables_to_copy().into_iter().map(TableId::get).collect()
}

fn copy(subscriber: &mut Subscriber, table: u64) -> Result<(), LogicalError> {
    subscriber.begin_copy(TableId::new(table), Lsn::new(4))?.finish()
}

#[test]
fn only_an_entry_that_nothing_has_relied_on_may_be_torn() {
    let (directory, publication) = (scratch(), published(3));
    let directory = directory.path();
    let [path, slot_path] = ["tables", "state"].map(|it| directory.join(format!("slot-s.{it}")));
    Subscriber::create(&slot(directory).1, &publication, None).unwrap();
    let mut subscriber = reopen(directory, &publication).unwrap();
    copy(&mut subscriber, 0).and_then(|()| copy(&mut subscriber, 1)).unwrap();
    let (earlier, earlier_slot) = (fs::read(&path).unwrap(), fs::read(&slot_path).unwrap());
    subscriber.copy_again(TableId::new(1)).unwrap();
    drop(subscriber);

    let good = fs::read(&path).unwrap();
    let damaged = |index| {
        let mut flipped = good.clone();
        flipped[index] ^= 0x80;
        [flipped, good[..index].to_vec()]
    };
    for bytes in (0..good.len()).flat_map(damaged) {
        fs::write(&path, &bytes).unwrap();
        let error = reopen(directory, &publication).unwrap_err().to_string();
        assert!(error.ends_with("slot-s.tables\" is damaged"), "{error}");
    }
    // A crash in the middle of that last entry leaves the slot's own file as it was before.
    for bytes in (earlier.len()..good.len()).flat_map(damaged) {
        fs::write(&path, &bytes).and_then(|()| fs::write(&slot_path, &earlier_slot)).unwrap();
        copy(&mut reopen(directory, &publication).unwrap(), 2).unwrap();
        assert_eq!(lacking(&reopen(directory, &publication).unwrap()), [0; 0]);
    }

    fs::remove_file(&path).unwrap();
    assert!(reopen(directory, &publication).unwrap_err().to_string().contains("slot-s.tables"));
}

#[test]
fn a_journal_stays_small_and_goes_with_its_slot() {
    let (directory, publication) = (scratch(), published(2));
    let (directory, path) = (directory.path(), directory.path().join("slot-s.tables"));
    Subscriber::create(&slot(directory).1, &publication, Some(Lsn::ZERO)).unwrap();
    let mut subscriber = reopen(directory, &publication).unwrap();
    for _ in 0..150 {
        subscriber.copy_again(T).and_then(|()| copy(&mut subscriber, T.get())).unwrap();
    }
    subscriber.copy_again(T).unwrap();
    drop(subscriber);
    assert!(fs::metadata(&path).unwrap().len() < 3000);
    assert_eq!(lacking(&reopen(directory, &publication).unwrap()), [T.get()]);
    slot(directory).1.remove().unwrap();
    assert!(!path.exists());
}

/// It could have been recorded all the same. Rows that were then skipped would be lost.
#[test]
fn a_subscriber_stops_if_it_cannot_record_a_copy() {
    let (directory, publication) = (scratch(), published(2));
    Subscriber::create(&slot(&directory).1, &publication, None).unwrap();
    let mut subscriber = reopen(directory.path(), &publication).unwrap();
    fs::remove_file(directory.path().join("slot-s.tables")).unwrap();
    assert!(matches!(copy(&mut subscriber, 1), Err(LogicalError::Slot(SlotError::Io { .. }))));
    assert!(matches!(subscriber.push(Lsn::new(5), change(1)), Err(LogicalError::Failed)));
}

fn with_version_1(publication: &Publication, check: impl Fn(Result<Subscriber, LogicalError>)) {
    let directory = scratch();
    let sample = include_bytes!("../../data/formats/subscription-v1/slot-s.state");
    fs::write(directory.path().join("slot-s.state"), sample).unwrap();
    // The second time, it has been migrated.
    (0..2).for_each(|_| check(reopen(directory.path(), publication)));
}

/// The sample's table was added at 2 and copied at 10, and its slot is confirmed up to 4.
#[test]
fn version_1_is_migrated() {
    let history = |added, removed: Option<u64>| {
        let publication = Publication::new();
        publication.add_table(T, Lsn::new(added)).unwrap();
        removed.inspect(|&lsn| publication.remove_table(T, Lsn::new(lsn)).unwrap());
        publication.advance(Lsn::MAX);
        publication
    };
    let wal = [(5, change(1)), (6, change(2)), (10, commit(1)), (11, commit(2))];
    with_version_1(&history(2, None), |it| assert_eq!(push(&mut it.unwrap(), &wal), [6]));

    let (removed, trimmed, wrong) = (history(2, Some(3)), history(2, Some(2)), history(0, None));
    trimmed.trim(Lsn::new(3));
    wrong.trim(Lsn::new(3));
    for publication in [&removed, &trimmed] {
        with_version_1(publication, |it| assert_eq!(push(&mut it.unwrap(), &wal), [0; 0]));
    }
    let late = Publication::new();
    with_version_1(&late, |subscriber| {
        // The second time round, the publication has all this already.
        let _ = late.add_table(T, Lsn::new(2)).and(late.remove_table(T, Lsn::new(2)));
        late.advance(Lsn::MAX);
        late.trim(Lsn::new(3));
        assert_eq!(push(&mut subscriber.unwrap(), &wal), [0; 0]);
    });
    with_version_1(&wrong, |it| {
        assert!(matches!(it, Err(LogicalError::PublicationDiffers { .. })))
    });
}

/// Tables 0 to 2 were copied, 0 has been removed, 2 must be copied again, and a transaction is open.
fn sample(version: u32) -> (tempfile::TempDir, Publication) {
    let (directory, publication) = (scratch(), Publication::new());
    (0..3).for_each(|table| publication.add_table(TableId::new(table), Lsn::ZERO).unwrap());
    publication.remove_table(TableId::new(0), Lsn::new(3)).unwrap();
    publication.advance(Lsn::MAX);
    let samples =
        format!("{}/tests/data/formats/subscription-v{version}", env!("CARGO_MANIFEST_DIR"));
    for name in ["slot-s.state", "slot-s.tables"] {
        fs::copy(Path::new(&samples).join(name), directory.path().join(name)).unwrap();
    }
    (directory, publication)
}

#[test]
fn versions_2_and_3_open() {
    for (directory, publication) in [2, 3].map(sample) {
        let open = |publication| reopen(directory.path(), publication);
        let late = open(&publication).unwrap().push(Lsn::new(4), Record::Silence).map(drop);
        assert!(matches!(late, Err(LogicalError::MissedChange(_))));
        let without_the_removal = published(3);
        assert!(matches!(open(&without_the_removal), Err(LogicalError::PublicationDiffers { .. })));
        let mut subscriber = open(&publication).unwrap();
        assert_eq!(push(&mut subscriber, &[(2, change(1)), (5, commit(1))]), [2]);
        assert_eq!(lacking(&subscriber), [2]);
    }
}

/// That version cannot tell a torn entry from a damaged one, nor say which table it was about.
#[test]
fn version_2_with_a_bad_last_entry_has_every_table_copied_again() {
    let (directory, publication) = sample(2);
    let path = directory.path().join("slot-s.tables");
    let mut bytes = fs::read(&path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&path, bytes).unwrap();
    let mut subscriber = reopen(directory.path(), &publication).unwrap();
    push(&mut subscriber, &[(2, change(1)), (5, commit(1))]);
    assert_eq!(lacking(&subscriber), [1, 2]);
}

#[test]
fn the_journal_of_an_earlier_slot_of_the_same_name_is_refused() {
    let (directory, publication) = (scratch(), Publication::new());
    let (path, (store, lease)) = (directory.path().join("slot-s.tables"), slot(&directory));
    Subscriber::create(&lease, &publication, None).unwrap();
    let backup = fs::read(&path).unwrap();
    lease.remove().unwrap();

    let lease = store.create(NewSlot::logical("s", Lsn::ZERO, Lsn::ZERO), "test").unwrap();
    Subscriber::create(&lease, &publication, None).unwrap();
    fs::write(&path, backup).unwrap();
    let error = Subscriber::open(lease, &publication, Lsn::ZERO, 0).unwrap_err();
    assert!(matches!(error, LogicalError::Slot(SlotError::Damaged(_))), "{error}");
}
