//! One decision: copy the slots, tally the copies, validate, and raise the watermarks.
//!
//! A scan is used only if the count of changes stood still and the roster is the same. `changes.rs`
//! says what a change is, and what would go wrong without that check.

use std::sync::Arc;

use super::{Shared, spare_tally};
use crate::changes::Overtaken;
use crate::level::{Level, Positions};
use crate::policy::{NeedsTally, Tally, Voter, VoterSet, decide_all_of, decide_flat};
use crate::snapshot::{LastReply, SyncRepStandbyData};
use crate::sync::Ordering;
use crate::wait::MarkSet;
use crate::walsnd::Roster;

#[derive(Clone, Copy)]
pub(super) struct Scan<'a> {
    shared: &'a Shared,
    changes: u64,
    roster: &'a Arc<Roster>,
    me: Option<&'a SyncRepStandbyData>,
}

impl<'a> Scan<'a> {
    /// The count of `changes` must have been read first, so that `roster` is at least as new. `me`
    /// is what the caller's own slot holds, if the roster lists it: nobody else can change that.
    #[inline(always)]
    pub(super) fn new(
        shared: &'a Shared,
        changes: u64,
        roster: &'a Arc<Roster>,
        me: Option<&'a SyncRepStandbyData>,
    ) -> Self {
        Self { shared, changes, roster, me }
    }

    pub(super) fn changes(self) -> u64 {
        self.changes
    }

    /// Copies every listed slot. It may also establish the policy. Returns the marks that rose.
    pub(super) fn in_full(self) -> Result<MarkSet, Overtaken> {
        let decision = self.validate(self.tally(VoterSet::ALL))?;
        let establishes = self.establishes(decision)?;
        let (raised, version) = (self.raise(decision), self.roster.installed.version.get());
        let marks = &self.shared.queue.marks;
        Ok(if establishes { raised | marks.raise_established(version) } else { raised })
    }

    /// Copies only the slots that are `wanted`, where the policy allows that. Whichever those are,
    /// the decision is no higher than a full scan's.
    #[inline(always)]
    pub(super) fn in_part(self, wanted: VoterSet) -> Result<MarkSet, Overtaken> {
        // Under FIRST, leaving a standby out would give its seat to the next in line.
        let wanted = if self.roster.is_monotone { wanted } else { VoterSet::ALL };
        let decision = decide_flat(
            &self.roster.voters,
            #[inline(always)]
            |voter| self.copy(voter, wanted),
        );
        match decision {
            Ok(decision) => Ok(self.raise(self.validate(decision)?)),
            Err(NeedsTally) => self.in_part_by_groups(wanted),
        }
    }

    /// This and the next are kept out of line, so that the code for a flat policy stays small.
    #[inline(never)]
    fn in_part_by_groups(self, wanted: VoterSet) -> Result<MarkSet, Overtaken> {
        let decision = decide_all_of(
            &self.roster.voters,
            #[inline(always)]
            |voter| self.copy(voter, wanted),
        );
        match decision {
            Ok(decision) => Ok(self.raise(self.validate(decision)?)),
            Err(NeedsTally) => self.in_part_by_tally(wanted),
        }
    }

    #[inline(never)]
    fn in_part_by_tally(self, wanted: VoterSet) -> Result<MarkSet, Overtaken> {
        Ok(self.raise(self.validate(self.tally(wanted))?))
    }

    #[inline(always)]
    fn copy(self, voter: &Voter, wanted: VoterSet) -> Option<SyncRepStandbyData> {
        match self.me {
            Some(me) if me.slot == voter.slot => Some(*me),
            _ if !wanted.contains(voter) => None,
            _ => self.shared.slots.snapshot(voter.slot, voter.connection),
        }
    }

    #[inline(always)]
    fn tally(self, wanted: VoterSet) -> Option<Positions> {
        let mut tally = spare_tally::take();
        let decision = tally.decide(
            &self.roster.voters,
            #[inline(always)]
            |voter| self.copy(voter, wanted),
        );
        spare_tally::put_back(tally);
        decision
    }

    /// If we copied a reply that was made after some other call had returned, that slot's mutex has
    /// shown us the call as well. So these loads cannot miss a change that came before such a reply.
    #[inline(always)]
    fn validate(self, decision: Option<Positions>) -> Result<Option<Positions>, Overtaken> {
        let Shared { queue, changes, roster, .. } = self.shared;
        if queue.marks.gate().is_closed {
            Ok(None)
        } else if changes.count() == self.changes && roster.is_current(self.roster) {
            Ok(decision)
        } else {
            Err(Overtaken)
        }
    }

    #[inline(always)]
    fn raise(self, decision: Option<Positions>) -> MarkSet {
        match decision {
            Some(decision) => self.shared.queue.marks.raise_watermarks(decision),
            None => MarkSet::NONE,
        }
    }

    /// Whether the policy's own standbys have all the WAL that it inherited.
    fn establishes(self, decision: Option<Positions>) -> Result<bool, Overtaken> {
        let inherited_wal = self.roster.installed.inherited_wal.load(Ordering::Relaxed);
        match decision {
            Some(decision) => Ok(decision.get(Level::Flush).get() >= inherited_wal),
            None if inherited_wal == 0 && !self.shared.is_established() => {
                self.have_enough_replied()
            }
            None => Ok(false),
        }
    }

    /// A flush of 0 is all that a standby of an empty log can report, and that makes no candidate.
    /// So this asks whether there would be a decision if all who have replied had flushed something.
    #[cold]
    fn have_enough_replied(self) -> Result<bool, Overtaken> {
        let decision = Tally::new().decide(&self.roster.voters, |voter| {
            let snapshot =
                self.copy(voter, VoterSet::ALL).filter(SyncRepStandbyData::has_replied)?;
            Some(SyncRepStandbyData { last_reply: LastReply::Counts, ..snapshot })
        });
        Ok(self.validate(decision)?.is_some())
    }
}
