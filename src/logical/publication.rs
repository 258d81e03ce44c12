//! Which tables were published, at every position that somebody still reads.
//!
//! Each table has a sorted list of *toggles*: the positions at which it was added, removed, added
//! again, and so on. It is published at a position if an odd number of toggles are at or before
//! that. With toggles at 10 and 30, it is published from 10 to 29.
//!
//! All of it is under one mutex. A reader caches each answer, with the interval for which it holds.
//!
//! # Invariants
//!
//! - No toggle is added before `known.end`, and no interval reaches past that. So a cached answer
//!   never becomes wrong, except by a rewind, which also stops every subscriber that has one.
//! - Toggles are trimmed in pairs, and only before every reader's position.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use super::{LogicalError, TableId};
use crate::lsn::Lsn;
use crate::replslot::{Lease, Rewind};
use crate::sync::Mutex;

/// A set of tables, versioned by position. Cheap to clone.
///
/// Writers to the tables never access the publication, so changing it blocks no writer. The
/// publication is kept only in memory: after a restart, the host must replay the additions and
/// removals in order, each at its original position. The host may omit a table that was removed
/// before every slot's restart position.
///
/// ```
/// # use syncrep::{Lsn, logical::*};
/// let (publication, orders) = (Publication::new(), TableId::new(1));
/// publication.add_table(orders, Lsn::new(10))?;
/// publication.remove_table(orders, Lsn::new(30))?;
/// publication.advance(Lsn::new(50)); // a subscriber may now decode up to there
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Publication(Arc<Mutex<Versions>>);

#[derive(Debug, Default)]
struct Versions {
    /// Each table's toggles.
    tables: BTreeMap<TableId, Vec<Lsn>>,
    /// All the toggles in the order in which they were made, without those that were trimmed.
    log: VecDeque<(Lsn, TableId)>,
    /// How many have been trimmed from `log`.
    trimmed: u64,
    /// Where it can be read. Earlier toggles may be trimmed, and later ones are yet to be made.
    known: Range<Lsn>,
    /// How many readers need each position onwards.
    readers: BTreeMap<Lsn, usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    Add,
    Remove,
}

/// Whether a table is published, and the positions for which that answer holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Membership {
    /// Where it was added, if it is published.
    pub(super) since: Option<Lsn>,
    /// The answer must not be used outside these positions.
    interval: Range<Lsn>,
}

impl Membership {
    /// Whether the table is published.
    pub(super) fn is_published(&self) -> bool {
        self.since.is_some()
    }
}

impl Publication {
    /// A publication with no tables, which is not yet [known](Self::advance) at any position.
    pub fn new() -> Self {
        Self::default()
    }

    /// Publishes the changes to `table` at `lsn` and after. Pass the end of the commit that adds
    /// the table.
    ///
    /// # Errors
    ///
    /// If `lsn` is below an earlier addition, removal or [`advance`](Self::advance).
    pub fn add_table(&self, table: TableId, lsn: Lsn) -> Result<(), LogicalError> {
        self.set(table, lsn, Action::Add)
    }

    /// Stops publishing the changes to `table` at `lsn` and after.
    ///
    /// # Errors
    ///
    /// If `lsn` is below an earlier addition, removal or [`advance`](Self::advance).
    pub fn remove_table(&self, table: TableId, lsn: Lsn) -> Result<(), LogicalError> {
        self.set(table, lsn, Action::Remove)
    }

    fn set(&self, table: TableId, lsn: Lsn, action: Action) -> Result<(), LogicalError> {
        let mut versions = self.0.lock();
        if lsn < versions.known.end {
            return Err(LogicalError::OutOfOrder { lsn, earliest: versions.known.end });
        }
        versions.known.end = lsn;
        let toggles = versions.tables.entry(table).or_default();
        let is_published = toggles.len() % 2 == 1;
        if is_published == (action == Action::Remove) {
            toggles.push(lsn);
            versions.log.push_back((lsn, table));
        } else if toggles.is_empty() {
            versions.tables.remove(&table);
        }
        Ok(())
    }

    /// Says that every addition and removal before `lsn` has been made. The publication is then *known*
    /// below `lsn`. Reading a change where it is not known fails with [`LogicalError::NotYetKnown`].
    pub fn advance(&self, lsn: Lsn) {
        let known = &mut self.0.lock().known;
        known.end = known.end.max(lsn);
    }

    /// Discards the versions before `lsn`, except those that an open subscriber needs. Pass the
    /// result of [`SlotStore::trim`](crate::replslot::SlotStore::trim), which also covers the slots
    /// that have no open subscriber.
    pub fn trim(&self, lsn: Lsn) {
        let mut versions = self.0.lock();
        let oldest = versions.readers.keys().copied().fold(lsn.min(versions.known.end), Lsn::min);
        versions.known.start = versions.known.start.max(oldest);
        // Keep those at `oldest` itself, since a reader may not have seen them yet.
        while let Some(&(_, table)) = versions.log.front().filter(|&&(toggle, _)| toggle < oldest) {
            versions.log.pop_front();
            versions.trimmed += 1;
            let Some(toggles) = versions.tables.get_mut(&table) else { continue };
            // Trim in pairs, so that an odd count still means published.
            toggles.drain(..toggles.partition_point(|&toggle| toggle < oldest) / 2 * 2);
            if toggles.is_empty() {
                versions.tables.remove(&table);
            }
        }
    }

    /// A reader that keeps the versions from `from` on.
    ///
    /// # Errors
    ///
    /// If those have been [trimmed](Self::trim).
    pub(super) fn reader(&self, from: Lsn) -> Result<PublicationReader, LogicalError> {
        let mut versions = self.0.lock();
        if from < versions.known.start {
            return Err(LogicalError::Forgotten(from));
        }
        *versions.readers.entry(from).or_default() += 1;
        Ok(PublicationReader {
            publication: self.clone(),
            from,
            cache: BTreeMap::new(),
            pruned_to: 0,
        })
    }
}

impl Publication {
    /// Has this publication rewound whenever the store of `lease` is rewound.
    pub(super) fn rewind_with(&self, lease: &Lease) {
        lease.rewind_with_store(Arc::<Mutex<Versions>>::downgrade(&self.0));
    }
}

impl Rewind for Mutex<Versions> {
    fn rewind(&self, fork: Lsn) {
        let mut versions = self.lock();
        versions.known.end = versions.known.end.min(fork);
        versions.log.retain(|&(toggle, _)| toggle <= fork);
        versions.tables.retain(|_, toggles| {
            toggles.retain(|&toggle| toggle <= fork);
            !toggles.is_empty()
        });
    }
}

impl Versions {
    fn release(&mut self, from: Lsn) {
        match self.readers.get_mut(&from) {
            Some(readers) if *readers > 1 => *readers -= 1,
            _ => _ = self.readers.remove(&from),
        }
    }

    fn toggles(&self, table: TableId) -> &[Lsn] {
        self.tables.get(&table).map_or(&[], Vec::as_slice)
    }
}

/// Looks tables up in a [`Publication`], through a cache of its own.
#[derive(Debug)]
pub(super) struct PublicationReader {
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
    pub(super) fn lookup(&mut self, table: TableId, lsn: Lsn) -> Result<Membership, LogicalError> {
        if lsn < self.from {
            return Err(LogicalError::Forgotten(lsn));
        }
        if let Some(cached) = self.cache.get(&table).filter(|cached| cached.interval.contains(&lsn))
        {
            return Ok(cached.clone());
        }
        let versions = self.publication.0.lock();
        if lsn >= versions.known.end {
            return Err(LogicalError::NotYetKnown(lsn));
        }
        let toggles = versions.toggles(table);
        let (before, after) = toggles.split_at(toggles.partition_point(|&toggle| toggle <= lsn));
        let start = before.last().map_or(self.from, |&toggle| toggle.max(self.from));
        let interval = start..after.first().map_or(versions.known.end, |&toggle| toggle);
        let membership = Membership { since: added_at(before), interval };
        self.cache.insert(table, membership.clone());
        Ok(membership)
    }

    /// Stops keeping the versions before `lsn` from being [trimmed](Publication::trim).
    pub(super) fn forget_before(&mut self, lsn: Lsn) {
        if lsn > self.from {
            let mut versions = self.publication.0.lock();
            *versions.readers.entry(lsn).or_default() += 1;
            versions.release(std::mem::replace(&mut self.from, lsn));
            // Prune the cache only once it has doubled, so that a call after every commit is
            // amortised O(1).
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
pub(super) enum Period {
    NeverBegan,
    Lasts,
    EndedAt(Lsn),
}

/// The questions that a subscription asks. Each is answered from as much as is known so far.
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
        let versions = self.publication.0.lock();
        let toggles = versions.toggles(table);
        added_at(&toggles[..toggles.partition_point(|&toggle| toggle <= lsn)])
    }

    /// The period of `table` that began at `since`, and how far the publication is known.
    pub(super) fn period(&self, table: TableId, since: Lsn) -> (Period, Lsn) {
        let versions = self.publication.0.lock();
        let toggles = versions.toggles(table);
        // Additions are at the even places. This is the last one at or before `since`.
        let place = toggles.partition_point(|&toggle| toggle <= since).saturating_sub(1) / 2 * 2;
        let period = match toggles[place..] {
            [added] if added == since => Period::Lasts,
            [added, removed, ..] if added == since => Period::EndedAt(removed),
            _ => Period::NeverBegan,
        };
        (period, versions.known.end)
    }

    /// Whether `table` could have been added at `since`, removed, and then trimmed.
    pub(super) fn may_have_trimmed(&self, table: TableId, since: Lsn) -> bool {
        let versions = self.publication.0.lock();
        since < versions.known.start && versions.toggles(table).iter().all(|&toggle| toggle > since)
    }

    /// The additions and removals after `cursor`, up to `position`.
    pub(super) fn news(&self, cursor: Cursor, position: Lsn) -> News {
        let versions = self.publication.0.lock();
        let end = versions.log.partition_point(|&(toggle, _)| toggle <= position);
        let start = cursor.0.and_then(|seen| seen.checked_sub(versions.trimmed));
        let unseen = start.map(|start| versions.log.range((start as usize).min(end)..end));
        News {
            tables: unseen.map(|toggles| toggles.map(|&(_, table)| table).collect()),
            cursor: Cursor(Some(versions.trimmed + end as u64)),
            known: versions.known.end,
        }
    }
}

fn added_at(toggles: &[Lsn]) -> Option<Lsn> {
    toggles.last().copied().filter(|_| toggles.len() % 2 == 1)
}

impl Drop for PublicationReader {
    fn drop(&mut self) {
        self.publication.0.lock().release(self.from);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const T: TableId = TableId(1);

    #[test]
    fn versions_go_once_no_reader_needs_them() {
        let (publication, table) = (Publication::new(), TableId(1));
        let [mut fast, slow] = [0, 25].map(|from| publication.reader(Lsn::new(from)).unwrap());
        for toggle in 1..=101 {
            let action = if toggle % 2 == 1 { Action::Add } else { Action::Remove };
            publication.set(table, Lsn::new(toggle * 10), action).unwrap();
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

    #[test]
    fn an_answer_carries_its_interval_and_the_unknown_is_refused() {
        let publication = Publication::new();
        let mut reader = publication.reader(Lsn::new(5)).unwrap();
        publication.add_table(T, Lsn::new(10)).unwrap();
        publication.add_table(T, Lsn::new(15)).unwrap();
        publication.remove_table(T, Lsn::new(20)).unwrap();
        publication.advance(Lsn::new(30));
        let mut answer = |lsn| {
            reader
                .lookup(T, Lsn::new(lsn))
                .map(|m| (m.is_published(), m.interval.start.get()..m.interval.end.get()))
        };
        assert_eq!(
            [9, 10, 20, 19].map(|lsn| answer(lsn).unwrap()),
            [(false, 5..10), (true, 10..20), (false, 20..30), (true, 10..20)]
        );
        assert!(matches!(answer(30), Err(LogicalError::NotYetKnown(_))));
        assert!(matches!(answer(4), Err(LogicalError::Forgotten(_))));
        assert!(matches!(
            publication.add_table(T, Lsn::new(29)),
            Err(LogicalError::OutOfOrder { .. })
        ));
        reader.forget_before(Lsn::new(12));
        publication.trim(Lsn::MAX);
        assert!(matches!(publication.reader(Lsn::new(11)), Err(LogicalError::Forgotten(_))));
    }

    #[test]
    fn a_reader_that_was_away_finds_its_versions() {
        let publication = Publication::new();
        let [away, mut other] = [50, 100].map(|from| publication.reader(Lsn::new(from)).unwrap());
        drop(away);
        other.forget_before(Lsn::new(200));
        assert!(publication.reader(Lsn::new(50)).is_ok());
    }
}
