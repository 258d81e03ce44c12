//! An allocator that does not reuse an address within one execution of a model.
//!
//! The inbox compares pointers. A reused address is harmless there, but it saves a retry in some
//! executions and not in others, and loom needs a model to repeat itself exactly.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

const FREES: usize = 2048;

thread_local! {
    static FREED: [Cell<Option<(*mut u8, Layout)>>; FREES] = const { [const { Cell::new(None) }; FREES] };
    static NEXT: Cell<usize> = const { Cell::new(0) };
}

struct Quarantine;

#[global_allocator]
static ALLOCATOR: Quarantine = Quarantine;

// SAFETY: every request goes to the system's allocator, and only frees are put off.
unsafe impl GlobalAlloc for Quarantine {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract with us.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        let index = NEXT.replace((NEXT.get() + 1) % FREES);
        if let Some((pointer, layout)) =
            FREED.with(|freed| freed[index].replace(Some((pointer, layout))))
        {
            // SAFETY: an earlier caller gave this block up, and it has just left the ring.
            unsafe { System.dealloc(pointer, layout) }
        }
    }
}
