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
/// Most of these pass by themselves, or with a failover. Three mean that some copy of the log or
/// of the record has lost what it had, and need an operator: [`WouldCutConfirmed`](Self::WouldCutConfirmed),
/// [`RecordWentBack`](Self::RecordWentBack) and [`RecordError::Mismatch`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A call that opens or changes the log or the node's state failed, or panicked. The node has
    /// stopped, since nobody knows what its disk now holds. Open it again once the cause is put
    /// right.
    #[error("the node has stopped, since its disk failed: {0}")]
    Disk(#[source] Arc<io::Error>),
    /// The state machine failed or panicked, or its base could not be saved. The node has stopped.
    #[error("the node has stopped, since its state machine failed: {0}")]
    Machine(#[source] Arc<io::Error>),
    /// This node has found damage in its log or its base. It repairs that as soon as it follows or
    /// takes over. Unless its state machine had applied that WAL, a term that it led has ended.
    #[error("damage was found on this node: {0}")]
    Damaged(#[source] Damage),
    /// This node's state machine cannot be brought up to its log, for this reason. It gets a base as
    /// soon as it can follow a primary.
    #[error("the state before {log_start} is gone from this node: {why}")]
    #[non_exhaustive]
    StateLost {
        /// The WAL before this is trimmed.
        log_start: Lsn,
        /// What was found.
        why: String,
    },
    /// WAL was asked for that is no longer kept. If both nodes have a state machine, the next
    /// connection brings a base.
    #[error("the WAL from {needed} is needed, but the log has been trimmed up to {start}")]
    #[non_exhaustive]
    Trimmed {
        /// Where it was asked for from.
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
    /// The policy cannot be changed in that way.
    #[error(transparent)]
    Policy(#[from] InvalidPolicy),
    /// The node's own disk has not answered within the timeout. The node goes on waiting for it.
    #[error("this node's disk does not answer")]
    DiskStalled,
    /// The state machine is far behind, and has applied nothing within the timeout. The node takes no
    /// more WAL until it has caught up.
    #[error("this node's state machine does not keep up")]
    MachineStalled,
    /// The node was shut down.
    #[error("the node has stopped")]
    Stopped,
    /// An option is out of range.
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
    /// No other node is known to be the primary, or to be taking over. It takes a failover.
    #[error("there is no primary to follow, until some node takes over")]
    NoPrimary,
    /// An automatic failover did not go on, since this node is, or hears, a healthy primary.
    #[error("{0:?} still has a primary")]
    HasPrimary(String),
    /// An automatic failover did not go on, since commits would have waited all the same.
    #[error("the nodes that answer could meet neither the policy nor a fallback")]
    NoQuorum,
    /// This node may not lead, for this reason.
    #[error("this node may not lead: {0}")]
    MayNotLead(&'static str),
    /// A hand-over failed, for this reason. Unless another failover has begun, the primary goes on.
    #[error("the hand-over failed: {0}")]
    HandOver(String),
    /// A read barrier was not passed within the timeout, for this reason.
    #[error("the read has timed out: {0}")]
    ReadTimedOut(&'static str),
    /// This node is not the primary, or no longer is.
    #[error("this node is not the primary")]
    NotPrimary,
    /// A later connection has taken the place of this one.
    #[error("the node has turned to another connection")]
    Replaced,
    /// This node has promised this term, which is later than the one that was being acted for.
    #[error("a later failover has begun: this node has promised term {0}")]
    Promised(Term),
    /// The peer acts for this term, which the cluster record has never had.
    #[error("the cluster record has never had term {0}")]
    UnknownTerm(Term),
    /// The peer belongs to another cluster, of this name, shown cut short.
    #[error("the peer belongs to another cluster, which was created as {0:?}")]
    OtherCluster(String),
    /// This node and its peer have seen cluster records of which neither came from the other.
    #[error(
        "one of us has seen a later revision of the cluster record: was it restored from a backup?"
    )]
    RecordWentBack,
    /// The peer's log lacks WAL that this node knows was confirmed. Nothing was truncated. That
    /// peer has lost WAL, or the record has gone back: take over on a node that has it all.
    #[error(
        "the peer's log parts from ours at {start}, but ours is confirmed up to {confirmed}: it has \
         lost WAL, or the cluster record was restored from a backup"
    )]
    #[non_exhaustive]
    WouldCutConfirmed {
        /// Where the two logs part.
        start: Lsn,
        /// How far ours is known to be confirmed, or has been applied.
        confirmed: Lsn,
    },
    /// Two running nodes have this name. The one that came second is refused.
    #[error("two running nodes are called {0:?}: stop or rename one")]
    NameInUse(String),
    /// The standby of this name lacks WAL that was voted for under that name, or another disk has
    /// had the name since. It now rebuilds.
    #[error("the log of {0:?} may lack WAL that was voted for under that name, so it must rebuild")]
    MustRebuild(String),
    /// The peer gave another name than the one that it is known by.
    #[error("the peer is {known:?}, but calls itself {claimed:?}")]
    #[non_exhaustive]
    WrongPeer {
        /// The name that was dialled, or that the host vouched for.
        known: String,
        /// The name that it gave, shown cut short.
        claimed: String,
    },
    /// The peer ended the connection, for this reason.
    #[error("the peer refused: {0:?}")]
    PeerRefused(String),
    /// The peer sent something that has no place at this point.
    #[error("the peer sent an unexpected message")]
    Unexpected,
    /// This node, as the primary, ended a standby's connection.
    #[error(transparent)]
    Sender(#[from] sender::Disconnect),
    /// This node, as the primary, has no WalSnd slot for a standby.
    #[error(transparent)]
    Register(#[from] RegisterError),
    /// The log to be fetched is no longer as it was reported.
    #[error("the log to be fetched has changed since it was reported")]
    LogChanged,
    /// The host's log gave this as the end of its last whole record, which cannot be right.
    #[error("the log's last whole record cannot end at {0}")]
    NotARecordEnd(Lsn),
    /// The history has no room for another term.
    #[error(transparent)]
    History(#[from] HistoryError),
    /// The cluster record is still at version 1, since some node may be of an earlier release.
    #[error("this needs every node of the cluster to have been upgraded")]
    NotUpgraded,
    /// A failover cannot be sure of every confirmed commit.
    #[error("{reason}{}", list(failures))]
    #[non_exhaustive]
    Refused {
        /// Which nodes or which WAL it still needs.
        reason: String,
        /// A [`Peer`](Self::Peer) for each node that gave no report, or whose log could not be had.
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

    /// What to tell each of those that share a read barrier.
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
