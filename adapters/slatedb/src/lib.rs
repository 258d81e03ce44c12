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
//!     match wal.lead("orders", Arc::clone(&tables), |builder| builder).await {
//!         Ok(db) => {
//!             // Serve clients until it closes. A write may be acknowledged after `await_durable`.
//!             db.subscribe().wait_for(|status| status.close_reason.is_some()).await?;
//!         }
//!         Err(syncrep_slatedb::Error::Node(stopped)) => return Err(stopped.into()),
//!         Err(error) => {
//!             eprintln!("cannot open the database: {error}");
//!             tokio::time::sleep(std::time::Duration::from_secs(1)).await;
//!         }
//!     }
//! }
//! # }
//! ```

#![warn(missing_docs)]

mod admin;
mod database;
mod error;
mod flushes;
mod record;
mod replay;
mod unflushed;
mod wal;
mod writer;

pub use slatedb;

pub use self::admin::TablesOnly;
pub use self::error::Error;
pub use self::wal::Wal;
