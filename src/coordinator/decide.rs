//! From an event to new watermarks: copies slots, tallies the copies, publishes the result.
//!
//! No event is ever missed, because each one changes its slot or the roster *before* it reads
//! the others. Of two that race, the slots' mutexes make at least one see both changes.

use std::cell::Cell;

use super::Shared;
use crate::level::{Level, Positions};
use crate::policy::Tally;
use crate::snapshot::SyncRepStandbyData;
use crate::sync::{Ordering, fence};
use crate::wait::Mark;
use crate::walsnd::{Listed, Roster, Term};

/// How much a decision may skip.
#[derive(Clone, Copy)]
enum Scan {
    Everyone,
    /// All that has happened is that a candidate moved beyond these watermarks.
    Beyond(Positions),
}

impl Shared {
    /// Decides after any event but a reply. Returns whether there may be waiters to release.
    #[must_use]
    pub(super) fn decide(&self) -> bool {
        self.decide_with(None, Scan::Everyone)
    }

    /// Decides after a reply, which `me` has and its slot too. Returns as [`Self::decide`] does.
    #[inline]
    #[must_use]
    pub(super) fn decide_on_reply(&self, me: &SyncRepStandbyData, could_vote: bool) -> bool {
        let scan = if me.can_vote() != could_vote {
            // Under FIRST, one candidate more or less changes whose positions count.
            Scan::Everyone
        } else if !could_vote {
            return false;
        } else if !self.is_established() {
            // Even a reply below the watermarks may be the one that establishes the policy.
            Scan::Everyone
        } else {
            let watermarks = self.queue.marks.watermarks();
            if me.positions.level_beyond(&watermarks).is_none() {
                return false;
            }
            // Hints are read without mutexes. This pairs with the same fence in another reply:
            // without it, two that only together make a quorum could each miss the other's hint.
            fence(Ordering::SeqCst);
            Scan::Beyond(watermarks)
        };
        self.decide_with(Some(me), scan)
    }

    #[inline]
    fn decide_with(&self, me: Option<&SyncRepStandbyData>, scan: Scan) -> bool {
        let reader = self.roster.reader();
        let mut roster = reader.current();
        loop {
            if self.queue.marks.gate().is_closed() {
                return false;
            }
            let Some(decision) = self.tally(roster, me, scan) else {
                // If the policy has changed meanwhile, whoever changed it decides, and sees us.
                return false;
            };
            // A policy that was replaced during the scan could confirm WAL written after that.
            // Connections that came or went do not matter: a snapshot outlives its sender.
            let latest = reader.current();
            if latest.term.version == roster.term.version {
                return self.publish(&roster.term, decision, scan);
            }
            roster = latest;
        }
    }

    #[inline]
    fn tally(
        &self,
        roster: &Roster,
        me: Option<&SyncRepStandbyData>,
        scan: Scan,
    ) -> Option<Positions> {
        let mut skip_below = None;
        if let (Scan::Beyond(floor), Some(me)) = (scan, me) {
            let levels = self.levels_that_may_advance(roster, me, &floor)?;
            skip_below = roster.term.is_monotone.then_some((floor, levels));
        }
        let matters = |listed: &&Listed| {
            skip_below.is_none_or(|(floor, levels)| {
                let mut levels = levels.into_iter().flatten();
                levels.any(|level| self.slots.seems_beyond(listed.slot, level, &floor))
            })
        };
        let snapshots = roster.listed.iter().filter(matters).filter_map(|listed| {
            let snapshot = match me {
                Some(me) if me.connection == listed.connection => *me,
                _ => self.slots.snapshot(listed.slot, listed.connection)?,
            };
            Some((listed.listing, snapshot))
        });
        with_tally(|tally| tally.decide(roster.term.policy.tree(), snapshots))
    }

    /// The levels at which, going by the hints, `me` may have raised the watermark above `floor`.
    #[inline]
    fn levels_that_may_advance(
        &self,
        roster: &Roster,
        me: &SyncRepStandbyData,
        floor: &Positions,
    ) -> Option<[Option<Level>; 3]> {
        let listed = || roster.listed.iter();
        let may_advance = |level| {
            let beyond = listed().filter(|other| self.slots.seems_beyond(other.slot, level, floor));
            me.positions.get(level) > floor.get(level)
                && beyond.count() >= roster.term.fewest_connections
        };
        let levels = Level::ALL.map(|level| may_advance(level).then_some(level));
        let is_listed = || listed().any(|listed| listed.connection == me.connection);
        (levels != [None; 3] && is_listed()).then_some(levels)
    }

    #[inline]
    fn publish(&self, term: &Term, decision: Positions, scan: Scan) -> bool {
        let marks = &self.queue.marks;
        let mut raised = false;
        for level in Level::ALL {
            raised |= marks.raise(Mark::Confirmed(level), decision.get(level).get());
        }
        // Only a full scan may turn the hints on. Its mutexes bring in the hints of replies that
        // ran under an older policy, and passed no fence.
        if matches!(scan, Scan::Everyone)
            && decision.get(Level::Flush).get() >= term.inherited_wal.load(Ordering::Relaxed)
        {
            raised |= marks.raise(Mark::Established, term.version.get());
        }
        raised
    }
}

/// Lends this thread's working memory, which keeps nothing between decisions but its room.
///
/// One for each sender would take memory by the square of their number.
#[inline]
fn with_tally<R>(decide: impl FnOnce(&mut Tally) -> R) -> R {
    thread_local!(static SPARE: Cell<Tally> = Cell::default());
    // The thread-local is gone if a sender is dropped by the destructor of another.
    let mut tally = SPARE.try_with(Cell::take).unwrap_or_default();
    let result = decide(&mut tally);
    let _ = SPARE.try_with(|spare| spare.set(tally));
    result
}
