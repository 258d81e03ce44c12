//! Wakers that are due, on their way out of the role.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::task::Waker;

use smallvec::SmallVec;

use super::sizes::PASS_STEPS;

#[must_use]
pub(super) struct Batch(SmallVec<[Waker; PASS_STEPS]>);

impl Batch {
    #[inline]
    pub(super) fn new() -> Self {
        Self(SmallVec::new())
    }

    /// Runs none of the host's code.
    #[inline]
    pub(super) fn push(&mut self, waker: Waker) {
        self.0.push(waker);
    }

    /// Runs the wakers, in the order in which their waits were settled.
    #[inline]
    pub(super) fn wake(&mut self) {
        for waker in self.0.drain(..) {
            wake(waker);
        }
    }
}

/// A panic stops here, once the panic hook has reported it: it is no fault of the thread that
/// happens to deliver the wake-up, or of the waiters that are next.
#[inline]
pub(super) fn wake(waker: Waker) {
    if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| waker.wake())) {
        discard(payload);
    }
}

/// Dropping a panic's payload can panic too, and so on without end. The second one is leaked.
#[cold]
fn discard(payload: Box<dyn Any + Send>) {
    panic::catch_unwind(AssertUnwindSafe(|| drop(payload))).unwrap_or_else(std::mem::forget);
}
