//! What can go wrong with a replication slot.

use std::io;
use std::path::{Path, PathBuf};

use crate::lsn::Lsn;

/// An operation on a replication slot failed. Every slot is still consistent, at its old position
/// or its new one.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SlotError {
    /// This name (truncated to 40 characters here) is not 1 to 63 characters from `a`–`z`, `0`–`9`
    /// and `_`.
    #[error(
        "{0:?} cannot name a replication slot: use 1 to 63 lower-case letters, digits and underscores"
    )]
    InvalidName(String),
    /// A slot of this name exists.
    #[error("replication slot {0:?} already exists")]
    AlreadyExists(String),
    /// No slot has this name.
    #[error("replication slot {0:?} does not exist")]
    NotFound(String),
    /// Somebody else holds the slot.
    #[error("replication slot {slot:?} is in use by {holder:?}")]
    #[non_exhaustive]
    InUse {
        /// The slot's name.
        slot: String,
        /// The name that the slot's holder gave.
        holder: String,
    },
    /// The slot of this name was taken over, and this lease can change nothing.
    #[error("replication slot {0:?} has been taken over")]
    Displaced(String),
    /// The slot of this name fell too far behind, or has delivered commits that a failover took
    /// back. Its consumer needs a new copy of the data, and a new slot.
    #[error("replication slot {0:?} is lost: its WAL has been removed")]
    Lost(String),
    /// The log was [cut back](super::SlotStore::rewind), and the slot's consumer may have WAL from
    /// beyond the cut.
    #[error(
        "the log was cut back to {fork}: the consumer of replication slot {slot:?} must resume \
         there or before, or else needs a new copy and a new slot"
    )]
    #[non_exhaustive]
    Rewound {
        /// The slot's name.
        slot: String,
        /// Where the log was cut.
        fork: Lsn,
    },
    /// The requested position is no longer kept. Starting later instead would skip changes.
    #[error("cannot start at {wanted}: nothing before {oldest} is kept")]
    #[non_exhaustive]
    Gap {
        /// The position that was asked for.
        wanted: Lsn,
        /// The oldest position that could be served.
        oldest: Lsn,
    },
    /// This directory is already open, here or in another process.
    #[error("{0:?} is already in use")]
    Locked(PathBuf),
    /// This lock file, or its whole directory, has been deleted. The store writes nothing more, and
    /// frees no WAL.
    #[error("{0:?} was deleted while the replication slots were open")]
    LockDeleted(PathBuf),
    /// This file is damaged. It has been left as it is.
    #[error("{0:?} is damaged")]
    Damaged(PathBuf),
    /// A file was written by a later release. It has been left as it is.
    #[error("{path:?} has format version {version}, which needs a later release")]
    #[non_exhaustive]
    UnknownVersion {
        /// The file.
        path: PathBuf,
        /// The version of its format.
        version: u32,
    },
    /// The file system refused, as when the disk is full.
    #[error("{path:?}: {error}")]
    #[non_exhaustive]
    Io {
        /// The file or directory.
        path: PathBuf,
        /// The operating system's error.
        #[source]
        error: io::Error,
    },
}

impl SlotError {
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Io { path: path.to_owned(), error }
    }
}
