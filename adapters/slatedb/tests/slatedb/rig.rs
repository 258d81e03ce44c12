//! Nodes on loopback, with their files in one directory.

use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;

use syncrep::driver::{Config, FileLog, Network, Transport};
use syncrep::failover::{ClusterRecord, FileStore};
use syncrep_slatedb::Wal;

pub const NAMES: [&str; 3] = ["a", "b", "c"];

/// Creates the cluster record, and a file with each node's address.
pub async fn create(policy: &str) -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    let record = FileStore::new(directory.path().join("record"));
    ClusterRecord::create(&record, "test", policy.parse().unwrap()).await.unwrap();
    let listeners = NAMES.map(|_| TcpListener::bind("127.0.0.1:0").unwrap());
    let addresses = listeners.map(|it| it.local_addr().unwrap().to_string());
    std::fs::write(directory.path().join("addresses"), addresses.join("\n")).unwrap();
    directory
}

pub async fn open(directory: &Path, name: &str, config: Config) -> Wal<FileStore> {
    let log = FileLog::open(directory.join(name)).await.unwrap();
    Wal::open(name, log, FileStore::new(directory.join("record")), config).await.unwrap()
}

pub async fn connect(directory: &Path, wal: Wal<FileStore>) -> (Arc<Wal<FileStore>>, Network) {
    let addresses = std::fs::read_to_string(directory.join("addresses")).unwrap();
    let network = Transport::new(NAMES.into_iter().zip(addresses.lines())).start(wal.node()).await;
    (Arc::new(wal), network.unwrap())
}
