//! What a host gives access to.

use super::Counters;
use crate::level::Positions;
use crate::lsn::Lsn;
use crate::policy::Policy;
use crate::snapshot::{LastReply, SyncRepStandbyData};
use crate::standby::{ConnectionId, Kind, Standby, State};

/// One process's way to the slots, the policy and the waiters that all processes share.
///
/// The locks that are asked for here are what orders the processes. Without them, two replies that
/// make a quorum could each miss the other.
pub trait Host {
    /// The same counters in every process.
    fn counters(&self) -> &Counters;

    /// The policy, read under the lock that [`Counters::next_policy_version`] is called under. A
    /// `Decider` asks once for each version, and before it asks for any [`standby`](Self::standby).
    fn policy(&self) -> Policy;

    /// How many slots there are. This never changes.
    fn slots(&self) -> usize;

    /// Who is in `slot`, read under its lock, which must be taken even if it is free. A `Decider`
    /// asks only after a change, so this may allocate.
    ///
    /// The [state](Standby::state) that counts is not this one, but that of the [`SlotCopy`].
    fn standby(&self, slot: usize) -> Option<(ConnectionId, Standby)>;

    /// What `slot` holds, copied whole under its lock, or `None` if it is free.
    fn copy(&self, slot: usize) -> Option<SlotCopy>;

    /// Overwrites what [`copy`](Self::copy) gives, under the slot's lock.
    fn store(&self, slot: usize, contents: SlotCopy);

    /// The end of the WAL, which must be published before those bytes are sent. It is first asked
    /// for when a standby has replied.
    fn wal_end(&self) -> Lsn;

    /// Raises each level's watermark to `decision`, and wakes the commits at or below it.
    ///
    /// Decisions arrive from many processes and in any order, so a lower one must change nothing.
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

    /// The same, in another state.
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

    /// Its last reply, or zeros before its first.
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
