//! One wait's cell: its position, its state and its waker.
//!
//! ```text
//! CLAIMED --owner--> PENDING <--owner--> WAKER_SET or PARKED
//!    |                  '-------anyone-------'--> an outcome, for good
//!    '--the queue--> SKIPPED
//! ```
//!
//! The waker belongs to the owner under `PENDING`, and to nobody under `WAKER_SET`. It passes to
//! whoever settles the wait from `WAKER_SET`, and otherwise stays with the owner. Under `PARKED`
//! there is none: the owner sleeps on a futex, which whoever settles the wait must wake.

#![allow(unsafe_code)]

use std::task::Waker;

use crate::sync::{AtomicU8, AtomicU64, Ordering, UnsafeCell};
use crate::wait::outcome::Outcome;

const CLAIMED: u8 = 0;
const PENDING: u8 = Outcome::COUNT as u8 + 1;
const WAKER_SET: u8 = PENDING + 1;
const PARKED: u8 = PENDING + 2;
const SKIPPED: u8 = PENDING + 3;

#[derive(Debug)]
pub(crate) struct Waiter {
    /// Relaxed: it is written once, before `publish` changes the state.
    beyond: AtomicU64,
    state: AtomicU8,
    waker: UnsafeCell<Option<Waker>>,
}

// SAFETY: one thread at a time has the waker, as the module's header lays out.
unsafe impl Sync for Waiter {}

/// Who must be told that a wait has ended.
pub(crate) enum Sleeper {
    Nobody,
    Task(Waker),
    /// The owner's thread, on its segment's futex.
    Thread,
}

impl Waiter {
    #[inline]
    pub(super) fn new() -> Self {
        let (beyond, state) = (AtomicU64::new(0), AtomicU8::new(CLAIMED));
        Self { beyond, state, waker: UnsafeCell::new(None) }
    }

    /// Makes it a pending wait. Returns `false` if the queue has already skipped it.
    #[inline]
    pub(super) fn publish(&self, beyond: u64) -> bool {
        self.beyond.store(beyond, Ordering::Relaxed);
        self.transition(CLAIMED, PENDING).is_ok()
    }

    /// Whether the wait has been published. If not, this skips the cell for good, since the
    /// combiner cannot wait for a stalled thread. That thread then claims another cell.
    #[inline]
    pub(crate) fn is_published_or_skip(&self) -> bool {
        self.state() != CLAIMED || self.transition(CLAIMED, SKIPPED).is_err()
    }

    /// The value that its counter must get beyond.
    #[inline]
    pub(crate) fn beyond(&self) -> u64 {
        self.beyond.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn outcome(&self) -> Option<Outcome> {
        Outcome::from_bits(self.state())
    }

    /// Ends the wait and hands over its waker, or says how it had already ended.
    #[inline]
    pub(crate) fn settle(&self, outcome: Outcome) -> Result<Sleeper, Outcome> {
        let mut state = self.state();
        loop {
            if let Some(earlier) = Outcome::from_bits(state) {
                return Err(earlier);
            }
            match self.transition(state, outcome as u8) {
                Ok(()) if state == WAKER_SET => {
                    // SAFETY: we settled the wait from `WAKER_SET`.
                    let waker = unsafe { self.take_waker() };
                    return Ok(waker.map_or(Sleeper::Nobody, Sleeper::Task));
                }
                Ok(()) if state == PARKED => return Ok(Sleeper::Thread),
                Ok(()) => return Ok(Sleeper::Nobody),
                Err(actual) => state = actual,
            }
        }
    }

    /// Stores `waker`, to be woken when the wait ends. Returns the outcome if it has ended already.
    ///
    /// # Safety
    ///
    /// It must be published, and calls of this must not overlap.
    #[inline]
    pub(super) unsafe fn register(&self, waker: &Waker) -> Option<Outcome> {
        // SAFETY: by this function's contract.
        let old = match unsafe { self.reclaim_waker() } {
            Ok(old) => old,
            Err(outcome) => return Some(outcome),
        };
        // The host's `clone` and `drop` may panic, so they run while the cell is empty.
        let waker = (old.filter(|old| old.will_wake(waker))).unwrap_or_else(|| waker.clone());
        // SAFETY: under `PENDING`, the waker is ours.
        self.waker.with_mut(|cell| unsafe { cell.write(Some(waker)) });

        let state = self.transition(PENDING, WAKER_SET).err()?;
        // SAFETY: the wait was settled from `PENDING`, which leaves the waker with us.
        drop(unsafe { self.take_waker() });
        Outcome::from_bits(state)
    }

    /// Asks for the cell's bit of the futex to be woken when the wait ends. There must be no waker.
    pub(super) fn park(&self) {
        // If this fails the wait is over, which the caller checks before it sleeps.
        let _ = self.transition(PENDING, PARKED);
    }

    /// Goes back to `PENDING`, and takes out the waker if there was one.
    ///
    /// # Safety
    ///
    /// As for [`Self::register`].
    #[inline]
    pub(super) unsafe fn reclaim_waker(&self) -> Result<Option<Waker>, Outcome> {
        let mut state = self.state();
        while state != PENDING {
            if let Some(outcome) = Outcome::from_bits(state) {
                return Err(outcome);
            }
            state = self.transition(state, PENDING).err().unwrap_or(PENDING);
        }
        // SAFETY: we saw or set `PENDING`, so the waker is ours until we set `WAKER_SET`.
        Ok(unsafe { self.take_waker() })
    }

    #[inline]
    fn state(&self) -> u8 {
        // Acquire pairs with `transition`: a thread that sees an outcome also sees the counter
        // behind it.
        self.state.load(Ordering::Acquire)
    }

    #[inline]
    fn transition(&self, from: u8, to: u8) -> Result<(), u8> {
        // Each transition pairs with the next, handing over the waker, and with `state`.
        self.state.compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire).map(drop)
    }

    /// # Safety
    ///
    /// The waker must be the caller's.
    #[inline]
    unsafe fn take_waker(&self) -> Option<Waker> {
        // SAFETY: by this function's contract.
        self.waker.with_mut(|cell| unsafe { (*cell).take() })
    }
}
