//! From an event to new watermarks: copies slots, tallies the copies, publishes the result.
//!
//! No event is ever missed, because each one changes its slot or the roster *before* it reads
//! the others. Of two that race, the slots' mutexes make at least one see both changes.

use std::cell::RefCell;
use std::sync::Arc;

use super::Shared;
use crate::level::{Level, Positions};
use crate::policy::Tally;
use crate::snapshot::SyncRepStandbyData;
use crate::sync::{Ordering, fence};
use crate::wait::Mark;
use crate::walsnd::{Listed, Roster};

/// The largest roster that a sender keeps. Any size would let stale copies take memory by the
/// square of the senders, and beyond this one the scan dwarfs the cost of fetching it.
const KEPT_ROSTER: usize = 256;

/// A sender's last roster, which spares it pinning an epoch on every reply.
#[derive(Debug)]
pub(super) struct KnownRoster {
    roster: Arc<Roster>,
    lists_me: bool,
}

impl Shared {
    /// Decides after any event but a reply. Returns whether there may be waiters to release.
    #[must_use]
    pub(super) fn decide(&self, roster: &Roster) -> bool {
        self.decide_in_full(roster, None)
    }

    /// Decides after a reply, which `me` has and its slot too. Returns as [`Self::decide`] does.
    #[inline]
    #[must_use]
    pub(super) fn decide_on_reply(
        &self,
        me: &SyncRepStandbyData,
        could_vote: bool,
        known: &mut Option<KnownRoster>,
    ) -> bool {
        // Under FIRST, one candidate more or less changes whose positions count. And even a reply
        // below the watermarks may be the one that establishes the policy.
        let floor = if me.can_vote() != could_vote || (could_vote && !self.is_established()) {
            None
        } else {
            let watermarks = self.queue.marks.watermarks();
            if !could_vote || me.positions.level_beyond(&watermarks).is_none() {
                return false;
            }
            // Hints are read without mutexes. This pairs with the same fence in another reply:
            // without it, two that only together make a quorum could each miss the other's hint.
            fence(Ordering::SeqCst);
            Some(watermarks)
        };

        let KnownRoster { roster, lists_me } = self.refresh(known, me);
        let raised = *lists_me
            && match &floor {
                Some(floor) => self.decide_by_hints(roster, me, floor),
                None => self.decide_in_full(roster, Some(me)),
            };
        if roster.listed.len() > KEPT_ROSTER {
            *known = None;
        }
        raised
    }

    #[inline]
    fn refresh<'a>(
        &self,
        known: &'a mut Option<KnownRoster>,
        me: &SyncRepStandbyData,
    ) -> &'a KnownRoster {
        let latest = self.roster_serial();
        known.take_if(|known| known.roster.serial < latest);
        known.get_or_insert_with(|| self.fetch_roster(me))
    }

    #[cold]
    fn fetch_roster(&self, me: &SyncRepStandbyData) -> KnownRoster {
        let roster = Arc::clone(self.roster.reader().current());
        let lists_me = roster.listed.iter().any(|listed| listed.connection == me.connection);
        KnownRoster { roster, lists_me }
    }

    /// Copies no slot if too few seem to be beyond `floor`, and where it can, only those that do.
    #[inline]
    fn decide_by_hints(&self, roster: &Roster, me: &SyncRepStandbyData, floor: &Positions) -> bool {
        // A level at which we are not ahead is left to the standbys that are.
        let levels = || Level::ALL.into_iter().filter(|&l| me.positions.get(l) > floor.get(l));
        let seems_beyond =
            |listed: &Listed, level| self.slots.hint(listed.slot, level) > floor.get(level);
        let may_advance = |level| {
            let beyond = roster.listed.iter().filter(|listed| seems_beyond(listed, level));
            beyond.count() >= roster.term.fewest_connections
        };
        let matters = |listed: &Listed| {
            !roster.term.is_monotone || levels().any(|level| seems_beyond(listed, level))
        };
        levels().any(may_advance) && self.scan(roster, Some(me), matters, false)
    }

    /// Only a full scan may establish a policy, and so turn the hints on. Its mutexes bring in the
    /// hints of replies that ran under an older policy, and passed no fence.
    fn decide_in_full(&self, roster: &Roster, me: Option<&SyncRepStandbyData>) -> bool {
        self.scan(roster, me, |_| true, true)
    }

    #[inline]
    fn scan(
        &self,
        roster: &Roster,
        me: Option<&SyncRepStandbyData>,
        matters: impl Fn(&Listed) -> bool,
        may_establish: bool,
    ) -> bool {
        let (marks, term) = (&self.queue.marks, &*roster.term);
        if marks.gate().is_closed() {
            return false;
        }
        with_tally(|tally| {
            let mut poll = tally.open(term.policy.tree());
            for listed in &roster.listed {
                if let Some(me) = me.filter(|me| me.connection == listed.connection) {
                    poll.cast(listed.listing, me);
                } else if !matters(listed) {
                    continue;
                } else if let Some(snapshot) = self.slots.snapshot(listed.slot, listed.connection) {
                    poll.cast(listed.listing, &snapshot);
                }
            }
            let Some(decision) = poll.close() else { return false };
            // A policy that was replaced during the scan could confirm WAL written after that.
            // Whoever replaces it decides again, and sees what we saw. Connections that came or
            // went meanwhile do not matter: a snapshot outlives its sender.
            if self.policy_version() > term.version {
                return false;
            }
            let raise = |level| marks.raise(Mark::Confirmed(level), decision.get(level).get());
            let raised = raise(Level::Write) | raise(Level::Flush) | raise(Level::Apply);
            let established = may_establish
                && decision.get(Level::Flush).get() >= term.inherited_wal.load(Ordering::Relaxed);
            raised | (established && marks.raise(Mark::Established, term.version.get()))
        })
    }
}

/// Lends this thread's working memory, which keeps nothing between decisions but its room.
///
/// One for each sender would take memory by the square of their number.
#[inline]
fn with_tally<R>(decide: impl Fn(&mut Tally) -> R) -> R {
    thread_local!(static SPARE: RefCell<Tally> = const { RefCell::new(Tally::new()) });
    // It is gone if a sender is dropped by the destructor of another thread-local, and in use if
    // loom is running several threads on this one.
    let lent = SPARE.try_with(|spare| Some(decide(&mut *spare.try_borrow_mut().ok()?)));
    lent.ok().flatten().unwrap_or_else(|| decide(&mut Tally::new()))
}
