//! The numbers that waits are measured against, and the gate that ends waits early.

use crossbeam_utils::CachePadded;

use super::outcome::Outcome;
use crate::level::{Level, Positions};
use crate::sync::{AtomicU64, Ordering};

/// A number that only grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mark {
    /// A watermark.
    Confirmed(Level),
    /// The latest version of the policy to be established.
    Established,
    WalEnd,
}

/// A line of waiters. Commits have their own, so that the status reports on them alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    Commit(Level),
    Watch(Mark),
}

impl Lane {
    pub(super) const ALL: [Self; 8] = [
        Self::Commit(Level::Write),
        Self::Commit(Level::Flush),
        Self::Commit(Level::Apply),
        Self::Watch(Mark::Confirmed(Level::Write)),
        Self::Watch(Mark::Confirmed(Level::Flush)),
        Self::Watch(Mark::Confirmed(Level::Apply)),
        Self::Watch(Mark::Established),
        Self::Watch(Mark::WalEnd),
    ];

    /// Its place in [`Self::ALL`].
    #[inline]
    pub(super) fn index(self) -> usize {
        match self {
            Self::Commit(level) => level as usize,
            Self::Watch(Mark::Confirmed(level)) => 3 + level as usize,
            Self::Watch(Mark::Established) => 6,
            Self::Watch(Mark::WalEnd) => 7,
        }
    }

    /// Whether an empty policy ends its waits. The others go on until the gate changes.
    #[inline]
    fn needs_policy(self) -> bool {
        matches!(self, Self::Commit(_) | Self::Watch(Mark::Established))
    }

    #[inline]
    pub(crate) fn mark(self) -> Mark {
        match self {
            Self::Commit(level) => Mark::Confirmed(level),
            Self::Watch(mark) => mark,
        }
    }
}

/// Whether the coordinator is closed, and how often its policy has become or stopped being empty.
///
/// It never has the same value twice, so a waiter cannot miss a policy that was emptied and then
/// set again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Gate(u64);

impl Gate {
    const CLOSED: u64 = 1;
    /// The lowest bit of the count.
    const EMPTY: u64 = 2;

    #[inline]
    pub(crate) fn is_closed(self) -> bool {
        self.0 & Self::CLOSED != 0
    }

    #[inline]
    pub(crate) fn is_policy_empty(self) -> bool {
        self.0 & Self::EMPTY != 0
    }
}

/// What one waiter is waiting for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Target {
    pub(super) lane: Lane,
    /// The mark must get beyond this. Unlike "reach", that can be asked of the highest value too.
    pub(super) beyond: u64,
    /// The gate when the wait started.
    pub(super) gate: Gate,
}

/// Whoever changes a mark or the gate must then call [`Queue::release`](super::Queue::release).
#[derive(Debug)]
pub(crate) struct Marks {
    decided: CachePadded<Decided>,
    /// Apart from the rest, since the host's WAL writer moves it at its own pace.
    wal_end: CachePadded<AtomicU64>,
}

#[derive(Debug)]
struct Decided {
    watermarks: [AtomicU64; 3],
    established: AtomicU64,
    gate: AtomicU64,
}

impl Marks {
    pub(crate) fn new(policy_is_empty: bool, wal_end: u64) -> Self {
        let decided = Decided {
            watermarks: std::array::from_fn(|_| AtomicU64::new(0)),
            established: AtomicU64::new(0),
            gate: AtomicU64::new(if policy_is_empty { Gate::EMPTY } else { 0 }),
        };
        Self {
            decided: CachePadded::new(decided),
            wal_end: CachePadded::new(AtomicU64::new(wal_end)),
        }
    }

    #[inline]
    fn cell(&self, mark: Mark) -> &AtomicU64 {
        match mark {
            Mark::Confirmed(level) => &self.decided.watermarks[level as usize],
            Mark::Established => &self.decided.established,
            Mark::WalEnd => &self.wal_end,
        }
    }

    #[inline]
    pub(crate) fn get(&self, mark: Mark) -> u64 {
        // Acquire pairs with `raise`.
        self.cell(mark).load(Ordering::Acquire)
    }

    #[inline]
    pub(crate) fn watermarks(&self) -> Positions {
        Positions::from_fn(|level| self.get(Mark::Confirmed(level)).into())
    }

    /// Returns whether this call raised the mark.
    #[inline]
    pub(crate) fn raise(&self, mark: Mark, to: u64) -> bool {
        // Release pairs with `get`. Acquire pairs with `latest`.
        self.get(mark) < to && self.cell(mark).fetch_max(to, Ordering::AcqRel) < to
    }

    /// Reads a mark such that whoever sees a higher value also sees all that we did before.
    pub(crate) fn latest(&self, mark: Mark) -> u64 {
        // A write, so that the next `raise` has something to acquire.
        self.cell(mark).fetch_add(0, Ordering::AcqRel)
    }

    #[inline]
    pub(crate) fn gate(&self) -> Gate {
        // Acquire pairs with `close` and `toggle_policy_empty`.
        Gate(self.decided.gate.load(Ordering::Acquire))
    }

    pub(crate) fn close(&self) {
        // Release pairs with `gate`: to see the gate shut is to see the last watermarks.
        self.decided.gate.fetch_or(Gate::CLOSED, Ordering::Release);
    }

    pub(crate) fn toggle_policy_empty(&self) {
        // Release pairs with `gate`, as in `close`.
        self.decided.gate.fetch_add(Gate::EMPTY, Ordering::Release);
    }

    /// How a wait for `target` ends, if it is over.
    #[inline]
    pub(super) fn verdict(&self, target: Target) -> Option<Outcome> {
        // The gate first, so that a confirmation from before it changed still wins.
        let gate = self.gate();
        if self.get(target.lane.mark()) > target.beyond {
            Some(Outcome::Reached)
        } else if gate.is_closed() {
            Some(Outcome::Closed)
        } else if gate != target.gate || (gate.is_policy_empty() && target.lane.needs_policy()) {
            Some(Outcome::NotRequired)
        } else {
            None
        }
    }
}
