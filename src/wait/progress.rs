//! The counters that waits are measured against, and the flags that end waits early.
//!
//! Counters are raised with an atomic maximum, so racing decisions may arrive in any order. A wait
//! succeeds once its counter is beyond its position. It fails if the coordinator is closed, or its
//! policy is empty, before that.
//!
//! Each change of those two [`Flags`] ends a [`Generation`], which records the counters of that
//! moment. A wait is judged by the generation in which it began, however late anybody looks at it.
//!
//! A host that sends WAL before syncing it has a *cap*: the position up to which it has synced. An
//! empty policy ends no commit's wait beyond the cap. Such a wait outlives its generation, and is
//! judged by the current counters and flags.
//!
//! # Invariants
//!
//! - No counter ever falls.
//! - Readers take the flags before the counter. So a confirmation that came before `close` wins.
//! - A generation's ending is recorded before the generation is replaced.

use std::ops::BitOr;
use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;

use super::outcome::Outcome;
use crate::level::{Level, Positions};
use crate::sync::{AtomicU8, AtomicU64, Ordering, Published};

const NO_CAP: u64 = u64::MAX;

/// A number that only grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Counter {
    /// A watermark.
    Watermark(Level),
    /// The latest version of the policy to be established.
    Established,
    WalEnd,
    /// How many events there have been that could make or break the quorum of some policy.
    QuorumEvents,
    /// Those events, and the replies that came while the policy listed a logical consumer.
    VoteEvents,
    /// The end of WAL, as far as the primary has synced it.
    DurableEnd,
}

impl Counter {
    const ALL: [Self; 8] = [
        Self::Watermark(Level::Write),
        Self::Watermark(Level::Flush),
        Self::Watermark(Level::Apply),
        Self::Established,
        Self::WalEnd,
        Self::QuorumEvents,
        Self::VoteEvents,
        Self::DurableEnd,
    ];

    /// Its index in [`Self::ALL`].
    #[inline]
    const fn index(self) -> usize {
        match self {
            Self::Watermark(level) => level as usize,
            Self::Established => 3,
            Self::WalEnd => 4,
            Self::QuorumEvents => 5,
            Self::VoteEvents => 6,
            Self::DurableEnd => 7,
        }
    }
}

/// The set of counters that a call has raised. That call must pass it to
/// [`WaitQueues::release`](super::WaitQueues::release), or their waiters sleep on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(crate) struct Raised(u8);

impl Raised {
    pub(crate) const NONE: Self = Self(0);
    const WATERMARKS: Self = Self(0b111);

    #[inline]
    fn only_if(self, is_raised: bool) -> Self {
        if is_raised { self } else { Self::NONE }
    }

    /// A bit for each [`WaitKind`] that waits on one of these counters, by its index.
    #[inline]
    pub(super) fn wait_kinds(self) -> usize {
        usize::from(self.0 & Self::WATERMARKS.0) | (usize::from(self.0) << Level::ALL.len())
    }
}

impl From<Counter> for Raised {
    #[inline]
    fn from(counter: Counter) -> Self {
        Self(1 << counter.index())
    }
}

impl BitOr for Raised {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// What a wait is for. Commits have queues of their own, so that the status counts only them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaitKind {
    Commit(Level),
    /// A feed, or a wait for the policy to be established.
    Watch(Counter),
}

impl WaitKind {
    pub(super) const COUNT: usize = Level::ALL.len() + Counter::ALL.len();

    #[inline]
    pub(super) const fn index(self) -> usize {
        match self {
            Self::Commit(level) => level as usize,
            Self::Watch(counter) => Level::ALL.len() + counter.index(),
        }
    }

    #[inline]
    pub(crate) fn counter(self) -> Counter {
        match self {
            Self::Commit(level) => Counter::Watermark(level),
            Self::Watch(counter) => counter,
        }
    }
}

/// The two conditions under which a wait ends without its position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Flags {
    pub(crate) is_closed: bool,
    pub(crate) is_policy_empty: bool,
}

impl Flags {
    fn to_bits(self) -> u8 {
        u8::from(self.is_closed) | u8::from(self.is_policy_empty) << 1
    }

    #[inline]
    fn from_bits(bits: u8) -> Self {
        Self { is_closed: bits & 1 != 0, is_policy_empty: bits & 2 != 0 }
    }
}

/// The time between two changes of the [`Flags`]. Each wait belongs to one, and is over when that
/// ends.
///
/// Say a commit waits for 100, and the policy is emptied, set again, and confirms 100, all before
/// the commit's task is polled. The commit ended as not required, and that is what its canceller
/// may have been told. Its generation keeps the current watermark from giving another answer.
#[derive(Debug, Default)]
pub(crate) struct Generation(OnceLock<Box<Ending>>);

impl Generation {
    /// How a wait of this generation ended, unless it has outlived that. The generation must no
    /// longer be current.
    #[cold]
    fn outcome(&self, kind: WaitKind, beyond: u64) -> Option<Outcome> {
        let ending = self.0.get().expect("a generation is given its ending before it is replaced");
        if ending.counters[kind.counter().index()] > beyond {
            Some(Outcome::Reached)
        } else {
            let is_held = matches!(kind, WaitKind::Commit(_)) && ending.cap <= beyond;
            Some(ending.outcome).filter(|&outcome| outcome == Outcome::Closed || !is_held)
        }
    }
}

#[derive(Debug)]
struct Ending {
    counters: [u64; Counter::ALL.len()],
    cap: u64,
    /// The outcome of the waits that those counters had not reached.
    outcome: Outcome,
}

/// The watermarks and the end of WAL change with every commit. Each has a cache line to itself, so
/// that writing it does not slow down the readers of the other fields.
#[derive(Debug)]
pub(crate) struct Progress {
    watermarks: CachePadded<Watermarks>,
    wal_end: CachePadded<AtomicU64>,
    cap: AtomicU64,
    established: AtomicU64,
    quorum_events: AtomicU64,
    watched_replies: AtomicU64,
    flags: AtomicU8,
    generation: Published<Generation>,
}

/// A watermark is the higher of its own cell and `all_levels`. So a decision that is the same at
/// every level takes one atomic write, not three.
#[derive(Debug)]
struct Watermarks {
    by_level: [AtomicU64; 3],
    all_levels: AtomicU64,
}

impl Progress {
    pub(crate) fn new(flags: Flags, wal_end: u64) -> Self {
        let by_level = std::array::from_fn(|_| AtomicU64::new(0));
        Self {
            watermarks: CachePadded::new(Watermarks { by_level, all_levels: AtomicU64::new(0) }),
            wal_end: CachePadded::new(AtomicU64::new(wal_end)),
            cap: AtomicU64::new(NO_CAP),
            established: AtomicU64::new(0),
            quorum_events: AtomicU64::new(0),
            watched_replies: AtomicU64::new(0),
            flags: AtomicU8::new(flags.to_bits()),
            generation: Published::new(Arc::default()),
        }
    }

    #[inline]
    pub(crate) fn get(&self, counter: Counter) -> u64 {
        let Watermarks { by_level, all_levels } = &*self.watermarks;
        match counter {
            Counter::Watermark(level) => load(&by_level[level as usize]).max(load(all_levels)),
            Counter::Established => load(&self.established),
            Counter::WalEnd => load(&self.wal_end),
            // In this order, since the cap is set before any WAL is published that it must hold back.
            Counter::DurableEnd => load(&self.wal_end).min(load(&self.cap)),
            Counter::QuorumEvents => load(&self.quorum_events),
            Counter::VoteEvents => load(&self.quorum_events) + load(&self.watched_replies),
        }
    }

    #[inline]
    pub(crate) fn watermarks(&self) -> Positions {
        let all_levels = load(&self.watermarks.all_levels);
        Positions::from_fn(|l| load(&self.watermarks.by_level[l as usize]).max(all_levels).into())
    }

    #[inline(always)]
    pub(crate) fn raise_watermarks(&self, decision: Positions) -> Raised {
        let cap = load(&self.cap);
        let [write, flush, apply] = Level::ALL.map(|level| decision.get(level).get().min(cap));
        if write == flush && flush == apply {
            return Raised::WATERMARKS.only_if(raise(&self.watermarks.all_levels, flush));
        }
        let all_levels = load(&self.watermarks.all_levels);
        let raise_level = |level: Level, to| {
            let is_raised = to > all_levels && raise(&self.watermarks.by_level[level as usize], to);
            Raised::from(Counter::Watermark(level)).only_if(is_raised)
        };
        raise_level(Level::Write, write)
            | raise_level(Level::Flush, flush)
            | raise_level(Level::Apply, apply)
    }

    pub(crate) fn raise_established(&self, version: u64) -> Raised {
        Raised::from(Counter::Established).only_if(raise(&self.established, version))
    }

    /// Counts a change that may affect the quorum. The caller must have stored the change first.
    pub(crate) fn count_quorum_event(&self) -> Raised {
        // Relaxed: the event is stored under a mutex that a feed takes after reading the count. If
        // the feed takes it first, it cannot have read this count.
        self.quorum_events.fetch_add(1, Ordering::Relaxed);
        Raised::from(Counter::QuorumEvents) | Counter::VoteEvents.into()
    }

    /// Counts a reply that a logical consumer's sender waits for. It must have been stored first.
    pub(crate) fn count_watched_reply(&self) -> Raised {
        // Relaxed: as in `count_quorum_event`.
        self.watched_replies.fetch_add(1, Ordering::Relaxed);
        Counter::VoteEvents.into()
    }

    #[inline]
    pub(crate) fn raise_wal_end(&self, to: u64) -> Raised {
        (Raised::from(Counter::WalEnd) | Counter::DurableEnd.into())
            .only_if(raise(&self.wal_end, to))
    }

    /// Sets the cap at the end of WAL, unless there is one.
    pub(crate) fn begin_cap(&self) {
        // Relaxed: publishing later WAL releases this, to `load`.
        let _ = self.cap.compare_exchange(
            NO_CAP,
            load(&self.wal_end),
            Ordering::Relaxed,
            Ordering::Relaxed,
        );
    }

    pub(crate) fn is_capped_below(&self, position: u64) -> bool {
        load(&self.cap) < position
    }

    /// The end of WAL must have got to `to`. If the cap rose, the caller must decide again.
    pub(crate) fn raise_cap(&self, to: u64) -> Option<Raised> {
        // Under an empty policy, commits wait for the cap.
        raise(&self.cap, to).then(|| Raised::from(Counter::DurableEnd) | Raised::WATERMARKS)
    }

    /// A wait of `kind` that belongs to the current generation is over if this is beyond its value.
    #[inline]
    pub(super) fn due(&self, kind: WaitKind) -> u64 {
        let is_waived = matches!(kind, WaitKind::Commit(_)) && self.flags().is_policy_empty;
        self.get(kind.counter()).max(if is_waived { load(&self.cap) } else { 0 })
    }

    /// Reads the end of WAL, so that a thread that reads a later end also sees our earlier writes.
    pub(crate) fn latest_wal_end(&self) -> u64 {
        // Adding zero makes this a release, which the next `raise` acquires. A plain load would
        // not.
        self.wal_end.fetch_add(0, Ordering::AcqRel)
    }

    #[inline]
    pub(crate) fn flags(&self) -> Flags {
        // Acquire pairs with `set_flags`: a thread that sees a flag also sees the watermarks from
        // before it.
        Flags::from_bits(self.flags.load(Ordering::Acquire))
    }

    /// Changes the flags and ends the generation. Calls must not overlap, and each must be followed
    /// by [`WaitQueues::release_ended_generations`](super::WaitQueues::release_ended_generations).
    pub(crate) fn set_flags(&self, flags: Flags) {
        // Release pairs with `flags`.
        self.flags.store(flags.to_bits(), Ordering::Release);
        let outcome = if flags.is_closed { Outcome::Closed } else { Outcome::NotRequired };
        self.generation().0.get_or_init(|| {
            let (counters, cap) = (Counter::ALL.map(|counter| self.get(counter)), load(&self.cap));
            Box::new(Ending { counters, cap, outcome })
        });
        self.generation.replace(Arc::default());
    }

    pub(crate) fn generation(&self) -> Arc<Generation> {
        self.generation.load()
    }

    #[inline]
    pub(crate) fn is_current(&self, generation: &Arc<Generation>) -> bool {
        self.generation.is_current(generation)
    }

    /// The outcome of a wait that starts now, or `None` if it has to be queued.
    ///
    /// Waits are for the counter to get *beyond* a value, so a commit at 100 gives 99. That lets a
    /// feed ask for anything after its last value, even if that was `u64::MAX`.
    #[inline]
    pub(super) fn outcome_now(&self, kind: WaitKind, beyond: u64) -> Option<Outcome> {
        // Read the flags first, so that a confirmation from before they changed still wins.
        let flags = self.flags();
        if self.get(kind.counter()) > beyond {
            Some(Outcome::Reached)
        } else if flags.is_closed {
            Some(Outcome::Closed)
        } else {
            (flags.is_policy_empty && self.is_waived(kind, beyond)).then_some(Outcome::NotRequired)
        }
    }

    /// Whether an empty policy ends such a wait. The other kinds are queued even then, and end when
    /// the flags next change.
    fn is_waived(&self, kind: WaitKind, beyond: u64) -> bool {
        match kind {
            // The flags are read again: WAL that was synced after a policy was set needs its standbys.
            WaitKind::Commit(_) => load(&self.cap) > beyond && self.flags().is_policy_empty,
            WaitKind::Watch(counter) => counter == Counter::Established,
        }
    }

    /// The outcome of a wait that started in `generation`, or `None` if it is still pending.
    #[inline]
    pub(super) fn outcome(
        &self,
        generation: &Arc<Generation>,
        kind: WaitKind,
        beyond: u64,
    ) -> Option<Outcome> {
        let outcome = self.outcome_now(kind, beyond);
        // Check the generation last. If it is still current, the counter that we read belongs to
        // it.
        if self.is_current(generation) {
            outcome
        } else {
            generation.outcome(kind, beyond).or_else(|| self.outcome_now(kind, beyond))
        }
    }
}

#[inline]
fn load(cell: &AtomicU64) -> u64 {
    // Acquire pairs with `raise`.
    cell.load(Ordering::Acquire)
}

/// Raises `cell` to `to`. Returns whether it rose, in which case this call made an atomic
/// read-modify-write.
#[inline]
fn raise(cell: &AtomicU64, to: u64) -> bool {
    // Release pairs with `load`. Acquire pairs with `latest_wal_end`.
    load(cell) < to && cell.fetch_max(to, Ordering::AcqRel) < to
}
