//! From an event in a slot to new watermarks, in five steps:
//!
//! 1. **Store** the event in its slot, before anything is read.
//! 2. **Copy** the slots that the policy lists into snapshots, each under its own mutex.
//! 3. **Tally** the snapshots under that policy.
//! 4. **Validate** that nothing has happened meanwhile, except that positions rose.
//! 5. **Raise** the watermarks, and release their waiters.
//!
//! Steps 2 to 5 are a [`Scan`], which is the only thing that raises a watermark. `changes.rs` shows
//! why it never raises one too far. This file has step 1, and makes sure that a scan succeeds after
//! it. `hints.rs` only skips work.
//!
//! # Why no event is missed
//!
//! Say `a` and `b` reply at once, and it takes both to confirm a commit. Each stores its own
//! position before it copies the other's slot. The slots' mutexes order those steps, so at least
//! one of them sees both positions.
//!
//! A scan that fails step 4 is made again, until it or a later one has succeeded. So when a call
//! returns, the watermarks have counted its event.

use std::sync::Arc;

use super::Overtaken;
use super::Shared;
use super::config_cache::ConfigCache;
use super::scan::Scan;
use crate::level::{Level, Positions};
use crate::lsn::Lsn;
use crate::snapshot::{LastReply, SyncRepStandbyData};
use crate::standby::Kind;
use crate::wait::Raised;
use crate::walsnd::VotingConfig;

impl Shared {
    /// Stores a reply and decides. `me` is the sender's copy of its own slot.
    ///
    /// In the usual reply, a candidate's positions have only risen. That is not a change in the
    /// sense of `changes.rs`, so it disturbs no other thread's scan.
    #[inline]
    pub(crate) fn reply(
        &self,
        me: &mut SyncRepStandbyData,
        positions: Positions,
        cache: &mut ConfigCache,
    ) {
        if !me.is_candidate() || me.positions.level_beyond(&positions).is_some() {
            return self.unusual_reply(me, Level::ALL.map(|level| positions.get(level)), cache);
        }
        me.positions = positions;
        self.slots.store_positions(me.slot, positions);
        let by_hints = self.try_decide_by_hints(me, cache);
        self.queues.release(by_hints.unwrap_or_else(|| self.decide_after_reply(me, cache)));
    }

    /// A reply from a standby that is not a candidate, or whose position has fallen. The positions
    /// come as a copy, so that the usual reply can keep its own in registers.
    #[inline(never)]
    fn unusual_reply(&self, me: &mut SyncRepStandbyData, reply: [Lsn; 3], cache: &mut ConfigCache) {
        let positions = Positions::from_fn(|level| reply[level as usize]);
        // Only this path checks the floor. A candidate has already reached the floor.
        let last_reply = LastReply::of(positions, self.floor());
        self.update(me, SyncRepStandbyData { positions, last_reply, ..*me }, cache);
    }

    /// Stores any other change that a sender makes to its slot, and decides if it could matter.
    pub(crate) fn update(
        &self,
        me: &mut SyncRepStandbyData,
        new: SyncRepStandbyData,
        cache: &mut ConfigCache,
    ) {
        let before = std::mem::replace(me, new);
        self.slots.store(me);
        let alters_candidacy = before.disqualification() != me.disqualification()
            || before.has_replied() != me.has_replied()
            || before.reports_empty_log() != me.reports_empty_log();
        let progress = &self.queues.progress;
        let is_change = before.is_candidate() || alters_candidacy;
        let counted = if is_change { progress.count_quorum_event() } else { Raised::NONE };
        // An unlisted standby has nothing to decide. A later policy that lists it makes its own
        // scan.
        if is_change && cache.with_current(&self.config, me.connection, |_| ()).is_some() {
            self.queues.release(self.decide_after_change() | counted);
            self.log_transitions();
        } else {
            self.queues.release(counted);
        }
    }

    #[inline(never)]
    fn decide_after_reply(&self, me: &SyncRepStandbyData, cache: &mut ConfigCache) -> Raised {
        let changes = self.changes.count();
        let decide = |config: &Arc<VotingConfig>| {
            let raised = (self.scan_in_full(Scan::new(self, changes, config, Some(me))))
                .unwrap_or_else(|Overtaken| self.decide_until_valid(changes));
            if config.lists_consumer && me.kind == Kind::Physical {
                return raised | self.queues.progress.count_watched_reply();
            }
            raised
        };
        cache.with_current(&self.config, me.connection, decide).unwrap_or(Raised::NONE)
    }

    /// Counts a change that has been stored, and decides. The caller must release what is returned.
    pub(super) fn decide_after_change(&self) -> Raised {
        self.decide_until_valid(self.changes.add())
    }

    /// Scans until one is valid. A new connection also invalidates a scan, by replacing the voting
    /// configuration, and is not counted as a change. The loop still ends, since there are only so
    /// many slots.
    fn decide_until_valid(&self, first_count: u64) -> Raised {
        let scan = |changes| self.scan_in_full(Scan::new(self, changes, &self.config.load(), None));
        self.changes.decide_until_valid(first_count, scan).unwrap_or(Raised::NONE)
    }

    fn scan_in_full(&self, scan: Scan<'_>) -> Result<Raised, Overtaken> {
        let raised = scan.in_full()?;
        self.changes.record_decision(scan.changes());
        Ok(raised)
    }
}
