//! Three nodes hold the WAL of one database. Its primary stops, and the next has every durable write.

use std::error::Error;
use std::net::TcpListener;
use std::sync::Arc;

use syncrep::driver::{Config, FileLog, Transport};
use syncrep::failover::{ClusterRecord, FileStore};
use syncrep_slatedb::Wal;
use syncrep_slatedb::slatedb::object_store::{ObjectStore, memory::InMemory};
use tokio::sync::mpsc;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let (directory, names) = (tempfile::tempdir()?, ["a", "b", "c"]);
    let record = || FileStore::new(directory.path().join("record"));
    ClusterRecord::create(&record(), "orders", "ANY 1 (a, b, c)".parse()?).await?;
    let tables: Arc<dyn ObjectStore> = Arc::new(InMemory::new());
    let mut addresses = Vec::new();
    for name in names {
        addresses.push((name, TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string()));
    }

    let (opened, mut primaries) = mpsc::unbounded_channel();
    for name in names {
        let log = FileLog::open(directory.path().join(name)).await?;
        let wal = Wal::open(name, log, record(), Config::default()).await?;
        Transport::new(addresses.clone()).start(wal.node()).await?;
        let (tables, opened) = (Arc::clone(&tables), opened.clone());
        tokio::spawn(async move {
            let db = wal.lead("orders", tables, |builder| builder).await;
            drop(opened.send((name, wal, db)));
        });
    }

    let (name, wal, db) = primaries.recv().await.ok_or("no node leads")?;
    db?.put("colour", "red").await?.await_durable().await?;
    println!("{name} leads, writes colour = red, and stops before SlateDB has flushed that");
    wal.node().shut_down().await;

    let (name, _wal, db) = primaries.recv().await.ok_or("no node leads")?;
    let colour = db?.get("colour").await?.ok_or("the write is lost")?;
    println!("{name} takes over, and reads colour = {}", String::from_utf8_lossy(&colour));
    Ok(())
}
