//! Replicas on real files and real threads, as a host would run them.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use syncrep::driver::{
    BaseStore, Config, Error, ExecuteError, FileLog, Leader, Log, Node, Replica, StateMachine,
};
use syncrep::{Level, Lsn, Policy};
use tokio::io::{AsyncBufRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::task::JoinSet;

use crate::rig::{ALL, MemoryStore, new_store, record_in, sleep, timeout};

/// It keeps every record, and gives each its number. It loads a base in place, as a careless host
/// would.
#[derive(Debug, Default, PartialEq)]
struct Journal(Vec<Vec<u8>>);

impl StateMachine for Journal {
    type Output = usize;

    async fn apply(&mut self, _: Lsn, record: &[u8]) -> io::Result<usize> {
        assert_ne!(record, b"panic");
        if record == b"hang" {
            return std::future::pending().await;
        }
        self.0.push(record.to_vec());
        Ok(self.0.len() - 1)
    }

    fn write_base(
        &self,
        mut out: impl AsyncWrite + Send + Unpin + 'static,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let records = self.0.clone();
        async move {
            for record in records {
                if record == b"never save" {
                    std::future::pending::<()>().await;
                }
                out.write_u32(record.len() as u32).await?;
                out.write_all(&record).await?;
            }
            Ok(())
        }
    }

    async fn load_base(
        &mut self,
        _: Lsn,
        mut base: impl AsyncBufRead + Send + Unpin,
    ) -> io::Result<()> {
        self.0.clear();
        while let Ok(length) = base.read_u32().await {
            let mut record = vec![0; length as usize];
            base.read_exact(&mut record).await?;
            self.0.push(record);
        }
        Ok(())
    }
}

type TestReplica = Replica<Journal, FileLog, MemoryStore>;

#[derive(Clone)]
struct Cluster {
    directory: Arc<tempfile::TempDir>,
    store: MemoryStore,
    nodes: Arc<Mutex<BTreeMap<String, Node<FileLog, MemoryStore>>>>,
}

/// A test that hangs fails.
async fn eventually(mut holds: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !holds().await {
            sleep(Duration::from_millis(2)).await;
        }
    };
    timeout(Duration::from_secs(60), wait).await.unwrap();
}

fn numbered(number: usize) -> Vec<u8> {
    format!("{number:0>1000}").into()
}

impl Cluster {
    fn new(policy: &str) -> Self {
        Self {
            directory: tempfile::tempdir().unwrap().into(),
            store: new_store(policy),
            nodes: Arc::default(),
        }
    }

    async fn of_three() -> (Self, [TestReplica; 3], Leader) {
        let cluster = Self::new(ALL);
        let replicas = [cluster.open("a").await, cluster.open("b").await, cluster.open("c").await];
        let leader = cluster.take_over("a").await.unwrap();
        leader.add_node("b").await.unwrap();
        leader.add_node("c").await.unwrap();
        (cluster, replicas, leader)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn files(&self, name: &str, extension: &str) -> Vec<PathBuf> {
        let paths = fs::read_dir(self.path(name)).unwrap().map(|entry| entry.unwrap().path());
        let mut files =
            Vec::from_iter(paths.filter(|it| it.extension().is_some_and(|it| it == extension)));
        files.sort();
        files
    }

    async fn log(&self, name: &str) -> FileLog {
        // The task that followed may still have a handle of the last node.
        let mut log = None;
        eventually(async || {
            log = FileLog::open(self.path(name)).await.ok();
            log.is_some()
        })
        .await;
        log.unwrap()
    }

    async fn open(&self, name: &str) -> TestReplica {
        let (log, config) = (self.log(name).await, Config::default().retained_bytes(20_000));
        let replica =
            Replica::open(name, log, self.store.clone(), Journal::default(), config).await.unwrap();
        self.run(name, replica.node().clone());
        replica
    }

    async fn open_without_machine(&self, name: &str) -> Node<FileLog, MemoryStore> {
        let node = Node::open(name, self.log(name).await, self.store.clone(), Config::default())
            .await
            .unwrap();
        self.run(name, node.clone());
        node
    }

    fn run(&self, name: &str, node: Node<FileLog, MemoryStore>) {
        self.nodes.lock().unwrap().insert(name.into(), node.clone());
        let cluster = self.clone();
        tokio::spawn(async move {
            while !matches!(
                node.follow(|peer| cluster.dial(&peer)).await,
                Error::Stopped | Error::Machine(_)
            ) {
                sleep(Duration::from_millis(2)).await;
            }
        });
    }

    async fn stop(&self, name: &str) {
        let node = self.nodes.lock().unwrap().remove(name).unwrap();
        node.shut_down().await;
    }

    fn dial(&self, peer: &str) -> impl Future<Output = io::Result<DuplexStream>> + use<> {
        let (near, far) = tokio::io::duplex(64 * 1024);
        let serving =
            self.nodes.lock().unwrap().get(peer).map(|node| tokio::spawn(node.serve(far)));
        std::future::ready(serving.map(|_| near).ok_or(ErrorKind::ConnectionRefused.into()))
    }

    async fn take_over(&self, name: &str) -> Result<Leader, Error> {
        let node = self.nodes.lock().unwrap()[name].clone();
        node.take_over(|peer| self.dial(&peer)).await
    }
}

async fn execute_all(replica: &TestReplica, numbers: std::ops::Range<usize>) {
    for number in numbers {
        assert_eq!(replica.execute(&numbered(number)).await, Ok(number));
    }
}

async fn until_it_has(replica: &TestReplica, count: usize) {
    eventually(async || replica.read_stale(|journal| journal.0.len() == count).await.unwrap())
        .await;
    let all = Journal(Vec::from_iter((0..count).map(numbered)));
    assert!(replica.read_stale(|journal| *journal == all).await.unwrap());
}

fn flip(path: &Path, offset: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[offset] ^= 4;
    fs::write(path, bytes).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn each_of_many_committers_gets_the_output_of_its_own_record() {
    let (_cluster, [a, b, _c], _leader) = Cluster::of_three().await;
    let mut committers = JoinSet::new();
    for committer in 0..16 {
        let a = a.clone();
        committers.spawn(async move {
            for round in 0..100 {
                let record = [committer, round];
                let number = a.execute(&record).await.unwrap();
                assert_eq!(
                    a.read_stale(|journal| journal.0[number].clone()).await.unwrap(),
                    record
                );
            }
        });
    }
    committers.join_all().await;
    assert_eq!(b.execute(b"x").await, Err(ExecuteError::NotPrimary { primary: Some("a".into()) }));
    assert!(matches!(a.node().applied(Lsn::ZERO).await, Err(Error::Config(_))));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_at_the_apply_level_can_be_read_on_the_standbys() {
    let (_cluster, [_a, b, c], leader) = Cluster::of_three().await;
    leader.set_policy("ALL (b, c)".parse().unwrap()).await.unwrap();
    // One record is many messages long.
    for (count, record) in (1..).zip([vec![], vec![7; 1 << 20], vec![8; 5]]) {
        leader.submit(&record).await.unwrap().confirm(Level::Apply).await.unwrap();
        for standby in [&b, &c] {
            assert!(
                standby
                    .read_stale(|it| it.0.len() == count && it.0[count - 1] == record)
                    .await
                    .unwrap()
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deposed_primary_reads_as_a_standby_but_not_as_the_leader() {
    let (cluster, [a, b, _c], leader) = Cluster::of_three().await;
    execute_all(&a, 0..3).await;
    assert_eq!(a.read_as_leader(&leader, |it| it.0.len()).await.unwrap(), 3);

    let successor = cluster.take_over("b").await.unwrap();
    assert_eq!(b.read_as_leader(&successor, |it| it.0.len()).await.unwrap(), 3);
    execute_all(&b, 3..4).await;
    assert_eq!(a.read(|it| it.0.len()).await.unwrap(), 4);
    assert!(matches!(a.read_as_leader(&leader, |_| ()).await, Err(Error::NotPrimary)));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_log_is_trimmed_and_a_node_replays_it_with_no_primary() {
    let (cluster, [a, b, c], leader) = Cluster::of_three().await;
    execute_all(&a, 0..200).await;
    until_it_has(&b, 200).await;
    for replica in [&a, &b] {
        eventually(async || replica.node().log().start().await.unwrap() > Lsn::new(50_000)).await;
    }
    drop((a, b, c, leader));
    for name in ["a", "b", "c"] {
        cluster.stop(name).await;
    }
    let b = cluster.open("b").await;
    assert_eq!(b.read_stale(|journal| journal.0.len()).await.unwrap(), 200);
    eventually(async || cluster.files("b", "base").len() == 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_is_replaced_by_a_new_one_which_then_takes_over() {
    let (cluster, [a, _b, _c], leader) = Cluster::of_three().await;
    cluster.stop("b").await;
    execute_all(&a, 0..200).await;
    eventually(async || a.node().log().start().await.unwrap() > Lsn::ZERO).await;
    let (replaced, d) = tokio::join!(leader.replace_node("b", "d"), cluster.open("d"));
    replaced.unwrap();
    let policies = Vec::from_iter(record_in(&cluster.store).policies().map(Policy::to_string));
    assert_eq!(policies, ["ANY 1 (a, d, c)"]);

    cluster.stop("a").await;
    cluster.take_over("d").await.unwrap();
    execute_all(&d, 200..210).await;
    until_it_has(&d, 210).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn whichever_file_is_damaged_or_lost_the_node_comes_back_by_itself() {
    let (cluster, [a, mut b, _c], leader) = Cluster::of_three().await;
    let harms: [fn(&Cluster); 7] = [
        |cluster| cluster.files("b", "base").iter().for_each(|path| flip(path, 100)),
        |cluster| cluster.files("b", "base").iter().for_each(|path| fs::remove_file(path).unwrap()),
        |cluster| cluster.files("b", "wal").iter().for_each(|path| flip(path, 100)),
        |cluster| cluster.files("b", "wal").iter().for_each(|path| fs::remove_file(path).unwrap()),
        |cluster| fs::remove_file(cluster.path("b/head")).unwrap(),
        |cluster| fs::remove_file(cluster.path("b/state")).unwrap(),
        |cluster| fs::rename(cluster.path("b"), cluster.path("wiped")).unwrap(),
    ];
    for (round, harm) in harms.into_iter().enumerate() {
        execute_all(&a, 50 * round..50 * round + 50).await;
        until_it_has(&b, 50 * round + 50).await;
        eventually(async || !cluster.files("b", "base").is_empty()).await;
        drop(b);
        cluster.stop("b").await;
        harm(&cluster);
        b = cluster.open("b").await;
        leader.replace_node("b", "b").await.unwrap();
        until_it_has(&b, 50 * round + 50).await;
        eventually(async || !b.node().state().is_rebuilding()).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_host_that_reads_damaged_wal_gets_it_once_it_is_repaired() {
    let cluster = Cluster::new(ALL);
    let _others =
        [cluster.open_without_machine("a").await, cluster.open_without_machine("c").await];
    let (b, leader) =
        (cluster.open_without_machine("b").await, cluster.take_over("a").await.unwrap());
    let mut end = Lsn::ZERO;
    for number in 0..20 {
        end = leader.commit(&numbered(number)).await.unwrap().lsn();
    }
    b.confirmed_beyond(Lsn::new(end.get() - 1)).await.unwrap();
    flip(&cluster.files("b", "wal")[0], 500);
    assert_eq!(b.log().records(Lsn::ZERO..end).await.unwrap_err().kind(), ErrorKind::InvalidData);

    let records = b.records(Lsn::ZERO..end).await.unwrap();
    assert!(records.iter().map(|(_, record)| record.to_vec()).eq((0..20).map(numbered)));
    eventually(async || !b.state().is_rebuilding()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_bit_on_every_node_loses_nothing_while_each_record_has_a_good_copy() {
    let (cluster, mut nodes) = (Cluster::new(ALL), Vec::new());
    for name in ["a", "b", "c"] {
        nodes.push(cluster.open_without_machine(name).await);
    }
    let (leader, mut end) = (cluster.take_over("a").await.unwrap(), Lsn::ZERO);
    leader.set_policy("ALL (b, c)".parse().unwrap()).await.unwrap();
    for number in 0..20 {
        end = leader.commit(&numbered(number)).await.unwrap().lsn();
    }
    leader.set_policy(ALL.parse().unwrap()).await.unwrap();
    for (name, offset) in [("a", 8000), ("b", 2500), ("c", 15_000)] {
        cluster.stop(name).await;
        flip(&cluster.files(name, "wal")[0], offset);
    }
    nodes.clear();
    for name in ["a", "b", "c"] {
        nodes.push(cluster.open_without_machine(name).await);
    }
    cluster.take_over("b").await.unwrap();
    for node in nodes {
        let records = node.records(Lsn::ZERO..end).await.unwrap();
        assert!(records.iter().map(|(_, record)| record.to_vec()).eq((0..20).map(numbered)));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_alone_does_without_a_damaged_base_if_nothing_is_trimmed() {
    let cluster = Cluster::new("a");
    let a = cluster.open("a").await;
    cluster.take_over("a").await.unwrap().set_policy(Policy::empty()).await.unwrap();
    execute_all(&a, 0..15).await;
    eventually(async || !cluster.files("a", "base").is_empty()).await;
    drop(a);
    cluster.stop("a").await;
    cluster.files("a", "base").iter().for_each(|path| flip(path, 5000));
    until_it_has(&cluster.open("a").await, 15).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_end_of_the_term_ends_the_wait_for_an_output() {
    let (_cluster, [a, _b, _c], leader) = Cluster::of_three().await;
    let step_down = async {
        a.node().confirmed_beyond(Lsn::ZERO).await.unwrap();
        leader.step_down();
    };
    let outcome =
        timeout(Duration::from_secs(60), async { tokio::join!(a.execute(b"hang"), step_down).0 });
    assert_eq!(outcome.await.unwrap(), Err(ExecuteError::InDoubt));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_checkpoint_that_hangs_stops_the_node_before_the_log_fills_the_disk() {
    let cluster = Cluster::new("a");
    let config = Config::default().retained_bytes(10).timeout(Duration::from_millis(200));
    let a = Replica::open(
        "a",
        cluster.log("a").await,
        cluster.store.clone(),
        Journal::default(),
        config,
    );
    let a = a.await.unwrap();
    cluster.run("a", a.node().clone());
    // A busy machine may take longer than so short a timeout.
    eventually(async || cluster.take_over("a").await.is_ok()).await;
    let leader = a.node().leader().unwrap();
    eventually(async || leader.set_policy(Policy::empty()).await.is_ok()).await;
    a.execute(b"never save").await.unwrap();
    let why = timeout(Duration::from_secs(60), a.node().stopped()).await.unwrap().to_string();
    assert!(why.ends_with("its base has not moved in 2s"), "{why}");
}

#[test]
fn two_nodes_cannot_share_their_bases() {
    let directory = tempfile::tempdir().unwrap();
    let first = BaseStore::open(directory.path()).unwrap();
    assert_eq!(BaseStore::open(directory.path()).unwrap_err().kind(), ErrorKind::ResourceBusy);
    drop(first);
    BaseStore::open(directory.path()).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_machine_that_panics_stops_its_node_and_fails_its_waiters() {
    let (_cluster, [a, _b, _c], _leader) = Cluster::of_three().await;
    assert_eq!(a.execute(b"panic").await, Err(ExecuteError::InDoubt));
    assert!(matches!(a.node().stopped().await, Error::Machine(_)));
    assert!(matches!(a.read_stale(|_| ()).await, Err(Error::Machine(_))));
}

#[tokio::test]
async fn a_node_that_cannot_trim_refuses_a_retained_size() {
    let cluster = Cluster::new("a");
    let opened = Node::open(
        "a",
        cluster.log("a").await,
        cluster.store.clone(),
        Config::default().retained_bytes(1),
    );
    assert!(matches!(opened.await, Err(Error::Config(_))));
}

#[tokio::test]
async fn the_sample_of_version_1_is_read_whole() {
    let cluster = Cluster::new("a");
    fs::create_dir(cluster.path("a")).unwrap();
    for entry in fs::read_dir("tests/data/formats/file-log-v1").unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), cluster.path("a").join(entry.file_name())).unwrap();
    }
    let a = cluster.open("a").await;
    let records = a.read_stale(|journal| journal.0.clone()).await.unwrap();
    assert_eq!(records, [&b"one"[..], b"", b"two", b"three"]);
    assert!(a.node().log().start().await.unwrap() > Lsn::ZERO);
}
