//! How far a sender may go: to the end of WAL, or only as far as a failover could not take back.

use std::task::{Poll, Waker};

use crate::coordinator::{Feed, Standing, SyncRep};
use crate::level::Level;
use crate::lsn::Lsn;

#[derive(Debug)]
pub(super) struct Sendable {
    /// The end of WAL, or for a sender that is held back, a watermark.
    limit: Followed,
    /// The durable end of WAL, for a consumer whose own vote may be what the watermark waits for.
    wal_end: Option<Followed>,
    end: Lsn,
}

#[derive(Debug)]
struct Followed {
    feed: Feed,
    last: Lsn,
    has_ended: bool,
}

impl Sendable {
    pub(super) fn all(rep: &SyncRep) -> Self {
        Self { limit: Followed::new(rep.subscribe_wal_end()), wal_end: None, end: Lsn::ZERO }
    }

    pub(super) fn confirmed(rep: &SyncRep, level: Level) -> Self {
        Self { limit: Followed::new(rep.subscribe(level)), wal_end: None, end: Lsn::ZERO }
    }

    /// What is flushed by enough standbys, leaving the logical consumers out of the count.
    pub(super) fn confirmed_but_for_consumers(rep: &SyncRep) -> Self {
        let wal_end = Some(Followed::new(rep.subscribe_durable_end()));
        Self { wal_end, ..Self::confirmed(rep, Level::Flush) }
    }

    /// It only grows.
    pub(super) fn end(&self) -> Lsn {
        self.end
    }

    /// Whether the coordinator is closed, so that it will grow no further.
    pub(super) fn is_final(&self) -> bool {
        self.limit.has_ended
    }

    /// Brings it up to date, and has `waker` woken when it may have grown.
    pub(super) fn poll(&mut self, waker: &Waker, mut standing: impl FnMut() -> Standing) {
        self.end = self.end.max(self.limit.poll(waker));
        if let Some(wal_end) = self.wal_end.as_mut().filter(|_| standing().has_vote) {
            // The standing must be read after the end of WAL. Otherwise a policy that has been
            // replaced could let out WAL that was written under its successor.
            let wal_end = wal_end.poll(waker);
            self.end = self.end.max(wal_end.min(standing().awaits_consumers));
        }
    }
}

impl Followed {
    fn new(feed: Feed) -> Self {
        Self { feed, last: Lsn::ZERO, has_ended: false }
    }

    fn poll(&mut self, waker: &Waker) -> Lsn {
        while !self.has_ended {
            match self.feed.poll_with(waker) {
                Poll::Ready(Some(horizon)) => self.last = horizon.lsn(),
                Poll::Ready(None) => self.has_ended = true,
                Poll::Pending => break,
            }
        }
        self.last
    }
}
