//! SlateDB on a syncrep log. A write is durable once the cluster's policy has confirmed it, and does not wait for the
//! object store.
//!
//! Every node runs a [`Wal`]. The one that leads opens the database:
//!
//! ```no_run
//! # use std::sync::Arc;
//! # use syncrep::{driver::{Config, FileLog, Transport}, failover::FileStore};
//! # use syncrep_slatedb::{Wal, slatedb::object_store::ObjectStore};
//! # async fn run(record: FileStore, peers: Transport, tables: Arc<dyn ObjectStore>) -> Result<(), Box<dyn std::error::Error>> {
//! let wal = Wal::open("a", FileLog::open("data/a").await?, record, Config::default()).await?;
//! peers.start(wal.node()).await?;
//! loop {
//!     let db = wal.lead("orders", Arc::clone(&tables), |builder| builder).await?;
//!     while let Ok(write) = db.put("colour", "red").await {
//!         let _ = write.await_durable().await; // `Ok` once a standby has it
//!     }
//! }
//! # }
//! ```

#![warn(missing_docs)]

mod error;
mod flushes;
mod record;
mod replay;
mod unflushed;
mod wal;
mod writer;

pub use slatedb;

pub use self::error::Error;
pub use self::wal::Wal;
