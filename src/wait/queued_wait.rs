//! The waiter's side of a queued wait: polling it, blocking on it and giving it up.
//!
//! Each of these reads the cell, and then the counters if the cell has no outcome yet. So it does
//! not depend on a drain having reached the wait. If the wait is pending, a task leaves its waker
//! in the cell, and a thread sleeps on the segment's futex. None of it takes a lock.
//!
//! The owner, a canceller and the combiner may all try to end a wait. [`settle`] lets the first
//! win, and gives that outcome to the others. Giving up reads the counters first, so it loses to a
//! confirmation that has already happened.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::batch;
use super::outcome::Outcome;
use super::progress::Progress;
use super::queue::{CellRef, Owner, Sleeper};
use super::shard::{Drain, Garbage, Header};
use super::sizes::ABANDONS_BETWEEN_DRAINS;
use crate::sync;

/// Where a wait stands. `Q` is the way to its cell, for as long as that is needed.
#[derive(Clone, Debug)]
pub(crate) enum WaitState<Q = QueuedWait> {
    /// The cell may or may not have an outcome yet.
    HasCell(Q),
    Ended(Outcome),
}

impl<Q> WaitState<Q> {
    #[inline]
    pub(crate) fn queued(&self) -> Option<&Q> {
        match self {
            Self::HasCell(queued) => Some(queued),
            Self::Ended(_) => None,
        }
    }
}

impl WaitState {
    /// Ends the wait as cancelled, unless it is over, and gives up its cell.
    #[inline]
    pub(crate) fn cancel(&mut self) -> Outcome {
        let outcome = match self.take() {
            Self::HasCell(queued) => queued.cancel(),
            Self::Ended(outcome) => outcome,
        };
        *self = Self::Ended(outcome);
        outcome
    }

    /// Sleeps until the wait ends. One that times out keeps its cell, so that it can be explained.
    #[inline]
    pub(crate) fn block(&mut self, deadline: impl FnOnce() -> Option<Instant>) -> Outcome {
        let (state, outcome) = match self.take() {
            Self::Ended(outcome) => (Self::Ended(outcome), outcome),
            Self::HasCell(queued) => match queued.block(deadline()) {
                timed_out @ Self::HasCell(_) => (timed_out, Outcome::TimedOut),
                Self::Ended(outcome) => (Self::Ended(outcome), outcome),
            },
        };
        *self = state;
        outcome
    }

    /// Moves the state out, so that the slow paths never take the address of a caller's wait, which
    /// can then stay in registers. If nothing is put back, the wait counts as cancelled.
    #[inline]
    fn take(&mut self) -> Self {
        std::mem::replace(self, Self::Ended(Outcome::Cancelled))
    }
}

/// A wait that has a cell in a shard. Its owner must see it end, or cancel it.
pub(crate) struct QueuedWait(Owner<Header>);

impl fmt::Debug for QueuedWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, waiter) = (self.0.header().shard.kind, self.0.waiter());
        write!(f, "{kind:?} beyond {:#X}: {:?}", waiter.beyond(), waiter.outcome())
    }
}

impl QueuedWait {
    #[inline]
    pub(super) fn new(owner: Owner<Header>) -> Self {
        Self(owner)
    }

    /// The outcome, if the wait is over, even if no drain has reached it yet. This changes nothing.
    #[inline]
    pub(crate) fn peek(&self) -> Option<Outcome> {
        let waiter = self.0.waiter();
        waiter.outcome().or_else(|| self.0.header().outcome(waiter))
    }

    /// Like [`peek`](Self::peek), but also settles the wait, for an owner that needs no wake-up.
    #[inline]
    fn check(&self) -> Option<Outcome> {
        let waiter = self.0.waiter();
        waiter
            .outcome()
            .or_else(|| Some(settle(&self.0, self.0.header().outcome(waiter)?, SettledBy::Owner)))
    }

    #[inline]
    pub(crate) fn poll(&mut self, waker: &Waker) -> Option<Outcome> {
        self.check().or_else(|| self.0.register(waker))
    }

    /// Sleeps until the wait ends. It keeps its cell only if it timed out.
    #[inline(never)]
    fn block(mut self, deadline: Option<Instant>) -> WaitState {
        match self.sleep(deadline).unwrap_or_else(|| self.time_out()) {
            Outcome::TimedOut => WaitState::HasCell(self),
            outcome => WaitState::Ended(outcome),
        }
    }

    /// Sleeps until the wait has an outcome, or returns `None` at the deadline.
    fn sleep(&mut self, deadline: Option<Instant>) -> Option<Outcome> {
        if let Some(outcome) = self.check() {
            return Some(outcome);
        }
        // Dropping the host's waker may panic, which would leave a wait behind that nobody can end.
        batch::contain_panic(|| self.0.forget_waker());
        if self.0.futex().is_none() {
            return block_on(deadline, |waker| self.poll(waker).map_or(Poll::Pending, Poll::Ready));
        }
        self.0.park();
        let (futex, bit) = self.0.futex()?;
        loop {
            let wakes = futex.wakes();
            if let Some(outcome) = self.check() {
                return Some(outcome);
            }
            match time_left(deadline) {
                Some(Duration::ZERO) => return None,
                timeout => futex.sleep(wakes, bit, timeout),
            }
        }
    }

    /// Ends the wait as timed out, unless it is over.
    pub(crate) fn time_out(&self) -> Outcome {
        give_up(&self.0, Outcome::TimedOut, SettledBy::Owner)
    }

    /// Ends the wait as cancelled, unless it is over.
    #[inline(never)]
    pub(crate) fn cancel(self) -> Outcome {
        let outcome = self.0.waiter().outcome();
        outcome.unwrap_or_else(|| give_up(&self.0, Outcome::Cancelled, SettledBy::Owner))
    }

    /// Ends the wait without running any waker. It is freed by the next pass.
    pub(crate) fn withdraw(self) {
        settle(&self.0, Outcome::NotRequired, SettledBy::Owner);
    }

    pub(crate) fn cancel_handle(&self) -> CancelHandle {
        CancelHandle(CellRef::clone(&self.0))
    }

    #[cfg(test)]
    pub(super) fn cell(&self) -> &CellRef<Header> {
        &self.0
    }

    pub(crate) fn progress(&self) -> &Progress {
        &self.0.header().shard.progress
    }

    /// The coordinator, unless it has been dropped.
    pub(crate) fn coordinator(&self) -> Option<Arc<dyn Any + Send + Sync>> {
        self.0.header().shard.coordinator.upgrade()
    }
}

/// Lets another thread cancel a [`QueuedWait`].
#[derive(Clone)]
pub(crate) struct CancelHandle(CellRef<Header>);

impl CancelHandle {
    pub(crate) fn cancel(&self) -> Outcome {
        give_up(&self.0, Outcome::Cancelled, SettledBy::Other)
    }
}

/// Who ends a wait. If it is the owner, nobody has to be woken.
#[derive(Clone, Copy)]
enum SettledBy {
    Owner,
    Other,
}

#[inline(never)]
fn give_up(cell: &CellRef<Header>, reason: Outcome, by: SettledBy) -> Outcome {
    settle(cell, cell.header().outcome(cell.waiter()).unwrap_or(reason), by)
}

/// Ends a wait that is still queued, and returns the one outcome that everybody agrees on.
fn settle(cell: &CellRef<Header>, outcome: Outcome, by: SettledBy) -> Outcome {
    let sleeper = match cell.waiter().settle(outcome) {
        Ok(sleeper) => sleeper,
        Err(earlier) => return earlier,
    };
    let shard = &cell.header().shard;
    let count = shard.stats.ended_by_waiter(outcome);
    match (by, sleeper) {
        (SettledBy::Other, Sleeper::Task(waker)) => batch::wake(waker),
        (SettledBy::Other, Sleeper::Thread) => {
            cell.futex().into_iter().for_each(|(futex, bit)| futex.wake(bit))
        }
        // If this drop panicked, the owner would never learn the outcome that it has just settled.
        (SettledBy::Owner, Sleeper::Task(waker)) => batch::contain_panic(|| drop(waker)),
        (SettledBy::Owner, Sleeper::Thread) | (_, Sleeper::Nobody) => {}
    }
    // Without standbys, no reply would ever drain the waits that were given up, and memory would
    // grow. So every 32nd one drains the shard.
    if outcome.is_abandoned() && count.checked_rem(ABANDONS_BETWEEN_DRAINS) == Some(0) {
        shard.drain(Drain::DUE, &mut Garbage::new());
    }
    outcome
}

/// Parks this thread until `poll` is ready, or returns `None` at the deadline.
pub(crate) fn block_on<T>(
    deadline: Option<Instant>,
    mut poll: impl FnMut(&Waker) -> Poll<T>,
) -> Option<T> {
    sync::with_thread_waker(|waker| {
        loop {
            if let Poll::Ready(value) = poll(waker) {
                return Some(value);
            }
            match time_left(deadline) {
                None => sync::park(),
                Some(Duration::ZERO) => return None,
                Some(left) => sync::park_timeout(left),
            }
        }
    })
}

fn time_left(deadline: Option<Instant>) -> Option<Duration> {
    deadline.map(sync::time_until)
}
