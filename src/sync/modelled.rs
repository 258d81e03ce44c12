//! The primitives of `real.rs` as loom sees them. Only `loom-tests` compiles this file.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

pub(crate) use loom::cell::UnsafeCell;
use loom::sync::atomic;
pub(crate) use loom::sync::atomic::{Ordering, fence};

/// Loom looks for a write's races in the one access before it. After "load, then write", that is
/// the thread's own load, so schedules in which the write comes before *another* thread's load are
/// never tried. A store to a witness makes loom reorder loads too. It orders no memory.
macro_rules! witnessed {
    ($atomic:ident $(<$t:ident>)?, $value:ty) => {
        #[derive(Debug)]
        pub(crate) struct $atomic$(<$t>)? {
            atomic: atomic::$atomic$(<$t>)?,
            witness: atomic::AtomicBool,
        }

        impl$(<$t>)? $atomic$(<$t>)? {
            pub(crate) fn new(value: $value) -> Self {
                Self { atomic: atomic::$atomic::new(value), witness: false.into() }
            }

            pub(crate) fn load(&self, order: Ordering) -> $value {
                self.witness.store(true, Ordering::Relaxed);
                self.atomic.load(order)
            }
        }

        impl$(<$t>)? std::ops::Deref for $atomic$(<$t>)? {
            type Target = atomic::$atomic$(<$t>)?;

            fn deref(&self) -> &Self::Target {
                &self.atomic
            }
        }
    };
}

witnessed!(AtomicU8, u8);
witnessed!(AtomicU64, u64);
witnessed!(AtomicUsize, usize);
witnessed!(AtomicPtr<T>, *mut T);

#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}

#[derive(Debug)]
pub(crate) struct LeakCheck {
    _tracked: loom::alloc::Track<()>,
}

impl LeakCheck {
    pub(crate) fn new() -> Self {
        let _tracked = loom::alloc::Track::new(());
        Self { _tracked }
    }
}

/// Loom's own `unpark` also wakes a thread from `join` and `lock`, so a `Notify` stands in.
struct Unpark(loom::sync::Notify);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.notify();
    }
}

loom::thread_local!(static THREAD: Arc<Unpark> = Arc::new(Unpark(loom::sync::Notify::new())));

pub(crate) fn with_thread_waker<R>(mut with: impl FnMut(&Waker) -> R) -> R {
    with(&THREAD.with(Arc::clone).into())
}

pub(crate) fn park() {
    THREAD.with(Arc::clone).0.wait();
}

pub(crate) fn park_timeout(_: Duration) {
    panic!("loom has no clock: give a deadline that has passed, or none");
}

/// Loom cannot see into an ordinary build of crossbeam-epoch, and cannot finish the larger models
/// with an instrumented one. This stand-in has the real cell's loads and swaps, and frees nothing
/// until the cell goes. The `epoch_cell` model checks reclamation on the real crate.
#[allow(unsafe_code)]
pub(crate) mod epoch {
    use std::marker::PhantomData;

    use super::{AtomicPtr, Ordering};

    pub(crate) struct Guard;

    pub(crate) fn pin() -> Guard {
        Guard
    }

    pub(crate) unsafe fn unprotected() -> &'static Guard {
        &Guard
    }

    impl Guard {
        pub(crate) unsafe fn defer_destroy<T>(&self, _: Shared<'_, T>) {}

        pub(crate) fn flush(&self) {}
    }

    pub(crate) struct Owned<T>(Box<T>);

    impl<T> Owned<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(Box::new(value))
        }
    }

    pub(crate) struct Shared<'g, T>(*mut T, PhantomData<&'g T>);

    impl<'g, T> Shared<'g, T> {
        pub(crate) unsafe fn deref(&self) -> &'g T {
            // SAFETY: the `Atomic` keeps every value that it ever held, and outlives its readers.
            unsafe { &*self.0 }
        }

        pub(crate) unsafe fn into_owned(self) -> Owned<T> {
            // SAFETY: the caller has the only reference to the current value.
            Owned(unsafe { Box::from_raw(self.0) })
        }
    }

    #[derive(Debug)]
    pub(crate) struct Atomic<T> {
        current: AtomicPtr<T>,
        retired: std::sync::Mutex<Vec<std::sync::atomic::AtomicPtr<T>>>,
    }

    impl<T> Atomic<T> {
        pub(crate) fn new(value: T) -> Self {
            Self {
                current: AtomicPtr::new(Box::into_raw(Box::new(value))),
                retired: Default::default(),
            }
        }

        pub(crate) fn load<'g>(&self, order: Ordering, _: &'g Guard) -> Shared<'g, T> {
            Shared(self.current.load(order), PhantomData)
        }

        pub(crate) fn swap<'g>(
            &self,
            new: Owned<T>,
            order: Ordering,
            _: &'g Guard,
        ) -> Shared<'g, T> {
            let old = self.current.swap(Box::into_raw(new.0), order);
            self.retired.lock().unwrap().push(old.into());
            Shared(old, PhantomData)
        }
    }

    impl<T> Drop for Atomic<T> {
        fn drop(&mut self) {
            for old in self.retired.get_mut().unwrap().drain(..) {
                // SAFETY: each came from a `Box`, was retired once, and has no readers left.
                drop(unsafe { Box::from_raw(old.into_inner()) });
            }
        }
    }
}
