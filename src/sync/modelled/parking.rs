//! Sleeping and waking, with no clock and no kernel.

use std::cell::Cell;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::panicking;
use std::time::{Duration, Instant};

use super::atomic::AtomicU32;
use super::{Mutex, Ordering};

/// Loom's own `unpark` also wakes a thread from `join` and `lock`, so a `Notify` stands in.
struct Unpark(loom::sync::Notify);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        if !panicking() {
            self.0.notify();
        }
    }
}

loom::thread_local!(static THREAD: Arc<Unpark> = Arc::new(Unpark(loom::sync::Notify::new())));

pub(crate) fn with_thread_waker<R>(mut with: impl FnMut(&Waker) -> R) -> R {
    with(&THREAD.with(Arc::clone).into())
}

pub(crate) fn park() {
    THREAD.with(Arc::clone).0.wait();
}

/// Loom has no clock, so every deadline has passed. That is a timeout at any point, since loom
/// tries every point at which this thread could get here.
pub(crate) fn time_until(_: Instant) -> Duration {
    loom::thread_local!(static HAS_TIMED_OUT: Cell<bool> = Cell::new(false));
    // Without this, a thread that tries again after each timeout would never let the others run.
    if HAS_TIMED_OUT.with(|has_timed_out| has_timed_out.replace(true)) {
        loom::thread::yield_now();
    }
    Duration::ZERO
}

pub(crate) fn park_timeout(_: Duration) {
    unreachable!("no time is ever left");
}

/// The kernel's side of `futex.rs`: it compares the word and queues the sleeper under one lock.
#[derive(Debug)]
pub(crate) struct Futex {
    wakes: AtomicU32,
    sleepers: Mutex<Vec<(u32, Waker)>>,
}

impl Futex {
    pub(crate) fn new() -> Option<Self> {
        Some(Self { wakes: AtomicU32::new(0), sleepers: Mutex::new(Vec::new()) })
    }

    pub(crate) fn wakes(&self) -> u32 {
        self.wakes.load(Ordering::Acquire)
    }

    pub(crate) fn sleep(&self, wakes: u32, bits: u32, timeout: Option<Duration>) {
        let mut sleepers = self.sleepers.lock();
        if self.wakes.load(Ordering::Relaxed) == wakes {
            sleepers.push((bits, with_thread_waker(Waker::clone)));
            drop(sleepers);
            timeout.map_or_else(park, park_timeout);
        }
    }

    pub(crate) fn wake(&self, bits: u32) {
        self.wakes.fetch_add(1, Ordering::Release);
        self.sleepers.lock().retain(|(own_bits, waker)| {
            let is_woken = own_bits & bits != 0;
            is_woken.then(|| waker.wake_by_ref()).is_none()
        });
    }
}
