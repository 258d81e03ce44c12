//! What a node with a state machine needs of its log.

use std::io;
use std::ops::Range;

use super::bases::BaseStore;
use crate::cluster::log::{Log, Prefix};
use crate::lsn::Lsn;

/// A [`Log`] that its node can trim and seed, as a state machine needs.
/// [`FileLog`](super::FileLog) is one. [Check](crate::conformance::check_trimming) your own.
///
/// Its two changes take their turn among appends and truncations, and are never dropped. Each is
/// durable when it returns, and a crash leaves it made or not made. [`Log::start`] must say what is
/// left. A read of WAL that is being trimmed may fail.
pub trait TrimmableLog: Log {
    /// Where the node keeps its bases. They must be lost or kept together with its state.
    fn bases(&self) -> &BaseStore;

    /// Removes what it conveniently can of the WAL before `position`, which has been synced. The log
    /// must still start where a record does.
    fn trim(&self, position: Lsn) -> impl Future<Output = io::Result<()>> + Send;

    /// Removes all, damaged or not. The log then starts and ends at `start`, which may be anywhere.
    fn restart(&self, start: Lsn) -> impl Future<Output = io::Result<()>> + Send;

    /// The part of `wal` that the state machine is given as its first record, or `None` if that is
    /// not all there. The next record starts where this ends. A log that is not
    /// [length-prefixed](Log::IS_LENGTH_PREFIXED) must implement it.
    ///
    /// # Errors
    ///
    /// If no record starts there.
    fn first_record(wal: &[u8]) -> io::Result<Option<Range<usize>>> {
        const { assert!(Self::IS_LENGTH_PREFIXED, "this log must implement `first_record`") };
        let Some(&prefix) = wal.first_chunk() else { return Ok(None) };
        let end = Prefix(prefix)
            .record_bytes()
            .ok_or_else(|| io::Error::other("no record starts there"))?;
        Ok((end <= wal.len() as u64).then_some(Prefix::BYTES..end as usize))
    }
}
