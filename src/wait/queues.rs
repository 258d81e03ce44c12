//! All the waits of one coordinator: where a wait starts, and what a releaser calls.
//!
//! [`WaitQueues::start`] claims a cell and then reads the counter again. [`WaitQueues::release`] is
//! called after a counter has been raised, and then looks for claimed cells. Both have a fence
//! between their write and their read, so a wait that races with a release is seen by one of them.

use std::any::Any;
use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use super::progress::{Counter, Progress, Raised, WaitKind};
use super::queued_wait::{QueuedWait, WaitState};
use super::shard::{Drain, Garbage, Shard};
use super::sharded_queue::{ShardKind, ShardedQueue};
use super::sizes::SHARDS;
use super::stats::{EndedAtOnce, WaitCounts};
use crate::level::Level;
use crate::sync::{AtomicUsize, Ordering, fence_after_rmw};

const ALL_QUEUES: usize = (1 << WaitKind::COUNT) - 1;

/// A thread that raises a counter or changes the flags must then call a `release` method. It must
/// hold no lock at that point, since releasing runs wakers.
pub(crate) struct WaitQueues {
    pub(crate) progress: Arc<Progress>,
    /// A bit for each queue that has ever had a wait, so that a release skips the others.
    ///
    /// Relaxed: a bit is set before its queue's first shard is published, so every thread that
    /// claims a cell there has seen it.
    used_queues: AtomicUsize,
    queues: [ShardedQueue; WaitKind::COUNT],
    ended_at_once: [EndedAtOnce; 3],
    coordinator: Weak<dyn Any + Send + Sync>,
}

impl WaitQueues {
    /// A wait uses `coordinator` to explain itself, but does not keep it alive.
    pub(crate) fn new(progress: Progress, coordinator: Weak<dyn Any + Send + Sync>) -> Self {
        Self {
            progress: Arc::new(progress),
            used_queues: AtomicUsize::new(0),
            queues: std::array::from_fn(|_| ShardedQueue::new()),
            ended_at_once: Default::default(),
            coordinator,
        }
    }

    /// Queues a wait for the counter of `kind` to get `beyond` a value. Returns the outcome instead
    /// if there is one already. It runs no waker, and does no work for other waits.
    #[inline(never)]
    pub(crate) fn start(&self, kind: WaitKind, beyond: u64) -> WaitState {
        match kind {
            // Inlined twice, so that the code for commits does not branch on the kind of counter.
            WaitKind::Commit(level) => self.start_inline(WaitKind::Commit(level), beyond),
            WaitKind::Watch(counter) => self.start_watch(counter, beyond),
        }
    }

    #[inline(never)]
    fn start_watch(&self, counter: Counter, beyond: u64) -> WaitState {
        self.start_inline(WaitKind::Watch(counter), beyond)
    }

    #[inline(always)]
    fn start_inline(&self, kind: WaitKind, beyond: u64) -> WaitState {
        let progress = &*self.progress;
        loop {
            if let Some(outcome) = progress.outcome_now(kind, beyond) {
                if let WaitKind::Commit(level) = kind {
                    self.ended_at_once[level as usize].count(outcome);
                }
                return WaitState::Ended(outcome);
            }
            let queue = &self.queues[kind.index()];
            let shard = queue.choose(kind, progress.get(kind.counter()), || self.new_shard(kind));
            let claim = shard.claim();
            // A release just before our claim did not see it, so the counter must be read again.
            if progress.outcome_now(kind, beyond).is_none()
                && claim.header().is_of_current_generation()
            {
                if let Some(owner) = claim.publish(beyond) {
                    return WaitState::HasCell(QueuedWait::new(owner));
                }
            }
            shard.stats.left_unused();
        }
    }

    #[cold]
    fn new_shard(&self, kind: WaitKind) -> Arc<Shard> {
        self.used_queues.fetch_or(1 << kind.index(), Ordering::Relaxed);
        Shard::new(kind, Arc::clone(&self.progress), Weak::clone(&self.coordinator))
    }

    /// Ends and wakes the waits that the `raised` counters have reached. Where another thread is
    /// draining a shard already, this leaves the work to that thread.
    #[inline]
    pub(crate) fn release(&self, raised: Raised) {
        if raised == Raised::NONE {
            return;
        }
        // Raising was a read-modify-write. This pairs with the fence in `Inbox::claim`: either we
        // see a new wait, or its thread sees the raised counter.
        fence_after_rmw();
        let queues = raised.wait_kinds() & self.used_queues.load(Ordering::Relaxed);
        if queues != 0 {
            let is_due = |shard: &Shard| shard.may_have_due(self.progress.due(shard.kind));
            self.serve(queues, Drain::DUE, is_due);
        }
    }

    /// Ends and wakes the waits whose generation [`Progress::set_flags`] has ended.
    pub(crate) fn release_ended_generations(&self) {
        // This pairs with the fence in `Inbox::claim`. Replacing the generation was the
        // read-modify-write.
        fence_after_rmw();
        self.serve(ALL_QUEUES, Drain::ALL, |shard| shard.may_have_due(u64::MAX));
    }

    /// Counts the commits that wait at `level`. It drains their queue first, so it may run wakers.
    pub(crate) fn counts(&self, level: Level) -> WaitCounts {
        let queue = WaitKind::Commit(level).index();
        // A wait is counted when the combiner receives it. If a pass is under way, that one will
        // do.
        self.serve(1 << queue, Drain::DUE_UNLESS_BUSY, |_| true);
        let mut counts = self.ended_at_once[level as usize].read();
        self.queues[queue].for_each_shard(|shard, _| shard.stats.add_to(&mut counts));
        counts
    }

    /// Drains each shard of the given `queues` that `needs_it`. The shards of ordinary threads come
    /// first. The bulk shards then get one pass each in turn, so that a long backlog does not hold
    /// up a short one.
    #[inline(never)]
    fn serve(&self, mut queues: usize, drain: Drain, needs_it: impl Fn(&Shard) -> bool) {
        let garbage = &mut Garbage::new();
        let mut unfinished = SmallVec::<[_; SHARDS]>::new();
        while queues != 0 {
            let queue = &self.queues[queues.trailing_zeros() as usize];
            queue.for_each_shard(|shard, shard_kind| match shard_kind {
                _ if !needs_it(shard) => {}
                ShardKind::Ordinary => shard.drain(drain, garbage),
                ShardKind::Bulk => unfinished
                    .extend(shard.drain_one_pass(drain, garbage).map(|rest| (shard, rest))),
            });
            queues &= queues - 1;
        }
        while !unfinished.is_empty() {
            unfinished.retain(|(shard, drain)| {
                shard.drain_one_pass(*drain, garbage).map(|rest| *drain = rest).is_some()
            });
        }
    }
}

impl Drop for WaitQueues {
    /// The coordinator has been closed, so this last drain makes each shard free its last segment.
    fn drop(&mut self) {
        self.serve(ALL_QUEUES, Drain::DUE, |_| true);
    }
}
