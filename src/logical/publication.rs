//! Which tables were published, at every position that somebody still reads.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use super::{LogicalError, TableId};
use crate::lsn::Lsn;
use crate::sync::Mutex;

/// A set of tables, versioned by position. Cheap to clone.
///
/// Those who write to the tables never touch it, so changing it blocks none of them. It is kept in
/// memory: after a restart, the host replays its additions and removals, in order and each at the
/// position that it had. Those of a table that was removed before every slot's restart position may
/// be left out.
#[derive(Clone, Debug, Default)]
pub struct Publication(Arc<Mutex<History>>);

#[derive(Debug, Default)]
struct History {
    /// Each table's *turns*: where it was added, removed, added again, and so on.
    tables: BTreeMap<TableId, Vec<Lsn>>,
    /// The same turns in the order in which they were made, less those that were trimmed.
    log: VecDeque<(Lsn, TableId)>,
    /// How many have been trimmed from `log`.
    trimmed: u64,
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
            history.log.push_back((lsn, table));
        } else if turns.is_empty() {
            history.tables.remove(&table);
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
        // Not those at `oldest` itself: a reader may not have seen them yet.
        while let Some(&(_, table)) = history.log.front().filter(|&&(turn, _)| turn < oldest) {
            history.log.pop_front();
            history.trimmed += 1;
            let Some(turns) = history.tables.get_mut(&table) else { continue };
            // In pairs, so that odd still means published.
            turns.drain(..turns.partition_point(|&turn| turn < oldest) / 2 * 2);
            if turns.is_empty() {
                history.tables.remove(&table);
            }
        }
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
        Ok(PublicationReader {
            publication: self.clone(),
            from,
            cache: BTreeMap::new(),
            pruned_to: 0,
        })
    }
}

impl History {
    fn release(&mut self, from: Lsn) {
        match self.readers.get_mut(&from) {
            Some(readers) if *readers > 1 => *readers -= 1,
            _ => _ = self.readers.remove(&from),
        }
    }

    fn turns(&self, table: TableId) -> &[Lsn] {
        self.tables.get(&table).map_or(&[], Vec::as_slice)
    }
}

/// Looks tables up in a [`Publication`], through a cache of its own.
#[derive(Debug)]
pub struct PublicationReader {
    publication: Publication,
    from: Lsn,
    cache: BTreeMap<TableId, Membership>,
    /// How many answers the cache had left when it was last pruned.
    pruned_to: usize,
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
        let turns = history.turns(table);
        let (before, after) = turns.split_at(turns.partition_point(|&turn| turn <= lsn));
        let start = before.last().map_or(self.from, |&turn| turn.max(self.from));
        let interval = start..after.first().map_or(history.known.end, |&turn| turn);
        let membership = Membership { since: added_at(before), interval };
        self.cache.insert(table, membership.clone());
        Ok(membership)
    }

    /// Stops keeping the versions before `lsn` from being [trimmed](Publication::trim).
    pub fn forget_before(&mut self, lsn: Lsn) {
        if lsn > self.from {
            let mut history = self.publication.0.lock();
            *history.readers.entry(lsn).or_default() += 1;
            history.release(std::mem::replace(&mut self.from, lsn));
            // Only once it has doubled, so that this is cheap enough to call after every commit.
            if self.cache.len() > 2 * self.pruned_to {
                self.cache.retain(|_, cached| cached.interval.end > lsn);
                self.pruned_to = self.cache.len();
            }
        }
    }
}

/// How many of a publication's additions and removals a subscription has taken in.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cursor(Option<u64>);

impl Cursor {
    pub(super) const NOTHING_SEEN: Self = Self(None);
}

/// What has happened since a [`Cursor`].
pub(super) struct News {
    /// The tables that were added or removed, or `None` if any might have been.
    pub(super) tables: Option<BTreeSet<TableId>>,
    pub(super) cursor: Cursor,
    /// No addition or removal can be made before this any more.
    pub(super) known: Lsn,
}

/// A table's time in the publication, from a given addition until the removal that follows it.
#[derive(Clone, Copy)]
pub(super) enum Tenure {
    NeverBegan,
    Lasts,
    EndedAt(Lsn),
}

/// What a subscription asks. Each answer goes by as much as is known.
impl PublicationReader {
    /// The oldest position that it keeps.
    pub(super) fn from(&self) -> Lsn {
        self.from
    }

    /// No addition or removal can be made before this any more.
    pub(super) fn known(&self) -> Lsn {
        self.publication.0.lock().known.end
    }

    pub(super) fn tables(&self) -> Vec<TableId> {
        self.publication.0.lock().tables.keys().copied().collect()
    }

    /// Where `table` was added, if it is published at `lsn`.
    pub(super) fn added_at(&self, table: TableId, lsn: Lsn) -> Option<Lsn> {
        let history = self.publication.0.lock();
        let turns = history.turns(table);
        added_at(&turns[..turns.partition_point(|&turn| turn <= lsn)])
    }

    /// The tenure of `table` that began at `since`, and how far the publication is known.
    pub(super) fn tenure(&self, table: TableId, since: Lsn) -> (Tenure, Lsn) {
        let history = self.publication.0.lock();
        let turns = history.turns(table);
        // Additions are at the even places. This is the last one at or before `since`.
        let place = turns.partition_point(|&turn| turn <= since).saturating_sub(1) / 2 * 2;
        let tenure = match turns[place..] {
            [added] if added == since => Tenure::Lasts,
            [added, removed, ..] if added == since => Tenure::EndedAt(removed),
            _ => Tenure::NeverBegan,
        };
        (tenure, history.known.end)
    }

    /// Whether `table` could have been added at `since`, removed, and then trimmed.
    pub(super) fn may_have_let_go(&self, table: TableId, since: Lsn) -> bool {
        let history = self.publication.0.lock();
        since < history.known.start && history.turns(table).iter().all(|&turn| turn > since)
    }

    /// The additions and removals after `cursor`, up to `position`.
    pub(super) fn news(&self, cursor: Cursor, position: Lsn) -> News {
        let history = self.publication.0.lock();
        let end = history.log.partition_point(|&(turn, _)| turn <= position);
        let start = cursor.0.and_then(|seen| seen.checked_sub(history.trimmed));
        let unseen = start.map(|start| history.log.range((start as usize).min(end)..end));
        News {
            tables: unseen.map(|turns| turns.map(|&(_, table)| table).collect()),
            cursor: Cursor(Some(history.trimmed + end as u64)),
            known: history.known.end,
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
        assert_eq!(fast.added_at(table, Lsn::new(2000)), Some(Lsn::new(1010)));
    }
}
