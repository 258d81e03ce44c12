//! Where a segment's frames are, and what is missing between them.
//!
//! # A torn tail, or damage
//!
//! The frames of one write are a *batch*. A power cut can leave holes anywhere in the last batch,
//! with good frames after them. So each frame says where its batch starts, and all before that was
//! synced when it was written. A hole is damage if a good frame says that it had been synced.
//! Damage that leaves no later batch to say so cannot be told from a torn write. The node then
//! has only the mark in its state to go by.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use super::files::{self, Directory, File};
use super::format::{self, HEADER_BYTES, Header, Place};
use super::head::Segment;

/// An index has a frame about every so many bytes.
const STRIDE: u64 = 16 * 1024;

pub(super) struct Index {
    pub(super) number: u64,
    pub(super) file: Arc<dyn File>,
    places: Vec<Place>,
    /// After the last frame that is good.
    pub(super) end: Place,
}

/// What a segment's file was found to hold.
pub(super) struct Scan {
    pub(super) index: Index,
    /// Where the log ends, if this is its last segment. Any frames beyond are of a torn write.
    pub(super) end: u64,
    /// The damaged parts of the log before that.
    pub(super) holes: Vec<Range<u64>>,
    /// Whether there may have been more after that, which cannot be read.
    pub(super) is_end_in_doubt: bool,
}

/// Some of a segment's file, which starts with a frame.
pub(super) struct Stretch {
    pub(super) file: Arc<dyn File>,
    pub(super) first: Place,
    pub(super) bytes: usize,
}

impl Index {
    pub(super) fn empty(segment: &Segment, file: Arc<dyn File>) -> Self {
        let end = Place::first_of(&segment.header);
        Self { number: segment.number, file, places: vec![end], end }
    }

    /// Returns `None` if the file is missing.
    pub(super) fn scan(directory: &dyn Directory, segment: &Segment) -> io::Result<Option<Scan>> {
        let file = match directory.open(&segment.name()) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let mut index = Self::empty(segment, Arc::clone(&file));
        let (mut gaps, mut last_batch) = (Vec::new(), HEADER_BYTES);
        let last_bad_sector = format::scan(&*file, segment.header.id, |frame| {
            if frame.place != index.end {
                gaps.push((index.end, frame.place.position));
            }
            index.note(frame.place);
            (index.end, last_batch) = (frame.end(), frame.batch_offset);
        })?;

        let torn = gaps.split_off(gaps.partition_point(|(gap, _)| gap.offset < last_batch));
        let end = torn.first().map_or(index.end, |&(gap, _)| gap);
        // Frames are checked against the id in the head, so only a file with none needs its header.
        let header = Header::decode(&files::salvage(&*file, 0, HEADER_BYTES as usize)?.bytes);
        let is_another_file = end.offset == HEADER_BYTES && header != Some(segment.header);
        Ok(Some(Scan {
            holes: gaps.into_iter().map(|(gap, next)| gap.position..next).collect(),
            is_end_in_doubt: is_another_file || last_bad_sector > Some(end.offset),
            end: end.position,
            index,
        }))
    }

    pub(super) fn note(&mut self, place: Place) {
        if self.places.last().is_none_or(|last| place.offset >= last.offset + STRIDE) {
            self.places.push(place);
        }
    }

    /// The frames that hold `start..end`, and a few more.
    pub(super) fn stretch(&self, start: u64, end: u64) -> Stretch {
        let first = self.places[self.places.partition_point(|place| place.position <= start) - 1];
        let beyond = self.places.get(self.places.partition_point(|place| place.position < end));
        let bytes = (beyond.unwrap_or(&self.end).offset - first.offset) as usize;
        Stretch { file: Arc::clone(&self.file), first, bytes }
    }
}
