//! All the waits of one coordinator: where they start, and what a releaser calls.

use std::any::Any;
use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use super::counters::{EndedAtOnce, WaitCounts};
use super::lane::{Lane, Users};
use super::marks::{Mark, MarkSet, Marks, Subject};
use super::outcome::Outcome;
use super::shard::{Duty, Shard, Spent};
use super::sizes::SHARDS;
use super::ticket::Ticket;
use crate::level::Level;
use crate::sync::{AtomicUsize, Ordering, fence_after_rmw};

const ALL_LANES: usize = (1 << Subject::COUNT) - 1;

/// Whoever raises a mark or changes the gate must then release, holding no lock: that runs wakers.
pub(crate) struct Queue {
    pub(crate) marks: Arc<Marks>,
    /// A bit for each lane that has ever had a wait, so that a release looks at no other.
    ///
    /// Relaxed: it is set before the lane's shard is, which publishes it to all who claim cells there.
    used_lanes: AtomicUsize,
    lanes: [Lane; Subject::COUNT],
    ended_at_once: [EndedAtOnce; 3],
    host: Weak<dyn Any + Send + Sync>,
}

impl Queue {
    /// A ticket can find `host` again, but does not keep it alive.
    pub(crate) fn new(marks: Marks, host: Weak<dyn Any + Send + Sync>) -> Self {
        Self {
            marks: Arc::new(marks),
            used_lanes: AtomicUsize::new(0),
            lanes: std::array::from_fn(|_| Lane::new()),
            ended_at_once: Default::default(),
            host,
        }
    }

    /// Queues a wait for the subject's mark to get beyond a position, unless it is over already.
    /// It runs no waker, and does no work for other waits.
    #[inline(never)]
    pub(crate) fn start(&self, subject: Subject, beyond: u64) -> Result<Ticket, Outcome> {
        match subject {
            // Inlined twice, so that the code for commits does not branch on the kind of mark.
            Subject::Commit(level) => self.start_inline(Subject::Commit(level), beyond),
            Subject::Watch(mark) => self.start_watch(mark, beyond),
        }
    }

    #[inline(never)]
    fn start_watch(&self, mark: Mark, beyond: u64) -> Result<Ticket, Outcome> {
        self.start_inline(Subject::Watch(mark), beyond)
    }

    #[inline(always)]
    fn start_inline(&self, subject: Subject, beyond: u64) -> Result<Ticket, Outcome> {
        let marks = &*self.marks;
        loop {
            if let Some(outcome) = marks.verdict_now(subject, beyond) {
                if let Subject::Commit(level) = subject {
                    self.ended_at_once[level as usize].count(outcome);
                }
                return Err(outcome);
            }
            let lane = &self.lanes[subject.index()];
            let shard = lane.choose(subject, marks.get(subject.mark()), || self.new_shard(subject));
            let claim = shard.claim();
            // A release just before our claim did not see it, so the marks must be read again.
            if marks.verdict_now(subject, beyond).is_none() && claim.header().is_of_current_era() {
                if let Some(owner) = claim.publish(beyond) {
                    return Ok(Ticket::new(owner));
                }
            }
            shard.counters.left_unused();
        }
    }

    #[cold]
    fn new_shard(&self, subject: Subject) -> Arc<Shard> {
        self.used_lanes.fetch_or(1 << subject.index(), Ordering::Relaxed);
        Shard::new(subject, Arc::clone(&self.marks), Weak::clone(&self.host))
    }

    /// Ends and wakes the waits that the `raised` marks have reached, or leaves that to a thread
    /// that is already at it.
    #[inline]
    pub(crate) fn release(&self, raised: MarkSet) {
        if raised == MarkSet::NONE {
            return;
        }
        // Raising was a read-modify-write. This pairs with the fence in `Inbox::claim`: either we
        // see a new wait, or it sees our mark.
        fence_after_rmw();
        let lanes = raised.subjects() & self.used_lanes.load(Ordering::Relaxed);
        if lanes != 0 {
            let is_due = |shard: &Shard| shard.may_have_due(self.marks.get(shard.subject.mark()));
            self.serve(lanes, Duty::LOOK, is_due);
        }
    }

    /// The same for the waits that [`Marks::set_gate`] has ended.
    pub(crate) fn release_ended_eras(&self) {
        // As in `release`. Replacing the era was the read-modify-write.
        fence_after_rmw();
        self.serve(ALL_LANES, Duty::LOOK_AT_ALL, |shard| shard.may_have_due(u64::MAX));
    }

    /// The commits at `level`. This may run wakers too.
    pub(crate) fn counts(&self, level: Level) -> WaitCounts {
        let lane = Subject::Commit(level).index();
        // Waits are counted as they are taken in. If a pass is under way, that one will do.
        self.serve(1 << lane, Duty::LOOK_IF_FREE, |_| true);
        let mut counts = self.ended_at_once[level as usize].read();
        self.lanes[lane].for_each_shard(|shard, _| shard.counters.add_to(&mut counts));
        counts
    }

    /// Ordinary threads are served first. The others get a pass each in turn, so that a short
    /// backlog is not held up by a long one.
    #[inline(never)]
    fn serve(&self, mut lanes: usize, duty: Duty, needs_it: impl Fn(&Shard) -> bool) {
        let spent = &mut Spent::new();
        let mut unfinished = SmallVec::<[_; SHARDS]>::new();
        while lanes != 0 {
            let lane = &self.lanes[lanes.trailing_zeros() as usize];
            lane.for_each_shard(|shard, users| match users {
                _ if !needs_it(shard) => {}
                Users::Ordinary => shard.fulfil(duty, spent),
                Users::Bulk => {
                    unfinished.extend(shard.take_turn(duty, spent).map(|rest| (shard, rest)))
                }
            });
            lanes &= lanes - 1;
        }
        while !unfinished.is_empty() {
            unfinished.retain(|(shard, duty)| {
                shard.take_turn(*duty, spent).map(|rest| *duty = rest).is_some()
            });
        }
    }
}

impl Drop for Queue {
    /// The coordinator has been closed, so this pass makes each shard let go of its last segment.
    fn drop(&mut self) {
        self.serve(ALL_LANES, Duty::LOOK, |_| true);
    }
}
