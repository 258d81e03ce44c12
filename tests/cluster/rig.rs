//! Nodes in one process, whose disks, stores and links a test can slow down, hang or break.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

pub use support::memory::MemoryStore;
pub use support::{at_once, policy};
use syncrep::Lsn;
use syncrep::driver::{Config, Error, Leader, Log, Node};
use syncrep::failover::{ClusterRecord, History, Store, Term};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufStream, DuplexStream};
use tokio::sync::watch;
pub use tokio::time::{sleep, timeout};

pub const MOMENT: Duration = Duration::from_secs(1);
/// The default `Config`'s.
pub const TIMEOUT: Duration = Duration::from_secs(10);
pub const PIPE_BYTES: usize = 1024;
pub const ALL: &str = "ANY 1 (a, b, c)";

pub fn history(terms: &[(u64, u64)]) -> History {
    let begin = |history: History, &(term, start): &(u64, u64)| {
        history.begin(Term::new(term), start.into()).unwrap()
    };
    terms.iter().fold(History::default(), begin)
}

pub fn new_store(text: &str) -> MemoryStore {
    let store = MemoryStore::default();
    at_once(ClusterRecord::create(&store, "test", policy(text))).unwrap();
    store
}

pub fn record_in(store: &MemoryStore) -> ClusterRecord {
    at_once(ClusterRecord::load(store)).unwrap()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Op {
    FindEnd,
    Append,
    Truncate,
    Sync,
    Read,
    Load,
    Swap,
    Dial,
    /// Passing bytes along a link.
    Carry,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Fails,
    Panics,
    /// Until it is cleared.
    Hangs,
    Takes(Duration),
}

#[derive(Clone, Debug, Default)]
pub struct Faults(watch::Sender<BTreeMap<Op, Fault>>);

impl Faults {
    pub fn set(&self, ops: &[Op], fault: Fault) {
        self.0.send_modify(|faults| faults.extend(ops.iter().map(|&op| (op, fault))));
    }

    pub fn clear(&self) {
        self.0.send_modify(BTreeMap::clear);
    }

    async fn pass(&self, op: Op) -> io::Result<()> {
        let mut faults = self.0.subscribe();
        let fault = faults
            .wait_for(|it| it.get(&op) != Some(&Fault::Hangs))
            .await
            .unwrap()
            .get(&op)
            .copied();
        match fault {
            Some(Fault::Fails) if op == Op::Dial => {
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
            Some(Fault::Fails) => return Err(io::Error::other("it is broken")),
            Some(Fault::Panics) => panic!("a fault"),
            Some(Fault::Takes(time)) => sleep(time).await,
            Some(Fault::Hangs) | None => {}
        }
        Ok(())
    }
}

/// Like many a client library, it settles a doubtful swap by reading the value back.
#[derive(Clone, Debug, Default)]
pub struct FaultyStore {
    pub value: MemoryStore,
    pub faults: Faults,
}

impl Store for FaultyStore {
    async fn load(&self) -> io::Result<Option<Vec<u8>>> {
        self.faults.pass(Op::Load).await?;
        self.value.load().await
    }

    async fn compare_and_swap(&self, old: Option<&[u8]>, new: &[u8]) -> io::Result<bool> {
        self.faults.pass(Op::Swap).await?;
        Ok(self.value.compare_and_swap(old, new).await?
            || self.value.value().as_deref() == Some(new))
    }
}

/// Every byte is a record.
#[derive(Clone, Debug, Default)]
pub struct Disk {
    content: Arc<Mutex<Content>>,
    pub state: FaultyStore,
    pub faults: Faults,
}

#[derive(Clone, Debug, Default)]
pub struct Content {
    /// As a process sees it.
    pub bytes: Vec<u8>,
    /// As a power cut would leave it.
    pub durable: Vec<u8>,
    /// The bytes before this count as written back. As on Linux, a sync that fails moves it too.
    clean: usize,
    pub appends: usize,
}

impl Disk {
    pub fn content(&self) -> MutexGuard<'_, Content> {
        self.content.lock().unwrap()
    }

    /// As if the machine were cut off now, and its disk put into another.
    pub fn copy(&self) -> Self {
        let copy = Self::default();
        *copy.content() = self.content().clone();
        *copy.state.value.value() = self.state.value.value().clone();
        copy
    }

    pub fn cut(&self, end: usize) {
        let content = &mut *self.content();
        content.bytes.truncate(end);
        content.clean = content.clean.min(end);
    }

    /// A call that has been begun lands even if its future is dropped, as one on another thread does.
    async fn change(&self, op: Op, change: impl FnOnce(&Self) + Send + 'static) -> io::Result<()> {
        let disk = self.clone();
        if disk.faults.0.borrow().get(&op).is_none_or(|&fault| fault == Fault::Panics) {
            return disk.faults.pass(op).await.map(|()| change(&disk));
        }
        tokio::spawn(async move { disk.faults.pass(op).await.map(|()| change(&disk)) }).await?
    }
}

impl Log for Disk {
    fn state(&self) -> &impl Store {
        &self.state
    }

    async fn end_of_records(&self, _: Lsn) -> io::Result<Lsn> {
        self.faults.pass(Op::FindEnd).await.map(|()| Lsn::new(self.content().bytes.len() as u64))
    }

    async fn append(&self, start: Lsn, data: &[u8]) -> io::Result<()> {
        let data = data.to_vec();
        let append = move |disk: &Self| {
            let content = &mut *disk.content();
            assert_eq!(start.get(), content.bytes.len() as u64);
            content.bytes.extend(data);
            content.appends += 1;
        };
        self.change(Op::Append, append).await
    }

    async fn truncate(&self, end: Lsn) -> io::Result<()> {
        self.change(Op::Truncate, move |disk| disk.cut(end.get() as usize)).await
    }

    async fn sync(&self) -> io::Result<()> {
        let outcome = self.faults.pass(Op::Sync).await;
        let Content { bytes, durable, clean, .. } = &mut *self.content();
        let dirty = std::mem::replace(clean, bytes.len())..;
        durable.resize(bytes.len(), 0);
        outcome.map(|()| durable[dirty.clone()].copy_from_slice(&bytes[dirty]))
    }

    async fn read(&self, start: Lsn, buffer: &mut [u8]) -> io::Result<()> {
        self.faults.pass(Op::Read).await?;
        let content = &mut *self.content();
        buffer.copy_from_slice(&content.bytes[start.get() as usize..][..buffer.len()]);
        Ok(())
    }
}

pub type TestNode = Node<Disk, FaultyStore>;
/// Like TLS, it sends nothing until it is flushed.
pub type Stream = BufStream<DuplexStream>;

/// A machine is known by its node's name, unless it is that of a namesake such as `b'`.
#[derive(Clone, Default)]
pub struct Cluster {
    pub record: MemoryStore,
    pub config: Config,
    inner: Arc<Mutex<Inner>>,
}

#[derive(Default)]
struct Inner {
    nodes: BTreeMap<String, TestNode>,
    /// The path from each machine to each other, and to "store".
    paths: BTreeMap<(String, String), Faults>,
    /// By machine: why its connections have ended.
    complaints: BTreeMap<String, Vec<String>>,
}

impl Cluster {
    pub fn new(text: &str, config: Config) -> Self {
        Self { record: new_store(text), config, ..Self::default() }
    }

    /// `a` is the primary, and the others have caught up.
    pub async fn start(text: &str, names: &[&str], config: Config) -> (Self, Leader) {
        let cluster = Self::new(text, config);
        for name in names {
            cluster.open(name, Disk::default()).await.unwrap();
        }
        let leader = cluster.take_over("a").await.unwrap();
        sleep(MOMENT).await;
        (cluster, leader)
    }

    pub async fn of_three() -> (Self, Leader) {
        Self::start(ALL, &["a", "b", "c"], Config::default()).await
    }

    fn inner(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap()
    }

    pub fn path(&self, from: &str, to: &str) -> Faults {
        self.inner().paths.entry((from.into(), to.into())).or_default().clone()
    }

    /// Its packets are dropped, both ways.
    pub fn silence(&self, machine: &str, others: &[&str]) {
        for (from, to) in others.iter().flat_map(|&other| [(machine, other), (other, machine)]) {
            self.path(from, to).set(&[Op::Dial, Op::Carry, Op::Load, Op::Swap], Fault::Hangs);
        }
    }

    pub fn heal(&self) {
        self.inner().paths.values().for_each(Faults::clear);
    }

    /// It does not follow.
    pub async fn open_idle(&self, machine: &str, disk: Disk) -> Result<TestNode, Error> {
        let key = machine.to_lowercase();
        let store = FaultyStore { value: self.record.clone(), faults: self.path(&key, "store") };
        let node =
            Node::open(machine.trim_end_matches('\''), disk, store, self.config.clone()).await?;
        self.inner().nodes.insert(key, node.clone());
        Ok(node)
    }

    pub async fn open(&self, machine: &str, disk: Disk) -> Result<(), Error> {
        let (node, cluster, key) =
            (self.open_idle(machine, disk).await?, self.clone(), machine.to_lowercase());
        tokio::spawn(async move {
            loop {
                match node.follow(|peer| cluster.dial(&key, &peer)).await {
                    Error::Stopped | Error::Disk(_) => break,
                    error => cluster.complain(&key, error),
                }
                sleep(MOMENT / 20).await;
            }
        });
        Ok(())
    }

    /// Its nodes run by themselves, and a is their primary.
    pub async fn automatic(policies: &[&str], names: &[&str]) -> (Self, Leader) {
        let (cluster, mut policies) = (Self::default(), policies.iter().map(|text| policy(text)));
        let preferred = policies.next().unwrap();
        ClusterRecord::create_with_fallbacks(&cluster.record, "test", preferred, policies)
            .await
            .unwrap();
        for name in names {
            cluster.run(name, Disk::default()).await;
        }
        let leader = cluster.node("a").elected().await.unwrap();
        sleep(2 * MOMENT).await;
        (cluster, leader)
    }

    pub async fn run(&self, machine: &str, disk: Disk) {
        let (node, cluster) = (self.open_idle(machine, disk).await.unwrap(), self.clone());
        let machine = machine.to_owned();
        tokio::spawn(node.run(move |peer| cluster.dial(&machine, &peer)));
    }

    fn complain(&self, machine: &str, error: Error) {
        self.inner().complaints.entry(machine.into()).or_default().push(error.to_string());
    }

    pub fn has_complained(&self, machine: &str, text: &str) -> bool {
        self.inner()
            .complaints
            .get(machine)
            .is_some_and(|all| all.iter().any(|it| it.contains(text)))
    }

    pub fn node(&self, machine: &str) -> TestNode {
        self.inner().nodes[machine].clone()
    }

    #[cfg(feature = "prometheus")]
    pub fn nodes(&self) -> Vec<TestNode> {
        self.inner().nodes.values().cloned().collect()
    }

    pub fn disk(&self, machine: &str) -> Disk {
        self.node(machine).log().clone()
    }

    pub fn log(&self, machine: &str) -> Vec<u8> {
        self.disk(machine).content().bytes.clone()
    }

    pub async fn stop(&self, machine: &str) -> Disk {
        let node = self.inner().nodes.remove(machine).unwrap();
        node.shut_down().await;
        node.log().clone()
    }

    /// Returns its disk as it was before the node could do anything more.
    pub async fn kill(&self, machine: &str) -> Disk {
        let disk = self.disk(machine).copy();
        self.stop(machine).await;
        disk
    }

    pub fn dial(&self, from: &str, to: &str) -> impl Future<Output = io::Result<Stream>> + use<> {
        let (cluster, to, there, back) =
            (self.clone(), to.to_owned(), self.path(from, to), self.path(to, from));
        async move {
            there.pass(Op::Dial).await?;
            let node =
                cluster.inner().nodes.get(&to).cloned().ok_or(io::ErrorKind::ConnectionRefused)?;
            let ((near, near_end), (far, far_end)) =
                (tokio::io::duplex(PIPE_BYTES), tokio::io::duplex(PIPE_BYTES));
            let (near_end, far_end) = (tokio::io::split(near_end), tokio::io::split(far_end));
            tokio::spawn(carry(near_end.0, far_end.1, there));
            tokio::spawn(carry(far_end.0, near_end.1, back));
            let served = node.serve(BufStream::new(far));
            tokio::spawn(async move { served.await.map_err(|error| cluster.complain(&to, error)) });
            Ok(BufStream::new(near))
        }
    }

    pub async fn take_over(&self, machine: &str) -> Result<Leader, Error> {
        self.node(machine).take_over(|peer| self.dial(machine, &peer)).await
    }
}

async fn carry(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    path: Faults,
) -> io::Result<()> {
    let mut buffer = [0; PIPE_BYTES];
    loop {
        let bytes = from.read(&mut buffer).await?;
        path.pass(Op::Carry).await?;
        if bytes == 0 {
            return to.shutdown().await;
        }
        to.write_all(&buffer[..bytes]).await?;
    }
}

/// Makes this many commits of one byte each, and lets the standbys hear that they are confirmed.
pub async fn commit_many(leader: &Leader, count: u8) -> Vec<u8> {
    for record in 1..=count {
        leader.commit(&[record]).await.unwrap();
    }
    sleep(MOMENT / 10).await;
    (1..=count).collect()
}

pub async fn commits_within(leader: &Leader, time: Duration) -> bool {
    matches!(timeout(time, leader.commit(b"!")).await, Ok(Ok(_)))
}
