//! What can go wrong with a replication slot.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use crate::lsn::Lsn;

/// An operation on a replication slot failed. Every slot is still at a position that it had.
#[derive(Debug)]
#[non_exhaustive]
pub enum SlotError {
    /// This name, shown cut short, is not 1 to 63 of `a`–`z`, `0`–`9` and `_`.
    InvalidName(String),
    /// A slot of this name exists.
    AlreadyExists(String),
    /// No slot has this name.
    NotFound(String),
    /// Somebody else holds the slot.
    #[non_exhaustive]
    InUse {
        /// The slot's name.
        slot: String,
        /// What its holder called itself.
        holder: String,
    },
    /// The slot of this name was taken over, and this lease can change nothing.
    Displaced(String),
    /// The slot of this name fell too far behind, and its WAL is gone. Its consumer needs a new
    /// copy of the data; creating the slot again would hide the loss.
    Lost(String),
    /// What was asked for is no longer kept. Starting later instead would skip changes.
    #[non_exhaustive]
    Gap {
        /// The position that was asked for.
        wanted: Lsn,
        /// The oldest that could be served.
        oldest: Lsn,
    },
    /// This directory is already open, here or in another process.
    Locked(PathBuf),
    /// This file is damaged. It has been left as it is.
    Damaged(PathBuf),
    /// A file was written by a later release. It has been left as it is.
    #[non_exhaustive]
    UnknownVersion {
        /// The file.
        path: PathBuf,
        /// The version of its format.
        version: u32,
    },
    /// The file system refused, as when the disk is full.
    #[non_exhaustive]
    Io {
        /// The file or directory.
        path: PathBuf,
        /// What it said.
        error: io::Error,
    },
}

impl SlotError {
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Io { path: path.to_owned(), error }
    }
}

impl fmt::Display for SlotError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SLOT: &str = "replication slot";
        match self {
            Self::InvalidName(name) => write!(
                f,
                "{name:?} cannot name a {SLOT}: use 1 to 63 lower-case letters, digits and underscores"
            ),
            Self::AlreadyExists(name) => write!(f, "{SLOT} {name:?} already exists"),
            Self::NotFound(name) => write!(f, "{SLOT} {name:?} does not exist"),
            Self::InUse { slot, holder } => write!(f, "{SLOT} {slot:?} is in use by {holder:?}"),
            Self::Displaced(name) => write!(f, "{SLOT} {name:?} has been taken over"),
            Self::Lost(name) => write!(f, "{SLOT} {name:?} is lost: its WAL has been removed"),
            Self::Gap { wanted, oldest } => {
                write!(f, "cannot start at {wanted}: nothing before {oldest} is kept")
            }
            Self::Locked(path) => write!(f, "{path:?} is already in use"),
            Self::Damaged(path) => write!(f, "{path:?} is damaged"),
            Self::UnknownVersion { path, version } => {
                write!(f, "{path:?} has format version {version}, which needs a later release")
            }
            Self::Io { path, error } => write!(f, "{path:?}: {error}"),
        }
    }
}

impl Error for SlotError {}
