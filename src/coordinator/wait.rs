//! A commit's wait, as the host sees it.

use std::fmt;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use crate::decide::{Established, Shared};
use crate::level::Level;
use crate::lsn::Lsn;
use crate::policy::Explanation;
use crate::wait::{
    CancelHandle, Confirmed, Counter, Outcome, Unconfirmed, WaitKind, WaitQueues, WaitState,
};

/// Waits for a position to be confirmed. Only `Ok` means that it is replicated.
///
/// Await it on any executor, [poll it](Self::poll_with) with a waker of your own, or [block](Self::block)
/// on it. The wait is queued when it is created, not when first polled. Once it has ended, every method
/// returns the same outcome. To give an awaited wait a deadline, see [`time_out`](Self::time_out).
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
/// Dropping a wait cancels it, and leaks nothing. Awaiting `&mut wait` in a `select!` loses
/// nothing. Cancelling or timing out a wait may run the wakers of other waits that are due.
#[must_use = "the commit is not replicated until the wait says so"]
pub struct Wait<T = Confirmed> {
    /// Handed out only if the wait succeeds.
    proof: T,
    /// `drop` cancels it. Without drop glue of its own, a wait that is over from the start stays in
    /// registers, and compiles to two loads and a branch.
    state: ManuallyDrop<WaitState>,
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

    /// Why the position is unconfirmed now, if the wait is pending or has timed out. There is no
    /// explanation after [`cancel`](Self::cancel).
    ///
    /// Unlike the other methods this takes locks, as [`SyncRep::status`](crate::SyncRep::status)
    /// does.
    pub fn explain(&self) -> Option<Explanation> {
        let (lsn, level) = (self.lsn(), self.level());
        self.explain_with(Counter::Watermark(level), lsn.get(), |shared| shared.explain(lsn, level))
    }
}

impl Wait<Established> {
    /// Why the policy is not established now, if the wait is pending or has timed out.
    ///
    /// Like [`Wait::explain`], this takes locks.
    pub fn explain_establishment(&self) -> Option<Explanation> {
        let version = self.proof.version().get();
        self.explain_with(Counter::Established, version, Shared::explain_establishment)
    }
}

impl<T: Copy> Wait<T> {
    #[inline]
    pub(super) fn new(queues: &WaitQueues, kind: WaitKind, position: u64, proof: T) -> Self {
        let state = if queues.progress.get(kind.counter()) >= position {
            WaitState::Ended(Outcome::Reached)
        } else {
            queues.start(kind, position - 1)
        };
        Self { proof, state: ManuallyDrop::new(state) }
    }

    /// Returns the outcome if the wait has ended. Otherwise registers `waker`, to be woken when it
    /// ends. Lock-free.
    ///
    /// This is for hosts with latches of their own. Only the latest waker is woken.
    #[inline]
    pub fn poll_with(&mut self, waker: &Waker) -> Poll<Result<T, Unconfirmed>> {
        let outcome = match &mut *self.state {
            WaitState::HasCell(queued) => queued.poll(waker),
            WaitState::Ended(outcome) => Some(*outcome),
        };
        outcome.map_or(Poll::Pending, |outcome| Poll::Ready(outcome.into_result(self.proof)))
    }

    /// Parks this thread until the wait ends. It uses no processor time meanwhile.
    ///
    /// # Errors
    ///
    /// If the wait ends without confirmation.
    #[inline]
    pub fn block(&mut self) -> Result<T, Unconfirmed> {
        self.block_with(|| None)
    }

    /// Like [`block`](Self::block), but ends the wait at `deadline`.
    ///
    /// # Errors
    ///
    /// If the wait ends without confirmation, as when it [times out](Unconfirmed::TimedOut).
    #[inline]
    pub fn block_until(&mut self, deadline: Instant) -> Result<T, Unconfirmed> {
        self.block_with(|| Some(deadline))
    }

    /// Like [`block`](Self::block), but ends the wait after `timeout`.
    ///
    /// # Errors
    ///
    /// If the wait ends without confirmation, as when it [times out](Unconfirmed::TimedOut).
    #[inline]
    pub fn block_for(&mut self, timeout: Duration) -> Result<T, Unconfirmed> {
        self.block_with(|| Instant::now().checked_add(timeout))
    }

    #[inline]
    fn block_with(&mut self, deadline: impl FnOnce() -> Option<Instant>) -> Result<T, Unconfirmed> {
        self.state.block(deadline).into_result(self.proof)
    }

    /// Ends the wait now, because a timer of the host's has run out. Lock-free.
    ///
    /// This gives an awaited or polled wait a deadline on any runtime. The wait counts as timed out, as
    /// when [`block_for`](Self::block_for) expires, and can still be [explained](Wait::explain).
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use syncrep::{Level, Lsn, SyncRep, Unconfirmed};
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let rep = SyncRep::new("a".parse()?, Lsn::new(100), 4)?;
    /// let mut wait = rep.wait(Lsn::new(100), Level::Flush);
    /// let in_time = tokio::time::timeout(Duration::from_millis(1), &mut wait).await;
    /// assert_eq!(in_time.unwrap_or_else(|_| wait.time_out()), Err(Unconfirmed::TimedOut));
    /// assert!(wait.explain().unwrap().to_string().ends_with("a is not connected"));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Unconfirmed::TimedOut`], unless the wait had already ended. `Ok` means that it was
    /// confirmed first.
    pub fn time_out(&mut self) -> Result<T, Unconfirmed> {
        let outcome = match &*self.state {
            WaitState::HasCell(queued) => queued.time_out(),
            WaitState::Ended(outcome) => *outcome,
        };
        outcome.into_result(self.proof)
    }

    /// Asks the coordinator `why` the wait is held up, if `counter` is still short of `goal`.
    fn explain_with(
        &self,
        counter: Counter,
        goal: u64,
        why: impl FnOnce(&Shared) -> Explanation,
    ) -> Option<Explanation> {
        let queued = self.state.queued()?;
        if !matches!(queued.peek(), None | Some(Outcome::TimedOut)) {
            return None;
        }
        let shared =
            queued.coordinator().and_then(|coordinator| coordinator.downcast::<Shared>().ok());
        Some(match shared {
            _ if queued.progress().get(counter) >= goal => Explanation::Met,
            Some(shared) => why(&shared),
            // The coordinator closed as it was dropped.
            None => Explanation::Closed,
        })
    }

    /// Ends the wait now. Lock-free.
    ///
    /// # Errors
    ///
    /// [`Unconfirmed::Cancelled`], unless the wait had already ended. `Ok` means that it was
    /// confirmed first.
    pub fn cancel(&mut self) -> Result<T, Unconfirmed> {
        self.state.cancel().into_result(self.proof)
    }

    /// A handle with which another thread can cancel this wait.
    pub fn canceller(&self) -> Canceller<T> {
        let state = match &*self.state {
            WaitState::HasCell(queued) => WaitState::HasCell(queued.cancel_handle()),
            WaitState::Ended(outcome) => WaitState::Ended(*outcome),
        };
        Canceller { proof: self.proof, state }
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
        self.state.cancel();
    }
}

impl<T> fmt::Debug for Wait<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.state {
            WaitState::Ended(outcome) => f.debug_tuple("Wait").field(outcome).finish(),
            WaitState::HasCell(queued) => f.debug_tuple("Wait").field(queued).finish(),
        }
    }
}

/// Cancels a [`Wait`] from another thread or task. Dropping the canceller does nothing.
///
/// ```
/// # use syncrep::{Level, Lsn, SyncRep, Unconfirmed};
/// # let rep = SyncRep::new("a".parse()?, Lsn::new(100), 4)?;
/// let mut wait = rep.wait(Lsn::new(100), Level::Flush);
/// let canceller = wait.canceller();
/// std::thread::spawn(move || canceller.cancel());
/// assert_eq!(wait.block(), Err(Unconfirmed::Cancelled));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Canceller<T = Confirmed> {
    proof: T,
    state: WaitState<CancelHandle>,
}

impl<T: Copy> Canceller<T> {
    /// Ends the wait now and wakes its waiter, which gets the same outcome. Lock-free.
    ///
    /// # Errors
    ///
    /// [`Unconfirmed::Cancelled`], unless the wait had already ended. `Ok` means that it was
    /// confirmed first.
    pub fn cancel(&self) -> Result<T, Unconfirmed> {
        let outcome = match &self.state {
            WaitState::HasCell(handle) => handle.cancel(),
            WaitState::Ended(outcome) => *outcome,
        };
        outcome.into_result(self.proof)
    }
}

impl<T> fmt::Debug for Canceller<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Canceller").finish_non_exhaustive()
    }
}
