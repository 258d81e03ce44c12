//! Wakers and sleeping threads that are due, on their way out of the role.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::task::Waker;

use smallvec::SmallVec;

use super::segment::{CellRef, Entry};
use super::sizes::{PASS_STEPS, SEGMENT_CELLS};
use super::waiter::Sleeper;

pub(super) struct Batch<'a, H> {
    tasks: &'a mut SmallVec<[Waker; PASS_STEPS]>,
    /// A cell of each segment that has threads to wake, and the bits of all those threads.
    threads: &'a mut SmallVec<[(CellRef<H>, u32); 2 * PASS_STEPS / SEGMENT_CELLS]>,
}

impl<H> Batch<'_, H> {
    /// Has `fill` put together a batch, and then wakes it. The room is borrowed from this frame,
    /// since a batch that owned it would be copied, kilobytes and all, as it was made.
    #[inline(always)]
    pub(super) fn wake_after<R>(fill: impl FnOnce(&mut Batch<'_, H>) -> R) -> R {
        let mut batch = Batch { tasks: &mut SmallVec::new(), threads: &mut SmallVec::new() };
        let result = fill(&mut batch);
        batch.wake();
        result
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
        for (cell, bits) in self.threads.iter() {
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
