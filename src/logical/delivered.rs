//! The commits that are delivered and not yet acknowledged, and the WAL that they still need.

use std::collections::VecDeque;

use crate::lsn::Lsn;

/// This bounds the memory at 16 KiB, however far the consumer falls behind.
const MOST_BATCHES: usize = 1024;

/// Commits that follow one another. They keep their WAL until the last of them is acknowledged.
#[derive(Clone, Copy, Debug)]
struct Batch {
    /// The first change of any of them.
    began: Lsn,
    last_commit: Lsn,
}

/// A batch is one commit until the queue fills. Then neighbours are joined, so the slot keeps a
/// little more WAL than it must, and never less.
#[derive(Debug, Default)]
pub(super) struct Delivered {
    /// Sorted by both fields. A later commit that began earlier than a batch absorbs that batch,
    /// since it needs all of the batch's WAL.
    batches: VecDeque<Batch>,
    /// A new batch takes up to 2^`doublings` commits. If new batches stayed small, joining would go
    /// on for ever. The first batch would then grow as fast as the consumer got through it, and the
    /// slot would never move.
    doublings: u32,
    /// How many more commits the last batch takes.
    room: u64,
}

impl Delivered {
    pub(super) fn push(&mut self, began: Lsn, commit: Lsn) {
        while self.batches.back().is_some_and(|batch| batch.began >= began) {
            self.batches.pop_back();
            self.room = 0;
        }
        if let Some(last) = self.batches.back_mut().filter(|_| self.room > 0) {
            last.last_commit = commit;
            self.room -= 1;
            return;
        }
        if self.batches.len() == MOST_BATCHES {
            let join = |pair: &[Batch]| Batch { began: pair[0].began, ..pair[1] };
            self.batches = self.batches.make_contiguous().chunks(2).map(join).collect();
            self.doublings += 1;
        }
        self.batches.push_back(Batch { began, last_commit: commit });
        self.room = 2_u64.saturating_pow(self.doublings) - 1;
    }

    /// Forgets the commits up to `confirmed`, and returns the first change that the others need.
    pub(super) fn acknowledge(&mut self, confirmed: Lsn) -> Option<Lsn> {
        self.batches.drain(..self.batches.partition_point(|batch| batch.last_commit <= confirmed));
        if self.batches.is_empty() {
            self.doublings = 0;
        }
        self.batches.front().map(|batch| batch.began)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_consumer_that_stays_far_behind_still_lets_wal_go() {
        const BEHIND: u64 = 100_000;
        let mut delivered = Delivered::default();
        for n in 0..5 * BEHIND {
            delivered.push(Lsn::new(n), Lsn::new(n + 1));
            let needed = n.saturating_sub(BEHIND);
            let kept = delivered.acknowledge(Lsn::new(needed)).unwrap().get();
            assert!(kept <= needed && needed - kept < BEHIND / 100, "{kept} is kept for {needed}");
        }
    }
}
