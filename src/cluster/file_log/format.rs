//! The bytes of a segment.
//!
//! A frame's checksum covers its offset and a random number of its segment. So a record that
//! happens to hold a frame, or old bytes that a file system shows, cannot pass for one. And it
//! says where it lies in the log, so the frames after a damaged one can still be read.

use std::io;

use super::files::{self, File, PAGE_BYTES};
use crate::cluster::failover::codec::{Field, fields};
use crate::stored;

const MAGIC: &[u8; 8] = b"SYNCWLOG";
/// A new version here needs a new version of the head too, since the head is read first.
const VERSION: u32 = 1;

pub(super) const HEADER_BYTES: u64 = 32;
const FRAME_HEADER_BYTES: usize = 36;
/// A read checks whole frames.
const MOST_PAYLOAD_BYTES: usize = 64 * 1024;
const SCAN_BYTES: usize = 16 * MOST_PAYLOAD_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    /// Random.
    pub(super) id: u64,
    pub(super) start: u64,
}

fields!(Header { id, start });

impl Header {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut body = Vec::new();
        self.put(&mut body);
        stored::seal(MAGIC, VERSION, &body)
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        Self::from_whole(stored::unseal(MAGIC, bytes).filter(|it| it.version == VERSION)?.body)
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

/// A frame whose header is good.
pub(super) struct Frame<'a> {
    pub(super) place: Place,
    /// Where in the file the write began that it was part of. All before that had been synced.
    pub(super) batch_offset: u64,
    /// The end of the last record before it.
    pub(super) record_end: u64,
    payload: &'a [u8],
    payload_checksum: u32,
}

impl<'a> Frame<'a> {
    /// Returns `None` if it is damaged.
    pub(super) fn payload(&self) -> Option<&'a [u8]> {
        Some(self.payload).filter(|payload| crc32fast::hash(payload) == self.payload_checksum)
    }

    pub(super) fn end(&self) -> Place {
        self.place.after(self.payload.len())
    }

    /// For the segment `id`.
    fn header(&self, id: u64) -> [u8; FRAME_HEADER_BYTES] {
        let Self { place: Place { position, offset }, batch_offset, record_end, .. } = *self;
        let lengths = (self.payload.len() as u64) << 32 | u64::from(self.payload_checksum);
        let numbers = [id, offset, lengths, batch_offset, position, record_end];
        let salted = numbers.map(u64::to_be_bytes);
        let mut header = [0; FRAME_HEADER_BYTES];
        header[..32].copy_from_slice(salted[2..].as_flattened());
        header[32..].copy_from_slice(&crc32fast::hash(salted.as_flattened()).to_be_bytes());
        header
    }

    /// Reads the one at the front of `bytes`, if it was written at that `offset` of the segment `id`.
    fn decode(bytes: &'a [u8], id: u64, offset: u64) -> Option<Self> {
        let (header, rest) = bytes.split_first_chunk::<FRAME_HEADER_BYTES>()?;
        let number = |index: usize| u64::take(&mut &header[8 * index..]);
        let length =
            Some((number(0)? >> 32) as usize).filter(|it| (1..=MOST_PAYLOAD_BYTES).contains(it))?;
        let frame = Self {
            place: Place { position: number(2).filter(|&it| it <= u64::MAX / 2)?, offset },
            batch_offset: number(1).filter(|it| (HEADER_BYTES..=offset).contains(it))?,
            record_end: number(3)?,
            payload: rest.get(..length)?,
            payload_checksum: number(0)? as u32,
        };
        (frame.header(id) == *header).then_some(frame)
    }
}

/// The frames in `bytes`, which were read from `offset`. Whatever lies between them is passed over.
pub(super) fn frames(bytes: &[u8], id: u64, offset: u64) -> impl Iterator<Item = Frame<'_>> {
    static ZEROS: [u8; PAGE_BYTES] = [0; PAGE_BYTES];
    let mut at = 0;
    std::iter::from_fn(move || {
        while at < bytes.len() {
            if let Some(frame) = Frame::decode(&bytes[at..], id, offset + at as u64) {
                at += FRAME_HEADER_BYTES + frame.payload.len();
                return Some(frame);
            }
            // Most of a spare is still zeros. A header has some other byte among its first four.
            at += if bytes[at..].starts_with(&ZEROS) { PAGE_BYTES - 3 } else { 1 };
        }
        None
    })
}

/// Calls `visit` with each good frame. Returns where the last sector ends that cannot be read.
pub(super) fn scan(
    file: &dyn File,
    id: u64,
    mut visit: impl FnMut(&Frame<'_>),
) -> io::Result<Option<u64>> {
    let (mut offset, length, mut last_bad_sector) = (HEADER_BYTES, file.length()?, None);
    while offset < length {
        // Each frame that starts before `next` is all in these bytes.
        let (read, mut next) =
            (files::salvage(file, offset, SCAN_BYTES + FRAME_BYTES)?, offset + SCAN_BYTES as u64);
        for frame in frames(&read.bytes, id, offset).filter(|frame| frame.payload().is_some()) {
            visit(&frame);
            if frame.end().offset >= next {
                next = frame.end().offset;
                break;
            }
        }
        (offset, last_bad_sector) = (next, read.last_bad_sector.or(last_bad_sector));
    }
    Ok(last_bad_sector)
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

/// Fills in the headers of a batch's frames, for that place of the segment `id`, and returns the
/// place after them. `visit` is given each, and says where the last record before it ends.
pub(super) fn seal(
    frames: &mut [u8],
    id: u64,
    batch: Place,
    mut visit: impl FnMut(Place, &[u8]) -> io::Result<u64>,
) -> io::Result<Place> {
    frames.chunks_mut(FRAME_BYTES).try_fold(batch, |place, frame| {
        let (blank, payload) = frame.split_at_mut(FRAME_HEADER_BYTES);
        let (record_end, payload_checksum) = (visit(place, payload)?, crc32fast::hash(payload));
        let frame =
            Frame { place, batch_offset: batch.offset, record_end, payload, payload_checksum };
        blank.copy_from_slice(&frame.header(id));
        Ok(frame.end())
    })
}
