//! The primitives that ship.

use std::sync::Arc;
pub(crate) use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU64, AtomicUsize, Ordering};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
pub(crate) use std::thread::{park, park_timeout};
pub(crate) use std::thread_local;
use std::time::{Duration, Instant};

pub(crate) use parking_lot::Mutex;

pub(crate) use super::futex::Futex;

/// An `Arc` whose last owner relies on seeing all that the others did before they let go.
pub(crate) type OrderedArc<T> = Arc<T>;

pub(crate) fn ordered<T>(value: Arc<T>) -> OrderedArc<T> {
    value
}

pub(crate) fn time_until(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now())
}

/// A `SeqCst` fence, for a thread that has made an atomic read-modify-write, and no store that
/// matters to the fence since.
///
/// Two threads that each write and then read what the other writes need a fence in between, or both
/// may read the old value. On x86-64 every read-modify-write is a locked instruction, which is such
/// a fence already, and a second would cost as much again. So there, only the compiler is held
/// back. That rests on the processor's manual rather than on Rust's memory model, and
/// `--cfg syncrep_portable` turns it off.
#[inline]
pub(crate) fn fence_after_rmw() {
    if cfg!(all(target_arch = "x86_64", not(any(syncrep_portable, miri)))) {
        std::sync::atomic::compiler_fence(Ordering::SeqCst);
    } else {
        std::sync::atomic::fence(Ordering::SeqCst);
    }
}

pub(crate) mod epoch {
    use std::sync::LazyLock;

    use crossbeam_epoch::{Collector, Guard, LocalHandle};

    /// Pinning a collector runs whatever was deferred to it. The default one is shared with the
    /// host, whose destructors may call us or stall, so we use our own.
    static COLLECTOR: LazyLock<Collector> = LazyLock::new(Collector::new);

    pub(crate) fn pin() -> Guard {
        thread_local!(static HANDLE: LocalHandle = COLLECTOR.register());
        // The thread-local is gone if this runs in the destructor of another.
        HANDLE.try_with(LocalHandle::pin).unwrap_or_else(|_| COLLECTOR.register().pin())
    }
}

/// [`std::cell::UnsafeCell`], with the interface that lets loom see each access.
#[derive(Debug)]
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    #[inline]
    pub(crate) fn new(value: T) -> Self {
        Self(std::cell::UnsafeCell::new(value))
    }

    #[inline]
    pub(crate) fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
        access(self.0.get())
    }
}

/// Under loom, fails the model if what holds it is leaked, or used after it is freed.
#[derive(Debug)]
pub(crate) struct Canary;

impl Canary {
    #[inline]
    pub(crate) fn new() -> Self {
        Self
    }

    #[inline]
    pub(crate) fn check(&self) {}
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Calls `with` with a waker that unparks this thread.
pub(crate) fn with_thread_waker<R>(mut with: impl FnMut(&Waker) -> R) -> R {
    fn new() -> Waker {
        Arc::new(Unpark(thread::current())).into()
    }
    thread_local!(static WAKER: Waker = new());
    // The thread-local is gone if this runs in the destructor of another.
    WAKER.try_with(&mut with).unwrap_or_else(|_| with(&new()))
}
