//! The count that tells a decision whether its copies of the slots belong together.
//!
//! A decision copies the slots one after another, so its snapshots are of different moments. That
//! is harmless while positions only rise: each copy is then at most what its slot holds at the end,
//! and lower votes give a lower decision.
//!
//! Anything else is a *change*: a standby becomes or stops being a candidate, a position falls, or
//! the policy is replaced. Under `FIRST 1 (a, b)`, a decision might find `a` absent, and copy `b`
//! only after `a` has arrived at 20 and `b` has gone on to 100. It would confirm 100, although `b`
//! was never synchronous there.
//!
//! So each change is stored, then counted, and then decided on. A decision reads the count before
//! its first copy and after its last, and is used only if the two are equal. If a change is stored
//! but not yet counted, its call has not returned, so a decision is linearizable whether or not it
//! sees that change.

use crate::sync::{AtomicU64, Ordering};

/// There was a change during a decision, which has therefore confirmed nothing.
pub(crate) struct Overtaken;

#[derive(Debug)]
#[repr(C)]
pub(crate) struct Changes {
    /// How many changes there have been. Each is counted after it is stored, and before its call
    /// returns.
    counted: AtomicU64,
    /// The highest count at which a decision over all the listed slots has succeeded.
    decided: AtomicU64,
}

impl Changes {
    pub(crate) fn new() -> Self {
        Self { counted: AtomicU64::new(0), decided: AtomicU64::new(0) }
    }

    #[inline]
    pub(crate) fn count(&self) -> u64 {
        // Acquire pairs with `add`: a decision sees every change that this counts.
        self.counted.load(Ordering::Acquire)
    }

    /// Counts a change that has been stored, and returns the new count.
    pub(crate) fn add(&self) -> u64 {
        // Release pairs with `count`. Acquire pairs with earlier changes, for our own decision.
        self.counted.fetch_add(1, Ordering::AcqRel) + 1
    }

    /// Calls `decide` with the current count until it is not overtaken. Returns `None` if another
    /// thread's decision has already covered the caller's event.
    ///
    /// The caller must have read `first_count` after storing its own event, so that any decision
    /// under a higher count has seen that event. Each other thread can force at most one retry. It
    /// cannot make a second change until a decision has succeeded after its first, and that
    /// decision covers our event too.
    #[inline]
    pub(crate) fn decide_until_valid<T>(
        &self,
        first_count: u64,
        mut decide: impl FnMut(u64) -> Result<T, Overtaken>,
    ) -> Option<T> {
        // Acquire pairs with `record_decision`: we return only once its watermarks can be seen.
        while self.decided.load(Ordering::Acquire) <= first_count {
            if let Ok(outcome) = decide(self.count()) {
                return Some(outcome);
            }
        }
        None
    }

    /// Records that a decision over all the listed slots, made at `count`, has raised the
    /// watermarks.
    pub(crate) fn record_decision(&self, count: u64) {
        if self.decided.load(Ordering::Relaxed) < count {
            // Release pairs with `decide_until_valid`. The load before only saves a write.
            self.decided.fetch_max(count, Ordering::Release);
        }
    }
}
