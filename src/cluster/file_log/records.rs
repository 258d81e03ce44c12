//! Records in a log's bytes: each is four bytes with its length, and then that many.

use std::fmt;
use std::io;
use std::ops::Range;

use super::catalog::Catalog;
use crate::cluster::log::{LENGTH_BYTES, LengthPrefix};
use crate::lsn::Lsn;

/// Some whole records of a [`FileLog`](super::FileLog), in order.
#[derive(Clone)]
pub struct Records {
    start: u64,
    bytes: Vec<u8>,
}

impl Records {
    pub(super) fn read(catalog: &Catalog, range: Range<Lsn>, usual_bytes: u64) -> io::Result<Self> {
        let (start, there) = (range.start.get(), range.end.get().saturating_sub(range.start.get()));
        let mut bytes = catalog.read(start, there.min(usual_bytes) as usize)?;
        let first = bytes.first_chunk().map_or(0, |&prefix| with_prefix(prefix));
        if (bytes.len() as u64 + 1..=there).contains(&first) {
            bytes = catalog.read(start, first as usize)?;
        }
        let mut ends = RecordEnds::new(0);
        ends.pass(&bytes);
        bytes.truncate(ends.last() as usize);
        Ok(Self { start, bytes })
    }

    /// Each record, with the position of its end.
    pub fn iter(&self) -> impl Iterator<Item = (Lsn, &[u8])> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || {
            let record;
            (record, rest) = rest.split_at(with_prefix(*rest.first_chunk()?) as usize);
            Some((Lsn::new(self.end().get() - rest.len() as u64), &record[LENGTH_BYTES..]))
        })
    }

    /// Where the last of them ends, and so where to go on reading.
    pub fn end(&self) -> Lsn {
        Lsn::new(self.start + self.bytes.len() as u64)
    }

    /// Whether the range had no whole record.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }
}

impl fmt::Debug for Records {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Records").field(&(Lsn::new(self.start)..self.end())).finish()
    }
}

/// How many bytes of the log a record takes.
fn with_prefix(prefix: LengthPrefix) -> u64 {
    LENGTH_BYTES as u64 + u64::from(u32::from_be_bytes(prefix))
}

/// Follows where records end, in bytes that come in pieces of any size.
#[derive(Clone, Copy, Debug)]
pub(super) struct RecordEnds {
    last: u64,
    /// How many bytes have come since, and the first of them.
    since: u64,
    prefix: LengthPrefix,
}

impl RecordEnds {
    /// The next byte is at `end`, where a record ends.
    pub(super) fn new(end: u64) -> Self {
        Self { last: end, since: 0, prefix: LengthPrefix::default() }
    }

    pub(super) fn last(&self) -> u64 {
        self.last
    }

    pub(super) fn pass(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let missing = self.prefix.iter_mut().skip(self.since.min(LENGTH_BYTES as u64) as usize);
            missing.zip(bytes).for_each(|(missing, &byte)| *missing = byte);
            // While the prefix is incomplete this is wrong, but the bytes run out before it matters.
            let length = with_prefix(self.prefix);
            let taken = (length - self.since).min(bytes.len() as u64);
            (self.since, bytes) = (self.since + taken, &bytes[taken as usize..]);
            if self.since == length {
                *self = Self::new(self.last + length);
            }
        }
    }
}
