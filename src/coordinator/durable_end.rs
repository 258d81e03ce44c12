//! Lets a host send WAL while it is still syncing it.

use std::fmt;

use super::SyncRep;
use crate::decide::Shared;
use crate::lsn::Lsn;
use crate::sync::OrderedArc;
use crate::wait::Counter;

/// Tells the coordinator how far the primary has synced its own WAL. Nothing beyond that is
/// confirmed, at any level, and an empty policy ends no wait beyond it.
///
/// ```
/// # use syncrep::{Level, Lsn, Positions, Standby, SyncRep};
/// let rep = SyncRep::new("a".parse()?, Lsn::ZERO, 4)?;
/// let (durable_end, mut a) = (rep.overlap_syncs(), rep.register(Standby::new("a"))?);
///
/// let commit = Lsn::new(100);
/// rep.advance_wal_end(commit); // It is written. Begin to sync it, and send it meanwhile.
/// a.reply(Positions::all(commit))?;
/// assert!(!rep.is_confirmed(commit, Level::Flush));
///
/// durable_end.advance(commit); // The sync has returned.
/// assert!(rep.is_confirmed(commit, Level::Flush));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[must_use = "no new WAL is confirmed until this says that it is synced"]
pub struct DurableEnd(OrderedArc<Shared>);

impl SyncRep {
    /// For a host that sends WAL while it syncs it, so that a commit takes one sync and not two in
    /// a row. Call it before publishing any WAL that is not synced.
    ///
    /// After a crash, standbys can then have WAL that the primary has lost. Other WAL must not pass
    /// for it. So restart in a new term, or on a new timeline, and have them truncate.
    pub fn overlap_syncs(&self) -> DurableEnd {
        self.shared.queues.progress.begin_cap();
        DurableEnd(self.for_feed())
    }

    /// How far the primary has synced its WAL. Unless syncs [overlap](Self::overlap_syncs), that is
    /// the [end of WAL](Self::wal_end).
    pub fn durable_end(&self) -> Lsn {
        self.shared.queues.progress.get(Counter::DurableEnd).into()
    }
}

impl DurableEnd {
    /// Says that the WAL is synced up to `lsn`, and releases what the standbys have already. It
    /// publishes that WAL too. A lower value than before is ignored.
    ///
    /// Like a reply, it takes slot mutexes, one at a time, and may run wakers.
    pub fn advance(&self, lsn: Lsn) {
        self.0.advance_durable_end(lsn);
    }
}

impl fmt::Debug for DurableEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DurableEnd")
            .field(&Lsn::new(self.0.queues.progress.get(Counter::DurableEnd)))
            .finish()
    }
}
