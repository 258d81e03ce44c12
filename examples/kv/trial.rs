//! Runs three nodes under load, kills the primary three times, and wipes its disk each time. Nothing here
//! tells a node what to do.

use std::collections::BTreeMap;
use std::error::Error;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use syncrep::failover::{ClusterRecord, FileStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::client::{Addresses, Client, Tally};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const NAMES: [&str; 3] = ["a", "b", "c"];
const CLIENTS: usize = 16;
const WRITES_IN_A_STEP: usize = 2000;

struct Trial {
    directory: PathBuf,
    /// By name: its address for peers, and for clients.
    ports: BTreeMap<&'static str, [String; 2]>,
    nodes: BTreeMap<String, Child>,
    running: Addresses,
    tally: Arc<Mutex<Tally>>,
}

pub async fn run() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let store = FileStore::new(directory.path().join("record"));
    ClusterRecord::create(&store, "kv", "ANY 1 (a, b, c)".parse()?).await?;
    let mut trial = Trial {
        directory: directory.path().into(),
        ports: free_ports()?,
        nodes: BTreeMap::new(),
        running: Addresses::default(),
        tally: Arc::default(),
    };
    let outcome = timeout(Duration::from_secs(120), trial.run()).await;
    for node in trial.nodes.values_mut() {
        node.kill().await?;
    }
    outcome.map_err(|_| "the cluster has stalled")?
}

fn free_ports() -> Result<BTreeMap<&'static str, [String; 2]>> {
    let mut listeners = Vec::new();
    let mut port = || -> Result<String> {
        listeners.push(TcpListener::bind("127.0.0.1:0")?);
        Ok(listeners[listeners.len() - 1].local_addr()?.to_string())
    };
    NAMES.into_iter().map(|name| Ok((name, [port()?, port()?]))).collect()
}

impl Trial {
    async fn run(&mut self) -> Result<()> {
        NAMES.into_iter().try_for_each(|name| self.start(name))?;
        let client = |number| Client::new(&self.running).run(number, Arc::clone(&self.tally));
        let mut clients = JoinSet::from_iter((0..CLIENTS).map(client));
        let mut primary = self.more_writes().await;
        self.until_whole(&primary).await;
        println!("a, b and c start, and {primary} takes the lead.");
        for _ in 0..3 {
            let lost = primary;
            self.running.lock().unwrap().remove(&lost);
            self.nodes.get_mut(&lost).ok_or("no such node")?.kill().await?;
            std::fs::remove_dir_all(self.directory.join(&lost))?;
            primary = self.more_writes().await;
            self.start(&lost)?;
            self.until_whole(&primary).await;
            println!(
                "{lost} gets kill -9 and loses its disk. {primary} takes over, and {lost} catches up."
            );
        }
        self.more_writes().await;
        clients.shutdown().await;
        println!("\n{}", self.until_whole(&primary).await);
        self.judge().await
    }

    fn start(&mut self, name: &str) -> Result<()> {
        let clients = &self.ports[name][1];
        let peers = self.ports.iter().map(|(name, [address, _])| format!("{name}={address}"));
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(name).arg(&self.directory).arg(clients).args(peers).kill_on_drop(true);
        self.nodes.insert(name.into(), command.spawn()?);
        self.running.lock().unwrap().insert(name.into(), clients.clone());
        Ok(())
    }

    /// Returns the node that has acknowledged the last of them.
    async fn more_writes(&self) -> String {
        let writes = || self.tally.lock().unwrap().acknowledged.len();
        let goal = writes() + WRITES_IN_A_STEP;
        while writes() < goal {
            sleep(Duration::from_millis(10)).await;
        }
        self.tally.lock().unwrap().primary.clone()
    }

    /// Waits until the cluster can lose a node again, and returns its status.
    async fn until_whole(&self, node: &str) -> String {
        let status = async || -> std::io::Result<String> {
            let (mut stream, mut text) =
                (TcpStream::connect(&self.ports[node][1]).await?, String::new());
            stream.write_all(b"status\n").await?;
            stream.shutdown().await?;
            stream.read_to_string(&mut text).await.map(|_| text)
        };
        loop {
            match status().await {
                Ok(text) if text.contains("survivable losses: 1") => return text,
                _ => sleep(Duration::from_millis(20)).await,
            }
        }
    }

    async fn judge(&self) -> Result<()> {
        let Tally { reads, stale_reads, longest_pause, acknowledged, .. } =
            std::mem::take(&mut *self.tally.lock().unwrap());
        let writes = acknowledged.len();
        let shares = acknowledged.chunks(writes.div_ceil(CLIENTS));
        let counts = shares.map(|keys| count_lost(Client::new(&self.running), keys.to_vec()));
        let lost: Option<u64> = JoinSet::from_iter(counts).join_all().await.into_iter().sum();
        let lost = lost.ok_or("a node does not answer")?;
        println!(
            "{writes} writes, {reads} reads, {lost} lost, {stale_reads} stale; the longest pause was {longest_pause:.2?}"
        );
        if lost + stale_reads == 0 {
            Ok(())
        } else {
            Err("a write was lost, or a read was stale".into())
        }
    }
}

/// Asks every node for every key.
async fn count_lost(mut client: Client, keys: Vec<String>) -> Option<u64> {
    let mut lost = 0;
    for key in &keys {
        for node in NAMES {
            lost += u64::from(!client.has(node, key).await?);
        }
    }
    Some(lost)
}
