//! What a host's questions are answered from.

use crate::policy::Policy;
use crate::snapshot::Snapshots;
use crate::walsnd::PolicyVersion;

/// The policy in force, and a snapshot of every connection.
///
/// Give the snapshots to [`Policy::roles`], [`Policy::explain`] or [`Policy::lint_against`].
#[derive(Clone, Debug)]
pub struct View {
    pub(super) policy: Policy,
    pub(super) policy_version: PolicyVersion,
    pub(super) is_established: bool,
    pub(super) snapshots: Snapshots,
}

impl View {
    /// The policy that was in force while the snapshots were taken.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// That policy's version.
    pub fn policy_version(&self) -> PolicyVersion {
        self.policy_version
    }

    /// Whether that policy's own standbys have flushed all that earlier policies may have
    /// confirmed.
    ///
    /// This can become true a few replies later than [in a coordinator], but never earlier. Each
    /// process requires the standbys to flush the WAL that existed at its own first decision under
    /// the policy, which may be more than existed when the policy was set. On an empty log, replies
    /// of all zeros are not enough here.
    ///
    /// [in a coordinator]: crate::SyncRep::wait_established
    pub fn is_established(&self) -> bool {
        self.is_established
    }

    /// Every connection, listed or not, in the order of the slots.
    pub fn snapshots(&self) -> &Snapshots {
        &self.snapshots
    }
}
