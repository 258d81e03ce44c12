//! When a policy is established, so that a failover may forget the earlier ones.

use super::{Shared, View};
use crate::level::Level;
use crate::lsn::Lsn;
use crate::policy::Explanation;
use crate::snapshot::SyncRepStandbyData;
use crate::wait::Counter;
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
pub struct Established(pub(crate) PolicyVersion);

impl Established {
    /// The oldest policy that the host must keep: it, or a later one, has been established.
    pub fn version(&self) -> PolicyVersion {
        self.0
    }
}

impl Shared {
    /// Whether the current policy has by itself confirmed all the WAL that it inherited.
    #[inline]
    pub(crate) fn is_established(&self) -> bool {
        let current = self.policy_version();
        self.queues.progress.get(Counter::Established) >= current.get()
    }

    /// Why the current policy is not established. The watermarks have no part in this, since
    /// earlier policies may have raised them.
    pub(crate) fn explain_establishment(&self) -> Explanation {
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
