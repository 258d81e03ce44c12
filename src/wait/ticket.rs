//! The waiter's side: starts, polls, blocks on and gives up a wait. None of it takes a lock.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::batch;
use super::marks::Marks;
use super::outcome::Outcome;
use super::segment::{CellRef, Owner};
use super::shard::{Duty, Header, Spent};
use super::sizes::ABANDONS_PER_PASS;
use super::waiter::Sleeper;
use crate::sync;

/// A place in the queue. Its holder must see the wait end, or cancel it.
pub(crate) struct Ticket(Owner<Header>);

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (subject, waiter) = (self.0.header().shard.subject, self.0.waiter());
        write!(f, "{subject:?} beyond {:#X}: {:?}", waiter.beyond(), waiter.outcome())
    }
}

impl Ticket {
    #[inline]
    pub(super) fn new(owner: Owner<Header>) -> Self {
        Self(owner)
    }

    /// How the wait ends, if it is over. It does not depend on the queue having come to it.
    #[inline]
    pub(crate) fn peek(&self) -> Option<Outcome> {
        let waiter = self.0.waiter();
        waiter.outcome().or_else(|| self.0.header().verdict(waiter))
    }

    /// The same for a caller that is about to act on the answer, and so needs no wake-up.
    #[inline]
    fn check(&self) -> Option<Outcome> {
        let waiter = self.0.waiter();
        waiter
            .outcome()
            .or_else(|| Some(settle(&self.0, self.0.header().verdict(waiter)?, Party::Owner)))
    }

    #[inline]
    pub(crate) fn poll(&mut self, waker: &Waker) -> Option<Outcome> {
        self.check().or_else(|| self.0.register(waker))
    }

    /// Polls without yielding the processor, until the wait ends or `limit` is up.
    pub(crate) fn spin(&self, limit: Duration) {
        let start = Instant::now();
        while start.elapsed() < limit {
            // Reading the clock costs more than many looks at the marks.
            for _ in 0..16 {
                if self.peek().is_some() {
                    return;
                }
                std::hint::spin_loop();
            }
        }
    }

    /// A ticket that timed out comes back.
    #[inline(never)]
    pub(crate) fn block(mut self, deadline: Option<Instant>) -> Result<Outcome, Self> {
        match self.sleep(deadline).unwrap_or_else(|| self.time_out()) {
            Outcome::TimedOut => Err(self),
            outcome => Ok(outcome),
        }
    }

    /// Returns `None` at the deadline.
    fn sleep(&mut self, deadline: Option<Instant>) -> Option<Outcome> {
        if let Some(outcome) = self.check() {
            return Some(outcome);
        }
        // A panic here would leave a wait behind that nobody can end.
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
        give_up(&self.0, Outcome::TimedOut, Party::Owner)
    }

    /// Ends the wait as cancelled, unless it is over.
    #[inline(never)]
    pub(crate) fn cancel(self) -> Outcome {
        let outcome = self.0.waiter().outcome();
        outcome.unwrap_or_else(|| give_up(&self.0, Outcome::Cancelled, Party::Owner))
    }

    /// Ends the wait without running any waker. It is freed by the next pass.
    pub(crate) fn withdraw(self) {
        settle(&self.0, Outcome::NotRequired, Party::Owner);
    }

    pub(crate) fn remote(&self) -> Remote {
        Remote(CellRef::clone(&self.0))
    }

    #[cfg(test)]
    pub(super) fn cell(&self) -> &CellRef<Header> {
        &self.0
    }

    pub(crate) fn marks(&self) -> &Marks {
        &self.0.header().shard.marks
    }

    /// What the queue was made for, unless that is gone.
    pub(crate) fn host(&self) -> Option<Arc<dyn Any + Send + Sync>> {
        self.0.header().shard.host.upgrade()
    }
}

/// Lets another thread cancel a [`Ticket`].
#[derive(Clone)]
pub(crate) struct Remote(CellRef<Header>);

impl Remote {
    pub(crate) fn cancel(&self) -> Outcome {
        give_up(&self.0, Outcome::Cancelled, Party::Other)
    }
}

/// Who ends a wait. Its owner is awake already.
#[derive(Clone, Copy)]
enum Party {
    Owner,
    Other,
}

#[inline(never)]
fn give_up(cell: &CellRef<Header>, reason: Outcome, by: Party) -> Outcome {
    settle(cell, cell.header().verdict(cell.waiter()).unwrap_or(reason), by)
}

/// Ends a wait that is still queued, and returns the one outcome that everybody agrees on.
fn settle(cell: &CellRef<Header>, outcome: Outcome, by: Party) -> Outcome {
    let sleeper = match cell.waiter().settle(outcome) {
        Ok(sleeper) => sleeper,
        Err(earlier) => return earlier,
    };
    let shard = &cell.header().shard;
    let count = shard.counters.ended_by_waiter(outcome);
    match (by, sleeper) {
        (Party::Other, Sleeper::Task(waker)) => batch::wake(waker),
        (Party::Other, Sleeper::Thread) => {
            cell.futex().into_iter().for_each(|(futex, bit)| futex.wake(bit))
        }
        (Party::Owner, _) | (_, Sleeper::Nobody) => {}
    }
    // No reply may ever come to free the waits that are given up, so those who give them up do.
    if outcome.is_abandoned() && count.checked_rem(ABANDONS_PER_PASS) == Some(0) {
        shard.fulfil(Duty::LOOK, &mut Spent::new());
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
    deadline.map(|at| at.saturating_duration_since(Instant::now()))
}
