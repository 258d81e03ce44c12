//! A value that is read without a lock and replaced whole.

#![allow(unsafe_code)]

use super::{Ordering, epoch};

/// A cell whose readers never wait. Old values are freed through crossbeam-epoch.
#[derive(Debug)]
pub(crate) struct Published<T>(epoch::Atomic<T>);

/// Keeps every value that it has loaded alive.
pub(crate) struct Reader<'a, T> {
    cell: &'a Published<T>,
    guard: epoch::Guard,
}

impl<T: Send + Sync + 'static> Published<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(epoch::Atomic::new(value))
    }

    #[inline]
    pub(crate) fn reader(&self) -> Reader<'_, T> {
        let guard = epoch::pin();
        Reader { cell: self, guard }
    }

    pub(crate) fn replace(&self, value: T) {
        let guard = epoch::pin();
        // Release pairs with `Reader::current`. Acquire pairs with the previous `replace`, whose
        // value we are about to have destroyed.
        let old = self.0.swap(epoch::Owned::new(value), Ordering::AcqRel, &guard);
        // SAFETY: only threads that are pinned now can reach `old`, and only this swap took it
        // out. `T: Send + 'static`, so any thread may drop it at any later time.
        unsafe { guard.defer_destroy(old) };
        // Values can be large and replaced rarely: do not sit on them until a bag is full.
        guard.flush();
    }
}

impl<T> Reader<'_, T> {
    #[inline]
    pub(crate) fn current(&self) -> &T {
        // Acquire pairs with the swap in `Published::replace`.
        let value = self.cell.0.load(Ordering::Acquire, &self.guard);
        // SAFETY: the pointer is never null. The guard holds off `replace`'s destruction, and the
        // borrow of the cell holds off `drop`.
        unsafe { value.deref() }
    }
}

impl<T> Drop for Published<T> {
    fn drop(&mut self) {
        // SAFETY: `&mut self` rules out readers, and the current value was never retired.
        // Relaxed: whatever gave us `&mut self` is ordered after every `replace`.
        drop(unsafe { self.0.load(Ordering::Relaxed, epoch::unprotected()).into_owned() });
    }
}
