//! Counts commits' waits for the status listing.
//!
//! Nothing is decided from these, so every access is Relaxed, and loom is not shown them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::marks::Lane;
use super::outcome::Outcome;
use crate::level::Level;
use crate::lsn::Lsn;

/// The waits at one level. While waits come and go, the figures may be a moment apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct WaitCounts {
    waiting: u64,
    oldest: Option<Lsn>,
    confirmed: u64,
    not_required: u64,
    closed: u64,
    timed_out: u64,
    cancelled: u64,
}

impl WaitCounts {
    /// The waits that have not ended.
    pub fn waiting(&self) -> u64 {
        self.waiting
    }

    /// The lowest position that is being waited for.
    pub fn oldest(&self) -> Option<Lsn> {
        self.oldest
    }

    /// The waits that had to wait, and were then confirmed. One that is confirmed from the start
    /// is a single load, which counting would make many times dearer.
    pub fn confirmed(&self) -> u64 {
        self.confirmed
    }

    /// The waits that ended as [not required](super::Unconfirmed::NotRequired).
    pub fn not_required(&self) -> u64 {
        self.not_required
    }

    /// The waits that ended as [closed](super::Unconfirmed::Closed).
    pub fn closed(&self) -> u64 {
        self.closed
    }

    /// The waits that [timed out](super::Unconfirmed::TimedOut).
    pub fn timed_out(&self) -> u64 {
        self.timed_out
    }

    /// The waits that were [cancelled](super::Unconfirmed::Cancelled) or dropped.
    pub fn cancelled(&self) -> u64 {
        self.cancelled
    }
}

#[derive(Debug, Default)]
pub(super) struct Counters([LevelCounters; 3]);

#[derive(Debug, Default)]
struct LevelCounters {
    // Only the holder of the draining role writes these three, and needs no atomic addition.
    admitted: AtomicU64,
    /// Zero, which nobody waits for, if nobody waits.
    oldest: AtomicU64,
    ended_by_drain: ByOutcome,

    ended_by_waiter: ByOutcome,
    ended_at_once: ByOutcome,
}

#[derive(Debug, Default)]
struct ByOutcome([AtomicU64; Outcome::COUNT]);

impl ByOutcome {
    #[inline]
    fn of(&self, outcome: Outcome) -> &AtomicU64 {
        &self.0[outcome as usize - 1]
    }

    fn total(&self) -> u64 {
        self.0.iter().map(|count| count.load(Relaxed)).sum()
    }
}

#[inline]
fn increment_alone(count: &AtomicU64) {
    count.store(count.load(Relaxed) + 1, Relaxed);
}

impl Counters {
    #[inline]
    fn update(&self, lane: Lane, update: impl FnOnce(&LevelCounters)) {
        if let Lane::Commit(level) = lane {
            update(&self.0[level as usize]);
        }
    }

    #[inline]
    pub(super) fn admitted(&self, lane: Lane) {
        self.update(lane, |level| increment_alone(&level.admitted));
    }

    #[inline]
    pub(super) fn set_oldest(&self, lane: Lane, beyond: Option<u64>) {
        self.update(lane, |level| level.oldest.store(beyond.map_or(0, |lsn| lsn + 1), Relaxed));
    }

    #[inline]
    pub(super) fn ended_by_drain(&self, lane: Lane, outcome: Outcome) {
        self.update(lane, |level| increment_alone(level.ended_by_drain.of(outcome)));
    }

    pub(super) fn ended_by_waiter(&self, lane: Lane, outcome: Outcome) {
        self.update(lane, |level| {
            level.ended_by_waiter.of(outcome).fetch_add(1, Relaxed);
        });
    }

    pub(super) fn ended_at_once(&self, lane: Lane, outcome: Outcome) {
        self.update(lane, |level| {
            level.ended_at_once.of(outcome).fetch_add(1, Relaxed);
        });
    }

    pub(super) fn read(&self, level: Level) -> WaitCounts {
        let level = &self.0[level as usize];
        let (by_drain, by_waiter) = (&level.ended_by_drain, &level.ended_by_waiter);
        let ended = |outcome| {
            let tables = [by_drain, by_waiter, &level.ended_at_once];
            tables.iter().map(|by| by.of(outcome).load(Relaxed)).sum()
        };
        let (admitted, oldest) = (level.admitted.load(Relaxed), level.oldest.load(Relaxed));
        WaitCounts {
            waiting: admitted.saturating_sub(by_drain.total() + by_waiter.total()),
            oldest: (oldest != 0).then_some(Lsn::new(oldest)),
            confirmed: ended(Outcome::Reached),
            not_required: ended(Outcome::NotRequired),
            closed: ended(Outcome::Closed),
            timed_out: ended(Outcome::TimedOut),
            cancelled: ended(Outcome::Cancelled),
        }
    }
}
