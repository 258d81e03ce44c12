//! The waiters of one lane, in order of position. Only the holder of the draining role sees it.

use std::cmp::Ordering;
use std::collections::{BinaryHeap, VecDeque};

use super::node::Entry;

/// Room that a line keeps however idle it is.
const SPARE_ROOM: usize = 1024;

/// Commits mostly arrive in the order of their positions, which a deque serves in constant time.
/// Only the stragglers pay for a heap.
#[derive(Debug, Default)]
pub(super) struct Line {
    in_order: VecDeque<Waiter>,
    stragglers: BinaryHeap<Waiter>,
    /// Arrivals since the line last filled a quarter of its room.
    roomy_arrivals: usize,
}

/// The target is repeated here so that sorting touches no node.
#[derive(Debug)]
struct Waiter {
    beyond: u64,
    entry: Entry,
}

impl Line {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.in_order.len() + self.stragglers.len()
    }

    #[inline]
    pub(super) fn push(&mut self, entry: Entry) {
        let beyond = entry.target().beyond;
        let waiter = Waiter { beyond, entry };
        match self.in_order.back() {
            Some(last) if last.beyond > beyond => self.stragglers.push(waiter),
            _ => self.in_order.push_back(waiter),
        }
        self.trim();
    }

    /// Gives back the room that a burst took, once as many waiters again have done without it.
    /// Sooner, and a load that comes in waves would allocate on every wave.
    #[inline]
    fn trim(&mut self) {
        let room = self.in_order.capacity() + self.stragglers.capacity();
        if room <= 2 * SPARE_ROOM || self.len() > room / 4 {
            self.roomy_arrivals = 0;
        } else if self.roomy_arrivals < room {
            self.roomy_arrivals += 1;
        } else {
            self.shrink();
        }
    }

    #[cold]
    fn shrink(&mut self) {
        let (in_order, stragglers) = (self.in_order.len(), self.stragglers.len());
        self.in_order.shrink_to(SPARE_ROOM.max(2 * in_order));
        self.stragglers.shrink_to(SPARE_ROOM.max(2 * stragglers));
        self.roomy_arrivals = 0;
    }

    #[inline]
    fn first(&self) -> Option<&Waiter> {
        self.in_order.front().max(self.stragglers.peek())
    }

    #[inline]
    pub(super) fn lowest(&self) -> Option<u64> {
        self.first().map(|waiter| waiter.beyond)
    }

    /// Takes the lowest waiter, if `mark` has passed it or its wait is already over.
    #[inline]
    pub(super) fn pop_finished(&mut self, mark: u64) -> Option<Entry> {
        let first = self.first()?;
        if first.beyond >= mark && first.entry.outcome().is_none() {
            return None;
        }
        let waiter = if self.in_order.front() > self.stragglers.peek() {
            self.in_order.pop_front()
        } else {
            self.stragglers.pop()
        };
        waiter.map(|waiter| waiter.entry)
    }

    /// Frees the waiters whose waits are over.
    pub(super) fn sweep(&mut self) {
        let pending = |waiter: &Waiter| waiter.entry.outcome().is_none();
        self.in_order.retain(pending);
        self.stragglers.retain(pending);
        self.shrink();
    }

    pub(super) fn into_entries(self) -> impl Iterator<Item = Entry> {
        let waiters = self.in_order.into_iter().chain(self.stragglers);
        waiters.map(|waiter| waiter.entry)
    }
}

/// The lowest position is the greatest, which puts it on top of the heap and above `None`.
impl Ord for Waiter {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        other.beyond.cmp(&self.beyond)
    }
}

impl PartialOrd for Waiter {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Waiter {
    fn eq(&self, other: &Self) -> bool {
        self.beyond == other.beyond
    }
}

impl Eq for Waiter {}
