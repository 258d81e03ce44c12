//! Flat combining: exclusive access to a value that no thread ever waits for.
//!
//! # Algorithm
//!
//! One atomic byte holds a `HELD` flag and a set of requests. A thread that sets the flag becomes
//! the *combiner*, and works on the value. A thread that finds it set adds its request to the byte,
//! and returns. The combiner clears the flag and takes the requests in one compare-and-swap.
//!
//! # Invariants
//!
//! - At most one thread is the combiner.
//! - No request is lost. It is added only while the flag is set, so that combiner takes it.

#![allow(unsafe_code)]

use super::{AtomicU8, Ordering, UnsafeCell};

/// A thread is the combiner.
const HELD: u8 = 1 << 7;
/// A request has been left, and no combiner has finished all the work since.
const CONGESTED: u8 = 1 << 6;

/// A set of up to six kinds of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Requests(u8);

impl Requests {
    pub(crate) const NONE: Self = Self(0);

    pub(crate) const fn kind(number: u8) -> Self {
        assert!(number < 6);
        Self(1 << number)
    }

    #[inline]
    pub(crate) fn includes(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

/// Whether a combiner has done all that there was to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    Finished,
    Unfinished,
}

/// A `T` that one thread at a time works on.
#[derive(Debug)]
pub(crate) struct Combining<T> {
    /// The two flags, and the requests that were left for the combiner.
    state: AtomicU8,
    value: UnsafeCell<T>,
}

// SAFETY: only the combiner touches the value, so it has one thread at a time, as under a mutex.
unsafe impl<T: Send> Sync for Combining<T> {}

impl<T> Combining<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { state: AtomicU8::new(0), value: UnsafeCell::new(value) }
    }

    /// Runs `work` as the combiner, and returns the requests that others left meanwhile, which the
    /// caller must now serve. If another thread is the combiner, leaves it `requests` and returns
    /// `None`.
    ///
    /// `work` must not panic.
    #[inline]
    pub(crate) fn work_or_leave(
        &self,
        requests: Requests,
        work: impl FnOnce(&mut T) -> Work,
    ) -> Option<Requests> {
        let before = self.update(0, |state| match state & HELD {
            0 => state | HELD,
            _ if requests == Requests::NONE => state,
            _ => state | requests.0 | CONGESTED,
        });
        if before & HELD != 0 {
            return None;
        }
        // SAFETY: we set `HELD`, so we are the combiner.
        let is_finished =
            self.value.with_mut(|value| work(unsafe { &mut *value })) == Work::Finished;

        let left = |state| Requests(state & !(HELD | CONGESTED));
        let before = self.update(before | HELD, |state| {
            if is_finished && left(state) == Requests::NONE { 0 } else { state & CONGESTED }
        });
        Some(left(before))
    }

    /// Changes the state, which is probably `guess`, and returns the old one.
    #[inline]
    fn update(&self, mut guess: u8, new: impl Fn(u8) -> u8) -> u8 {
        // Each update pairs with all later ones. So the next combiner sees the value as we left it,
        // and a combiner sees all that a thread did before it left a request. A failure only
        // corrects the guess.
        let (success, failure) = (Ordering::AcqRel, Ordering::Relaxed);
        while let Err(actual) = self.state.compare_exchange(guess, new(guess), success, failure) {
            guess = actual;
        }
        guess
    }

    /// Whether a thread is busy with work that others have left to it.
    #[inline]
    pub(crate) fn is_congested(&self) -> bool {
        // Relaxed: the answer only steers work elsewhere.
        self.state.load(Ordering::Relaxed) & CONGESTED != 0
    }
}
