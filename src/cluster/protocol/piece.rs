//! One message's worth of a primary's WAL, framed where it lies. So the log and every standby share one
//! copy, and one checksum.

use std::ops::Range;

use super::Message;
use super::frame::{CHECKSUM_BYTES, close_frame, open_frame};
use crate::cluster::failover::codec::Version;
use crate::cluster::shared_bytes::SharedBytes;
use crate::lsn::Lsn;
use crate::sender::{SenderMessage, Timestamp};

/// No node looks at the clock in a message from its primary.
pub(crate) const NO_TIME: Timestamp = Timestamp::from_micros(0);

const CONFIRMED_BYTES: usize = 18;
/// A frame that says what is confirmed, and the start of the one with the WAL.
const HEAD_BYTES: usize = CONFIRMED_BYTES + 30;

/// A [`Piece`] that is still being filled.
#[derive(Debug)]
pub(crate) struct OpenPiece {
    bytes: Vec<u8>,
    missing: usize,
}

impl OpenPiece {
    pub(crate) fn new(wal_bytes: usize) -> Self {
        let mut bytes = Vec::with_capacity(HEAD_BYTES + wal_bytes + CHECKSUM_BYTES);
        bytes.resize(HEAD_BYTES, 0);
        Self { bytes, missing: wal_bytes }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.missing == 0
    }

    /// Takes what fits, and returns the rest.
    pub(crate) fn fill<'a>(&mut self, wal: &'a [u8]) -> &'a [u8] {
        let (taken, rest) = wal.split_at(wal.len().min(self.missing));
        self.bytes.extend_from_slice(taken);
        self.missing -= taken.len();
        rest
    }

    /// `wal_end` is the end of a record, at or after its own.
    pub(crate) fn close(self, version: Version, start: Lsn, wal_end: Lsn, confirmed: Lsn) -> Piece {
        let (end, mut bytes) =
            (Lsn::new(start.get() + (self.bytes.len() - HEAD_BYTES) as u64), self.bytes);
        let mut head = Vec::with_capacity(HEAD_BYTES);
        Message::Confirmed(confirmed).encode(version, &mut head);
        open_frame(version, &mut head);
        SenderMessage::Wal { start, wal_end, time: NO_TIME, data: &[] }.encode(&mut head);
        bytes[..HEAD_BYTES].copy_from_slice(&head);
        close_frame(CONFIRMED_BYTES, &mut bytes);
        Piece { span: start..end, wal_end, confirmed, version, frames: bytes.into() }
    }
}

#[derive(Debug)]
pub(crate) struct Piece {
    pub(crate) span: Range<Lsn>,
    pub(crate) wal_end: Lsn,
    pub(crate) confirmed: Lsn,
    pub(crate) version: Version,
    pub(crate) frames: SharedBytes,
}

impl Piece {
    pub(crate) fn wal(&self) -> SharedBytes {
        self.frames.slice(HEAD_BYTES..self.frames.len() - CHECKSUM_BYTES)
    }
}
