//! The numbers that waits are measured against, and the gate that ends waits early.

use std::ops::BitOr;
use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;

use super::outcome::Outcome;
use crate::level::{Level, Positions};
use crate::sync::{AtomicU8, AtomicU64, Ordering, Published};

/// A number that only grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mark {
    /// A watermark.
    Confirmed(Level),
    /// The latest version of the policy to be established.
    Established,
    WalEnd,
    /// How many events there have been that could make or break the quorum of some policy.
    QuorumEvents,
}

impl Mark {
    const ALL: [Self; 6] = [
        Self::Confirmed(Level::Write),
        Self::Confirmed(Level::Flush),
        Self::Confirmed(Level::Apply),
        Self::Established,
        Self::WalEnd,
        Self::QuorumEvents,
    ];

    /// Its place in [`Self::ALL`].
    #[inline]
    const fn index(self) -> usize {
        match self {
            Self::Confirmed(level) => level as usize,
            Self::Established => 3,
            Self::WalEnd => 4,
            Self::QuorumEvents => 5,
        }
    }
}

/// The marks that a call has raised. Their waiters are that call's to release.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(crate) struct MarkSet(u8);

impl MarkSet {
    pub(crate) const NONE: Self = Self(0);
    const WATERMARKS: Self = Self(0b111);

    #[inline]
    fn only_if(self, is_raised: bool) -> Self {
        if is_raised { self } else { Self::NONE }
    }

    /// A bit for each [`Subject`] that is measured against one of these marks, by its index.
    #[inline]
    pub(super) fn subjects(self) -> usize {
        usize::from(self.0 & Self::WATERMARKS.0) | (usize::from(self.0) << Level::ALL.len())
    }
}

impl From<Mark> for MarkSet {
    #[inline]
    fn from(mark: Mark) -> Self {
        Self(1 << mark.index())
    }
}

impl BitOr for MarkSet {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// What a wait is for. Commits are kept apart, so that the status reports on them alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Subject {
    Commit(Level),
    Watch(Mark),
}

impl Subject {
    pub(super) const COUNT: usize = Level::ALL.len() + Mark::ALL.len();

    #[inline]
    pub(super) const fn index(self) -> usize {
        match self {
            Self::Commit(level) => level as usize,
            Self::Watch(mark) => Level::ALL.len() + mark.index(),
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

/// The two conditions under which a wait ends without its position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Gate {
    pub(crate) is_closed: bool,
    pub(crate) is_policy_empty: bool,
}

impl Gate {
    fn to_bits(self) -> u8 {
        u8::from(self.is_closed) | u8::from(self.is_policy_empty) << 1
    }

    #[inline]
    fn from_bits(bits: u8) -> Self {
        Self { is_closed: bits & 1 != 0, is_policy_empty: bits & 2 != 0 }
    }
}

/// The time between two changes of the gate. Each wait belongs to one, and is over when that ends.
///
/// A wait may be looked at long after. If the policy was emptied and set again meanwhile, the marks
/// as they are then would confirm a wait that had already ended as not required.
#[derive(Debug, Default)]
pub(crate) struct Era(OnceLock<Ending>);

impl Era {
    /// How a wait of this era ended. The era must no longer be current.
    #[cold]
    pub(super) fn outcome(&self, subject: Subject, beyond: u64) -> Outcome {
        let ending = self.0.get().expect("an era is given its ending before it is replaced");
        if ending.marks[subject.mark().index()] > beyond {
            Outcome::Reached
        } else {
            ending.outcome
        }
    }
}

#[derive(Debug)]
struct Ending {
    marks: [u64; Mark::ALL.len()],
    /// How the waits ended that those marks had not reached.
    outcome: Outcome,
}

/// The watermarks and the end of WAL change with every commit. Each has a cache line to itself, so
/// that writing it does not slow down the readers of the other fields.
#[derive(Debug)]
pub(crate) struct Marks {
    watermarks: CachePadded<Watermarks>,
    wal_end: CachePadded<AtomicU64>,
    established: AtomicU64,
    quorum_events: AtomicU64,
    gate: AtomicU8,
    era: Published<Era>,
}

/// A watermark is the higher of its own cell and `all_levels`. So a decision that is the same at every
/// level takes one atomic write, not three.
#[derive(Debug)]
struct Watermarks {
    by_level: [AtomicU64; 3],
    all_levels: AtomicU64,
}

impl Marks {
    pub(crate) fn new(is_policy_empty: bool, wal_end: u64) -> Self {
        let by_level = std::array::from_fn(|_| AtomicU64::new(0));
        Self {
            watermarks: CachePadded::new(Watermarks { by_level, all_levels: AtomicU64::new(0) }),
            wal_end: CachePadded::new(AtomicU64::new(wal_end)),
            established: AtomicU64::new(0),
            quorum_events: AtomicU64::new(0),
            gate: AtomicU8::new(Gate { is_closed: false, is_policy_empty }.to_bits()),
            era: Published::new(Arc::default()),
        }
    }

    #[inline]
    pub(crate) fn get(&self, mark: Mark) -> u64 {
        let Watermarks { by_level, all_levels } = &*self.watermarks;
        match mark {
            Mark::Confirmed(level) => load(&by_level[level as usize]).max(load(all_levels)),
            Mark::Established => load(&self.established),
            Mark::WalEnd => load(&self.wal_end),
            Mark::QuorumEvents => load(&self.quorum_events),
        }
    }

    #[inline]
    pub(crate) fn watermarks(&self) -> Positions {
        let all_levels = load(&self.watermarks.all_levels);
        Positions::from_fn(|l| load(&self.watermarks.by_level[l as usize]).max(all_levels).into())
    }

    #[inline(always)]
    pub(crate) fn raise_watermarks(&self, decision: Positions) -> MarkSet {
        let [write, flush, apply] = Level::ALL.map(|level| decision.get(level).get());
        if write == flush && flush == apply {
            return MarkSet::WATERMARKS.only_if(raise(&self.watermarks.all_levels, flush));
        }
        let all_levels = load(&self.watermarks.all_levels);
        let raise_level = |level: Level, to| {
            let is_raised = to > all_levels && raise(&self.watermarks.by_level[level as usize], to);
            MarkSet::from(Mark::Confirmed(level)).only_if(is_raised)
        };
        raise_level(Level::Write, write)
            | raise_level(Level::Flush, flush)
            | raise_level(Level::Apply, apply)
    }

    pub(crate) fn raise_established(&self, version: u64) -> MarkSet {
        MarkSet::from(Mark::Established).only_if(raise(&self.established, version))
    }

    /// Counts a change that may affect the quorum. The caller must have stored the change first.
    pub(crate) fn count_quorum_event(&self) -> MarkSet {
        // Relaxed: the event is stored under a mutex that a feed takes after reading the count. If
        // the feed takes it first, it cannot have read this count.
        self.quorum_events.fetch_add(1, Ordering::Relaxed);
        Mark::QuorumEvents.into()
    }

    #[inline]
    pub(crate) fn raise_wal_end(&self, to: u64) -> MarkSet {
        MarkSet::from(Mark::WalEnd).only_if(raise(&self.wal_end, to))
    }

    /// Reads the end of WAL such that whoever sees a later one also sees all that we did before.
    pub(crate) fn latest_wal_end(&self) -> u64 {
        // A write, so that the next `raise` has something to acquire.
        self.wal_end.fetch_add(0, Ordering::AcqRel)
    }

    #[inline]
    pub(crate) fn gate(&self) -> Gate {
        // Acquire pairs with `set_gate`: to see the gate shut is to see the last watermarks.
        Gate::from_bits(self.gate.load(Ordering::Acquire))
    }

    /// Changes the gate and ends the era. Calls must not overlap, and each must be followed by
    /// [`Queue::release_ended_eras`](super::Queue::release_ended_eras).
    pub(crate) fn set_gate(&self, gate: Gate) {
        // Release pairs with `gate`.
        self.gate.store(gate.to_bits(), Ordering::Release);
        let outcome = if gate.is_closed { Outcome::Closed } else { Outcome::NotRequired };
        self.era()
            .0
            .get_or_init(|| Ending { marks: Mark::ALL.map(|mark| self.get(mark)), outcome });
        self.era.replace(Arc::default());
    }

    pub(crate) fn era(&self) -> Arc<Era> {
        self.era.load()
    }

    #[inline]
    pub(crate) fn is_current(&self, era: &Arc<Era>) -> bool {
        self.era.is_current(era)
    }

    /// How a wait that started now would end, if it would end at once.
    ///
    /// The mark must get *beyond* a position. Unlike "reach", that can be asked of the highest too.
    #[inline(always)]
    pub(super) fn verdict_now(&self, subject: Subject, beyond: u64) -> Option<Outcome> {
        // The gate first, so that a confirmation from before it changed still wins.
        let gate = self.gate();
        if self.get(subject.mark()) > beyond {
            Some(Outcome::Reached)
        } else if gate.is_closed {
            Some(Outcome::Closed)
        } else {
            (gate.is_policy_empty && subject.needs_policy()).then_some(Outcome::NotRequired)
        }
    }

    /// How a wait that started in `era` ends, if it is over.
    #[inline(always)]
    pub(super) fn verdict(&self, era: &Arc<Era>, subject: Subject, beyond: u64) -> Option<Outcome> {
        let verdict = self.verdict_now(subject, beyond);
        // The era last: if it has not ended yet, those marks were its own.
        if self.is_current(era) { verdict } else { Some(era.outcome(subject, beyond)) }
    }
}

#[inline]
fn load(cell: &AtomicU64) -> u64 {
    // Acquire pairs with `raise`.
    cell.load(Ordering::Acquire)
}

/// Returns whether this call raised it, in which case it made an atomic read-modify-write.
#[inline]
fn raise(cell: &AtomicU64, to: u64) -> bool {
    // Release pairs with `load`. Acquire pairs with `latest_wal_end`.
    load(cell) < to && cell.fetch_max(to, Ordering::AcqRel) < to
}
