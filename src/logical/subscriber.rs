//! A subscription: where each table's copy ends, and so where its stream begins.

use std::sync::Arc;

use super::copies::{Copied, Copies, Removals};
use super::publication::Period;
use super::reorder::Keep;
use super::tables::Tables;
use super::{LogicalError, Publication, Record, ReorderBuffer, TableId, Transaction};
use crate::lsn::Lsn;
use crate::replslot::{Lease, SlotError};

/// Decodes for one subscription: a [`ReorderBuffer`] that gives a table's changes only if they are
/// published and are not already in the consumer's copy of that table.
///
/// The subscription is stored with its slot. After a failure to decode or to store, every later
/// call fails. Reopen the subscriber from the slot, which loses nothing.
///
/// ```
/// # use syncrep::{Lsn, logical::*, replslot::*};
/// # let directory = tempfile::tempdir()?;
/// # let store = SlotStore::open(&directory, Lsn::ZERO)?;
/// # let lease = store.create(NewSlot::logical("feed", Lsn::ZERO, Lsn::ZERO), "me")?;
/// let (publication, orders) = (Publication::new(), TableId::new(1));
/// Subscriber::create(&lease, &publication, None)?;
/// let mut subscriber = Subscriber::open(lease, &publication, Lsn::ZERO, 16 << 20)?;
///
/// publication.add_table(orders, Lsn::new(10))?;
/// subscriber.push(Lsn::new(10), Record::Silence)?;
/// assert_eq!(subscriber.tables_to_copy(), [orders]);
/// let copy = subscriber.begin_copy(orders, Lsn::new(10))?;
/// // Give the consumer the table as of that position, durably. Then:
/// copy.finish()?;
/// assert!(subscriber.tables_to_copy().is_empty());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Subscriber {
    buffer: ReorderBuffer,
    tables: Tables,
}

impl Subscriber {
    /// Starts a subscription on a slot, durably and atomically.
    ///
    /// Pass `copied_at` if the consumer has a copy of the published tables that includes every
    /// commit up to that position, and was taken while the slot existed. With `None`, the consumer
    /// has nothing, and starts from the slot's confirmed position. The tables that it lacks appear
    /// in [`tables_to_copy`](Self::tables_to_copy).
    ///
    /// # Errors
    ///
    /// [`SlotError::Gap`] if the slot starts after the copy. Also if the slot is physical or
    /// already has a subscription, or the write fails.
    pub fn create(
        lease: &Lease,
        publication: &Publication,
        copied_at: Option<Lsn>,
    ) -> Result<(), LogicalError> {
        let slot = lease.info()?;
        if slot.kind() != crate::Kind::Logical {
            return Err(LogicalError::PhysicalSlot);
        }
        if !lease.attachment()?.is_empty() {
            return Err(LogicalError::AlreadySubscribed);
        }
        let start = copied_at.unwrap_or(slot.confirmed());
        lease.check_resume(start)?;
        publication.rewind_with(lease);
        // For a table added later, some transaction may have rows in neither copy nor stream.
        let reader = publication.reader(slot.restart())?;
        let removals =
            if reader.known() >= start { Removals::Complete } else { Removals::Incomplete };
        let copies = reader.tables().into_iter().filter_map(|table| {
            let since = reader.added_at(table, slot.restart())?;
            let until = match reader.period(table, since).0 {
                Period::EndedAt(removed) if removed < start => Some(removed),
                _ => None,
            };
            Some((table, Copied { since, at: copied_at?, until }))
        });
        Ok(Copies::create(lease, &copies.collect(), removals, start)?)
    }

    /// Resumes the slot's subscription, as [`ReorderBuffer::open`] does.
    ///
    /// # Errors
    ///
    /// [`LogicalError::NotSubscribed`] if the slot has no subscription.
    /// [`LogicalError::PublicationDiffers`] if the publication's history differs from what the
    /// subscription saw before. If the publication is not yet known at the difference, a later call
    /// returns that error, before any row is skipped. Otherwise as for [`ReorderBuffer::open`].
    pub fn open(
        lease: Lease,
        publication: &Publication,
        from: Lsn,
        memory_budget: usize,
    ) -> Result<Self, LogicalError> {
        // Checked first, since opening the buffer clears spill files and can fail for other
        // reasons.
        if lease.attachment()?.is_empty() {
            return Err(LogicalError::NotSubscribed);
        }
        publication.rewind_with(&lease);
        let buffer = ReorderBuffer::open(lease, from, memory_budget)?;
        Ok(Self { tables: Tables::open(Arc::clone(&buffer.lease), publication)?, buffer })
    }

    /// As [`ReorderBuffer::position`].
    pub fn position(&self) -> Lsn {
        self.buffer.position()
    }

    /// As [`ReorderBuffer::push`]. The transaction may turn out to have no changes.
    ///
    /// # Errors
    ///
    /// As for [`ReorderBuffer::push`], or if the publication [differs](LogicalError::PublicationDiffers).
    pub fn push(
        &mut self,
        lsn: Lsn,
        record: Record<'_>,
    ) -> Result<Option<Transaction<'_>>, LogicalError> {
        if let Record::Change { table, .. } = record {
            return self.buffer.attempt(|buffer| {
                let keep =
                    if self.tables.may_stream(table, lsn)? { Keep::Data } else { Keep::Nothing };
                buffer.take(lsn, record, keep).map(|()| None)
            });
        }
        self.buffer.attempt(|buffer| self.tables.catch_up(lsn.max(buffer.position())))?;
        let Some(mut transaction) = self.buffer.push(lsn, record)? else { return Ok(None) };
        let tables = &mut self.tables;
        transaction.filter = Some(Box::new(move |change| tables.streams(change, lsn)));
        Ok(Some(transaction))
    }

    /// As [`ReorderBuffer::acknowledge`]. Once a table has been copied, the slot goes no further
    /// than the publication is [known](Publication::advance).
    ///
    /// # Errors
    ///
    /// As for [`ReorderBuffer::acknowledge`].
    pub fn acknowledge(&mut self, lsn: Lsn) -> Result<(), LogicalError> {
        let known = self.buffer.attempt(|buffer| self.tables.catch_up(buffer.position()))?;
        self.buffer.acknowledge(lsn.min(known))?;
        self.tables.follow_slot(&self.buffer.lease.info()?);
        Ok(())
    }

    /// The published tables that the consumer lacks, and that can be copied now. A table's changes
    /// are not streamed until it is copied, so call this after a restart too.
    ///
    /// A transaction that was open when a table was added may have earlier rows that are not
    /// published. Only a copy taken after it ends has those rows, so the table is not listed until
    /// every such transaction has ended.
    pub fn tables_to_copy(&self) -> Vec<TableId> {
        self.tables.to_copy(self.position(), self.buffer.oldest_open())
    }

    /// Durably forgets that `table` was copied, as when the consumer's copy is damaged. The table
    /// is not streamed until it has been [copied](Self::tables_to_copy) again. Other subscribers of
    /// the publication are not affected.
    ///
    /// # Errors
    ///
    /// If that cannot be recorded.
    pub fn copy_again(&mut self, table: TableId) -> Result<(), LogicalError> {
        self.set_copy(table, None)
    }

    fn set_copy(&mut self, table: TableId, copy: Option<Copied>) -> Result<(), LogicalError> {
        // A write that failed may still have landed, so nothing may go on from what is in memory.
        self.buffer.attempt(|buffer| {
            buffer.lease.check_decoding()?;
            self.tables.set_copy(table, copy, buffer.position())
        })
    }

    /// Begins a table's copy, from a snapshot with exactly the commits up to `snapshot`. Streaming
    /// pauses until the copy is finished or dropped. The copy must *replace* the consumer's rows of
    /// the table, so that repeating it after a crash is idempotent.
    ///
    /// # Errors
    ///
    /// If the table is not one [to copy](Self::tables_to_copy), or the slot has been taken over.
    /// [`SlotError::Gap`] if the stream is already past the snapshot.
    pub fn begin_copy(
        &mut self,
        table: TableId,
        snapshot: Lsn,
    ) -> Result<TableCopy<'_>, LogicalError> {
        self.buffer.attempt(|buffer| {
            buffer.lease.check_decoding()?;
            self.tables.catch_up(buffer.position())
        })?;
        let since = self.tables.lacks(table, self.position());
        let since = since.filter(|&since| since <= self.buffer.oldest_open());
        let since = since.ok_or(LogicalError::NotReadyToCopy(table))?;
        let oldest = self.buffer.horizon();
        if snapshot < oldest {
            return Err(SlotError::Gap { wanted: snapshot, oldest }.into());
        }
        Ok(TableCopy {
            subscriber: self,
            table,
            copied: Copied { since, at: snapshot, until: None },
        })
    }
}

/// A table's copy in progress. Dropping it leaves the table to be copied again.
#[derive(Debug)]
#[must_use = "the table is not streamed until the copy is finished"]
pub struct TableCopy<'a> {
    subscriber: &'a mut Subscriber,
    table: TableId,
    copied: Copied,
}

impl TableCopy<'_> {
    /// Records that the consumer has stored the copy durably. The table's commits after the
    /// snapshot are then streamed.
    ///
    /// # Errors
    ///
    /// If the write fails. Reopen the subscriber: [`Subscriber::tables_to_copy`] then says whether
    /// the table must be copied again.
    pub fn finish(self) -> Result<(), LogicalError> {
        self.subscriber.set_copy(self.table, Some(self.copied))
    }
}
