//! A client that writes one new key after another, and reads each back from the nodes in turn.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

/// By name, the nodes that run, and where they take clients.
pub type Addresses = Arc<Mutex<BTreeMap<String, String>>>;

/// After this, the client tries another node.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Tally {
    pub reads: u64,
    pub stale_reads: u64,
    pub longest_pause: Duration,
    pub last_write: Option<Instant>,
    /// The node that acknowledged that.
    pub primary: String,
    /// Each of these keys has itself for its value.
    pub acknowledged: Vec<String>,
}

pub struct Client {
    addresses: Addresses,
    connections: BTreeMap<String, BufReader<TcpStream>>,
    turn: usize,
}

impl Client {
    pub fn new(addresses: &Addresses) -> Self {
        Self { addresses: Arc::clone(addresses), connections: BTreeMap::new(), turn: 0 }
    }

    pub async fn run(mut self, number: usize, tally: Arc<Mutex<Tally>>) {
        let mut primary = self.next_node();
        for key in (0..).map(|count| format!("{number}-{count}")) {
            // It does no harm to repeat a write that may have been applied.
            loop {
                let answer =
                    self.ask(&primary, &format!("put {key} {key}")).await.unwrap_or_default();
                primary = match answer.strip_prefix("ask ") {
                    _ if answer == "ok" => break,
                    Some(other) => other.into(),
                    None => self.next_node(),
                };
                sleep(Duration::from_millis(5)).await;
            }
            tally.lock().unwrap().wrote(&key, &primary);
            let node = self.next_node();
            if let Some(has_it) = self.has(&node, &key).await {
                let mut tally = tally.lock().unwrap();
                tally.reads += 1;
                tally.stale_reads += u64::from(!has_it);
            }
        }
    }

    /// Gives `None` if the node does not answer.
    pub async fn has(&mut self, node: &str, key: &str) -> Option<bool> {
        let answer = self.ask(node, &format!("get {key}")).await.ok()?;
        answer.strip_prefix("ok ").map(|value| value == key)
    }

    fn next_node(&mut self) -> String {
        let addresses = self.addresses.lock().unwrap();
        self.turn += 1;
        addresses.keys().nth(self.turn % addresses.len().max(1)).cloned().unwrap_or_default()
    }

    async fn ask(&mut self, node: &str, request: &str) -> io::Result<String> {
        let address =
            self.addresses.lock().unwrap().get(node).cloned().ok_or(io::ErrorKind::NotFound)?;
        let mut connection = match self.connections.remove(node) {
            Some(connection) => connection,
            None => BufReader::new(TcpStream::connect(address).await?),
        };
        connection.write_all(format!("{request}\n").as_bytes()).await?;
        let mut answer = String::new();
        timeout(PATIENCE, connection.read_line(&mut answer)).await??;
        let answer = answer.strip_suffix('\n').ok_or(io::ErrorKind::UnexpectedEof)?;
        self.connections.insert(node.into(), connection);
        Ok(answer.into())
    }
}

impl Tally {
    fn wrote(&mut self, key: &str, primary: &str) {
        let pause = self.last_write.replace(Instant::now()).map(|last| last.elapsed());
        self.longest_pause = self.longest_pause.max(pause.unwrap_or_default());
        self.primary = primary.into();
        self.acknowledged.push(key.into());
    }
}
