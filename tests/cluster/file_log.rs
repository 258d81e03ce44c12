//! `FileLog` on real files. Its unit tests cut the power.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use support::child;
use support::memory::MemoryStore;
use support::policy;
use syncrep::conformance::{LogOnTrial, check_log, check_trimming};
use syncrep::driver::{Config, Damage, FileLog, Leader, Log, Node};
use syncrep::failover::{ClusterRecord, Store};
use syncrep::{Lsn, Policy, Unconfirmed};

fn segments(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let mut segments =
        Vec::from_iter(paths.filter(|path| path.extension().is_some_and(|it| it == "wal")));
    segments.sort();
    segments
}

fn record(payload: &[u8]) -> Vec<u8> {
    [&[0xF5, 0x52], &(payload.len() as u32).to_be_bytes()[..], payload].concat()
}

async fn commit(log: &FileLog, payload: &[u8]) {
    log.append(log.end_of_records(Lsn::ZERO).await.unwrap(), &record(payload)).await.unwrap();
    log.sync().await.unwrap();
}

async fn payloads(log: &FileLog) -> Vec<Vec<u8>> {
    let (end, mut start, mut payloads) =
        (log.end_of_records(Lsn::ZERO).await.unwrap(), Lsn::ZERO, Vec::new());
    while start < end {
        let records = log.records(start..end).await.unwrap();
        payloads.extend(records.iter().map(|(_, payload)| payload.to_vec()));
        start = records.end();
    }
    payloads
}

struct Files(PathBuf);

impl LogOnTrial for Files {
    type Log = FileLog;

    async fn open(&mut self) -> io::Result<FileLog> {
        FileLog::open(&self.0).await
    }

    fn record(&self, text: &str) -> Vec<u8> {
        record(text.as_bytes())
    }

    fn damage_first_record(&mut self) -> bool {
        let mut bytes = fs::read(&segments(&self.0)[0]).unwrap();
        bytes[32 + 36 + 5] ^= 1;
        fs::write(&segments(&self.0)[0], bytes).is_ok()
    }

    fn lose_log(&mut self) -> bool {
        segments(&self.0).iter().all(|path| fs::remove_file(path).is_ok())
    }
}

#[tokio::test]
async fn it_conforms() {
    let directory = tempfile::tempdir().unwrap();
    assert_eq!(
        check_log(Files(directory.path().join("new/log"))).await.unwrap().promises().len(),
        3
    );
    check_trimming(Files(directory.path().join("trimmed"))).await.unwrap();
}

async fn leading<L: Log>(log: L, store: &MemoryStore) -> (Node<L, MemoryStore>, Leader) {
    let node = Node::open("a", log, store.clone(), Config::default()).await.unwrap();
    let leader = node
        .take_over(|_| async { Err::<tokio::io::DuplexStream, _>(ErrorKind::NotFound.into()) })
        .await
        .unwrap();
    leader.set_policy(Policy::empty()).await.unwrap();
    (node, leader)
}

#[tokio::test(flavor = "multi_thread")]
async fn any_bytes_are_a_record_and_the_log_opens_again_as_soon_as_its_node_is_gone() {
    let (directory, store, mut all) =
        (tempfile::tempdir().unwrap(), MemoryStore::default(), Vec::new());
    ClusterRecord::create(&store, "test", policy("a")).await.unwrap();
    for round in 0..30 {
        let (node, leader) = leading(FileLog::open(directory.path()).await.unwrap(), &store).await;
        let batch = [vec![], vec![0; 4], vec![0xff; if round == 7 { 3 << 20 } else { round }]];
        assert_eq!(leader.commit_batch(&batch).await, Err(Unconfirmed::NotRequired));
        all.extend(batch);
        assert!(round % 10 != 9 || payloads(node.log()).await == all);
        node.shut_down().await;
    }
}

#[tokio::test]
async fn a_record_that_changes_while_it_is_queued_harms_no_other() {
    struct Growing(AtomicBool);

    impl AsRef<[u8]> for Growing {
        fn as_ref(&self) -> &[u8] {
            if self.0.swap(true, Ordering::Relaxed) { b"much longer" } else { b"short" }
        }
    }

    let (directory, store) = (tempfile::tempdir().unwrap(), MemoryStore::default());
    ClusterRecord::create(&store, "test", policy("a")).await.unwrap();
    let (node, leader) = leading(FileLog::open(directory.path()).await.unwrap(), &store).await;
    let growing = [Growing(false.into())];
    let _ = tokio::join!(biased; leader.commit_batch(&growing), leader.commit(b"other"));
    assert_eq!(payloads(node.log()).await, [b"short", b"other"]);
}

/// It passes on all but `IS_LENGTH_PREFIXED`.
struct Wrapped(FileLog);

impl Log for Wrapped {
    fn state(&self) -> &impl Store {
        self.0.state()
    }

    async fn end_of_records(&self, known: Lsn) -> io::Result<Lsn> {
        self.0.end_of_records(known).await
    }

    async fn append(&self, start: Lsn, data: &[u8]) -> io::Result<()> {
        self.0.append(start, data).await
    }

    async fn truncate(&self, end: Lsn) -> io::Result<()> {
        self.0.truncate(end).await
    }

    async fn sync(&self) -> io::Result<()> {
        self.0.sync().await
    }

    async fn read(&self, start: Lsn, buffer: &mut [u8]) -> io::Result<()> {
        self.0.read(start, buffer).await
    }
}

#[tokio::test]
async fn a_record_without_its_prefix_is_never_acknowledged() {
    let (directory, store) = (tempfile::tempdir().unwrap(), MemoryStore::default());
    ClusterRecord::create(&store, "test", policy("a")).await.unwrap();
    let log = Wrapped(FileLog::open(directory.path()).await.unwrap());
    let (node, leader) = leading(log, &store).await;
    assert_eq!(leader.commit(b"x").await, Err(Unconfirmed::Closed));
    let why = node.stopped().await.to_string();
    assert!(why.contains("IS_LENGTH_PREFIXED"), "{why}");
}

#[tokio::test]
async fn without_the_last_segment_what_was_truncated_does_not_come_back() {
    let directory = tempfile::tempdir().unwrap();
    let log = FileLog::open(directory.path()).await.unwrap();
    for payload in ["kept", "cut off", "cut off"] {
        commit(&log, payload.as_bytes()).await;
    }
    log.truncate(Lsn::new(record(b"kept").len() as u64)).await.unwrap();
    commit(&log, b"new").await;
    drop(log);
    let last = segments(directory.path()).pop().unwrap();
    fs::remove_file(&last).unwrap();
    assert_eq!(intact_end(directory.path()).await, 10);
    fs::remove_file(directory.path().join("head")).unwrap();
    assert_eq!(intact_end(directory.path()).await, 0);
    assert_eq!(segments(directory.path()).len(), 1);
}

async fn intact_end(directory: &Path) -> u64 {
    let error =
        FileLog::open(directory).await.unwrap().end_of_records(Lsn::ZERO).await.unwrap_err();
    Damage::of(&error).unwrap().intact_end().get()
}

#[tokio::test]
async fn a_segment_of_another_log_is_refused_and_nothing_is_removed() {
    let [ours, theirs] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    for directory in [&ours, &ours, &theirs] {
        commit(&FileLog::open(directory.path()).await.unwrap(), b"one").await;
    }
    for name in ["0000000000000009.wal", "0000000000000003.wal"] {
        fs::copy(&segments(theirs.path())[0], ours.path().join(name)).unwrap();
        let before = segments(ours.path());
        assert_eq!(FileLog::open(ours.path()).await.unwrap_err().kind(), ErrorKind::InvalidData);
        assert_eq!(segments(ours.path()), before);
        fs::remove_file(ours.path().join(name)).unwrap();
    }
}

#[tokio::test]
async fn a_second_opener_is_refused_and_changes_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let log = FileLog::open(directory.path()).await.unwrap();
    commit(&log, b"one").await;
    let error = FileLog::open(directory.path()).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::ResourceBusy
            && error.to_string().ends_with("this log is open already"),
        "{error}"
    );
    commit(&log, b"two").await;
    drop(log);
    assert_eq!(payloads(&FileLog::open(directory.path()).await.unwrap()).await, [b"one", b"two"]);
}

#[tokio::test]
async fn only_whole_records_are_read_and_only_where_they_are_synced() {
    let directory = tempfile::tempdir().unwrap();
    let log = FileLog::open(directory.path()).await.unwrap();
    log.append(Lsn::ZERO, &[record(b"one"), record(b"two")].concat()).await.unwrap();
    assert_eq!(
        log.records(Lsn::ZERO..Lsn::new(7)).await.unwrap_err().kind(),
        ErrorKind::UnexpectedEof
    );
    log.sync().await.unwrap();
    for (start, end, expected) in [(0, 18, 18), (0, 17, 9), (9, 17, 9), (9, 11, 9), (9, 0, 9)] {
        let records = log.records(Lsn::new(start)..Lsn::new(end)).await.unwrap();
        assert_eq!((records.end().get(), records.is_empty()), (expected, expected == start));
    }
    let in_mid_record = log.records(Lsn::new(3)..Lsn::new(18)).await.unwrap_err();
    assert_eq!(in_mid_record.to_string(), "no record starts at 0/3");
    assert_eq!(log.append(Lsn::new(3), b"x").await.unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(log.truncate(Lsn::new(19)).await.unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn a_missing_segment_is_damage_a_later_version_is_refused_and_strays_are_left_alone() {
    let directory = tempfile::tempdir().unwrap();
    for _ in 0..3 {
        commit(&FileLog::open(directory.path()).await.unwrap(), b"one").await;
    }
    let all = segments(directory.path());
    let strays = ["copy of 1.wal", "notes.spare"].map(|name| directory.path().join(name));
    strays.iter().for_each(|stray| fs::write(stray, "not ours").unwrap());
    let refusal = async || FileLog::open(directory.path()).await.unwrap_err().to_string();

    let middle = fs::read(&all[1]).unwrap();
    fs::remove_file(&all[1]).unwrap();
    assert_eq!(intact_end(directory.path()).await, 9);
    fs::write(&all[1], middle).unwrap();

    let head_path = directory.path().join("head");
    let head = fs::read(&head_path).unwrap();
    let end = 4 + u32::from_be_bytes(*head.first_chunk().unwrap()) as usize;
    let later = support::with_right_checksum([&head[4..15], &[2], &head[16..end]].concat());
    fs::write(&head_path, [&head[..4], &later, &head[end..]].concat()).unwrap();
    assert!(refusal().await.ends_with("has format version 2, which needs a later release"));

    fs::write(&head_path, head).unwrap();
    assert_eq!(payloads(&FileLog::open(directory.path()).await.unwrap()).await.len(), 3);
    assert!(strays.iter().all(|stray| stray.exists()));
    #[cfg(unix)]
    assert_eq!(
        std::os::unix::fs::PermissionsExt::mode(&all[0].metadata().unwrap().permissions()) & 0o077,
        0
    );
}

#[tokio::test]
async fn a_kill_loses_nothing_that_was_synced() {
    if let Some(directory) = child::directory() {
        let log = FileLog::open(directory).await.unwrap();
        for number in payloads(&log).await.len() as u64.. {
            commit(&log, &number.to_be_bytes().repeat(number as usize % 300 + 1)).await;
            child::say(number);
        }
    }
    let (directory, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(0));
    for _ in 0..20 {
        let synced =
            child::kill_after(rng.usize(1..100), directory.path(), &mut rng).pop().unwrap();
        let found = payloads(&FileLog::open(directory.path()).await.unwrap()).await;
        assert!(found.len() as u64 > synced);
        assert!(
            (0_u64..)
                .zip(found)
                .all(|(number, payload)| payload.starts_with(&number.to_be_bytes()))
        );
    }
}
