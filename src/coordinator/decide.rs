//! From an event to new watermarks. Every watermark comes from a *scan*:
//!
//! 1. **Store.** The event is written to its slot, or to the roster, before anything is read.
//! 2. **Copy** the roster's slots into snapshots, each under its own mutex.
//! 3. **Tally** the snapshots under the roster's policy.
//! 4. **Validate** that nothing was changed meanwhile, except by positions that rose.
//! 5. **Raise** the watermarks, and release their waiters.
//!
//! # Why no decision is too high
//!
//! The slots are copied one after another, so the snapshots are of different moments. That is
//! harmless while positions only rise: each copy is then at most what its slot holds at step 4, and
//! lower votes give a lower decision. Anything else is a *change*: a standby becomes or stops being
//! a candidate, a position falls, or the policy is replaced. Under `FIRST 1 (a, b)`, a scan might
//! find `a` absent, and copy `b` only after `a` has arrived at 20 and `b` has gone on to 100. So
//! every change is counted after it is stored, and a scan is used only if the count stood still.
//! A change that is stored but not yet counted has not returned, so it may be taken to come on
//! either side of the scan.
//!
//! # Why no event is missed
//!
//! Of two events that race, each stores before it copies, so the slots' mutexes make at least one
//! see both. A scan that fails step 4 is made again, until it or a later one succeeds.

use std::sync::Arc;

use super::Shared;
use super::roster_cache::RosterCache;
use super::spare_tally;
use crate::level::{Level, Positions};
use crate::lsn::Lsn;
use crate::policy::{NeedsTally, Voter, lowest_of_enough};
use crate::snapshot::SyncRepStandbyData;
use crate::sync::{AtomicU64, Ordering};
use crate::wait::MarkSet;
use crate::walsnd::{Roster, WalSndArray};

#[derive(Debug)]
pub(super) struct Changes {
    /// How many there have been.
    counted: AtomicU64,
    /// How many of them a full scan has decided on.
    decided: AtomicU64,
}

impl Changes {
    pub(super) fn new() -> Self {
        Self { counted: AtomicU64::new(0), decided: AtomicU64::new(0) }
    }

    #[inline]
    pub(super) fn count(&self) -> u64 {
        // Acquire pairs with `decide_after_change`: a scan sees every change that this counts.
        self.counted.load(Ordering::Acquire)
    }
}

/// What a scan is based on. The count must be read first, so that the roster is at least as new.
#[derive(Clone, Copy)]
pub(super) struct Basis<'a> {
    pub(super) changes: u64,
    pub(super) roster: &'a Arc<Roster>,
}

/// Something was changed during a scan, which has therefore raised nothing.
pub(super) struct Overtaken;

impl Shared {
    /// All five steps, for a reply. `me` is what the sender's slot holds.
    #[inline(always)]
    pub(super) fn reply(
        &self,
        me: &mut SyncRepStandbyData,
        positions: Positions,
        cache: &mut RosterCache,
    ) {
        if !me.is_candidate() || me.positions.level_beyond(&positions).is_some() {
            return self.unusual_reply(me, Level::ALL.map(|level| positions.get(level)), cache);
        }
        me.positions = positions;
        self.slots.store_positions(me.slot, positions);
        let by_hints = self.try_decide_by_hints(me, cache);
        self.queue.release(by_hints.unwrap_or_else(|| self.decide_after_reply(me, cache)));
    }

    #[inline(never)]
    fn unusual_reply(
        &self,
        me: &mut SyncRepStandbyData,
        [w, f, a]: [Lsn; 3],
        cache: &mut RosterCache,
    ) {
        let positions = Positions::new(w, f, a);
        self.update(me, SyncRepStandbyData { positions, has_replied: true, ..*me }, cache);
    }

    /// All five steps, for anything else that a sender does to its slot.
    pub(super) fn update(
        &self,
        me: &mut SyncRepStandbyData,
        new: SyncRepStandbyData,
        cache: &mut RosterCache,
    ) {
        let before = std::mem::replace(me, new);
        self.slots.store(me);
        let is_change = before.is_candidate()
            || before.disqualification() != me.disqualification()
            || before.has_replied != me.has_replied;
        // A policy that lists us later scans our slot itself.
        if is_change && cache.with_current(&self.roster, me.connection, |_| ()).is_some() {
            self.queue.release(self.decide_after_change());
            self.report_changes();
        }
    }

    #[inline(never)]
    fn decide_after_reply(&self, me: &SyncRepStandbyData, cache: &mut RosterCache) -> MarkSet {
        let changes = self.changes.count();
        let decide = |roster: &_| self.try_decide_in_full(Basis { changes, roster }, Some(me));
        match cache.with_current(&self.roster, me.connection, decide) {
            Some(Ok(raised)) => raised,
            Some(Err(Overtaken)) => self.decide_until_valid(changes),
            None => MarkSet::NONE,
        }
    }

    /// Counts a change that has been stored, and decides. The caller must release what is returned.
    pub(super) fn decide_after_change(&self) -> MarkSet {
        // Release pairs with `Changes::count`. Acquire pairs with earlier changes, for our own scan.
        self.decide_until_valid(self.changes.counted.fetch_add(1, Ordering::AcqRel) + 1)
    }

    /// `first_count` was read after our own store, so any scan based on a higher one has seen that.
    ///
    /// Each thread overtakes us in at most one call: that does not return until a scan has succeeded
    /// which will do for us too. Connecting, which only adds to the roster, is the exception, and
    /// there are only so many slots.
    fn decide_until_valid(&self, first_count: u64) -> MarkSet {
        // Acquire pairs with `try_decide_in_full`: we return only once its watermarks can be seen.
        while self.changes.decided.load(Ordering::Acquire) <= first_count {
            let (changes, roster) = (self.changes.count(), &self.roster.load());
            if let Ok(raised) = self.try_decide_in_full(Basis { changes, roster }, None) {
                return raised;
            }
        }
        MarkSet::NONE
    }

    fn try_decide_in_full(
        &self,
        basis: Basis<'_>,
        me: Option<&SyncRepStandbyData>,
    ) -> Result<MarkSet, Overtaken> {
        let decision = self.validate(basis, self.copier(basis, me, |_: &Voter| true).tally())?;
        let establishes = self.establishes(basis, decision)?;
        let mut raised = self.raise(decision);
        if establishes {
            raised =
                raised | self.queue.marks.raise_established(basis.roster.installed.version.get());
        }
        if self.changes.decided.load(Ordering::Relaxed) < basis.changes {
            // Release pairs with `decide_until_valid`. The load before only saves a write.
            self.changes.decided.fetch_max(basis.changes, Ordering::Release);
        }
        Ok(raised)
    }

    /// Steps 2 to 5, but for the waiters, copying only the slots that `is_worth_copying` where the
    /// policy allows that.
    #[inline(always)]
    pub(super) fn try_decide_in_part(
        &self,
        basis: Basis<'_>,
        me: &SyncRepStandbyData,
        is_worth_copying: impl Fn(&Voter) -> bool + Copy,
    ) -> Result<MarkSet, Overtaken> {
        let copier = self.copier(basis, Some(me), is_worth_copying);
        match lowest_of_enough(
            &basis.roster.voters,
            #[inline(always)]
            |voter| copier.copy(voter),
        ) {
            Ok(decision) => Ok(self.raise(self.validate(basis, decision)?)),
            Err(NeedsTally) => self.try_decide_in_part_by_tally(basis, me, is_worth_copying),
        }
    }

    #[inline(never)]
    fn try_decide_in_part_by_tally(
        &self,
        basis: Basis<'_>,
        me: &SyncRepStandbyData,
        is_worth_copying: impl Fn(&Voter) -> bool,
    ) -> Result<MarkSet, Overtaken> {
        let decision = self.copier(basis, Some(me), is_worth_copying).tally();
        Ok(self.raise(self.validate(basis, decision)?))
    }

    #[inline(always)]
    fn copier<'a, F>(
        &'a self,
        basis: Basis<'a>,
        me: Option<&'a SyncRepStandbyData>,
        is_worth_copying: F,
    ) -> Copier<'a, F> {
        Copier { slots: &self.slots, roster: basis.roster, me, is_worth_copying }
    }

    /// Step 4. If the scan copied a reply that was made after some call had returned, that slot's
    /// mutex has shown us the call as well.
    #[inline(always)]
    pub(super) fn validate(
        &self,
        basis: Basis<'_>,
        decision: Option<Positions>,
    ) -> Result<Option<Positions>, Overtaken> {
        if self.queue.marks.gate().is_closed {
            Ok(None)
        } else if self.changes.count() == basis.changes && self.roster.is_current(basis.roster) {
            Ok(decision)
        } else {
            Err(Overtaken)
        }
    }

    /// Step 5, but for the waiters.
    #[inline(always)]
    pub(super) fn raise(&self, decision: Option<Positions>) -> MarkSet {
        match decision {
            Some(decision) => self.queue.marks.raise_watermarks(decision),
            None => MarkSet::NONE,
        }
    }
}

/// Step 2.
struct Copier<'a, F> {
    slots: &'a WalSndArray,
    me: Option<&'a SyncRepStandbyData>,
    roster: &'a Roster,
    is_worth_copying: F,
}

impl<F: Fn(&Voter) -> bool> Copier<'_, F> {
    #[inline(always)]
    fn tally(&self) -> Option<Positions> {
        let mut tally = spare_tally::take();
        let decision = tally.decide(
            &self.roster.voters,
            #[inline(always)]
            |voter| self.copy(voter),
        );
        spare_tally::put_back(tally);
        decision
    }

    #[inline(always)]
    fn copy(&self, voter: &Voter) -> Option<SyncRepStandbyData> {
        match self.me {
            Some(me) if me.slot == voter.slot => Some(*me),
            // Under FIRST, leaving a standby out would give its seat to the next in line.
            _ if self.roster.is_monotone && !(self.is_worth_copying)(voter) => None,
            _ => self.slots.snapshot(voter.slot, voter.connection),
        }
    }
}
