//! What a node needs of its log.

use std::io;

use crate::cluster::failover::Store;
use crate::lsn::Lsn;

/// What a node puts in front of each record, for a log that [wants it](Log::IS_LENGTH_PREFIXED).
#[derive(Clone, Copy, Debug)]
pub(super) struct Prefix(pub(super) [u8; Self::BYTES]);

impl Prefix {
    pub(super) const BYTES: usize = 6;
    /// No text starts with this, so a log can refuse a record that comes without a prefix.
    const MARK: [u8; 2] = [0xF5, 0x52];

    #[inline]
    pub(super) fn of(length: u32) -> Self {
        let ([a, b], [c, d, e, f]) = (Self::MARK, length.to_be_bytes());
        Self([a, b, c, d, e, f])
    }

    /// How many bytes of the log the record takes with its prefix, or `None` if this is not one.
    pub(super) fn record_bytes(self) -> Option<u64> {
        let Self([a, b, length @ ..]) = self;
        ([a, b] == Self::MARK).then(|| Self::BYTES as u64 + u64::from(u32::from_be_bytes(length)))
    }
}

/// A node's write-ahead log: bytes at positions, in records of the host's own format. Use
/// [`FileLog`](super::driver::FileLog), or [check](crate::conformance::check_log) your own.
///
/// One call at a time changes it. Reads may overlap each other and any change but a
/// truncation. A call that may take long should not block the runtime: use `spawn_blocking`.
///
/// An append, a truncation or a mending is never dropped, unless the runtime shuts down. A read is
/// dropped when nobody needs it any more, and any other call if it hangs while the node opens or
/// stops.
///
/// An error or a panic stops the node, except in a read for a peer. [`Damage`](super::driver::Damage)
/// has the log repaired.
///
/// ```
#[doc = include_str!("../../examples/snippets/memory_log.rs")]
/// ```
pub trait Log: Send + Sync + 'static {
    /// Whether the primary puts a prefix in front of each record, so that a record needs no format of
    /// its own. That is the bytes `F5 52`, and the record's length in four big-endian bytes. All the
    /// logs of a cluster must agree on this. A `FileLog` refuses a record that has no prefix.
    const IS_LENGTH_PREFIXED: bool = false;

    /// Where the node keeps its promise and its history, such as a
    /// [`FileStore`](crate::failover::FileStore) beside the log. Whatever destroys the log must
    /// destroy this too: that is how a node knows that it has lost WAL. If you find the state
    /// without the log, report [`Damage`](super::driver::Damage) rather than an empty log, or a
    /// failover can lose commits.
    fn state(&self) -> &impl Store;

    /// The position of the oldest WAL that it still has. A log that removes old WAL must implement
    /// this, and may remove only what is confirmed.
    fn start(&self) -> impl Future<Output = io::Result<Lsn>> + Send {
        async { Ok(Lsn::ZERO) }
    }

    /// The end of the last whole record. What follows it is truncated. Unless `known` is zero, a
    /// record ends there, and the search may start from it.
    ///
    /// It is called when the node opens, when a crash may have left a torn tail, and before the
    /// node leads, when the old primary's stream may have broken off in mid-record.
    ///
    /// **Damage to what was synced is an error, not the end.** The node notices a log that has become
    /// shorter, but only down to a mark that it stores about once a second. So if a bad record has good
    /// ones after it, fail with [`Damage`](super::driver::Damage). The node then asks again with that
    /// mark, which the log may no longer reach. Pass over damage before `known` if you can.
    fn end_of_records(&self, known: Lsn) -> impl Future<Output = io::Result<Lsn>> + Send;

    /// Writes `data` at `start`, which is the end of the log. On a standby it can begin or end in
    /// the middle of a record.
    fn append(&self, start: Lsn, data: &[u8]) -> impl Future<Output = io::Result<()>> + Send;

    /// Removes all after `end`, which may be in the middle of a record.
    fn truncate(&self, end: Lsn) -> impl Future<Output = io::Result<()>> + Send;

    /// Makes every append and truncation so far durable, those of an earlier process too.
    fn sync(&self) -> impl Future<Output = io::Result<()>> + Send;

    /// Fills `buffer` with the bytes from `start` on, which have been synced.
    fn read(&self, start: Lsn, buffer: &mut [u8]) -> impl Future<Output = io::Result<()>> + Send;

    /// Durably puts `data` in the place of the synced bytes from `start` on, some of which are damaged.
    /// It is a peer's copy of them, and a crash must not harm the rest.
    ///
    /// By default this is [unsupported](io::ErrorKind::Unsupported). A damaged log is then cut, and
    /// fetched again from there on.
    fn mend(&self, start: Lsn, data: &[u8]) -> impl Future<Output = io::Result<()>> + Send {
        let _ = (start, data);
        async { Err(io::ErrorKind::Unsupported.into()) }
    }
}
