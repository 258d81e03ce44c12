//! The releaser's side: finds the waits that are over, and wakes them.

use crossbeam_utils::CachePadded;

use super::backlog::Line;
use super::counters::{Counters, WaitCounts};
use super::inbox::Inbox;
use super::marks::{Gate, Lane, Marks};
use super::node::{Batch, Chain, Entry};
use super::outcome::Outcome;
use crate::level::ByLevel;
use crate::sync::{AtomicUsize, Ordering};

#[derive(Debug)]
pub(crate) struct Queue {
    pub(crate) marks: Marks,
    pub(super) inbox: CachePadded<Inbox<Backlog>>,
    /// The waits ever given up, wrapping. Relaxed: the drain that follows each addition hands it
    /// to the holder of the role.
    abandoned: AtomicUsize,
    pub(super) counters: Counters,
}

#[derive(Debug)]
pub(super) struct Backlog {
    lines: [Line; Lane::ALL.len()],
    /// A bit for each line that has waiters.
    occupied: u8,
    /// The gate under which every waiter in the lines started.
    gate: Gate,
    /// [`Queue::abandoned`] at the last sweep.
    swept: usize,
}

impl Queue {
    pub(crate) fn new(marks: Marks) -> Self {
        let backlog =
            Backlog { lines: Default::default(), occupied: 0, gate: marks.gate(), swept: 0 };
        Self {
            marks,
            inbox: CachePadded::new(Inbox::new(backlog)),
            abandoned: AtomicUsize::new(0),
            counters: Counters::default(),
        }
    }

    /// Ends and wakes every wait that the marks now decide, or leaves that to a thread that is
    /// already at it. This runs the host's wakers, so the caller must hold no lock.
    #[inline]
    pub(crate) fn release(&self) {
        let mut batch = Batch::new();
        self.inbox.drain(|backlog, arrivals| self.pass(backlog, arrivals, &mut batch));
        // The role is given up by now, so a slow waker delays this batch alone.
        batch.wake();
    }

    /// Reclaims a wait that was given up, since no reply may ever come to do so.
    pub(super) fn reclaim_abandoned(&self) {
        self.abandoned.fetch_add(1, Ordering::Relaxed);
        self.release();
    }

    pub(crate) fn counts(&self) -> ByLevel<WaitCounts> {
        // Waits are counted as they leave the inbox.
        self.release();
        ByLevel::from_fn(|level| self.counters.read(level))
    }

    fn pass(&self, backlog: &mut Backlog, arrivals: Chain, batch: &mut Batch) -> bool {
        let mut settle = |entry: Entry, outcome| {
            let lane = entry.target().lane;
            if batch.settle(entry, outcome) {
                self.counters.ended_by_drain(lane, outcome);
            }
        };

        let gate = self.marks.gate();
        if backlog.gate != gate {
            backlog.gate = gate;
            for entry in std::mem::take(&mut backlog.lines).into_iter().flat_map(Line::into_entries)
            {
                let verdict = self.marks.verdict(entry.target());
                settle(entry, verdict.unwrap_or(Outcome::NotRequired));
            }
        }

        for entry in arrivals.reversed() {
            let target = entry.target();
            self.counters.admitted(target.lane);
            if let Some(outcome) = self.marks.verdict(target) {
                settle(entry, outcome);
            } else {
                backlog.occupied |= 1 << target.lane.index();
                backlog.lines[target.lane.index()].push(entry);
            }
        }

        let mut waiters = 0;
        for index in set_bits(backlog.occupied) {
            let (lane, line) = (Lane::ALL[index], &mut backlog.lines[index]);
            let mark = self.marks.get(lane.mark());
            while let Some(entry) = line.pop_finished(mark) {
                // This leaves a wait that is already over as it is.
                settle(entry, Outcome::Reached);
            }
            self.counters.set_oldest(lane, line.lowest());
            waiters += line.len();
            if line.len() == 0 {
                backlog.occupied &= !(1 << index);
            }
        }

        // Sweeping only when half may be dead spreads its cost over the waits that were given up.
        let abandoned = self.abandoned.load(Ordering::Relaxed);
        if abandoned.wrapping_sub(backlog.swept) > waiters / 2 {
            backlog.swept = abandoned;
            backlog.lines.iter_mut().for_each(Line::sweep);
        }
        backlog.occupied != 0
    }
}

fn set_bits(mut bits: u8) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(lowest)
    })
}
