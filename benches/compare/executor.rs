//! Wakers that only note a task's index, so that what is timed is the contender.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::task::{RawWaker, RawWakerVTable, Waker};

thread_local!(static WOKEN: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) });

static VTABLE: RawWakerVTable = {
    fn wake(task: *const ()) {
        WOKEN.with_borrow_mut(|woken| woken.push(task.addr()));
    }
    RawWakerVTable::new(|task| RawWaker::new(task, &VTABLE), wake, wake, |_| ())
};

#[inline]
pub fn waker(task: usize) -> Waker {
    // SAFETY: the pointer is only a number, and no function of the table follows it.
    unsafe { Waker::new(std::ptr::without_provenance(task), &VTABLE) }
}

/// Replaces the contents of `into` with the tasks that this thread has woken since the last call.
#[inline]
pub fn take_woken(into: &mut Vec<usize>) {
    into.clear();
    WOKEN.with_borrow_mut(|woken| std::mem::swap(woken, into));
}
