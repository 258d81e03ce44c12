//! Lets a host send WAL while it is still syncing it.

use std::fmt;

use super::SyncRep;
use crate::decide::Shared;
use crate::lsn::Lsn;
use crate::sync::OrderedArc;
use crate::wait::Counter;

/// Tells the coordinator how far the primary has synced its own WAL. No position beyond this
/// *durable end* is confirmed, at any level. Even under an empty policy, a commit waits for the
/// durable end to reach it.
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
    /// Lets the host send WAL while still syncing it, so that the primary's sync runs in parallel
    /// with the standbys'. Call this before publishing any WAL that is not synced.
    ///
    /// After a crash, standbys can then have WAL that the primary has lost. If the primary wrote
    /// new WAL at the same positions, those standbys would confirm commits that they lack. So
    /// restart in a new term, or on a new timeline, and have the standbys truncate.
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
    /// Says that the WAL is synced up to `lsn`, and releases the commits up to there that the
    /// standbys already have. Also [publishes](SyncRep::advance_wal_end) `lsn` as the end of WAL. A
    /// lower value than before is ignored.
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
