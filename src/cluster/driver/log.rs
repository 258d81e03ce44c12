//! The host's log, and how the engine's tasks become calls to it and to the stores.

use std::io;

#[cfg(feature = "tokio")]
use crate::cluster::engine::{Answer, Stored, Task};
use crate::cluster::failover::Store;
use crate::lsn::Lsn;

/// A node's write-ahead log: bytes at positions, in records of the host's own format.
///
/// One call at a time changes it. Reads may overlap each other, appends and syncs, but not a
/// truncation. A call that may take long should not block the runtime: use `spawn_blocking`.
///
/// An append or a truncation is never dropped, unless the runtime shuts down. A read is dropped when
/// nobody needs it any more, and any other call if it hangs while the node opens or stops.
///
/// An error or a panic in anything but a read stops the node.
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
    /// **Damage to what was synced is an error, not the end.** The node notices a log that has become
    /// shorter, but only down to a mark that it stores about once a second. If a bad record has good
    /// ones after it, fail, and let an operator wipe the node.
    fn end_of_records(&self, known: Lsn) -> impl Future<Output = io::Result<Lsn>> + Send;

    /// Writes `data` at `start`, which is the end of the log. On a standby it can begin or end in
    /// the middle of a record.
    fn append(&self, start: Lsn, data: &[u8]) -> impl Future<Output = io::Result<()>> + Send;

    /// Removes all after `end`, which may be in the middle of a record.
    fn truncate(&self, end: Lsn) -> impl Future<Output = io::Result<()>> + Send;

    /// Makes every append and truncation so far durable, those of an earlier process too.
    fn sync(&self) -> impl Future<Output = io::Result<()>> + Send;

    /// Fills `buffer` with the bytes from `start` on, which have been synced.
    fn read(&self, start: Lsn, buffer: &mut [u8]) -> impl Future<Output = io::Result<()>> + Send;
}

/// Does `task` on the log, on its state, or on the store of the cluster record.
#[cfg(feature = "tokio")]
pub(super) async fn perform(task: Task, log: &impl Log, store: &impl Store) -> io::Result<Answer> {
    match task {
        Task::FindEnd(known) => log.end_of_records(known).await.map(Answer::End),
        Task::Append(start, data) => log.append(start, &data).await.map(|()| Answer::Done),
        Task::Truncate(end) => log.truncate(end).await.map(|()| Answer::Done),
        Task::Sync => log.sync().await.map(|()| Answer::Done),
        Task::Read(start, length) => {
            let mut bytes = vec![0; length];
            log.read(start, &mut bytes).await.map(|()| Answer::Bytes(bytes))
        }
        Task::Load(Stored::State) => log.state().load().await.map(Answer::Value),
        Task::Load(Stored::Record) => store.load().await.map(Answer::Value),
        Task::Swap { stored, old, new } => match stored {
            Stored::State => log.state().compare_and_swap(old.as_deref(), &new).await,
            Stored::Record => store.compare_and_swap(old.as_deref(), &new).await,
        }
        .map(Answer::Swapped),
    }
}
