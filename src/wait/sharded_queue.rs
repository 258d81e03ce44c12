//! The shards that hold the waits of one kind, and which of them a new wait goes to.
//!
//! A thread normally uses shard 0. It moves on in two cases:
//!
//! - Its shard is *congested*: the combiner has been left more work by another thread. The wait
//!   goes to the next shard that is not, so that the combiner's work is bounded.
//! - It has started 16 waits while the counter stood still. It then keeps a bulk shard of its own,
//!   so that other threads' commits are not woken behind its backlog.
//!
//! Shards are made on first use and never removed, and a release visits all of them. So any choice
//! of shard is correct. The choice only keeps threads from delaying each other.

use std::cell::Cell;
use std::sync::Arc;

use super::progress::WaitKind;
use super::shard::Shard;
use super::sizes::{BULK_WAITS, SHARDS};
use crate::sync::{AtomicUsize, OnceBox, Ordering, thread_local};

/// Shard 0 is for threads with few waits. They use shard 1 while shard 0 is congested.
const FIRST_BULK_SHARD: usize = 2;

/// The threads that a shard is meant for.
#[derive(Clone, Copy)]
pub(super) enum ShardKind {
    Ordinary,
    Bulk,
}

pub(super) struct ShardedQueue {
    first: OnceBox<Arc<Shard>>,
    /// Most queues never need more than the first shard.
    others: OnceBox<Others>,
}

struct Others {
    shards: [OnceBox<Arc<Shard>>; SHARDS - 1],
    /// No shard at or beyond this is in use.
    ///
    /// Relaxed: it is raised before a shard is set, which publishes it to all who claim cells
    /// there.
    len: AtomicUsize,
    /// How many threads have been given a shard. Relaxed: it only spreads them out.
    bulk_threads: AtomicUsize,
}

/// What this thread has lately done in one queue, to tell whether it starts waits in bulk.
#[derive(Clone, Copy)]
struct RecentWaits {
    /// The queue's address, which is only compared.
    queue: usize,
    counter: u64,
    /// How many waits the thread has started while the counter stood at that value.
    waits: usize,
    shard: usize,
}

thread_local! {
    /// One for each kind of wait, about the last coordinator that the thread used.
    static RECENT_WAITS: [Cell<RecentWaits>; WaitKind::COUNT] = const {
        [const { Cell::new(RecentWaits { queue: 0, counter: 0, waits: 0, shard: 0 }) }; WaitKind::COUNT]
    };
}

impl ShardedQueue {
    pub(super) fn new() -> Self {
        Self { first: OnceBox::new(), others: OnceBox::new() }
    }

    /// The shard for this thread's next wait. `counter` is the current value of what it waits on.
    #[inline(always)]
    pub(super) fn choose(
        &self,
        kind: WaitKind,
        counter: u64,
        new_shard: impl FnOnce() -> Arc<Shard>,
    ) -> &Arc<Shard> {
        let recent = RECENT_WAITS.with(|by_kind| by_kind[kind.index()].get());
        let usual = self.usual_shard(recent, kind, counter);
        match self.get(usual) {
            Some(shard) if !shard.is_congested() => shard,
            _ => self.find_or_make(usual, new_shard),
        }
    }

    #[inline]
    fn usual_shard(&self, last: RecentWaits, kind: WaitKind, counter: u64) -> usize {
        let queue = std::ptr::from_ref(self).addr();
        if last.queue == queue && last.shard != 0 {
            return last.shard;
        }
        let waits = if last.queue == queue && last.counter == counter { last.waits + 1 } else { 1 };
        let shard = if waits == BULK_WAITS { self.next_bulk_shard() } else { 0 };
        RECENT_WAITS.with(|by_kind| {
            by_kind[kind.index()].set(RecentWaits { queue, counter, waits, shard })
        });
        shard
    }

    #[cold]
    fn next_bulk_shard(&self) -> usize {
        let thread = self.others().bulk_threads.fetch_add(1, Ordering::Relaxed);
        FIRST_BULK_SHARD + thread % (SHARDS - FIRST_BULK_SHARD)
    }

    #[cold]
    fn find_or_make(&self, usual: usize, new_shard: impl FnOnce() -> Arc<Shard>) -> &Arc<Shard> {
        let is_clear = |&index: &usize| self.get(index).is_none_or(|shard| !shard.is_congested());
        let index = (usual..SHARDS).chain(FIRST_BULK_SHARD..usual).find(is_clear).unwrap_or(usual);
        let Some(among_others) = index.checked_sub(1) else {
            return self.first.get_or_init(new_shard);
        };
        let others = self.others();
        others.len.fetch_max(index, Ordering::Relaxed);
        others.shards[among_others].get_or_init(new_shard)
    }

    fn others(&self) -> &Others {
        self.others.get_or_init(|| Others {
            shards: std::array::from_fn(|_| OnceBox::new()),
            len: AtomicUsize::new(0),
            bulk_threads: AtomicUsize::new(0),
        })
    }

    #[inline]
    fn get(&self, index: usize) -> Option<&Arc<Shard>> {
        match index.checked_sub(1) {
            None => self.first.get(),
            Some(among_others) => self.others.get()?.shards[among_others].get(),
        }
    }

    /// Visits every shard that exists, those of ordinary threads first.
    #[inline]
    pub(super) fn for_each_shard<'a>(&'a self, mut visit: impl FnMut(&'a Shard, ShardKind)) {
        self.first.get().into_iter().for_each(|shard| visit(shard, ShardKind::Ordinary));
        let Some(Others { shards, len, .. }) = self.others.get() else { return };
        for (index, shard) in (1..).zip(&shards[..len.load(Ordering::Relaxed)]) {
            let shard_kind =
                if index < FIRST_BULK_SHARD { ShardKind::Ordinary } else { ShardKind::Bulk };
            shard.get().into_iter().for_each(|shard| visit(shard, shard_kind));
        }
    }
}
