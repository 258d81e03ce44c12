//! A sender's hold on its WalSnd slot.

use std::error::Error;
use std::fmt;
use std::sync::Arc;

use super::SyncRep;
use super::decide::KnownRoster;
use crate::activity::Activity;
use crate::level::{Level, Positions};
use crate::lsn::Lsn;
use crate::snapshot::{Label, SyncRepStandbyData};
use crate::standby::State;

/// Owns one WalSnd slot, and frees it when dropped, by a panic too.
///
/// Every change through it, its drop included, decides again and may run wakers.
#[must_use = "dropping the handle disconnects the standby"]
pub struct SenderHandle {
    rep: SyncRep,
    label: Arc<Label>,
    /// What the slot holds: nobody else writes it.
    data: SyncRepStandbyData,
    roster: Option<KnownRoster>,
}

impl SenderHandle {
    pub(super) fn new(rep: SyncRep, label: Arc<Label>, data: SyncRepStandbyData) -> Self {
        Self { rep, label, data: SyncRepStandbyData { is_me: true, ..data }, roster: None }
    }

    /// Records the standby's reply, lower than its last or not, and releases what that confirms.
    ///
    /// It takes slot mutexes, one at a time and for a copy, and no other lock.
    ///
    /// # Errors
    ///
    /// If any position is beyond the [end of the WAL](SyncRep::advance_wal_end). Nothing has
    /// changed. That standby has another history: end its connection.
    #[inline]
    pub fn reply(&mut self, positions: Positions) -> Result<(), BeyondWalEnd> {
        let wal_end = self.rep.wal_end();
        if let Some(level) = positions.level_beyond(&Positions::all(wal_end)) {
            let error = BeyondWalEnd { level, reported: positions.get(level), wal_end };
            #[cfg(feature = "tracing")]
            tracing::warn!(name = ?self.name(), %error, "reply refused");
            return Err(error);
        }
        let could_vote = self.data.can_vote();
        self.data.positions = positions;
        self.store_and_decide(could_vote);
        Ok(())
    }

    fn store_and_decide(&mut self, could_vote: bool) {
        let shared = &*self.rep.shared;
        shared.slots.store(&self.data);
        if shared.decide_on_reply(&self.data, could_vote, &mut self.roster) {
            shared.queue.release();
        }
        if self.data.can_vote() != could_vote {
            shared.report_changes();
        }
    }

    /// Changes the sender's state. A reply made during catch-up counts once it is streaming.
    pub fn set_state(&mut self, state: State) {
        self.update(SyncRepStandbyData { state, ..self.data });
    }

    /// Gives the connection a vote, or takes it away.
    pub fn set_voting(&mut self, voting: bool) {
        self.update(SyncRepStandbyData { voting, ..self.data });
    }

    fn update(&mut self, data: SyncRepStandbyData) {
        if data != self.data {
            self.data = data;
            let shared = &*self.rep.shared;
            shared.change_connection(data.slot, |registry| registry.update(&shared.slots, &data));
        }
    }

    pub(crate) fn set_activity(&self, activity: Activity) {
        self.rep.shared.slots.set_activity(self.data.slot, activity);
    }

    pub(crate) fn rep(&self) -> &SyncRep {
        &self.rep
    }

    /// The standby's name.
    pub fn name(&self) -> &str {
        &self.label.name
    }

    /// A copy of this sender's own slot.
    #[inline]
    pub fn snapshot(&self) -> SyncRepStandbyData {
        self.data
    }
}

impl Drop for SenderHandle {
    fn drop(&mut self) {
        let (shared, slot) = (&*self.rep.shared, self.data.slot);
        shared.change_connection(slot, |registry| registry.remove(&shared.slots, slot));
    }
}

impl fmt::Debug for SenderHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SenderHandle")
            .field("name", &self.name())
            .field("slot", &self.data)
            .finish_non_exhaustive()
    }
}

/// A standby reported WAL that this server never wrote.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BeyondWalEnd {
    level: Level,
    reported: Lsn,
    wal_end: Lsn,
}

impl BeyondWalEnd {
    /// The first level at which the reply is too far.
    pub fn level(&self) -> Level {
        self.level
    }

    /// The position reported at that level.
    pub fn reported(&self) -> Lsn {
        self.reported
    }

    /// The end of the WAL when the reply came.
    pub fn wal_end(&self) -> Lsn {
        self.wal_end
    }
}

impl fmt::Display for BeyondWalEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the standby reports {} at {}, beyond the end of WAL at {}",
            self.level, self.reported, self.wal_end
        )
    }
}

impl Error for BeyondWalEnd {}
