//! The primitives of `real.rs` as loom sees them, in our own models and in a host's.
//!
//! When a model fails, loom ends the execution and only then unwinds its threads. A destructor that
//! called loom at that point would abort the whole test binary, and ours do a lot. So while a panic
//! is unwinding, everything here leaves loom alone and works on plain memory.

mod atomic;
mod cell;
mod parking;

use std::thread::panicking;

#[cfg(syncrep_loom)]
pub use self::atomic::alone;
pub(crate) use self::atomic::{
    AtomicPtr, AtomicU8, AtomicU64, AtomicUsize, OrderedArc, Ordering, fence_after_rmw, ordered,
};
#[cfg(syncrep_loom)]
pub use self::cell::live_segments;
pub(crate) use self::cell::{Canary, Mutex, UnsafeCell};
pub(crate) use self::parking::{Futex, park, park_timeout, time_until, with_thread_waker};

/// As std's, for a `const` initialiser, but with a value for each of loom's threads.
macro_rules! modelled_thread_local {
    ($(#[$doc:meta])* static $name:ident: $type:ty = const $value:block;) => {
        loom::thread_local!($(#[$doc])* static $name: $type = $value);
    };
}
pub(crate) use modelled_thread_local as thread_local;

/// One of loom's guards, which is neither made nor dropped during a panic.
#[derive(Debug)]
struct UnlessPanicking<T>(Option<T>);

impl<T> UnlessPanicking<T> {
    fn new(make: impl FnOnce() -> T) -> Self {
        Self((!panicking()).then(make))
    }
}

impl<T> Drop for UnlessPanicking<T> {
    fn drop(&mut self) {
        if panicking() {
            std::mem::forget(self.0.take());
        }
    }
}

/// Loom cannot see into an ordinary build of crossbeam-epoch, and cannot finish the larger models
/// with an instrumented one. This stand-in frees nothing until long after the execution has ended.
/// The `epoch_cell` model checks reclamation on the real crate.
pub(crate) mod epoch {
    use std::cell::RefCell;
    use std::collections::VecDeque;

    /// More than any one execution defers.
    const KEPT: usize = 256;

    std::thread_local!(static DEFERRED: RefCell<VecDeque<Box<dyn FnOnce()>>> = RefCell::default());

    pub(crate) struct Guard;

    pub(crate) fn pin() -> Guard {
        Guard
    }

    impl Guard {
        pub(crate) fn defer(&self, free: impl FnOnce() + 'static) {
            DEFERRED.with_borrow_mut(|deferred| {
                deferred.push_front(Box::new(free));
                deferred.truncate(KEPT);
            });
        }

        pub(crate) fn flush(&self) {}
    }
}
