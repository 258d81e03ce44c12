//! What a decision needs to know besides the snapshots: the policy, and which slots to copy.

use std::fmt;
use std::sync::Arc;

use crate::policy::{Policy, Voters};
use crate::sync::AtomicU64;

/// Numbers the policies of one coordinator, in the order in which they were set. Its first policy
/// is version 1.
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
pub(crate) struct InstalledPolicy {
    pub(crate) policy: Policy,
    pub(crate) version: PolicyVersion,
    /// The end of the WAL that earlier policies may have confirmed. That end can be read only once
    /// this policy is in force, so the field is [`Self::NOT_YET_KNOWN`] until then.
    ///
    /// Relaxed: the decision that follows the store takes each listed slot's mutex. So either it
    /// sees that slot's reply, or the reply's own decision sees this store.
    pub(crate) inherited_wal: AtomicU64,
    /// These two are worked out once for the policy, and copied into each [`VotingConfig`].
    pub(super) fewest_connections: usize,
    pub(super) is_monotone: bool,
}

impl InstalledPolicy {
    /// No decision reaches this, so a policy is not established before its inherited WAL is known.
    pub(crate) const NOT_YET_KNOWN: u64 = u64::MAX;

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

/// The policy and the connections that it lists. It is never changed, only replaced.
///
/// With it, a reply compares no names and visits no idle slots.
#[derive(Debug)]
pub(crate) struct VotingConfig {
    pub(crate) installed: Arc<InstalledPolicy>,
    pub(crate) voters: Voters,
    /// A lower bound on how many connections must have a position for it to be confirmed.
    pub(crate) fewest_connections: usize,
    /// Whether leaving out a vote can only lower a decision. Under `FIRST` it can promote another.
    pub(crate) is_monotone: bool,
    /// Whether a logical consumer is among the voters. Its sender then has to hear of each reply.
    pub(crate) lists_consumer: bool,
    /// The names of the voters, in the order of their slots.
    #[cfg(feature = "tracing")]
    pub(crate) labels: Box<[(crate::ConnectionId, u32, Arc<crate::snapshot::Label>)]>,
}
