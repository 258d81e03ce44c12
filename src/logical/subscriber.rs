//! A subscription: where each table's copy ends, and so where its stream begins.

use std::collections::BTreeMap;

use super::{
    LogicalError, Publication, PublicationReader, Record, ReorderBuffer, TableId, Transaction,
};
use crate::lsn::Lsn;
use crate::replslot::{Lease, SlotError};

/// The first byte of what is stored in the slot's file. docs/formats.md gives the rest.
const FORMAT: u8 = 1;

#[derive(Clone, Copy, Debug)]
struct Copied {
    /// Where the table was added. If it is removed and added again, it needs a new copy.
    since: Lsn,
    /// The copy has the commits up to here.
    at: Lsn,
}

type Copies = BTreeMap<TableId, Copied>;

/// Decodes for one subscription: a [`ReorderBuffer`] that gives a table's changes only if they are
/// published and are not in its copy.
///
/// Its state is in the slot's own file, so state, slot and position change together or not at all.
#[derive(Debug)]
pub struct Subscriber {
    buffer: ReorderBuffer,
    publication: PublicationReader,
    copies: Copies,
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
        // For a table added later, some transaction may have rows in neither copy nor stream.
        let tables = publication.reader(slot.restart())?.tables_at(slot.restart());
        let copies = tables
            .into_iter()
            .filter_map(|(table, since)| Some((table, Copied { since, at: copied_at? })));
        Ok(lease.attach(encode(&copies.collect()), start)?)
    }

    /// Resumes the slot's subscription, as [`ReorderBuffer::open`] does.
    ///
    /// # Errors
    ///
    /// [`LogicalError::NotSubscribed`] if it has none yet, and otherwise as for that function.
    pub fn open(
        lease: Lease,
        publication: &Publication,
        from: Lsn,
        memory_budget: usize,
    ) -> Result<Self, LogicalError> {
        let stored = lease.attachment()?;
        let copies = match stored.split_first().ok_or(LogicalError::NotSubscribed)? {
            (&FORMAT, entries) => decode(entries),
            (&version, _) => {
                return Err(SlotError::UnknownVersion {
                    path: lease.path(),
                    version: version.into(),
                }
                .into());
            }
        };
        let buffer = ReorderBuffer::open(lease, from, memory_budget)?;
        Ok(Self { publication: publication.reader(buffer.position())?, buffer, copies })
    }

    /// As [`ReorderBuffer::position`].
    pub fn position(&self) -> Lsn {
        self.buffer.position()
    }

    /// As [`ReorderBuffer::push`]. The transaction may turn out to have no changes.
    ///
    /// # Errors
    ///
    /// As for that method.
    pub fn push(
        &mut self,
        lsn: Lsn,
        record: Record<'_>,
    ) -> Result<Option<Transaction<'_>>, LogicalError> {
        let Some(mut transaction) = self.buffer.push(lsn, record)? else { return Ok(None) };
        let (publication, copies) = (&mut self.publication, &self.copies);
        // A table with no copy yet is skipped too: its copy will be taken after this commit.
        transaction.filter = Some(Box::new(move |change| {
            let since = publication.lookup(change.table, change.lsn)?.since;
            Ok(copies
                .get(&change.table)
                .is_some_and(|copy| Some(copy.since) == since && copy.at < lsn))
        }));
        Ok(Some(transaction))
    }

    /// As [`ReorderBuffer::acknowledge`].
    ///
    /// # Errors
    ///
    /// As for that method.
    pub fn acknowledge(&mut self, lsn: Lsn) -> Result<(), LogicalError> {
        self.buffer.acknowledge(lsn)?;
        self.publication.forget_before(self.buffer.lease.info()?.restart());
        Ok(())
    }

    fn ready(&self) -> impl Iterator<Item = (TableId, Lsn)> {
        // Transactions that were open when a table was added have rows that are not published.
        // Only a copy taken after they end will have those.
        let settled = self.buffer.oldest_open();
        self.publication.tables_at(self.position()).into_iter().filter(move |&(table, since)| {
            since <= settled && self.copies.get(&table).is_none_or(|copy| copy.since < since)
        })
    }

    /// The published tables that the consumer lacks, and that can be copied now.
    pub fn tables_to_copy(&self) -> Vec<TableId> {
        self.ready().map(|(table, _)| table).collect()
    }

    /// Begins a table's copy, from a snapshot with exactly the commits up to `snapshot`. The
    /// stream stands still meanwhile. The copy must *replace* what the consumer has of the table,
    /// since after a crash it is made again.
    ///
    /// # Errors
    ///
    /// If the table is not one [to copy](Self::tables_to_copy), or with [`SlotError::Gap`] if the
    /// stream is already past the snapshot.
    pub fn begin_copy(
        &mut self,
        table: TableId,
        snapshot: Lsn,
    ) -> Result<TableCopy<'_>, LogicalError> {
        let ready = self.ready().find(|&(ready, _)| ready == table);
        let (_, since) = ready.ok_or(LogicalError::NotReadyToCopy(table))?;
        let oldest = self.buffer.horizon();
        if snapshot < oldest {
            return Err(SlotError::Gap { wanted: snapshot, oldest }.into());
        }
        Ok(TableCopy { subscriber: self, table, copied: Copied { since, at: snapshot } })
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
    /// If that cannot be recorded. The table is then still to be copied.
    pub fn finish(self) -> Result<(), LogicalError> {
        let mut copies = self.subscriber.copies.clone();
        copies.insert(self.table, self.copied);
        self.subscriber.buffer.lease.attach(encode(&copies), Lsn::ZERO)?;
        self.subscriber.copies = copies;
        Ok(())
    }
}

fn encode(copies: &Copies) -> Vec<u8> {
    let words = copies.iter().flat_map(|(table, copy)| [table.0, copy.since.get(), copy.at.get()]);
    [FORMAT].into_iter().chain(words.flat_map(u64::to_be_bytes)).collect()
}

fn decode(entries: &[u8]) -> Copies {
    let entry = |bytes: &[u8]| {
        let word = |n: usize| u64::from_be_bytes(std::array::from_fn(|byte| bytes[8 * n + byte]));
        (TableId(word(0)), Copied { since: word(1).into(), at: word(2).into() })
    };
    entries.chunks_exact(24).map(entry).collect()
}
