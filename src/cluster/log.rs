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
/// Calls that change the log never overlap each other. Reads may overlap each other, and any change except
/// a truncation. A call that may take long should not block the runtime: use `spawn_blocking`.
///
/// The node never drops the future of `append`, `truncate` or `mend`, unless the runtime shuts down. It
/// drops a read that is no longer needed, and any other call that hangs while the node opens or stops.
///
/// An error or a panic stops the node, except in a read for a peer or a scrub. Return
/// [`Damage`](super::driver::Damage) to have the log repaired instead.
///
/// ```
#[doc = include_str!("../../examples/snippets/memory_log.rs")]
/// ```
pub trait Log: Send + Sync + 'static {
    /// Whether the primary puts a length prefix in front of each record, so that records need no framing of
    /// their own. The prefix is the bytes `F5 52`, then the record's length as a big-endian `u32`. All the
    /// logs of a cluster must agree on this. A `FileLog` refuses a record that has no prefix.
    const IS_LENGTH_PREFIXED: bool = false;

    /// Where the node keeps its promise and its history, such as a
    /// [`FileStore`](crate::failover::FileStore) beside the log. Whatever destroys the log must destroy
    /// this state too: that is how a node knows that it has lost WAL. If you find the state without the
    /// log, report [`Damage`](super::driver::Damage) rather than an empty log, or a failover can lose
    /// commits.
    fn state(&self) -> &impl Store;

    /// The position of the oldest WAL in the log. A log that removes old WAL must implement this, and may
    /// remove only what is confirmed.
    fn start(&self) -> impl Future<Output = io::Result<Lsn>> + Send {
        async { Ok(Lsn::ZERO) }
    }

    /// The end of the last whole record. The node truncates whatever follows. `known` is zero or the end of
    /// some record, so the search may start there.
    ///
    /// The node calls this as it opens, since a crash may have left a torn tail, and before it becomes the
    /// primary, since the old primary's stream may have broken off in mid-record.
    ///
    /// **Report damage to synced WAL as an error, not as the end of the log.** The node stores its synced
    /// position only every tenth of the timeout (one second by default), and cannot detect the loss of WAL
    /// beyond that position. So if a bad record has good ones after it, fail with
    /// [`Damage`](super::driver::Damage). The node then calls again with the stored position as `known`,
    /// which may be beyond the end of the damaged log. Skip damage before `known` if you can.
    fn end_of_records(&self, known: Lsn) -> impl Future<Output = io::Result<Lsn>> + Send;

    /// Writes `data` at `start`, which is the end of the log. On a standby, `data` can begin or end in the
    /// middle of a record.
    fn append(&self, start: Lsn, data: &[u8]) -> impl Future<Output = io::Result<()>> + Send;

    /// Removes everything after `end`, which may be in the middle of a record.
    fn truncate(&self, end: Lsn) -> impl Future<Output = io::Result<()>> + Send;

    /// Makes every append and truncation so far durable, including those that an earlier process left
    /// unsynced.
    fn sync(&self) -> impl Future<Output = io::Result<()>> + Send;

    /// Fills `buffer` with the bytes from `start` on, which have been synced.
    fn read(&self, start: Lsn, buffer: &mut [u8]) -> impl Future<Output = io::Result<()>> + Send;

    /// Durably overwrites the synced bytes from `start` on, some of which are damaged, with `data`, a
    /// peer's copy of them. A crash during the call must not harm the rest of the log.
    ///
    /// By default this is [unsupported](io::ErrorKind::Unsupported). The node then truncates the log at the
    /// damage, and fetches the rest again.
    fn mend(&self, start: Lsn, data: &[u8]) -> impl Future<Output = io::Result<()>> + Send {
        let _ = (start, data);
        async { Err(io::ErrorKind::Unsupported.into()) }
    }
}
