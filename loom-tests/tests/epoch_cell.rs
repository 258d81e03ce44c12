//! The cell that publishes the voting configuration, on the real crossbeam-epoch, instrumented.

#![allow(unsafe_code)]

#[path = "models/explore.rs"]
#[allow(dead_code)]
mod explore;
#[path = "../../src/sync/published.rs"]
#[allow(dead_code)]
mod published;

use std::sync::atomic::AtomicBool;

use crossbeam_epoch as epoch;
use explore::{Bound, explore};
use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::{AtomicPtr, Ordering};
use published::Published;

/// Stands for a value's memory, but outlives it, so that a use after free is only a failure.
struct Memory(UnsafeCell<bool>);

// SAFETY: loom runs one thread at a time, and fails the model on any unordered access.
unsafe impl Sync for Memory {}

struct Value(std::sync::Arc<Memory>);

impl Value {
    fn new() -> Arc<Self> {
        Arc::new(Self(Memory(UnsafeCell::new(true)).into()))
    }
}

impl Drop for Value {
    fn drop(&mut self) {
        // SAFETY: as for `Sync`.
        self.0.0.with_mut(|alive| unsafe { *alive = false });
    }
}

/// Loom's own `Arc` fails the model if a reader counts a reference to a value that has been freed.
#[test]
fn a_reader_gets_a_whole_value_that_has_not_been_freed() {
    static RECLAIMED: AtomicBool = AtomicBool::new(false);
    explore("", Bound::Preemptions(2), || {
        let first = Value::new();
        let memory = std::sync::Arc::clone(&first.0);
        let cell = std::sync::Arc::new(Published::new(first));
        drop(cell.load());
        let reader = loom::thread::spawn({
            let cell = std::sync::Arc::clone(&cell);
            // SAFETY: as for `Sync`.
            move || assert!(cell.load().0.0.with(|alive| unsafe { *alive }), "freed under a reader")
        });
        // Garbage is freed two epochs later, and each replacement can advance the epoch by one.
        cell.replace(Value::new());
        cell.replace(Value::new());
        RECLAIMED.fetch_or(std::sync::Arc::strong_count(&memory) == 1, Ordering::Relaxed);
        reader.join().unwrap();
    });
    assert!(RECLAIMED.load(Ordering::Relaxed), "no execution got as far as freeing a value");
}
