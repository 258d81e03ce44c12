//! The wake-ups that a pass has collected. They are made once the thread is no longer the combiner,
//! since a waker may stall or call back into the library.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::task::Waker;

use smallvec::SmallVec;

use super::queue::{CellRef, Entry, Sleeper};
use super::sizes::{PASS_STEPS, SEGMENT_CELLS};

pub(super) struct Batch<'a, H> {
    tasks: &'a mut SmallVec<[Waker; PASS_STEPS]>,
    /// A cell of each segment that has threads to wake, and the bits of all those threads.
    threads: &'a mut SmallVec<[(CellRef<H>, u32); 2 * PASS_STEPS / SEGMENT_CELLS]>,
}

impl<H> Batch<'_, H> {
    /// Lets `fill` collect a batch, and then wakes it. The batch borrows its buffers from this
    /// frame: if it owned them, making it would copy kilobytes.
    #[inline]
    pub(super) fn wake_after<R>(fill: impl FnOnce(&mut Batch<'_, H>) -> R) -> R {
        let mut batch = Batch { tasks: &mut SmallVec::new(), threads: &mut SmallVec::new() };
        let result = fill(&mut batch);
        batch.wake();
        result
    }

    /// Only records the wake-up, so it is safe to call as the combiner.
    #[inline]
    pub(super) fn push(&mut self, entry: &Entry<'_, H>, sleeper: Sleeper) {
        match sleeper {
            Sleeper::Nobody => {}
            Sleeper::Task(waker) => self.tasks.push(waker),
            Sleeper::Thread => self.push_thread(entry),
        }
    }

    #[inline(never)]
    fn push_thread(&mut self, entry: &Entry<'_, H>) {
        match self.threads.iter_mut().rfind(|(cell, _)| entry.is_in_segment_of(cell)) {
            Some((_, bits)) => *bits |= entry.futex_bit(),
            None => self.threads.push((entry.to_cell_ref(), entry.futex_bit())),
        }
    }

    /// Wakes the threads first, so that no slow waker can delay them. Wakers run in the order of
    /// their waits.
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

/// Runs a waker. If it panics, the calling thread and the other waiters carry on.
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
