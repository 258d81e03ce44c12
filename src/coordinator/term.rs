//! A coordinator that belongs to one primary's term.

use std::ops::RangeInclusive;

use super::{SyncRep, TooManySlots, Wait};
use crate::decide::Shared;
use crate::failover::{History, Term};
use crate::level::Level;
use crate::lsn::Lsn;
use crate::policy::Policy;
use crate::sync::Ordering;
use crate::wait::{Confirmed, Counter, WaitKind};
use crate::walsnd::PolicyVersion;

pub(crate) struct InTerm {
    history: History,
    policy_changes: PolicyChanges,
}

/// Who stores a new policy in the cluster record before it is put in force.
pub(crate) enum PolicyChanges {
    ByHost,
    ByPrimary { name: String },
}

impl SyncRep {
    /// Like [`named`](Self::named), for the primary of the latest term in `history`.
    ///
    /// A standby has no vote until its flush has reached the start of that term, which is the
    /// *floor*. So the WAL that the primary inherited is confirmed as a whole or not at all. With a
    /// floor of 100, two standbys at 90 confirm nothing under `ANY 2`: a node with a later term
    /// than theirs could still win a failover, and replace those bytes.
    ///
    /// This is for hosts that keep a cluster record of their own. Others get their coordinator from
    /// a [`Primary`](crate::primary::Primary).
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new).
    pub fn in_term(
        name: &str,
        history: History,
        policy: Policy,
        wal_end: Lsn,
        slots: usize,
    ) -> Result<Self, TooManySlots> {
        Ok(Self::named(name, policy, wal_end, slots)?.with_term(history, PolicyChanges::ByHost))
    }

    pub(crate) fn with_term(self, history: History, policy_changes: PolicyChanges) -> Self {
        self.shared.term.get_or_init(|| Box::new(InTerm { history, policy_changes }));
        self
    }

    /// The history of its log, if it was built [with one](Self::in_term).
    pub fn history(&self) -> Option<&History> {
        self.shared.term.get().map(|term| &term.history)
    }

    /// The term in which it gives all its confirmations, if it was built [in one](Self::in_term).
    pub fn term(&self) -> Option<Term> {
        self.history().map(History::term)
    }

    /// The versions of the policy, one of which vouches for a confirmation that this coordinator
    /// gave. Lock-free.
    ///
    /// It is just the current version if the commit was written after that was set, or once that is
    /// [established](Self::wait_established), when its own standbys have flushed all that earlier
    /// ones confirmed. Otherwise it reaches back to the last version that was established.
    /// [`Confirmed`] does not carry this itself, since every wait would have to pay for it.
    pub fn confirmed_under(&self, confirmed: Confirmed) -> RangeInclusive<PolicyVersion> {
        // Read this first, so that it cannot be later than the version that we load next.
        let established = self.shared.queues.progress.get(Counter::Established);
        let installed = &self.shared.config.load().installed;
        // Relaxed: a stale value is `NOT_YET_KNOWN`, which only widens the answer.
        let is_its_own = confirmed.lsn().get() > installed.inherited_wal.load(Ordering::Relaxed);
        let oldest = if is_its_own { installed.version } else { PolicyVersion(established.max(1)) };
        oldest..=installed.version
    }

    pub(crate) fn set_stored_policy(&self, policy: Policy) -> PolicyVersion {
        self.shared.set_policy(policy)
    }

    /// Closes it, and returns an end of WAL beyond which it has confirmed nothing, and never will.
    pub(crate) fn end_term(&self) -> Lsn {
        self.close();
        // A thread that sees a later end of WAL also sees that the coordinator is closed.
        Lsn::new(self.shared.queues.progress.latest_wal_end())
    }

    /// Waits for a watermark without counting as a commit. An empty policy does not end it, but
    /// becoming or ceasing to be empty does.
    pub(crate) fn watch(&self, lsn: Lsn, level: Level) -> Wait<()> {
        Wait::new(&self.shared.queues, WaitKind::Watch(Counter::Watermark(level)), lsn.get(), ())
    }

    /// The end of WAL, if the policy is empty. Any later policy inherits at least that much.
    #[cfg(feature = "tokio")]
    pub(crate) fn wal_end_without_policy(&self) -> Option<Lsn> {
        // Read this before the flags. If it is beyond what a new policy inherited, we then see that
        // policy's flags.
        let wal_end = self.wal_end();
        self.shared.queues.progress.flags().is_policy_empty.then_some(wal_end)
    }

    /// Returns once it is closed.
    #[cfg(feature = "tokio")]
    pub(crate) async fn closed(&self) {
        while !self.is_closed() {
            // No watermark gets this far, and few other waits share this level's queue.
            let _ = self.watch(Lsn::MAX, Level::Apply).await;
        }
    }
}

impl Shared {
    pub(crate) fn floor(&self) -> Lsn {
        self.term.get().map_or(Lsn::ZERO, |term| term.history.start())
    }

    pub(crate) fn needs_stored_policies(&self) -> bool {
        self.primary_name().is_some()
    }

    /// The name of this node, if a [`Primary`](crate::primary::Primary) owns the coordinator. A
    /// policy may list it, but it is not a standby that is missing.
    pub(crate) fn primary_name(&self) -> Option<&str> {
        match &self.term.get()?.policy_changes {
            PolicyChanges::ByPrimary { name } => Some(name),
            PolicyChanges::ByHost => None,
        }
    }
}
