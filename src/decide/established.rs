//! When a policy is established, so that a failover may forget the earlier ones.

use super::{Shared, View};
use crate::level::{Level, Positions};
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
    /// The oldest policy version that the host must keep. This version, or a later one, has been
    /// established.
    pub fn version(&self) -> PolicyVersion {
        self.0
    }
}

/// The end of the WAL that a policy was installed with. Only this type defines "established".
#[derive(Clone, Copy, Debug)]
pub(crate) struct Inheritance(pub(crate) Lsn);

impl Inheritance {
    /// Whether a policy is established by its own `decision`, over snapshots as they are
    /// [counted](Self::counted).
    pub(crate) fn is_covered_by(self, decision: Option<Positions>) -> bool {
        decision.is_some_and(|decision| decision.get(Level::Flush) >= self.0)
    }

    /// Whether the log was empty. A policy may then be established without any decision that could
    /// release a commit.
    pub(super) fn is_empty(self) -> bool {
        self.0 == Lsn::ZERO
    }

    /// On a log that began empty, standbys can only report a flush of 0, which makes none a
    /// candidate. There it is enough that they have replied.
    pub(super) fn counted(self, snapshot: SyncRepStandbyData) -> SyncRepStandbyData {
        if self.is_empty() && snapshot.has_replied() { snapshot.with_one_byte() } else { snapshot }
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
        for (_, snapshot) in &mut snapshots.0 {
            *snapshot = Inheritance(inherited_wal).counted(*snapshot);
        }
        policy.explain(&snapshots, inherited_wal, Level::Flush).with_primary(self.primary_name())
    }
}
