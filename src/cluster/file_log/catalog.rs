//! Reads the log from its segments. The writer and the reader share it, and nothing is read or
//! written under its mutex.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use parking_lot::Mutex;

use super::files::{self, Directory};
use super::format::{self, Frame, Place};
use super::head::{HEAD, Head, Segment};
use super::index::{Index, Stretch};
use super::records::RecordEnds;
use crate::cluster::damage::Damage;
use crate::lsn::Lsn;

/// How many of the earlier segments stay open, with their indexes.
const OPEN_SEGMENTS: usize = 16;
const READ_BYTES: u64 = 1 << 20;

pub(super) struct Catalog {
    directory: Arc<dyn Directory>,
    state: Mutex<State>,
}

struct State {
    head: Head,
    /// How far the log is synced.
    end: u64,
    /// Of the segment that is being written.
    growing: Option<Index>,
    /// The one that was read last comes first.
    earlier: VecDeque<Index>,
}

enum Failure {
    /// The frames are good up to this position, and the next is not.
    Hole(u64),
    Other(io::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Other(error)
    }
}

impl Catalog {
    /// `last` is of the last segment, unless that is missing.
    pub(super) fn new(
        directory: Arc<dyn Directory>,
        head: Head,
        end: u64,
        last: Option<Index>,
    ) -> Self {
        let state = State { head, end, growing: None, earlier: VecDeque::from_iter(last) };
        Self { directory, state: Mutex::new(state) }
    }

    pub(super) fn head(&self) -> Head {
        self.state.lock().head.clone()
    }

    pub(super) fn start(&self) -> u64 {
        self.state.lock().head.start
    }

    pub(super) fn end(&self) -> u64 {
        self.state.lock().end
    }

    /// Goes by `head` from now on, in a log that ends at `end`.
    pub(super) fn replace(&self, head: Head, end: u64, new_segment: Option<Index>) {
        let state = &mut *self.state.lock();
        if let Some(finished) = new_segment.and_then(|index| state.growing.replace(index)) {
            state.keep_open(finished);
        }
        state.growing.take_if(|index| !head.has(index.number));
        state.earlier.retain(|index| head.has(index.number));
        (state.head, state.end) = (head, end);
    }

    /// The growing segment has new frames at these places, which are synced up to `end`.
    pub(super) fn grow(&self, places: impl IntoIterator<Item = Place>, end: Place) {
        let state = &mut *self.state.lock();
        let index = state.growing.as_mut().expect("frames go only into a new segment");
        places.into_iter().for_each(|place| index.note(place));
        (index.end, state.end) = (end, end.position);
    }

    pub(super) fn read(&self, start: u64, length: usize) -> io::Result<Vec<u8>> {
        let (mut bytes, end) = (Vec::with_capacity(length), start.saturating_add(length as u64));
        let read = self.visit(start, end, &mut |_, part| bytes.extend_from_slice(part));
        read.map_err(|failure| self.explain(failure)).map(|()| bytes)
    }

    /// Where the records end, in a log that is cut off at `end`.
    pub(super) fn record_ends_at(&self, end: u64) -> io::Result<RecordEnds> {
        self.follow_records(end).map_err(|failure| self.explain(failure))
    }

    /// The error for a log whose frames are good only up to `hole`.
    pub(super) fn damage(&self, hole: u64) -> io::Error {
        let segment = self.state.lock().head.holding(hole);
        let path = self.directory.path(&segment.map_or(HEAD.name.into(), |(it, _)| it.name()));
        let cause = format!("{path:?}: the log is damaged or missing at {}", Lsn::new(hole));
        let mut good_end = hole;
        loop {
            match self.follow_records(good_end) {
                Ok(ends) => return Damage::new(Lsn::new(ends.last()), cause).into(),
                Err(Failure::Hole(earlier)) => good_end = earlier,
                Err(Failure::Other(error)) => return error,
            }
        }
    }

    fn explain(&self, failure: Failure) -> io::Error {
        match failure {
            Failure::Hole(position) => self.damage(position),
            Failure::Other(error) => error,
        }
    }

    fn follow_records(&self, end: u64) -> Result<RecordEnds, Failure> {
        let mut from = self.start();
        if end > from {
            self.visit(end - 1, end, &mut |frame, _| from = from.max(frame.record_end))?;
        }
        let (mut ends, mut outcome) = (RecordEnds::new(from), Ok(()));
        for start in (from..end).step_by(READ_BYTES as usize) {
            self.visit(start, end.min(start + READ_BYTES), &mut |_, part| {
                if outcome.is_ok() {
                    outcome = ends.pass(part);
                }
            })?;
        }
        Ok(outcome.map(|()| ends)?)
    }

    /// Calls `visit` with each frame that has some of `start..end`, and with that part of it.
    fn visit(
        &self,
        mut start: u64,
        end: u64,
        visit: &mut dyn FnMut(&Frame<'_>, &[u8]),
    ) -> Result<(), Failure> {
        while start < end {
            let (segment, next) = self.segment_for(start, end)?;
            let part_end = next.map_or(end, |next| end.min(next));
            if let Err(failure) = self.visit_segment(&segment, start, part_end, visit) {
                // A file that has just been trimmed is not damage.
                self.segment_for(start, end)?;
                return Err(failure);
            }
            start = part_end;
        }
        Ok(())
    }

    fn segment_for(&self, start: u64, end: u64) -> io::Result<(Segment, Option<u64>)> {
        let State { head, end: synced, .. } = &*self.state.lock();
        if end > *synced {
            let why = format!("the log is synced only up to {}", Lsn::new(*synced));
            return Err(io::Error::new(ErrorKind::UnexpectedEof, why));
        }
        head.holding(start).filter(|_| start >= head.start).ok_or_else(|| {
            let why = format!("the log before {} has been trimmed", Lsn::new(head.start));
            io::Error::new(ErrorKind::NotFound, why)
        })
    }

    fn visit_segment(
        &self,
        segment: &Segment,
        mut start: u64,
        end: u64,
        visit: &mut dyn FnMut(&Frame<'_>, &[u8]),
    ) -> Result<(), Failure> {
        let known = self.state.lock().find(segment.number).map(|index| index.stretch(start, end));
        let Stretch { file, first, bytes } = match known {
            Some(stretch) => stretch,
            None => {
                let scan = Index::scan(&*self.directory, segment)?;
                let index = scan.ok_or(Failure::Hole(segment.header.start))?.index;
                let stretch = index.stretch(start, end);
                self.state.lock().keep_open(index);
                stretch
            }
        };
        let bytes = files::salvage(&*file, first.offset, bytes)?.bytes;
        let mut good_end = first.position;
        for frame in format::frames(&bytes, segment.header.id, first.offset) {
            let (from, to) = (frame.place.position, end.min(frame.end().position));
            if start < to {
                let Some(payload) = frame.payload().filter(|_| from <= start) else { break };
                visit(&frame, &payload[(start - from) as usize..(to - from) as usize]);
                start = to;
            }
            good_end = to;
        }
        if start == end { Ok(()) } else { Err(Failure::Hole(good_end)) }
    }
}

impl State {
    fn find(&mut self, number: u64) -> Option<&Index> {
        if self.growing.as_ref().is_some_and(|index| index.number == number) {
            return self.growing.as_ref();
        }
        let found = self.earlier.remove(self.earlier.iter().position(|it| it.number == number)?)?;
        self.earlier.push_front(found);
        self.earlier.front()
    }

    fn keep_open(&mut self, index: Index) {
        // An open file would keep its room on the disk.
        if self.head.has(index.number) {
            self.earlier.truncate(OPEN_SEGMENTS - 1);
            self.earlier.push_front(index);
        }
    }
}
