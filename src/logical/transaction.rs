//! A committed transaction on its way out.

use std::fmt;
use std::task::Poll;

use super::aborted::Aborted;
use super::log::Reader;
use super::{Change, LogicalError, Xid};
use crate::lsn::Lsn;
use crate::replslot::Lease;

/// [`Transaction::poll_change`] returns once it has passed over this many bytes of changes.
const MOST_SKIPPED_BYTES: usize = 1 << 20;

type Filter<'a> = Box<dyn FnMut(&Change<'_>) -> Result<bool, LogicalError> + Send + Sync + 'a>;

/// A committed transaction. Its buffer takes no more records until this is dropped.
#[must_use = "its changes are not offered again"]
pub struct Transaction<'a> {
    pub(super) xid: Xid,
    pub(super) commit: Lsn,
    pub(super) reader: Reader,
    pub(super) aborted: Aborted,
    pub(super) filter: Option<Filter<'a>>,
    pub(super) lease: &'a Lease,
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
    /// This may block for a long time, reading past changes that are not delivered. A host that
    /// must send keepalives meanwhile calls [`poll_change`](Self::poll_change).
    ///
    /// # Errors
    ///
    /// If a spill file is damaged or cannot be read, the slot has been taken over, or the publication is
    /// not known at a change's position or [differs](LogicalError::PublicationDiffers). The consumer must
    /// then roll back what it has of this transaction.
    #[inline]
    pub fn next_change(&mut self) -> Result<Option<Change<'_>>, LogicalError> {
        loop {
            if let Poll::Ready(is_found) = self.seek()? {
                return Ok(is_found.then(|| self.reader.current()));
            }
        }
    }

    /// Like [`next_change`](Self::next_change), but `Pending` after skipping each 1 MiB of changes that
    /// were rolled back or are not for this consumer. No wake-up follows: just call this again.
    ///
    /// # Errors
    ///
    /// As for [`next_change`](Self::next_change).
    #[inline]
    pub fn poll_change(&mut self) -> Result<Poll<Option<Change<'_>>>, LogicalError> {
        Ok(self.seek()?.map(|is_found| is_found.then(|| self.reader.current())))
    }

    /// Moves the reader to the next change for the consumer, and says whether there is one.
    #[inline]
    fn seek(&mut self) -> Result<Poll<bool>, LogicalError> {
        if std::mem::replace(self.failed, true) {
            return Err(LogicalError::Failed);
        }
        let mut skipped = 0;
        let outcome = loop {
            let Some(bytes) = self.reader.advance() else {
                // This comes before the end too, so that a displaced decoder completes nothing.
                self.lease.check_decoding()?;
                if !self.reader.next_window()? {
                    break Poll::Ready(false);
                }
                self.aborted.load(self.reader.xids())?;
                continue;
            };
            let change = self.reader.current();
            if !self.aborted.contains(change.xid)
                && self.filter.as_mut().map_or(Ok(true), |wants| wants(&change))?
            {
                break Poll::Ready(true);
            }
            skipped += bytes;
            if skipped >= MOST_SKIPPED_BYTES {
                break Poll::Pending;
            }
        };
        *self.failed = false;
        Ok(outcome)
    }
}

impl fmt::Debug for Transaction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Transaction");
        fields.field("xid", &self.xid).field("commit", &self.commit).finish_non_exhaustive()
    }
}
