//! Tells the host when it may forget earlier policies.
//!
//! Each policy records the end of WAL at which it was installed. When a scan finds that the
//! policy's own decision has reached that position, it raises a counter to the policy's version.
//! The wait here is for that counter.

use super::shared::View;
use super::{Shared, SyncRep, Wait};
use crate::level::Level;
use crate::lsn::Lsn;
use crate::policy::Explanation;
use crate::snapshot::SyncRepStandbyData;
use crate::wait::{Counter, WaitKind};
use crate::walsnd::PolicyVersion;

/// Proof that the policies before a version no longer matter to a failover.
///
/// ```
/// # use syncrep::{Lsn, Positions, Standby, SyncRep};
/// let rep = SyncRep::new("a".parse()?, Lsn::new(500), 4)?;
/// let version = rep.set_policy("b".parse()?);
///
/// let mut b = rep.register(Standby::new("b"))?;
/// b.reply(Positions::all(Lsn::new(400)))?;
/// assert!(!rep.is_established(), "a may have confirmed up to 500");
/// b.reply(Positions::all(Lsn::new(500)))?;
/// assert_eq!(rep.wait_established().block()?.version(), version);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Established(PolicyVersion);

impl Established {
    /// The oldest policy that the host must keep: it, or a later one, has been established.
    pub fn version(&self) -> PolicyVersion {
        self.0
    }
}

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

impl Shared {
    /// Whether the current policy has by itself confirmed all the WAL that it inherited.
    #[inline]
    pub(super) fn is_established(&self) -> bool {
        let current = self.policy_version();
        self.queues.progress.get(Counter::Established) >= current.get()
    }

    /// Why the current policy is not established. The watermarks have no part in this, since
    /// earlier policies may have raised them.
    pub(super) fn explain_establishment(&self) -> Explanation {
        let View { policy, inherited_wal, mut snapshots } = self.view();
        if self.queues.progress.flags().is_closed {
            return Explanation::Closed;
        }
        if inherited_wal == Lsn::ZERO {
            snapshots.assume_flush_of(SyncRepStandbyData::has_replied);
        }
        policy.explain(&snapshots, inherited_wal, Level::Flush).with_primary(self.primary_name())
    }
}
