//! Time is paused here, so a sleep ends only once every task has nothing left to do.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use syncrep::driver::{Config, Error, Leader, Log, Node};
use syncrep::failover::{RecordError, Store};
use syncrep::protocol::Message;
use syncrep::{Level, Lsn, Policy, Unconfirmed};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufStream, DuplexStream, duplex};
use tokio::sync::RwLock;
use tokio::time::{sleep, timeout};

use crate::machine::{new_store, record_in};
use crate::memory::{MemoryLog, MemoryStore};
use crate::support::policy;

const MOMENT: Duration = Duration::from_secs(1);
const PIPE_BYTES: usize = 1024;

/// Something that a test can stall or break.
#[derive(Clone, Default)]
struct Flaky<T> {
    inner: T,
    stall: Arc<RwLock<()>>,
    is_broken: Arc<AtomicBool>,
    bytes_read: Arc<AtomicUsize>,
    appends: Arc<AtomicUsize>,
}

impl<T> Flaky<T> {
    async fn access(&self) -> io::Result<&T> {
        drop(self.stall.read().await);
        if self.is_broken.load(SeqCst) {
            Err(io::Error::other("it is broken"))
        } else {
            Ok(&self.inner)
        }
    }
}

impl Store for Flaky<MemoryStore> {
    async fn load(&self) -> io::Result<Option<Vec<u8>>> {
        self.access().await?.load().await
    }

    async fn compare_and_swap(&self, old: Option<&[u8]>, new: &[u8]) -> io::Result<bool> {
        self.access().await?.compare_and_swap(old, new).await
    }
}

impl Log for Flaky<MemoryLog> {
    fn state(&self) -> &impl Store {
        &self.inner.state
    }

    async fn end_of_records(&self, known: Lsn) -> io::Result<Lsn> {
        self.inner.end_of_records(known).await
    }

    async fn append(&self, start: Lsn, data: &[u8]) -> io::Result<()> {
        self.appends.fetch_add(1, SeqCst);
        self.inner.append(start, data).await
    }

    async fn truncate(&self, end: Lsn) -> io::Result<()> {
        self.inner.truncate(end).await
    }

    async fn sync(&self) -> io::Result<()> {
        self.access().await.map(drop)
    }

    async fn read(&self, start: Lsn, buffer: &mut [u8]) -> io::Result<()> {
        self.bytes_read.fetch_add(buffer.len(), SeqCst);
        self.access().await?.read(start, buffer).await
    }
}

type TestNode = Node<Flaky<MemoryLog>, Flaky<MemoryStore>>;

#[derive(Clone, Default)]
struct Cluster {
    store: Flaky<MemoryStore>,
    config: Config,
    nodes: Arc<Mutex<BTreeMap<String, TestNode>>>,
}

impl Cluster {
    /// `a` is the primary.
    async fn start(text: &str, names: &[&str], config: Config) -> (Self, Leader) {
        let store = Flaky { inner: new_store(text), ..Flaky::default() };
        let cluster = Self { store, config, ..Self::default() };
        for name in names {
            cluster.open(name, Flaky::default()).await.unwrap();
        }
        let leader = cluster.take_over("a").await.unwrap();
        sleep(MOMENT).await;
        (cluster, leader)
    }

    async fn open(&self, name: &str, log: Flaky<MemoryLog>) -> Result<(), Error> {
        let node = Node::open(name, log, self.store.clone(), self.config.clone()).await?;
        self.nodes.lock().unwrap().insert(name.to_lowercase(), node.clone());
        let cluster = self.clone();
        tokio::spawn(async move {
            while !matches!(
                node.follow(|peer| cluster.dial(&peer)).await,
                Error::Stopped | Error::Disk(_)
            ) {
                sleep(MOMENT / 10).await;
            }
        });
        Ok(())
    }

    fn node(&self, name: &str) -> TestNode {
        self.nodes.lock().unwrap()[name].clone()
    }

    async fn stop(&self, name: &str) -> Flaky<MemoryLog> {
        let node = self.nodes.lock().unwrap().remove(name).unwrap();
        node.shut_down().await;
        node.log().clone()
    }

    /// Like TLS, these streams send nothing until they are flushed.
    fn dial(
        &self,
        name: &str,
    ) -> impl Future<Output = io::Result<BufStream<DuplexStream>>> + use<> {
        let (near, far) = duplex(PIPE_BYTES);
        let served = self
            .nodes
            .lock()
            .unwrap()
            .get(name)
            .map(|node| tokio::spawn(node.serve(BufStream::new(far))));
        async move {
            served.map(|_| BufStream::new(near)).ok_or(io::ErrorKind::ConnectionRefused.into())
        }
    }

    async fn take_over(&self, name: &str) -> Result<Leader, Error> {
        self.node(name).take_over(|peer| self.dial(&peer)).await
    }

    fn log(&self, name: &str) -> Vec<u8> {
        self.node(name).log().inner.bytes().clone()
    }
}

#[tokio::test(start_paused = true)]
async fn a_lagging_node_takes_over_with_all_that_was_confirmed() {
    let (cluster, old) =
        Cluster::start("ANY 1 (a, b, c)", &["a", "B", "c"], Config::default()).await;
    let c = cluster.stop("c").await;
    let large = vec![7; 9 << 20];
    old.commit(&large).await.unwrap();
    let a = cluster.stop("a").await;
    assert_eq!(old.commit(b"late").await, Err(Unconfirmed::Closed));
    assert!(matches!(old.set_policy(policy("b")).await, Err(Error::NotPrimary)));

    cluster.open("c", c).await.unwrap();
    let new = cluster.take_over("c").await.unwrap();
    let end = new.commit(b"next").await.unwrap().lsn();
    cluster.open("a", a).await.unwrap();
    for name in ["a", "b", "c"] {
        assert_eq!(
            cluster.node(name).confirmed_beyond(Lsn::new(end.get() - 1)).await.unwrap(),
            end
        );
        assert!(cluster.log(name) == [&large[..], b"next"].concat());
    }
    assert_eq!(record_in(&cluster.store.inner).policies().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_says_who_is_needed_and_why_each_did_not_answer() {
    let (cluster, _) = Cluster::start("ANY 1 (b, c)", &["a", "b", "c"], Config::default()).await;
    let (a, _) = (cluster.stop("a").await, cluster.stop("c").await);
    assert_eq!(
        cluster.take_over("b").await.unwrap_err().to_string(),
        "more of [\"a\", \"c\"] must be fenced: they alone may hold commits made under ANY 1 (b, c); \
         \"a\": the connection failed: connection refused; \"c\": the connection failed: connection refused"
    );
    // The old primary has everything, so it can go on while c stays down.
    cluster.open("a", a).await.unwrap();
    cluster.take_over("a").await.unwrap().commit(b"x").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_stalled_standby_holds_up_nobody_and_costs_one_message_of_memory() {
    let config = Config::default().send_bytes(4096);
    let (cluster, leader) = Cluster::start("ANY 1 (b, c)", &["a", "b", "c"], config).await;
    let c = cluster.node("c");
    let stalled = c.log().stall.write().await;
    leader.commit(b"x").await.unwrap();
    sleep(MOMENT).await;
    let end = leader.commit(&vec![7; 1 << 20]).await.unwrap().lsn();
    assert_eq!(cluster.node("a").log().bytes_read.load(SeqCst), 2 + (1 << 20) + 4096);
    drop(stalled);
    assert_eq!(c.confirmed_beyond(Lsn::new(1 << 20)).await.unwrap(), end);
}

/// With an append for each, a slow log would put its sync off for as long as messages kept coming.
#[tokio::test(start_paused = true)]
async fn a_standby_appends_all_the_messages_that_are_waiting_at_once() {
    let (cluster, leader) =
        Cluster::start("ANY 1 (b, c)", &["a", "b", "c"], Config::default()).await;
    let c = cluster.node("c");
    let stalled = c.log().stall.write().await;
    for _ in 0..10 {
        leader.commit(b"x").await.unwrap();
        sleep(MOMENT / 1000).await;
    }
    drop(stalled);
    c.confirmed_beyond(Lsn::new(9)).await.unwrap();
    assert_eq!(c.log().appends.load(SeqCst), 2);
}

#[tokio::test(start_paused = true)]
async fn appends_wait_for_a_slow_disk_and_end_with_the_term() {
    let (cluster, leader) =
        Cluster::start("b", &["a", "b"], Config::default().queue_bytes(10)).await;
    let a = cluster.node("a");
    let fill_queue = async || {
        leader.append(b"being synced").await.unwrap();
        sleep(MOMENT).await;
        leader.append(b"in the queue").await.unwrap();
        assert!(timeout(MOMENT, leader.append(b"given up")).await.is_err());
    };
    let stalled = a.log().stall.write().await;
    fill_queue().await;
    tokio::join!(async { leader.commit(b"!").await.unwrap() }, async { drop(stalled) });
    assert_eq!(cluster.log("b"), b"being syncedin the queue!");

    let stalled = a.log().stall.write().await;
    fill_queue().await;
    let end_term = async { drop((leader.rep().close(), stalled)) };
    assert_eq!(tokio::join!(leader.append(b"?"), end_term).0, Err(Unconfirmed::Closed));
}

#[tokio::test(start_paused = true)]
async fn without_a_policy_a_commit_still_waits_for_its_own_sync() {
    let (cluster, leader) = Cluster::start("b", &["a", "b"], Config::default()).await;
    leader.set_policy(Policy::empty()).await.unwrap();
    assert_eq!(leader.commit(b"x").await, Err(Unconfirmed::NotRequired));

    let a = cluster.node("a");
    let (stalled, mut commit) = (a.log().stall.write().await, Box::pin(leader.commit(b"y")));
    assert!(timeout(MOMENT, &mut commit).await.is_err());
    // This is established without the record, which must therefore be confirmed under it.
    leader.set_policy(policy("b")).await.unwrap();
    leader.rep().wait_established().await.unwrap();
    drop(stalled);
    assert_eq!(commit.await.map(|confirmed| confirmed.lsn()), Ok(Lsn::new(2)));
}

#[tokio::test(start_paused = true)]
async fn a_commit_can_wait_for_a_standby_to_apply_it() {
    let (cluster, leader) = Cluster::start("b", &["a", "b"], Config::default()).await;
    let (end, b) = (leader.append(b"x").await.unwrap(), cluster.node("b"));
    assert_eq!(b.confirmed_beyond(Lsn::ZERO).await.unwrap(), end);
    assert!(timeout(MOMENT, leader.confirm(end, Level::Apply)).await.is_err());
    b.applied(end).await.unwrap();
    leader.confirm(end, Level::Apply).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_idle_cluster_keeps_its_connections_and_its_primary() {
    let (_cluster, leader) = Cluster::start("b", &["a", "b"], Config::default()).await;
    let connections =
        || leader.rep().snapshots().iter().map(|(_, s)| s.connection()).collect::<Vec<_>>();
    let before = connections();
    sleep(Duration::from_secs(3600)).await;
    assert_eq!((before.len(), connections()), (1, before));
    leader.commit(b"x").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn commits_and_reconnections_do_not_depend_on_the_store() {
    let (cluster, leader) = Cluster::start("b", &["a", "b"], Config::default()).await;
    let _stalled = cluster.store.stall.write().await;
    assert!(matches!(
        leader.set_policy(policy("c")).await,
        Err(Error::Record(RecordError::Store(_)))
    ));

    // b is dropped for its silence, and finds its way back.
    let b = cluster.node("b");
    let (stalled, mut commit) = (b.log().stall.write().await, Box::pin(leader.commit(b"x")));
    assert!(timeout(60 * MOMENT, &mut commit).await.is_err());
    assert_eq!(leader.rep().snapshots().iter().len(), 0);
    drop(stalled);
    commit.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_failed_sync_stops_the_node_and_confirms_nothing() {
    for name in ["a", "b"] {
        let (cluster, leader) = Cluster::start("b", &["a", "b"], Config::default()).await;
        cluster.node(name).log().is_broken.store(true, SeqCst);
        assert!(!matches!(timeout(60 * MOMENT, leader.commit(b"x")).await, Ok(Ok(_))));
        let why = cluster.node(name).stopped().await.to_string();
        assert_eq!(why, "the node has stopped, since its disk failed: it is broken");
        let term = record_in(&cluster.store.inner).term();
        assert!(matches!(cluster.take_over(name).await, Err(Error::Disk(_))));
        assert_eq!(record_in(&cluster.store.inner).term(), term);
    }
}

#[tokio::test(start_paused = true)]
async fn a_standby_hears_why_its_wal_cannot_be_read() {
    let (cluster, leader) = Cluster::start("b", &["a", "b"], Config::default()).await;
    leader.commit(b"x").await.unwrap();
    cluster.node("a").log().is_broken.store(true, SeqCst);
    let c = Node::open("c", MemoryLog::default(), cluster.store.clone(), Config::default())
        .await
        .unwrap();
    let why = c.follow(|peer| cluster.dial(&peer)).await.to_string();
    assert_eq!(why, r#""a": the peer refused: "the log could not be read: it is broken""#);
    assert!(cluster.node("a").leader().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_stray_client_is_turned_away() {
    let (cluster, leader) = Cluster::start("b", &["a", "b"], Config::default()).await;
    let mut out_of_place = Vec::new();
    Message::Confirmed(Lsn::MAX).encode(&mut out_of_place).unwrap();
    for (request, why) in [
        (&b"GET / HTTP/1.1\r\n"[..], "or is not one"),
        (b"", "no answer in 10s"),
        (&out_of_place, "unexpected message"),
    ] {
        let (mut client, far) = duplex(PIPE_BYTES);
        client.write_all(request).await.unwrap();
        let error = cluster.node("a").serve(far).await.unwrap_err().to_string();
        assert!(error.ends_with(why), "{error}");
        client.read_to_end(&mut Vec::new()).await.unwrap();
    }
    leader.commit(b"x").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_node_does_not_open_on_the_wrong_state_or_options() {
    let (cluster, _) = Cluster::start("b", &["a", "b"], Config::default()).await;
    let log = cluster.stop("b").await;
    assert!(
        matches!(cluster.open("c", log.clone()).await, Err(Error::OtherNode(name)) if name == "b")
    );
    for config in [
        Config::default().send_bytes(0),
        Config::default().send_bytes(5 << 20),
        Config::default().slots(1 << 20),
        Config::default().timeout(Duration::ZERO),
    ] {
        assert!(matches!(
            Node::open("b", log.clone(), cluster.store.clone(), config).await,
            Err(Error::Config(_))
        ));
    }
    log.inner.state.value().as_mut().unwrap()[20] ^= 1;
    assert_eq!(
        cluster.open("b", log).await.unwrap_err().to_string(),
        "the node state is damaged, or is not one"
    );
}

#[tokio::test(start_paused = true)]
async fn the_longest_timeout_is_no_timeout() {
    let config = Config::default()
        .timeout(Duration::MAX)
        .confirmation_delay(Duration::MAX)
        .queue_bytes(usize::MAX);
    let (cluster, leader) = Cluster::start("b", &["a", "b"], config).await;
    leader.commit(b"x").await.unwrap();
    cluster.stop("b").await;
    cluster.take_over("a").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_record_from_a_backup_is_refused_however_often_it_is_tried() {
    let (cluster, _) = Cluster::start("ANY 1 (a, b)", &["a", "b"], Config::default()).await;
    let backup = cluster.store.inner.value().clone();
    cluster.take_over("b").await.unwrap();
    cluster.store.inner.value().clone_from(&backup);
    for _ in 0..3 {
        assert!(matches!(
            cluster.take_over("a").await,
            Err(Error::Record(RecordError::Mismatch { .. }))
        ));
    }
    assert_eq!(*cluster.store.inner.value(), backup);
}

#[tokio::test(start_paused = true)]
async fn a_failover_may_be_dropped_at_any_point() {
    for polls in 1.. {
        let (cluster, leader) =
            Cluster::start("ANY 1 (a, b, c)", &["a", "b", "c"], Config::default()).await;
        let c = cluster.stop("c").await;
        leader.commit(b"kept").await.unwrap();
        cluster.stop("a").await;
        cluster.open("c", c).await.unwrap();

        let (mut take_over, mut left) = (Box::pin(cluster.take_over("c")), polls);
        let is_finished = std::future::poll_fn(|cx| match take_over.as_mut().poll(cx) {
            std::task::Poll::Pending if left > 1 => (left -= 1, std::task::Poll::Pending).1,
            outcome => outcome.is_ready().into(),
        })
        .await;
        drop(take_over);
        cluster.take_over("c").await.unwrap().commit(b"!").await.unwrap();
        assert_eq!(cluster.log("b"), b"kept!");
        if is_finished {
            return assert!(polls > 4);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn dropping_the_last_handle_stops_the_node() {
    let node =
        Node::open("a", MemoryLog::default(), new_store("a"), Config::default()).await.unwrap();
    let leader = node.take_over(|_| async { Ok(duplex(1).0) }).await.unwrap();
    drop(node);
    leader.ended().await;
    assert_eq!(leader.append(b"x").await, Err(Unconfirmed::Closed));
}

#[tokio::test(start_paused = true)]
async fn a_primary_whose_log_has_shrunk_is_not_believed_over_a_standby_that_is_up() {
    let (cluster, old) =
        Cluster::start("ANY 1 (b, c, d)", &["a", "b", "c", "d"], Config::default()).await;
    let b = cluster.stop("b").await;
    old.commit(b"all of this").await.unwrap();
    sleep(MOMENT).await;
    let a = cluster.stop("a").await;
    a.inner.bytes().truncate(3);
    cluster.open("b", b).await.unwrap();
    cluster.open("a", a).await.unwrap();

    // d hangs, which delays the failover but does not stop it. The others are slow.
    let dial = |peer: String| {
        let dialled = cluster.dial(&peer);
        async move {
            let millis =
                ["a", "c", "d"].iter().zip([1100, 1101, 60_000]).find(|(name, _)| **name == peer);
            sleep(Duration::from_millis(millis.unwrap().1)).await;
            dialled.await
        }
    };
    timeout(4 * MOMENT, cluster.node("b").take_over(dial)).await.unwrap().unwrap();
    assert_eq!(cluster.log("b"), b"all of this");
}

#[tokio::test(start_paused = true)]
async fn records_can_be_applied_under_an_empty_policy() {
    let (cluster, leader) = Cluster::start("b", &["a", "b"], Config::default()).await;
    leader.set_policy(policy("c")).await.unwrap();
    leader.append(b"x").await.unwrap();
    for name in ["a", "b"] {
        assert!(timeout(MOMENT, cluster.node(name).confirmed_beyond(Lsn::ZERO)).await.is_err());
    }
    leader.set_policy(Policy::empty()).await.unwrap();
    let all_get_to = async |end: u64| {
        for node in ["a", "b"].map(|name| cluster.node(name)) {
            let confirmed = timeout(MOMENT, node.confirmed_beyond(Lsn::new(end - 1))).await;
            assert_eq!(confirmed.unwrap().unwrap(), Lsn::new(end));
        }
    };
    all_get_to(1).await;
    leader.append(b"y").await.unwrap();
    all_get_to(2).await;
    cluster.open("b", cluster.stop("b").await).await.unwrap();
    all_get_to(2).await;
}

#[tokio::test(start_paused = true)]
async fn a_primary_that_its_policy_lists_is_not_reported_as_missing() {
    let (_cluster, leader) = Cluster::start("ANY 1 (A, b)", &["a", "b"], Config::default()).await;
    leader.commit(b"x").await.unwrap();
    assert_eq!(leader.rep().status().absent().len(), 0);

    leader.set_policy(policy("ALL (ANY 1 (a, c), b)")).await.unwrap();
    let mut commit = Box::pin(leader.commit(b"y"));
    assert!(timeout(MOMENT, &mut commit).await.is_err());
    let establishment = leader.rep().wait_established().explain_establishment().unwrap();
    for why in [leader.rep().explain(Lsn::new(2), Level::Flush), establishment] {
        assert!(why.to_string().contains("a is the primary, c is not connected"), "{why}");
    }
}
