//! What an operator sees of a cluster. The primary works it out, and sends it to its standbys.

#[cfg(feature = "prometheus")]
mod metrics;
mod table;

use std::sync::Arc;
use std::time::Duration;

use super::failover::Term;
use super::failover::codec::{enumeration, fields};
use crate::lsn::Lsn;
use crate::policy::Policy;

/// A cluster, as one of its nodes sees it. It displays as a table.
///
/// A standby shows what the primary has told it, which is at most about one
/// [`failover_timeout`](crate::driver::Config::failover_timeout) old. A node that hears no primary
/// shows [`Condition::NoPrimary`], and no nodes.
#[derive(Clone, Debug)]
pub struct ClusterStatus {
    pub(super) cluster: String,
    pub(super) node: String,
    pub(super) term: Term,
    pub(super) primary: Option<String>,
    pub(super) is_store_reachable: bool,
    pub(super) unreachable: Option<String>,
    /// Why this node last failed to follow, and to take over.
    pub(super) trouble: Option<String>,
    pub(super) overview: Option<Arc<Overview>>,
}

/// The part of the status that only the primary knows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Overview {
    pub(super) condition: Condition,
    pub(super) why_commits_wait: Option<String>,
    pub(super) policy: Policy,
    pub(super) has_fallen_back: bool,
    pub(super) confirmed: Lsn,
    pub(super) survivable_losses: u64,
    /// The primary comes first.
    pub(super) nodes: Vec<NodeStatus>,
}

fields!(Overview {
    condition,
    why_commits_wait,
    policy,
    has_fallen_back,
    confirmed,
    survivable_losses,
    nodes
});

enumeration! {
    /// Whether a cluster takes commits, and if not, why.
    pub enum Condition {
        /// Commits are being accepted.
        Committing = "committing",
        /// This node hears no primary.
        NoPrimary = "no_primary",
        /// Too few standbys answer to meet the policy in force.
        NoQuorum = "no_quorum",
        /// Enough standbys answer, but they have confirmed nothing for a whole failover timeout.
        StandbysBehind = "standbys_behind",
        /// The primary's disk has not answered for a whole failover timeout.
        DiskStalled = "disk_stalled",
        /// The primary's state machine has not answered for a whole failover timeout, or is too far behind.
        MachineStalled = "machine_stalled",
        /// The primary is handing over to another node.
        HandingOver = "handing_over",
        /// This node hears a primary but has had no status from it, for example while being seeded.
        Unknown = "unknown",
    }
}

enumeration! {
    /// What a node is to its primary.
    pub enum NodeRole {
        /// It is the primary.
        Primary = "primary",
        /// It answers, and has caught up.
        Standby = "standby",
        /// It answers, but a failover cannot count on it yet.
        CatchingUp = "catching_up",
        /// It is being sent a base.
        Seeding = "seeding",
        /// It is not connected, or does not answer.
        Absent = "absent",
    }
}

/// One node, as its primary sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeStatus {
    pub(super) name: String,
    pub(super) role: NodeRole,
    pub(super) lag_bytes: Option<u64>,
    pub(super) lag_micros: Option<u64>,
    pub(super) apply_lag_bytes: Option<u64>,
}

fields!(NodeStatus { name, role, lag_bytes, lag_micros, apply_lag_bytes });

impl ClusterStatus {
    /// The cluster's name.
    pub fn cluster(&self) -> &str {
        &self.cluster
    }

    /// The node whose view this is, in ASCII lower case, as are the other names here.
    pub fn node(&self) -> &str {
        &self.node
    }

    /// The term that this node has promised.
    pub fn term(&self) -> Term {
        self.term
    }

    /// Who leads, if this node hears a primary or is one.
    pub fn primary(&self) -> Option<&str> {
        self.primary.as_deref()
    }

    /// Whether the cluster takes commits, and if not, why.
    pub fn condition(&self) -> Condition {
        match (&self.overview, &self.primary) {
            (Some(overview), _) => overview.condition,
            (None, Some(_)) => Condition::Unknown,
            (None, None) => Condition::NoPrimary,
        }
    }

    /// If commits are blocked, the cause in words, such as which standbys are missing or why no failover
    /// can proceed.
    pub fn why_commits_wait(&self) -> Option<&str> {
        match &self.overview {
            Some(overview) => overview.why_commits_wait.as_deref(),
            None if self.primary.is_some() => None,
            None => Some(self.trouble.as_deref().unwrap_or("this node hears no primary")),
        }
    }

    /// The policy in force, if there is a primary.
    pub fn policy(&self) -> Option<&Policy> {
        self.overview.as_ref().map(|overview| &overview.policy)
    }

    /// Whether the policy in force is a fallback.
    pub fn has_fallen_back(&self) -> bool {
        self.overview.as_ref().is_some_and(|overview| overview.has_fallen_back)
    }

    /// How far the primary's log is confirmed.
    pub fn confirmed(&self) -> Option<Lsn> {
        self.overview.as_ref().map(|overview| overview.confirmed)
    }

    /// The largest `n` such that the cluster survives losing any `n` more nodes at once: it loses no
    /// commit, and goes on committing, if need be after a failover or a fallback.
    ///
    /// It is 0 while the primary cannot reach the store. In a cluster of more than ten nodes it may be
    /// too low, since not every combination is tried.
    pub fn survivable_losses(&self) -> u64 {
        self.overview.as_ref().map_or(0, |overview| overview.survivable_losses)
    }

    /// On a standby with automatic failover: why it cannot dial a node that the primary hears. The standby
    /// test-dials each such node once per [timeout](crate::driver::Config::timeout), and after a failure
    /// once per failover timeout. While a dial fails, [`survivable_losses`](Self::survivable_losses) does
    /// not count on this standby in a failover.
    pub fn why_peer_is_unreachable(&self) -> Option<&str> {
        self.unreachable.as_deref()
    }

    /// Whether this node's last call to the store found the cluster record there.
    pub fn is_store_reachable(&self) -> bool {
        self.is_store_reachable
    }

    /// The primary, then each node that is connected or that a policy lists, sorted by name. At most 1,024
    /// nodes.
    pub fn nodes(&self) -> &[NodeStatus] {
        self.overview.as_ref().map_or(&[], |overview| &overview.nodes)
    }
}

impl NodeStatus {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it leads, follows, or is away.
    pub fn role(&self) -> NodeRole {
        self.role
    }

    /// How much of the primary's WAL the node has not synced. For a standby, all three lags are `None`
    /// unless it is connected and streaming.
    pub fn lag_bytes(&self) -> Option<u64> {
        self.lag_bytes
    }

    /// The age of the oldest WAL that the standby has not synced. It keeps growing while the standby hangs.
    /// Always `None` for the primary.
    pub fn lag(&self) -> Option<Duration> {
        self.lag_micros.map(Duration::from_micros)
    }

    /// How much confirmed WAL it has not applied.
    pub fn apply_lag_bytes(&self) -> Option<u64> {
        self.apply_lag_bytes
    }
}
