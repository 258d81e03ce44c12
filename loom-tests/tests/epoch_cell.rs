//! The cell that publishes the roster, on the real crossbeam-epoch, instrumented.

#![allow(unsafe_code)]

#[path = "models/explore.rs"]
#[allow(dead_code)]
mod explore;
#[path = "../../src/sync/published.rs"]
mod published;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crossbeam_epoch as epoch;
use explore::{Bound, explore};
use loom::cell::UnsafeCell;
use loom::sync::atomic::Ordering;
use published::Published;

/// Stands for a value's memory, but outlives it, so that a use after free is only a failure.
struct Memory(UnsafeCell<bool>);

// SAFETY: loom runs one thread at a time, and fails the model on any unordered access.
unsafe impl Sync for Memory {}

struct Value(Arc<Memory>);

impl Value {
    fn new() -> Self {
        Self(Arc::new(Memory(UnsafeCell::new(true))))
    }
}

impl Drop for Value {
    fn drop(&mut self) {
        // SAFETY: as for `Sync`.
        self.0.0.with_mut(|alive| unsafe { *alive = false });
    }
}

#[test]
fn a_reader_sees_a_whole_value_that_outlives_its_pin() {
    static RECLAIMED: AtomicBool = AtomicBool::new(false);
    explore("", Bound::Preemptions(2), || {
        let first = Value::new();
        let memory = Arc::clone(&first.0);
        let cell = Arc::new(Published::new(first));
        drop(cell.reader());
        let reader = loom::thread::spawn({
            let cell = Arc::clone(&cell);
            move || {
                let reader = cell.reader();
                let memory = Arc::clone(&reader.current().0);
                // A second look, as a decision takes, gives the writer its chance in between.
                reader.current();
                // SAFETY: as for `Sync`.
                assert!(memory.0.with(|alive| unsafe { *alive }), "freed under a reader");
            }
        });
        // Garbage is freed two epochs later, and each replacement can advance the epoch by one.
        cell.replace(Value::new());
        cell.replace(Value::new());
        RECLAIMED.fetch_or(Arc::strong_count(&memory) == 1, Ordering::Relaxed);
        reader.join().unwrap();
    });
    assert!(RECLAIMED.load(Ordering::Relaxed), "no execution got as far as freeing a value");
}
