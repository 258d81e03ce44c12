//! Three nodes keep every acknowledged commit across a failover that the host decides on.
//!
//! ```text
//! cargo run --features tokio --example failover
//! ```

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use syncrep::driver::{Config, FileLog, Leader, Node};
use syncrep::failover::{ClusterRecord, FileStore};
use syncrep::{Level, Lsn};
use tokio::io::DuplexStream;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Clone)]
struct Cluster {
    directory: PathBuf,
    record: FileStore,
    running: Arc<Mutex<HashMap<String, Node<FileLog, FileStore>>>>,
}

impl Cluster {
    async fn start(&self, name: &str) -> Result<Node<FileLog, FileStore>> {
        let log = FileLog::open(self.directory.join(name)).await?;
        let node = Node::open(name, log, self.record.clone(), Config::default()).await?;
        self.running.lock().unwrap().insert(name.into(), node.clone());

        // A node follows whichever other is the primary, and reconnects until it is shut down.
        let (cluster, standby) = (self.clone(), node.clone());
        tokio::spawn(async move {
            loop {
                standby.follow(|peer| cluster.dial(peer)).await;
                tokio::select! {
                    _ = standby.stopped() => return,
                    () = tokio::time::sleep(Duration::from_millis(50)) => {}
                }
            }
        });
        Ok(node)
    }

    async fn stop(&self, name: &str) {
        let node = self.running.lock().unwrap().remove(name);
        node.expect("it was started").shut_down().await;
    }

    /// Any byte stream will do. Between machines, use a socket here, or let `Transport` do all this.
    async fn dial(&self, peer: String) -> io::Result<DuplexStream> {
        let node = self.running.lock().unwrap().get(&peer).cloned();
        let (near, far) = tokio::io::duplex(64 * 1024);
        tokio::spawn(node.ok_or(io::ErrorKind::ConnectionRefused)?.serve(far));
        Ok(near)
    }
}

async fn commit(leader: &Leader, record: &str) -> Result<Lsn> {
    let end = leader.commit(record.as_bytes()).await?.lsn();
    println!("The primary of term {} acknowledges {record:?}.", leader.term());
    Ok(end)
}

#[tokio::main]
async fn main() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let record = FileStore::new(directory.path().join("record"));
    ClusterRecord::create(&record, "example", "ANY 1 (a, b, c)".parse()?).await?;
    let cluster = Cluster { directory: directory.path().into(), record, running: Arc::default() };
    let dial = |peer| cluster.dial(peer);
    let (a, b, c) =
        (cluster.start("a").await?, cluster.start("b").await?, cluster.start("c").await?);

    let leader = a.take_over(dial).await?;
    commit(&leader, "one").await?;
    // A failover counts on a new node only once that has caught up.
    while b.state().is_rebuilding() || c.state().is_rebuilding() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }

    cluster.stop("b").await;
    cluster.stop("c").await;
    let in_doubt = leader.submit(b"lost").await?;
    cluster.stop("a").await;
    let why = in_doubt.confirm(Level::Flush).await.expect_err("no standby has it");
    println!("a loses its standbys and goes down. Its client hears of \"lost\": {why}.");

    let (b, _c) = (cluster.start("b").await?, cluster.start("c").await?);
    let end = commit(&b.take_over(dial).await?, "two").await?;

    let records = cluster.start("a").await?.records(Lsn::ZERO..end).await?;
    let texts = Vec::from_iter(records.iter().map(|(_, record)| String::from_utf8_lossy(record)));
    println!("a comes back as a standby of b. Its log is {texts:?}.");
    Ok(())
}
