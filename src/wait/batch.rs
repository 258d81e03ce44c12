//! Wakers and sleeping threads that are due, on their way out of the role.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::task::Waker;

use smallvec::SmallVec;

use super::segment::{CellRef, Entry};
use super::sizes::{PASS_STEPS, SEGMENT_CELLS};
use super::waiter::Sleeper;

#[must_use]
pub(super) struct Batch<H> {
    tasks: SmallVec<[Waker; PASS_STEPS]>,
    /// A cell of each segment that has threads to wake, and the bits of all those threads.
    threads: SmallVec<[(CellRef<H>, u32); 2 * PASS_STEPS / SEGMENT_CELLS]>,
}

impl<H> Batch<H> {
    #[inline]
    pub(super) fn new() -> Self {
        Self { tasks: SmallVec::new(), threads: SmallVec::new() }
    }

    /// Runs none of the host's code.
    #[inline]
    pub(super) fn push(&mut self, entry: &Entry<H>, sleeper: Sleeper) {
        match sleeper {
            Sleeper::Nobody => {}
            Sleeper::Task(waker) => self.tasks.push(waker),
            Sleeper::Thread => self.push_thread(entry),
        }
    }

    #[inline(never)]
    fn push_thread(&mut self, entry: &Entry<H>) {
        match self.threads.iter_mut().rfind(|(cell, _)| entry.is_in_segment_of(cell)) {
            Some((_, bits)) => *bits |= entry.place().futex_bit(),
            None => self.threads.push((entry.to_cell_ref(), entry.place().futex_bit())),
        }
    }

    /// Threads first, since no waker can then delay them. Wakers run in the order of their waits.
    #[inline]
    pub(super) fn wake(&mut self) {
        for (cell, bits) in &self.threads {
            cell.futex().into_iter().for_each(|(futex, _)| futex.wake(*bits));
        }
        for waker in self.tasks.drain(..) {
            wake(waker);
        }
    }
}

/// A waker's panic is no fault of the thread that happens to deliver the wake-up, or of the waiters
/// that are next.
#[inline]
pub(super) fn wake(waker: Waker) {
    contain_panic(|| waker.wake());
}

/// A panic of the host's code stops here, once the panic hook has reported it.
#[inline]
pub(super) fn contain_panic(call: impl FnOnce()) {
    if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(call)) {
        discard(payload);
    }
}

/// Dropping a panic's payload can panic too, and so on without end. The second one is leaked.
#[cold]
fn discard(payload: Box<dyn Any + Send>) {
    panic::catch_unwind(AssertUnwindSafe(|| drop(payload))).unwrap_or_else(std::mem::forget);
}
