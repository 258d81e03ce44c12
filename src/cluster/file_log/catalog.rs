//! The segments that make up the log, and reading from them. The writer and the reader share it.
//!
//! A segment holds the log from its own start to that of the next. Any frames beyond that have been
//! truncated. Nothing is read or written under the mutex.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use parking_lot::Mutex;

use super::files::{self, Directory, File};
use super::format::{self, HEADER_BYTES, Header, Place};
use crate::lsn::Lsn;
use crate::stored::at_path;

const SUFFIX: &str = ".wal";
/// An index has a frame about every so many bytes.
const INDEX_STRIDE: u64 = 16 * 1024;
/// How many of the earlier segments stay open, with their indexes.
const OPEN_SEGMENTS: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct Segment {
    /// It rises with each, and names the file.
    pub(super) number: u64,
    pub(super) header: Header,
}

impl Segment {
    fn name_of(number: u64) -> String {
        files::numbered(number, SUFFIX)
    }

    pub(super) fn name(&self) -> String {
        Self::name_of(self.number)
    }

    /// Returns `None` if `name` is not that of a segment.
    pub(super) fn number_in(name: &str) -> Option<u64> {
        files::number_in(name, SUFFIX).filter(|&number| number < u64::MAX / 2)
    }

    pub(super) fn load(directory: &dyn Directory, number: u64) -> io::Result<Self> {
        Ok(Self { number, header: load_header(directory, &Self::name_of(number))? })
    }

    pub(super) fn damage(&self, directory: &dyn Directory, position: u64) -> io::Error {
        invalid(directory, &self.name(), format!("the log is damaged at {}", Lsn::new(position)))
    }
}

pub(super) fn load_header(directory: &dyn Directory, name: &str) -> io::Result<Header> {
    Header::decode(&directory.open(name)?.read(0, HEADER_BYTES as usize)?)
        .map_err(|error| invalid(directory, name, error))
}

pub(super) fn invalid(
    directory: &dyn Directory,
    name: &str,
    why: impl Into<Box<dyn std::error::Error + Send + Sync>>,
) -> io::Error {
    at_path(&directory.path(name))(io::Error::new(ErrorKind::InvalidData, why))
}

/// A segment's file, and where its frames are.
pub(super) struct Indexed {
    number: u64,
    pub(super) file: Arc<dyn File>,
    places: Vec<Place>,
    /// After the last frame that is good, and synced.
    pub(super) end: Place,
}

impl Indexed {
    pub(super) fn empty(segment: &Segment, file: Arc<dyn File>) -> Self {
        let end = Place::first_of(&segment.header);
        Self { number: segment.number, file, places: vec![end], end }
    }

    pub(super) fn scan(directory: &dyn Directory, segment: &Segment) -> io::Result<Self> {
        let file = directory.open(&segment.name())?;
        let mut indexed = Self::empty(segment, Arc::clone(&file));
        indexed.end = format::scan(&*file, &segment.header, |place| indexed.note(place))?;
        Ok(indexed)
    }

    fn note(&mut self, place: Place) {
        if self.places.last().is_none_or(|last| place.offset >= last.offset + INDEX_STRIDE) {
            self.places.push(place);
        }
    }

    /// The frames that hold `start..end`, and a few more.
    fn stretch(&self, start: u64, end: u64) -> Stretch {
        let first = self.places[self.places.partition_point(|place| place.position <= start) - 1];
        let beyond = self.places.get(self.places.partition_point(|place| place.position < end));
        let bytes = (beyond.unwrap_or(&self.end).offset - first.offset) as usize;
        Stretch { file: Arc::clone(&self.file), first, bytes }
    }
}

struct Stretch {
    file: Arc<dyn File>,
    first: Place,
    bytes: usize,
}

pub(super) struct Catalog {
    directory: Arc<dyn Directory>,
    state: Mutex<State>,
}

struct State {
    /// In order, with rising starts, and never empty.
    segments: Vec<Segment>,
    last: Indexed,
    /// The one that was read last comes first.
    earlier: VecDeque<Indexed>,
}

impl Catalog {
    pub(super) fn new(
        directory: Arc<dyn Directory>,
        segments: Vec<Segment>,
        last: Indexed,
    ) -> Self {
        Self { directory, state: Mutex::new(State { segments, last, earlier: VecDeque::new() }) }
    }

    /// The segment that holds the byte before `position`.
    pub(super) fn before(&self, position: u64) -> Option<Segment> {
        self.state.lock().segments.iter().rfind(|it| it.header.start < position).copied()
    }

    /// Makes `segment` the last, and returns those that it leaves nothing of.
    pub(super) fn push(&self, segment: Segment, file: Arc<dyn File>) -> Vec<Segment> {
        let state = &mut *self.state.lock();
        let kept = state.segments.partition_point(|it| it.header.start < segment.header.start);
        let superseded = state.segments.split_off(kept);
        state.segments.push(segment);
        let earlier = std::mem::replace(&mut state.last, Indexed::empty(&segment, file));
        state.keep_open(earlier);
        state.earlier.retain(|open| superseded.iter().all(|gone| gone.number != open.number));
        superseded
    }

    /// The last segment has new frames at these places, which are synced up to `end`.
    pub(super) fn grow(&self, places: impl IntoIterator<Item = Place>, end: Place) {
        let last = &mut self.state.lock().last;
        places.into_iter().for_each(|place| last.note(place));
        last.end = end;
    }

    pub(super) fn read(&self, start: u64, length: usize) -> io::Result<Vec<u8>> {
        let (end, synced) =
            (start.saturating_add(length as u64), self.state.lock().last.end.position);
        if end > synced {
            let why = format!("the log is synced only up to {}", Lsn::new(synced));
            return Err(io::Error::new(ErrorKind::UnexpectedEof, why));
        }
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            self.read_in_one_segment(start + bytes.len() as u64, end, &mut bytes)?;
        }
        Ok(bytes)
    }

    fn read_in_one_segment(&self, mut start: u64, end: u64, out: &mut Vec<u8>) -> io::Result<()> {
        let mut state = self.state.lock();
        let next = state.segments.partition_point(|it| it.header.start <= start);
        let segment = state.segments[next - 1];
        let end = state.segments.get(next).map_or(end, |next| end.min(next.header.start));
        let known = state.find(segment.number).map(|indexed| indexed.stretch(start, end));
        drop(state);
        let Stretch { file, first, bytes } = match known {
            Some(stretch) => stretch,
            None => {
                let indexed = Indexed::scan(&*self.directory, &segment)?;
                let stretch = indexed.stretch(start, end);
                self.state.lock().keep_open(indexed);
                stretch
            }
        };

        let bytes = file.read(first.offset, bytes)?;
        for frame in format::frames(&bytes, segment.header.id, first) {
            let (from, to) =
                (frame.place.position, end.min(frame.place.position + frame.length as u64));
            if start < to {
                let Some(payload) = frame.payload() else { break };
                out.extend_from_slice(&payload[(start - from) as usize..(to - from) as usize]);
                start = to;
            }
        }
        if start == end { Ok(()) } else { Err(segment.damage(&*self.directory, start)) }
    }
}

impl State {
    fn find(&mut self, number: u64) -> Option<&Indexed> {
        if self.last.number == number {
            return Some(&self.last);
        }
        let found = self.earlier.remove(self.earlier.iter().position(|it| it.number == number)?)?;
        self.earlier.push_front(found);
        self.earlier.front()
    }

    fn keep_open(&mut self, indexed: Indexed) {
        self.earlier.truncate(OPEN_SEGMENTS - 1);
        self.earlier.push_front(indexed);
    }
}
