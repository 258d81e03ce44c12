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
/// published and are not in its copy.
///
/// Its state is stored with its slot. After a failure to decode or to store, it refuses everything:
/// open it again from the slot, which loses nothing.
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
    /// Starts a subscription on a slot, durably and in one step.
    ///
    /// With `copied_at`, the consumer has a copy of the published tables with every commit up to
    /// there, taken while the slot existed. With `None` it has nothing, and starts from the slot's
    /// confirmed position. Whatever it lacks turns up in [`tables_to_copy`](Self::tables_to_copy).
    ///
    /// # Errors
    ///
    /// [`SlotError::Gap`] if the slot starts after the copy. Also if it has a subscription, or the
    /// write fails.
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
    /// [`LogicalError::NotSubscribed`] if it has none yet. [`LogicalError::PublicationDiffers`] if
    /// the publication is not the one that it saw before; where that is not known yet, a later call
    /// says so before any row is skipped. Otherwise as for that function.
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
    /// As for that method, or if the publication [differs](LogicalError::PublicationDiffers).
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
    /// As for that method.
    pub fn acknowledge(&mut self, lsn: Lsn) -> Result<(), LogicalError> {
        let known = self.buffer.attempt(|buffer| self.tables.catch_up(buffer.position()))?;
        self.buffer.acknowledge(lsn.min(known))?;
        self.tables.follow_slot(&self.buffer.lease.info()?);
        Ok(())
    }

    /// The published tables that the consumer lacks, and that can be copied now. Their changes are
    /// not streamed, so ask after a restart too.
    ///
    /// Transactions that were open when a table was added have rows that are not published. Only a
    /// copy taken after they end will have those, so until then the table is not listed.
    pub fn tables_to_copy(&self) -> Vec<TableId> {
        self.tables.to_copy(self.position(), self.buffer.oldest_open())
    }

    /// Forgets this subscriber's copy of `table`, durably, as when the consumer's is damaged. The
    /// table is not streamed until it has been [copied](Self::tables_to_copy) again. Other
    /// subscribers of the publication are not affected.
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

    /// Begins a table's copy, from a snapshot with exactly the commits up to `snapshot`. The
    /// stream stands still meanwhile. The copy must *replace* what the consumer has of the table,
    /// since after a crash it is made again.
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
    /// The consumer has the copy, durably: the stream takes over from its snapshot.
    ///
    /// # Errors
    ///
    /// If that cannot be recorded. Once it is opened again, the subscriber says whether the table
    /// is still to be copied.
    pub fn finish(self) -> Result<(), LogicalError> {
        self.subscriber.set_copy(self.table, Some(self.copied))
    }
}
