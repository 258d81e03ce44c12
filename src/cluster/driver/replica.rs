//! A node with a state machine, as its host sees it.

use std::fmt;
use std::sync::Arc;

use super::hosted::Hosted;
use super::machine_calls::MachineCalls;
use super::node::Node;
use super::state_machine::StateMachine;
use super::task::NodeTask;
use crate::cluster::config::Config;
use crate::cluster::error::Error;
use crate::cluster::failover::Store;
use crate::cluster::file_log::TrimmableLog;
use crate::cluster::leader::Leader;
use crate::level::Level;
use crate::lsn::Lsn;
use crate::wait::Unconfirmed;

/// A [`Node`] that applies its log to a [`StateMachine`]. A cheap handle, to be cloned into every task.
///
/// It trims its log by itself, and seeds any node that is new, wiped or too far behind. So every node of
/// its cluster should be a replica. Use its [node](Self::node) for everything but executing and reading.
///
/// ```
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/snippets/counter.rs"));
/// # use syncrep::{driver::*, failover::*};
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let directory = tempfile::tempdir()?;
/// # let store = FileStore::new(directory.path().join("cluster"));
/// # ClusterRecord::create(&store, "orders", "a".parse()?).await?;
/// # let dial = |_| async { Err::<tokio::io::DuplexStream, _>(io::ErrorKind::NotFound.into()) };
/// let log = FileLog::open(directory.path().join("a")).await?;
/// let replica = Replica::open("a", log, store, Counter::default(), Config::default()).await?;
/// let leader = replica.node().take_over(dial).await?;
/// leader.set_policy(syncrep::Policy::empty()).await?; // this cluster has no standby to wait for
///
/// assert_eq!(replica.execute(b"one").await?, 3);
/// assert_eq!(replica.execute(b"three").await?, 8);
/// assert_eq!(replica.read(|counter| counter.0).await?, 8);
/// # Ok(()) }
/// ```
pub struct Replica<M: StateMachine, L, S> {
    node: Node<L, S>,
    hosted: Arc<Hosted<M>>,
}

impl<M: StateMachine, L: TrimmableLog, S: Store + 'static> Replica<M, L, S> {
    /// Like [`Node::open`]. In the background, the node then loads its base into `machine` and replays the
    /// log up to the last known confirmed position. It answers its peers meanwhile.
    ///
    /// # Errors
    ///
    /// As for [`Node::open`], or if the machine fails to say what is [durable](StateMachine::durable). A
    /// cluster of an earlier release must first be [upgraded](Error::NotUpgraded) by running each member as
    /// a plain `Node`.
    ///
    /// # Cancel safety
    ///
    /// As for [`Node::open`].
    pub async fn open(
        name: &str,
        log: L,
        store: S,
        mut machine: M,
        config: Config,
    ) -> Result<Self, Error> {
        let (durable, log) = (machine.durable().await.map_err(Error::machine)?, Arc::new(log));
        let hosted = Arc::new(Hosted::new(machine, durable.unwrap_or_default()));
        let calls = MachineCalls::new(Arc::clone(&hosted), Arc::clone(&log), config.clone());
        let task = NodeTask::new(name, log, store, Some((Box::new(calls), durable)), config)?;
        Ok(Self { node: Node::spawn(task).await?, hosted })
    }

    /// [Commits](super::Leader::commit) a record, and returns the output of applying it to this node's
    /// state machine.
    ///
    /// # Errors
    ///
    /// If this node is not the primary, or its term ends first. The error says who leads, and whether the
    /// record may be applied all the same.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the record is applied on every node, or on none.
    pub async fn execute(&self, record: &[u8]) -> Result<M::Output, ExecuteError> {
        if u32::try_from(record.len()).is_err() {
            return Err(ExecuteError::TooLarge);
        }
        let leader = self.node.leader().ok_or_else(|| self.not_primary())?;
        let signed_up = self.hosted.sign_up(leader.push(&[record])).await;
        let (end, output) = signed_up.map_err(|_| self.not_primary())?;
        // Without this confirmation, the record applied at `end` could be a later term's, not ours.
        match leader.rep().wait(end, Level::Flush).await {
            Ok(_) | Err(Unconfirmed::NotRequired) => {
                output.await.map_err(|_| ExecuteError::InDoubt)
            }
            Err(_) => Err(ExecuteError::InDoubt),
        }
    }

    fn not_primary(&self) -> ExecuteError {
        let is_other = |name: &String| !name.eq_ignore_ascii_case(self.node.state().name());
        ExecuteError::NotPrimary { primary: self.node.primary().filter(is_other) }
    }

    /// A linearizable read of this node's state machine, on the primary or on a standby. It sees every
    /// record that any node had executed before this call, and everything that an earlier read had seen.
    ///
    /// It waits for a [read barrier](Node::read_barrier) first, so it writes nothing, trusts no clock, and
    /// waits through a failover. The machine applies nothing while `read` runs.
    ///
    /// # Errors
    ///
    /// As for [`Node::read_barrier`].
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn read<R>(&self, mut read: impl FnOnce(&M) -> R) -> Result<R, Error> {
        loop {
            // The machine may have begun to load a base since the barrier.
            read = match self.hosted.read(self.node.read_barrier().await?, read).await {
                Ok(result) => return Ok(result),
                Err(read) => read,
            };
        }
    }

    /// Like [`read`](Self::read), but only while this node leads in the term of `leader`. The machine then
    /// has every record of earlier terms, and none of a later term. Use it if the host keeps state that is
    /// valid only while it is the primary, such as an open database.
    ///
    /// # Errors
    ///
    /// [`Error::NotPrimary`] if that term has ended. Also as for [`read`](Self::read).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn read_as_leader<R>(
        &self,
        leader: &Leader,
        read: impl FnOnce(&M) -> R,
    ) -> Result<R, Error> {
        // A node that has been deposed would pass the barrier too, through its successor.
        let read_if_leading = |machine: &M| (!leader.rep().is_closed()).then(|| read(machine));
        tokio::select! {
            outcome = self.read(read_if_leading) => outcome?.ok_or(Error::NotPrimary),
            () = leader.ended() => Err(Error::NotPrimary),
        }
    }

    /// Like [`read`](Self::read), but contacts no other node, so it is not linearizable. The machine has
    /// only confirmed records, including all that this handle has [executed](Self::execute), but may lack
    /// the latest ones executed on other nodes. A standby that has just restarted may also go back in time,
    /// by about a tenth of the timeout (one second by default).
    ///
    /// It waits while the machine is being loaded or replayed, or has lost its state and needs a base. On a
    /// new primary, it waits until every record of earlier terms is applied, which needs a quorum of
    /// standbys.
    ///
    /// # Errors
    ///
    /// If the node has stopped.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn read_stale<R>(&self, mut read: impl FnOnce(&M) -> R) -> Result<R, Error> {
        loop {
            self.node
                .shared()
                .wait_unless_stopped(|view| view.is_machine_ready.then_some(()))
                .await?;
            read = match self.hosted.read(Lsn::ZERO, read).await {
                Ok(result) => return Ok(result),
                Err(read) => read,
            };
            // A change has just failed, and the node's task is about to hear of it.
            tokio::task::yield_now().await;
        }
    }

    /// The underlying node: use it to run the replica, see its status, hand over, and shut down.
    pub fn node(&self) -> &Node<L, S> {
        &self.node
    }
}

/// A record was not [executed](Replica::execute), or its outcome is unknown.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ExecuteError {
    /// This node is not the primary. The record is in no log, so it is safe to retry.
    #[error("this node does not lead{}", primary.iter().map(|name| format!(": {name:?} does")).collect::<String>())]
    NotPrimary {
        /// The [current primary](Node::primary), if this node knows it.
        primary: Option<String>,
    },
    /// The term ended, or the node stopped. The record is applied on every node, or on none. To retry
    /// safely, make it idempotent: give it an id by which the state machine can detect a duplicate.
    #[error("the term ended first, so the record may or may not be applied")]
    InDoubt,
    /// The record is 4 GiB or larger. It is in no log.
    #[error("a record must be smaller than 4 GiB")]
    TooLarge,
}

impl<M: StateMachine, L, S> Clone for Replica<M, L, S> {
    fn clone(&self) -> Self {
        Self { node: self.node.clone(), hosted: Arc::clone(&self.hosted) }
    }
}

impl<M: StateMachine, L, S> fmt::Debug for Replica<M, L, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Replica").field(&self.node).finish()
    }
}
