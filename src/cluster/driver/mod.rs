//! Runs a node of a cluster on tokio: as a standby, as the primary, and through failovers.
//!
//! The host brings its [`Log`], a [`Store`](crate::failover::Store) for the cluster record, and
//! connections of any kind. It decides when to fail over, and [`Node`] does the rest.
//!
//! Here three nodes share one process, each with the `MemoryLog` that [`Log`] shows. The primary is
//! lost, and its commit survives.
//!
//! ```
//! # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/snippets/memory_log.rs"));
//! use std::{collections::HashMap, time::Duration};
//! use syncrep::driver::{Config, Node};
//! use syncrep::failover::ClusterRecord;
//! use tokio::net::{TcpListener, TcpStream};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let directory = tempfile::tempdir()?;
//! // Once, for the cluster. The policy lists every node, so that it suits any primary.
//! let store = FileStore::new(directory.path().join("cluster"));
//! ClusterRecord::create(&store, "orders", "ANY 1 (a, b, c)".parse()?).await?;
//!
//! let (mut nodes, mut addresses) = (Vec::new(), HashMap::new());
//! for name in ["a", "b", "c"] {
//!     let state = FileStore::new(directory.path().join(name));
//!     let log = MemoryLog { bytes: Mutex::default(), state };
//!     let node = Node::open(name, log, store.clone(), Config::default()).await?;
//!     nodes.push(node.clone());
//!
//!     // Every node answers its peers.
//!     let listener = TcpListener::bind("127.0.0.1:0").await?;
//!     addresses.insert(name.to_owned(), listener.local_addr()?);
//!     tokio::spawn(async move {
//!         while let Ok((stream, _)) = listener.accept().await {
//!             let _ = stream.set_nodelay(true);
//!             tokio::spawn(node.serve(stream));
//!         }
//!     });
//! }
//! let dial = move |peer: String| {
//!     let address = addresses[&peer];
//!     async move {
//!         let stream = TcpStream::connect(address).await?;
//!         stream.set_nodelay(true).map(|()| stream)
//!     }
//! };
//! // Every node follows the primary, whenever it is not the primary itself.
//! for node in nodes.clone() {
//!     let dial = dial.clone();
//!     tokio::spawn(async move {
//!         loop {
//!             eprintln!("not following: {}", node.follow(&dial).await);
//!             tokio::time::sleep(Duration::from_millis(50)).await;
//!         }
//!     });
//! }
//!
//! let leader = nodes[0].take_over(&dial).await?;
//! leader.commit(b"one\n").await?;
//!
//! // Until both standbys have caught up once, a failover cannot count on them.
//! while nodes[1..].iter().any(|node| node.state().is_rebuilding()) {
//!     tokio::time::sleep(Duration::from_millis(10)).await;
//! }
//! nodes[0].shut_down().await;
//!
//! let leader = nodes[1].take_over(&dial).await?;
//! leader.commit(b"two\n").await?;
//! assert_eq!(*nodes[1].log().bytes.lock().unwrap(), b"one\ntwo\n");
//! # Ok(()) }
//! ```
//!
//! One task of each node owns its [`Receiver`](crate::receiver::Receiver), and alone changes its
//! log. So any future from this module may be dropped at any point without harm.

mod connection;
mod error;
mod leader;
mod log;
mod node;
mod serve;
mod take_over;
mod writer;

use std::io;
use std::time::{Duration, Instant};

pub use self::error::Error;
pub use self::leader::Leader;
pub use self::log::Log;
pub use self::node::Node;
use crate::{limits, receiver, sender};

/// How a [`Node`] behaves.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Config {
    timeout: Duration,
    slots: usize,
    send_bytes: usize,
    queue_bytes: usize,
    sender: sender::Config,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(10),
            slots: 64,
            send_bytes: 128 * 1024,
            queue_bytes: 4 * 1024 * 1024,
            sender: sender::Config::default(),
        }
    }
}

impl Config {
    /// How long a peer may be silent, or a connection or a call to the store may take. By default
    /// ten seconds, and not zero. A primary also reads the cluster record twice in this time, in
    /// case it has been deposed.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How many standbys' connections a primary takes, by default 64. One that broke without a word
    /// keeps its slot until the timeout.
    pub fn slots(mut self, slots: usize) -> Self {
        self.slots = slots;
        self
    }

    /// The most WAL in one message, which is also all that is kept in memory for a slow standby.
    /// By default 128 KiB; from 1 byte to 4 MiB.
    pub fn send_bytes(mut self, bytes: usize) -> Self {
        self.send_bytes = bytes;
        self
    }

    /// How much WAL may be queued for the log before [`Leader::append`] waits. By default 4 MiB.
    /// A record that is larger goes alone.
    pub fn queue_bytes(mut self, bytes: usize) -> Self {
        self.queue_bytes = bytes;
        self
    }

    /// As for [the sender](sender::Config::confirmation_delay).
    pub fn confirmation_delay(mut self, delay: Duration) -> Self {
        self.sender = self.sender.confirmation_delay(delay);
        self
    }

    fn check(&self) -> Result<(), Error> {
        if self.timeout.is_zero() {
            Err(Error::Config("the timeout cannot be zero"))
        } else if self.slots > limits::WALSND_SLOTS {
            Err(Error::Config("there can be at most 16,384 slots"))
        } else if !(1..=limits::ENCODED_BYTES / 2).contains(&self.send_bytes) {
            Err(Error::Config("send_bytes must be from 1 byte to 4 MiB"))
        } else {
            Ok(())
        }
    }

    fn for_sender(&self) -> sender::Config {
        self.sender.clone().timeout(self.timeout)
    }

    fn for_receiver(&self) -> receiver::Config {
        receiver::Config::default().timeout(self.timeout)
    }
}

/// By tokio's clock, which a test or a simulator can control.
fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

/// A timeout becomes an I/O error of whatever `work` was using.
async fn within<T, E: From<io::Error>>(
    timeout: Duration,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    let timed_out = || io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {timeout:?}"));
    tokio::time::timeout(timeout, work).await.unwrap_or_else(|_| Err(timed_out().into()))
}
