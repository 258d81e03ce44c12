//! A change, as it comes back out of the reorder buffer.

use super::{TableId, Xid};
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
    /// The position of the change itself, not of its commit.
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
