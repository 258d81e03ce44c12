//! What can go wrong in a node.

use std::io;
use std::sync::Arc;

use crate::failover::{FormatError, RecordError, Refusal};
use crate::primary::Unwelcome;
use crate::receiver::{self, LeadError};
use crate::sender;

/// A node could not do what it was asked. After any of these, no confirmed commit has been lost.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The log or the node's state could not be opened or written. The node has stopped, since
    /// nobody knows what its disk now holds. Open it again once the cause is put right.
    #[error("the node has stopped, since its disk failed: {0}")]
    Disk(#[source] Arc<io::Error>),
    /// The node was shut down, or its log panicked.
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
    /// The record names no primary, or names this node, which is not in office. It takes a
    /// failover.
    #[error("there is no primary to follow, until some node takes over")]
    NoPrimary,
    /// This node is not the primary, or no longer is.
    #[error("this node is not the primary")]
    NotPrimary,
    /// Another call has taken the place of this one's connection.
    #[error("the node has turned to another connection")]
    Replaced,
    /// This node, as a standby, ended a connection or refused a request; or its peer did.
    #[error(transparent)]
    Receiver(#[from] receiver::Disconnect),
    /// This node, as the primary, ended a standby's connection.
    #[error(transparent)]
    Sender(#[from] sender::Disconnect),
    /// This node, as the primary, refused a standby.
    #[error(transparent)]
    Unwelcome(#[from] Unwelcome),
    /// This node was chosen, but cannot lead.
    #[error(transparent)]
    Lead(#[from] LeadError),
    /// A failover could not fence enough nodes.
    #[error("{refusal}{}", list(failures))]
    #[non_exhaustive]
    Refused {
        /// Which nodes are still needed.
        refusal: Refusal,
        /// A [`Peer`](Self::Peer) for each node that gave no report.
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
}

fn list(failures: &[Error]) -> String {
    failures.iter().flat_map(|failure| ["; ".to_owned(), failure.to_string()]).collect()
}
