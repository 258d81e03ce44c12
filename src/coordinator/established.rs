//! Tells the host when it may forget earlier policies.
//!
//! Each policy records the end of WAL at which it was installed. When a scan finds that the
//! policy's own decision has reached that position, it raises a counter to the policy's version.
//! The wait here is for that counter.

use super::{SyncRep, Wait};
use crate::decide::Established;
use crate::wait::{Counter, WaitKind};

impl SyncRep {
    /// Whether the current policy is [established](Self::wait_established). Wait-free.
    #[must_use]
    pub fn is_established(&self) -> bool {
        self.shared.is_established()
    }

    /// Waits until the current policy, or one that replaces it, is *established*: its own standbys
    /// have flushed all the WAL that existed when it was installed. If there was none, it is enough
    /// that they have replied, even with zeros.
    ///
    /// Watermarks survive a change of policy, so a standby that was just listed may lack commits
    /// that are confirmed. Until this wait succeeds, a failover must also reckon with the earlier
    /// policies. The policy that a coordinator is built with begins unestablished, and an empty
    /// one never gets there: the wait ends as [not required](crate::Unconfirmed::NotRequired).
    /// [`Wait::explain_establishment`] says which standbys are holding it up.
    pub fn wait_established(&self) -> Wait<Established> {
        let version = self.shared.policy_version();
        let kind = WaitKind::Watch(Counter::Established);
        Wait::new(&self.shared.queues, kind, version.get(), Established(version))
    }
}
