//! The primary, as committers see it.
//!
//! This is group commit. A committer copies its record into one buffer under a mutex, which gives
//! it its position. The writer task swaps the buffer out, appends and syncs it, and publishes the
//! new end of WAL. Meanwhile the committer waits on the coordinator for that position.
//!
//! # Invariants
//!
//! - A record is queued whole or not at all, and records reach the log in the order of their
//!   positions.
//! - Whoever makes the buffer non-empty wakes the writer. Committers that wait for room are woken
//!   when the writer takes a full buffer, and at the end of the term.

use std::pin::pin;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};

use super::Error;
use crate::coordinator::SyncRep;
use crate::failover::Term;
use crate::level::Level;
use crate::lsn::Lsn;
use crate::policy::Policy;
use crate::primary::Office;
use crate::wait::{Confirmed, Unconfirmed};
use crate::walsnd::PolicyVersion;

/// A node's time as the primary. A cheap handle, to be cloned into every task.
///
/// Once the term has ended, every commit that is not confirmed fails as
/// [closed](Unconfirmed::Closed). Such a commit may or may not be in the next primary's log.
///
/// ```
/// # use std::time::Duration;
/// # use syncrep::{Level, Unconfirmed};
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/snippets/memory_log.rs"));
/// # use syncrep::{driver::{Config, Node}, failover::ClusterRecord};
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let directory = tempfile::tempdir()?;
/// # let store = FileStore::new(directory.path().join("cluster"));
/// # ClusterRecord::create(&store, "orders", "a".parse()?).await?;
/// # let state = FileStore::new(directory.path().join("a"));
/// # let node = Node::open("a", MemoryLog { bytes: Mutex::default(), state }, store, Config::default()).await?;
/// # let dial = |_peer| async { Err::<tokio::io::DuplexStream, _>(io::ErrorKind::NotFound.into()) };
/// let leader = node.take_over(dial).await?;
/// leader.set_policy("ANY 1 (b, c)".parse()?).await?;
///
/// // A commit with a deadline. Neither standby is connected, so it times out.
/// let end = leader.append(b"a record\n").await?;
/// let mut wait = leader.rep().wait(end, Level::Flush);
/// let in_time = tokio::time::timeout(Duration::from_millis(10), &mut wait).await;
/// assert_eq!(in_time.unwrap_or_else(|_| wait.time_out()), Err(Unconfirmed::TimedOut));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Leader(Arc<Inner>);

pub(super) type PolicyRequest = (Policy, oneshot::Sender<Result<PolicyVersion, Error>>);

#[derive(Debug)]
struct Inner {
    office: Office,
    queue: Mutex<Queue>,
    queue_bytes: usize,
    has_work: Notify,
    has_room: Notify,
    policies: mpsc::Sender<PolicyRequest>,
}

/// Records that are still to be written. They all go with one append and one sync.
#[derive(Debug)]
struct Queue {
    bytes: Vec<u8>,
    end: u64,
}

impl Leader {
    pub(super) fn new(
        office: Office,
        queue_bytes: usize,
        policies: mpsc::Sender<PolicyRequest>,
    ) -> Self {
        let queue = Mutex::new(Queue { bytes: Vec::new(), end: office.rep().wal_end().get() });
        let (has_work, has_room) = (Notify::new(), Notify::new());
        Self(Arc::new(Inner { office, queue, queue_bytes, has_work, has_room, policies }))
    }

    /// Appends a whole record, and waits until the policy's standbys have flushed it. Only `Ok`
    /// means that it is replicated. It waits for as long as there is no quorum. For a deadline, use
    /// [`append`](Self::append), and then a [wait](SyncRep::wait) that you can [time
    /// out](crate::Wait::time_out).
    ///
    /// # Errors
    ///
    /// As for [`confirm`](Self::confirm).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the record is either not in the log, or there whole.
    pub async fn commit(&self, record: &[u8]) -> Result<Confirmed, Unconfirmed> {
        self.confirm(self.append(record).await?, Level::Flush).await
    }

    /// Queues a whole record for the log, and returns the position of its end. It waits while the
    /// [queue](super::Config::queue_bytes) is full.
    ///
    /// # Errors
    ///
    /// [`Unconfirmed::Closed`] if the term has ended. The record was then not appended.
    pub async fn append(&self, record: &[u8]) -> Result<Lsn, Unconfirmed> {
        if let Some(end) = self.try_append(record)? {
            return Ok(end);
        }
        loop {
            let mut has_room = pin!(self.0.has_room.notified());
            has_room.as_mut().enable();
            match self.try_append(record)? {
                Some(end) => return Ok(end),
                None => has_room.await,
            }
        }
    }

    fn try_append(&self, record: &[u8]) -> Result<Option<Lsn>, Unconfirmed> {
        if self.rep().is_closed() {
            return Err(Unconfirmed::Closed);
        }
        let mut queue = self.0.queue.lock();
        let was_empty = queue.bytes.is_empty();
        // The record's own size is left out of this check. Otherwise small records could starve a
        // large one.
        if !was_empty && queue.bytes.len() >= self.0.queue_bytes {
            return Ok(None);
        }
        queue.bytes.extend_from_slice(record);
        queue.end += record.len() as u64;
        let end = Lsn::new(queue.end);
        drop(queue);
        if was_empty {
            self.0.has_work.notify_one();
        }
        Ok(Some(end))
    }

    /// Waits until a position that [`append`](Self::append) gave is confirmed at `level`.
    ///
    /// # Errors
    ///
    /// [`Unconfirmed::Closed`] if the term ends first. [`Unconfirmed::NotRequired`] if the policy
    /// is empty: the record is then durable here, and a failover will not go on without this node.
    /// A host that runs so on purpose may acknowledge it.
    pub async fn confirm(&self, lsn: Lsn, level: Level) -> Result<Confirmed, Unconfirmed> {
        loop {
            let was_published = self.rep().wal_end() >= lsn;
            match self.rep().wait(lsn, level).await {
                // The record may not be synced yet. And if a policy were set and established before
                // it is, nothing would keep a failover from going on without it.
                Err(Unconfirmed::NotRequired) if !was_published => {
                    let mut wal_end = self.rep().subscribe_wal_end();
                    while wal_end.next().await.is_some_and(|end| end.lsn() < lsn) {}
                }
                outcome => return outcome,
            }
        }
    }

    /// Stores `policy` in the cluster record, and then puts it in force. The older ones leave the
    /// record by themselves, once it is established.
    ///
    /// Nothing checks that it can be met. One that cannot stops commits, and keeps failovers from
    /// going on without this node. So first see that [`SyncRep::subscribe_quorum_of`] finds it met.
    ///
    /// # Errors
    ///
    /// If the term has ended, the policy has `*`, or the store fails. The old policy then stays in
    /// force, though a failover that follows at once may start from the new one.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the change may still be made.
    pub async fn set_policy(&self, policy: Policy) -> Result<PolicyVersion, Error> {
        let (answer, answered) = oneshot::channel();
        self.0.policies.send((policy, answer)).await.map_err(|_| Error::NotPrimary)?;
        answered.await.map_err(|_| Error::NotPrimary)?
    }

    /// Its term, in which it gives all its confirmations.
    pub fn term(&self) -> Term {
        self.0.office.term()
    }

    /// The coordinator, for the status, explanations and feeds. Leave its policy and its end of WAL
    /// to this handle: setting its policy directly ends the term, as closing it does.
    pub fn rep(&self) -> &SyncRep {
        self.0.office.rep()
    }

    /// Waits until the term has ended.
    pub async fn ended(&self) {
        self.rep().closed().await;
    }

    pub(super) fn office(&self) -> &Office {
        &self.0.office
    }

    /// Waits until there may be something to [take](Self::take_batch).
    pub(super) async fn has_work(&self) {
        self.0.has_work.notified().await;
    }

    /// Swaps the queued records into `batch`, and returns the position of their end.
    pub(super) fn take_batch(&self, batch: &mut Vec<u8>) -> Lsn {
        batch.clear();
        // One huge record should not keep its memory for the rest of the term.
        batch.shrink_to(self.0.queue_bytes.saturating_mul(2));
        let mut queue = self.0.queue.lock();
        std::mem::swap(&mut queue.bytes, batch);
        let end = Lsn::new(queue.end);
        drop(queue);
        if batch.len() >= self.0.queue_bytes {
            self.0.has_room.notify_waiters();
        }
        end
    }

    /// Ends the term, and the appends that wait for room.
    pub(super) fn close(&self) {
        self.rep().close();
        self.0.has_room.notify_waiters();
    }
}
