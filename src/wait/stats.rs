//! Counts commits' waits for the status.
//!
//! No outcome or wake-up depends on these, so every access is Relaxed, and loom is not shown them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::outcome::Outcome;
use crate::lsn::Lsn;

/// Counts of the waits at one level. They are not read atomically, so under load they may disagree
/// slightly.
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

    /// The waits that were queued, and then confirmed. A wait that is already confirmed when it
    /// starts is not counted, since counting would cost many times as much as the wait itself.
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

impl WaitCounts {
    fn add(&mut self, outcome: Outcome, count: u64) {
        *match outcome {
            Outcome::Reached => &mut self.confirmed,
            Outcome::NotRequired => &mut self.not_required,
            Outcome::Closed => &mut self.closed,
            Outcome::TimedOut => &mut self.timed_out,
            Outcome::Cancelled => &mut self.cancelled,
        } += count;
    }
}

/// The waits of one level that were never queued.
#[derive(Debug, Default)]
pub(super) struct EndedAtOnce {
    not_required: AtomicU64,
    closed: AtomicU64,
}

impl EndedAtOnce {
    pub(super) fn count(&self, outcome: Outcome) {
        match outcome {
            Outcome::NotRequired => _ = self.not_required.fetch_add(1, Relaxed),
            Outcome::Closed => _ = self.closed.fetch_add(1, Relaxed),
            _ => {}
        }
    }

    pub(super) fn read(&self) -> WaitCounts {
        let (not_required, closed) = (self.not_required.load(Relaxed), self.closed.load(Relaxed));
        WaitCounts { not_required, closed, ..WaitCounts::default() }
    }
}

/// Every cell that is claimed is counted once as received, and once as ended or unused. The
/// difference is the number of pending waits.
#[derive(Debug, Default)]
pub(super) struct ShardStats {
    // Only the combiner writes these three, so they need no atomic addition.
    received: AtomicU64,
    /// The lowest position that is waited for, or zero if there are no waits.
    oldest: AtomicU64,
    ended_by_pass: ByOutcome,

    ended_by_waiter: ByOutcome,
    unused: AtomicU64,
}

#[derive(Debug, Default)]
struct ByOutcome([AtomicU64; Outcome::COUNT]);

impl ByOutcome {
    #[inline]
    fn of(&self, outcome: Outcome) -> &AtomicU64 {
        &self.0[outcome as usize - 1]
    }
}

#[inline]
fn add_alone(count: &AtomicU64, more: u64) {
    count.store(count.load(Relaxed) + more, Relaxed);
}

impl ShardStats {
    #[inline]
    pub(super) fn received(&self, cells: usize) {
        add_alone(&self.received, cells as u64);
    }

    #[inline]
    pub(super) fn set_oldest(&self, beyond: Option<u64>) {
        self.oldest.store(beyond.map_or(0, |lsn| lsn.saturating_add(1)), Relaxed);
    }

    #[inline]
    pub(super) fn ended_by_pass(&self, outcome: Outcome) {
        add_alone(self.ended_by_pass.of(outcome), 1);
    }

    /// Counts a wait that its owner or a canceller ended. Returns the new count for that outcome.
    pub(super) fn ended_by_waiter(&self, outcome: Outcome) -> u64 {
        self.ended_by_waiter.of(outcome).fetch_add(1, Relaxed) + 1
    }

    #[cold]
    pub(super) fn left_unused(&self) {
        self.unused.fetch_add(1, Relaxed);
    }

    /// How many waits have ever been given up.
    #[inline]
    pub(super) fn abandoned(&self) -> u64 {
        let count = |outcome| self.ended_by_waiter.of(outcome).load(Relaxed);
        count(Outcome::TimedOut) + count(Outcome::Cancelled)
    }

    pub(super) fn add_to(&self, counts: &mut WaitCounts) {
        let mut gone = self.unused.load(Relaxed);
        for outcome in (1..).map_while(Outcome::from_bits) {
            let tables = [&self.ended_by_pass, &self.ended_by_waiter];
            let ended = tables.iter().map(|table| table.of(outcome).load(Relaxed)).sum();
            counts.add(outcome, ended);
            gone += ended;
        }
        counts.waiting += self.received.load(Relaxed).saturating_sub(gone);
        let oldest = Some(Lsn::new(self.oldest.load(Relaxed))).filter(|&lsn| lsn != Lsn::ZERO);
        counts.oldest = counts.oldest.into_iter().chain(oldest).min();
    }
}
