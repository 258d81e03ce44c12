//! What a decision needs to know besides the snapshots: the policy, and which slots to copy.

use std::fmt;
use std::sync::Arc;

use crate::policy::{Listing, Policy};
use crate::standby::ConnectionId;
use crate::sync::AtomicU64;

/// Numbers the policies of one coordinator, from 1 for the one that it was built with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct PolicyVersion(pub(crate) u64);

impl PolicyVersion {
    /// The version as a number.
    pub const fn get(self) -> u64 {
        self.0
    }
}

impl fmt::Display for PolicyVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One policy's time in force.
#[derive(Debug)]
pub(crate) struct Term {
    pub(crate) policy: Policy,
    pub(crate) version: PolicyVersion,
    /// The end of the WAL that earlier policies may have confirmed; the maximum until it is known.
    ///
    /// Relaxed: the decision that follows the store takes each listed slot's mutex, and so either
    /// sees that slot's reply or is seen by it.
    pub(crate) inherited_wal: AtomicU64,
    pub(crate) fewest_connections: usize,
    pub(crate) is_monotone: bool,
}

impl Term {
    pub(crate) fn new(policy: Policy, version: PolicyVersion, inherited_wal: u64) -> Arc<Self> {
        Arc::new(Self {
            fewest_connections: policy.tree().fewest_connections(),
            is_monotone: policy.tree().is_monotone(),
            inherited_wal: AtomicU64::new(inherited_wal),
            policy,
            version,
        })
    }
}

/// Never changed, only replaced. It keeps strings and idle slots off the reply path.
#[derive(Debug)]
pub(crate) struct Roster {
    /// Higher in each new roster.
    pub(crate) serial: u64,
    pub(crate) term: Arc<Term>,
    /// The voting, streaming connections that the policy lists. Those of one identity are adjacent.
    pub(crate) listed: Box<[Listed]>,
    /// Their names, in the same order.
    #[cfg(feature = "tracing")]
    pub(crate) labels: Box<[Arc<crate::snapshot::Label>]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Listed {
    pub(crate) connection: ConnectionId,
    pub(crate) slot: u32,
    pub(crate) listing: Listing,
}
