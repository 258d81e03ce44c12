//! Why a database was not opened.

/// An error of a [`Wal`](crate::Wal). None of them has lost a write.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The node has stopped, or could not be opened.
    #[error(transparent)]
    Node(#[from] syncrep::driver::Error),
    /// SlateDB has refused, or its object store has failed.
    #[error(transparent)]
    Database(#[from] slatedb::Error),
    /// This node does not lead, or has no database open.
    #[error("this node has no database open as the primary")]
    NotPrimary,
    /// The database has been written without this log, so its writes and the log's may contradict each other.
    #[error("the database has had a writer (epoch {epoch}) that did not use this log")]
    ForeignWriter {
        /// That of the latest writer.
        epoch: u64,
    },
    /// The log has already let go of writes that this database lacks.
    #[error(
        "the database has tables up to sequence number {has}, but the log was trimmed up to {trimmed}: \
         is it the right path, or a backup?"
    )]
    DatabaseBehind {
        /// How far its tables go.
        has: u64,
        /// How far they went when the log was last told.
        trimmed: u64,
    },
}
