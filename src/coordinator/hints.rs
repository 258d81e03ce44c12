//! Spares a reply the work that could raise no watermark.
//!
//! Nothing here can confirm too much: it only chooses whether to scan, and which slots it would
//! like copied. A mistake here would leave a commit waiting.
//!
//! A slot's *hints* are its positions again, readable without the mutex. A watermark can rise only
//! if enough hints are beyond it. Each reply stores its hints and passes a fence before it reads the
//! others'. So of the replies that together make a quorum, the last through the fence sees them all.

use super::Shared;
use super::roster_cache::RosterCache;
use super::scan::Scan;
use crate::level::Positions;
use crate::lsn::Lsn;
use crate::policy::VoterSet;
use crate::snapshot::SyncRepStandbyData;
use crate::wait::MarkSet;

impl Shared {
    /// Decides after a candidate's positions rose, and returns the watermarks that did. `None` means
    /// that it takes a full scan.
    #[inline(always)]
    pub(super) fn try_decide_by_hints(
        &self,
        me: &SyncRepStandbyData,
        cache: &mut RosterCache,
    ) -> Option<MarkSet> {
        // Until then, even a reply below the watermarks may be the one that establishes the policy.
        if !self.is_established() {
            return None;
        }
        let watermarks = self.queue.marks.watermarks();
        if me.positions.level_beyond(&watermarks).is_none() {
            return Some(MarkSet::NONE);
        }
        // A level at which we are not ahead is left to the standbys that are.
        let floor = Positions::from_fn(|level| {
            let watermark = watermarks.get(level);
            if me.positions.get(level) > watermark { watermark } else { Lsn::MAX }
        });

        let changes = self.changes.count();
        let decided = cache.with_current(
            &self.roster,
            me.connection,
            #[inline(always)]
            |roster| {
                let (mut ahead, mut count) = (VoterSet::NONE, 0);
                for voter in roster.voters.all() {
                    if self.slots.seems_beyond(voter.slot, floor) {
                        ahead.insert(voter);
                        count += 1;
                    }
                }
                if count < roster.fewest_connections {
                    return Some(MarkSet::NONE);
                }
                Scan::new(self, changes, roster, Some(me)).in_part(ahead).ok()
            },
        );
        decided.unwrap_or(Some(MarkSet::NONE))
    }
}
