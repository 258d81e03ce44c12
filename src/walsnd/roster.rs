//! What a decision needs to know besides the snapshots: the policy, and which slots to copy.

use std::fmt;
use std::sync::Arc;

use crate::policy::{Policy, Voters};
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

/// A policy, as one call of `set_policy` installed it.
#[derive(Debug)]
pub(crate) struct Installed {
    pub(crate) policy: Policy,
    pub(crate) version: PolicyVersion,
    /// The end of the WAL that earlier policies may have confirmed; the maximum until it is known.
    ///
    /// Relaxed: the decision that follows the store takes each listed slot's mutex, and so either
    /// sees that slot's reply or is seen by it.
    pub(crate) inherited_wal: AtomicU64,
    /// Worked out once, for each roster to copy.
    pub(super) fewest_connections: usize,
    pub(super) is_monotone: bool,
}

impl Installed {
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

/// The policy and the connections that it lists. Never changed, only replaced.
///
/// It keeps strings and idle slots off the reply path.
#[derive(Debug)]
pub(crate) struct Roster {
    pub(crate) installed: Arc<Installed>,
    pub(crate) voters: Voters,
    /// A lower bound on how many connections must have a position for it to be confirmed.
    pub(crate) fewest_connections: usize,
    /// Whether leaving out a vote can only lower a decision. Under `FIRST` it can promote another.
    pub(crate) is_monotone: bool,
    /// The names of the voters, in the order of their slots.
    #[cfg(feature = "tracing")]
    pub(crate) labels: Box<[(crate::ConnectionId, u32, Arc<crate::snapshot::Label>)]>,
}
