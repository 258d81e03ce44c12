//! The primitives of `real.rs` as loom sees them. Only `loom-tests` compiles this file.

use std::cell::Cell;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

pub(crate) use loom::cell::UnsafeCell;
use loom::sync::atomic;
pub(crate) use loom::sync::atomic::Ordering;

/// As std's, for a `const` initialiser, but with a value for each of loom's threads.
macro_rules! modelled_thread_local {
    ($(#[$doc:meta])* static $name:ident: $type:ty = const $value:block;) => {
        loom::thread_local!($(#[$doc])* static $name: $type = $value);
    };
}
pub(crate) use modelled_thread_local as thread_local;

pub(crate) fn fence_after_rmw() {
    atomic::fence(Ordering::SeqCst);
}

/// The most threads that race in a model.
const THREADS: usize = 3;

std::thread_local!(static IS_ALONE: Cell<bool> = const { Cell::new(false) });

/// Runs a part of a model in which there is no other thread, without the cost of the witnesses.
pub fn alone<R>(run: impl FnOnce() -> R) -> R {
    IS_ALONE.set(true);
    let result = run();
    IS_ALONE.set(false);
    result
}

/// Tells apart the threads of one execution.
fn thread_number() -> Option<usize> {
    std::thread_local!(static STARTED: Cell<usize> = const { Cell::new(0) });
    loom::thread_local!(static NUMBER: usize = STARTED.replace(STARTED.get() + 1));
    (!IS_ALONE.get()).then(|| NUMBER.with(|&number| number))
}

/// Loom looks for a write's races in the one access before it. After "load, then write", that is
/// the thread's own load, so schedules in which the write comes before *another* thread's load are
/// never tried. So each thread has a witness, which it stores to when it loads, and which the
/// others store to when they write. Loom then sees those two race. It orders no memory.
macro_rules! witnessed {
    ($atomic:ident $(<$t:ident>)?, $value:ty) => {
        #[derive(Debug)]
        pub(crate) struct $atomic$(<$t>)? {
            atomic: atomic::$atomic$(<$t>)?,
            witnesses: [atomic::AtomicBool; THREADS],
        }

        impl$(<$t>)? $atomic$(<$t>)? {
            pub(crate) fn new(value: $value) -> Self {
                Self { atomic: atomic::$atomic::new(value), witnesses: Default::default() }
            }

            pub(crate) fn load(&self, order: Ordering) -> $value {
                if let Some(me) = thread_number() {
                    self.witnesses[me % THREADS].store(true, Ordering::Relaxed);
                }
                self.atomic.load(order)
            }
        }

        /// Every other operation writes.
        impl$(<$t>)? std::ops::Deref for $atomic$(<$t>)? {
            type Target = atomic::$atomic$(<$t>)?;

            fn deref(&self) -> &Self::Target {
                for other in thread_number().map_or(0..0, |me| me + 1..me + THREADS) {
                    self.witnesses[other % THREADS].store(true, Ordering::Relaxed);
                }
                &self.atomic
            }
        }
    };
}

witnessed!(AtomicU8, u8);
witnessed!(AtomicU32, u32);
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

/// A check that races with the free is a data race to loom. One that comes after finds the canary
/// dead, since the models' allocator leaves freed memory as it was.
#[derive(Debug)]
pub(crate) struct Canary {
    is_alive: UnsafeCell<bool>,
    _leak_check: loom::alloc::Track<()>,
}

std::thread_local!(static CANARIES: Cell<usize> = const { Cell::new(0) });

/// How many segments of waits are allocated in the model that this thread is running.
pub fn live_segments() -> usize {
    CANARIES.get()
}

#[allow(unsafe_code)]
impl Canary {
    pub(crate) fn new() -> Self {
        CANARIES.set(CANARIES.get() + 1);
        Self { is_alive: UnsafeCell::new(true), _leak_check: loom::alloc::Track::new(()) }
    }

    pub(crate) fn check(&self) {
        // SAFETY: loom runs one thread at a time.
        assert!(self.is_alive.with(|alive| unsafe { alive.read_volatile() }), "used after free");
    }
}

#[allow(unsafe_code)]
impl Drop for Canary {
    fn drop(&mut self) {
        CANARIES.set(CANARIES.get() - 1);
        // SAFETY: as in `check`. Volatile, or a store just before the free would be left out.
        self.is_alive.with_mut(|alive| unsafe { alive.write_volatile(false) });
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
