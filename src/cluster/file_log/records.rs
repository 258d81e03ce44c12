//! Records in a log's bytes: each is a prefix with its length, and then that many bytes.

use std::fmt;
use std::io::{self, ErrorKind};
use std::ops::Range;

use crate::cluster::log::Prefix;
use crate::lsn::Lsn;

/// Some whole records of a [`FileLog`](super::FileLog), in order.
#[derive(Clone)]
pub struct Records {
    start: u64,
    bytes: Vec<u8>,
}

impl Records {
    /// `read` gives so many bytes of the log, from a position.
    pub(super) fn read(
        read: impl Fn(u64, usize) -> io::Result<Vec<u8>>,
        range: Range<Lsn>,
        usual_bytes: u64,
    ) -> io::Result<Self> {
        let (start, there) = (range.start.get(), range.end.get().saturating_sub(range.start.get()));
        let mut bytes = read(start, there.min(usual_bytes) as usize)?;
        let first = first_record_bytes(&bytes).unwrap_or(0);
        if (bytes.len() as u64 + 1..=there).contains(&first) {
            bytes = read(start, first as usize)?;
        }
        let mut ends = RecordEnds::new(start);
        ends.pass(&bytes)?;
        bytes.truncate((ends.last() - start) as usize);
        Ok(Self { start, bytes })
    }

    /// Each record, with the position of its end.
    pub fn iter(&self) -> impl Iterator<Item = (Lsn, &[u8])> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || {
            let record;
            (record, rest) = rest.split_at(first_record_bytes(rest)? as usize);
            Some((Lsn::new(self.end().get() - rest.len() as u64), &record[Prefix::BYTES..]))
        })
    }

    /// Where the last record ends, and so where to go on reading.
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

fn first_record_bytes(bytes: &[u8]) -> Option<u64> {
    Prefix(*bytes.first_chunk()?).record_bytes()
}

/// Follows where records end, in bytes that come in pieces of any size.
#[derive(Clone, Copy, Debug)]
pub(super) struct RecordEnds {
    last: u64,
    /// How many bytes have come since, and the first of them.
    since: u64,
    prefix: Prefix,
}

impl RecordEnds {
    /// The next byte is at `end`, where a record ends.
    pub(super) fn new(end: u64) -> Self {
        Self { last: end, since: 0, prefix: Prefix::of(0) }
    }

    pub(super) fn last(&self) -> u64 {
        self.last
    }

    /// Fails at the first byte that should begin a prefix, and does not.
    pub(super) fn pass(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let known = self.since.min(Prefix::BYTES as u64) as usize;
            self.prefix.0[known..]
                .iter_mut()
                .zip(bytes)
                .for_each(|(missing, &byte)| *missing = byte);
            // While the prefix is incomplete this is wrong, but the bytes run out before it matters.
            let length = self.prefix.record_bytes().ok_or_else(|| {
                let why = format!("no record starts at {}", Lsn::new(self.last));
                io::Error::new(ErrorKind::InvalidInput, why)
            })?;
            let taken = (length - self.since).min(bytes.len() as u64);
            (self.since, bytes) = (self.since + taken, &bytes[taken as usize..]);
            if self.since == length {
                *self = Self::new(self.last + length);
            }
        }
        Ok(())
    }
}
