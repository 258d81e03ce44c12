//! One inbox and its backlog, and the passes that end their waits.
//!
//! A thread that needs a pass has a [`Duty`]. Its first pass takes in the waits that have arrived,
//! and it goes on, a bounded pass at a time, until none of them is due. Between passes the role is
//! free. A thread that takes it then takes the whole duty over, and one that finds it held leaves a
//! request, which becomes the holder's duty. So exactly one thread is always responsible.

use std::any::Any;
use std::sync::{Arc, Weak};

use super::backlog::Backlog;
use super::batch::Batch;
use super::counters::ShardCounters;
use super::inbox::{Arrival, Inbox, Reader};
use super::marks::{Era, Marks, Subject};
use super::outcome::Outcome;
use super::segment::{self, Claim};
use super::sizes::PASS_STEPS;
use super::waiter::Waiter;
use crate::sync::{AtomicU64, Ordering, Requests};

/// A mark has risen, or waits were given up.
const LOOK: Requests = Requests::kind(0);
/// An era has ended, so any wait in the backlog may be over.
const LOOK_AT_ALL: Requests = Requests::kind(1);

type Entry = segment::Entry<Header>;
pub(super) type Spent = segment::Spent<Header>;

/// What the waits of one segment have in common.
pub(super) struct Header {
    pub(super) shard: Arc<Shard>,
    era: Arc<Era>,
}

impl Header {
    /// How the wait in `waiter` ends, if it is over.
    #[inline]
    pub(super) fn verdict(&self, waiter: &Waiter) -> Option<Outcome> {
        self.shard.marks.verdict(&self.era, self.shard.subject, waiter.beyond())
    }

    #[inline]
    pub(super) fn is_of_current_era(&self) -> bool {
        self.shard.marks.is_current(&self.era)
    }
}

#[derive(Clone, Copy)]
#[must_use]
pub(super) enum Duty {
    Begin(Requests),
    /// Unless another duty has begun since the one with this number.
    Continue(u64),
}

impl Duty {
    /// Left undone if another thread holds the role.
    pub(super) const LOOK_IF_FREE: Self = Self::Begin(Requests::NONE);
    pub(super) const LOOK: Self = Self::Begin(LOOK);
    pub(super) const LOOK_AT_ALL: Self = Self::Begin(LOOK_AT_ALL);
}

/// A shard and its last segment keep each other alive, until a pass finds the coordinator closed.
pub(super) struct Shard {
    inbox: Inbox<Header>,
    /// No wait that was taken in is due until its mark gets beyond this. It is the maximum only if
    /// there are none, and zero while some are unread.
    ///
    /// Relaxed: `Reader::take_in` publishes the zero, and a later value is right without it.
    lowest: AtomicU64,
    pub(super) subject: Subject,
    pub(super) marks: Arc<Marks>,
    pub(super) counters: ShardCounters,
    /// Whatever the queue is part of.
    pub(super) host: Weak<dyn Any + Send + Sync>,
}

impl Shard {
    pub(super) fn new(
        subject: Subject,
        marks: Arc<Marks>,
        host: Weak<dyn Any + Send + Sync>,
    ) -> Arc<Self> {
        let (inbox, lowest) = (Inbox::new(), AtomicU64::new(u64::MAX));
        Arc::new(Self { inbox, lowest, subject, marks, counters: ShardCounters::default(), host })
    }

    #[inline]
    pub(super) fn claim(self: &Arc<Self>) -> Claim<Header> {
        self.inbox.claim(|| Header { shard: Arc::clone(self), era: self.marks.era() })
    }

    #[inline]
    pub(super) fn is_congested(&self) -> bool {
        self.inbox.is_congested()
    }

    /// Whether a pass might find a wait that is due with the mark at `mark`.
    #[inline]
    pub(super) fn may_have_due(&self, mark: u64) -> bool {
        self.inbox.has_arrivals() || self.lowest.load(Ordering::Relaxed) < mark
    }

    pub(super) fn fulfil(&self, mut duty: Duty, spent: &mut Spent) {
        while let Some(rest) = self.take_turn(duty, spent) {
            duty = rest;
        }
    }

    /// Makes one pass and runs its wakers, or leaves `duty` to another thread. Returns what is
    /// still this thread's to do.
    #[inline(never)]
    pub(super) fn take_turn(&self, duty: Duty, spent: &mut Spent) -> Option<Duty> {
        let requests = match duty {
            Duty::Begin(requests) => requests,
            Duty::Continue(_) => LOOK,
        };
        let mut rest = None;
        // The role is free before the batch is woken, so a slow waker delays only this thread's duty.
        let left = Batch::wake_after(|batch| {
            self.inbox.work_or_leave(requests, |mut reader, backlog| {
                match duty {
                    Duty::Begin(requests) => self.begin(requests, &mut reader, backlog),
                    Duty::Continue(number) if number == backlog.duties => {}
                    Duty::Continue(_) => return false,
                }
                let is_finished = self.pass(&mut reader, backlog, batch, spent);
                rest = (!is_finished).then_some(Duty::Continue(backlog.duties));
                is_finished
            })
        })?;
        if left == Requests::NONE { rest } else { Some(Duty::Begin(left)) }
    }

    #[inline]
    fn begin(
        &self,
        requests: Requests,
        reader: &mut Reader<'_, Header>,
        backlog: &mut Backlog<Entry>,
    ) {
        backlog.duties += 1;
        // A `lowest` of zero makes every release ask for a pass, so it is set only if there is work.
        if self.inbox.has_arrivals() {
            self.lowest.store(0, Ordering::Relaxed);
            reader.take_in();
        }
        if requests.includes(LOOK_AT_ALL) {
            backlog.unsort();
        }
    }

    /// Returns whether every wait that was taken in is now either ended, or sorted and not due.
    #[inline]
    fn pass(
        &self,
        reader: &mut Reader<'_, Header>,
        backlog: &mut Backlog<Entry>,
        batch: &mut Batch<'_, Header>,
        spent: &mut Spent,
    ) -> bool {
        let mark = self.marks.get(self.subject.mark());
        let is_over = |entry: &Entry| entry.waiter().outcome().is_some();
        let mut steps = PASS_STEPS;
        while let Some(entry) = backlog.pop_if(|beyond, entry| beyond < mark || is_over(entry)) {
            self.end_or_keep(entry, mark, backlog, batch, spent);
            steps -= 1;
            if steps == 0 {
                return false;
            }
        }
        while let Some(arrival) = reader.next(spent) {
            self.counters.taken_in(arrival.cells());
            match arrival {
                Arrival::Cell(entry) if entry.waiter().is_published_or_skip() => {
                    self.end_or_keep(entry, mark, backlog, batch, spent);
                }
                Arrival::Cell(_) | Arrival::Deserted => {}
            }
            steps -= 1;
            if steps == 0 {
                return false;
            }
        }

        backlog.tidy(self.counters.abandoned(), |entry| {
            if !is_over(&entry) {
                return Some(entry);
            }
            spent.take(entry);
            None
        });
        let lowest = backlog.lowest();
        self.counters.set_oldest(lowest);
        let lowest = lowest.map_or(u64::MAX, |beyond| beyond.min(u64::MAX - 1));
        self.lowest.store(lowest, Ordering::Relaxed);
        if self.marks.gate().is_closed {
            reader.let_go();
        }
        true
    }

    /// `mark` is where the subject's mark stood when this pass began.
    #[inline(always)]
    fn end_or_keep(
        &self,
        entry: Entry,
        mark: u64,
        backlog: &mut Backlog<Entry>,
        batch: &mut Batch<'_, Header>,
        spent: &mut Spent,
    ) {
        let (waiter, era) = (entry.waiter(), &entry.header().era);
        let outcome = match waiter.outcome() {
            Some(outcome) => {
                if outcome.is_abandoned() {
                    backlog.note_abandoned_freed();
                }
                return spent.take(entry);
            }
            None if !self.marks.is_current(era) => era.outcome(self.subject, waiter.beyond()),
            None if waiter.beyond() < mark => Outcome::Reached,
            None => return backlog.push(waiter.beyond(), entry),
        };
        if let Ok(sleeper) = waiter.settle(outcome) {
            self.counters.ended_by_pass(outcome);
            batch.push(&entry, sleeper);
        }
        spent.take(entry);
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;
    use crate::wait::{Queue, Ticket};
    use crate::{Level, Lsn, Positions};

    /// No public call can stall inside the role, since none of the host's code runs there.
    #[test]
    fn a_stalled_holder_delays_only_the_waits_that_it_already_had() {
        let queue = Queue::new(Marks::new(false, u64::MAX), Weak::<()>::new());
        let start = |offset: u64| {
            let mut ticket = queue.start(Subject::Commit(Level::Flush), offset - 1).unwrap();
            assert_eq!(ticket.poll(Waker::noop()), None);
            ticket
        };
        let confirm =
            |at| queue.release(queue.marks.raise_watermarks(Positions::all(Lsn::new(at))));
        let is_settled = |ticket: &Ticket| ticket.cell().waiter().outcome().is_some();

        let early = start(10);
        let shard = &early.cell().header().shard;
        let left = shard.inbox.work_or_leave(LOOK, |_, _| {
            confirm(10);
            let late = start(20);
            confirm(20);
            assert_eq!([&early, &late].map(is_settled), [false, true]);
            false
        });
        assert_eq!(left, Some(LOOK));
        shard.fulfil(Duty::LOOK, &mut Spent::new());
        assert!(is_settled(&early) && !shard.is_congested());

        // With no wait left, nothing can ask a holder for another pass.
        let left = shard.inbox.work_or_leave(LOOK, |mut reader, backlog| {
            shard.begin(LOOK, &mut reader, backlog);
            confirm(30);
            assert_eq!(queue.counts(Level::Flush).confirmed(), 2);
            true
        });
        assert_eq!(left, Some(Requests::NONE));
    }
}
