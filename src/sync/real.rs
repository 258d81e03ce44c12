//! The primitives that ship.

use std::sync::Arc;
pub(crate) use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU64, AtomicUsize, Ordering, fence};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
pub(crate) use std::thread::{park, park_timeout};

pub(crate) use crossbeam_epoch as epoch;
pub(crate) use parking_lot::Mutex;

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

/// Under loom, fails the model unless it is dropped.
#[derive(Debug)]
pub(crate) struct LeakCheck;

impl LeakCheck {
    #[inline]
    pub(crate) fn new() -> Self {
        Self
    }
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
