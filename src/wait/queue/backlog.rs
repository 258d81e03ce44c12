//! The pending waits of one shard, sorted by position. Only the combiner touches it.

use std::cmp::Ordering;
use std::collections::{BinaryHeap, VecDeque};

/// The capacity that a backlog keeps even when it is idle.
const SPARE_ROOM: usize = 256;
/// The capacity that it keeps after a burst, in case another follows.
const BURST_ROOM: usize = 16_384;

/// Commits mostly arrive in the order of their positions, which a deque serves in O(1). Only the
/// stragglers pay O(log n) for a heap.
pub(crate) struct Backlog<T> {
    in_order: VecDeque<Item<T>>,
    stragglers: BinaryHeap<Item<T>>,
    /// Waits whose generation may have ended. Each is checked again, whatever its position.
    unsorted: Vec<Item<T>>,
    /// How many waits have arrived since a quarter of the capacity was last in use.
    arrivals: usize,
    /// How many waits had ever been given up at the last pass.
    abandoned_seen: u64,
    /// Of the waits that were ever given up, how many are known to be gone.
    abandoned_freed: u64,
    /// How many drains have begun. A thread that finds a new number knows that another has taken
    /// over.
    pub(crate) drains: u64,
}

/// The position is repeated here so that sorting touches no wait's cell.
struct Item<T> {
    beyond: u64,
    entry: T,
}

impl<T> Backlog<T> {
    pub(crate) fn new() -> Self {
        Self {
            in_order: VecDeque::new(),
            stragglers: BinaryHeap::new(),
            unsorted: Vec::new(),
            arrivals: 0,
            abandoned_seen: 0,
            abandoned_freed: 0,
            drains: 0,
        }
    }

    #[inline]
    fn len(&self) -> usize {
        self.in_order.len() + self.stragglers.len()
    }

    #[inline]
    pub(crate) fn push(&mut self, beyond: u64, entry: T) {
        let item = Item { beyond, entry };
        match self.in_order.back() {
            Some(last) if last.beyond > beyond => self.stragglers.push(item),
            _ => self.in_order.push_back(item),
        }
        self.arrivals += 1;
    }

    #[cold]
    fn shrink(&mut self, room: usize) {
        let (in_order, stragglers) = (self.in_order.len(), self.stragglers.len());
        self.in_order.shrink_to(room.max(2 * in_order));
        self.stragglers.shrink_to(room.max(2 * stragglers));
        self.arrivals = 0;
    }

    #[inline]
    fn first(&self) -> Option<&Item<T>> {
        self.in_order.front().max(self.stragglers.peek())
    }

    #[inline]
    pub(crate) fn lowest(&self) -> Option<u64> {
        self.first().map(|item| item.beyond)
    }

    /// Takes an unsorted wait, or else the lowest if `should_go` says so.
    #[inline]
    pub(crate) fn pop_if(&mut self, should_go: impl FnOnce(u64, &T) -> bool) -> Option<T> {
        if !self.unsorted.is_empty() {
            return self.pop_unsorted();
        }
        let is_straggler_first = self.stragglers.peek() > self.in_order.front();
        let first =
            if is_straggler_first { self.stragglers.peek() } else { self.in_order.front() }?;
        if !should_go(first.beyond, &first.entry) {
            return None;
        }
        let item =
            if is_straggler_first { self.stragglers.pop() } else { self.in_order.pop_front() };
        item.map(|item| item.entry)
    }

    #[cold]
    fn pop_unsorted(&mut self) -> Option<T> {
        let item = self.unsorted.pop()?;
        if self.unsorted.is_empty() {
            self.unsorted = Vec::new();
        }
        Some(item.entry)
    }

    /// Makes [`Self::pop_if`] yield every wait that is here now, whatever its position.
    #[cold]
    pub(crate) fn unsort(&mut self) {
        self.unsorted.extend(std::mem::take(&mut self.stragglers));
        self.unsorted.extend(std::mem::take(&mut self.in_order).into_iter().rev());
    }

    /// Frees spare capacity, and waits that were given up. `abandoned` is how many ever were, and
    /// `keep` returns a wait unless it is over.
    #[inline]
    pub(crate) fn tidy(&mut self, abandoned: u64, keep: impl FnMut(T) -> Option<T>) {
        // After a burst, shrink once as many waits as the capacity have passed without needing it.
        // Shrinking sooner would make a load that comes in waves allocate on every wave. But shrink
        // at once after waits were given up, since no more may ever come.
        let room = self.in_order.capacity() + self.stragglers.capacity();
        if room <= 2 * SPARE_ROOM || self.len() > room / 4 {
            self.arrivals = 0;
        } else if self.arrivals >= room || abandoned != self.abandoned_seen {
            self.shrink(SPARE_ROOM);
        } else if room > 2 * BURST_ROOM {
            self.shrink(BURST_ROOM);
        }
        self.abandoned_seen = abandoned;
        // Sweep only when half may be dead, so that the cost is amortised O(1) for each wait that
        // was given up.
        if abandoned.saturating_sub(self.abandoned_freed) > self.len() as u64 / 2 {
            self.abandoned_freed = abandoned;
            self.sweep(keep);
        }
        // A wait that was given up just before a sweep, and received after it, is counted twice.
        self.abandoned_freed = self.abandoned_freed.min(abandoned);
    }

    #[inline]
    pub(crate) fn note_abandoned_freed(&mut self) {
        self.abandoned_freed += 1;
    }

    #[cold]
    fn sweep(&mut self, mut keep: impl FnMut(T) -> Option<T>) {
        let mut keep = |Item { beyond, entry }| Some(Item { beyond, entry: keep(entry)? });
        for _ in 0..self.in_order.len() {
            let kept = self.in_order.pop_front().and_then(&mut keep);
            self.in_order.extend(kept);
        }
        self.stragglers =
            std::mem::take(&mut self.stragglers).into_iter().filter_map(keep).collect();
        self.shrink(SPARE_ROOM);
    }
}

/// The lowest position is the greatest, which puts it on top of the heap and above `None`.
impl<T> Ord for Item<T> {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        other.beyond.cmp(&self.beyond)
    }
}

impl<T> PartialOrd for Item<T> {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> PartialEq for Item<T> {
    fn eq(&self, other: &Self) -> bool {
        self.beyond == other.beyond
    }
}

impl<T> Eq for Item<T> {}
