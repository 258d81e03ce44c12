//! How far a standby has taken the WAL: written, flushed or applied.

use std::error::Error;
use std::fmt;
use std::str::FromStr;

use crate::lsn::Lsn;
use crate::text::excerpt;

/// What the standbys must have done with a commit. Each level has its own watermark.
///
/// ```
/// # use syncrep::{Level, Lsn, Positions, Standby, SyncRep};
/// let (commit, earlier) = (Lsn::new(200), Lsn::new(100));
/// let rep = SyncRep::new("a".parse()?, commit, 4)?;
/// rep.register(Standby::new("a"))?.reply(Positions::new(commit, commit, earlier))?;
/// assert!(rep.is_confirmed(commit, Level::Flush));
/// assert!(!rep.is_confirmed(commit, Level::Apply));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
pub enum Level {
    /// Handed to the standby's operating system: `remote_write`.
    Write,
    /// On the standby's durable storage: `on`.
    Flush,
    /// Visible to the standby's queries: `remote_apply`.
    Apply,
}

impl Level {
    /// The three levels, in the order of a standby's reply.
    pub const ALL: [Self; 3] = [Self::Write, Self::Flush, Self::Apply];
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Write => "write",
            Self::Flush => "flush",
            Self::Apply => "apply",
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct ByLevel<T> {
    write: T,
    flush: T,
    apply: T,
}

impl<T: Copy> ByLevel<T> {
    #[inline]
    pub(crate) fn from_fn(mut at: impl FnMut(Level) -> T) -> Self {
        Self { write: at(Level::Write), flush: at(Level::Flush), apply: at(Level::Apply) }
    }

    #[inline]
    pub(crate) const fn get(&self, level: Level) -> T {
        match level {
            Level::Write => self.write,
            Level::Flush => self.flush,
            Level::Apply => self.apply,
        }
    }
}

/// One position for each [`Level`]: a standby's reply, a decision, or the watermarks.
///
/// ```
/// # use syncrep::{Level, Lsn, Positions};
/// let (written, flushed, applied) = (Lsn::new(300), Lsn::new(200), Lsn::new(100));
/// let reply = Positions::new(written, flushed, applied);
/// assert_eq!(reply.get(Level::Flush), flushed);
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(transparent))]
pub struct Positions(ByLevel<Lsn>);

impl Positions {
    pub(crate) const MAX: Self = Self::all(Lsn::MAX);

    /// The three need not be ordered: a standby that reconnects may report write below flush.
    pub const fn new(write: Lsn, flush: Lsn, apply: Lsn) -> Self {
        Self(ByLevel { write, flush, apply })
    }

    /// The same position at every level.
    pub const fn all(lsn: Lsn) -> Self {
        Self::new(lsn, lsn, lsn)
    }

    /// The position at `level`.
    pub const fn get(&self, level: Level) -> Lsn {
        self.0.get(level)
    }

    #[inline]
    pub(crate) fn from_fn(at: impl FnMut(Level) -> Lsn) -> Self {
        Self(ByLevel::from_fn(at))
    }

    /// The higher position at each level.
    #[inline]
    pub(crate) fn max(self, other: Self) -> Self {
        Self::from_fn(|level| self.get(level).max(other.get(level)))
    }

    /// The lower position at each level.
    #[inline]
    pub(crate) fn min(self, other: Self) -> Self {
        Self::from_fn(|level| self.get(level).min(other.get(level)))
    }

    /// The first level at which these positions are beyond `other`.
    #[inline]
    pub(crate) fn level_beyond(&self, other: &Self) -> Option<Level> {
        Level::ALL.into_iter().find(|&level| self.get(level) > other.get(level))
    }
}

impl fmt::Debug for Positions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ByLevel { write, flush, apply } = &self.0;
        f.debug_struct("Positions")
            .field("write", write)
            .field("flush", flush)
            .field("apply", apply)
            .finish()
    }
}

/// A value of PostgreSQL's `synchronous_commit`, in any of its spellings.
///
/// ```
/// use syncrep::{Level, SynchronousCommit};
///
/// assert_eq!("TRUE".parse::<SynchronousCommit>()?.level(), Some(Level::Flush));
/// assert_eq!("local".parse::<SynchronousCommit>()?.level(), None);
/// # Ok::<(), syncrep::ParseSynchronousCommitError>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SynchronousCommit {
    /// Wait for nothing. Also `false`, `no` and `0`.
    Off,
    /// Wait for the local flush only.
    Local,
    /// Wait for [`Level::Write`].
    RemoteWrite,
    /// Wait for [`Level::Flush`]. Also `true`, `yes` and `1`.
    #[default]
    On,
    /// Wait for [`Level::Apply`].
    RemoteApply,
}

impl SynchronousCommit {
    /// The level to wait for, or `None` if a commit does not wait for standbys.
    pub const fn level(self) -> Option<Level> {
        match self {
            Self::Off | Self::Local => None,
            Self::RemoteWrite => Some(Level::Write),
            Self::On => Some(Level::Flush),
            Self::RemoteApply => Some(Level::Apply),
        }
    }
}

impl fmt::Display for SynchronousCommit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Off => "off",
            Self::Local => "local",
            Self::RemoteWrite => "remote_write",
            Self::On => "on",
            Self::RemoteApply => "remote_apply",
        })
    }
}

impl FromStr for SynchronousCommit {
    type Err = ParseSynchronousCommitError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "off" | "false" | "no" | "0" => Ok(Self::Off),
            "local" => Ok(Self::Local),
            "remote_write" => Ok(Self::RemoteWrite),
            "on" | "true" | "yes" | "1" => Ok(Self::On),
            "remote_apply" => Ok(Self::RemoteApply),
            _ => Err(ParseSynchronousCommitError(excerpt(text))),
        }
    }
}

/// The text is not a [`SynchronousCommit`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParseSynchronousCommitError(String);

impl fmt::Display for ParseSynchronousCommitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:?} is not a value of synchronous_commit: expected off, local, remote_write, on \
             or remote_apply",
            self.0
        )
    }
}

impl Error for ParseSynchronousCommitError {}
