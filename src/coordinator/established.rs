//! Tells the host when it may forget earlier policies.
//!
//! Each policy records the end of WAL at which it was installed. When a scan finds that the
//! policy's own decision has reached that position, it raises a counter to the policy's version.
//! The wait here is for that counter.

use std::ops::RangeInclusive;

use super::{SyncRep, Wait};
use crate::decide::Established;
use crate::sync::Ordering;
use crate::wait::{Confirmed, Counter, WaitKind};
use crate::walsnd::PolicyVersion;

impl SyncRep {
    /// Whether the current policy is [established](Self::wait_established). Wait-free.
    #[must_use]
    pub fn is_established(&self) -> bool {
        self.shared.is_established()
    }

    /// Waits until the current policy, or one that replaces it, is *established*: its own standbys
    /// have flushed all the WAL that existed when it was installed. If the log was empty then, a
    /// reply from those standbys is enough, even one of all zeros.
    ///
    /// Watermarks survive a change of policy, so a standby that was just listed may lack commits
    /// that are confirmed. Until this wait succeeds, a failover must also take the earlier policies
    /// into account. A coordinator's first policy also begins unestablished. An empty policy is
    /// never established: the wait ends as [not required](crate::Unconfirmed::NotRequired).
    /// [`Wait::explain_establishment`] says which standbys the wait still needs.
    pub fn wait_established(&self) -> Wait<Established> {
        let version = self.shared.policy_version();
        let kind = WaitKind::Watch(Counter::Established);
        Wait::new(&self.shared.queues, kind, version.get(), Established(version))
    }

    /// The policy versions that `confirmed` may rest on: the standbys of at least one version in
    /// the range have the commit. The confirmation must come from this coordinator. Lock-free.
    ///
    /// Returns only the current version if the commit is newer than the current policy, or if that policy
    /// is [established](Self::wait_established): its standbys have then flushed all that earlier policies
    /// confirmed. Otherwise the range starts at the last established version, or at 1 if there is none.
    /// [`Confirmed`] does not carry the range, since that would slow every wait.
    pub fn confirmed_under(&self, confirmed: Confirmed) -> RangeInclusive<PolicyVersion> {
        // Read this first, so that it cannot be later than the version that we load next.
        let established = self.shared.queues.progress.get(Counter::Established);
        let installed = &self.shared.config.load().installed;
        // Relaxed: a stale value is `NOT_YET_KNOWN`, which only widens the answer.
        let is_its_own = confirmed.lsn().get() > installed.inherited_wal.load(Ordering::Relaxed);
        let oldest = if is_its_own { installed.version } else { PolicyVersion(established.max(1)) };
        oldest..=installed.version
    }
}
