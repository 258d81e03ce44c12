//! A value that is read without a lock and replaced whole: read-copy-update, on crossbeam-epoch.
//!
//! A reader pins the epoch, loads the pointer, takes a reference of its own, and unpins. A writer
//! swaps the pointer, and defers dropping the cell's reference to the old value.
//!
//! The invariant is that this drop runs only after every reader that could have loaded the old
//! pointer has unpinned. By then each of them has its own reference.

#![allow(unsafe_code)]

use std::marker::PhantomData;

use super::{Arc, AtomicPtr, Ordering, epoch};

/// An `Arc` that can be replaced while others clone it.
#[derive(Debug)]
pub(crate) struct Published<T> {
    /// From `Arc::into_raw`.
    current: AtomicPtr<T>,
    _owns: PhantomData<Arc<T>>,
}

impl<T: Send + Sync + 'static> Published<T> {
    pub(crate) fn new(value: Arc<T>) -> Self {
        Self { current: AtomicPtr::new(Arc::into_raw(value).cast_mut()), _owns: PhantomData }
    }

    pub(crate) fn load(&self) -> Arc<T> {
        let _pinned = epoch::pin();
        // Acquire pairs with the replacement that stored this value.
        let current = self.current.load(Ordering::Acquire);
        // SAFETY: the cell had a reference when we loaded it. Our pin holds off `retire`'s drop of
        // that, and our borrow the cell's own.
        unsafe {
            Arc::increment_strong_count(current);
            Arc::from_raw(current)
        }
    }

    /// Whether `value`, which came from this cell, is still in it. This needs no pin: the caller's
    /// reference keeps any other value from having that address.
    #[inline]
    pub(crate) fn is_current(&self, value: &Arc<T>) -> bool {
        // Acquire pairs with a replacement: to see it is to see what came before it.
        std::ptr::eq(self.current.load(Ordering::Acquire), Arc::as_ptr(value))
    }

    pub(crate) fn replace(&self, value: Arc<T>) {
        // Release pairs with `load` and `is_current`. Acquire pairs with the previous replacement,
        // whose value we are about to drop.
        let old = self.current.swap(Arc::into_raw(value).cast_mut(), Ordering::AcqRel);
        // SAFETY: this swap took the cell's reference out.
        retire(unsafe { Arc::from_raw(old) });
    }

    /// Replaces `old`, unless something else has. Returns whether it did.
    #[cfg(feature = "tracing")]
    pub(crate) fn replace_if_current(&self, old: &Arc<T>, value: Arc<T>) -> bool {
        let (old, new) = (Arc::as_ptr(old).cast_mut(), Arc::into_raw(value).cast_mut());
        // The orderings are those of `replace`, and on failure that of `is_current`.
        let swapped = self.current.compare_exchange(old, new, Ordering::AcqRel, Ordering::Acquire);
        match swapped {
            // SAFETY: this swap took the cell's reference out.
            Ok(old) => retire(unsafe { Arc::from_raw(old) }),
            // SAFETY: the cell never took this reference.
            Err(_) => drop(unsafe { Arc::from_raw(new) }),
        }
        swapped.is_ok()
    }
}

/// Drops `old` once every thread that is pinned now has unpinned.
fn retire<T: Send + Sync + 'static>(old: Arc<T>) {
    let guard = epoch::pin();
    guard.defer(move || drop(old));
    // Values can be large and are rarely replaced, so do not wait until this thread's garbage bag
    // is full.
    guard.flush();
}

impl<T> Drop for Published<T> {
    fn drop(&mut self) {
        // Relaxed: whatever gave us `&mut self` is ordered after every replacement. That may be an
        // `Arc` that loom cannot see, and a load could then give it an old value. A swap cannot.
        let current = self.current.swap(std::ptr::null_mut(), Ordering::Relaxed);
        // SAFETY: `&mut self` rules out readers, and the reference is the cell's own.
        drop(unsafe { Arc::from_raw(current) });
    }
}
