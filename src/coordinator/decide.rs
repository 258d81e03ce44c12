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

use std::cell::RefCell;
use std::sync::Arc;

use super::Shared;
use super::roster_cache::RosterCache;
use crate::level::Positions;
use crate::policy::{Tally, Voter};
use crate::snapshot::SyncRepStandbyData;
use crate::sync::{AtomicU64, Ordering};
use crate::wait::MarkSet;
use crate::walsnd::Roster;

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
    /// Step 1, for a connection whose slot held `before`, and then all the other steps.
    #[inline]
    pub(super) fn store_and_decide(
        &self,
        before: &SyncRepStandbyData,
        me: &SyncRepStandbyData,
        cache: &mut RosterCache,
    ) {
        self.slots.store(me);
        if is_change(before, me) {
            return self.decide_after_own_change(me, cache);
        }
        let by_hints = self.try_decide_by_hints(me, cache);
        self.queue.release(by_hints.unwrap_or_else(|| self.decide_after_reply(me, cache)));
    }

    #[cold]
    fn decide_after_own_change(&self, me: &SyncRepStandbyData, cache: &mut RosterCache) {
        // A policy that lists us later scans our slot itself.
        if cache.with_current(&self.roster, me.connection, |_| ()).is_some() {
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
        let decision = self.scan(basis, me, |_| true)?;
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

    /// Steps 2 to 4. `me` is what the caller's own slot holds, which only the caller can change.
    #[inline(always)]
    pub(super) fn scan(
        &self,
        basis: Basis<'_>,
        me: Option<&SyncRepStandbyData>,
        is_worth_copying: impl Fn(&Voter) -> bool,
    ) -> Result<Option<Positions>, Overtaken> {
        // Under FIRST, leaving a standby out would give its seat to the next in line.
        let may_leave_out = basis.roster.is_monotone();
        let copy = |voter: &Voter| match me {
            Some(me) if me.connection == voter.connection => Some(*me),
            _ if may_leave_out && !is_worth_copying(voter) => None,
            _ => self.slots.snapshot(voter.slot, voter.connection),
        };
        let decision = with_tally(|tally| tally.decide(&basis.roster.voters, &copy));
        self.validate(basis, decision)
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
        decision.map_or(MarkSet::NONE, |decision| self.queue.marks.raise_watermarks(decision))
    }
}

/// Whether a slot's new contents could make a decision on the old ones too high.
#[inline]
fn is_change(before: &SyncRepStandbyData, now: &SyncRepStandbyData) -> bool {
    before.disqualification() != now.disqualification()
        || before.positions.level_beyond(&now.positions).is_some()
        || before.has_replied != now.has_replied
}

/// Lends this thread's working memory, which keeps nothing between decisions but its room.
///
/// One for each sender would take memory by the square of their number.
#[inline(always)]
fn with_tally<R>(decide: impl Fn(&mut Tally) -> R) -> R {
    thread_local!(static SPARE: RefCell<Tally> = const { RefCell::new(Tally::new()) });
    // It is gone if a sender is dropped by the destructor of another thread-local, and in use if
    // loom is running several threads on this one.
    let lent = SPARE.try_with(|spare| Some(decide(&mut *spare.try_borrow_mut().ok()?)));
    lent.ok().flatten().unwrap_or_else(|| with_new_tally(decide))
}

#[cold]
fn with_new_tally<R>(decide: impl Fn(&mut Tally) -> R) -> R {
    decide(&mut Tally::new())
}
