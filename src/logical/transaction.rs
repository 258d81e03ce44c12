//! A committed transaction on its way out.

use std::fmt;

use super::aborted::Aborted;
use super::log::Reader;
use super::{LogicalError, TableId, Xid};
use crate::lsn::Lsn;

/// One change of a committed transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change<'a> {
    /// The subtransaction that made it, or else the transaction.
    pub(super) xid: Xid,
    pub(super) lsn: Lsn,
    pub(super) table: TableId,
    pub(super) data: &'a [u8],
}

impl<'a> Change<'a> {
    /// Its own position in the WAL.
    pub fn lsn(&self) -> Lsn {
        self.lsn
    }

    /// The table that it changes.
    pub fn table(&self) -> TableId {
        self.table
    }

    /// The host's bytes.
    pub fn data(&self) -> &'a [u8] {
        self.data
    }
}

type Filter<'a> = Box<dyn FnMut(&Change<'_>) -> Result<bool, LogicalError> + Send + Sync + 'a>;

/// A committed transaction. Its buffer takes no more records until this is dropped.
#[must_use = "its changes are not offered again"]
pub struct Transaction<'a> {
    pub(super) xid: Xid,
    pub(super) commit: Lsn,
    pub(super) reader: Reader,
    pub(super) aborted: Aborted,
    pub(super) filter: Option<Filter<'a>>,
    /// The reorder buffer's own flag. A failed read sets it, so that the buffer refuses to go on
    /// past lost changes.
    pub(super) failed: &'a mut bool,
}

impl Transaction<'_> {
    /// The top-level transaction's id.
    pub fn xid(&self) -> Xid {
        self.xid
    }

    /// The end of its commit record. A consumer stores this together with the changes.
    pub fn commit_lsn(&self) -> Lsn {
        self.commit
    }

    /// The next change, in the order of the WAL. Only `Ok(None)` means that there are no more.
    ///
    /// # Errors
    ///
    /// If a spill file is damaged or cannot be read, or the publication is not known at a change or
    /// [differs](LogicalError::PublicationDiffers). The consumer must then roll back what it has of
    /// this transaction.
    #[inline]
    pub fn next_change(&mut self) -> Result<Option<Change<'_>>, LogicalError> {
        if std::mem::replace(self.failed, true) {
            return Err(LogicalError::Failed);
        }
        while self.reader.advance()? {
            let change = self.reader.current();
            if !self.aborted.contains(change.xid)?
                && self.filter.as_mut().map_or(Ok(true), |wants| wants(&change))?
            {
                *self.failed = false;
                return Ok(Some(self.reader.current()));
            }
        }
        *self.failed = false;
        Ok(None)
    }
}

impl fmt::Debug for Transaction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Transaction");
        fields.field("xid", &self.xid).field("commit", &self.commit).finish_non_exhaustive()
    }
}
