//! Each thread's working memory for decisions. Only its capacity carries over from one to the next.
//!
//! There is one for each thread, since one for each of n senders would take O(n²) memory.

use std::cell::Cell;

use crate::policy::Tally;

thread_local!(static SPARE: Cell<Option<Box<Tally>>> = const { Cell::new(None) });

#[inline]
pub(super) fn take() -> Box<Tally> {
    // The thread-local is gone if a sender is dropped by the destructor of another.
    SPARE.try_with(Cell::take).ok().flatten().unwrap_or_else(new)
}

#[inline]
pub(super) fn put_back(tally: Box<Tally>) {
    let _ = SPARE.try_with(|spare| spare.set(Some(tally)));
}

#[cold]
fn new() -> Box<Tally> {
    Box::new(Tally::new())
}
