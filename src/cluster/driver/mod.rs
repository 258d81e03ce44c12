//! Runs a node of a cluster on tokio: as a standby, as the primary, and through failovers.
//!
//! The host brings its [`Log`], a [`Store`](crate::failover::Store) for the cluster record, and either its
//! own connections or a `Transport`. With `Node::run` the cluster fails over by itself, and with
//! `Node::take_over` the host decides when. A `Replica` is a node that also drives a `StateMachine`, and so
//! can trim its log and seed its peers. `Node` and `Replica` need the `tokio` feature, and `Transport` the
//! `transport` feature. The log, configuration and status types need neither, and also serve a host of the
//! [engine](crate::engine).
//!
//! Here three nodes share one process, each with the `MemoryLog` that [`Log`] shows. The primary is
//! lost, and its commit survives.
//!
#![cfg_attr(feature = "tokio", doc = "```")]
#![cfg_attr(not(feature = "tokio"), doc = "```ignore")]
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
//!     let config = Config::default().priority(if name == "a" { 2 } else { 1 });
//!     let node = Node::open(name, log, store.clone(), config).await?;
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
//! // Every node follows the primary, and takes over if there is none.
//! nodes.iter().for_each(|node| drop(tokio::spawn(node.run(dial.clone()))));
//!
//! let leader = nodes[0].elected().await?;
//! leader.commit(b"one\n").await?;
//!
//! // Until both standbys have caught up once, a failover cannot count on them.
//! while nodes[1..].iter().any(|node| node.state().is_rebuilding()) {
//!     tokio::time::sleep(Duration::from_millis(10)).await;
//! }
//! nodes[0].shut_down().await;
//!
//! let leader = tokio::select! { it = nodes[1].elected() => it?, it = nodes[2].elected() => it? };
//! leader.commit(b"two\n").await?;
//! assert_eq!(*nodes[1].log().bytes.lock().unwrap(), b"one\ntwo\n");
//! # Ok(()) }
//! ```
//!
//! Each node has one task, which carries out what its [engine](crate::engine) decides. Dropping a future
//! never leaves a change half made; each method's "Cancel safety" section says what may still happen.

#[cfg(feature = "tokio")]
mod hosted;
#[cfg(feature = "tokio")]
mod latest;
#[cfg(feature = "tokio")]
mod machine_calls;
#[cfg(feature = "tokio")]
mod node;
#[cfg(feature = "tokio")]
mod pipe;
#[cfg(feature = "tokio")]
mod readers;
#[cfg(feature = "tokio")]
mod replica;
#[cfg(feature = "tokio")]
mod request;
#[cfg(feature = "tokio")]
mod shared;
#[cfg(feature = "tokio")]
mod socket;
#[cfg(feature = "tokio")]
mod state_machine;
#[cfg(feature = "tokio")]
mod task;
#[cfg(feature = "tokio")]
mod timer;
#[cfg(feature = "transport")]
mod transport;

#[cfg(feature = "transport")]
pub use self::transport::{Network, Transport, TransportError};
#[cfg(feature = "tokio")]
pub use self::{
    node::Node,
    replica::{ExecuteError, Replica},
    state_machine::StateMachine,
};
pub use super::config::Config;
pub use super::damage::Damage;
pub use super::error::Error;
pub use super::file_log::{BaseStore, FileLog, Records, TrimmableLog};
#[doc(hidden)]
pub use super::file_log::{Directory, File};
pub use super::leader::{Leader, Observer, Submitted};
pub use super::log::Log;
pub use super::status::{ClusterStatus, Condition, NodeRole, NodeStatus};
