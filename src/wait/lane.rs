//! The shards that hold the waits for one subject, and which of them a new wait goes to.
//!
//! Any shard would be correct. The choice only keeps threads from delaying each other.

use std::cell::Cell;
use std::sync::Arc;

use super::marks::Subject;
use super::shard::Shard;
use super::sizes::{BULK_WAITS, SHARDS};
use crate::sync::{AtomicUsize, OnceBox, Ordering, thread_local};

/// Shard 0 is for threads with few waits, and shard 1 for those while it is congested.
const FIRST_BULK_SHARD: usize = 2;

/// The threads that a shard is meant for.
#[derive(Clone, Copy)]
pub(super) enum Users {
    Ordinary,
    Bulk,
}

pub(super) struct Lane {
    first: OnceBox<Arc<Shard>>,
    /// Most lanes never need these.
    others: OnceBox<Others>,
}

struct Others {
    shards: [OnceBox<Arc<Shard>>; SHARDS - 1],
    /// No shard at or beyond this is in use.
    ///
    /// Relaxed: it is raised before a shard is set, which publishes it to all who claim cells there.
    len: AtomicUsize,
    /// How many threads have been given a shard. Relaxed: it only spreads them out.
    bulk_threads: AtomicUsize,
}

/// What this thread has lately done in one lane.
#[derive(Clone, Copy)]
struct Pace {
    /// The lane's address, which is only compared.
    lane: usize,
    mark: u64,
    /// The waits that it has started since the mark was anything else.
    waits: usize,
    shard: usize,
}

thread_local! {
    /// By subject, for the last coordinator that the thread used.
    static PACES: [Cell<Pace>; Subject::COUNT] = const {
        [const { Cell::new(Pace { lane: 0, mark: 0, waits: 0, shard: 0 }) }; Subject::COUNT]
    };
}

impl Lane {
    pub(super) fn new() -> Self {
        Self { first: OnceBox::new(), others: OnceBox::new() }
    }

    /// The shard for this thread's next wait. `mark` is where the subject's mark now stands.
    #[inline(always)]
    pub(super) fn choose(
        &self,
        subject: Subject,
        mark: u64,
        new_shard: impl FnOnce() -> Arc<Shard>,
    ) -> &Arc<Shard> {
        let pace = PACES.with(|paces| paces[subject.index()].get());
        let usual = self.usual_shard(pace, subject, mark);
        match self.get(usual) {
            Some(shard) if !shard.is_congested() => shard,
            _ => self.find_or_make(usual, new_shard),
        }
    }

    #[inline(always)]
    fn usual_shard(&self, last: Pace, subject: Subject, mark: u64) -> usize {
        let lane = std::ptr::from_ref(self).addr();
        if last.lane == lane && last.shard != 0 {
            return last.shard;
        }
        let waits = if last.lane == lane && last.mark == mark { last.waits + 1 } else { 1 };
        let shard = if waits == BULK_WAITS { self.next_bulk_shard() } else { 0 };
        PACES.with(|paces| paces[subject.index()].set(Pace { lane, mark, waits, shard }));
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

    /// Those of ordinary threads come first.
    #[inline]
    pub(super) fn for_each_shard<'a>(&'a self, mut visit: impl FnMut(&'a Shard, Users)) {
        self.first.get().into_iter().for_each(|shard| visit(shard, Users::Ordinary));
        let Some(Others { shards, len, .. }) = self.others.get() else { return };
        for (index, shard) in (1..).zip(&shards[..len.load(Ordering::Relaxed)]) {
            let users = if index < FIRST_BULK_SHARD { Users::Ordinary } else { Users::Bulk };
            shard.get().into_iter().for_each(|shard| visit(shard, users));
        }
    }
}
