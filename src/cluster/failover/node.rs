//! What each node keeps beside its log.

use super::codec::{Stored, fields};
use super::record::check_name;
use super::{ClusterRecord, FormatError, History, RecordError, Term};

/// A node's name, its promise and the history of its log.
///
/// Keep it on the same disk as the log, so that neither outlives the other. A
/// [`Receiver`](crate::receiver::Receiver) says when to store it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeState {
    pub(crate) cluster: String,
    pub(crate) name: String,
    pub(crate) promised: Term,
    pub(crate) history: History,
    /// While it is rebuilding, the term that the record had when this state was made.
    pub(crate) rebuilding_since: Option<Term>,
}

fields!(NodeState { cluster, name, promised, history, rebuilding_since });

impl Stored for NodeState {
    const MAGIC: &[u8; 8] = b"SYNCNODE";
    const WHAT: &str = "node state";
}

impl NodeState {
    /// The state of a node that has none stored. `record` must have been loaded after finding that.
    ///
    /// Nothing tells a new node from one that has lost its disk, and with it its promises and WAL
    /// that it voted for. So it promises the record's term, which is at least any that it forgot,
    /// and starts out [rebuilding](Self::is_rebuilding).
    ///
    /// # Errors
    ///
    /// If the name is empty or too long.
    pub fn new(name: &str, record: &ClusterRecord) -> Result<Self, RecordError> {
        check_name(name)?;
        Ok(Self {
            cluster: record.cluster().to_owned(),
            name: name.to_owned(),
            promised: record.term(),
            history: History::default(),
            rebuilding_since: Some(record.term()),
        })
    }

    /// For a new node whose log was copied from another: `history` is that one's.
    #[must_use]
    pub fn with_history(self, history: History) -> Self {
        Self { promised: self.promised.max(history.term()), history, ..self }
    }

    /// The node's name, as policies list it. No two nodes may share one, whatever its case.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The highest term that it has seen. It takes no WAL from a lower one.
    pub fn promised(&self) -> Term {
        self.promised
    }

    /// The history of its log.
    pub fn history(&self) -> &History {
        &self.history
    }

    /// Whether it has yet to catch up with a primary for the first time. Until then it may lack WAL
    /// that it once voted for, so a failover does not count it as fenced.
    pub fn is_rebuilding(&self) -> bool {
        self.rebuilding_since.is_some()
    }

    /// The bytes to store, with a version and a checksum.
    pub fn encode(&self) -> Vec<u8> {
        self.seal()
    }

    /// Reads what [`encode`](Self::encode) gave.
    ///
    /// # Errors
    ///
    /// If the bytes are damaged, too many, or from a later release.
    pub fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        Self::unseal(bytes)
    }
}
