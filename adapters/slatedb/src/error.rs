//! Why a database was not opened.

use slatedb::object_store;

/// An error of a [`Wal`](crate::Wal). The log keeps its writes through each of them.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The node has stopped, or could not be opened.
    #[error(transparent)]
    Node(#[from] syncrep::driver::Error),
    /// SlateDB has refused to open the database.
    #[error(transparent)]
    Database(#[from] slatedb::Error),
    /// The object store has failed. Trying again may help.
    #[error(transparent)]
    Store(#[from] object_store::Error),
    /// This node does not lead, or has no database open.
    #[error("this node has no database open as the primary")]
    NotPrimary,
    /// The log belongs to another database, or the database was made without this log. For the second, see
    /// [`Wal::adopt_existing`](crate::Wal::adopt_existing).
    #[error("{path:?} is not this log's database: are the path and the object store right?")]
    #[non_exhaustive]
    WrongDatabase {
        /// The path that was given.
        path: String,
    },
    /// The database has writes that did not go through this log, and that may contradict the log's.
    #[error("the database has been written without this log")]
    ForeignWriter,
    /// The log has already dropped writes that this database lacks.
    #[error(
        "the database has tables up to sequence number {has}, but the log was trimmed up to {trimmed}: \
         was it restored from a backup?"
    )]
    #[non_exhaustive]
    DatabaseBehind {
        /// How far its tables go.
        has: u64,
        /// How far they went when the log was last told.
        trimmed: u64,
    },
    /// The settings turn the WAL off, so no write would reach the log.
    #[error("wal_enabled is off")]
    WalDisabled,
}
