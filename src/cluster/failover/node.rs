//! What each node keeps beside its log.

use std::sync::Arc;

use super::codec::{Stored, Version, fields, versioned};
use super::record::check_name;
use super::{
    ClusterRecord, FormatError, History, Identity, LogEnd, RecordError, Runs, Stamp, Term,
};
use crate::lsn::Lsn;

/// A node's name, its promise, the history of its log, and how far the log is known to be synced and
/// confirmed.
///
/// Keep it on the same disk as the log, so that neither outlives the other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeState {
    pub(crate) cluster: String,
    pub(crate) name: String,
    pub(crate) promised: Term,
    pub(crate) history: History,
    /// While the node is rebuilding: its promised term when the rebuild began.
    pub(crate) rebuilding_since: Option<Term>,
    pub(crate) revision: u64,
    pub(crate) identity: Option<Identity>,
    /// These tell this log from any other that has gone by the node's name.
    pub(crate) runs: Runs,
    /// The latest cluster record that it has read or been told of.
    pub(crate) seen: Stamp,
    /// The log has been synced at least up to here, which is the end of a record.
    pub(crate) synced: Lsn,
    /// The history is known to be confirmed up to here.
    pub(crate) confirmed: Lsn,
    /// The record's `losses` when the node adopted `history`. A higher value in the record means that an
    /// operator has accepted a loss since, so even confirmed WAL may be replaced.
    pub(crate) losses: u64,
    /// The tail of the log and where that starts, while it is being written again.
    pub(crate) rewriting: Option<(Lsn, Arc<[u8]>)>,
    /// Where its log counts as ending, while what is beyond that is still on the disk.
    pub(crate) cut: Option<Cut>,
    /// While it is rebuilding after damage.
    pub(crate) former_end: Option<FormerEnd>,
    /// The base that the state machine loads at start-up, replacing any state of its own.
    pub(crate) base: Option<Base>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cut {
    pub(crate) end: Lsn,
    /// Whether nothing on the disk counts, so that the log also starts there.
    pub(crate) is_total: bool,
    /// The disk has the log up to here, but for what is damaged. If that is beyond `end`, it may be
    /// mended.
    pub(crate) held_end: Lsn,
}

fields!(Cut { end, is_total, held_end });

/// Where a log ended before it was damaged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FormerEnd {
    pub(crate) log: LogEnd,
    /// If false, `log` is only a lower bound on what was voted for under the node's name.
    pub(crate) is_exact: bool,
}

fields!(FormerEnd { log, is_exact });

/// A state machine's state at a confirmed position, as it is kept beside the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Base {
    pub(crate) id: u64,
    pub(crate) position: Lsn,
    pub(crate) bytes: u64,
}

fields!(Base { id, position, bytes });

versioned!(NodeState { cluster, name, promised, history, rebuilding_since } and {
    revision, identity, runs, seen, synced, confirmed, losses, rewriting, cut, former_end, base
});

impl Stored for NodeState {
    const MAGIC: &[u8; 8] = b"SYNCNODE";
    const WHAT: &str = "node state";
}

impl NodeState {
    /// The state of a node that has none stored. `record` must have been loaded after finding that.
    ///
    /// A new node cannot be told apart from one that has lost its disk, along with its promises and the WAL
    /// that it voted for. So the node promises the record's term, which is at least any promise that it
    /// forgot, and starts out [rebuilding](Self::is_rebuilding).
    pub(crate) fn new(name: &str, record: &ClusterRecord) -> Result<Self, RecordError> {
        check_name(name)?;
        Ok(Self {
            cluster: record.cluster().to_owned(),
            name: name.to_owned(),
            promised: record.term(),
            history: History::default(),
            rebuilding_since: Some(record.term()),
            revision: 0,
            identity: record.identity,
            runs: Runs::default(),
            seen: record.stamp(),
            synced: Lsn::ZERO,
            confirmed: Lsn::ZERO,
            losses: record.stamp().losses,
            rewriting: None,
            cut: None,
            former_end: None,
            base: None,
        })
    }

    /// The log has lost WAL. It had reached `end`, or if that is not exact, at least that.
    ///
    /// This is stored no later than the cut (rule 12), so no crash can leave a log short and trusted.
    pub(crate) fn note_damage(&mut self, end: Lsn, is_exact: bool) {
        let log = LogEnd::of(&self.history, end);
        self.former_end = Some(FormerEnd {
            log: self.former_end.map_or(log, |former| former.log.max(log)),
            is_exact: is_exact && self.knows_its_votes(),
        });
        self.rebuilding_since.get_or_insert(self.promised);
    }

    /// Gives up the log beyond `end`, of which the disk still holds some up to `held_end`.
    pub(crate) fn cut_at(&mut self, end: Lsn, held_end: Lsn) {
        (self.cut, self.synced, self.rewriting) =
            (Some(Cut { end, is_total: false, held_end }), end, None);
    }

    /// Gives up all of the log, which then starts and ends at `start`.
    pub(crate) fn restart_at(&mut self, start: Lsn) {
        self.cut_at(start, start);
        self.cut.iter_mut().for_each(|cut| cut.is_total = true);
    }

    /// Whether it can say how far its name has voted, by its log or by where that once ended.
    pub(crate) fn knows_its_votes(&self) -> bool {
        !self.is_rebuilding() || self.former_end.is_some_and(|former| former.is_exact)
    }

    /// Makes `knows_its_votes` false.
    pub(crate) fn forget_its_votes(&mut self) {
        self.rebuilding_since.get_or_insert(self.promised);
        self.former_end.iter_mut().for_each(|former| former.is_exact = false);
    }

    pub(crate) fn end_rebuilding(&mut self) {
        (self.rebuilding_since, self.former_end) = (None, None);
    }

    /// The node's name, as policies list it. No two nodes may share one, whatever its case.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The highest term that the node has seen. The node accepts no WAL from the primary of a lower term.
    pub fn promised(&self) -> Term {
        self.promised
    }

    /// The history of its log.
    pub fn history(&self) -> &History {
        &self.history
    }

    /// Whether the node is new or has lost WAL, and has not caught up with a primary since. It may lack WAL
    /// that was acknowledged under its name, so a failover cannot rely on its log.
    pub fn is_rebuilding(&self) -> bool {
        self.rebuilding_since.is_some()
    }

    /// The bytes to store, with a version and a checksum.
    pub fn encode(&self) -> Vec<u8> {
        self.seal(Version::LATEST)
    }

    /// Reads what [`encode`](Self::encode) gave.
    ///
    /// # Errors
    ///
    /// If the bytes are damaged, too long, or from a later release.
    pub fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        Self::unseal(bytes)
    }

    /// The version of the messages that every node of its cluster understands.
    pub(crate) fn version(&self) -> Version {
        if self.identity.is_some() { Version::Two } else { Version::One }
    }

    /// The latest record that it knows of. A state of version 1 shows that only by its history.
    pub(crate) fn latest_stamp(&self) -> Stamp {
        let is_behind = self.identity.is_none() && self.seen.term < self.history.term();
        if is_behind { Stamp::of_term(self.history.term()) } else { self.seen.clone() }
    }

    /// Whether `record` is of this node's cluster.
    pub(crate) fn belongs_to(&self, record: &ClusterRecord) -> bool {
        // A backup from before the migration gets a new identity when its loss is accepted.
        let is_migrated_again = record.stamp().losses > self.seen.losses
            && [self.identity, record.identity].iter().flatten().all(|it| it.was_migrated);
        self.cluster == record.cluster()
            && (Identity::may_agree(self.identity, record.identity) || is_migrated_again)
    }
}
