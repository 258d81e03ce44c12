//! From an event to new watermarks, in five steps:
//!
//! 1. **Store** the event in its slot, or in the roster, before anything is read.
//! 2. **Copy** the roster's slots into snapshots, each under its own mutex.
//! 3. **Tally** the snapshots under the roster's policy.
//! 4. **Validate** that nothing has happened meanwhile, except that positions rose.
//! 5. **Raise** the watermarks, and release their waiters.
//!
//! Steps 2 to 5 are a [`Scan`], which is the only thing that raises a watermark: `changes.rs` shows
//! why it never raises one too far. This file has step 1, and sees to it that a scan succeeds after
//! it. `hints.rs` only skips work.
//!
//! # Why no event is missed
//!
//! Of two events that race, each stores before it copies, so the slots' mutexes make at least one
//! see both. A scan that fails step 4 is made again, until it or a later one has succeeded. So when
//! a call returns, the watermarks have counted it.

use super::Shared;
use super::roster_cache::RosterCache;
use super::scan::Scan;
use crate::changes::Overtaken;
use crate::level::{Level, Positions};
use crate::lsn::Lsn;
use crate::snapshot::{LastReply, SyncRepStandbyData};
use crate::wait::MarkSet;

impl Shared {
    /// Takes a reply. `me` is what the sender's slot holds.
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

    /// The positions come as a copy, so that the usual reply can keep them in registers.
    #[inline(never)]
    fn unusual_reply(&self, me: &mut SyncRepStandbyData, reply: [Lsn; 3], cache: &mut RosterCache) {
        let positions = Positions::from_fn(|level| reply[level as usize]);
        // A candidate is at or above the floor already, so the usual reply need not look at it.
        let last_reply = LastReply::of(positions, self.floor());
        self.update(me, SyncRepStandbyData { positions, last_reply, ..*me }, cache);
    }

    /// Takes anything else that a sender does to its slot.
    pub(super) fn update(
        &self,
        me: &mut SyncRepStandbyData,
        new: SyncRepStandbyData,
        cache: &mut RosterCache,
    ) {
        let before = std::mem::replace(me, new);
        self.slots.store(me);
        let alters_candidacy = before.disqualification() != me.disqualification()
            || before.has_replied() != me.has_replied()
            || before.reports_empty_log() != me.reports_empty_log();
        let marks = &self.queue.marks;
        let counted = if alters_candidacy { marks.count_quorum_event() } else { MarkSet::NONE };
        let is_change = before.is_candidate() || alters_candidacy;
        // If the policy does not list us, one that does will find the slot as it is now.
        if is_change && cache.with_current(&self.roster, me.connection, |_| ()).is_some() {
            self.queue.release(self.decide_after_change() | counted);
            self.report_changes();
        } else {
            self.queue.release(counted);
        }
    }

    #[inline(never)]
    fn decide_after_reply(&self, me: &SyncRepStandbyData, cache: &mut RosterCache) -> MarkSet {
        let changes = self.changes.count();
        let scan = |roster: &_| self.scan_in_full(Scan::new(self, changes, roster, Some(me)));
        match cache.with_current(&self.roster, me.connection, scan) {
            Some(Ok(raised)) => raised,
            Some(Err(Overtaken)) => self.decide_until_valid(changes),
            None => MarkSet::NONE,
        }
    }

    /// Counts a change that has been stored, and decides. The caller must release what is returned.
    pub(super) fn decide_after_change(&self) -> MarkSet {
        self.decide_until_valid(self.changes.add())
    }

    /// A connection can overtake the scan without being counted, since it only adds to the roster.
    /// That too has an end, as there are only so many slots.
    fn decide_until_valid(&self, first_count: u64) -> MarkSet {
        let scan = |changes| self.scan_in_full(Scan::new(self, changes, &self.roster.load(), None));
        self.changes.decide_until_valid(first_count, scan).unwrap_or(MarkSet::NONE)
    }

    fn scan_in_full(&self, scan: Scan<'_>) -> Result<MarkSet, Overtaken> {
        let raised = scan.in_full()?;
        self.changes.record_decision(scan.changes());
        Ok(raised)
    }
}
