//! What a host gives access to.

use super::Counters;
use crate::level::Positions;
use crate::lsn::Lsn;
use crate::policy::Policy;
use crate::snapshot::{LastReply, SyncRepStandbyData};
use crate::standby::{ConnectionId, Kind, Standby, State};

/// One process's access to the slots, the policy and the waiters that all processes share.
///
/// The locks that these methods require are what synchronises the processes. Without those locks,
/// two concurrent replies that together make a quorum could each miss the other, and the commit
/// would go on waiting.
pub trait Host {
    /// The same counters in every process.
    fn counters(&self) -> &Counters;

    /// The policy, read under the lock that [`Counters::next_policy_version`] is called under. A
    /// `Decider` calls this once for each version, before it calls [`standby`](Self::standby).
    fn policy(&self) -> Policy;

    /// How many slots there are. This never changes.
    fn slots(&self) -> usize;

    /// The connection in `slot`, read under the slot's lock. Take the lock even if the slot is
    /// free. Replies in steady state never call this, so it may allocate.
    ///
    /// The [state](Standby::state) in the returned `Standby` is ignored. Decisions use the state in
    /// the [`SlotCopy`].
    fn standby(&self, slot: usize) -> Option<(ConnectionId, Standby)>;

    /// What `slot` holds, copied whole under its lock, or `None` if it is free.
    fn copy(&self, slot: usize) -> Option<SlotCopy>;

    /// Overwrites what [`copy`](Self::copy) gives, under the slot's lock.
    fn store(&self, slot: usize, contents: SlotCopy);

    /// The end of the WAL, which must be published before those bytes are sent. This is not called
    /// until some standby has replied.
    fn wal_end(&self) -> Lsn;

    /// Raises each level's watermark to `decision`, and wakes the commits at or below it.
    ///
    /// Decisions arrive from many processes and in any order, so a decision below a watermark must
    /// not lower it.
    fn release(&self, decision: Positions);
}

/// The part of a slot that every decision reads. It has no pointers, so shared memory can hold it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct SlotCopy {
    connection: ConnectionId,
    positions: Positions,
    state: State,
}

impl SlotCopy {
    /// A connection that has not replied yet.
    pub fn new(connection: ConnectionId, state: State) -> Self {
        Self { connection, positions: Positions::default(), state }
    }

    /// A copy of these contents, with `state` replaced.
    pub fn with_state(self, state: State) -> Self {
        Self { state, ..self }
    }

    pub(super) fn with_positions(self, positions: Positions) -> Self {
        Self { positions, ..self }
    }

    /// The connection that has the slot.
    pub fn connection(&self) -> ConnectionId {
        self.connection
    }

    /// Its sender's state.
    pub fn state(&self) -> State {
        self.state
    }

    /// The standby's last reply, or zeros before its first.
    pub fn positions(&self) -> Positions {
        self.positions
    }

    /// The snapshot of a voting, physical standby with these contents.
    pub(super) fn snapshot(self, slot: u32) -> SyncRepStandbyData {
        let Self { connection, positions, state } = self;
        SyncRepStandbyData {
            connection,
            positions,
            slot,
            kind: Kind::Physical,
            state,
            voting: true,
            is_me: false,
            last_reply: LastReply::of_last_known(positions),
        }
    }
}
