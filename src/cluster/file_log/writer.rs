//! Makes every change to the log. Each call blocks.
//!
//! # Invariants
//!
//! - A segment has its header, durably, before it has its name. That name is durable before the
//!   head lists it, and the head is durable before any frame is written or any segment removed.
//! - Only a segment that this writer began gets frames. An earlier writer's may have the remains of a
//!   torn batch, which could line up with new frames.
//! - A batch is synced before the next is written.
//! - After one failure, nothing more is written or synced. A sync that was tried again could succeed
//!   without the bytes that the first one lost.

use std::io::{self, ErrorKind};
use std::iter::successors;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::catalog::Catalog;
use super::files::{Directory, File, LockedDirectory};
use super::format::{self, Batch, Header, Place};
use super::head::{Head, Segment};
use super::index::Index;
use super::records::RecordEnds;
use super::recovery::{Recovered, UNKNOWN_END, recover};
use super::spare::{Spare, Spares};
use super::worker::Worker;
use crate::cluster::damage::Damage;
use crate::cluster::failover::Id;
use crate::lsn::Lsn;

/// The largest segment is this many times the smallest. Each spare is twice as large as the last
/// segment, so a small log takes little room.
const SEGMENT_RANGE: u64 = 64;
/// A log that is trimmed has at least about this many segments, since only whole segments free disk space.
const SEGMENTS_WHILE_TRIMMED: u64 = 8;
/// Filling doubles what the disk writes, which pays only while batches are smaller than this.
const SMALL_BATCH_BYTES: u64 = 8192;
const BATCHES_TO_JUDGE_BY: u64 = if cfg!(test) { 1 } else { 16 };
/// The memory that is kept for the next batch, after a larger one.
const KEPT_BYTES: usize = 4 << 20;

pub(super) struct Writer {
    directory: Arc<dyn Directory>,
    catalog: Arc<Catalog>,
    spares: Spares,
    least_segment_bytes: u64,
    /// `None` until this writer has begun one.
    growing: Option<Growing>,
    /// Of no use while a hole reaches the end.
    record_ends: RecordEnds,
    /// These two are as they were [`Recovered`], less what has been removed since.
    holes: Vec<Range<u64>>,
    orphans: Vec<String>,
    buffer: Vec<u8>,
    failure: Option<(ErrorKind, String)>,
    /// Last, so that the lock outlives the rest.
    _locked: Arc<LockedDirectory>,
}

/// The last segment.
struct Growing {
    id: u64,
    file: Arc<dyn File>,
    end: Place,
    /// How far it was filled ahead of time.
    filled: u64,
    batches: u64,
}

impl Writer {
    pub(super) fn open(
        locked: Arc<LockedDirectory>,
        least_segment_bytes: u64,
        background: Worker,
    ) -> io::Result<Self> {
        let directory = Arc::clone(&locked.directory);
        let Recovered { catalog, mut holes, orphans } = recover(&directory)?;
        let record_ends = catalog.record_ends_at(catalog.end()).or_else(|error| {
            let intact_end = Damage::of(&error).map(Damage::intact_end).ok_or(error)?.get();
            holes.push(intact_end..UNKNOWN_END);
            io::Result::Ok(RecordEnds::new(intact_end))
        })?;
        let spares = Spares::new(Arc::clone(&directory), background);
        spares.order(least_segment_bytes);
        Ok(Self {
            directory,
            catalog: Arc::new(catalog),
            spares,
            least_segment_bytes,
            growing: None,
            record_ends,
            holes,
            orphans,
            buffer: Vec::new(),
            failure: None,
            _locked: locked,
        })
    }

    pub(super) fn catalog(&self) -> Arc<Catalog> {
        Arc::clone(&self.catalog)
    }

    pub(super) fn end(&self) -> u64 {
        self.catalog.end()
    }

    /// Fails if the log is known to be damaged beyond `known`.
    pub(super) fn end_of_records(&self, known: u64) -> io::Result<u64> {
        self.refuse_holes_beyond(known).map(|()| self.record_ends.last())
    }

    fn refuse_holes_beyond(&self, position: u64) -> io::Result<()> {
        let beyond = position.max(self.catalog.start());
        let unpatched = self.holes.iter().filter(|hole| hole.end > beyond).filter_map(|hole| {
            let head = self.catalog.head();
            let after_patches = successors(Some(hole.start.max(head.start)), |&at| {
                head.patch_at(at).map(|(_, end)| end)
            });
            after_patches.last().filter(|&start| start < hole.end)
        });
        unpatched.min().map_or(Ok(()), |hole| Err(self.catalog.damage(hole)))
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
        self.refuse_beyond_the_end(end)?;
        if end <= self.catalog.start() && (end < self.end() || !self.holes.is_empty()) {
            return self.restart(end);
        }
        if end == self.end() && self.holes.iter().all(|hole| hole.end <= end) {
            return Ok(());
        }
        self.record_ends = self.catalog.record_ends_at(end)?;
        self.holes.retain(|hole| hole.end <= end);
        self.unless_failed(|this| this.go_on_from(end))
    }

    /// Durably puts `data` in the place of the log from `start` on, as a patch. The damaged file is not
    /// written to, since its sector may be bad, and a torn write could harm what lies beside it.
    pub(super) fn mend(&mut self, start: u64, data: &[u8]) -> io::Result<()> {
        let end = start.saturating_add(data.len() as u64);
        self.refuse_beyond_the_end(end)?;
        if start < self.catalog.start() || self.holes.iter().any(|hole| hole.end == UNKNOWN_END) {
            return Err(io::Error::new(
                ErrorKind::Unsupported,
                "that part of the log cannot be mended",
            ));
        }
        let (mut record_ends, mut batch) = (self.catalog.record_ends_at(start)?, Batch::new(start));
        batch.push(data);
        let (mut frames, header) =
            (batch.take(Vec::new()), Header { id: Id::random().get(), start });
        format::seal(&mut frames, header.id, Place::first_of(&header), |_, payload| {
            let record_end = record_ends.last();
            record_ends.pass(payload).map(|()| record_end)
        })?;
        self.unless_failed(|this| {
            // Damage at the end of the last segment would pass for a torn write, patched or not.
            if this.catalog.head().segments.last().is_some_and(|last| last.header.start < end) {
                this.go_on_from(this.end())?;
            }
            let mut head = this.catalog.head();
            let patch = Segment { number: head.next_number, header, is_patch: true };
            let bytes = [header.encode(), frames].concat();
            Spare::empty(&*this.directory)?.publish(&*this.directory, &patch.name(), &bytes)?;
            head.push_patch(patch, end);
            this.switch_to(head, this.end(), None)
        })
    }

    /// Durably removes the whole records before `position`.
    pub(super) fn trim(&mut self, position: u64) -> io::Result<()> {
        self.refuse_beyond_the_end(position)?;
        let mut head = self.catalog.head();
        match self.catalog.record_ends_at(position) {
            Ok(ends) => head.trim(ends.last()),
            // A later trim gets past it.
            Err(error) if Damage::of(&error).is_some() => return Ok(()),
            Err(error) => return Err(error),
        }
        self.unless_failed(|this| this.switch_to(head, this.end(), None))
    }

    /// Durably removes all, and goes on from `start`.
    pub(super) fn restart(&mut self, start: u64) -> io::Result<()> {
        let head = Head { start, segments: Vec::new(), patches: Vec::new(), ..self.catalog.head() };
        (self.growing, self.record_ends, self.holes) = (None, RecordEnds::new(start), Vec::new());
        self.unless_failed(|this| this.switch_to(head, start, None))
    }

    fn refuse_beyond_the_end(&self, position: u64) -> io::Result<()> {
        if position <= self.end() {
            return Ok(());
        }
        let why =
            format!("the log ends at {}, before {}", Lsn::new(self.end()), Lsn::new(position));
        Err(io::Error::new(ErrorKind::InvalidInput, why))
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
        self.refuse_holes_beyond(UNKNOWN_END - 1)?;
        let most_bytes = self.most_segment_bytes();
        let is_used_up = |&Growing { end, filled, .. }: &Growing| {
            end.offset >= most_bytes
                || (end.offset + frames.len() as u64 > filled && self.spares.is_ready())
        };
        if self.growing.as_ref().is_none_or(is_used_up) {
            self.go_on_from(self.end())?;
        }
        let Growing { id, file, end, filled, batches } =
            self.growing.as_mut().expect("one has just been begun");
        let mut places = Vec::new();
        let new_end = format::seal(frames, *id, *end, |place, payload| {
            places.push(place);
            let record_end = self.record_ends.last();
            self.record_ends.pass(payload).map(|()| record_end).map_err(|error| {
                let why =
                    format!("{error}: every `Log` of this cluster needs `IS_LENGTH_PREFIXED`");
                io::Error::new(error.kind(), why)
            })
        })?;
        file.write(end.offset, frames)?;
        file.sync()?;
        (*end, *batches) = (new_end, *batches + 1);
        self.catalog.grow(places, new_end);

        // It looks less and less often, so that a full disk is not tried after every batch.
        if batches.is_power_of_two()
            && *batches >= BATCHES_TO_JUDGE_BY
            && end.offset / *batches < SMALL_BATCH_BYTES
        {
            let bytes = 2 * end.offset.max(*filled);
            self.spares.order(bytes.clamp(self.least_segment_bytes, most_bytes));
        }
        Ok(())
    }

    fn most_segment_bytes(&self) -> u64 {
        let (least, most) = (self.least_segment_bytes, SEGMENT_RANGE * self.least_segment_bytes);
        match self.catalog.start() {
            0 => most,
            start => ((self.end() - start) / SEGMENTS_WHILE_TRIMMED).clamp(least, most),
        }
    }

    /// Begins a segment at `start`, which cuts off whatever the others have beyond that.
    fn go_on_from(&mut self, start: u64) -> io::Result<()> {
        let (mut head, id) = (self.catalog.head(), Id::random().get());
        let segment =
            Segment { number: head.next_number, header: Header { id, start }, is_patch: false };
        let spare = self.spares.take()?;
        spare.publish(&*self.directory, &segment.name(), &segment.header.encode())?;
        head.push(segment);
        self.switch_to(head, start, Some(Index::empty(&segment, Arc::clone(&spare.file))))?;
        let end = Place::first_of(&segment.header);
        let next = Growing { id, file: spare.file, end, filled: spare.bytes, batches: 0 };
        if let Some(Growing { file, end, .. }) = self.growing.replace(next) {
            // This only gives room back.
            let _ = file.shorten(end.offset);
        }
        Ok(())
    }

    fn switch_to(&mut self, head: Head, end: u64, new_segment: Option<Index>) -> io::Result<()> {
        head.store(&*self.directory)?;
        let before = self.catalog.head();
        let unlisted = before.files().filter(|it| !head.has(it.number));
        let unlisted = Vec::from_iter(unlisted.map(|it| it.name()).chain(self.orphans.drain(..)));
        self.catalog.replace(head, end, new_segment);
        unlisted.iter().for_each(|name| self.spares.discard(name));
        Ok(())
    }
}
