//! Three nodes in this process, with their tables in memory.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use slatedb::Db;
use slatedb::config::{DurabilityLevel, FlushOptions, FlushType, ReadOptions};
use slatedb::object_store::memory::InMemory;
use slatedb::object_store::throttle::{ThrottleConfig, ThrottledStore};
use syncrep::driver::{Config, Network};
use syncrep::failover::FileStore;
use syncrep_slatedb::{Error, Wal};

use crate::rig;

pub const ANY_1: &str = "ANY 1 (a, b, c)";

type Options = fn(Wal<FileStore>) -> Wal<FileStore>;
pub type Node = (Arc<Wal<FileStore>>, Network);

/// `a` leads, and has the database open.
pub struct Cluster {
    pub db: Db,
    pub nodes: [Node; 3],
    pub tables: Arc<ThrottledStore<InMemory>>,
    pub directory: tempfile::TempDir,
}

pub async fn start(directory: &Path, name: &str, options: Options) -> Node {
    let config = Config::default().priority(if name == "a" { 2 } else { 1 });
    rig::connect(directory, options(rig::open(directory, name, config).await)).await
}

pub async fn start_all(policy: &str, options: Options) -> ([Node; 3], tempfile::TempDir) {
    let directory = rig::create(policy).await;
    let start = async |name| start(directory.path(), name, options).await;
    ([start("a").await, start("b").await, start("c").await], directory)
}

pub async fn flush(db: &Db) {
    db.flush_with_options(FlushOptions { flush_type: FlushType::MemTable }).await.unwrap();
}

impl Cluster {
    pub async fn new(policy: &str) -> Self {
        let (nodes, directory) = start_all(policy, |it| it).await;
        let tables = Arc::new(ThrottledStore::new(InMemory::new(), ThrottleConfig::default()));
        let db = nodes[0].0.lead("db", tables.clone(), |it| it).await.unwrap();
        Self { db, nodes, tables, directory }
    }

    pub async fn lead(&self, node: usize) -> Result<Db, Error> {
        self.nodes[node].0.lead("db", self.tables.clone(), |it| it).await
    }
}

pub async fn put(db: &Db, key: &str, value: &str) {
    db.put(key, value).await.unwrap().await_durable().await.unwrap();
}

pub async fn get(db: &Db, key: &str) -> Option<String> {
    let options = ReadOptions::default().with_durability_filter(DurabilityLevel::Remote);
    db.get_with_options(key, &options)
        .await
        .unwrap()
        .map(|it| String::from_utf8(it.into()).unwrap())
}

pub async fn until(is_so: impl AsyncFn() -> bool) {
    let poll = async {
        while !is_so().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), poll).await.unwrap();
}
