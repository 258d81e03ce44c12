//! What the handles of one coordinator share, and the events that are not replies.

use std::sync::Arc;

use crate::level::Level;
use crate::lsn::Lsn;
use crate::policy::{Explanation, Policy};
use crate::sync::{AtomicU64, Mutex, Ordering, Published};
use crate::wait::{Mark, Marks, Queue};
use crate::walsnd::{PolicyVersion, Registry, Roster, Term, WalSndArray};

/// Locks are taken in one order: the registry, then one slot at a time.
#[derive(Debug)]
pub(super) struct Shared {
    pub(super) queue: Queue,
    pub(super) slots: WalSndArray,
    /// Replaced only under the registry's mutex.
    pub(super) roster: Published<Arc<Roster>>,
    /// The roster's serial and version again, to be read without pinning an epoch.
    roster_serial: AtomicU64,
    policy_version: AtomicU64,
    pub(super) registry: Mutex<Registry>,
    #[cfg(feature = "tracing")]
    pub(super) reporter: super::events::Reporter,
}

impl Shared {
    pub(super) fn new(policy: Policy, wal_end: Lsn, slots: usize) -> Self {
        let marks = Marks::new(policy.is_empty(), wal_end.get());
        let version = PolicyVersion(1);
        let mut registry = Registry::new(Term::new(policy, version, wal_end.get()));
        let roster = registry.next_roster();
        Self {
            queue: Queue::new(marks),
            slots: WalSndArray::new(slots),
            roster_serial: AtomicU64::new(roster.serial),
            roster: Published::new(roster),
            policy_version: AtomicU64::new(version.get()),
            registry: Mutex::new(registry),
            #[cfg(feature = "tracing")]
            reporter: super::events::Reporter::new(),
        }
    }

    #[inline]
    pub(super) fn roster_serial(&self) -> u64 {
        // Acquire pairs with `publish_roster`: the published roster is then at least this new.
        self.roster_serial.load(Ordering::Acquire)
    }

    pub(super) fn publish_roster(&self, registry: &mut Registry) -> Arc<Roster> {
        let roster = registry.next_roster();
        self.roster.replace(Arc::clone(&roster));
        // Release pairs with `roster_serial`.
        self.roster_serial.store(roster.serial, Ordering::Release);
        roster
    }

    #[inline]
    pub(super) fn policy_version(&self) -> PolicyVersion {
        // Relaxed: it guards no data. The slots' mutexes and the end of WAL order it for decisions.
        PolicyVersion(self.policy_version.load(Ordering::Relaxed))
    }

    /// Whether the current policy has by itself confirmed all the WAL that it inherited.
    #[inline]
    pub(super) fn is_established(&self) -> bool {
        let current = self.policy_version();
        self.queue.marks.get(Mark::Established) >= current.get()
    }

    pub(super) fn set_policy(&self, policy: Policy) -> PolicyVersion {
        let marks = &self.queue.marks;
        let mut registry = self.registry.lock();
        let (was_empty, is_empty) = (registry.term().policy.is_empty(), policy.is_empty());
        let version = PolicyVersion(registry.term().version.get() + 1);
        registry.set_term(Term::new(policy, version, u64::MAX));

        // First, so that the old policy is out of force before the new one can be read.
        self.policy_version.store(version.get(), Ordering::Relaxed);
        // In this order, "not required" is never the answer while a real policy can be read.
        if was_empty && !is_empty {
            marks.toggle_policy_empty();
        }
        let roster = self.publish_roster(&mut registry);
        if is_empty && !was_empty {
            marks.toggle_policy_empty();
        }

        // Whoever sees WAL beyond this also sees the new version, so no old policy can confirm it.
        let inherited = marks.latest(Mark::WalEnd);
        roster.term.inherited_wal.store(inherited, Ordering::Relaxed);

        let raised = self.decide(&roster);
        drop(registry);
        if raised || was_empty != is_empty {
            self.queue.release();
        }
        self.report_changes();
        version
    }

    /// Applies a change to the connection in `slot`, and decides again if that can matter.
    pub(super) fn change_connection(&self, slot: u32, change: impl FnOnce(&mut Registry)) {
        let mut registry = self.registry.lock();
        let listed = registry.lists(slot);
        change(&mut registry);
        if !listed {
            return;
        }
        let roster = self.publish_roster(&mut registry);
        let raised = self.decide(&roster);
        drop(registry);
        if raised {
            self.queue.release();
        }
        self.report_changes();
    }

    #[cfg(not(feature = "tracing"))]
    pub(super) fn report_changes(&self) {}

    pub(super) fn explain(&self, lsn: Lsn, level: Level) -> Explanation {
        let registry = self.registry.lock();
        let (policy, snapshots) = (registry.term().policy.clone(), registry.snapshots(&self.slots));
        drop(registry);
        let marks = &self.queue.marks;
        let wal_end = Lsn::new(marks.get(Mark::WalEnd));
        if marks.watermarks().get(level) >= lsn {
            Explanation::Met
        } else if marks.gate().is_closed() {
            Explanation::Closed
        } else if wal_end < lsn && !policy.is_empty() {
            Explanation::WalEndsAt(wal_end)
        } else {
            policy.explain(&snapshots, lsn, level)
        }
    }

    pub(super) fn close(&self) {
        self.queue.marks.close();
        self.queue.release();
    }
}
