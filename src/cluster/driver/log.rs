//! The host's log, and the guard that keeps readers from bytes that have been replaced.
//!
//! A reader holds a read lock on the log's generation while it reads, and fails if that is no
//! longer the generation that it asked for. A truncation first takes the write lock, and starts a
//! new generation. So no read overlaps a truncation, and no sender mixes the bytes of two terms.

use std::io;

use tokio::sync::RwLock;

use super::Error;
use crate::failover::Store;
use crate::lsn::Lsn;

/// A node's write-ahead log: bytes at positions, in records of the host's own format.
///
/// One call at a time changes it, and is never cancelled unless the runtime shuts down. Reads may
/// overlap each other, appends and syncs, but not a truncation. A call that may take long should
/// not block the runtime: use `spawn_blocking`.
///
/// An error from anything but a read stops the node.
///
/// ```
#[doc = include_str!("../../../examples/snippets/memory_log.rs")]
/// ```
pub trait Log: Send + Sync + 'static {
    /// Where the node keeps its promise and its history, such as a
    /// [`FileStore`](crate::failover::FileStore) beside the log. Whatever destroys the log must
    /// destroy this too: that is how a node knows that it has lost WAL. If you find the state
    /// without the log, fail rather than create an empty log, or a failover can lose commits.
    fn state(&self) -> &impl Store;

    /// The end of the last whole record. What follows it is truncated. Unless `known` is zero, a
    /// record ends there, and the search may start from it.
    ///
    /// It is called when the node opens, when a crash may have left a torn tail, and before the
    /// node leads, when the old primary's stream may have broken off in mid-record.
    ///
    /// **Damage to what was synced is an error, not the end.** A node that went on with a shorter
    /// log would still be believed to hold all that it once did, and could have the others
    /// truncated to match. If a bad record has good ones after it, fail, and let an operator wipe
    /// the node.
    fn end_of_records(&self, known: Lsn) -> impl Future<Output = io::Result<Lsn>> + Send;

    /// Writes `data` at `start`, which is the end of the log. On a standby it can begin or end in
    /// the middle of a record.
    fn append(&self, start: Lsn, data: &[u8]) -> impl Future<Output = io::Result<()>> + Send;

    /// Removes all after `end`.
    fn truncate(&self, end: Lsn) -> impl Future<Output = io::Result<()>> + Send;

    /// Makes every append and truncation so far durable, those of an earlier process too.
    fn sync(&self) -> impl Future<Output = io::Result<()>> + Send;

    /// Fills `buffer` with the bytes from `start` on, which have been synced.
    fn read(&self, start: Lsn, buffer: &mut [u8]) -> impl Future<Output = io::Result<()>> + Send;
}

/// The log with its generation. A deposed primary's sender may still be running when its node
/// follows the new primary, and would otherwise send the new term's bytes as the old term's.
#[derive(Debug)]
pub(super) struct GuardedLog<L> {
    pub(super) log: L,
    generation: RwLock<LogGeneration>,
}

/// The time between two truncations. Within one, the bytes at a position never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LogGeneration(u64);

impl<L: Log> GuardedLog<L> {
    pub(super) fn new(log: L) -> Self {
        Self { log, generation: RwLock::new(LogGeneration(0)) }
    }

    pub(super) async fn generation(&self) -> LogGeneration {
        *self.generation.read().await
    }

    pub(super) async fn read(
        &self,
        of: LogGeneration,
        start: Lsn,
        buffer: &mut [u8],
    ) -> Result<(), Error> {
        let generation = self.generation.read().await;
        if *generation != of {
            return Err(Error::Read(io::Error::other(
                "its node has stopped, or gone on to a later term",
            )));
        }
        self.log.read(start, buffer).await.map_err(Error::Read)
    }

    /// Waits for the reads that are under way, and refuses later ones of this generation.
    pub(super) async fn shut_out_readers(&self) {
        self.generation.write().await.0 += 1;
    }

    pub(super) async fn truncate(&self, end: Lsn) -> io::Result<()> {
        self.shut_out_readers().await;
        self.log.truncate(end).await?;
        self.log.sync().await
    }
}
