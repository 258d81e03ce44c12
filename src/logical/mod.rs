//! Building blocks for logical replication that loses and repeats no row.
//!
//! Changes are opaque bytes: parsing WAL and storing rows stay with the host.
//!
//! - A [`ReorderBuffer`] turns interleaved [`Record`]s into whole transactions, in commit order.
//! - A [`Publication`] says whether a table was published at a change's own position.
//! - A [`Subscriber`] combines the two, and starts each table's stream exactly where its initial
//!   copy ends.
//!
//! ```
//! use syncrep::logical::{Record, ReorderBuffer, TableId, Xid};
//! use syncrep::replslot::{NewSlot, SlotStore};
//! use syncrep::Lsn;
//!
//! # let directory = tempfile::tempdir()?;
//! let store = SlotStore::open(&directory, Lsn::ZERO)?;
//! let lease = store.create(NewSlot::logical("feed", Lsn::ZERO, Lsn::ZERO), "me")?;
//! let mut buffer = ReorderBuffer::open(lease, Lsn::ZERO, 16 << 20)?;
//!
//! let (xid, table) = (Xid::new(700), TableId::new(1));
//! let change = Record::Change { xid, subtransaction: None, table, data: b"a row" };
//! buffer.push(Lsn::new(10), change)?;
//! let mut transaction = buffer.push(Lsn::new(30), Record::Commit { xid })?.unwrap();
//! assert_eq!(transaction.next_change()?.unwrap().data(), b"a row");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod aborted;
mod change;
mod copies;
mod delivered;
mod error;
mod log;
mod publication;
mod reorder;
mod spill;
mod subscriber;
mod tables;
mod transaction;

pub use self::change::Change;
pub use self::error::LogicalError;
pub use self::publication::Publication;
use self::publication::PublicationReader;
pub use self::reorder::ReorderBuffer;
pub use self::subscriber::{Subscriber, TableCopy};
pub use self::transaction::Transaction;

/// A transaction's id, which must not be reused while the slot still needs its WAL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Xid(u64);

impl Xid {
    /// The transaction with this number.
    pub const fn new(id: u64) -> Self {
        Self(id)
    }

    /// Its number.
    pub const fn get(self) -> u64 {
        self.0
    }
}

/// A table's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TableId(u64);

impl TableId {
    /// The table with this number.
    pub const fn new(id: u64) -> Self {
        Self(id)
    }

    /// Its number.
    pub const fn get(self) -> u64 {
        self.0
    }
}

/// What the host has decoded from the WAL.
///
/// A `Change` is given at the position where its WAL record *starts*, and every other variant where its
/// record *ends*. Records name their top-level transaction, so that decoding can start anywhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Record<'a> {
    /// A change to a table.
    Change {
        /// The top-level transaction.
        xid: Xid,
        /// The subtransaction that made it, if one did.
        subtransaction: Option<Xid>,
        /// The table.
        table: TableId,
        /// Whatever the host needs to apply it.
        data: &'a [u8],
    },
    /// Commits a transaction, with those of its subtransactions that were not aborted.
    Commit {
        /// The top-level transaction.
        xid: Xid,
    },
    /// Rolls back a transaction. The host must also push an `Abort` for each transaction that a
    /// crash cut short.
    Abort {
        /// The top-level transaction.
        xid: Xid,
    },
    /// Rolls back one subtransaction's own changes. Each subtransaction nested in it needs its own
    /// record.
    AbortSubtransaction {
        /// The top-level transaction.
        xid: Xid,
        /// The subtransaction.
        subtransaction: Xid,
    },
    /// WAL with nothing to decode, so that the slot can move past it.
    Silence,
}
