//! What the relay's tasks share, and how much WAL it keeps.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use syncrep::replslot::SlotStore;
use syncrep::{ConnectionId, Level, Lsn, State, SyncRep};

use crate::wal::Wal;

pub struct Relay {
    pub rep: SyncRep,
    pub wal: Arc<Wal>,
    pub slots: SlotStore,
    pub upstream: Mutex<UpstreamState>,
    /// Why each connection that has no vote has none.
    pub voteless: Mutex<BTreeMap<ConnectionId, String>>,
}

#[derive(Clone)]
pub struct UpstreamState {
    /// The end of its WAL as last heard, or why it is not streaming.
    pub wal_end: Result<Lsn, String>,
    /// Where the upstream's slot stood when we connected: what an earlier run had confirmed.
    pub slot_position: Lsn,
}

impl Relay {
    /// The last confirmed flush position, in this run or an earlier one.
    pub fn confirmed(&self) -> Lsn {
        // Only confirmed WAL is ever removed.
        let earlier = self.upstream.lock().slot_position.max(self.wal.oldest());
        self.rep.watermark(Level::Flush).max(earlier)
    }

    /// Syncs the slots, and removes the WAL that is confirmed and that nobody needs. Blocks.
    pub fn tidy(&self, keep_bytes: u64) -> Result<()> {
        // A failure leaves the slots where they were, and removing WAL may be what cures it.
        let synced = self.slots.sync();
        let status = self.rep.status();
        let streaming =
            status.standbys().iter().filter(|row| row.snapshot().state() != State::Startup);
        let needs = streaming.map(|row| match row.snapshot().positions().get(Level::Flush) {
            Lsn::ZERO => row.sent(),
            flushed => flushed.min(row.sent()),
        });
        let kept = Lsn::new(status.wal_end().get().saturating_sub(keep_bytes));
        let wanted = needs.fold(kept.min(self.confirmed()), Lsn::min);
        self.wal.remove_before(self.slots.trim(self.wal.origin.segment_start(wanted)))?;
        Ok(synced?)
    }
}
