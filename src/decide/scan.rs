//! One decision: copy the slots, tally the copies, validate, and raise the watermarks.
//!
//! A scan is used only if the count of changes stood still, and the voting configuration is the
//! same. `changes.rs` says what a change is, and what would go wrong without that check.

use std::sync::Arc;

use super::{Inheritance, Overtaken, Shared, spare_tally};
use crate::level::Positions;
use crate::lsn::Lsn;
use crate::policy::{NeedsTally, Tally, Voter, VoterSet, decide_all_of, decide_flat};
use crate::snapshot::SyncRepStandbyData;
use crate::sync::Ordering;
use crate::wait::Raised;
use crate::walsnd::VotingConfig;

#[derive(Clone, Copy)]
pub(super) struct Scan<'a> {
    shared: &'a Shared,
    changes: u64,
    config: &'a Arc<VotingConfig>,
    me: Option<&'a SyncRepStandbyData>,
}

impl<'a> Scan<'a> {
    /// The count of `changes` must have been read before `config` was loaded. `me` is the caller's
    /// copy of its own slot, if `config` lists it. Nobody else writes that slot, so it need not be
    /// locked again.
    #[inline]
    pub(super) fn new(
        shared: &'a Shared,
        changes: u64,
        config: &'a Arc<VotingConfig>,
        me: Option<&'a SyncRepStandbyData>,
    ) -> Self {
        Self { shared, changes, config, me }
    }

    pub(super) fn changes(self) -> u64 {
        self.changes
    }

    /// Decides from every listed slot, and marks the policy as established if it now is. Returns
    /// the counters that rose.
    pub(super) fn in_full(self) -> Result<Raised, Overtaken> {
        let decision = self.validate(self.tally(VoterSet::ALL))?;
        let establishes = self.establishes(decision)?;
        let (raised, version) = (self.raise(decision), self.config.installed.version.get());
        let progress = &self.shared.queues.progress;
        Ok(if establishes { raised | progress.raise_established(version) } else { raised })
    }

    /// Decides from only the `wanted` slots, where the policy allows that. Whichever those are, the
    /// decision is no higher than a full scan's.
    #[inline(always)]
    pub(super) fn in_part(self, wanted: VoterSet) -> Result<Raised, Overtaken> {
        // Under FIRST, leaving a standby out would make the next in line synchronous.
        let wanted = if self.config.is_monotone { wanted } else { VoterSet::ALL };
        let decision = decide_flat(&self.config.voters, |voter| self.copy(voter, wanted));
        match decision {
            Ok(decision) => Ok(self.raise(self.validate(decision)?)),
            Err(NeedsTally) => self.in_part_by_groups(wanted),
        }
    }

    /// This and the next method are not inlined, so that the code for a flat policy stays small.
    #[inline(never)]
    fn in_part_by_groups(self, wanted: VoterSet) -> Result<Raised, Overtaken> {
        let decision = decide_all_of(&self.config.voters, |voter| self.copy(voter, wanted));
        match decision {
            Ok(decision) => Ok(self.raise(self.validate(decision)?)),
            Err(NeedsTally) => self.in_part_by_tally(wanted),
        }
    }

    #[inline(never)]
    fn in_part_by_tally(self, wanted: VoterSet) -> Result<Raised, Overtaken> {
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
        let decision = tally.decide(&self.config.voters, |voter| self.copy(voter, wanted));
        spare_tally::put_back(tally);
        decision
    }

    /// Checks that the snapshots belong together. Once the coordinator is closed, there is no
    /// decision.
    ///
    /// These loads cannot miss a change that came before a reply that we copied: taking that slot's
    /// mutex made everything before the reply visible to us.
    #[inline]
    fn validate(self, decision: Option<Positions>) -> Result<Option<Positions>, Overtaken> {
        let Shared { queues, changes, config, .. } = self.shared;
        if queues.progress.flags().is_closed {
            Ok(None)
        } else if changes.count() == self.changes && config.is_current(self.config) {
            Ok(decision)
        } else {
            Err(Overtaken)
        }
    }

    #[inline]
    fn raise(self, decision: Option<Positions>) -> Raised {
        match decision {
            Some(decision) => self.shared.queues.progress.raise_watermarks(decision),
            None => Raised::NONE,
        }
    }

    /// Whether the policy's own standbys have all the WAL that it inherited.
    fn establishes(self, decision: Option<Positions>) -> Result<bool, Overtaken> {
        let inherited_wal = self.config.installed.inherited_wal.load(Ordering::Relaxed);
        let inheritance = Inheritance(Lsn::new(inherited_wal));
        if decision.is_none() && inheritance.is_empty() && !self.shared.is_established() {
            return Ok(inheritance.is_covered_by(self.tally_for(inheritance)?));
        }
        Ok(inheritance.is_covered_by(decision))
    }

    #[cold]
    fn tally_for(self, inheritance: Inheritance) -> Result<Option<Positions>, Overtaken> {
        let count = |voter: &_| Some(inheritance.counted(self.copy(voter, VoterSet::ALL)?));
        self.validate(Tally::new().decide(&self.config.voters, count))
    }
}
