//! The WalSnd slots, each with its own mutex.
//!
//! A write stores the slot's *hints*, changes its contents under the mutex, and passes a fence. A
//! read copies the contents whole under the mutex, so a snapshot never mixes two replies or two
//! owners.
//!
//! The hints repeat the positions, and are read without the mutex. `decide/hints.rs` uses them to
//! skip decisions that could confirm nothing. No release is ever computed from them.

use crossbeam_utils::CachePadded;

use crate::activity::Activity;
use crate::level::{Level, Positions};
use crate::snapshot::{LastReply, SyncRepStandbyData};
use crate::standby::{ConnectionId, Kind, State};
use crate::sync::{AtomicU64, Mutex, Ordering, fence_after_rmw};

/// The order of the fields, here and in [`Contents`], keeps all that a reply writes in one cache
/// line.
#[derive(Debug)]
#[repr(C)]
struct WalSnd {
    /// A candidate's positions, and otherwise zeros. A reader may get a mix of two replies, or the
    /// values of an earlier owner.
    ///
    /// Relaxed: the fence in [`Self::write`] orders them.
    hints: [AtomicU64; 3],
    contents: Mutex<Contents>,
}

#[derive(Debug, Default)]
#[repr(C)]
struct Contents {
    positions: Positions,
    /// `None` while the slot is free.
    occupant: Option<Occupant>,
    /// Boxed, so that a slot fits its padding. Only a `Sender` sets it.
    activity: Option<Box<Activity>>,
}

#[derive(Clone, Copy, Debug)]
struct Occupant {
    connection: ConnectionId,
    kind: Kind,
    state: State,
    voting: bool,
    last_reply: LastReply,
}

impl WalSnd {
    #[inline(always)]
    fn write(&self, hints: Positions, change: impl FnOnce(&mut Contents)) {
        for (hint, level) in self.hints.iter().zip(Level::ALL) {
            hint.store(hints.get(level).get(), Ordering::Relaxed);
        }
        change(&mut self.contents.lock());
        // Taking the mutex was the read-modify-write. This pairs with the same fence in another
        // write: without it, two replies that together make a quorum could each miss the other's
        // hint.
        fence_after_rmw();
    }
}

#[derive(Debug)]
pub(crate) struct WalSndArray(Box<[CachePadded<WalSnd>]>);

impl WalSndArray {
    pub(crate) fn new(slots: usize) -> Self {
        let free = |_| WalSnd {
            hints: std::array::from_fn(|_| AtomicU64::new(0)),
            contents: Mutex::new(Contents::default()),
        };
        Self((0..slots).map(free).map(CachePadded::new).collect())
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// Copies `slot`, unless `connection` has left it.
    #[inline]
    pub(crate) fn snapshot(
        &self,
        slot: u32,
        connection: ConnectionId,
    ) -> Option<SyncRepStandbyData> {
        let Contents { positions, occupant, .. } = *self.0[slot as usize].contents.lock();
        let Occupant { kind, state, voting, last_reply, .. } =
            occupant.filter(|occupant| occupant.connection == connection)?;
        let is_me = false;
        Some(SyncRepStandbyData {
            connection,
            positions,
            slot,
            kind,
            state,
            voting,
            is_me,
            last_reply,
        })
    }

    /// Overwrites the slot of the connection that owns `data`.
    pub(crate) fn store(&self, data: &SyncRepStandbyData) {
        let SyncRepStandbyData {
            connection, positions, slot, kind, state, voting, last_reply, ..
        } = *data;
        let hints = if data.is_candidate() { positions } else { Positions::default() };
        self.0[slot as usize].write(hints, |contents| {
            contents.positions = positions;
            contents.occupant = Some(Occupant { connection, kind, state, voting, last_reply });
        });
    }

    /// Stores a reply of a connection that is a candidate both before and after it.
    #[inline]
    pub(crate) fn store_positions(&self, slot: u32, positions: Positions) {
        self.0[slot as usize].write(positions, |contents| contents.positions = positions);
    }

    pub(super) fn clear(&self, slot: u32) {
        self.0[slot as usize]
            .write(Positions::default(), |contents| *contents = Contents::default());
    }

    pub(crate) fn activity(&self, slot: u32) -> Activity {
        self.0[slot as usize].contents.lock().activity.as_deref().copied().unwrap_or_default()
    }

    pub(crate) fn set_activity(&self, slot: u32, activity: Activity) {
        **self.0[slot as usize].contents.lock().activity.get_or_insert_default() = activity;
    }

    /// Whether the hints of `slot` are beyond `threshold` at any level.
    #[inline]
    pub(crate) fn seems_beyond(&self, slot: u32, threshold: Positions) -> bool {
        let hints = &self.0[slot as usize].hints;
        let is_beyond =
            |level| hints[level as usize].load(Ordering::Relaxed) > threshold.get(level).get();
        is_beyond(Level::Write) || is_beyond(Level::Flush) || is_beyond(Level::Apply)
    }
}
