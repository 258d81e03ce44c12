//! Skips the decisions that could raise no watermark.
//!
//! Under `ANY 2 (a, b, c)`, only the second reply for each commit releases anything. So a reply
//! first counts the standbys that are beyond the watermark, from each slot's *hints*: a copy of its
//! positions that can be read without the mutex. If there are too few, it stops. Otherwise it scans
//! only those, or all of them if the policy has a `FIRST`.
//!
//! # Invariants
//!
//! - Nothing here can confirm too much. It only chooses whether to scan, and which slots to copy.
//! - No quorum is missed. Each reply stores its hints and passes a fence before it reads the
//!   others'. So of the replies that together make a quorum, the last through the fence sees them
//!   all.

use super::Shared;
use super::config_cache::ConfigCache;
use super::scan::Scan;
use crate::level::Positions;
use crate::lsn::Lsn;
use crate::policy::VoterSet;
use crate::snapshot::SyncRepStandbyData;
use crate::wait::Raised;

impl Shared {
    /// Decides after a candidate's positions rose, and returns the watermarks that rose. Returns
    /// `None` if the caller has to make a full scan instead.
    #[inline(always)]
    pub(super) fn try_decide_by_hints(
        &self,
        me: &SyncRepStandbyData,
        cache: &mut ConfigCache,
    ) -> Option<Raised> {
        // Until the policy is established, even a reply below the watermarks may establish it.
        if !self.is_established() {
            return None;
        }
        let watermarks = self.queues.progress.watermarks();
        if me.positions.level_beyond(&watermarks).is_none() {
            return Some(Raised::NONE);
        }
        // This reply cannot raise a level at which it is not ahead, so no hint counts there.
        let threshold = Positions::from_fn(|level| {
            let watermark = watermarks.get(level);
            if me.positions.get(level) > watermark { watermark } else { Lsn::MAX }
        });

        let changes = self.changes.count();
        let decided = cache.with_current(
            &self.config,
            me.connection,
            #[inline(always)]
            |config| {
                // A logical consumer's sender must hear of every reply, even one that confirms nothing.
                if config.lists_consumer {
                    return None;
                }
                let (mut ahead, mut count) = (VoterSet::NONE, 0);
                for voter in config.voters.all() {
                    if self.slots.seems_beyond(voter.slot, threshold) {
                        ahead.insert(voter);
                        count += 1;
                    }
                }
                if count < config.fewest_connections {
                    return Some(Raised::NONE);
                }
                Scan::new(self, changes, config, Some(me)).in_part(ahead).ok()
            },
        );
        decided.unwrap_or(Some(Raised::NONE))
    }
}
