//! Random numbers that tell apart what has the same name: clusters, runs of a node, and writes.

use std::hash::{BuildHasher, RandomState};

use super::codec::{self, Field, fields};

/// A number that nothing else has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Id {
    number: u64,
}

fields!(Id { number });

impl Id {
    pub(crate) fn random() -> Self {
        // The standard library keys each of these differently, from the system's randomness.
        Self { number: RandomState::new().hash_one(()) }
    }

    pub(crate) fn get(self) -> u64 {
        self.number
    }
}

/// The openings of one node's disk, oldest first. In version 1 there are none.
///
/// A disk and a copy of it each have the runs from before the copy, and none of the other's since. So once
/// the roster has a later run of one copy, the other copy is recognised as a different disk.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Runs(Vec<Id>);

const KEPT_RUNS: usize = 32;

impl Runs {
    pub(crate) fn latest(&self) -> Option<Id> {
        self.0.last().copied()
    }

    pub(crate) fn include(&self, run: Id) -> bool {
        self.0.contains(&run)
    }

    pub(crate) fn begin_another(&mut self) {
        // Keep index 0: it is the latest run known to have been on the roster.
        if self.0.len() == KEPT_RUNS {
            self.0.remove(1);
        }
        self.0.push(Id::random());
    }

    /// The roster has `run`, so it never goes back to an earlier one.
    pub(crate) fn forget_before(&mut self, run: Id) {
        self.0.drain(..self.0.iter().position(|&it| it == run).unwrap_or(0));
    }
}

impl Field for Runs {
    fn put(&self, out: &mut Vec<u8>) {
        codec::put_list(&self.0, out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        codec::take_list(input, KEPT_RUNS).map(Self)
    }
}

/// A cluster's own identity. One whose record is still at version 1 has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    id: Id,
    /// Whether the cluster began without one, so that some of its nodes may not know it yet.
    pub(super) was_migrated: bool,
}

fields!(Identity { id, was_migrated });

impl Identity {
    pub(super) fn random(was_migrated: bool) -> Self {
        Self { id: Id::random(), was_migrated }
    }

    /// Whether these could be of one cluster, given that the names agree.
    pub(crate) fn may_agree(ours: Option<Self>, theirs: Option<Self>) -> bool {
        match (ours, theirs) {
            (Some(only), None) | (None, Some(only)) => only.was_migrated,
            _ => ours == theirs,
        }
    }
}

/// The revision for the next write of a stored value.
///
/// It rises, so a swap that was long delayed cannot find its old value again. And it rises by a random
/// step, so two writers that make the same change do not write the same bytes. Otherwise a store that
/// settles a doubtful swap by reading it back would tell both that they had won.
pub(crate) fn next_revision(revision: u64) -> u64 {
    revision.wrapping_add(1 + (Id::random().number >> 32))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_migrated_cluster_may_have_nodes_that_know_no_identity() {
        let [created, again, migrated] = [false, false, true].map(Identity::random).map(Some);
        let agree = |pair: [_; 2]| Identity::may_agree(pair[0], pair[1]);
        assert!(
            [[created; 2], [None; 2], [migrated, None], [None, migrated]].into_iter().all(agree)
        );
        assert!(![[created, again], [created, None], [None, created]].into_iter().any(agree));
    }
}
