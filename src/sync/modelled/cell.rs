//! Memory whose accesses loom checks for races. The value is beside loom's cell or mutex rather
//! than in it, so that it can be reached during a panic.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::{Deref, DerefMut};

use super::UnlessPanicking;

#[derive(Debug)]
pub(crate) struct UnsafeCell<T> {
    accesses: loom::cell::UnsafeCell<()>,
    value: std::cell::UnsafeCell<T>,
}

impl<T> UnsafeCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { accesses: loom::cell::UnsafeCell::new(()), value: value.into() }
    }

    fn with<R>(&self, access: impl FnOnce(*const T) -> R) -> R {
        let _reading = UnlessPanicking::new(|| self.accesses.get());
        access(self.value.get())
    }

    pub(crate) fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
        let _writing = UnlessPanicking::new(|| self.accesses.get_mut());
        access(self.value.get())
    }
}

#[derive(Debug, Default)]
pub(crate) struct Mutex<T> {
    lock: loom::sync::Mutex<()>,
    value: std::cell::UnsafeCell<T>,
}

// SAFETY: see `MutexGuard::deref`.
unsafe impl<T: Send> Sync for Mutex<T> {}

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { lock: loom::sync::Mutex::new(()), value: value.into() }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard { _held: UnlessPanicking::new(|| self.lock.lock().unwrap()), mutex: self }
    }
}

pub(crate) struct MutexGuard<'a, T> {
    _held: UnlessPanicking<loom::sync::MutexGuard<'a, ()>>,
    mutex: &'a Mutex<T>,
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: we hold loom's mutex, or else the model has failed. Then its threads are unwound
        // one at a time, and one that was suspended with a guard does nothing but drop it.
        unsafe { &*self.mutex.value.get() }
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.mutex.value.get() }
    }
}

/// A check that races with the free is a data race to loom. One that comes after finds the canary
/// dead, since our models' allocator leaves freed memory as it was.
#[derive(Debug)]
pub(crate) struct Canary {
    is_alive: UnsafeCell<bool>,
    _leak_check: UnlessPanicking<loom::alloc::Track<()>>,
}

std::thread_local!(static CANARIES: Cell<usize> = const { Cell::new(0) });

/// How many segments of waits are allocated in the model that this thread is running.
#[cfg(syncrep_loom)]
pub fn live_segments() -> usize {
    CANARIES.get()
}

impl Canary {
    pub(crate) fn new() -> Self {
        CANARIES.set(CANARIES.get() + 1);
        let _leak_check = UnlessPanicking::new(|| loom::alloc::Track::new(()));
        Self { is_alive: UnsafeCell::new(true), _leak_check }
    }

    pub(crate) fn check(&self) {
        // SAFETY: loom runs one thread at a time.
        assert!(self.is_alive.with(|alive| unsafe { alive.read_volatile() }), "used after free");
    }
}

impl Drop for Canary {
    fn drop(&mut self) {
        CANARIES.set(CANARIES.get() - 1);
        // SAFETY: as in `check`. Volatile, or a store just before the free would be left out.
        self.is_alive.with_mut(|alive| unsafe { alive.write_volatile(false) });
    }
}
