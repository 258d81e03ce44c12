//! One inbox and its backlog, and the passes that end their waits.
//!
//! # Algorithm
//!
//! A [`Drain`] begins by receiving the waits that have arrived in the inbox. It then makes passes
//! of at most 128 waits, until each of them has been ended or is in the backlog and not due. The
//! thread is the shard's combiner during a pass. It steps down and runs the wakers between passes.
//!
//! # Invariant
//!
//! While a wait is due, some thread is responsible for ending it. That responsibility moves in two ways.
//! A thread that begins a drain between another's passes takes over the other's remaining work. A thread
//! that finds a combiner at work leaves a request, and the combiner then begins a new drain.

use std::any::Any;
use std::sync::{Arc, Weak};

use super::batch::Batch;
use super::outcome::Outcome;
use super::progress::{Generation, Progress, WaitKind};
use super::queue::{self, Arrival, Backlog, Claim, Inbox, Reader, Waiter};
use super::sizes::PASS_STEPS;
use super::stats::ShardStats;
use crate::sync::{AtomicU64, Ordering, Requests, Work};

/// Ends the waits that are due, after a counter has risen or waits were given up.
const DUE: Requests = Requests::kind(0);
/// Checks every wait in the backlog, after a generation has ended.
const ALL: Requests = Requests::kind(1);

type Entry<'pass> = queue::Entry<'pass, Header>;
pub(super) type Garbage = queue::Garbage<Header>;

/// What the waits of one segment have in common.
pub(super) struct Header {
    pub(super) shard: Arc<Shard>,
    generation: Arc<Generation>,
}

impl Header {
    /// How the wait in `waiter` ends, if it is over.
    #[inline]
    pub(super) fn outcome(&self, waiter: &Waiter) -> Option<Outcome> {
        self.shard.progress.outcome(&self.generation, self.shard.kind, waiter.beyond())
    }

    #[inline]
    pub(super) fn is_of_current_generation(&self) -> bool {
        self.shard.progress.is_current(&self.generation)
    }
}

/// What a thread still has to do for a shard.
#[derive(Clone, Copy)]
#[must_use]
pub(super) enum Drain {
    Begin(Requests),
    /// Goes on with the drain that has this number, unless a later one has taken over.
    Continue(u64),
}

impl Drain {
    /// Does nothing if another thread is the combiner.
    pub(super) const DUE_UNLESS_BUSY: Self = Self::Begin(Requests::NONE);
    pub(super) const DUE: Self = Self::Begin(DUE);
    pub(super) const ALL: Self = Self::Begin(ALL);
}

/// A shard and its last segment keep each other alive, until a pass finds the coordinator closed.
pub(super) struct Shard {
    inbox: Inbox<Header>,
    /// No wait that was received is due until its counter gets beyond this, so a release can skip
    /// the shard. It is `u64::MAX` only if there are no such waits, and zero while some are not yet
    /// sorted.
    ///
    /// Relaxed: `Reader::receive` publishes the zero. A thread that reads an older value than the
    /// latest only makes a needless pass.
    lowest: AtomicU64,
    pub(super) kind: WaitKind,
    pub(super) progress: Arc<Progress>,
    pub(super) stats: ShardStats,
    /// This module does not know the coordinator's type.
    pub(super) coordinator: Weak<dyn Any + Send + Sync>,
}

impl Shard {
    pub(super) fn new(
        kind: WaitKind,
        progress: Arc<Progress>,
        coordinator: Weak<dyn Any + Send + Sync>,
    ) -> Arc<Self> {
        let (inbox, lowest) = (Inbox::new(), AtomicU64::new(u64::MAX));
        Arc::new(Self { inbox, lowest, kind, progress, stats: ShardStats::default(), coordinator })
    }

    #[inline]
    pub(super) fn claim(self: &Arc<Self>) -> Claim<Header> {
        self.inbox
            .claim(|| Header { shard: Arc::clone(self), generation: self.progress.generation() })
    }

    #[inline]
    pub(super) fn is_congested(&self) -> bool {
        self.inbox.is_congested()
    }

    /// Whether a pass might find a wait that is due, when the counter has this value.
    #[inline]
    pub(super) fn may_have_due(&self, counter: u64) -> bool {
        self.inbox.has_arrivals() || self.lowest.load(Ordering::Relaxed) < counter
    }

    pub(super) fn drain(&self, mut drain: Drain, garbage: &mut Garbage) {
        while let Some(rest) = self.drain_one_pass(drain, garbage) {
            drain = rest;
        }
    }

    /// Makes one pass and runs its wakers, or leaves `drain` to the thread that is the combiner.
    /// Returns what this thread still has to do.
    #[inline(never)]
    pub(super) fn drain_one_pass(&self, drain: Drain, garbage: &mut Garbage) -> Option<Drain> {
        let requests = match drain {
            Drain::Begin(requests) => requests,
            Drain::Continue(_) => DUE,
        };
        let mut rest = None;
        // We step down as the combiner before the batch is woken, so a slow waker blocks no other
        // thread.
        let left = Batch::wake_after(|batch| {
            self.inbox.work_or_leave(requests, |mut reader, backlog| {
                match drain {
                    Drain::Begin(requests) => self.begin(requests, &mut reader, backlog),
                    Drain::Continue(number) if number == backlog.drains => {}
                    Drain::Continue(_) => return Work::Unfinished,
                }
                let work = self.pass(&mut reader, backlog, batch, garbage);
                rest = (work == Work::Unfinished).then_some(Drain::Continue(backlog.drains));
                work
            })
        })?;
        if left == Requests::NONE { rest } else { Some(Drain::Begin(left)) }
    }

    #[inline]
    fn begin<'pass>(
        &self,
        requests: Requests,
        reader: &mut Reader<'_, 'pass, Header>,
        backlog: &mut Backlog<Entry<'pass>>,
    ) {
        backlog.drains += 1;
        // A `lowest` of zero makes every release ask for a pass, so it is set only if there is
        // work.
        if self.inbox.has_arrivals() {
            self.lowest.store(0, Ordering::Relaxed);
            reader.receive();
        }
        if requests.includes(ALL) {
            backlog.unsort();
        }
    }

    /// Ends or sorts a bounded number of waits. It is finished once every wait that was received
    /// has either ended, or is in the backlog and not due.
    #[inline]
    fn pass<'pass>(
        &self,
        reader: &mut Reader<'_, 'pass, Header>,
        backlog: &mut Backlog<Entry<'pass>>,
        batch: &mut Batch<'_, Header>,
        garbage: &mut Garbage,
    ) -> Work {
        let (counter, due) = (self.progress.get(self.kind.counter()), self.progress.due(self.kind));
        let is_over = |entry: &Entry<'_>| entry.waiter().outcome().is_some();
        let mut steps = PASS_STEPS;
        while let Some(entry) = backlog.pop_if(|beyond, entry| beyond < due || is_over(entry)) {
            self.end_or_keep(entry, counter, backlog, batch, garbage);
            steps -= 1;
            if steps == 0 {
                return Work::Unfinished;
            }
        }
        while let Some(arrival) = reader.next(garbage) {
            self.stats.received(arrival.cells());
            match arrival {
                Arrival::Cell(entry) if entry.waiter().is_published_or_skip() => {
                    self.end_or_keep(entry, counter, backlog, batch, garbage);
                }
                Arrival::Cell(_) | Arrival::DeadSegment => {}
            }
            steps -= 1;
            if steps == 0 {
                return Work::Unfinished;
            }
        }

        backlog.tidy(self.stats.abandoned(), |entry| {
            if !is_over(&entry) {
                return Some(entry);
            }
            garbage.take(entry);
            None
        });
        let lowest = backlog.lowest();
        self.stats.set_oldest(lowest);
        let lowest = lowest.map_or(u64::MAX, |beyond| beyond.min(u64::MAX - 1));
        self.lowest.store(lowest, Ordering::Relaxed);
        if self.progress.flags().is_closed {
            reader.release_last_segment();
        }
        Work::Finished
    }

    /// Ends the wait if it is due, and otherwise puts it in the backlog. `counter` is the value
    /// that this pass read when it began.
    #[inline(always)]
    fn end_or_keep<'pass>(
        &self,
        entry: Entry<'pass>,
        counter: u64,
        backlog: &mut Backlog<Entry<'pass>>,
        batch: &mut Batch<'_, Header>,
        garbage: &mut Garbage,
    ) {
        let (waiter, header) = (entry.waiter(), entry.header());
        let outcome = match waiter.outcome() {
            Some(outcome) => {
                if outcome.is_abandoned() {
                    backlog.note_abandoned_freed();
                }
                return garbage.take(entry);
            }
            None if waiter.beyond() < counter && header.is_of_current_generation() => {
                Some(Outcome::Reached)
            }
            None => header.outcome(waiter),
        };
        let Some(outcome) = outcome else { return backlog.push(waiter.beyond(), entry) };
        if let Ok(sleeper) = waiter.settle(outcome) {
            self.stats.ended_by_pass(outcome);
            batch.push(&entry, sleeper);
        }
        garbage.take(entry);
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;
    use crate::wait::{Flags, QueuedWait, WaitQueues, WaitState};
    use crate::{Level, Lsn, Positions};

    /// No public call can stall the combiner, since it runs none of the host's code.
    #[test]
    fn a_stalled_combiner_delays_only_the_waits_that_it_already_had() {
        let queues = WaitQueues::new(Progress::new(Flags::default(), u64::MAX), Weak::<()>::new());
        let start = |offset: u64| {
            let state = queues.start(WaitKind::Commit(Level::Flush), offset - 1);
            let WaitState::HasCell(mut queued) = state else { panic!("it ended at once") };
            assert_eq!(queued.poll(Waker::noop()), None);
            queued
        };
        let confirm =
            |at| queues.release(queues.progress.raise_watermarks(Positions::all(Lsn::new(at))));
        let is_settled = |queued: &QueuedWait| queued.cell().waiter().outcome().is_some();

        let early = start(10);
        let shard = &early.cell().header().shard;
        let left = shard.inbox.work_or_leave(DUE, |_, _| {
            confirm(10);
            let late = start(20);
            confirm(20);
            assert_eq!([&early, &late].map(is_settled), [false, true]);
            Work::Unfinished
        });
        assert_eq!(left, Some(DUE));
        shard.drain(Drain::DUE, &mut Garbage::new());
        assert!(is_settled(&early) && !shard.is_congested());

        // With no wait left, nothing can ask the combiner for another pass.
        let left = shard.inbox.work_or_leave(DUE, |mut reader, backlog| {
            shard.begin(DUE, &mut reader, backlog);
            confirm(30);
            assert_eq!(queues.counts(Level::Flush).confirmed(), 2);
            Work::Finished
        });
        assert_eq!(left, Some(Requests::NONE));
    }
}
