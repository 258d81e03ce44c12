//! When a write is durable, who is fenced, and what is refused.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, TryStreamExt};
use syncrep::driver::{Config, Network};
use syncrep::failover::FileStore;
use syncrep_slatedb::slatedb::config::{DurabilityLevel, FlushOptions, FlushType, ReadOptions};
use syncrep_slatedb::slatedb::object_store::throttle::{ThrottleConfig, ThrottledStore};
use syncrep_slatedb::slatedb::object_store::{ObjectStore, memory::InMemory};
use syncrep_slatedb::slatedb::{CloseReason, Db, ErrorKind};
use syncrep_slatedb::{Error, Wal};

use crate::rig;

const FENCED: ErrorKind = ErrorKind::Closed(CloseReason::Fenced);

type Node = (Arc<Wal<FileStore>>, Network);

/// `a` leads, and has the database open.
struct Cluster {
    db: Db,
    nodes: [Node; 3],
    tables: Arc<ThrottledStore<InMemory>>,
    directory: tempfile::TempDir,
}

async fn start(directory: &std::path::Path, name: &str) -> Node {
    let config = Config::default().priority(if name == "a" { 2 } else { 1 });
    rig::connect(directory, rig::open(directory, name, config).await.flush_after(100_000)).await
}

impl Cluster {
    async fn new(policy: &str) -> Self {
        let directory = rig::create(policy).await;
        let path = directory.path();
        let nodes = [start(path, "a").await, start(path, "b").await, start(path, "c").await];
        let tables = Arc::new(ThrottledStore::new(InMemory::new(), ThrottleConfig::default()));
        let db = nodes[0].0.lead("db", tables.clone(), |it| it).await.unwrap();
        Self { db, nodes, tables, directory }
    }

    async fn lead(&self, node: usize) -> Result<Db, Error> {
        self.nodes[node].0.lead("db", self.tables.clone(), |it| it).await
    }
}

async fn put(db: &Db, key: &str, value: &str) {
    db.put(key, value).await.unwrap().await_durable().await.unwrap();
}

async fn get(db: &Db, key: &str) -> Option<String> {
    let options = ReadOptions::default().with_durability_filter(DurabilityLevel::Remote);
    db.get_with_options(key, &options)
        .await
        .unwrap()
        .map(|it| String::from_utf8(it.into()).unwrap())
}

async fn until(is_so: impl AsyncFn() -> bool) {
    let poll = async {
        while !is_so().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), poll).await.unwrap();
}

#[tokio::test]
async fn a_write_is_durable_only_once_the_policy_has_confirmed_it() {
    let cluster = Cluster::new("ANY 2 (a, b, c)").await;
    cluster.nodes[2].0.node().shut_down().await;
    let written = cluster.db.put("k", "v").await.unwrap();
    let rep = cluster.nodes[0].0.node().leader().unwrap().rep().clone();
    let b_has_it = || {
        rep.snapshots()
            .iter()
            .any(|(_, it)| it.positions().get(syncrep::Level::Flush) == rep.wal_end())
    };
    until(async || rep.durable_end() > rep.watermark(syncrep::Level::Flush) && b_has_it()).await;
    assert!(written.await_durable().now_or_never().is_none());
    assert_eq!(get(&cluster.db, "k").await, None);

    let Cluster { db, nodes: [a, _b, c], directory, .. } = cluster;
    drop(c);
    let _c = start(directory.path(), "c").await;
    db.flush().await.unwrap();
    assert_eq!(get(&db, "k").await.unwrap(), "v");

    a.0.node().leader().unwrap().set_policy(syncrep::Policy::empty()).await.unwrap();
    put(&db, "alone", "too").await;
}

#[tokio::test]
async fn a_deposed_writer_is_fenced_and_the_next_has_its_writes() {
    let cluster = Cluster::new("ANY 1 (a, b, c)").await;
    put(&cluster.db, "k", "first").await;
    cluster.nodes[0].0.read_barrier().await.unwrap();
    assert!(matches!(cluster.nodes[1].0.read_barrier().await, Err(Error::NotPrimary)));

    cluster.nodes[0].0.node().hand_over("b").await.unwrap();
    assert!(matches!(cluster.nodes[0].0.read_barrier().await, Err(Error::NotPrimary)));
    let late = async { cluster.db.put("k", "late").await?.await_durable().await };
    assert_eq!(late.await.unwrap_err().kind(), FENCED);
    let next = cluster.lead(1).await.unwrap();
    assert_eq!(get(&next, "k").await.unwrap(), "first");

    // A second opening in one term replaces the first too.
    put(&next, "k", "second").await;
    let again = cluster.lead(1).await.unwrap();
    assert_eq!(next.put("k", "late").await.unwrap_err().kind(), FENCED);
    assert_eq!(get(&again, "k").await.unwrap(), "second");
    again.close().await.unwrap();
    assert_eq!(get(&cluster.lead(1).await.unwrap(), "k").await.unwrap(), "second");
}

#[tokio::test]
async fn every_node_lets_go_of_what_the_tables_have_even_if_one_key_is_overwritten() {
    let cluster = Cluster::new("ANY 1 (a, b, c)").await;
    let unflushed = async || cluster.nodes[1].0.unflushed_bytes().await.unwrap();
    for _ in 0..15 {
        put(&cluster.db, "k", &"x".repeat(10_000)).await;
    }
    until(async || (50_000..60_000).contains(&unflushed().await)).await;
    cluster.db.flush_with_options(FlushOptions { flush_type: FlushType::MemTable }).await.unwrap();
    until(async || unflushed().await == 0).await;

    // The log could no longer bring another database up to date.
    let elsewhere = cluster.nodes[0].0.lead("typo", cluster.tables.clone(), |it| it).await;
    assert!(matches!(elsewhere, Err(Error::DatabaseBehind { has: 0, trimmed: 15 })));
    put(&cluster.db, "k", "goes on").await;
}

/// SlateDB shows a flush as soon as the table is uploaded.
#[tokio::test]
async fn a_flush_whose_manifest_is_never_written_loses_nothing() {
    let cluster = Cluster::new("ANY 1 (a, b, c)").await;
    put(&cluster.db, "k", "v").await;
    cluster.tables.config_mut(|it| it.wait_put_per_call = Duration::from_secs(2));
    let db = cluster.db.clone();
    tokio::spawn(async move {
        db.flush_with_options(FlushOptions { flush_type: FlushType::MemTable }).await
    });
    cluster.db.subscribe().wait_for(|it| it.current_manifest.last_l0_seq() > 0).await.unwrap();
    cluster.tables.config_mut(|it| it.wait_put_per_call = Duration::ZERO);
    put(&cluster.db, "after", "v").await;
    put(&cluster.db, "after", "v").await;
    cluster.nodes[0].0.node().hand_over("b").await.unwrap();
    assert_eq!(get(&cluster.lead(1).await.unwrap(), "k").await.unwrap(), "v");
}

#[tokio::test]
async fn a_writer_that_does_not_use_the_log_is_noticed_if_it_has_written() {
    let cluster = Cluster::new("ANY 1 (a, b, c)").await;
    let tables: Arc<dyn ObjectStore> = cluster.tables.clone();
    put(&cluster.db, "k", "v").await;
    Db::open("db", tables.clone()).await.unwrap().close().await.unwrap();
    assert_eq!(get(&cluster.lead(0).await.unwrap(), "k").await.unwrap(), "v");

    // Its write takes the sequence number of ours.
    let plain = Db::open("db", tables.clone()).await.unwrap();
    put(&plain, "other", "v").await;
    assert!(matches!(cluster.lead(0).await, Err(Error::ForeignWriter { epoch: 4 })));
    plain.close().await.unwrap();
    let files = tables.list(Some(&"db/wal".into())).map_ok(|file| file.location).boxed();
    tables.delete_stream(files).try_collect::<Vec<_>>().await.unwrap();
    assert!(matches!(cluster.lead(0).await, Err(Error::ForeignWriter { .. })));
}
