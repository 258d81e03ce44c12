//! What a node with a state machine needs of its log.

use std::io;
use std::ops::Range;

use super::bases::BaseStore;
use crate::cluster::log::{Log, Prefix};
use crate::lsn::Lsn;

/// A [`Log`] that its node can trim and seed, as a state machine needs.
/// [`FileLog`](super::FileLog) is one. [Check](crate::conformance::check_trimming) your own.
///
/// `trim` and `restart` never overlap another change to the log, and the node never drops their futures.
/// Each must be atomic across a crash, and durable when it returns. [`Log::start`] must then return the new
/// start. A read of WAL that is being trimmed may fail.
pub trait TrimmableLog: Log {
    /// Where the node keeps its bases. Whatever destroys the bases must destroy the node's state too, and
    /// the other way round.
    fn bases(&self) -> &BaseStore;

    /// Removes WAL before `position`, which has been synced. The log may keep some of that WAL, such as a
    /// partly used segment, but must still start at a record boundary.
    fn trim(&self, position: Lsn) -> impl Future<Output = io::Result<()>> + Send;

    /// Removes all the WAL, damaged or not. The log then starts and ends at `start`, which may be anywhere.
    fn restart(&self, start: Lsn) -> impl Future<Output = io::Result<()>> + Send;

    /// Finds the first record in `wal`, and returns the range of bytes to pass to the state machine, or
    /// `None` if the record is incomplete. The next record starts at the end of that range. A log that is
    /// not [length-prefixed](Log::IS_LENGTH_PREFIXED) must implement this method.
    ///
    /// # Errors
    ///
    /// If `wal` does not start with a record.
    fn first_record(wal: &[u8]) -> io::Result<Option<Range<usize>>> {
        const { assert!(Self::IS_LENGTH_PREFIXED, "this log must implement `first_record`") };
        let Some(&prefix) = wal.first_chunk() else { return Ok(None) };
        let end = Prefix(prefix)
            .record_bytes()
            .ok_or_else(|| io::Error::other("no record starts there"))?;
        Ok((end <= wal.len() as u64).then_some(Prefix::BYTES..end as usize))
    }
}
