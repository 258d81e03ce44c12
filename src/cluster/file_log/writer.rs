//! Finds the end of the log when it is opened, and makes every change to it. Each call blocks.
//!
//! # Invariants
//!
//! - A segment has its header, durably, before it has its name. That name is durable before the
//!   head leads to it, and the head is durable before any frame is written.
//! - Only a segment that this writer began gets frames. An earlier writer's may have the remains of a
//!   torn batch, which could line up with new frames.
//! - A batch is synced before the next is written.
//! - After one failure, nothing more is written or synced. A sync that was tried again could succeed
//!   without the bytes that the first one lost.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use parking_lot::Mutex;

use super::catalog::{Catalog, Indexed, Segment, invalid};
use super::chain::{self, HEAD};
use super::files::{Directory, File, LockedDirectory, STATE};
use super::format::{self, Batch, Header, Place};
use super::records::RecordEnds;
use super::spare::{Spare, Spares};
use super::worker::Job;
use crate::cluster::failover::Id;
use crate::lsn::Lsn;

/// Each spare is twice as large as the last segment, so a small log takes little room.
const LEAST_SEGMENT_BYTES: u64 = if cfg!(test) { 8 << 10 } else { 1 << 20 };
const MOST_SEGMENT_BYTES: u64 = 64 * LEAST_SEGMENT_BYTES;
/// Filling doubles what the disk writes, which pays only while batches are smaller than this.
const SMALL_BATCH_BYTES: u64 = 8192;
const BATCHES_TO_JUDGE_BY: u64 = if cfg!(test) { 1 } else { 16 };
const READ_BYTES: u64 = 1 << 20;
/// The memory that is kept for the next batch, after a larger one.
const KEPT_BYTES: usize = 4 << 20;

pub(super) struct Writer {
    directory: Arc<dyn Directory>,
    catalog: Arc<Catalog>,
    spares: Spares,
    last: Last,
    record_ends: RecordEnds,
    buffer: Vec<u8>,
    failure: Option<(ErrorKind, String)>,
    /// Last, so that the lock outlives the rest.
    _locked: LockedDirectory,
}

/// The last segment.
struct Last {
    segment: Segment,
    file: Arc<dyn File>,
    end: Place,
    /// How far it was filled ahead of time, or `None` if an earlier writer began it.
    filled: Option<u64>,
    batches: u64,
}

impl Writer {
    pub(super) fn open(
        locked: LockedDirectory,
        in_background: Box<dyn Fn(Job) + Send>,
    ) -> io::Result<Self> {
        let directory = Arc::clone(&locked.directory);
        // The last writer may have died between a rename and its sync.
        directory.sync()?;
        let (names, spares) =
            (directory.names()?, Spares::new(Arc::clone(&directory), in_background));
        let mut segments = chain::load(&*directory, &names)?;
        if segments.is_empty() {
            if names.iter().any(|name| name == STATE) {
                let why = "the node's state is here, but its log is gone: remove the directory to wipe the node";
                return Err(invalid(&*directory, "", why));
            }
            segments.push(begin_segment(&*directory, &spares, 1, None, 0, 0)?.segment);
        }

        let segment = segments[segments.len() - 1];
        let indexed = Indexed::scan(&*directory, &segment)?;
        let last = Last {
            segment,
            file: Arc::clone(&indexed.file),
            end: indexed.end,
            filled: None,
            batches: 0,
        };
        if format::was_synced(&*last.file, segment.header.id, last.end.offset)? {
            return Err(segment.damage(&*directory, last.end.position));
        }
        last.file.sync()?;
        let needed = BTreeSet::from_iter(segments.iter().map(|segment| segment.number));
        let is_left_over = |name: &&String| {
            Spare::has_name(name)
                || Segment::number_in(name).is_some_and(|it| !needed.contains(&it))
        };
        let catalog = Arc::new(Catalog::new(Arc::clone(&directory), segments, indexed));
        let record_ends = record_ends_at(&catalog, last.end.position)?;

        // One that stays does no harm, and is tried again at the next opening.
        names.iter().filter(is_left_over).for_each(|name| drop(directory.remove(name)));
        spares.order(LEAST_SEGMENT_BYTES);
        let (buffer, failure) = (Vec::new(), None);
        Ok(Self { directory, catalog, spares, last, record_ends, buffer, failure, _locked: locked })
    }

    pub(super) fn catalog(&self) -> Arc<Catalog> {
        Arc::clone(&self.catalog)
    }

    pub(super) fn end(&self) -> u64 {
        self.last.end.position
    }

    pub(super) fn end_of_records(&self) -> u64 {
        self.record_ends.last()
    }

    /// Writes all that is in `unwritten`, and syncs it.
    pub(super) fn flush(&mut self, unwritten: &Mutex<Batch>) -> io::Result<()> {
        let mut frames = unwritten.lock().take(std::mem::take(&mut self.buffer));
        let outcome = self
            .unless_failed(|this| if frames.is_empty() { Ok(()) } else { this.write(&mut frames) });
        self.buffer = Some(frames).filter(|it| it.capacity() <= KEPT_BYTES).unwrap_or_default();
        outcome
    }

    /// Durably removes all after `end`.
    pub(super) fn truncate(&mut self, end: u64) -> io::Result<()> {
        if end > self.end() {
            let why = format!("the log ends at {}, before {}", Lsn::new(self.end()), Lsn::new(end));
            return Err(io::Error::new(ErrorKind::InvalidInput, why));
        }
        if end == self.end() {
            return Ok(());
        }
        self.record_ends = record_ends_at(&self.catalog, end)?;
        self.unless_failed(|this| this.go_on_from(end))
    }

    fn unless_failed(
        &mut self,
        change: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        if let Some((kind, why)) = &self.failure {
            return Err(io::Error::new(
                *kind,
                format!("the log failed earlier, and must be opened again: {why}"),
            ));
        }
        change(self).inspect_err(|error| self.failure = Some((error.kind(), error.to_string())))
    }

    fn write(&mut self, frames: &mut [u8]) -> io::Result<()> {
        let Last { end, filled, .. } = self.last;
        let is_used_up =
            |filled| end.offset + frames.len() as u64 > filled && self.spares.is_ready();
        if filled.is_none_or(is_used_up) || end.offset >= MOST_SEGMENT_BYTES {
            self.go_on_from(end.position)?;
        }
        let (Last { segment, file, end, .. }, mut places) = (&mut self.last, Vec::new());
        let new_end = format::seal(frames, segment.header.id, *end, |place, payload| {
            places.push(place);
            self.record_ends.pass(payload).map_err(|error| {
                let why =
                    format!("{error}: every `Log` of this cluster needs `IS_LENGTH_PREFIXED`");
                io::Error::new(error.kind(), why)
            })
        })?;
        file.write(end.offset, frames)?;
        file.sync()?;
        *end = new_end;
        self.catalog.grow(places, new_end);
        self.order_spare();
        Ok(())
    }

    /// It looks less and less often, so that a full disk is not tried after every batch.
    fn order_spare(&mut self) {
        self.last.batches += 1;
        let Last { end, filled, batches, .. } = self.last;
        if batches.is_power_of_two()
            && batches >= BATCHES_TO_JUDGE_BY
            && end.offset / batches < SMALL_BATCH_BYTES
        {
            let bytes = 2 * end.offset.max(filled.unwrap_or(0));
            self.spares.order(bytes.clamp(LEAST_SEGMENT_BYTES, MOST_SEGMENT_BYTES));
        }
    }

    /// Begins a segment at `start`, which cuts off whatever the others have beyond that.
    fn go_on_from(&mut self, start: u64) -> io::Result<()> {
        let (number, previous) = (self.last.segment.number + 1, self.catalog.before(start));
        let next = begin_segment(
            &*self.directory,
            &self.spares,
            number,
            previous,
            start,
            self.record_ends.last(),
        )?;
        let superseded = self.catalog.push(next.segment, Arc::clone(&next.file));
        let Last { file, end, .. } = std::mem::replace(&mut self.last, next);
        // These only give room back.
        let _ = file.shorten(end.offset);
        superseded.iter().for_each(|segment| drop(self.directory.remove(&segment.name())));
        Ok(())
    }
}

fn begin_segment(
    directory: &dyn Directory,
    spares: &Spares,
    number: u64,
    previous: Option<Segment>,
    start: u64,
    record_end: u64,
) -> io::Result<Last> {
    let (id, previous) = (Id::random().get().max(1), previous.map_or(0, |it| it.header.id));
    let (segment, spare) =
        (Segment { number, header: Header { id, previous, start, record_end } }, spares.take()?);
    let publish = |file: &Spare, name: &str| {
        file.file.write(0, &segment.header.encode())?;
        file.file.sync()?;
        directory.rename(&file.name, name)?;
        directory.sync()
    };
    publish(&spare, &segment.name())?;
    publish(&Spare::empty(directory)?, HEAD)?;
    Ok(Last {
        segment,
        file: spare.file,
        end: Place::first_of(&segment.header),
        filled: Some(spare.bytes),
        batches: 0,
    })
}

fn record_ends_at(catalog: &Catalog, end: u64) -> io::Result<RecordEnds> {
    let start = catalog.before(end).map_or(0, |segment| segment.header.record_end);
    let mut ends = RecordEnds::new(start);
    for start in (start..end).step_by(READ_BYTES as usize) {
        ends.pass(&catalog.read(start, (end - start).min(READ_BYTES) as usize)?)?;
    }
    Ok(ends)
}
