//! A commit's wait, as the host sees it.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::Shared;
use crate::level::Level;
use crate::lsn::Lsn;
use crate::wait::{Confirmed, Lane, Outcome, Queue, Remote, Ticket, Unconfirmed, block_on};

/// Waits for a position to be confirmed. Only `Ok` means that it is replicated.
///
/// Await it on any executor, [poll it](Self::poll_with) with a waker of your own, or
/// [block](Self::block) on it. It is queued from the moment that it is made. Once it has ended,
/// every method gives the same answer.
///
/// ```
/// # use std::time::Duration;
/// # use syncrep::{Level, Lsn, SyncRep, Unconfirmed};
/// let rep = SyncRep::new("a".parse()?, Lsn::new(100), 4)?;
/// let outcome = rep.wait(Lsn::new(100), Level::Flush).block_for(Duration::from_millis(1));
/// assert_eq!(outcome, Err(Unconfirmed::TimedOut));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Cancel safety
///
/// Dropping it cancels the wait and gives its memory back. Awaiting `&mut wait` in a `select!`
/// loses nothing. Giving a wait up may run the wakers of others that are due at that moment.
#[must_use = "the commit is not replicated until the wait says so"]
pub struct Wait<T = Confirmed> {
    /// Handed out only if the wait succeeds.
    proof: T,
    stage: Stage<Ticket>,
}

#[derive(Clone)]
enum Stage<T> {
    /// Over from the start, so it never touched the queue or a reference count.
    Over(Outcome),
    Queued(Arc<Shared>, T),
}

fn enqueue(shared: &Arc<Shared>, lane: Lane, beyond: u64) -> Stage<Ticket> {
    let queue = &shared.queue;
    match Ticket::new(queue, lane, beyond, queue.marks.gate()) {
        Ok(ticket) => Stage::Queued(Arc::clone(shared), ticket),
        Err(outcome) => Stage::Over(outcome),
    }
}

impl Wait {
    /// The position that is waited for.
    pub fn lsn(&self) -> Lsn {
        self.proof.lsn
    }

    /// The level at which it is waited for.
    pub fn level(&self) -> Level {
        self.proof.level
    }
}

impl<T: Copy> Wait<T> {
    #[inline]
    pub(super) fn new(shared: &Arc<Shared>, lane: Lane, position: u64, proof: T) -> Self {
        let stage = if shared.queue.marks.get(lane.mark()) >= position {
            Stage::Over(Outcome::Reached)
        } else {
            enqueue(shared, lane, position - 1)
        };
        Self { proof, stage }
    }

    #[inline]
    fn drive(
        &mut self,
        step: impl FnOnce(&Queue, &mut Ticket) -> Option<Outcome>,
    ) -> Poll<Result<T, Unconfirmed>> {
        let outcome = match &mut self.stage {
            Stage::Over(outcome) => Some(*outcome),
            Stage::Queued(shared, ticket) => step(&shared.queue, ticket),
        };
        outcome.map_or(Poll::Pending, |outcome| Poll::Ready(outcome.into_result(self.proof)))
    }

    /// Says how the wait ended, or else has `waker` woken when it does. Lock-free.
    ///
    /// This is for hosts with latches of their own. Only the latest waker is woken.
    #[inline]
    pub fn poll_with(&mut self, waker: &Waker) -> Poll<Result<T, Unconfirmed>> {
        self.drive(|queue, ticket| ticket.poll(queue, waker))
    }

    /// Parks this thread until the wait ends. It uses no processor time meanwhile.
    ///
    /// # Errors
    ///
    /// If the wait ends without confirmation.
    #[inline]
    pub fn block(&mut self) -> Result<T, Unconfirmed> {
        self.block_with(None)
    }

    /// Like [`block`](Self::block), but ends the wait at `deadline`.
    ///
    /// # Errors
    ///
    /// If the wait ends without confirmation, as when it [times out](Unconfirmed::TimedOut).
    #[inline]
    pub fn block_until(&mut self, deadline: Instant) -> Result<T, Unconfirmed> {
        self.block_with(Some(deadline))
    }

    /// Like [`block`](Self::block), but ends the wait after `timeout`.
    ///
    /// # Errors
    ///
    /// If the wait ends without confirmation, as when it [times out](Unconfirmed::TimedOut).
    #[inline]
    pub fn block_for(&mut self, timeout: Duration) -> Result<T, Unconfirmed> {
        match self.stage {
            Stage::Over(outcome) => outcome.into_result(self.proof),
            Stage::Queued(..) => self.park(Instant::now().checked_add(timeout)),
        }
    }

    #[inline]
    fn block_with(&mut self, deadline: Option<Instant>) -> Result<T, Unconfirmed> {
        match self.stage {
            Stage::Over(outcome) => outcome.into_result(self.proof),
            Stage::Queued(..) => self.park(deadline),
        }
    }

    fn park(&mut self, deadline: Option<Instant>) -> Result<T, Unconfirmed> {
        block_on(deadline, |waker| self.poll_with(waker))
            .unwrap_or_else(|| self.give_up(Outcome::TimedOut))
    }

    /// Busy-waits for up to `limit`, or until the wait ends. Follow it with [`block`](Self::block).
    ///
    /// That saves the cost of waking a thread, but only with a processor to spare for each
    /// committer. With fewer, spinners hold up the very replies that they wait for.
    pub fn spin(&mut self, limit: Duration) -> &mut Self {
        let _ = self.drive(|queue, ticket| ticket.spin(queue, limit));
        self
    }

    /// Ends the wait now. Lock-free.
    ///
    /// # Errors
    ///
    /// [`Unconfirmed::Cancelled`], unless the wait had ended. `Ok` means that confirmation won.
    pub fn cancel(&mut self) -> Result<T, Unconfirmed> {
        self.give_up(Outcome::Cancelled)
    }

    fn give_up(&self, reason: Outcome) -> Result<T, Unconfirmed> {
        let outcome = match &self.stage {
            Stage::Over(outcome) => *outcome,
            Stage::Queued(shared, ticket) => ticket.give_up(&shared.queue, reason),
        };
        outcome.into_result(self.proof)
    }

    /// A handle with which another thread can cancel this wait.
    pub fn canceller(&self) -> Canceller<T> {
        Canceller {
            proof: self.proof,
            stage: match &self.stage {
                Stage::Over(outcome) => Stage::Over(*outcome),
                Stage::Queued(shared, ticket) => Stage::Queued(Arc::clone(shared), ticket.remote()),
            },
        }
    }
}

impl<T: Copy + Unpin> Future for Wait<T> {
    type Output = Result<T, Unconfirmed>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().poll_with(cx.waker())
    }
}

impl<T> Drop for Wait<T> {
    #[inline]
    fn drop(&mut self) {
        if let Stage::Queued(shared, ticket) = &self.stage {
            ticket.give_up(&shared.queue, Outcome::Cancelled);
        }
    }
}

impl<T> fmt::Debug for Wait<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.stage {
            Stage::Over(outcome) => f.debug_tuple("Wait").field(outcome).finish(),
            Stage::Queued(_, ticket) => f.debug_tuple("Wait").field(ticket).finish(),
        }
    }
}

/// Cancels a [`Wait`] from elsewhere. Dropping it does nothing.
#[derive(Clone)]
pub struct Canceller<T = Confirmed> {
    proof: T,
    stage: Stage<Remote>,
}

impl<T: Copy> Canceller<T> {
    /// Ends the wait now and wakes its waiter, who gets the same answer. Lock-free.
    ///
    /// # Errors
    ///
    /// [`Unconfirmed::Cancelled`], unless the wait had ended. `Ok` means that confirmation won.
    pub fn cancel(&self) -> Result<T, Unconfirmed> {
        let outcome = match &self.stage {
            Stage::Over(outcome) => *outcome,
            Stage::Queued(shared, remote) => remote.cancel(&shared.queue),
        };
        outcome.into_result(self.proof)
    }
}

impl<T> fmt::Debug for Canceller<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Canceller").finish_non_exhaustive()
    }
}
