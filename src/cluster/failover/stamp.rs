//! Where a cluster record stands in its line of writes, so that a node can tell if it has gone back.

use std::sync::Arc;

use super::Term;
use super::codec::{self, Field, fields};

/// A record that was restored can pass for a later one once it has had this many terms.
const KEPT_TERMS: usize = 64;

/// The revisions that a record had in one term.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Span {
    term: Term,
    /// Zero if it is not known, as in version 1.
    first: u64,
    last: u64,
}

fields!(Span { term, first, last });

/// The record's latest terms before the current one, oldest first, and the revision that began the current
/// term.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Lineage {
    earlier: Arc<[Span]>,
    first: u64,
}

impl Field for Lineage {
    fn put(&self, out: &mut Vec<u8>) {
        codec::put_list(&self.earlier, out);
        self.first.put(out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        Some(Self {
            earlier: codec::take_list(input, KEPT_TERMS)?.into(),
            first: u64::take(input)?,
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    /// It rises whenever an operator accepts a loss, which overrules all that came before.
    pub(crate) losses: u64,
    pub(crate) term: Term,
    pub(super) revision: u64,
    pub(super) lineage: Lineage,
}

fields!(Stamp { losses, term, revision, lineage });

impl Default for Stamp {
    fn default() -> Self {
        Self::of_term(Term::FIRST)
    }
}

impl Stamp {
    /// For a record of which only the term is known.
    pub(crate) fn of_term(term: Term) -> Self {
        Self { losses: 0, term, revision: 0, lineage: Lineage::default() }
    }

    fn spans(&self) -> impl Iterator<Item = Span> {
        let current = Span { term: self.term, first: self.lineage.first, last: self.revision };
        self.lineage.earlier.iter().copied().chain([current])
    }

    /// The lineage of a record that has ended this one's term, with the write of `revision`.
    pub(super) fn lineage_after(&self, revision: u64) -> Lineage {
        let forgotten = usize::from(self.lineage.earlier.len() == KEPT_TERMS);
        Lineage { earlier: self.spans().skip(forgotten).collect(), first: revision }
    }

    /// Whether this record could be the one that was `seen`, or have been made from it.
    pub(crate) fn follows(&self, seen: &Self) -> bool {
        if self.losses != seen.losses {
            return self.losses > seen.losses;
        }
        let Some(span) = self.spans().find(|span| span.term == seen.term) else {
            return self.spans().all(|span| span.term > seen.term);
        };
        // A record that was restored gives out the same terms again.
        let firsts = [span.first, seen.lineage.first];
        (firsts[0] == firsts[1] || firsts.contains(&0)) && span.last >= seen.revision
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn raised(stamp: &Stamp, revision: u64) -> Stamp {
        let (term, lineage) = (Term::new(stamp.term.get() + 1), stamp.lineage_after(revision));
        Stamp { losses: 0, term, revision, lineage }
    }

    #[test]
    fn a_record_that_was_restored_does_not_follow_what_was_seen_since_its_backup() {
        let backup = raised(&Stamp::default(), 10);
        let seen = Stamp { revision: 30, ..backup.clone() };
        let long_after = (31..200).fold(seen.clone(), |stamp, revision| raised(&stamp, revision));
        assert!([&seen, &raised(&seen, 50), &long_after].iter().all(|it| it.follows(&seen)));

        let (same_term_again, failed_over) =
            (raised(&Stamp::default(), 40), raised(&raised(&backup, 50), 60));
        for restored in [Stamp::default(), backup, same_term_again, failed_over] {
            assert!(!restored.follows(&seen), "{restored:?}");
            assert!(Stamp { losses: 1, ..restored }.follows(&seen));
        }
    }
}
