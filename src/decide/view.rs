//! A copy of the whole coordinator, for questions. No release is decided from it.

use crate::lsn::Lsn;
use crate::policy::Policy;
use crate::snapshot::Snapshots;
use crate::sync::Ordering;
use crate::walsnd::{Registry, WalSndArray};

/// The policy and every connection, listed or not. Questions from the host are answered from this.
pub(crate) struct View {
    pub(crate) policy: Policy,
    /// The end of the WAL when the policy was installed.
    pub(crate) inherited_wal: Lsn,
    pub(crate) snapshots: Snapshots,
}

impl View {
    pub(crate) fn of(registry: &Registry, slots: &WalSndArray) -> Self {
        let installed = registry.installed();
        Self {
            policy: installed.policy.clone(),
            // Relaxed: it was stored under the registry's mutex, which the caller holds.
            inherited_wal: Lsn::new(installed.inherited_wal.load(Ordering::Relaxed)),
            snapshots: registry.snapshots(slots),
        }
    }
}
