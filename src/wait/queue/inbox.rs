//! A lock-free queue of new waits, with many producers and the combiner as its one consumer.
//!
//! # Algorithm
//!
//! The inbox is a list of segments, and `tail` points to the last cell that was claimed. A waiter
//! claims the next by moving `tail` with one compare-and-swap. If the segment is full, it swaps in
//! a new one instead, linked back to the old.
//!
//! The combiner *receives* all the cells up to the current tail: it follows the links back to the
//! last segment that it has seen, and reverses them. It then reads those cells over one or more
//! passes.
//!
//! # Invariants
//!
//! - Each cell is claimed once, and taken from the inbox at most once.
//! - A waiter touches no segment until it owns a cell there, so none can be freed under it.
//! - Once a segment is in the list, only the combiner touches its link, until its last entry passes
//!   to a [`Garbage`].

#![allow(unsafe_code)]

use super::backlog::Backlog;
use super::segment::{CellAddress, Claim, Entry, Garbage};
use crate::sync::{AtomicUsize, Combining, Ordering, Requests, Work, fence_after_rmw};
use crate::wait::sizes::SEGMENT_CELLS;

const NO_CELL: usize = 0;

/// It must be [emptied](Reader::release_last_segment) before it is dropped, or it leaks its last
/// segment.
pub(crate) struct Inbox<H> {
    tail: AtomicUsize,
    /// The value of `tail` at the last [`Reader::receive`]. It is only compared, never followed.
    received: AtomicUsize,
    combining: Combining<CombinerState<H>>,
}

/// What only the combiner may touch.
struct CombinerState<H> {
    cursor: Option<Cursor<'static, H>>,
    backlog: Backlog<Entry<'static, H>>,
}

// SAFETY: a segment that has an entry in here has all its entries in here, so they change threads
// together. Only a segment's last entry ever leaves, for a `Garbage`.
unsafe impl<H: Send + Sync> Send for CombinerState<H> {}

struct Cursor<'pass, H> {
    /// This entry keeps its segment alive. Each later segment is kept alive by the share that it
    /// started with.
    at: Entry<'pass, H>,
    /// Whether `at` is still to be read, rather than the last cell that was.
    is_unread: bool,
    /// The last cell that was received.
    end: CellAddress<H>,
}

impl<H> Inbox<H> {
    pub(crate) fn new() -> Self {
        Self {
            tail: AtomicUsize::new(NO_CELL),
            received: AtomicUsize::new(NO_CELL),
            combining: Combining::new(CombinerState { cursor: None, backlog: Backlog::new() }),
        }
    }

    /// Takes the next cell. `header` is called only for a new segment.
    ///
    /// Either a release that overlaps this sees the cell, or the caller sees the counter that it
    /// raised.
    #[inline]
    pub(crate) fn claim(&self, header: impl Fn() -> H) -> Claim<H> {
        // Relaxed, here and on failure: they are only guesses at what to compare with.
        let mut tail = self.tail.load(Ordering::Relaxed);
        loop {
            let last = CellAddress::from_raw(tail);
            let next = last.and_then(CellAddress::next);
            let address = next.unwrap_or_else(|| open_segment(&header, last));
            // Each claim pairs with all later ones and with `receive`, so that they see a new
            // segment's contents.
            let (success, failure) = (Ordering::AcqRel, Ordering::Relaxed);
            match self.tail.compare_exchange(tail, address.to_raw(), success, failure) {
                Ok(_) => {
                    // Pairs with the fence in `WaitQueues::release`.
                    fence_after_rmw();
                    // SAFETY: the tail passes each cell once, and we moved it to this one.
                    return unsafe { Claim::new(address) };
                }
                Err(actual) => tail = actual,
            }
            if next.is_none() {
                // SAFETY: nobody else has seen the segment that we opened.
                unsafe { address.free() }
            }
        }
    }

    /// Whether cells have been claimed that the combiner has not received.
    #[inline]
    pub(crate) fn has_arrivals(&self) -> bool {
        // Load the tail first. `received` moves off a segment before that is freed, so in this
        // order it cannot be mistaken for a later segment at the same address. Acquire pairs with
        // `claim` and `receive`.
        self.tail.load(Ordering::Acquire) != self.received.load(Ordering::Acquire)
    }

    /// Runs `work` as the combiner, or leaves `requests` to the thread that is. An entry cannot
    /// outlive `work`, except in the backlog or in [`Garbage`].
    #[inline]
    pub(crate) fn work_or_leave(
        &self,
        requests: Requests,
        work: impl for<'pass> FnOnce(Reader<'_, 'pass, H>, &mut Backlog<Entry<'pass, H>>) -> Work,
    ) -> Option<Requests> {
        self.combining.work_or_leave(requests, |CombinerState { cursor, backlog }| {
            work(Reader { inbox: self, cursor }, backlog)
        })
    }

    #[inline]
    pub(crate) fn is_congested(&self) -> bool {
        self.combining.is_congested()
    }
}

#[cold]
fn open_segment<H>(header: impl Fn() -> H, previous: Option<CellAddress<H>>) -> CellAddress<H> {
    CellAddress::of_new_segment(header(), previous)
}

/// The inbox, as the combiner sees it.
pub(crate) struct Reader<'a, 'pass, H> {
    inbox: &'a Inbox<H>,
    cursor: &'a mut Option<Cursor<'pass, H>>,
}

pub(crate) enum Arrival<'pass, H> {
    Cell(Entry<'pass, H>),
    /// A whole segment, whose waits are all over and dropped.
    DeadSegment,
}

impl<H> Arrival<'_, H> {
    #[inline]
    pub(crate) fn cells(&self) -> usize {
        if matches!(self, Self::DeadSegment) { SEGMENT_CELLS } else { 1 }
    }
}

impl<'pass, H> Reader<'_, 'pass, H> {
    /// Extends the cursor's range to every cell that has been claimed so far.
    #[inline]
    pub(crate) fn receive(&mut self) {
        // Acquire pairs with `claim`.
        let Some(end) = CellAddress::from_raw(self.inbox.tail.load(Ordering::Acquire)) else {
            return;
        };
        let old_end = self.cursor.as_ref().map(|cursor| cursor.end);
        let (mut segment, mut following) = (Some(end), None);
        while let Some(new) =
            segment.filter(|&s| old_end.is_none_or(|old| !old.is_in_segment_of(s)))
        {
            // SAFETY: we are the combiner, and the cursor has not come to this segment.
            segment = unsafe { new.replace_link(following) };
            following = Some(new);
        }
        match (&mut *self.cursor, following) {
            (Some(cursor), _) => {
                // SAFETY: we are the combiner, and the cursor has not left the segment of its end.
                unsafe { cursor.end.replace_link(following) };
                cursor.end = end;
            }
            (None, first) => {
                // SAFETY: without a cursor, nothing has come to this segment.
                let at = first.map(|first| unsafe { Entry::first(first) });
                *self.cursor = at.map(|at| Cursor { at, is_unread: true, end });
            }
        }
        // Release pairs with `has_arrivals`.
        self.inbox.received.store(end.to_raw(), Ordering::Release);
    }

    #[inline]
    pub(crate) fn next(&mut self, garbage: &mut Garbage<H>) -> Option<Arrival<'pass, H>> {
        let cursor = self.cursor.as_mut().filter(|cursor| !cursor.is_at_end())?;
        if !std::mem::take(&mut cursor.is_unread) && !cursor.at.advance() {
            // SAFETY: we are the combiner, and `receive` has linked the segment to the next one,
            // whose first entry only the cursor takes.
            let next = unsafe { Entry::first(cursor.at.address().replace_link(None)?) };
            garbage.take(std::mem::replace(&mut cursor.at, next));
            if !cursor.at.address().is_in_segment_of(cursor.end) && cursor.at.is_segment_dead() {
                while cursor.at.advance() {}
                return Some(Arrival::DeadSegment);
            }
        }
        Some(Arrival::Cell(cursor.at.clone()))
    }

    /// Gives up the last segment, unless it has cells that are claimed and unread.
    pub(crate) fn release_last_segment(&mut self) {
        let Some(end) = self.cursor.as_ref().filter(|c| c.is_at_end()).map(|c| c.end) else {
            return;
        };
        // Release pairs with `has_arrivals`. Without it, that could see this `NO_CELL` beside the
        // `NO_CELL` that `received` started with, and miss both the arrivals and the backlog.
        let (success, failure) = (Ordering::Release, Ordering::Relaxed);
        if self.inbox.tail.compare_exchange(end.to_raw(), NO_CELL, success, failure).is_ok() {
            // Release pairs with `has_arrivals`.
            self.inbox.received.store(NO_CELL, Ordering::Release);
            // SAFETY: the cells after the tail can no longer be claimed, so their references are
            // ours.
            unsafe { end.release(end.cells_after()) };
            *self.cursor = None;
        }
    }
}

impl<H> Cursor<'_, H> {
    #[inline]
    fn is_at_end(&self) -> bool {
        !self.is_unread && self.at.address() == self.end
    }
}
