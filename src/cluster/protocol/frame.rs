//! Puts each message in a frame, with its length, its version and a checksum.

use std::sync::Arc;

use super::Message;
use crate::cluster::failover::FormatError;
use crate::cluster::failover::codec::{Field, Version, Versioned};
use crate::limits;
use crate::sender::{SenderMessage, StandbyMessage};

const WHAT: &str = "message";
const LENGTH_BYTES: usize = 4;
pub(super) const CHECKSUM_BYTES: usize = 4;

impl<'a> Message<'a> {
    /// Appends it to `out`, as one frame. The limits on WAL, names and histories keep it small
    /// enough to be read.
    pub(crate) fn encode(&self, version: Version, out: &mut Vec<u8>) {
        let start = open_frame(version, out);
        self.put_payload(version, out);
        close_frame(start, out);
    }

    /// Reads one whole frame, of the length that [`frame_length`] gave.
    pub(crate) fn decode(frame: &'a [u8]) -> Result<(Version, Self), FormatError> {
        let damaged = || FormatError::Damaged(WHAT);
        let (checked, checksum) = frame.split_at(frame.len() - CHECKSUM_BYTES);
        let is_intact = crc32fast::hash(checked).to_be_bytes() == checksum;
        let (&version, payload) =
            checked[LENGTH_BYTES..].split_first().filter(|_| is_intact).ok_or_else(damaged)?;
        let version = Version::new(version.into(), WHAT)?;
        Ok((version, Self::from_payload(version, payload).ok_or_else(damaged)?))
    }

    fn put_payload(&self, version: Version, out: &mut Vec<u8>) {
        fn tagged(tag: u8, out: &mut Vec<u8>) -> &mut Vec<u8> {
            out.push(tag);
            out
        }
        match self {
            Self::Hello(hello) => hello.put_as(version, tagged(b'H', out)),
            Self::Fetch(hello) => hello.put_as(version, tagged(b'G', out)),
            Self::Welcome(welcome) => welcome.put_as(version, tagged(b'W', out)),
            Self::Poll(hello) => hello.put_as(version, tagged(b'P', out)),
            Self::Polled(report) => report.put_as(version, tagged(b'p', out)),
            Self::Fence(fence) => fence.put_as(version, tagged(b'F', out)),
            Self::Report(report) => report.put_as(version, tagged(b'R', out)),
            Self::Refused(refused) => refused.put_as(version, tagged(b'E', out)),
            Self::Confirmed(lsn) => lsn.put(tagged(b'C', out)),
            Self::Probe(number) => number.put(tagged(b'Q', out)),
            Self::Echo(number, readiness) => (*number, *readiness).put(tagged(b'q', out)),
            Self::Heartbeat(is_healthy) => is_healthy.put(tagged(b'A', out)),
            Self::Overview(overview) => overview.put(tagged(b'S', out)),
            Self::Barrier(number) => number.put(tagged(b'N', out)),
            Self::BarrierAt(number, position) => (*number, *position).put(tagged(b'n', out)),
            Self::Invite => out.push(b'I'),
            Self::Declined(why) => why.put(tagged(b'i', out)),
            Self::Base(welcome) => welcome.put_as(version, tagged(b'B', out)),
            Self::Chunk(offset, bytes) => {
                offset.put(tagged(b'b', out));
                out.reserve(bytes.len() + CHECKSUM_BYTES);
                out.extend_from_slice(bytes);
            }
            Self::BaseEnd(bytes) => bytes.put(tagged(b'Z', out)),
            Self::Borrow(start, hello) => {
                start.put(tagged(b'M', out));
                hello.put_as(version, out);
            }
            Self::Lent(wal) => tagged(b'm', out).extend_from_slice(wal),
            Self::Sender(message) => message.encode(out),
            Self::Standby(message) => message.encode(out),
        }
    }

    fn from_payload(version: Version, payload: &'a [u8]) -> Option<Self> {
        fn boxed<T: Versioned>(version: Version, body: &[u8]) -> Option<Box<T>> {
            T::from_whole_as(version, body).map(Box::new)
        }
        let (tag, body) = payload.split_first()?;
        match tag {
            b'w' | b'k' => SenderMessage::decode(payload).ok().map(Self::Sender),
            b'r' | b'h' => StandbyMessage::decode(payload).ok().map(Self::Standby),
            b'C' => Field::from_whole(body).map(Self::Confirmed),
            b'H' => boxed(version, body).map(Self::Hello),
            b'G' => boxed(version, body).map(Self::Fetch),
            b'W' => boxed(version, body).map(Self::Welcome),
            b'F' => boxed(version, body).map(Self::Fence),
            b'R' => boxed(version, body).map(Self::Report),
            b'E' => Versioned::from_whole_as(version, body).map(Self::Refused),
            _ if version == Version::One => None,
            b'P' => boxed(version, body).map(Self::Poll),
            b'p' => boxed(version, body).map(Self::Polled),
            b'Q' => Field::from_whole(body).map(Self::Probe),
            b'q' => {
                Field::from_whole(body).map(|(number, readiness)| Self::Echo(number, readiness))
            }
            b'A' => Field::from_whole(body).map(Self::Heartbeat),
            b'S' => Field::from_whole(body).map(Arc::new).map(Self::Overview),
            b'N' => Field::from_whole(body).map(Self::Barrier),
            b'n' => Field::from_whole(body).map(|(number, at)| Self::BarrierAt(number, at)),
            b'I' => body.is_empty().then_some(Self::Invite),
            b'i' => Field::from_whole(body).map(Self::Declined),
            b'B' => boxed(version, body).map(Self::Base),
            b'b' => body
                .split_first_chunk()
                .map(|(at, bytes)| Self::Chunk(u64::from_be_bytes(*at), bytes)),
            b'M' => {
                let (start, hello) = body.split_first_chunk()?;
                boxed(version, hello)
                    .map(|hello| Self::Borrow(u64::from_be_bytes(*start).into(), hello))
            }
            b'm' => Some(Self::Lent(body)),
            b'Z' => Field::from_whole(body).map(Self::BaseEnd),
            _ => None,
        }
    }
}

/// Returns where the frame starts.
pub(super) fn open_frame(version: Version, out: &mut Vec<u8>) -> usize {
    out.extend([0, 0, 0, 0, version as u8]);
    out.len() - LENGTH_BYTES - 1
}

pub(super) fn close_frame(start: usize, out: &mut Vec<u8>) {
    let length = out.len() - start - LENGTH_BYTES;
    debug_assert!(length <= limits::ENCODED_BYTES);
    out[start..][..LENGTH_BYTES].copy_from_slice(&(length as u32).to_be_bytes());
    out.extend(crc32fast::hash(&out[start..]).to_be_bytes());
}

/// The length of the frame at the front of `input`, once all of it is there.
pub(crate) fn frame_length(input: &[u8]) -> Result<Option<usize>, FormatError> {
    let Some(length) = input.first_chunk() else { return Ok(None) };
    match u32::from_be_bytes(*length) as usize {
        length if length > limits::ENCODED_BYTES => Err(FormatError::TooLarge(WHAT)),
        length => Ok(Some(LENGTH_BYTES + length + CHECKSUM_BYTES).filter(|&it| it <= input.len())),
    }
}
