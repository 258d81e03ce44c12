//! The bytes of a segment.
//!
//! # A torn tail, or damage
//!
//! The frames of one write are a *batch*. A power cut can leave holes anywhere in the last batch,
//! with good frames after them. So each frame says where its batch starts, and all before that was
//! synced when it was written. A bad frame is damage if a good one says that it had been synced.
//! Damage that leaves no later batch to say so cannot be told from a torn write. The node then
//! has only the mark in its state to go by.
//!
//! A frame's checksum covers its offset and a random number of its segment. So a record that
//! happens to hold a frame, or old bytes that a file system shows, cannot pass for one.

use std::io;

use super::files::File;
use crate::cluster::failover::FormatError;
use crate::cluster::failover::codec::{Field, fields};
use crate::stored::{self, Unsealed};

const MAGIC: &[u8; 8] = b"SYNCWLOG";
const VERSION: u32 = 1;
const WHAT: &str = "segment's header";

/// The same in every version.
pub(super) const HEADER_BYTES: u64 = 48;
const FRAME_HEADER_BYTES: usize = 20;
/// A read checks whole frames.
const MOST_PAYLOAD_BYTES: usize = 64 * 1024;
const SCAN_BYTES: usize = 4 * MOST_PAYLOAD_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    /// Random, and never zero.
    pub(super) id: u64,
    /// The id of the segment that holds the byte before `start`, or zero.
    pub(super) previous: u64,
    pub(super) start: u64,
    /// Where the last record before `start` ends.
    pub(super) record_end: u64,
}

fields!(Header { id, previous, start, record_end });

impl Header {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut body = Vec::new();
        self.put(&mut body);
        stored::seal(MAGIC, VERSION, &body)
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        let header = match stored::unseal(MAGIC, bytes) {
            Some(Unsealed { version: VERSION, body }) => Self::from_whole(body),
            Some(Unsealed { version, .. }) => {
                return Err(FormatError::UnknownVersion { what: WHAT, version });
            }
            None => None,
        };
        header
            .filter(|it| it.record_end <= it.start && it.start <= u64::MAX / 2)
            .ok_or(FormatError::Damaged(WHAT))
    }
}

/// Where a frame is: in the log, and in its segment's file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) position: u64,
    pub(super) offset: u64,
}

impl Place {
    pub(super) fn first_of(header: &Header) -> Self {
        Self { position: header.start, offset: HEADER_BYTES }
    }

    pub(super) fn after(self, payload_bytes: usize) -> Self {
        let bytes = payload_bytes as u64;
        Self {
            position: self.position + bytes,
            offset: self.offset + FRAME_HEADER_BYTES as u64 + bytes,
        }
    }
}

struct FrameHeader {
    length: u32,
    payload_checksum: u32,
    batch_offset: u64,
}

impl FrameHeader {
    fn encode(&self, id: u64, offset: u64) -> [u8; FRAME_HEADER_BYTES] {
        let mut salted = [0; 16 + FRAME_HEADER_BYTES];
        salted[..8].copy_from_slice(&id.to_be_bytes());
        salted[8..16].copy_from_slice(&offset.to_be_bytes());
        salted[16..20].copy_from_slice(&self.length.to_be_bytes());
        salted[20..24].copy_from_slice(&self.payload_checksum.to_be_bytes());
        salted[24..32].copy_from_slice(&self.batch_offset.to_be_bytes());
        let checksum = crc32fast::hash(&salted[..32]);
        salted[32..].copy_from_slice(&checksum.to_be_bytes());
        std::array::from_fn(|index| salted[16 + index])
    }

    /// Reads the one at the front of `bytes`, if it was written at that `offset` of the segment `id`.
    fn decode(bytes: &[u8], id: u64, offset: u64) -> Option<Self> {
        let (length, rest) = bytes.split_first_chunk()?;
        let (payload_checksum, rest) = rest.split_first_chunk()?;
        let header = Self {
            length: u32::from_be_bytes(*length),
            payload_checksum: u32::from_be_bytes(*payload_checksum),
            batch_offset: u64::from_be_bytes(*rest.first_chunk()?),
        };
        let is_plausible = (1..=MOST_PAYLOAD_BYTES).contains(&(header.length as usize))
            && (HEADER_BYTES..=offset).contains(&header.batch_offset);
        (is_plausible && bytes.starts_with(&header.encode(id, offset))).then_some(header)
    }
}

/// A frame whose header is good.
pub(super) struct Frame<'a> {
    pub(super) place: Place,
    pub(super) length: usize,
    payload: &'a [u8],
    checksum: u32,
}

impl<'a> Frame<'a> {
    pub(super) fn payload(&self) -> Option<&'a [u8]> {
        Some(self.payload).filter(|payload| crc32fast::hash(payload) == self.checksum)
    }
}

/// The frames in `bytes`, which were read from `place`, up to the first that is bad or not all there.
pub(super) fn frames(
    mut bytes: &[u8],
    id: u64,
    mut place: Place,
) -> impl Iterator<Item = Frame<'_>> {
    std::iter::from_fn(move || {
        let header = FrameHeader::decode(bytes, id, place.offset)?;
        let length = header.length as usize;
        let payload;
        (payload, bytes) = bytes[FRAME_HEADER_BYTES..].split_at_checked(length)?;
        let frame = Frame { place, length, payload, checksum: header.payload_checksum };
        place = place.after(length);
        Some(frame)
    })
}

/// Calls `visit` with each good frame, and returns the place of the first that is not.
pub(super) fn scan(
    file: &dyn File,
    header: &Header,
    mut visit: impl FnMut(Place),
) -> io::Result<Place> {
    let mut place = Place::first_of(header);
    loop {
        let (bytes, before) = (file.read(place.offset, SCAN_BYTES)?, place);
        for frame in frames(&bytes, header.id, place).take_while(|frame| frame.payload().is_some())
        {
            visit(place);
            place = place.after(frame.length);
        }
        if place == before {
            return Ok(place);
        }
    }
}

/// Whether some later frame says that the bytes at `offset` had been synced.
pub(super) fn was_synced(file: &dyn File, id: u64, offset: u64) -> io::Result<bool> {
    static ZEROS: [u8; SCAN_BYTES + FRAME_HEADER_BYTES] = [0; SCAN_BYTES + FRAME_HEADER_BYTES];
    for start in (offset..file.length()?).step_by(SCAN_BYTES) {
        let bytes = file.read(start, ZEROS.len())?;
        let is_later = |(at, bytes)| {
            FrameHeader::decode(bytes, id, at).is_some_and(|it| it.batch_offset > offset)
        };
        if !ZEROS.starts_with(&bytes)
            && (start..).zip(bytes.windows(FRAME_HEADER_BYTES)).any(is_later)
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Appended bytes, laid out as frames whose headers are still blank.
pub(super) struct Batch {
    bytes: Vec<u8>,
    end: u64,
}

const FRAME_BYTES: usize = FRAME_HEADER_BYTES + MOST_PAYLOAD_BYTES;

impl Batch {
    /// For a log that ends at `end`.
    pub(super) fn new(end: u64) -> Self {
        Self { bytes: Vec::new(), end }
    }

    pub(super) fn end(&self) -> u64 {
        self.end
    }

    pub(super) fn push(&mut self, mut data: &[u8]) {
        self.end += data.len() as u64;
        while !data.is_empty() {
            if self.bytes.len() % FRAME_BYTES == 0 {
                self.bytes.extend([0; FRAME_HEADER_BYTES]);
            }
            let part;
            (part, data) =
                data.split_at(data.len().min(FRAME_BYTES - self.bytes.len() % FRAME_BYTES));
            self.bytes.extend_from_slice(part);
        }
    }

    /// Takes the frames, and goes on in the memory of `spent`.
    pub(super) fn take(&mut self, mut spent: Vec<u8>) -> Vec<u8> {
        spent.clear();
        std::mem::replace(&mut self.bytes, spent)
    }
}

/// Fills in the headers of a batch's frames, for that place of the segment `id`. Calls `visit` with
/// each, and returns the place after them.
pub(super) fn seal(
    frames: &mut [u8],
    id: u64,
    batch: Place,
    mut visit: impl FnMut(Place, &[u8]) -> io::Result<()>,
) -> io::Result<Place> {
    frames.chunks_mut(FRAME_BYTES).try_fold(batch, |place, frame| {
        let (blank, payload) = frame.split_at_mut(FRAME_HEADER_BYTES);
        let (length, payload_checksum) = (payload.len() as u32, crc32fast::hash(payload));
        let header = FrameHeader { length, payload_checksum, batch_offset: batch.offset };
        blank.copy_from_slice(&header.encode(id, place.offset));
        visit(place, payload).map(|()| place.after(payload.len()))
    })
}
