//! The WalSnd slots. The only way to read one is to copy it whole, under its own mutex.

use crossbeam_utils::CachePadded;

use crate::activity::Activity;
use crate::level::{Level, Positions};
use crate::lsn::Lsn;
use crate::snapshot::SyncRepStandbyData;
use crate::standby::ConnectionId;
use crate::sync::{AtomicU64, Mutex, Ordering, fence_after_rmw};

#[derive(Debug)]
struct WalSnd {
    contents: Mutex<Contents>,
    /// A candidate's positions again, and otherwise zeros, for a look without the mutex. They may be
    /// torn or another owner's, so they may skip work but never release a commit.
    ///
    /// Relaxed: the fence in [`WalSndArray::store`] orders them.
    hints: [AtomicU64; 3],
}

impl WalSnd {
    #[inline]
    fn set_hints(&self, positions: Positions) {
        for (hint, level) in self.hints.iter().zip(Level::ALL) {
            hint.store(positions.get(level).get(), Ordering::Relaxed);
        }
    }
}

#[derive(Debug, Default)]
struct Contents {
    /// `None` while the slot is free.
    data: Option<SyncRepStandbyData>,
    activity: Activity,
}

#[derive(Debug)]
pub(crate) struct WalSndArray(Box<[CachePadded<WalSnd>]>);

impl WalSndArray {
    pub(crate) fn new(slots: usize) -> Self {
        let free = |_| WalSnd {
            contents: Mutex::new(Contents::default()),
            hints: std::array::from_fn(|_| AtomicU64::new(0)),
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
        let copy = self.0[slot as usize].contents.lock().data;
        copy.filter(|data| data.connection == connection)
    }

    /// Overwrites the slot of the connection that owns `data`.
    #[inline]
    pub(crate) fn store(&self, data: &SyncRepStandbyData) {
        let slot = &self.0[data.slot as usize];
        slot.set_hints(if data.is_candidate() { data.positions } else { Positions::default() });
        slot.contents.lock().data = Some(SyncRepStandbyData { is_me: false, ..*data });
        // Taking the mutex was the read-modify-write. This pairs with the same fence in another
        // store: without it, two replies that together make a quorum could each miss the other's hint.
        fence_after_rmw();
    }

    pub(super) fn clear(&self, slot: u32) {
        let slot = &self.0[slot as usize];
        slot.set_hints(Positions::default());
        *slot.contents.lock() = Contents::default();
    }

    pub(crate) fn activity(&self, slot: u32) -> Activity {
        self.0[slot as usize].contents.lock().activity
    }

    pub(crate) fn set_activity(&self, slot: u32, activity: Activity) {
        self.0[slot as usize].contents.lock().activity = activity;
    }

    /// Where `slot` seems to be at `level`.
    #[inline]
    pub(crate) fn hint(&self, slot: u32, level: Level) -> Lsn {
        self.0[slot as usize].hints[level as usize].load(Ordering::Relaxed).into()
    }
}
