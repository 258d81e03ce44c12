//! The standbys that were found to have WAL which this log never had.
//!
//! Say the primary is restored to 64, and a standby still has 128 bytes. It is refused, since 128
//! is beyond the end of WAL. But once the WAL has grown past 128, that position looks like any
//! other, and the standby would confirm commits that it lacks. So the refusal is remembered.

use std::collections::BTreeMap;

use crate::limits;
use crate::lsn::Lsn;

/// How a standby's extra WAL was detected. The standby must show in the same way that the WAL is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Evidence {
    /// In the position from which it asked to stream.
    Start,
    /// Only in a reply. PostgreSQL's clients start at the beginning of a segment, whatever they
    /// have.
    Reply,
}

#[derive(Debug)]
pub(crate) struct Diverged {
    /// The end of WAL when the coordinator was made. None of those standbys can be trusted to have
    /// anything that was written since.
    fork: Lsn,
    by_identity: BTreeMap<String, Evidence>,
}

impl Diverged {
    pub(super) fn new(fork: Lsn) -> Self {
        Self { fork, by_identity: BTreeMap::new() }
    }

    /// Clients choose their own names, so past a limit only those that the policy names are kept.
    pub(crate) fn insert(&mut self, identity: &str, evidence: Evidence, is_named: bool) {
        if is_named || self.by_identity.len() < limits::WALSND_SLOTS {
            let known = self.by_identity.entry(identity.to_owned()).or_insert(evidence);
            *known = evidence.max(*known);
        }
    }

    /// The position to which the standby must go back, if it has diverged.
    pub(crate) fn get(&self, identity: &str) -> Option<(Lsn, Evidence)> {
        self.by_identity.get(identity).map(|&evidence| (self.fork, evidence))
    }

    pub(crate) fn remove(&mut self, identity: &str) -> bool {
        self.by_identity.remove(identity).is_some()
    }
}
