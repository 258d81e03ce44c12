//! The memory of waits: cells are allocated a segment at a time, and never used twice.
//!
//! A segment starts with one reference for each of its cells and one for the queue, so handing out
//! a cell needs no count to change.
//!
//! | Pointer | Keeps the segment alive by | Alone may |
//! | --- | --- | --- |
//! | [`Claim`] | its cell's reference | publish the wait, and become its `Owner` |
//! | [`Owner`] | the same | set the waker |
//! | [`CellRef`] | a reference of its own | nothing: it can settle the wait, or read how it ended |
//! | [`Entry`] | a share of the queue's reference | link the segment to others |

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::ops::Deref;
use std::ptr;
use std::task::Waker;

use super::waiter::Waiter;
use crate::sync::{AtomicUsize, Canary, Futex, Ordering, UnsafeCell};
use crate::wait::outcome::Outcome;
use crate::wait::sizes::SEGMENT_CELLS;

/// `H` is a header, with what all its waits have in common.
#[repr(align(16))]
pub(super) struct Segment<H> {
    references: AtomicUsize,
    /// How many entries share the queue's reference. Only the combiner touches this and `link`,
    /// until the last entry passes to a [`Garbage`].
    entries: UnsafeCell<usize>,
    link: UnsafeCell<Option<CellAddress<H>>>,
    header: H,
    /// Where the threads that block on these waits sleep, if the platform has futexes.
    futex: Option<Futex>,
    cells: [Waiter; SEGMENT_CELLS],
    canary: Canary,
}

impl<H> Segment<H> {
    fn add_reference(&self) {
        // Relaxed: the caller's own reference keeps the segment alive, and nothing is handed over.
        if self.references.fetch_add(1, Ordering::Relaxed) > isize::MAX as usize {
            // Only by leaking references. Wrapping would free the segment while it is in use.
            std::process::abort();
        }
    }
}

const _: () =
    assert!(SEGMENT_CELLS.is_power_of_two() && SEGMENT_CELLS <= align_of::<Segment<()>>());

/// A segment's address, with the index of a cell in its low bits. It keeps nothing alive.
///
/// It is kept as an integer, and made into a pointer only when it is used. A thread that is about
/// to claim a cell may stall while the segment is freed and a new one is allocated at the same
/// address. Its compare-and-swap then rightly succeeds, but a pointer would still have the old
/// segment's provenance.
pub(super) struct CellAddress<H>(NonZeroUsize, PhantomData<*mut Segment<H>>);

impl<H> Clone for CellAddress<H> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<H> Copy for CellAddress<H> {}

impl<H> PartialEq for CellAddress<H> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<H> CellAddress<H> {
    /// The first cell of a new segment. The queue's reference is shared by one entry, for
    /// [`Entry::first`] to take.
    pub(super) fn of_new_segment(header: H, link: Option<Self>) -> Self {
        let segment = Box::into_raw(Box::new(Segment {
            references: AtomicUsize::new(SEGMENT_CELLS + 1),
            entries: UnsafeCell::new(1),
            link: UnsafeCell::new(link),
            header,
            futex: Futex::new(),
            cells: std::array::from_fn(|_| Waiter::new()),
            canary: Canary::new(),
        }));
        Self::from_raw(segment.expose_provenance()).expect("a box is not null")
    }

    #[inline]
    pub(super) fn from_raw(raw: usize) -> Option<Self> {
        Some(Self(NonZeroUsize::new(raw)?, PhantomData))
    }

    #[inline]
    pub(super) fn to_raw(self) -> usize {
        self.0.get()
    }

    /// The next cell of the same segment.
    #[inline]
    pub(super) fn next(self) -> Option<Self> {
        (self.cells_after() > 0).then(|| Self(self.0.saturating_add(1), PhantomData))
    }

    #[inline]
    pub(super) fn cells_after(self) -> usize {
        SEGMENT_CELLS - 1 - self.index()
    }

    #[inline]
    fn index(self) -> usize {
        self.to_raw() % SEGMENT_CELLS
    }

    fn futex_bit(self) -> u32 {
        1 << self.index()
    }

    #[inline]
    fn base(self) -> *mut Segment<H> {
        ptr::with_exposed_provenance_mut(self.to_raw() - self.index())
    }

    #[inline]
    pub(super) fn is_in_segment_of(self, other: Self) -> bool {
        self.base() == other.base()
    }

    /// # Safety
    ///
    /// The segment must stay alive for `'a`.
    #[inline]
    unsafe fn segment<'a>(self) -> &'a Segment<H> {
        // SAFETY: by this function's contract.
        let segment = unsafe { &*self.base() };
        segment.canary.check();
        segment
    }

    /// Sets the segment's link, and returns the old one.
    ///
    /// # Safety
    ///
    /// The queue's reference must still stand, and the caller must be the combiner or hold the
    /// segment's only entry.
    #[inline]
    pub(super) unsafe fn replace_link(self, link: Option<Self>) -> Option<Self> {
        // SAFETY: by this function's contract.
        unsafe { self.segment().link.with_mut(|cell| cell.replace(link)) }
    }

    /// # Safety
    ///
    /// The caller must own `count` references, which it gives up.
    #[inline]
    pub(super) unsafe fn release(self, count: usize) {
        // SAFETY: those references keep it alive until the subtraction.
        let references = unsafe { &self.segment().references };
        // Acquire pairs with the Release of the others, so their last accesses precede the free.
        if references.fetch_sub(count, Ordering::AcqRel) == count {
            // SAFETY: these were the last references.
            unsafe { self.free() }
        }
    }

    /// # Safety
    ///
    /// Nothing may use the segment again.
    #[inline(never)]
    pub(super) unsafe fn free(self) {
        // SAFETY: `of_new_segment` leaked it from a `Box`.
        drop(unsafe { Box::from_raw(self.base()) });
    }
}

/// A counted reference to one cell.
pub(crate) struct CellRef<H>(CellAddress<H>);

// SAFETY: it gives access only to the header, a `Waiter` and the count, which are all `Sync`. It
// may drop the header, which is `Send`.
unsafe impl<H: Send + Sync> Send for CellRef<H> {}
// SAFETY: as for `Send`.
unsafe impl<H: Send + Sync> Sync for CellRef<H> {}

impl<H> CellRef<H> {
    #[inline]
    fn segment(&self) -> &Segment<H> {
        // SAFETY: our reference keeps it alive.
        unsafe { self.0.segment() }
    }

    #[inline]
    pub(crate) fn header(&self) -> &H {
        &self.segment().header
    }

    #[inline]
    pub(crate) fn waiter(&self) -> &Waiter {
        &self.segment().cells[self.0.index()]
    }

    /// The segment's futex, and this cell's bit of it.
    pub(crate) fn futex(&self) -> Option<(&Futex, u32)> {
        Some((self.segment().futex.as_ref()?, self.0.futex_bit()))
    }
}

impl<H> Clone for CellRef<H> {
    fn clone(&self) -> Self {
        self.segment().add_reference();
        Self(self.0)
    }
}

impl<H> Drop for CellRef<H> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: we own one reference.
        unsafe { self.0.release(1) }
    }
}

/// A cell that is not yet a wait.
pub(crate) struct Claim<H>(CellRef<H>);

impl<H> Claim<H> {
    /// # Safety
    ///
    /// This takes the reference that the cell started with, which nobody else may have done.
    #[inline]
    pub(super) unsafe fn new(address: CellAddress<H>) -> Self {
        Self(CellRef(address))
    }

    #[inline]
    pub(crate) fn header(&self) -> &H {
        self.0.header()
    }

    /// Fails if the queue has come to the cell first.
    #[inline]
    pub(crate) fn publish(self, beyond: u64) -> Option<Owner<H>> {
        self.0.waiter().publish(beyond).then_some(Owner(self.0))
    }
}

/// The waiter's own reference.
pub(crate) struct Owner<H>(CellRef<H>);

impl<H> Owner<H> {
    /// Stores `waker`, to be woken when the wait ends. Returns the outcome if it has ended already.
    #[inline]
    pub(crate) fn register(&mut self, waker: &Waker) -> Option<Outcome> {
        // SAFETY: publishing a cell made its one owner, which we have borrowed mutably.
        unsafe { self.waiter().register(waker) }
    }

    pub(crate) fn forget_waker(&mut self) {
        // SAFETY: as in `register`.
        drop(unsafe { self.waiter().reclaim_waker() });
    }

    /// Asks for the cell's bit of the futex to be woken. Any waker must have been forgotten first.
    pub(crate) fn park(&mut self) {
        self.waiter().park();
    }
}

impl<H> Deref for Owner<H> {
    type Target = CellRef<H>;

    #[inline]
    fn deref(&self) -> &CellRef<H> {
        &self.0
    }
}

/// The combiner's pointer to one cell. As with `Rc`, its count is not atomic.
///
/// `'pass` ties it to one turn as the combiner of one inbox, and borrows nothing. The work of a turn
/// must accept any such lifetime, so it cannot keep an entry, or give it to another inbox.
pub(crate) struct Entry<'pass, H>(CellAddress<H>, PhantomData<fn(&'pass ()) -> &'pass ()>);

impl<H> Entry<'_, H> {
    /// # Safety
    ///
    /// This takes the share that the segment started with, which nobody else may have done. All the
    /// entries of a segment must stay with the combiner, except for its last.
    #[inline]
    pub(super) unsafe fn first(segment: CellAddress<H>) -> Self {
        Self(CellAddress::from_raw(segment.base().addr()).expect("a box is not null"), PhantomData)
    }

    #[inline]
    fn segment(&self) -> &Segment<H> {
        // SAFETY: our share of the queue's reference keeps it alive.
        unsafe { self.0.segment() }
    }

    #[inline]
    pub(super) fn address(&self) -> CellAddress<H> {
        self.0
    }

    #[inline]
    pub(crate) fn header(&self) -> &H {
        &self.segment().header
    }

    #[inline]
    pub(crate) fn waiter(&self) -> &Waiter {
        &self.segment().cells[self.0.index()]
    }

    pub(crate) fn is_in_segment_of(&self, cell: &CellRef<H>) -> bool {
        self.0.is_in_segment_of(cell.0)
    }

    pub(crate) fn futex_bit(&self) -> u32 {
        self.0.futex_bit()
    }

    /// A counted reference, which unlike an entry may outlive the combiner's pass.
    pub(crate) fn to_cell_ref(&self) -> CellRef<H> {
        self.segment().add_reference();
        CellRef(self.0)
    }

    /// Moves to the next cell, unless this is the segment's last. Returns whether it did.
    #[inline]
    pub(super) fn advance(&mut self) -> bool {
        self.0.next().inspect(|&next| self.0 = next).is_some()
    }

    /// Whether every cell has been handed out and given back.
    #[inline]
    pub(super) fn is_segment_dead(&self) -> bool {
        // Relaxed: the cells are then left unread, and `release` orders the free.
        self.segment().references.load(Ordering::Relaxed) == 1
    }

    /// Changes the count of entries, and returns the new one.
    #[inline]
    fn count(&self, change: isize) -> usize {
        // SAFETY: only entries touch it, and they are all with one thread.
        self.segment().entries.with_mut(|count| unsafe {
            *count = (*count).wrapping_add_signed(change);
            *count
        })
    }
}

impl<H> Clone for Entry<'_, H> {
    #[inline]
    fn clone(&self) -> Self {
        self.count(1);
        Self(self.0, PhantomData)
    }
}

impl<H> Drop for Entry<'_, H> {
    #[inline]
    fn drop(&mut self) {
        if self.count(-1) == 0 {
            // SAFETY: this was the last share of the queue's reference.
            unsafe { self.0.release(1) }
        }
    }
}

/// Segments that the queue is done with. They are released only after the pass and its wake-ups,
/// since freeing can wait for a lock in the allocator that a preempted thread holds.
///
/// It has the last entry of each, so it may touch their counts and links without being the
/// combiner.
pub(crate) struct Garbage<H>(Option<CellAddress<H>>);

impl<H> Garbage<H> {
    #[inline]
    pub(crate) fn new() -> Self {
        Self(None)
    }

    /// Drops `entry`, unless it is its segment's last.
    #[inline]
    pub(crate) fn take(&mut self, entry: Entry<'_, H>) {
        if entry.count(0) == 1 {
            let address = ManuallyDrop::new(entry).0;
            // SAFETY: that entry's share keeps the queue's reference standing, and no other is
            // left.
            unsafe { address.replace_link(self.0.replace(address)) };
        }
    }
}

impl<H> Drop for Garbage<H> {
    #[inline]
    fn drop(&mut self) {
        while let Some(address) = self.0 {
            // SAFETY: as in `take`.
            self.0 = unsafe { address.replace_link(None) };
            drop(Entry(address, PhantomData));
        }
    }
}
