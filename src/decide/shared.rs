//! The state that all handles of one coordinator share, and the events that are not replies.
//!
//! A new policy, a disconnect and `close` all take the same steps:
//!
//! 1. Lock the registry, and change it.
//! 2. Publish the result: a new voting configuration, new flags, or both.
//! 3. Decide again, still under the lock. `close` has nothing to decide.
//! 4. Unlock, and only then wake the waiters.
//!
//! # Invariants
//!
//! - The voting configuration and the flags change only under the registry's mutex.
//! - Locks are taken in one order: the registry, and then one slot at a time.
//! - A wait never ends as "not required" if it began while a non-empty policy could be read, unless
//!   the policy is emptied afterwards.

use std::any::Any;
use std::sync::{Arc, Weak};

#[cfg(feature = "tracing")]
use super::events::{EventLog, LoggedState};
use super::{Changes, View};
use crate::level::Level;
use crate::lsn::Lsn;
use crate::policy::{Explanation, Policy};
use crate::sync::{AtomicU64, Mutex, Ordering, Published};
use crate::wait::{Counter, Flags, Progress, WaitQueues};
use crate::walsnd::{InstalledPolicy, PolicyVersion, Registry, VotingConfig, WalSndArray};

pub(crate) struct Shared {
    /// What the host calls this log, if anything.
    pub(crate) name: Option<Box<str>>,
    pub(crate) queues: WaitQueues,
    pub(crate) slots: WalSndArray,
    /// A new policy is in force from the moment that this is replaced.
    pub(crate) config: Published<VotingConfig>,
    pub(crate) changes: Changes,
    /// The version in `config`, or the one that is about to replace it. Reading this needs no
    /// pinned epoch.
    policy_version: AtomicU64,
    pub(crate) registry: Mutex<Registry>,
    #[cfg(feature = "tracing")]
    events: EventLog,
    pub(crate) succession: Option<Box<Succession>>,
}

/// What the coordinator of a primary that has taken over from another must know.
pub(crate) struct Succession {
    /// A standby has no vote until its flush has reached this position.
    pub(crate) floor: Lsn,
    /// The primary's own name. A policy may list it, but it is not a standby that is missing.
    pub(crate) primary: Option<String>,
    /// Whatever else the maker of the coordinator keeps with it.
    pub(crate) attachment: Box<dyn Any + Send + Sync>,
}

impl Shared {
    pub(crate) fn new(
        name: &str,
        policy: Policy,
        wal_end: Lsn,
        slots: usize,
        succession: Option<Succession>,
    ) -> Arc<Self> {
        let flags = Flags { is_closed: false, is_policy_empty: policy.is_empty() };
        let progress = Progress::new(flags, wal_end.get());
        let version = PolicyVersion(1);
        let registry = Registry::new(InstalledPolicy::new(policy, version, wal_end.get()), wal_end);
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            name: (!name.is_empty()).then(|| name.into()),
            queues: WaitQueues::new(progress, this.clone()),
            slots: WalSndArray::new(slots),
            config: Published::new(registry.config()),
            changes: Changes::new(),
            policy_version: AtomicU64::new(version.get()),
            registry: Mutex::new(registry),
            #[cfg(feature = "tracing")]
            events: EventLog::new(),
            succession: succession.map(Box::new),
        })
    }

    #[inline]
    pub(crate) fn policy_version(&self) -> PolicyVersion {
        // Relaxed: it guards no data, and the slots' mutexes order it for replies.
        PolicyVersion(self.policy_version.load(Ordering::Relaxed))
    }

    pub(crate) fn set_policy(&self, policy: Policy) -> PolicyVersion {
        let progress = &self.queues.progress;
        let mut registry = self.registry.lock();
        let (before, is_policy_empty) = (progress.flags(), policy.is_empty());
        let flags = Flags { is_policy_empty, ..before };
        let version = PolicyVersion(registry.installed().version.get() + 1);
        registry.install(InstalledPolicy::new(policy, version, InstalledPolicy::NOT_YET_KNOWN));
        let config = registry.config();

        // Store the version first. Otherwise the new policy could be read while `is_established`
        // still answers for the old one.
        self.policy_version.store(version.get(), Ordering::Relaxed);
        // Clear the "empty" flag before a real policy is published, and set it only after an empty
        // one is. So no wait ends as "not required" while a real policy can be read.
        if flags != before && !is_policy_empty {
            progress.set_flags(flags);
        }
        self.config.replace(config);
        if flags != before && is_policy_empty {
            progress.set_flags(flags);
        }
        // A thread that sees a later end of WAL also sees the new configuration. So no earlier
        // policy can confirm WAL beyond this.
        registry.installed().inherited_wal.store(progress.latest_wal_end(), Ordering::Relaxed);
        let counted = progress.count_quorum_event();
        // Decide under the mutex. Otherwise a later policy could replace this one first, and
        // commits that this one should have released would go on waiting.
        let raised = self.decide_after_change();
        drop(registry);

        if flags != before {
            self.queues.release_ended_generations();
        }
        self.queues.release(raised | counted);
        self.log_transitions();
        version
    }

    pub(crate) fn advance_durable_end(&self, lsn: Lsn) {
        let progress = &self.queues.progress;
        let published = progress.raise_wal_end(lsn.get());
        let decided =
            progress.raise_cap(lsn.get()).map(|raised| raised | self.decide_after_change());
        self.queues.release(decided.map_or(published, |decided| decided | published));
    }

    pub(crate) fn disconnect(&self, slot: u32) {
        let mut registry = self.registry.lock();
        let was_listed = registry.lists(slot);
        registry.remove(&self.slots, slot);
        let mut raised = self.queues.progress.count_quorum_event();
        if was_listed {
            self.config.replace(registry.config());
            raised = raised | self.decide_after_change();
        }
        drop(registry);
        self.queues.release(raised);
        if was_listed {
            self.log_transitions();
        }
    }

    pub(crate) fn close(&self) {
        let (registry, progress) = (self.registry.lock(), &self.queues.progress);
        let flags = progress.flags();
        if !flags.is_closed {
            progress.set_flags(Flags { is_closed: true, ..flags });
            drop(registry);
            self.queues.release_ended_generations();
        }
    }

    pub(super) fn floor(&self) -> Lsn {
        self.succession.as_ref().map_or(Lsn::ZERO, |succession| succession.floor)
    }

    pub(crate) fn primary_name(&self) -> Option<&str> {
        self.succession.as_ref()?.primary.as_deref()
    }

    /// Call this, holding no lock, after the candidates or the policy have changed.
    #[cold]
    pub(super) fn log_transitions(&self) {
        #[cfg(feature = "tracing")]
        self.events
            .catch_up(self.name.as_deref(), || LoggedState::of(&self.config.load(), &self.slots));
    }

    pub(crate) fn view(&self) -> View {
        View::of(&self.registry.lock(), &self.slots)
    }

    pub(crate) fn explain(&self, lsn: Lsn, level: Level) -> Explanation {
        let View { policy, snapshots, .. } = self.view();
        let progress = &self.queues.progress;
        let wal_end = Lsn::new(progress.get(Counter::WalEnd));
        if progress.watermarks().get(level) >= lsn {
            Explanation::Met
        } else if progress.flags().is_closed {
            Explanation::Closed
        } else if wal_end < lsn && !policy.is_empty() {
            Explanation::WalEndsAt(wal_end)
        } else {
            let durable_end = Lsn::new(progress.get(Counter::DurableEnd));
            match policy.explain(&snapshots, lsn, level) {
                Explanation::Met | Explanation::NotRequired
                    if progress.is_capped_below(lsn.get()) =>
                {
                    Explanation::SyncedUpTo(durable_end)
                }
                explanation => explanation.with_primary(self.primary_name()),
            }
        }
    }
}
