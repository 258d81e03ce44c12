//! What can go wrong in a node.

use std::io;
use std::sync::Arc;

use super::damage::Damage;
use super::failover::{FormatError, HistoryError, RecordError, Term};
use crate::lsn::Lsn;
use crate::policy::InvalidPolicy;
use crate::sender;
use crate::walsnd::RegisterError;

/// A node could not do what it was asked.
///
/// Most of these errors are transient, or end with a failover. Three need an operator, since they mean that
/// a log or the cluster record has lost data: [`WouldCutConfirmed`](Self::WouldCutConfirmed),
/// [`RecordWentBack`](Self::RecordWentBack) and [`RecordError::Mismatch`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A call that opens or changes the log or the node's state failed, or panicked. The node has stopped,
    /// since the contents of its disk are now unknown. Fix the cause, and open the node again.
    #[error("the node has stopped, since its disk failed: {0}")]
    Disk(#[source] Arc<io::Error>),
    /// The state machine failed or panicked, or its base could not be saved. The node has stopped.
    #[error("the node has stopped, since its state machine failed: {0}")]
    Machine(#[source] Arc<io::Error>),
    /// This node has found damage in its log or its base. The repair begins as soon as the node follows or
    /// takes over. If it was the primary, its term has ended, unless its state machine had already applied
    /// the damaged WAL.
    #[error("damage was found on this node: {0}")]
    Damaged(#[source] Damage),
    /// This node cannot rebuild its state machine from its own base and log. It is seeded with a base as
    /// soon as it can follow a primary.
    #[error("the state before {log_start} is gone from this node: {why}")]
    #[non_exhaustive]
    StateLost {
        /// The WAL before this is trimmed.
        log_start: Lsn,
        /// What was found.
        why: String,
    },
    /// The requested WAL has been trimmed. If both nodes have a state machine, the next connection brings a
    /// base.
    #[error("the WAL from {needed} is needed, but the log has been trimmed up to {start}")]
    #[non_exhaustive]
    Trimmed {
        /// The start of the requested WAL.
        needed: Lsn,
        /// Where the log starts.
        start: Lsn,
    },
    /// The state machine could not write a base for a peer. The node goes on.
    #[error("the state machine could not write a base: {0}")]
    Base(#[source] io::Error),
    /// A node cannot be added, replaced or removed, for this reason.
    #[error("{0}")]
    Membership(&'static str),
    /// The change would make the policy invalid.
    #[error(transparent)]
    Policy(#[from] InvalidPolicy),
    /// The node's own disk has not answered within the timeout. The node goes on waiting for it.
    #[error("this node's disk does not answer")]
    DiskStalled,
    /// The state machine is far behind, and has applied nothing within the timeout. The node takes no more
    /// WAL until the machine has caught up.
    #[error("this node's state machine does not keep up")]
    MachineStalled,
    /// The node was shut down.
    #[error("the node has stopped")]
    Stopped,
    /// An option is out of range, or the node is set up or used in a way that cannot work.
    #[error("{0}")]
    Config(&'static str),
    /// The log's state belongs to the node of this name.
    #[error("this is the log of node {0:?}")]
    OtherNode(String),
    /// A connection failed, closed or timed out.
    #[error("the connection failed: {0}")]
    Connection(#[from] io::Error),
    /// WAL could not be read for a peer, perhaps because it is no longer kept. The node goes on.
    #[error("the log could not be read: {0}")]
    Read(#[source] io::Error),
    /// A message, or the node's stored state, cannot be decoded.
    #[error(transparent)]
    Format(#[from] FormatError),
    /// The cluster record could not be read or changed.
    #[error(transparent)]
    Record(#[from] RecordError),
    /// No other node is known to be the primary, or to be taking over. Some node must take over first.
    #[error("there is no primary to follow, until some node takes over")]
    NoPrimary,
    /// An automatic failover was abandoned, since the named node is a healthy primary or still hears one.
    #[error("{0:?} still has a primary")]
    HasPrimary(String),
    /// An automatic failover was abandoned, since the new primary would have had no quorum for commits.
    #[error("the nodes that answer could meet neither the policy nor a fallback")]
    NoQuorum,
    /// This node may not lead, for this reason.
    #[error("this node may not lead: {0}")]
    MayNotLead(&'static str),
    /// A hand-over failed, for this reason. Unless another failover has begun, the primary goes on.
    #[error("the hand-over failed: {0}")]
    HandOver(String),
    /// A read barrier did not complete within the timeout, for this reason.
    #[error("the read has timed out: {0}")]
    ReadTimedOut(&'static str),
    /// This node is not the primary, or no longer is.
    #[error("this node is not the primary")]
    NotPrimary,
    /// A later connection, or a later request to run or follow, has replaced this one.
    #[error("replaced by a later connection, or by a later call to `run` or `follow`")]
    Replaced,
    /// The operation belongs to an old term: this node has since promised the later term given here.
    #[error("a later failover has begun: this node has promised term {0}")]
    Promised(Term),
    /// The peer claims this term, which the cluster record has never reached.
    #[error("the cluster record has never had term {0}")]
    UnknownTerm(Term),
    /// The peer belongs to another cluster, with this name (shortened if long).
    #[error("the peer belongs to another cluster, which was created as {0:?}")]
    OtherCluster(String),
    /// This node and its peer have seen cluster records that diverge, as after the store is restored from a
    /// backup.
    #[error(
        "this node and its peer have seen diverging cluster records: was the store restored from a backup?"
    )]
    RecordWentBack,
    /// The peer's log lacks WAL that this node knows was confirmed. Nothing was truncated. Either the peer
    /// has lost WAL, or the cluster record was rolled back. Take over on a node that has all the confirmed
    /// WAL.
    #[error(
        "the peer's log parts from ours at {start}, but ours is confirmed up to {confirmed}: it has \
         lost WAL, or the cluster record was restored from a backup"
    )]
    #[non_exhaustive]
    WouldCutConfirmed {
        /// Where the two logs diverge.
        start: Lsn,
        /// How far this node's log is known to be confirmed, or has been applied.
        confirmed: Lsn,
    },
    /// Two running nodes have this name. The one that came second is refused.
    #[error("two running nodes are called {0:?}: stop or rename one")]
    NameInUse(String),
    /// This standby lacks WAL that was acknowledged under its name, or a node with another disk has used
    /// the name since. The standby now rebuilds.
    #[error("the log of {0:?} may lack WAL that was voted for under that name, so it must rebuild")]
    MustRebuild(String),
    /// The peer claimed a name other than the expected one.
    #[error("the peer is {known:?}, but calls itself {claimed:?}")]
    #[non_exhaustive]
    WrongPeer {
        /// The name that was dialled, or that the host vouched for.
        known: String,
        /// The name that the peer claimed (shortened if long).
        claimed: String,
    },
    /// The peer ended the connection, for this reason.
    #[error("the peer refused: {0:?}")]
    PeerRefused(String),
    /// The peer sent a message that the protocol does not allow at this point.
    #[error("the peer sent an unexpected message")]
    Unexpected,
    /// This node, as the primary, ended a standby's connection.
    #[error(transparent)]
    Sender(#[from] sender::Disconnect),
    /// This node, as the primary, has no WalSnd slot for a standby.
    #[error(transparent)]
    Register(#[from] RegisterError),
    /// The log to be fetched has changed since its node reported it.
    #[error("the log to be fetched has changed since it was reported")]
    LogChanged,
    /// The host's log reported this impossible position as the end of its last whole record.
    #[error("the log's last whole record cannot end at {0}")]
    NotARecordEnd(Lsn),
    /// The history has no room for another term.
    #[error(transparent)]
    History(#[from] HistoryError),
    /// The cluster record is still at version 1, since some node may be of an earlier release.
    #[error("this needs every node of the cluster to have been upgraded")]
    NotUpgraded,
    /// A failover was refused, since it could have lost a confirmed commit.
    #[error("{reason}{}", list(failures))]
    #[non_exhaustive]
    Refused {
        /// Which nodes or which WAL the failover still needs.
        reason: String,
        /// A [`Peer`](Self::Peer) for each node that gave no report, or whose log could not be fetched.
        failures: Vec<Error>,
    },
    /// Following, fencing or fetching from a node failed.
    #[error("{node:?}: {error}")]
    #[non_exhaustive]
    Peer {
        /// The node that was dialled.
        node: String,
        /// What went wrong.
        #[source]
        error: Box<Error>,
    },
}

impl Error {
    pub(super) fn with_peer(self, node: &str) -> Self {
        Self::Peer { node: node.to_owned(), error: Box::new(self) }
    }

    pub(super) fn disk(error: io::Error) -> Self {
        Self::Disk(Arc::new(error))
    }

    pub(super) fn machine(error: io::Error) -> Self {
        Self::Machine(Arc::new(error))
    }

    /// The error for each of the readers that share a read barrier.
    #[cfg(feature = "tokio")]
    pub(super) fn for_reader(&self) -> Self {
        match self {
            Self::ReadTimedOut(why) => Self::ReadTimedOut(why),
            Self::NotUpgraded => Self::NotUpgraded,
            _ => self.for_stopped_node(),
        }
    }

    /// What to tell each caller of a node that has stopped for this reason.
    pub(super) fn for_stopped_node(&self) -> Self {
        match self {
            Self::Disk(error) => Self::Disk(Arc::clone(error)),
            Self::Machine(error) => Self::Machine(Arc::clone(error)),
            _ => Self::Stopped,
        }
    }
}

fn list(failures: &[Error]) -> String {
    failures.iter().flat_map(|failure| ["; ".to_owned(), failure.to_string()]).collect()
}
