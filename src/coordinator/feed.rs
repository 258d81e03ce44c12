//! The one handle for following a value that changes.

use std::fmt;
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::Instant;

use crate::lsn::Lsn;
use crate::wait::{Confirmed, block_on};

/// Yields the latest value after each change, and may skip values in between. The value is a
/// position from [`subscribe`](crate::SyncRep::subscribe), or a [`Quorum`](crate::Quorum) from
/// [`subscribe_quorum`](crate::SyncRep::subscribe_quorum).
///
/// After the coordinator is closed, a feed yields its last position if that is still unseen, and
/// then always `None`.
///
/// ```
/// # use syncrep::{Level, Lsn, Positions, Standby, SyncRep};
/// let rep = SyncRep::new("ANY 1 (a, b)".parse()?, Lsn::new(500), 4)?;
/// let mut feed = rep.subscribe(Level::Flush);
/// rep.register(Standby::new("a"))?.reply(Positions::all(Lsn::new(100)))?;
///
/// assert_eq!(feed.block().map(|horizon| horizon.lsn()), Some(Lsn::new(100)));
/// rep.close();
/// assert_eq!(feed.block(), None);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Feed<T = Horizon>(Box<dyn Source<T>>);

pub(super) trait Source<T>: fmt::Debug + Send + Sync {
    fn poll_with(&mut self, waker: &Waker) -> Poll<Option<T>>;
}

/// How far a [`Feed`] lets its consumer go. The enum is exhaustive, since a consumer must know
/// whether the position is confirmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Horizon {
    /// The policy's standbys have the WAL up to here.
    Confirmed(Confirmed),
    /// The primary has WAL up to here, but it is not confirmed: a failover could lose it.
    WalEnd(Lsn),
}

impl Horizon {
    /// The position, confirmed or not.
    pub fn lsn(&self) -> Lsn {
        match self {
            Self::Confirmed(confirmed) => confirmed.lsn(),
            Self::WalEnd(lsn) => *lsn,
        }
    }
}

impl<T> Feed<T> {
    pub(super) fn new(source: impl Source<T> + 'static) -> Self {
        Self(Box::new(source))
    }

    /// Waits for the next value.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub async fn next(&mut self) -> Option<T> {
        poll_fn(|cx| self.poll_with(cx.waker())).await
    }

    /// Parks this thread until the next value.
    pub fn block(&mut self) -> Option<T> {
        block_on(None, |waker| self.poll_with(waker)).flatten()
    }

    /// Like [`block`](Self::block), but `Pending` if `deadline` comes first.
    pub fn block_until(&mut self, deadline: Instant) -> Poll<Option<T>> {
        block_on(Some(deadline), |waker| self.poll_with(waker)).map_or(Poll::Pending, Poll::Ready)
    }

    /// Takes the next value, or else has `waker` woken when there may be one.
    pub fn poll_with(&mut self, waker: &Waker) -> Poll<Option<T>> {
        self.0.poll_with(waker)
    }
}
