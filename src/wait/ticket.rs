//! The waiter's side: starts, polls, blocks on and gives up a wait. None of it takes a lock.

use std::fmt;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::marks::{Gate, Lane, Target};
use super::node::{self, NodeRef, Owner};
use super::outcome::Outcome;
use super::queue::Queue;
use crate::sync;

/// A place in a queue, which every method must be given. Its holder must see it end.
pub(crate) struct Ticket(Owner);

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Target { lane, beyond, .. } = self.0.target();
        write!(f, "{lane:?} beyond {beyond:#X}: {:?}", self.0.outcome())
    }
}

impl Ticket {
    /// Queues a wait that lasts while the gate stays as `gate`, unless it is over already.
    #[inline]
    pub(crate) fn new(queue: &Queue, lane: Lane, beyond: u64, gate: Gate) -> Result<Self, Outcome> {
        let target = Target { lane, beyond, gate };
        if let Some(outcome) = queue.marks.verdict(target) {
            if outcome != Outcome::Reached {
                queue.counters.ended_at_once(lane, outcome);
            }
            return Err(outcome);
        }
        let (owner, entry) = node::new(target);
        queue.inbox.push(entry);
        Ok(Self(owner))
    }

    /// How the wait ended, if it has.
    #[inline]
    pub(crate) fn check(&self, queue: &Queue) -> Option<Outcome> {
        // A release just before our push did not see us, so the marks must be read again.
        self.0.outcome().or_else(|| {
            let verdict = queue.marks.verdict(self.0.target())?;
            Some(settle(queue, &self.0, verdict, drop))
        })
    }

    #[inline]
    pub(crate) fn poll(&mut self, queue: &Queue, waker: &Waker) -> Option<Outcome> {
        self.check(queue).or_else(|| self.0.register(waker))
    }

    /// Polls without yielding the processor, until the wait ends or `limit` is up.
    pub(crate) fn spin(&self, queue: &Queue, limit: Duration) {
        let start = Instant::now();
        while start.elapsed() < limit {
            // Reading the clock costs more than many looks at the marks.
            for _ in 0..16 {
                if self.check(queue).is_some() {
                    return;
                }
                std::hint::spin_loop();
            }
        }
    }

    pub(crate) fn block(&mut self, queue: &Queue, deadline: Option<Instant>) -> Outcome {
        block_on(deadline, |waker| self.poll(queue, waker).map_or(Poll::Pending, Poll::Ready))
            .unwrap_or_else(|| give_up(queue, &self.0, Outcome::TimedOut, drop))
    }

    /// Ends the wait, unless it is over.
    #[inline]
    pub(crate) fn cancel(self, queue: &Queue) -> Outcome {
        self.0.outcome().unwrap_or_else(|| give_up(queue, &self.0, Outcome::Cancelled, drop))
    }

    pub(crate) fn remote(&self) -> Remote {
        Remote(NodeRef::clone(&self.0))
    }
}

/// Lets another thread cancel a [`Ticket`].
#[derive(Clone, Debug)]
pub(crate) struct Remote(NodeRef);

impl Remote {
    pub(crate) fn cancel(&self, queue: &Queue) -> Outcome {
        give_up(queue, &self.0, Outcome::Cancelled, node::wake)
    }
}

fn give_up(queue: &Queue, node: &NodeRef, reason: Outcome, waker: fn(Option<Waker>)) -> Outcome {
    let outcome = queue.marks.verdict(node.target()).unwrap_or(reason);
    settle(queue, node, outcome, waker)
}

/// Ends a wait that is still queued, and returns the one outcome that everybody agrees on.
fn settle(queue: &Queue, node: &NodeRef, outcome: Outcome, dispose: fn(Option<Waker>)) -> Outcome {
    let waker = match node.settle(outcome) {
        Ok(waker) => waker,
        Err(earlier) => return earlier,
    };
    queue.counters.ended_by_waiter(node.target().lane, outcome);
    dispose(waker);
    if matches!(outcome, Outcome::TimedOut | Outcome::Cancelled) {
        queue.reclaim_abandoned();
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
            match deadline.map(|at| at.saturating_duration_since(Instant::now())) {
                None => sync::park(),
                Some(Duration::ZERO) => return None,
                Some(left) => sync::park_timeout(left),
            }
        }
    })
}
