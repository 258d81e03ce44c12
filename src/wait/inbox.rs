//! New waits, in the order of their arrival, and the role of the one thread that may read them.
//!
//! The inbox is a list of segments, and `tail` points to the last cell that was claimed. A waiter
//! claims the next by moving `tail` with one compare-and-swap. If the segment is full, it swaps in a
//! new one instead, linked back to the old. It touches no segment until it owns a cell there, so
//! none can be freed under it.
//!
//! The holder of the role *takes in* all the cells up to the tail of that moment: it follows the
//! links back to what it has seen, and turns them round. It then reads them at its own pace.

#![allow(unsafe_code)]

use super::backlog::Backlog;
use super::segment::{Claim, Entry, Place, Spent};
use super::sizes::SEGMENT_CELLS;
use crate::sync::{AtomicUsize, Ordering, Requests, Role, fence_after_rmw};

const NO_PLACE: usize = 0;

/// It must be [emptied](Reader::let_go) before it is dropped, or it leaks its last segment.
pub(super) struct Inbox<H> {
    tail: AtomicUsize,
    /// The tail when it was last taken in. It is only ever compared.
    taken_in: AtomicUsize,
    role: Role<Held<H>>,
}

/// What belongs to the holder of the role.
struct Held<H> {
    cursor: Option<Cursor<H>>,
    backlog: Backlog<Entry<H>>,
}

// SAFETY: a segment that has an entry in here has all its entries in here, so they change threads
// together. Only a segment's last entry ever leaves, for a `Spent`.
unsafe impl<H: Send + Sync> Send for Held<H> {}

struct Cursor<H> {
    /// It keeps its segment alive. Those after it each still have their first entry's share.
    at: Entry<H>,
    /// Whether `at` is still to be read, rather than the last cell that was.
    is_unread: bool,
    /// The last cell that was taken in.
    end: Place<H>,
}

impl<H> Inbox<H> {
    pub(super) fn new() -> Self {
        Self {
            tail: AtomicUsize::new(NO_PLACE),
            taken_in: AtomicUsize::new(NO_PLACE),
            role: Role::new(Held { cursor: None, backlog: Backlog::new() }),
        }
    }

    /// Takes the next cell. `header` is called only for a new segment.
    ///
    /// Either a release that overlaps this sees the cell, or the caller sees that release's marks.
    #[inline]
    pub(super) fn claim(&self, header: impl Fn() -> H) -> Claim<H> {
        // Relaxed, here and on failure: they are only guesses at what to compare with.
        let mut tail = self.tail.load(Ordering::Relaxed);
        loop {
            let last = Place::from_raw(tail);
            let next = last.and_then(Place::next);
            let place = next.unwrap_or_else(|| open_segment(&header, last));
            // Each claim pairs with all later ones and with `take_in`, which hands on new segments.
            let (success, failure) = (Ordering::AcqRel, Ordering::Relaxed);
            match self.tail.compare_exchange(tail, place.to_raw(), success, failure) {
                Ok(_) => {
                    // Pairs with the fence in `Queue::release`.
                    fence_after_rmw();
                    // SAFETY: the tail passes each cell once, and we moved it to this one.
                    return unsafe { Claim::new(place) };
                }
                Err(actual) => tail = actual,
            }
            if next.is_none() {
                // SAFETY: nobody else has seen the segment that we opened.
                unsafe { place.free() }
            }
        }
    }

    /// Whether cells have been claimed that were not taken in.
    #[inline]
    pub(super) fn has_arrivals(&self) -> bool {
        // The tail first. `taken_in` moves off a segment before that is freed, so it cannot then be
        // mistaken for a later segment at the same address. Acquire pairs with `claim` and `take_in`.
        self.tail.load(Ordering::Acquire) != self.taken_in.load(Ordering::Acquire)
    }

    /// As [`Role::work_or_leave`]. No entry may be taken out of `work`, except into the backlog
    /// or a [`Spent`].
    #[inline]
    pub(super) fn work_or_leave(
        &self,
        requests: Requests,
        work: impl FnOnce(Reader<'_, H>, &mut Backlog<Entry<H>>) -> bool,
    ) -> Option<Requests> {
        self.role.work_or_leave(requests, |Held { cursor, backlog }| {
            work(Reader { inbox: self, cursor }, backlog)
        })
    }

    #[inline]
    pub(super) fn is_congested(&self) -> bool {
        self.role.is_congested()
    }
}

#[cold]
fn open_segment<H>(header: impl Fn() -> H, previous: Option<Place<H>>) -> Place<H> {
    Place::of_new_segment(header(), previous)
}

/// The inbox, as the holder of the role sees it.
pub(super) struct Reader<'a, H> {
    inbox: &'a Inbox<H>,
    cursor: &'a mut Option<Cursor<H>>,
}

pub(super) enum Arrival<H> {
    Cell(Entry<H>),
    /// A whole segment, whose waits are all over and dropped.
    Deserted,
}

impl<H> Arrival<H> {
    #[inline]
    pub(super) fn cells(&self) -> usize {
        if matches!(self, Self::Deserted) { SEGMENT_CELLS } else { 1 }
    }
}

impl<H> Reader<'_, H> {
    /// Makes every cell that has been claimed so far one to be read.
    #[inline]
    pub(super) fn take_in(&mut self) {
        // Acquire pairs with `claim`.
        let Some(end) = Place::from_raw(self.inbox.tail.load(Ordering::Acquire)) else { return };
        let old_end = self.cursor.as_ref().map(|cursor| cursor.end);
        let (mut segment, mut following) = (Some(end), None);
        while let Some(new) =
            segment.filter(|&s| old_end.is_none_or(|old| !old.is_in_segment_of(s)))
        {
            // SAFETY: we hold the role, and the cursor has not come to this segment.
            segment = unsafe { new.replace_link(following) };
            following = Some(new);
        }
        match (&mut *self.cursor, following) {
            (Some(cursor), _) => {
                // SAFETY: we hold the role, and the cursor has not left the segment of its end.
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
        self.inbox.taken_in.store(end.to_raw(), Ordering::Release);
    }

    #[inline]
    pub(super) fn next(&mut self, spent: &mut Spent<H>) -> Option<Arrival<H>> {
        let cursor = self.cursor.as_mut().filter(|cursor| !cursor.is_at_end())?;
        if !std::mem::take(&mut cursor.is_unread) && !cursor.at.advance() {
            // SAFETY: we hold the role, and `take_in` has linked the segment to the next one, whose
            // first entry only the cursor takes.
            let next = unsafe { Entry::first(cursor.at.place().replace_link(None)?) };
            spent.take(std::mem::replace(&mut cursor.at, next));
            if !cursor.at.place().is_in_segment_of(cursor.end) && cursor.at.is_segment_deserted() {
                while cursor.at.advance() {}
                return Some(Arrival::Deserted);
            }
        }
        Some(Arrival::Cell(cursor.at.clone()))
    }

    /// Gives up the last segment, unless it has cells that are claimed and unread.
    pub(super) fn let_go(&mut self) {
        let Some(end) = self.cursor.as_ref().filter(|c| c.is_at_end()).map(|c| c.end) else {
            return;
        };
        // Release pairs with `has_arrivals`, which might otherwise compare this value with the one that
        // `taken_in` began as, and see nothing of the backlog.
        let (success, failure) = (Ordering::Release, Ordering::Relaxed);
        if self.inbox.tail.compare_exchange(end.to_raw(), NO_PLACE, success, failure).is_ok() {
            // Release pairs with `has_arrivals`.
            self.inbox.taken_in.store(NO_PLACE, Ordering::Release);
            // SAFETY: the cells after the tail can no longer be claimed, so their references are ours.
            unsafe { end.release(end.cells_after()) };
            *self.cursor = None;
        }
    }
}

impl<H> Cursor<H> {
    #[inline]
    fn is_at_end(&self) -> bool {
        !self.is_unread && self.at.place() == self.end
    }
}
