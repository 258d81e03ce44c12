//! What the handles of one coordinator share, and the events that are not replies.

use std::sync::{Arc, Weak};

use crate::changes::Changes;
use crate::level::Level;
use crate::lsn::Lsn;
use crate::policy::{Explanation, Policy};
use crate::snapshot::Snapshots;
use crate::sync::{AtomicU64, Mutex, Ordering, Published};
use crate::wait::{Gate, Mark, Marks, Queue};
use crate::walsnd::{Installed, PolicyVersion, Registry, Roster, WalSndArray};

/// Locks are taken in one order: the registry, then one slot at a time.
pub(super) struct Shared {
    /// What the host calls this log, if anything.
    pub(super) name: Option<Box<str>>,
    pub(super) queue: Queue,
    pub(super) slots: WalSndArray,
    /// Replaced only under the registry's mutex. A new policy is in force from that moment.
    pub(super) roster: Published<Roster>,
    pub(super) changes: Changes,
    /// That of the roster, or of the one about to replace it, to be read without pinning an epoch.
    policy_version: AtomicU64,
    /// It also keeps changes of the gate from overlapping.
    pub(super) registry: Mutex<Registry>,
    #[cfg(feature = "tracing")]
    pub(super) reported: Published<super::events::Picture>,
    /// Set before the coordinator is handed out, if it belongs to a term.
    #[cfg(feature = "failover")]
    pub(super) term: std::sync::OnceLock<Box<super::term::InTerm>>,
}

/// The policy and every connection, listed or not. Questions from the host are answered from this.
pub(super) struct View {
    pub(super) policy: Policy,
    /// The end of the WAL when the policy was installed.
    pub(super) inherited_wal: Lsn,
    pub(super) snapshots: Snapshots,
}

impl View {
    pub(super) fn of(registry: &Registry, slots: &WalSndArray) -> Self {
        let installed = registry.installed();
        Self {
            policy: installed.policy.clone(),
            // Relaxed: it was stored under the registry's mutex, which the caller holds.
            inherited_wal: Lsn::new(installed.inherited_wal.load(Ordering::Relaxed)),
            snapshots: registry.snapshots(slots),
        }
    }
}

impl Shared {
    pub(super) fn new(name: &str, policy: Policy, wal_end: Lsn, slots: usize) -> Arc<Self> {
        let marks = Marks::new(policy.is_empty(), wal_end.get());
        let version = PolicyVersion(1);
        let registry = Registry::new(Installed::new(policy, version, wal_end.get()));
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            name: (!name.is_empty()).then(|| name.into()),
            queue: Queue::new(marks, this.clone()),
            slots: WalSndArray::new(slots),
            roster: Published::new(registry.roster()),
            changes: Changes::new(),
            policy_version: AtomicU64::new(version.get()),
            registry: Mutex::new(registry),
            #[cfg(feature = "tracing")]
            reported: Published::new(Arc::default()),
            #[cfg(feature = "failover")]
            term: std::sync::OnceLock::new(),
        })
    }

    #[inline]
    pub(super) fn policy_version(&self) -> PolicyVersion {
        // Relaxed: it guards no data, and the slots' mutexes order it for replies.
        PolicyVersion(self.policy_version.load(Ordering::Relaxed))
    }

    pub(super) fn set_policy(&self, policy: Policy) -> PolicyVersion {
        let marks = &self.queue.marks;
        let mut registry = self.registry.lock();
        let (before, is_policy_empty) = (marks.gate(), policy.is_empty());
        let gate = Gate { is_policy_empty, ..before };
        let version = PolicyVersion(registry.installed().version.get() + 1);
        registry.install(Installed::new(policy, version, u64::MAX));
        let roster = registry.roster();

        // First, so that the new policy cannot be taken for established on the old one's account.
        self.policy_version.store(version.get(), Ordering::Relaxed);
        // In this order, "not required" is never the answer while a real policy can be read.
        if gate != before && !is_policy_empty {
            marks.set_gate(gate);
        }
        self.roster.replace(roster);
        if gate != before && is_policy_empty {
            marks.set_gate(gate);
        }
        // Whoever sees WAL beyond this also sees the new roster, so no old policy can confirm it.
        registry.installed().inherited_wal.store(marks.latest_wal_end(), Ordering::Relaxed);
        let counted = marks.count_quorum_event();
        // Under the mutex, so that no policy is replaced before it has had its decision.
        let raised = self.decide_after_change();
        drop(registry);

        if gate != before {
            self.queue.release_ended_eras();
        }
        self.queue.release(raised | counted);
        self.report_changes();
        version
    }

    pub(super) fn disconnect(&self, slot: u32) {
        let mut registry = self.registry.lock();
        let was_listed = registry.lists(slot);
        registry.remove(&self.slots, slot);
        let mut raised = self.queue.marks.count_quorum_event();
        if was_listed {
            self.roster.replace(registry.roster());
            raised = raised | self.decide_after_change();
        }
        drop(registry);
        self.queue.release(raised);
        if was_listed {
            self.report_changes();
        }
    }

    pub(super) fn close(&self) {
        let (registry, marks) = (self.registry.lock(), &self.queue.marks);
        let gate = marks.gate();
        if !gate.is_closed {
            marks.set_gate(Gate { is_closed: true, ..gate });
            drop(registry);
            self.queue.release_ended_eras();
        }
    }

    #[cfg(not(feature = "failover"))]
    pub(super) fn floor(&self) -> Lsn {
        Lsn::ZERO
    }

    #[cfg(not(feature = "tracing"))]
    pub(super) fn report_changes(&self) {}

    pub(super) fn view(&self) -> View {
        View::of(&self.registry.lock(), &self.slots)
    }

    pub(super) fn explain(&self, lsn: Lsn, level: Level) -> Explanation {
        let View { policy, snapshots, .. } = self.view();
        let marks = &self.queue.marks;
        let wal_end = Lsn::new(marks.get(Mark::WalEnd));
        if marks.watermarks().get(level) >= lsn {
            Explanation::Met
        } else if marks.gate().is_closed {
            Explanation::Closed
        } else if wal_end < lsn && !policy.is_empty() {
            Explanation::WalEndsAt(wal_end)
        } else {
            policy.explain(&snapshots, lsn, level)
        }
    }
}
