//! Compares a subscription's copies with its publication, to say which changes to stream, which
//! tables to copy, and whether the two still agree.
//!
//! The publication is in memory, and the host rebuilds it after a restart. If the host rebuilt it
//! wrongly, rows would be skipped as unpublished. So each copy records where its table was added, and
//! where it was removed. No change of a copied table is skipped until the publication agrees with both.
//!
//! A removal is recorded before the slot passes it, so normally the record is *complete*: a removal
//! that is behind the slot and not on record never happened. It is incomplete while a copy is newer
//! than our knowledge of the WAL behind the slot, as after a migration. The publication's removals
//! are then trusted, until decoding and the publication have both reached the slot's position.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::copies::{Copied, Copies, Removals};
use super::publication::{Cursor, Period};
use super::{Change, LogicalError, Publication, PublicationReader, TableId};
use crate::lsn::Lsn;
use crate::replslot::{Lease, SlotInfo};

#[derive(Debug)]
pub(super) struct Tables {
    publication: PublicationReader,
    copies: Copies,
    /// The published tables that have no copy, each with where it was added.
    lacking: BTreeMap<TableId, Lsn>,
    /// How many of the publication's additions and removals `lacking` and `copies` reflect.
    cursor: Cursor,
    /// The slot's confirmed position.
    acknowledged: Lsn,
}

impl Tables {
    pub(super) fn open(lease: Arc<Lease>, publication: &Publication) -> Result<Self, LogicalError> {
        let slot = lease.info()?;
        let mut tables = Self {
            publication: publication.reader(slot.restart())?,
            copies: Copies::open(lease)?,
            lacking: BTreeMap::new(),
            cursor: Cursor::NOTHING_SEEN,
            acknowledged: slot.confirmed(),
        };
        tables.catch_up(slot.restart())?;
        Ok(tables)
    }

    /// Takes in the additions and removals up to `position`. Returns how far the consumer's
    /// acknowledgements may go: not past a removal that the host has yet to make known.
    pub(super) fn catch_up(&mut self, position: Lsn) -> Result<Lsn, LogicalError> {
        let news = self.publication.news(self.cursor, position);
        let completes = !self.copies.is_complete() && news.known.min(position) >= self.acknowledged;
        for table in news.tables.filter(|_| !completes).unwrap_or_else(|| self.all()) {
            self.review(table, position)?;
        }
        if completes {
            self.copies.set_removals(Removals::Complete)?;
        }
        self.cursor = news.cursor;
        Ok(if self.copies.by_table().is_empty() { Lsn::MAX } else { news.known })
    }

    fn all(&self) -> BTreeSet<TableId> {
        let ours = self.copies.by_table().keys().chain(self.lacking.keys()).copied();
        ours.chain(self.publication.tables()).collect()
    }

    pub(super) fn follow_slot(&mut self, slot: &SlotInfo) {
        self.acknowledged = slot.confirmed();
        self.publication.forget_before(slot.restart());
    }

    /// Whether a change to `table` at `lsn` has to be kept until its commit. One that is known not
    /// to be published does not.
    pub(super) fn may_stream(&mut self, table: TableId, lsn: Lsn) -> Result<bool, LogicalError> {
        if !self.publication.lookup(table, lsn).is_ok_and(|it| !it.is_published()) {
            return Ok(true);
        }
        if self.copies.by_table().contains_key(&table) {
            self.review(table, lsn)?;
        }
        Ok(false)
    }

    /// Whether to stream a change of the transaction that commits at `commit`.
    pub(super) fn streams(
        &mut self,
        change: &Change<'_>,
        commit: Lsn,
    ) -> Result<bool, LogicalError> {
        let since = self.publication.lookup(change.table, change.lsn)?.since;
        // A table with no copy yet is skipped too: its copy will be taken after this commit.
        let copy = self.copies.by_table().get(&change.table).filter(|copy| copy.at < commit);
        let Some(copy) = copy else { return Ok(false) };
        if since == Some(copy.since) && copy.until.is_none_or(|until| change.lsn < until) {
            return Ok(true);
        }
        self.review(change.table, commit).map(|()| false)
    }

    fn review(&mut self, table: TableId, position: Lsn) -> Result<(), LogicalError> {
        match self.copies.by_table().get(&table) {
            Some(copy) if copy.is_obsolete(self.publication.from()) => self.copies.discard(table),
            Some(&copy) => self.check(table, copy, position)?,
            None => {}
        }
        match self.lacks(table, position) {
            Some(since) => self.lacking.insert(table, since),
            None => self.lacking.remove(&table),
        };
        Ok(())
    }

    /// Compares a copy with the publication as far as that is known, and records its removal.
    fn check(&mut self, table: TableId, copy: Copied, position: Lsn) -> Result<(), LogicalError> {
        let differs_at = |lsn| Err(LogicalError::PublicationDiffers { table, lsn });
        let (period, known) = self.publication.period(table, copy.since);
        let is_complete = self.copies.is_complete();
        match (period, copy.until) {
            (Period::NeverBegan, None)
                if !is_complete && self.publication.may_have_trimmed(table, copy.since) =>
            {
                Ok(self.copies.set(table, None)?)
            }
            (Period::NeverBegan, _) if copy.since < known => differs_at(copy.since),
            (Period::Lasts, Some(until)) if until < known => differs_at(until),
            (Period::EndedAt(removed), Some(until)) if removed != until => differs_at(until),
            (Period::EndedAt(removed), None) if is_complete && removed < self.acknowledged => {
                differs_at(removed)
            }
            (Period::EndedAt(removed), None) if removed <= position => {
                // A table that is added and removed at one position could be added there once more.
                // This copy would then be taken for that addition's, so it is forgotten.
                let ended =
                    (removed > copy.since).then_some(Copied { until: Some(removed), ..copy });
                Ok(self.copies.set(table, ended)?)
            }
            _ => Ok(()),
        }
    }

    /// Where the table was added, if it is published at `position` and has no copy since then.
    pub(super) fn lacks(&self, table: TableId, position: Lsn) -> Option<Lsn> {
        let copy = self.copies.by_table().get(&table);
        let since = self.publication.added_at(table, position)?;
        copy.is_none_or(|copy| copy.since < since).then_some(since)
    }

    /// Every table that the consumer [lacks](Self::lacks), and that was added by `settled`.
    pub(super) fn to_copy(&self, position: Lsn, settled: Lsn) -> Vec<TableId> {
        let changed = self.publication.news(self.cursor, position).tables;
        let changed = changed.unwrap_or_else(|| self.all());
        let as_before = self.lacking.iter().filter(|(table, _)| !changed.contains(table));
        let afresh =
            changed.iter().filter_map(|&table| Some((table, self.lacks(table, position)?)));
        let lacking = as_before.map(|(&table, &since)| (table, since)).chain(afresh);
        let mut tables: Vec<_> =
            lacking.filter_map(|(table, since)| (since <= settled).then_some(table)).collect();
        tables.sort_unstable();
        tables
    }

    /// Records a table's copy, or with `None` that it needs a new one.
    pub(super) fn set_copy(
        &mut self,
        table: TableId,
        copy: Option<Copied>,
        position: Lsn,
    ) -> Result<(), LogicalError> {
        if copy.is_some() && self.publication.known().min(position) < self.acknowledged {
            self.copies.set_removals(Removals::Incomplete)?;
        }
        self.copies.set(table, copy)?;
        self.review(table, position)
    }
}
