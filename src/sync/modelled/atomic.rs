//! Atomics, with the races that loom's own search would overlook made plain to it.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::{Arc, atomic as plain};
use std::thread::panicking;

use loom::MAX_THREADS;
use loom::sync::atomic;
pub(crate) use loom::sync::atomic::Ordering;

pub(crate) fn fence_after_rmw() {
    if !panicking() {
        atomic::fence(Ordering::SeqCst);
    }
}

std::thread_local!(static IS_ALONE: Cell<bool> = const { Cell::new(false) });

/// Runs a part of a model in which there is no other thread, without the cost of the witnesses.
#[cfg(syncrep_loom)]
pub fn alone<R>(run: impl FnOnce() -> R) -> R {
    IS_ALONE.set(true);
    let result = run();
    IS_ALONE.set(false);
    result
}

/// Tells apart the threads of one execution, which get consecutive numbers.
fn thread_number() -> Option<usize> {
    std::thread_local!(static STARTED: Cell<usize> = const { Cell::new(0) });
    loom::thread_local!(static NUMBER: usize = STARTED.replace(STARTED.get() + 1) % MAX_THREADS);
    // The thread-local is gone if this runs in the destructor of another.
    (!IS_ALONE.get()).then(|| NUMBER.try_with(|&number| number).ok()).flatten()
}

/// Loom looks for a write's races in the one access before it. After "load, then write", that is
/// the thread's own load, so schedules in which the write comes before *another* thread's load are
/// never tried. So each thread has a witness, which it stores to when it loads, and which the
/// others then store to when they write. Loom sees those two race. It orders no memory.
#[derive(Debug, Default)]
struct Witnesses {
    by_thread: [atomic::AtomicBool; MAX_THREADS],
    /// A bit for each thread that has loaded.
    readers: plain::AtomicU8,
    /// Whether there has been a write that loom was not told of.
    is_stale: plain::AtomicBool,
}

impl Witnesses {
    fn before_load(&self) {
        self.assert_current();
        if let Some(me) = thread_number() {
            self.by_thread[me].store(true, Ordering::Relaxed);
            self.readers.fetch_or(1 << me, Ordering::Relaxed);
        }
    }

    fn before_write(&self) {
        self.assert_current();
        let others = thread_number().map_or(0..0, |me| me + 1..me + MAX_THREADS);
        for other in others.map(|other| other % MAX_THREADS) {
            if self.readers.load(Ordering::Relaxed) >> other & 1 == 1 {
                self.by_thread[other].store(true, Ordering::Relaxed);
            }
        }
    }

    fn assert_current(&self) {
        assert!(
            !self.is_stale.load(Ordering::Relaxed),
            "a loom model cannot go on after a panic has dropped one of syncrep's handles"
        );
    }
}

macro_rules! modelled_atomic {
    ($atomic:ident $(<$t:ident>)?, $value:ty $(, $arithmetic:ident)*) => {
        #[derive(Debug)]
        pub(crate) struct $atomic$(<$t>)? {
            modelled: atomic::$atomic$(<$t>)?,
            /// The latest value, for use during a panic.
            plain: plain::$atomic$(<$t>)?,
            /// Boxed, since loom's threads have small stacks.
            witnesses: Box<Witnesses>,
        }

        #[allow(dead_code, reason = "no type needs every operation")]
        impl$(<$t>)? $atomic$(<$t>)? {
            pub(crate) fn new(value: $value) -> Self {
                let (modelled, plain) = (atomic::$atomic::new(value), plain::$atomic::new(value));
                Self { modelled, plain, witnesses: Box::default() }
            }

            pub(crate) fn load(&self, order: Ordering) -> $value {
                if panicking() {
                    return self.plain.load(order);
                }
                self.witnesses.before_load();
                self.modelled.load(order)
            }

            modelled_write!(store(value: $value, order: Ordering) -> ());
            modelled_write!(swap(value: $value, order: Ordering) -> $value);
            modelled_write!(
                compare_exchange(old: $value, new: $value, success: Ordering, failure: Ordering)
                    -> Result<$value, $value>
            );
            $(modelled_write!($arithmetic(value: $value, order: Ordering) -> $value);)*
        }
    };
}

macro_rules! modelled_write {
    ($operation:ident($($argument:ident: $type:ty),*) -> $result:ty) => {
        pub(crate) fn $operation(&self, $($argument: $type),*) -> $result {
            if panicking() {
                self.witnesses.is_stale.store(true, Ordering::Relaxed);
                return self.plain.$operation($($argument),*);
            }
            self.witnesses.before_write();
            // Loom switches threads only before an operation, so nothing comes between these two.
            (self.modelled.$operation($($argument),*), self.plain.$operation($($argument),*)).0
        }
    };
}

modelled_atomic!(AtomicU8, u8, fetch_add, fetch_sub, fetch_or, fetch_max);
modelled_atomic!(AtomicU32, u32, fetch_add, fetch_sub, fetch_or, fetch_max);
modelled_atomic!(AtomicU64, u64, fetch_add, fetch_sub, fetch_or, fetch_max);
modelled_atomic!(AtomicUsize, usize, fetch_add, fetch_sub, fetch_or, fetch_max);
modelled_atomic!(AtomicPtr<T>, *mut T);

/// Std's `Arc`, with the ordering of its count shown to loom. Loom's own has no `Weak`.
pub(crate) struct OrderedArc<T> {
    value: Arc<T>,
    drops: Arc<AtomicUsize>,
}

pub(crate) fn ordered<T>(value: Arc<T>) -> OrderedArc<T> {
    OrderedArc { value, drops: Arc::new(AtomicUsize::new(0)) }
}

impl<T> Clone for OrderedArc<T> {
    fn clone(&self) -> Self {
        Self { value: Arc::clone(&self.value), drops: Arc::clone(&self.drops) }
    }
}

impl<T> Deref for OrderedArc<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for OrderedArc<T> {
    fn drop(&mut self) {
        // As in std, each owner releases and the last one acquires.
        self.drops.fetch_add(1, Ordering::Release);
        if Arc::strong_count(&self.value) == 1 {
            self.drops.fetch_add(0, Ordering::Acquire);
        }
    }
}
