//! Where a cluster record stands in its line of writes, so that a node can tell if it has gone back.

use std::cmp::Ordering;

use super::Term;
use super::codec::fields;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    /// How often an operator has accepted a loss. Each time overrules all that came before.
    pub(crate) losses: u64,
    pub(crate) term: Term,
    /// The revisions before and after the write that began the term. Version 1 does not keep them.
    pub(super) raised: Option<(u64, u64)>,
    pub(super) revision: u64,
}

fields!(Stamp { losses, term, raised, revision });

impl Default for Stamp {
    fn default() -> Self {
        Self::of_term(Term::FIRST)
    }
}

impl Stamp {
    /// For a record of which only the term is known.
    pub(crate) fn of_term(term: Term) -> Self {
        Self { losses: 0, term, raised: None, revision: 0 }
    }

    /// Whether this record could be the one that was `seen`, or have been made from it.
    pub(crate) fn follows(self, seen: Self) -> bool {
        if self.losses != seen.losses {
            return self.losses > seen.losses;
        }
        match self.term.cmp(&seen.term) {
            Ordering::Less => false,
            // A record that was restored gives out the same terms again.
            Ordering::Equal => {
                let is_same_term = self.raised.zip(seen.raised).is_none_or(|(a, b)| a == b);
                is_same_term && self.revision >= seen.revision
            }
            Ordering::Greater => self.raised.is_none_or(|(from, _)| from >= seen.revision),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stamp(term: u64, raised: (u64, u64), revision: u64) -> Stamp {
        Stamp { losses: 0, term: Term::new(term), raised: Some(raised), revision }
    }

    #[test]
    fn a_record_that_was_restored_does_not_follow_what_was_seen_since_its_backup() {
        let seen = stamp(2, (0, 10), 30);
        assert!(
            [seen, stamp(2, (0, 10), 40), stamp(3, (30, 50), 50)].iter().all(|it| it.follows(seen))
        );
        let (backup, same_term_again) = (stamp(2, (0, 10), 20), stamp(2, (0, 15), 40));
        let failed_over = stamp(3, (20, 50), 60);
        for restored in [Stamp::default(), backup, same_term_again, failed_over] {
            assert!(!restored.follows(seen), "{restored:?}");
            assert!(Stamp { losses: 1, ..restored }.follows(seen));
        }
    }
}
