//! Terms, and which of them wrote each part of a log.

use std::fmt;
use std::sync::Arc;

use crate::limits;
use crate::lsn::Lsn;

/// A primary's time in office. Terms only grow, and at most one primary has each.
///
/// A PostgreSQL timeline is a term.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Term(u64);

impl Term {
    /// The term of whatever a log held before its first failover.
    pub const FIRST: Self = Self(1);

    /// The term with this number.
    pub const fn new(number: u64) -> Self {
        Self(number)
    }

    /// Its number.
    pub const fn get(self) -> u64 {
        self.0
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Each term of a log, with the position at which it starts. Cheap to clone.
///
/// A history includes terms that wrote no WAL. A standby adopts its primary's whole history before any WAL,
/// so a history may name terms that start beyond the end of its log. A cluster node forgets terms whose WAL
/// is trimmed, so its first term may start after zero.
///
/// ```
/// use syncrep::Lsn;
/// use syncrep::failover::{History, Term};
///
/// // The primary of term 1 wrote up to 150, but term 2 began on a node that had only 100.
/// let old = History::default();
/// let new = old.begin(Term::new(2), Lsn::new(100))?;
///
/// assert_eq!(old.common_prefix(Lsn::new(150), &new, Lsn::new(400)), Lsn::new(100));
/// assert_eq!(new.last_term(Lsn::new(99)), Term::new(1));
/// assert_eq!(new.last_term(Lsn::new(100)), Term::new(2));
/// # Ok::<(), syncrep::failover::HistoryError>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct History(
    /// Never empty. The terms rise, and the starts never fall.
    Arc<[(Term, Lsn)]>,
);

impl Default for History {
    /// The history of a log that has had no failover.
    fn default() -> Self {
        Self::new(Term::FIRST)
    }
}

impl History {
    /// The history of a log that was all written in one term.
    pub fn new(term: Term) -> Self {
        Self([(term, Lsn::ZERO)].into())
    }

    /// Returns `None` unless `terms` is a valid history.
    pub(crate) fn from_terms(terms: Vec<(Term, Lsn)>) -> Option<Self> {
        let is_valid = (1..=limits::HISTORY_TERMS).contains(&terms.len())
            && terms.is_sorted_by(|earlier, later| earlier.0 < later.0 && earlier.1 <= later.1);
        is_valid.then(|| Self(terms.into()))
    }

    /// The latest term.
    pub fn term(&self) -> Term {
        self.0[self.0.len() - 1].0
    }

    /// Where the latest term starts.
    pub fn start(&self) -> Lsn {
        self.0[self.0.len() - 1].1
    }

    /// Each term and its start, oldest first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (Term, Lsn)> + ExactSizeIterator {
        self.0.iter().copied()
    }

    /// The terms that a log ending at `end` has reached.
    fn reached(&self, end: Lsn) -> &[(Term, Lsn)] {
        &self.0[..self.0.partition_point(|&(_, start)| start <= end)]
    }

    /// The latest term that starts at or before `end`. Returns [`Term::FIRST`] if the history has forgotten
    /// that term.
    pub fn last_term(&self, end: Lsn) -> Term {
        self.reached(end).last().map_or(Term::FIRST, |&(term, _)| term)
    }

    /// The history of a primary that begins `term` with a log that ends at `start`. Terms which
    /// that log had not reached are left out.
    ///
    /// # Errors
    ///
    /// If `term` is not later than every term here, or there would be
    /// [too many](limits::HISTORY_TERMS).
    pub fn begin(&self, term: Term, start: Lsn) -> Result<Self, HistoryError> {
        if term <= self.term() {
            return Err(HistoryError::NotLater { term, latest: self.term() });
        }
        let terms = [self.reached(start), &[(term, start)]].concat();
        Self::from_terms(terms).ok_or(HistoryError::TooManyTerms)
    }

    /// How far two logs are certain to be identical: one with this history that ends at `end`, and one with
    /// history `other` that ends at `other_end`.
    ///
    /// The result is the lowest of the two ends and the start of any term that only one history has,
    /// counting from the oldest term that both remember. It is zero if the histories have no such term in
    /// common.
    pub fn common_prefix(&self, end: Lsn, other: &Self, other_end: Lsn) -> Lsn {
        // Starts are compared too: two PostgreSQL standbys can each be promoted to the same
        // timeline.
        let first = self.0[0].max(other.0[0]);
        let [Some(ours), Some(theirs)] =
            [self, other].map(|it| it.0.binary_search(&first).ok().map(|index| &it.0[index..]))
        else {
            return Lsn::ZERO;
        };
        let shared = ours.iter().zip(theirs).take_while(|(ours, theirs)| ours == theirs).count();
        let fork = |terms: &[(Term, Lsn)]| terms.get(shared).map_or(Lsn::MAX, |&(_, start)| start);
        end.min(other_end).min(fork(ours)).min(fork(theirs))
    }

    /// Our log is confirmed up to `confirmed`. Returns how much of that the other log holds or has trimmed.
    pub(crate) fn confirmed_in(&self, confirmed: Lsn, other: &Self, other_end: Lsn) -> Lsn {
        // The other log has forgotten only confirmed terms, and confirmed WAL is the same in every log.
        let forgotten = confirmed.min(other.0[0].1).min(other_end);
        self.common_prefix(confirmed, other, other_end).max(forgotten)
    }

    /// Without the terms that end before `position`, which must be confirmed.
    pub(crate) fn forget_before(&self, position: Lsn) -> Self {
        let begun = self.0.partition_point(|&(_, start)| start < position);
        Self(self.0[begun.saturating_sub(1)..].into())
    }

    /// Drops the last term that starts at `end`, and any later terms. The next term to begin at `end`
    /// diverges from the dropped one at that same position, so no common prefix changes.
    pub(crate) fn forget_empty_term(&self, end: Lsn) -> Self {
        match self.reached(end) {
            [earlier @ .., (_, start)] if *start == end && !earlier.is_empty() => {
                Self(earlier.into())
            }
            _ => self.clone(),
        }
    }
}

/// Where a log ends, and in which term. Two logs that agree on this are equal. The term is compared
/// first, so term 3 at 100 beats term 2 at 900.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LogEnd {
    pub(crate) last_term: Term,
    pub(crate) flushed: Lsn,
}

impl LogEnd {
    pub(crate) fn of(history: &History, flushed: Lsn) -> Self {
        Self { last_term: history.last_term(flushed), flushed }
    }
}

impl fmt::Debug for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter().map(|(term, start)| (term.0, start))).finish()
    }
}

/// A [`History`] cannot be made, read or written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HistoryError {
    /// Terms must rise.
    #[error("term {term} cannot follow term {latest}")]
    #[non_exhaustive]
    NotLater {
        /// The term that was to be added.
        term: Term,
        /// The latest term already in the history.
        latest: Term,
    },
    /// The history would have more than [`limits::HISTORY_TERMS`] terms.
    #[error("a history may have at most {} terms", limits::HISTORY_TERMS)]
    TooManyTerms,
    /// A line of a history file is not a timeline and a position.
    #[error(
        "line {line} of the history file is {text:?}, not a timeline and a position as in \"1 0/3000000\""
    )]
    #[non_exhaustive]
    Syntax {
        /// The line number, from 1.
        line: usize,
        /// The text of the line (shortened if long).
        text: String,
    },
    /// The history file of this timeline does not say where it began.
    #[error("the history file of timeline {0} is empty")]
    EmptyFile(Term),
    /// PostgreSQL's timelines go from 1 to 2³² − 1.
    #[error("term {0} cannot be a PostgreSQL timeline")]
    NotATimeline(Term),
}
