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
/// Terms that wrote nothing stay in it. A standby takes its primary's whole history before any WAL,
/// so a history may name terms that start beyond the end of its log.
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
    /// Never empty. The first starts at zero, the terms rise, and the starts never fall.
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

    /// Returns `None` unless they make a history.
    pub(crate) fn from_terms(terms: Vec<(Term, Lsn)>) -> Option<Self> {
        let is_valid = terms.first()?.1 == Lsn::ZERO
            && terms.len() <= limits::HISTORY_TERMS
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

    /// The terms that a log ending at `end` has reached. The first term is always one of them.
    fn reached(&self, end: Lsn) -> &[(Term, Lsn)] {
        &self.0[..self.0.partition_point(|&(_, start)| start <= end)]
    }

    /// The latest term that starts at or before `end`.
    pub fn last_term(&self, end: Lsn) -> Term {
        self.0[self.reached(end).len() - 1].0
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

    /// How far a log with this history, which ends at `end`, is certain to equal another.
    ///
    /// It is the lowest of their ends and, for each, the start of its first term that the other
    /// lacks.
    pub fn common_prefix(&self, end: Lsn, other: &Self, other_end: Lsn) -> Lsn {
        // Starts are compared too: two PostgreSQL standbys can each be promoted to the same
        // timeline.
        let shared =
            self.iter().zip(other.iter()).take_while(|(ours, theirs)| ours == theirs).count();
        let fork = |history: &Self| history.0.get(shared).map_or(Lsn::MAX, |&(_, start)| start);
        end.min(other_end).min(fork(self)).min(fork(other))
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
        /// The one before it.
        latest: Term,
    },
    /// There are more than [`limits::HISTORY_TERMS`].
    #[error("a history may have at most {} terms", limits::HISTORY_TERMS)]
    TooManyTerms,
    /// A line of a history file is not a timeline and a position.
    #[error(
        "line {line} of the history file is {text:?}, not a timeline and a position as in \"1 0/3000000\""
    )]
    #[non_exhaustive]
    Syntax {
        /// Its number, from 1.
        line: usize,
        /// Its start.
        text: String,
    },
    /// A history file was saved as UTF-16, which PostgreSQL cannot read either.
    #[error("the history file is in UTF-16; save it as UTF-8")]
    Utf16,
    /// PostgreSQL's timelines go from 1 to 2³² − 1.
    #[error("term {0} cannot be a PostgreSQL timeline")]
    NotATimeline(Term),
}
