//! How a wait ends.

use std::error::Error;
use std::fmt;

use crate::level::Level;
use crate::lsn::Lsn;

/// Proof that the policy's standbys have the WAL up to a position. Only a coordinator makes one.
///
/// A function that takes a `Confirmed` cannot be called for a commit that is not replicated.
///
/// ```
/// # use syncrep::{Confirmed, Level, Lsn, Positions, Standby, SyncRep};
/// fn acknowledge(proof: Confirmed) -> String {
///     format!("committed at {}", proof.lsn())
/// }
/// # let rep = SyncRep::new("a".parse()?, Lsn::new(255), 4)?;
/// # rep.register(Standby::new("a"))?.reply(Positions::all(Lsn::new(255)))?;
/// let proof = rep.wait(Lsn::new(255), Level::Flush).block()?;
/// assert_eq!(acknowledge(proof), "committed at 0/FF");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Confirmed {
    pub(crate) lsn: Lsn,
    pub(crate) level: Level,
}

impl Confirmed {
    /// The position that is confirmed.
    pub fn lsn(&self) -> Lsn {
        self.lsn
    }

    /// The level at which it is confirmed.
    pub fn level(&self) -> Level {
        self.level
    }
}

/// A wait ended without confirmation.
///
/// None of these outcomes rolls the commit back: except after `NotAppended`, the commit may still
/// reach the standbys. Do not report it as replicated.
///
/// ```
/// # use syncrep::{Level, Lsn, Policy, SyncRep, Unconfirmed};
/// let rep = SyncRep::new(Policy::empty(), Lsn::new(100), 4)?;
/// assert_eq!(rep.wait(Lsn::new(100), Level::Flush).block(), Err(Unconfirmed::NotRequired));
/// rep.close();
/// assert_eq!(rep.wait(Lsn::new(100), Level::Flush).block(), Err(Unconfirmed::Closed));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Unconfirmed {
    /// The policy was empty when the wait started, or at some time since. A host that runs
    /// without standbys on purpose may acknowledge the commit, as PostgreSQL does.
    NotRequired,
    /// The coordinator was shut down.
    Closed,
    /// The deadline passed.
    TimedOut,
    /// The wait was cancelled.
    Cancelled,
    /// The record was refused, so it is in no log and can safely be sent again. Only a cluster's
    /// `Leader` gives this.
    NotAppended,
}

impl fmt::Display for Unconfirmed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let why = match self {
            Self::NotRequired => "the policy requires no standby",
            Self::Closed => "the coordinator was shut down",
            Self::TimedOut => "the wait timed out",
            Self::Cancelled => "the wait was cancelled",
            Self::NotAppended => "the record was not appended",
        };
        write!(f, "replication is not confirmed: {why}")
    }
}

impl Error for Unconfirmed {}

/// `Result<Confirmed, Unconfirmed>` as a small number, which a cell's atomic state can hold. Zero
/// is left for a cell that is not yet a wait.
///
/// It is as wide as a pointer, so that a `WaitState` is passed in two registers and not through
/// memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
pub(crate) enum Outcome {
    Reached = 1,
    NotRequired,
    Closed,
    TimedOut,
    Cancelled,
}

impl Outcome {
    pub(super) const COUNT: usize = 5;

    #[inline]
    pub(super) fn from_bits(bits: u8) -> Option<Self> {
        match bits {
            1 => Some(Self::Reached),
            2 => Some(Self::NotRequired),
            3 => Some(Self::Closed),
            4 => Some(Self::TimedOut),
            5 => Some(Self::Cancelled),
            _ => None,
        }
    }

    /// Whether the waiter gave up. No release will then come to free its cell.
    #[inline]
    pub(super) fn is_abandoned(self) -> bool {
        matches!(self, Self::TimedOut | Self::Cancelled)
    }

    #[inline]
    pub(crate) fn into_result<T>(self, proof: T) -> Result<T, Unconfirmed> {
        match self {
            Self::Reached => Ok(proof),
            Self::NotRequired => Err(Unconfirmed::NotRequired),
            Self::Closed => Err(Unconfirmed::Closed),
            Self::TimedOut => Err(Unconfirmed::TimedOut),
            Self::Cancelled => Err(Unconfirmed::Cancelled),
        }
    }
}
