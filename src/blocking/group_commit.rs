//! Lets one sync serve every committer that appended while the last one was under way.
//!
//! A committer appends under a mutex. If no sync is under way it makes one itself, for all that has
//! been appended, and then publishes that end of WAL. Otherwise it waits for that sync's end to be
//! published, and looks again.
//!
//! # Invariants
//!
//! - The end of WAL is published only once it is durable, and only at the end of a record.
//! - A sync is under way exactly while `syncing_to` is beyond the published end. A failed sync
//!   counts as under way for ever, so it is never retried: a retry could report success although
//!   the bytes are lost.
//! - A failure closes the coordinator, which ends the others' waits.

use super::{Error, Wal};
use crate::coordinator::SyncRep;
use crate::lsn::Lsn;
use crate::sync::Mutex;

#[derive(Debug)]
pub(super) struct GroupCommit(Mutex<Ends>);

#[derive(Debug)]
struct Ends {
    appended: Lsn,
    syncing_to: Lsn,
    /// Whether an append may have left a part of its record.
    is_torn: bool,
}

/// Closes the coordinator unless it is forgotten, so that a panic counts as a failure too.
struct CloseOnFailure<'a>(&'a SyncRep);

impl Drop for CloseOnFailure<'_> {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl GroupCommit {
    pub(super) fn new(end: Lsn) -> Self {
        Self(Mutex::new(Ends { appended: end, syncing_to: end, is_torn: false }))
    }

    /// Returns the end of `record`, once that is durable and published.
    pub(super) fn append(
        &self,
        rep: &SyncRep,
        wal: &impl Wal,
        record: &[u8],
    ) -> Result<Lsn, Error> {
        let guard = CloseOnFailure(rep);
        let end = self.write(rep, wal, record)?;
        self.sync_up_to(rep, wal, end)?;
        std::mem::forget(guard);
        Ok(end)
    }

    fn write(&self, rep: &SyncRep, wal: &impl Wal, record: &[u8]) -> Result<Lsn, Error> {
        let mut ends = self.0.lock();
        if rep.is_closed() || std::mem::replace(&mut ends.is_torn, true) {
            return Err(Error::Closed);
        }
        // Somebody else has published WAL. The position that we would return could be confirmed
        // before the standbys have our record.
        let published = rep.wal_end();
        if published > ends.appended {
            return Err(Error::WrongEnd { wal: ends.appended, published });
        }
        wal.append(record).map_err(Error::Wal)?;
        ends.appended = Lsn::new(ends.appended.get() + record.len() as u64);
        ends.is_torn = false;
        Ok(ends.appended)
    }

    fn sync_up_to(&self, rep: &SyncRep, wal: &impl Wal, end: Lsn) -> Result<(), Error> {
        loop {
            let published = rep.wal_end();
            if published >= end {
                return Ok(());
            }
            if rep.is_closed() {
                return Err(Error::Closed);
            }
            let mut ends = self.0.lock();
            let is_under_way = ends.syncing_to > published;
            if !is_under_way {
                ends.syncing_to = ends.appended;
            }
            let syncing_to = ends.syncing_to;
            drop(ends);

            if is_under_way {
                // However this ends, the next round finds out why.
                let _ = rep.watch_wal_end(syncing_to).block();
            } else {
                wal.sync().map_err(Error::Wal)?;
                rep.advance_wal_end(syncing_to);
            }
        }
    }
}
