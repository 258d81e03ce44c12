//! The payloads of CopyData in a replication stream. Numbers are big-endian.

use std::error::Error;
use std::fmt;
use std::time::{Duration, SystemTime};

use crate::activity::Feedback;
use crate::level::{Level, Positions};
use crate::lsn::Lsn;

/// A peer's clock, in microseconds since the year 2000 began. No decision depends on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(i64);

impl Timestamp {
    /// The time `micros` after 2000-01-01 00:00 UTC.
    pub const fn from_micros(micros: i64) -> Self {
        Self(micros)
    }

    /// The microseconds since 2000-01-01 00:00 UTC.
    pub const fn as_micros(self) -> i64 {
        self.0
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        let micros = |span: Duration| i64::try_from(span.as_micros()).unwrap_or(i64::MAX);
        let since = time.duration_since(SystemTime::UNIX_EPOCH + Duration::from_secs(946_684_800));
        Self(since.map_or_else(|before| -micros(before.duration()), micros))
    }
}

/// A message from a sender to its standby.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SenderMessage<'a> {
    /// `w`: WAL, or the output of logical decoding.
    Wal {
        /// Where `data` starts.
        start: Lsn,
        /// The end of the sender's WAL.
        wal_end: Lsn,
        /// The sender's clock.
        time: Timestamp,
        /// The bytes.
        data: &'a [u8],
    },
    /// `k`: a keepalive.
    Keepalive {
        /// How far the sender has got.
        position: Lsn,
        /// The sender's clock.
        time: Timestamp,
        /// Whether the standby should reply at once.
        reply_requested: bool,
    },
}

/// A message from a standby to its sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StandbyMessage {
    /// `r`: a reply.
    Reply {
        /// How far the standby has got.
        positions: Positions,
        /// The standby's clock.
        time: Timestamp,
        /// Whether the sender should answer at once.
        reply_requested: bool,
    },
    /// `h`: hot standby feedback.
    Feedback {
        /// What the standby still needs.
        feedback: Feedback,
        /// The standby's clock.
        time: Timestamp,
    },
}

impl<'a> SenderMessage<'a> {
    /// Reads a payload. As in PostgreSQL, bytes that trail a keepalive are ignored.
    ///
    /// # Errors
    ///
    /// If it is empty, too short, or neither `w` nor `k`.
    pub fn decode(payload: &'a [u8]) -> Result<Self, DecodeError> {
        match *payload.first().ok_or(DecodeError::Empty)? {
            b'w' => {
                let ([start, wal_end, time], data) = words(payload, 25)?;
                let time = Timestamp(time as i64);
                Ok(Self::Wal { start: start.into(), wal_end: wal_end.into(), time, data })
            }
            b'k' => {
                let ([position, time], flag) = words(payload, 18)?;
                let (time, reply_requested) = (Timestamp(time as i64), flag[0] != 0);
                Ok(Self::Keepalive { position: position.into(), time, reply_requested })
            }
            tag => Err(DecodeError::UnknownTag(tag)),
        }
    }

    /// Appends the payload to `out`.
    pub fn encode(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Wal { start, wal_end, time, data } => {
                put(out, b'w', &[start.get(), wal_end.get(), time.0 as u64], data);
            }
            Self::Keepalive { position, time, reply_requested } => {
                put(out, b'k', &[position.get(), time.0 as u64], &[reply_requested.into()]);
            }
        }
    }
}

impl StandbyMessage {
    /// Reads a payload. As in PostgreSQL, trailing bytes are ignored.
    ///
    /// # Errors
    ///
    /// If it is empty, too short, or neither `r` nor `h`.
    pub fn decode(payload: &[u8]) -> Result<Self, DecodeError> {
        match *payload.first().ok_or(DecodeError::Empty)? {
            b'r' => {
                let ([write, flush, apply, time], flag) = words(payload, 34)?;
                let positions = Positions::new(write.into(), flush.into(), apply.into());
                let (time, reply_requested) = (Timestamp(time as i64), flag[0] != 0);
                Ok(Self::Reply { positions, time, reply_requested })
            }
            b'h' => {
                let ([time, xmin, catalog_xmin], _) = words(payload, 25)?;
                let [xmin, catalog_xmin] = [xmin, catalog_xmin].map(swap_epoch).map(Some);
                let feedback = Feedback::new(xmin, catalog_xmin);
                Ok(Self::Feedback { feedback, time: Timestamp(time as i64) })
            }
            tag => Err(DecodeError::UnknownTag(tag)),
        }
    }

    /// Appends the payload to `out`.
    pub fn encode(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Reply { positions, time, reply_requested } => {
                let [write, flush, apply] = Level::ALL.map(|level| positions.get(level).get());
                put(out, b'r', &[write, flush, apply, time.0 as u64], &[reply_requested.into()]);
            }
            Self::Feedback { feedback, time } => {
                let ids = [feedback.xmin(), feedback.catalog_xmin()];
                let [xmin, catalog_xmin] = ids.map(|id| id.map_or(0, swap_epoch));
                put(out, b'h', &[time.0 as u64, xmin, catalog_xmin], &[]);
            }
        }
    }
}

/// On the wire, a transaction id comes before its epoch.
fn swap_epoch(id: u64) -> u64 {
    id.rotate_left(32)
}

/// The 64-bit words after the tag, and what follows them.
fn words<const N: usize>(payload: &[u8], needed: usize) -> Result<([u64; N], &[u8]), DecodeError> {
    if payload.len() < needed {
        return Err(DecodeError::TooShort { tag: payload[0], bytes: payload.len(), needed });
    }
    let word = |n: usize| u64::from_be_bytes(std::array::from_fn(|byte| payload[1 + 8 * n + byte]));
    Ok((std::array::from_fn(word), &payload[1 + 8 * N..]))
}

fn put(out: &mut Vec<u8>, tag: u8, words: &[u64], tail: &[u8]) {
    out.reserve(1 + 8 * words.len() + tail.len());
    out.push(tag);
    out.extend(words.iter().flat_map(|word| word.to_be_bytes()));
    out.extend_from_slice(tail);
}

/// A payload is not a replication message. PostgreSQL ends such a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DecodeError {
    /// It has no bytes.
    Empty,
    /// No message in this direction starts with this byte.
    UnknownTag(u8),
    /// It ends too soon.
    #[non_exhaustive]
    TooShort {
        /// Its first byte.
        tag: u8,
        /// Its length.
        bytes: usize,
        /// The minimum length of a message with this tag.
        needed: usize,
    },
}

impl fmt::Display for DecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Empty => write!(f, "a replication message is empty"),
            Self::UnknownTag(tag) => {
                write!(f, "unexpected replication message '{}'", tag.escape_ascii())
            }
            Self::TooShort { tag, bytes, needed } => write!(
                f,
                "replication message '{}' has {bytes} bytes, but needs {needed}",
                tag.escape_ascii()
            ),
        }
    }
}

impl Error for DecodeError {}
