//! Follows a watermark or the end of the WAL, for consumers that must stay behind it.
//!
//! A poll reads the counter. If that is beyond the last value, it yields it. Otherwise it queues a
//! wait for the counter to get beyond the last value, which the queues guarantee to wake.
//!
//! Which counter a feed follows depends on whether the policy is empty. So a value is yielded only
//! if the generation stayed the same while the flags and the counter were read.

use std::fmt;
use std::sync::Arc;
use std::task::{Poll, Waker};

use super::SyncRep;
use super::feed::{Feed, Horizon, Source};
use crate::decide::Shared;
use crate::level::Level;
use crate::lsn::Lsn;
use crate::sync::OrderedArc;
use crate::wait::{Confirmed, Counter, Generation, QueuedWait, WaitKind, WaitState};

struct Follower {
    shared: OrderedArc<Shared>,
    source: Counter,
    last: Lsn,
    ended: bool,
    /// The generation at its last poll. Keeping it saves pinning an epoch on every poll.
    generation: Arc<Generation>,
    queued: Option<QueuedWait>,
}

impl SyncRep {
    /// Follows the watermark at `level`, so that a consumer never gets what a failover could lose.
    ///
    /// While the policy is empty, the feed follows the [durable end](Self::durable_end) instead, as
    /// [`Horizon::WalEnd`]. Each value is higher than the one before, whatever happens to the
    /// policy. Polling is lock-free.
    pub fn subscribe(&self, level: Level) -> Feed {
        Follower::feed(self, Counter::Watermark(level))
    }

    /// Follows the end of the WAL, so that a sender that has sent everything can sleep until there
    /// is more.
    pub fn subscribe_wal_end(&self) -> Feed {
        Follower::feed(self, Counter::WalEnd)
    }

    pub(crate) fn subscribe_durable_end(&self) -> Feed {
        Follower::feed(self, Counter::DurableEnd)
    }

    /// Waits for the end of WAL to reach `lsn`. It also ends when the coordinator closes, or its
    /// policy becomes or ceases to be empty.
    #[cfg(feature = "blocking")]
    pub(crate) fn watch_wal_end(&self, lsn: Lsn) -> super::Wait<()> {
        super::Wait::new(&self.shared.queues, WaitKind::Watch(Counter::WalEnd), lsn.get(), ())
    }
}

impl Follower {
    fn feed(rep: &SyncRep, source: Counter) -> Feed {
        let shared = rep.for_feed();
        let generation = shared.queues.progress.generation();
        Feed::new(Self { shared, source, last: Lsn::ZERO, ended: false, generation, queued: None })
    }
}

impl Source<Horizon> for Follower {
    fn poll_with(&mut self, waker: &Waker) -> Poll<Option<Horizon>> {
        let (queues, progress) = (&self.shared.queues, &self.shared.queues.progress);
        while !self.ended {
            if !progress.is_current(&self.generation) {
                // The policy may have become or stopped being empty. The queued wait may then be on
                // the wrong counter, which nothing would raise.
                self.queued.take().into_iter().for_each(QueuedWait::withdraw);
                self.generation = progress.generation();
            }
            if let Some(queued) = &mut self.queued {
                if queued.poll(waker).is_none() {
                    return Poll::Pending;
                }
                self.queued = None;
            }

            let flags = progress.flags();
            let counter = match self.source {
                Counter::Watermark(_) if flags.is_policy_empty => Counter::DurableEnd,
                source => source,
            };
            let lsn = Lsn::new(progress.get(counter));
            // If a policy was set between the two reads, the WAL that we saw may need its
            // confirmation.
            if !progress.is_current(&self.generation) {
                continue;
            }
            self.ended = flags.is_closed;
            if lsn > self.last {
                self.last = lsn;
                return Poll::Ready(Some(match counter {
                    Counter::Watermark(level) => Horizon::Confirmed(Confirmed { lsn, level }),
                    _ => Horizon::WalEnd(lsn),
                }));
            }
            if let WaitState::HasCell(queued) =
                queues.start(WaitKind::Watch(counter), self.last.get())
            {
                self.queued = Some(queued);
            }
        }
        Poll::Ready(None)
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.queued.take().map(QueuedWait::cancel);
    }
}

impl fmt::Debug for Follower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Follower");
        fields.field("source", &self.source).field("last", &self.last).finish_non_exhaustive()
    }
}
