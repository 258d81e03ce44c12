//! Spares a reply the work that could raise no watermark.
//!
//! Nothing here can confirm too much: it only chooses whether to scan, and which slots it would
//! like copied. A mistake here would leave a commit waiting.
//!
//! A slot's *hints* are its positions again, readable without the mutex. A watermark can rise only
//! if enough hints are beyond it. Each reply stores its hints and passes a fence before it reads the
//! others'. So of the replies that together make a quorum, the last through the fence sees them all.

use super::Shared;
use super::decide::Basis;
use super::roster_cache::RosterCache;
use crate::level::{Level, Positions};
use crate::lsn::Lsn;
use crate::policy::Voter;
use crate::snapshot::SyncRepStandbyData;
use crate::wait::MarkSet;
use crate::walsnd::Roster;

impl Shared {
    /// Decides after a reply that only raised positions, and returns the watermarks that rose.
    /// `None` means that it takes a full scan.
    #[inline(always)]
    pub(super) fn try_decide_by_hints(
        &self,
        me: &SyncRepStandbyData,
        cache: &mut RosterCache,
    ) -> Option<MarkSet> {
        if !me.is_candidate() {
            return Some(MarkSet::NONE);
        }
        // Until then, even a reply below the watermarks may be the one that establishes the policy.
        if !self.is_established() {
            return None;
        }
        let watermarks = self.queue.marks.watermarks();
        if me.positions.level_beyond(&watermarks).is_none() {
            return Some(MarkSet::NONE);
        }

        let changes = self.changes.count();
        let decided = cache.with_current(&self.roster, me.connection, |roster| {
            let floor = self.floor(roster, me.positions, watermarks);
            if floor == Positions::MAX {
                return Some(MarkSet::NONE);
            }
            let is_ahead = |voter: &Voter| {
                Level::ALL.into_iter().any(|l| self.slots.hint(voter.slot, l) > floor.get(l))
            };
            let decision = self.scan(Basis { changes, roster }, Some(me), is_ahead).ok()?;
            Some(self.raise(decision))
        });
        decided.unwrap_or(Some(MarkSet::NONE))
    }

    /// The watermarks that may rise, with the highest position in place of the others.
    #[inline(always)]
    fn floor(&self, roster: &Roster, mine: Positions, watermarks: Positions) -> Positions {
        Positions::from_fn(|level| {
            let watermark = watermarks.get(level);
            let is_ahead = |voter: &&Voter| self.slots.hint(voter.slot, level) > watermark;
            // A level at which we are not ahead is left to the standbys that are.
            let may_rise = mine.get(level) > watermark
                && roster.voters.all().iter().filter(is_ahead).count()
                    >= roster.fewest_connections();
            if may_rise { watermark } else { Lsn::MAX }
        })
    }
}
