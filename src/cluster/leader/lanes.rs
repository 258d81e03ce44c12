//! Where records lie between a committer and the engine.
//!
//! Each thread copies its records into a *lane* of its own, and threads share only the counter that
//! gives out positions. With one buffer, its cache lines would move between the cores for every
//! record, which costs more than all the rest of a commit. The engine puts the lanes in order.
//!
//! # Invariant
//!
//! A position is given out only under the mutex of the lane that gets its bytes. So with every lane
//! locked, they hold exactly the bytes from the last batch up to the end.

use std::cell::Cell;
use std::ops::Range;

use crossbeam_utils::CachePadded;

use crate::cluster::log::Prefix;
use crate::sync::{AtomicU64, AtomicUsize, IS_MODELLED, Mutex, Ordering, thread_local};

/// Threads beyond this many share lanes.
const LANES: usize = if IS_MODELLED { 2 } else { 8 };
/// The memory that a lane keeps after a larger batch.
const KEPT_BYTES: usize = 256 * 1024;

thread_local! {
    /// The address of the `Lanes` that this thread used last (only ever compared), and its lane there.
    static OWN_LANE: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

/// Every access to these atomics is relaxed. What they guard is ordered by the lanes' mutexes, and
/// the engine's wake-up by the queue's.
#[derive(Debug)]
pub(super) struct Lanes {
    lanes: [CachePadded<Mutex<Lane>>; LANES],
    /// The end of the records, and how many calls have queued any. They change together.
    counts: CachePadded<(AtomicU64, AtomicUsize)>,
    threads: AtomicUsize,
    is_length_prefixed: bool,
}

#[derive(Debug, Default)]
struct Lane {
    records: Records,
    /// Where the next batch starts.
    start: u64,
    is_paused: bool,
    is_closed: bool,
}

#[derive(Debug, Default)]
struct Records {
    bytes: Vec<u8>,
    /// Their places in the log, in rising order.
    spans: Vec<Range<u64>>,
}

pub(super) enum Pushed {
    /// At this place in the log, in the batch that starts at this position.
    At(Range<u64>, u64),
    NoRoom,
    Closed,
}

/// What the engine has taken from the lanes. It is used again, for its memory.
#[derive(Debug, Default)]
pub(crate) struct Batch {
    by_lane: [Records; LANES],
    pub(crate) span: Range<u64>,
}

impl Lanes {
    pub(super) fn new(end: u64, is_length_prefixed: bool) -> Self {
        Self {
            lanes: std::array::from_fn(|_| {
                Mutex::new(Lane { start: end, ..Lane::default() }).into()
            }),
            counts: (AtomicU64::new(end), AtomicUsize::new(0)).into(),
            threads: AtomicUsize::new(0),
            is_length_prefixed,
        }
    }

    pub(super) fn end(&self) -> u64 {
        self.counts.0.load(Ordering::Relaxed)
    }

    /// Since the last batch.
    pub(super) fn commits(&self) -> usize {
        self.counts.1.load(Ordering::Relaxed)
    }

    /// How many bytes of the log these records take, unless one is too long for its prefix.
    #[inline]
    pub(super) fn bytes_of(&self, records: &[&[u8]]) -> Option<usize> {
        let with_prefix =
            |length: usize| u32::try_from(length).ok().map(|_| Prefix::BYTES + length);
        let lengths = records.iter().map(|record| record.len());
        if self.is_length_prefixed { lengths.map(with_prefix).sum() } else { Some(lengths.sum()) }
    }

    /// The records take `bytes` of the log, and must start before `limit`.
    pub(super) fn push(&self, records: &[&[u8]], bytes: usize, limit: u64) -> Pushed {
        let (mut lane, (end, commits)) = (self.own_lane().lock(), &*self.counts);
        if lane.is_closed {
            return Pushed::Closed;
        }
        // Guess the end instead of loading it: a load would fetch the cache line once more than a failed
        // CAS.
        let mut start = lane.records.spans.last().map_or(lane.start, |span| span.end);
        while start < limit && !lane.is_paused {
            let span = start..start + bytes as u64;
            if let Err(actual) =
                end.compare_exchange(start, span.end, Ordering::Relaxed, Ordering::Relaxed)
            {
                start = actual;
                continue;
            }
            if bytes > 0 {
                commits.fetch_add(1, Ordering::Relaxed);
                lane.records.push(records, span.clone(), self.is_length_prefixed);
            }
            return Pushed::At(span, lane.start);
        }
        Pushed::NoRoom
    }

    #[inline]
    fn own_lane(&self) -> &Mutex<Lane> {
        let address = std::ptr::from_ref(self).addr();
        OWN_LANE.with(|own| {
            if own.get().0 != address {
                own.set((address, self.threads.fetch_add(1, Ordering::Relaxed) % LANES));
            }
            &self.lanes[own.get().1]
        })
    }

    pub(super) fn take(&self, batch: &mut Batch) -> Option<usize> {
        let mut lanes = self.lanes.each_ref().map(|lane| lane.lock());
        if lanes[0].is_closed {
            return None;
        }
        batch.span = lanes[0].start..self.end();
        for (lane, spent) in lanes.iter_mut().zip(&mut batch.by_lane) {
            std::mem::swap(&mut lane.records, spent);
            lane.start = batch.span.end;
        }
        Some(self.counts.1.swap(0, Ordering::Relaxed))
    }

    /// While they are paused, no record has room. So once this has returned, the end stands still.
    pub(super) fn set_paused(&self, is_paused: bool) {
        self.lanes.iter().for_each(|lane| lane.lock().is_paused = is_paused);
    }

    pub(super) fn close(&self) {
        for mut lane in self.lanes.each_ref().map(|lane| lane.lock()) {
            (lane.is_closed, lane.records) = (true, Records::default());
        }
    }
}

impl Records {
    fn push(&mut self, records: &[&[u8]], span: Range<u64>, is_length_prefixed: bool) {
        self.bytes.reserve((span.end - span.start) as usize);
        for record in records {
            if is_length_prefixed {
                self.bytes.extend_from_slice(&Prefix::of(record.len() as u32).0);
            }
            self.bytes.extend_from_slice(record);
        }
        match self.spans.last_mut() {
            Some(last) if last.end == span.start => last.end = span.end,
            _ => self.spans.push(span),
        }
    }
}

impl Batch {
    /// Calls `take` with all of its bytes, in the order of the log.
    pub(crate) fn drain(&mut self, mut take: impl FnMut(&[u8])) {
        let mut rests =
            self.by_lane.each_ref().map(|records| (&records.spans[..], &records.bytes[..]));
        while let Some((spans, bytes)) = rests
            .iter_mut()
            .find(|(spans, _)| spans.first().is_some_and(|span| span.start == self.span.start))
        {
            let (these, later) = bytes.split_at((spans[0].end - spans[0].start) as usize);
            (self.span.start, *spans, *bytes) = (spans[0].end, &spans[1..], later);
            take(these);
        }
        debug_assert!(self.span.is_empty());
        for Records { bytes, spans } in &mut self.by_lane {
            bytes.clear();
            bytes.shrink_to(KEPT_BYTES);
            spans.clear();
            spans.shrink_to(KEPT_BYTES / 64);
        }
    }
}
