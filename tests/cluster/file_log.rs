//! `FileLog` on real files. Its unit tests cut the power.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use support::child;
use support::memory::MemoryStore;
use support::policy;
use syncrep::conformance::{LogOnTrial, check_log};
use syncrep::driver::{Config, FileLog, Leader, Log, Node};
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
    [&(payload.len() as u32).to_be_bytes(), payload].concat()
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
        bytes[48 + 20 + 5] ^= 1;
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
        2
    );
}

async fn leading(directory: &Path, store: &MemoryStore) -> (Node<FileLog, MemoryStore>, Leader) {
    let log = FileLog::open(directory).await.unwrap();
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
        let (node, leader) = leading(directory.path(), &store).await;
        let batch = [vec![], vec![0; 4], vec![0xff; if round == 7 { 3 << 20 } else { round }]];
        assert_eq!(leader.commit_batch(&batch).await, Err(Unconfirmed::NotRequired));
        all.extend(batch);
        assert!(round % 10 != 9 || payloads(node.log()).await == all);
        node.shut_down().await;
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
    for (start, end, expected) in [(0, 14, 14), (0, 13, 7), (7, 13, 7), (7, 9, 7), (7, 0, 7)] {
        let records = log.records(Lsn::new(start)..Lsn::new(end)).await.unwrap();
        assert_eq!((records.end().get(), records.is_empty()), (expected, expected == start));
    }
    assert_eq!(log.append(Lsn::new(3), b"x").await.unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(log.truncate(Lsn::new(15)).await.unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn a_missing_segment_and_a_later_version_are_refused_by_name_and_strays_are_left_alone() {
    let directory = tempfile::tempdir().unwrap();
    for _ in 0..3 {
        commit(&FileLog::open(directory.path()).await.unwrap(), b"one").await;
    }
    let (stray, all) = (directory.path().join("copy of 1.wal"), segments(directory.path()));
    fs::write(&stray, "not ours").unwrap();
    let refusal = async || FileLog::open(directory.path()).await.unwrap_err().to_string();

    let middle = fs::read(&all[1]).unwrap();
    fs::remove_file(&all[1]).unwrap();
    assert!(
        refusal()
            .await
            .ends_with(".wal\": the segment before this one, with the log up to 0/E, is missing")
    );
    let later = support::with_right_checksum([&middle[..11], &[2], &middle[12..48]].concat());
    fs::write(&all[1], later).unwrap();
    assert!(refusal().await.ends_with("has format version 2, which needs a later release"));

    fs::write(&all[1], middle).unwrap();
    assert_eq!(payloads(&FileLog::open(directory.path()).await.unwrap()).await.len(), 3);
    assert!(stray.exists());
    #[cfg(unix)]
    assert_eq!(
        std::os::unix::fs::PermissionsExt::mode(&all[0].metadata().unwrap().permissions()) & 0o077,
        0
    );
}

#[tokio::test]
async fn the_sample_of_version_1_is_read_whole() {
    let (directory, sample) =
        (tempfile::tempdir().unwrap(), Path::new("tests/data/formats/file-log-v1"));
    for path in segments(sample) {
        fs::copy(&path, directory.path().join(path.file_name().unwrap())).unwrap();
    }
    let log = FileLog::open(directory.path()).await.unwrap();
    assert_eq!(payloads(&log).await, [&b"one"[..], b"", b"two", b"three"]);
    assert_eq!(log.state().load().await.unwrap(), None);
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
