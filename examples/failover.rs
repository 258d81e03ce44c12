//! Three nodes keep every acknowledged commit across a failover that the host decides on.
//!
//! ```text
//! cargo run --features tokio --example failover
//! ```

use std::collections::HashMap;
use std::future::{Ready, ready};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use syncrep::driver::{Config, FileLog, Leader, Node};
use syncrep::failover::{ClusterRecord, FileStore};
use syncrep::{Level, Lsn};
use tokio::{io::DuplexStream, task::JoinHandle, time::sleep};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Clone)]
struct Cluster {
    directory: PathBuf,
    record: FileStore,
    running: Arc<Mutex<HashMap<String, Running>>>,
}

struct Running {
    node: Node<FileLog, FileStore>,
    following: JoinHandle<()>,
}

impl Cluster {
    async fn start(&self, name: &str) -> Result<()> {
        let log = FileLog::open(self.directory.join(name)).await?;
        let node = Node::open(name, log, self.record.clone(), Config::default()).await?;
        // A node follows whichever other node is the primary, and reconnects when it loses that.
        let (cluster, standby) = (self.clone(), node.clone());
        let following = tokio::spawn(async move {
            loop {
                standby.follow(|peer| cluster.dial(peer)).await;
                sleep(Duration::from_millis(50)).await;
            }
        });
        self.running.lock().unwrap().insert(name.into(), Running { node, following });
        Ok(())
    }

    /// The log stays locked until every clone of its node is gone.
    async fn stop(&self, name: &str) {
        let Running { node, following } = self.running.lock().unwrap().remove(name).unwrap();
        following.abort();
        let _ = tokio::join!(following, node.shut_down());
    }

    fn node(&self, name: &str) -> Node<FileLog, FileStore> {
        self.running.lock().unwrap()[name].node.clone()
    }

    /// Any byte stream will do. Between machines, use a socket here, or let `Transport` do all this.
    fn dial(&self, peer: String) -> Ready<io::Result<DuplexStream>> {
        let (near, far) = tokio::io::duplex(64 * 1024);
        let running = self.running.lock().unwrap();
        let served = running.get(&peer).map(|peer| tokio::spawn(peer.node.serve(far)));
        ready(served.map(|_| near).ok_or(io::ErrorKind::ConnectionRefused.into()))
    }
}

async fn commit(name: &str, leader: &Leader, record: &str) -> Result<Lsn> {
    let end = leader.commit(record.as_bytes()).await?.lsn();
    println!("{name} is the primary of term {}, and acknowledges {record:?}.", leader.term());
    Ok(end)
}

#[tokio::main]
async fn main() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let record = FileStore::new(directory.path().join("record"));
    ClusterRecord::create(&record, "example", "ANY 1 (a, b, c)".parse()?).await?;
    let cluster = Cluster { directory: directory.path().into(), record, running: Arc::default() };
    let dial = |peer| cluster.dial(peer);
    for name in ["a", "b", "c"] {
        cluster.start(name).await?;
    }

    let leader = cluster.node("a").take_over(dial).await?;
    commit("a", &leader, "one").await?;
    // A failover counts on a new node only once that has caught up.
    while ["b", "c"].iter().any(|name| cluster.node(name).state().is_rebuilding()) {
        sleep(Duration::from_millis(10)).await;
    }

    cluster.stop("b").await;
    cluster.stop("c").await;
    let in_doubt = leader.submit(b"lost").await?;
    cluster.stop("a").await;
    in_doubt.confirm(Level::Flush).await.expect_err("no standby has it");
    println!("a loses its standbys, appends \"lost\" without acknowledging it, and goes down.");

    cluster.start("b").await?;
    cluster.start("c").await?;
    let end = commit("b", &cluster.node("b").take_over(dial).await?, "two").await?;

    cluster.start("a").await?;
    let records = cluster.node("a").records(Lsn::ZERO..end).await?;
    let texts = Vec::from_iter(records.iter().map(|(_, record)| String::from_utf8_lossy(record)));
    println!("a comes back as a standby of b. Its log is {texts:?}.");
    Ok(())
}
