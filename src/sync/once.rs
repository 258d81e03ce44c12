//! A value that is made on first use, without making any thread wait for it.
//!
//! Each thread that finds the cell empty makes a value, and tries to swap it in. One wins, and the
//! others drop theirs. Once the cell is set, it does not change until it is dropped.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr;

use super::{AtomicPtr, Ordering};

/// Like `OnceLock<Box<T>>`, but lock-free.
#[derive(Debug)]
pub(crate) struct OnceBox<T> {
    /// Null, or from `Box::into_raw`.
    value: AtomicPtr<T>,
    _owns: PhantomData<Box<T>>,
}

impl<T: Send + Sync> OnceBox<T> {
    pub(crate) fn new() -> Self {
        Self { value: AtomicPtr::new(ptr::null_mut()), _owns: PhantomData }
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&T> {
        // SAFETY: a value is freed only with the cell. Acquire pairs with `set`.
        unsafe { self.value.load(Ordering::Acquire).as_ref() }
    }

    #[inline]
    pub(crate) fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
        self.get().unwrap_or_else(|| self.set(make))
    }

    #[cold]
    fn set(&self, make: impl FnOnce() -> T) -> &T {
        let (unset, ours) = (ptr::null_mut(), Box::into_raw(Box::new(make())));
        // Release pairs with `get`, and with the Acquire of a thread that loses here.
        match self.value.compare_exchange(unset, ours, Ordering::Release, Ordering::Acquire) {
            // SAFETY: as in `get`.
            Ok(_) => unsafe { &*ours },
            // SAFETY: nobody else has seen ours, and theirs is freed only with the cell.
            Err(theirs) => unsafe {
                drop(Box::from_raw(ours));
                &*theirs
            },
        }
    }
}

impl<T> Drop for OnceBox<T> {
    fn drop(&mut self) {
        // Relaxed: whatever gave us `&mut self` is ordered after `set`.
        let value = self.value.load(Ordering::Relaxed);
        if !value.is_null() {
            // SAFETY: it is the cell's own box, and `&mut self` rules out borrows of it.
            drop(unsafe { Box::from_raw(value) });
        }
    }
}
