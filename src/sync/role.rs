//! Exclusive access that nobody waits for: whoever finds it taken leaves its work to the holder.

#![allow(unsafe_code)]

use super::{AtomicU8, Ordering, UnsafeCell};

/// A thread holds the role.
const HELD: u8 = 1 << 7;
/// Work has been left to a holder, and no holder has finished since.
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

/// A `T` that one thread at a time works on.
#[derive(Debug)]
pub(crate) struct Role<T> {
    /// The two flags, and the requests that were left to the holder.
    state: AtomicU8,
    value: UnsafeCell<T>,
}

// SAFETY: the role gives the value to one thread at a time, as a mutex would.
unsafe impl<T: Send> Sync for Role<T> {}

impl<T> Role<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { state: AtomicU8::new(0), value: UnsafeCell::new(value) }
    }

    /// Runs `work`, and returns the requests that others left meanwhile, which are now the caller's
    /// to serve. If another thread holds the role, leaves it `requests` instead and returns `None`.
    ///
    /// `work` returns whether it has finished all there was to do. It must not panic.
    #[inline]
    pub(crate) fn work_or_leave(
        &self,
        requests: Requests,
        work: impl FnOnce(&mut T) -> bool,
    ) -> Option<Requests> {
        let before = self.update(0, |state| match state & HELD {
            0 => state | HELD,
            _ if requests == Requests::NONE => state,
            _ => state | requests.0 | CONGESTED,
        });
        if before & HELD != 0 {
            return None;
        }
        // SAFETY: we hold the role.
        let is_finished = self.value.with_mut(|value| work(unsafe { &mut *value }));

        let left = |state| Requests(state & !(HELD | CONGESTED));
        let before = self.update(before | HELD, |state| {
            if is_finished && left(state) == Requests::NONE { 0 } else { state & CONGESTED }
        });
        Some(left(before))
    }

    /// Changes the state, which is probably `guess`, and returns the old one.
    #[inline]
    fn update(&self, mut guess: u8, new: impl Fn(u8) -> u8) -> u8 {
        // Each update pairs with all later ones. That hands the value to the next holder, and to the
        // holder all that a thread did before it left a request. A failure only corrects the guess.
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
