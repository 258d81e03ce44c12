//! Runs a node of a cluster on tokio: as a standby, as the primary, and through failovers.
//!
//! The host brings its [`Log`], a [`Store`](crate::failover::Store) for the cluster record, and
//! connections of any kind. It decides when to fail over, and [`Node`] does the rest.
//!
//! ```no_run
//! # use std::time::Duration;
//! # use syncrep::{driver::*, failover::FileStore};
//! # use tokio::net::{TcpListener, TcpStream};
//! # async fn run(log: impl Log) -> Result<(), Box<dyn std::error::Error>> {
//! async fn dial(node: String) -> std::io::Result<TcpStream> {
//!     let stream = TcpStream::connect((node, 7000)).await?;
//!     stream.set_nodelay(true).map(|()| stream)
//! }
//! let node = Node::open("a", log, FileStore::new("cluster"), Config::default()).await?;
//!
//! // Every node answers its peers, and follows the primary whenever it is not the primary itself.
//! let (server, standby, listener) = (node.clone(), node.clone(), TcpListener::bind("a:7000").await?);
//! tokio::spawn(async move {
//!     while let Ok((stream, _)) = listener.accept().await {
//!         let _ = stream.set_nodelay(true);
//!         tokio::spawn(server.serve(stream));
//!     }
//! });
//! tokio::spawn(async move {
//!     loop {
//!         eprintln!("not following: {}", standby.follow(dial).await);
//!         tokio::time::sleep(Duration::from_millis(100)).await;
//!     }
//! });
//!
//! // On whichever node the host wants as the primary:
//! let leader = node.take_over(dial).await?;
//! leader.commit(b"a record").await?;
//! # Ok(())
//! # }
//! ```
//!
//! One task of each node owns its [`Receiver`](crate::receiver::Receiver), and alone changes its log.
//! So any future from this module may be dropped at any point without harm.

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
    /// ten seconds, and not zero. A primary also reads the cluster record twice in this time, in case
    /// it has been deposed.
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
