//! Which tables were published, at every position that somebody still reads.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::{LogicalError, TableId};
use crate::lsn::Lsn;
use crate::sync::Mutex;

/// A set of tables, versioned by position. Cheap to clone.
///
/// Those who write to the tables never touch it, so changing it blocks none of them. It is kept in
/// memory: after a restart, the host replays its additions and removals, in order and each at the
/// position that it had.
#[derive(Clone, Debug, Default)]
pub struct Publication(Arc<Mutex<History>>);

#[derive(Debug, Default)]
struct History {
    /// Where each table was added, removed, added again, and so on.
    tables: BTreeMap<TableId, Vec<Lsn>>,
    known: Range<Lsn>,
    /// How many readers need each position onwards.
    readers: BTreeMap<Lsn, usize>,
}

/// Whether a table is published, and the positions for which that answer holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Membership {
    /// Where it was added, if it is published.
    pub(super) since: Option<Lsn>,
    interval: Range<Lsn>,
}

impl Membership {
    /// Whether the table is published.
    pub fn is_published(&self) -> bool {
        self.since.is_some()
    }

    /// The answer must not be used outside these positions.
    pub fn interval(&self) -> Range<Lsn> {
        self.interval.clone()
    }
}

impl Publication {
    /// With no tables, and known nowhere.
    pub fn new() -> Self {
        Self::default()
    }

    /// Publishes the changes to `table` at `lsn` and after: the end of the commit that adds it.
    ///
    /// # Errors
    ///
    /// If the publication is already [known](Self::advance) there.
    pub fn add_table(&self, table: TableId, lsn: Lsn) -> Result<(), LogicalError> {
        self.set(table, lsn, true)
    }

    /// Stops publishing the changes to `table` at `lsn` and after.
    ///
    /// # Errors
    ///
    /// If the publication is already [known](Self::advance) there.
    pub fn remove_table(&self, table: TableId, lsn: Lsn) -> Result<(), LogicalError> {
        self.set(table, lsn, false)
    }

    fn set(&self, table: TableId, lsn: Lsn, published: bool) -> Result<(), LogicalError> {
        let mut history = self.0.lock();
        if lsn < history.known.end {
            return Err(LogicalError::OutOfOrder { lsn, earliest: history.known.end });
        }
        history.known.end = lsn;
        let turns = history.tables.entry(table).or_default();
        if (turns.len() % 2 == 1) != published {
            turns.push(lsn);
        }
        Ok(())
    }

    /// Says that every addition and removal before `lsn` has been made. Until then, readers are
    /// refused there.
    pub fn advance(&self, lsn: Lsn) {
        let known = &mut self.0.lock().known;
        known.end = known.end.max(lsn);
    }

    /// Lets the versions before `lsn` go, as far as no reader needs them. Give it what
    /// [`SlotStore::trim`](crate::replslot::SlotStore::trim) returned, which speaks for the slots
    /// that have no reader just now.
    pub fn trim(&self, lsn: Lsn) {
        let mut history = self.0.lock();
        let oldest = history.readers.keys().copied().fold(lsn.min(history.known.end), Lsn::min);
        history.known.start = history.known.start.max(oldest);
        history.tables.retain(|_, turns| {
            // In pairs, so that odd still means published.
            turns.drain(..turns.partition_point(|&turn| turn <= oldest) / 2 * 2);
            !turns.is_empty()
        });
    }

    /// A reader that keeps the versions from `from` on.
    ///
    /// # Errors
    ///
    /// If those have been [trimmed](Self::trim).
    pub fn reader(&self, from: Lsn) -> Result<PublicationReader, LogicalError> {
        let mut history = self.0.lock();
        if from < history.known.start {
            return Err(LogicalError::Forgotten(from));
        }
        *history.readers.entry(from).or_default() += 1;
        Ok(PublicationReader { publication: self.clone(), from, cache: BTreeMap::new() })
    }
}

impl History {
    fn release(&mut self, from: Lsn) {
        if let Some(readers) = self.readers.get_mut(&from) {
            *readers -= 1;
        }
        self.readers.retain(|_, readers| *readers > 0);
    }
}

/// Looks tables up in a [`Publication`], through a cache of its own.
#[derive(Debug)]
pub struct PublicationReader {
    publication: Publication,
    from: Lsn,
    cache: BTreeMap<TableId, Membership>,
}

impl PublicationReader {
    /// Whether a change to `table` at `lsn` is published. Ask with the change's own position, not
    /// its commit's.
    ///
    /// # Errors
    ///
    /// If `lsn` is not known yet, or is before what this reader keeps.
    pub fn lookup(&mut self, table: TableId, lsn: Lsn) -> Result<Membership, LogicalError> {
        if lsn < self.from {
            return Err(LogicalError::Forgotten(lsn));
        }
        if let Some(cached) = self.cache.get(&table).filter(|cached| cached.interval.contains(&lsn))
        {
            return Ok(cached.clone());
        }
        let history = self.publication.0.lock();
        if lsn >= history.known.end {
            return Err(LogicalError::NotYetKnown(lsn));
        }
        let turns = history.tables.get(&table).map_or(&[][..], Vec::as_slice);
        let (before, after) = turns.split_at(turns.partition_point(|&turn| turn <= lsn));
        let start = before.last().map_or(self.from, |&turn| turn.max(self.from));
        let interval = start..after.first().map_or(history.known.end, |&turn| turn);
        let membership = Membership { since: added_at(before), interval };
        self.cache.insert(table, membership.clone());
        Ok(membership)
    }

    /// The tables that are published at `lsn` as far as is known, each with where it was added.
    pub(super) fn tables_at(&self, lsn: Lsn) -> Vec<(TableId, Lsn)> {
        let history = self.publication.0.lock();
        let since = |turns: &[Lsn]| added_at(&turns[..turns.partition_point(|&turn| turn <= lsn)]);
        history.tables.iter().filter_map(|(&table, turns)| Some((table, since(turns)?))).collect()
    }

    /// Stops keeping the versions before `lsn` from being [trimmed](Publication::trim).
    pub fn forget_before(&mut self, lsn: Lsn) {
        if lsn > self.from {
            let mut history = self.publication.0.lock();
            *history.readers.entry(lsn).or_default() += 1;
            history.release(std::mem::replace(&mut self.from, lsn));
            self.cache.retain(|_, cached| cached.interval.end > lsn);
        }
    }
}

fn added_at(turns: &[Lsn]) -> Option<Lsn> {
    turns.last().copied().filter(|_| turns.len() % 2 == 1)
}

impl Drop for PublicationReader {
    fn drop(&mut self) {
        self.publication.0.lock().release(self.from);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_go_once_no_reader_needs_them() {
        let (publication, table) = (Publication::new(), TableId(1));
        let [mut fast, slow] = [0, 25].map(|from| publication.reader(Lsn::new(from)).unwrap());
        for turn in 1..=101 {
            publication.set(table, Lsn::new(turn * 10), turn % 2 == 1).unwrap();
        }
        let versions = || {
            publication.trim(Lsn::MAX);
            publication.0.lock().tables[&table].len()
        };
        fast.forget_before(Lsn::new(2000));
        assert_eq!(versions(), 99);
        drop(slow);
        assert_eq!(versions(), 1);
        assert_eq!(fast.tables_at(Lsn::new(2000)), [(table, Lsn::new(1010))]);
    }
}
