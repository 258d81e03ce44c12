//! The part of the protocol that lives in the host's shared memory. `decider.rs` has the algorithm.
//!
//! Every counter only grows. A new version of the policy is also counted as a change, so a decision
//! that began under the old version is thrown away.

use crate::decide::Changes;
use crate::standby::ConnectionId;
use crate::sync::{AtomicU64, Ordering, assert_visible_to_loom};
use crate::walsnd::PolicyVersion;

/// A few atomic counters, through which the [`Decider`](super::Decider)s of one log detect
/// concurrent changes.
///
/// It has no pointers and no destructor. Write one into shared memory before any process uses it,
/// and make a new one whenever the slots are reset.
#[derive(Debug)]
#[repr(C)]
pub struct Counters {
    pub(super) changes: Changes,
    /// Relaxed: each new version is then counted as a change, and that count orders it.
    policy_version: AtomicU64,
    /// The latest version that has been established, or 0.
    established: AtomicU64,
    /// Relaxed: it only has to give out each number once.
    connections: AtomicU64,
}

impl Counters {
    /// The policy that the host starts with is version 1.
    pub fn new() -> Self {
        assert_visible_to_loom();
        Self {
            changes: Changes::new(),
            policy_version: AtomicU64::new(1),
            established: AtomicU64::new(0),
            connections: AtomicU64::new(0),
        }
    }

    /// An id that no earlier connection has had. A process id or a slot's index would not do: both
    /// are reused.
    pub fn next_connection(&self) -> ConnectionId {
        ConnectionId(self.connections.fetch_add(1, Ordering::Relaxed) + 1)
    }

    /// Takes the old policy out of force. That policy confirms no WAL that is written after this call.
    ///
    /// Call this while still holding the lock under which the new policy was stored. Otherwise one
    /// process could be using the new policy while another still trusts its copy of the old one.
    pub fn next_policy_version(&self) -> PolicyVersion {
        let version = self.policy_version.fetch_add(1, Ordering::Relaxed) + 1;
        self.changes.add();
        PolicyVersion(version)
    }

    /// The current policy version.
    pub fn policy_version(&self) -> PolicyVersion {
        PolicyVersion(self.policy_version.load(Ordering::Relaxed))
    }

    pub(super) fn is_established(&self, version: PolicyVersion) -> bool {
        // Acquire pairs with `establish`: whoever sees this also sees that decision's watermarks.
        self.established.load(Ordering::Acquire) >= version.get()
    }

    pub(super) fn establish(&self, version: PolicyVersion) {
        if !self.is_established(version) {
            // Release pairs with `is_established`.
            self.established.fetch_max(version.get(), Ordering::Release);
        }
    }
}

impl Default for Counters {
    fn default() -> Self {
        Self::new()
    }
}
