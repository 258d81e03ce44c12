//! The one allocation of a wait, and the three kinds of pointer to it.
//!
//! | Pointer | How many | Alone may |
//! | --- | --- | --- |
//! | [`Owner`] | one, the waiter's | set the waker |
//! | [`Entry`] | one, the queue's | link the node into a [`Chain`] |
//! | [`NodeRef`] | any | nothing: it can only settle the wait, or read how it ended |
//!
//! `state` goes back and forth between `PENDING` and `WAKER_SET` while the owner changes its
//! waker, and then once, for good, to an [`Outcome`]. The waker cell belongs to the owner under
//! `PENDING`, and to nobody under `WAKER_SET`. It passes to whoever settles the wait from
//! `WAKER_SET`, and otherwise stays with the owner.

#![allow(unsafe_code)]

use std::ops::Deref;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::{self, NonNull};
use std::task::Waker;

use super::marks::Target;
use super::outcome::Outcome;
use crate::sync::{AtomicU8, AtomicUsize, LeakCheck, Ordering, UnsafeCell};

const PENDING: u8 = 0;
const WAKER_SET: u8 = u8::MAX;

#[derive(Debug)]
pub(super) struct Node {
    target: Target,
    state: AtomicU8,
    /// Not an `Arc`, which would cost three more atomic writes a commit: it cannot start at two
    /// references, and it has a weak count.
    references: AtomicUsize,
    waker: UnsafeCell<Option<Waker>>,
    next: UnsafeCell<*mut Node>,
    _leak_check: LeakCheck,
}

pub(super) fn new(target: Target) -> (Owner, Entry) {
    let node = NonNull::from(Box::leak(Box::new(Node {
        target,
        state: AtomicU8::new(PENDING),
        references: AtomicUsize::new(2),
        waker: UnsafeCell::new(None),
        next: UnsafeCell::new(ptr::null_mut()),
        _leak_check: LeakCheck::new(),
    })));
    (Owner(NodeRef(node)), Entry(NodeRef(node)))
}

/// A counted reference.
#[derive(Debug)]
pub(super) struct NodeRef(NonNull<Node>);

// SAFETY: each of the two cells is used by one thread at a time, as the module's header lays out,
// and holds something that may move between threads. The rest is atomic or never changes.
unsafe impl Send for NodeRef {}
// SAFETY: as for `Send`.
unsafe impl Sync for NodeRef {}

impl NodeRef {
    #[inline]
    fn node(&self) -> &Node {
        // SAFETY: our count keeps the node alive.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub(super) fn target(&self) -> Target {
        self.node().target
    }

    #[inline]
    pub(super) fn outcome(&self) -> Option<Outcome> {
        // Acquire pairs with `try_settle`: to see an outcome is to see the marks behind it.
        Outcome::from_bits(self.node().state.load(Ordering::Acquire))
    }

    /// Ends the wait and hands over its waker, or says how it had already ended.
    #[inline]
    pub(super) fn settle(&self, outcome: Outcome) -> Result<Option<Waker>, Outcome> {
        let has_waker = self.try_settle(outcome)?;
        // SAFETY: we settled the wait from `WAKER_SET`.
        Ok(has_waker.then(|| unsafe { self.take_waker() }).flatten())
    }

    /// Returns whether the waker cell is now the caller's.
    #[inline]
    fn try_settle(&self, outcome: Outcome) -> Result<bool, Outcome> {
        let mut state = WAKER_SET;
        loop {
            match self.transition(state, outcome as u8) {
                Ok(()) => return Ok(state == WAKER_SET),
                Err(actual) => state = actual,
            }
            if let Some(earlier) = Outcome::from_bits(state) {
                return Err(earlier);
            }
        }
    }

    #[inline]
    fn transition(&self, from: u8, to: u8) -> Result<(), u8> {
        // Each transition pairs with the next, handing over the waker cell, and with `outcome`.
        let state = &self.node().state;
        (state.compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire)).map(drop)
    }

    /// # Safety
    ///
    /// The waker cell must be the caller's.
    #[inline]
    unsafe fn take_waker(&self) -> Option<Waker> {
        // SAFETY: by this function's contract.
        self.node().waker.with_mut(|cell| unsafe { (*cell).take() })
    }
}

impl Clone for NodeRef {
    fn clone(&self) -> Self {
        // Relaxed: the reference that we copy keeps the node alive, and nothing is handed over.
        if self.node().references.fetch_add(1, Ordering::Relaxed) > isize::MAX as usize {
            // Only by leaking references. Wrapping would free the node while it is in use.
            std::process::abort();
        }
        Self(self.0)
    }
}

impl Drop for NodeRef {
    #[inline]
    fn drop(&mut self) {
        let references = &self.node().references;
        // Both Acquires pair with the Release of the other references' drops, so their last
        // accesses come before the free. A sole reference cannot be cloned meanwhile.
        if references.load(Ordering::Acquire) == 1 || references.fetch_sub(1, Ordering::AcqRel) == 1
        {
            // SAFETY: this was the last reference to a node that `new` leaked from a `Box`.
            let node = unsafe { Box::from_raw(self.0.as_ptr()) };
            // No-ops, but they show loom that freeing is a write.
            node.waker.with_mut(|_| ());
            node.next.with_mut(|_| ());
        }
    }
}

/// The waiter's reference.
#[derive(Debug)]
pub(super) struct Owner(NodeRef);

impl Owner {
    /// Has `waker` woken when the wait ends, unless it already has.
    #[inline]
    pub(super) fn register(&mut self, waker: &Waker) -> Option<Outcome> {
        // Relaxed: only this owner writes `PENDING`, and the rest is checked by `transition`.
        if self.node().state.load(Ordering::Relaxed) != PENDING {
            if let Err(state) = self.transition(WAKER_SET, PENDING) {
                return Outcome::from_bits(state);
            }
        }
        // SAFETY: we saw or set `PENDING`, so the cell is ours until we set `WAKER_SET`.
        let old = unsafe { self.take_waker() };
        // The host's `clone` and `drop` may panic, so they run while the cell is empty.
        let waker = (old.filter(|old| old.will_wake(waker))).unwrap_or_else(|| waker.clone());
        // SAFETY: as above.
        (self.node().waker).with_mut(|cell| unsafe { *cell = Some(waker) });

        let state = self.transition(PENDING, WAKER_SET).err()?;
        // SAFETY: the wait was settled from `PENDING`, which leaves the cell with us.
        drop(unsafe { self.take_waker() });
        Outcome::from_bits(state)
    }
}

impl Deref for Owner {
    type Target = NodeRef;

    #[inline]
    fn deref(&self) -> &NodeRef {
        &self.0
    }
}

/// The queue's reference.
#[derive(Debug)]
pub(super) struct Entry(NodeRef);

impl Entry {
    /// Gives up the entry, for [`Self::link`] and [`Chain::from_raw`].
    #[inline]
    pub(super) fn into_raw(self) -> *mut Node {
        std::mem::ManuallyDrop::new(self).0.0.as_ptr()
    }

    /// # Safety
    ///
    /// `entry` must be from [`Self::into_raw`], and not yet shared with another thread.
    #[inline]
    pub(super) unsafe fn link(entry: *mut Node, next: *mut Node) {
        // SAFETY: the entry keeps the node alive, and its link is the entry's alone.
        unsafe { (*entry).next.with_mut(|link| *link = next) }
    }
}

impl Deref for Entry {
    type Target = NodeRef;

    #[inline]
    fn deref(&self) -> &NodeRef {
        &self.0
    }
}

/// A stack of entries, linked through their nodes so that it never allocates.
#[derive(Debug)]
pub(super) struct Chain(*mut Node);

impl Chain {
    #[inline]
    fn new() -> Self {
        Self(ptr::null_mut())
    }

    /// # Safety
    ///
    /// `top` must be null, or a raw entry linked to another such. The chain takes them all.
    #[inline]
    pub(super) unsafe fn from_raw(top: *mut Node) -> Self {
        Self(top)
    }

    #[inline]
    fn push(&mut self, entry: Entry) {
        let top = entry.into_raw();
        // SAFETY: straight from `into_raw`.
        unsafe { Entry::link(top, self.0) };
        self.0 = top;
    }

    /// The same entries, oldest first.
    #[inline]
    pub(super) fn reversed(self) -> Self {
        let mut reversed = Self::new();
        self.for_each(|entry| reversed.push(entry));
        reversed
    }
}

impl Iterator for Chain {
    type Item = Entry;

    #[inline]
    fn next(&mut self) -> Option<Entry> {
        let entry = Entry(NodeRef(NonNull::new(self.0)?));
        // SAFETY: the link is the entry's alone.
        self.0 = entry.node().next.with_mut(|link| unsafe { *link });
        Some(entry)
    }
}

impl Drop for Chain {
    #[inline]
    fn drop(&mut self) {
        self.for_each(drop);
    }
}

/// Settled waits whose wakers are ours, and have yet to run.
#[derive(Debug)]
#[must_use]
pub(super) struct Batch(Chain);

impl Batch {
    #[inline]
    pub(super) fn new() -> Self {
        Self(Chain::new())
    }

    /// Ends a wait without running any of the host's code. Returns whether it was still pending.
    #[inline]
    pub(super) fn settle(&mut self, entry: Entry, outcome: Outcome) -> bool {
        let settled = entry.try_settle(outcome);
        if settled == Ok(true) {
            self.0.push(entry);
        }
        settled.is_ok()
    }

    /// Runs the wakers, in the order in which their waits were settled.
    #[inline]
    pub(super) fn wake(self) {
        for entry in self.0.reversed() {
            // SAFETY: only waits that `settle` ended from `WAKER_SET` are in a batch.
            let waker = unsafe { entry.take_waker() };
            // First, so that the waiter finds itself the last reference and skips an atomic write.
            drop(entry);
            wake(waker);
        }
    }
}

/// A panic stops here, once the panic hook has reported it: it is no fault of the thread that
/// happens to deliver the wake-up, or of the waiters that are next.
#[inline]
pub(super) fn wake(waker: Option<Waker>) {
    if let Some(waker) = waker {
        let _ = panic::catch_unwind(AssertUnwindSafe(|| waker.wake()));
    }
}
