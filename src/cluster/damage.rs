//! How a log says that WAL which it had synced is gone.

use std::io::{self, ErrorKind};

use crate::lsn::Lsn;

/// WAL that was synced is damaged or missing. A [`Log`](super::driver::Log) that returns this error is
/// repaired from its peers. Any other error only stops the node, or fails the read.
///
/// ```
/// # use std::io;
/// # use syncrep::{Lsn, driver::Damage};
/// let error = io::Error::from(Damage::new(Lsn::new(4096), "a bad checksum in segment 7"));
/// assert_eq!(Damage::of(&error).map(Damage::intact_end), Some(Lsn::new(4096)));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}")]
pub struct Damage {
    intact_end: Lsn,
    cause: String,
}

impl Damage {
    /// `intact_end` is the end of the last good record before the damage, or the log's start if there is
    /// none. The node may truncate the log there. `cause` is the error message.
    pub fn new(intact_end: Lsn, cause: impl Into<String>) -> Self {
        Self { intact_end, cause: cause.into() }
    }

    /// The damage that `error` wraps, if any.
    pub fn of(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }

    /// The end of the last good record before the damage.
    pub fn intact_end(&self) -> Lsn {
        self.intact_end
    }
}

impl From<Damage> for io::Error {
    fn from(damage: Damage) -> Self {
        Self::new(ErrorKind::InvalidData, damage)
    }
}
