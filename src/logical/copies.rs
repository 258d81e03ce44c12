//! What a subscription stores: the tables that its consumer has a copy of.
//!
//! They are in a journal beside the slot's own file, so that recording one more copy is one small
//! write however many there are. docs/formats.md gives the layout.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{LogicalError, TableId};
use crate::lsn::Lsn;
use crate::replslot::{Lease, SlotError};
use crate::stored;

const MAGIC: &[u8; 8] = b"SYNCTABL";
/// The slot's own file has this as one byte, which says that there is a subscription.
const VERSION: u8 = 2;
/// The magic, the version, the count of entries and a flag.
const HEADER_BYTES: usize = 21;
const ENTRY_BYTES: usize = 33;
const CHECKSUM_BYTES: usize = 4;
/// A journal is rewritten once this many more entries were appended than it began with.
const SLACK: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Copied {
    /// Where the table was added. If it is removed and added again, it needs a new copy.
    pub(super) since: Lsn,
    /// The copy has the commits up to here.
    pub(super) at: Lsn,
    /// Where the table was removed, once decoding has got there.
    pub(super) until: Option<Lsn>,
}

impl Copied {
    /// Whether the table was removed before `restart`, so that the slot has no more use for this.
    pub(super) fn is_obsolete(&self, restart: Lsn) -> bool {
        self.until.is_some_and(|until| until < restart)
    }
}

pub(super) type ByTable = BTreeMap<TableId, Copied>;

#[derive(Debug)]
pub(super) struct Copies {
    lease: Arc<Lease>,
    journal: Journal,
}

/// Whether the journal has every removal of a table from before the slot's confirmed position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Removals {
    Incomplete = 0,
    Complete = 1,
}

#[derive(Debug)]
struct Journal {
    by_table: ByTable,
    removals: Removals,
    /// The end of its last whole entry.
    end: usize,
    /// How many more entries may be appended before it is rewritten.
    room: usize,
}

impl Copies {
    /// Gives the slot a subscription, and raises its confirmed position. The journal comes first,
    /// and counts for nothing until the slot's own file says that it exists.
    pub(super) fn create(lease: &Lease, copies: &ByTable, confirmed: Lsn) -> Result<(), SlotError> {
        lease.replace_journal(&encode_journal(copies, Removals::Incomplete))?;
        lease.attach(vec![VERSION], confirmed)
    }

    /// Reads the slot's subscription, and migrates it if it is of version 1.
    pub(super) fn open(lease: Arc<Lease>) -> Result<Self, LogicalError> {
        match lease.attachment()?.split_first().ok_or(LogicalError::NotSubscribed)? {
            (1, entries) => Self::create(&lease, &decode_version_1(entries), Lsn::ZERO)?,
            (&VERSION, _) => {}
            (&version, _) => {
                let (path, version) = (lease.path(), version.into());
                return Err(SlotError::UnknownVersion { path, version }.into());
            }
        }
        let journal = decode_journal(&lease.read_journal()?);
        Ok(Self {
            journal: journal.ok_or_else(|| SlotError::Damaged(lease.journal_path()))?,
            lease,
        })
    }

    pub(super) fn by_table(&self) -> &ByTable {
        &self.journal.by_table
    }

    /// Whether every removal before the slot's confirmed position is on record.
    pub(super) fn is_complete(&self) -> bool {
        self.journal.removals == Removals::Complete
    }

    pub(super) fn set_removals(&mut self, removals: Removals) -> Result<(), SlotError> {
        if removals == self.journal.removals { Ok(()) } else { self.rewrite(removals) }
    }

    /// Records a table's copy, or with `None` that it has none, durably.
    pub(super) fn set(&mut self, table: TableId, copy: Option<Copied>) -> Result<(), SlotError> {
        if self.journal.room == 0 {
            self.rewrite(self.journal.removals)?;
        }
        let (journal, mut entry) = (&mut self.journal, encode_entry(table, copy));
        entry.extend(crc32fast::hash(&entry).to_be_bytes());
        self.lease.append_journal(journal.end, &entry)?;
        (journal.end, journal.room) = (journal.end + entry.len(), journal.room - 1);
        apply(&mut journal.by_table, (table, copy));
        Ok(())
    }

    /// Drops an [obsolete](Copied::is_obsolete) copy. The journal loses it when it is next
    /// rewritten.
    pub(super) fn discard(&mut self, table: TableId) {
        self.journal.by_table.remove(&table);
    }

    fn rewrite(&mut self, removals: Removals) -> Result<(), SlotError> {
        // A crash must not put the slot back to where it needs an obsolete copy.
        self.lease.sync()?;
        let (journal, restart) = (&mut self.journal, self.lease.info()?.restart());
        journal.by_table.retain(|_, copy| !copy.is_obsolete(restart));
        let bytes = encode_journal(&journal.by_table, removals);
        self.lease.replace_journal(&bytes)?;
        journal.removals = removals;
        (journal.end, journal.room) = (bytes.len(), journal.by_table.len() + SLACK);
        Ok(())
    }
}

fn apply(copies: &mut ByTable, (table, copy): (TableId, Option<Copied>)) {
    match copy {
        Some(copy) => copies.insert(table, copy),
        None => copies.remove(&table),
    };
}

fn encode_entry(table: TableId, copy: Option<Copied>) -> Vec<u8> {
    let (state, positions) = match copy {
        None => (0, [Lsn::ZERO; 3]),
        Some(Copied { since, at, until: None }) => (1, [since, at, Lsn::ZERO]),
        Some(Copied { since, at, until: Some(until) }) => (2, [since, at, until]),
    };
    let words = [table.0].into_iter().chain(positions.map(Lsn::get));
    [state].into_iter().chain(words.flat_map(u64::to_be_bytes)).collect()
}

fn decode_entry(entry: &[u8]) -> Option<(TableId, Option<Copied>)> {
    let [table, since, at, until] = big_endian_words(&entry[1..]);
    let copy = |until| Some(Copied { since: since.into(), at: at.into(), until });
    match entry[0] {
        0 => Some((TableId(table), None)),
        1 => Some((TableId(table), copy(None))),
        2 => Some((TableId(table), copy(Some(until.into())))),
        _ => None,
    }
}

fn encode_journal(copies: &ByTable, removals: Removals) -> Vec<u8> {
    let header = (copies.len() as u64).to_be_bytes().into_iter().chain([removals as u8]);
    let entries = copies.iter().flat_map(|(&table, &copy)| encode_entry(table, Some(copy)));
    stored::seal(MAGIC, VERSION.into(), &Vec::from_iter(header.chain(entries)))
}

/// Returns `None` if it is damaged.
fn decode_journal(bytes: &[u8]) -> Option<Journal> {
    let (&flag, count) = bytes.get(HEADER_BYTES - 9..HEADER_BYTES)?.split_last()?;
    let count = usize::try_from(big_endian_words::<1>(count)[0]).ok()?;
    let end = count.checked_mul(ENTRY_BYTES)?.checked_add(HEADER_BYTES + CHECKSUM_BYTES)?;
    stored::unseal(MAGIC, bytes.get(..end)?)
        .filter(|sealed| sealed.version == u32::from(VERSION))?;

    let removals = if flag == 0 { Removals::Incomplete } else { Removals::Complete };
    let mut journal = Journal { by_table: ByTable::new(), removals, end, room: count + SLACK };
    for entry in bytes[HEADER_BYTES..end - CHECKSUM_BYTES].chunks_exact(ENTRY_BYTES) {
        apply(&mut journal.by_table, decode_entry(entry)?);
    }
    for appended in bytes[end..].chunks_exact(ENTRY_BYTES + CHECKSUM_BYTES) {
        let (entry, checksum) = appended.split_at(ENTRY_BYTES);
        if crc32fast::hash(entry).to_be_bytes() != checksum {
            // A crash may have torn the last entry, which nobody has then relied on.
            return (journal.end + appended.len() == bytes.len()).then_some(journal);
        }
        apply(&mut journal.by_table, decode_entry(entry)?);
        (journal.end, journal.room) =
            (journal.end + appended.len(), journal.room.saturating_sub(1));
    }
    Some(journal)
}

/// Version 1 recorded no removals.
fn decode_version_1(entries: &[u8]) -> ByTable {
    let copies = entries.chunks_exact(24).map(|entry| {
        let [table, since, at] = big_endian_words(entry);
        (TableId(table), Copied { since: since.into(), at: at.into(), until: None })
    });
    copies.collect()
}

fn big_endian_words<const N: usize>(bytes: &[u8]) -> [u64; N] {
    std::array::from_fn(|n| u64::from_be_bytes(std::array::from_fn(|byte| bytes[8 * n + byte])))
}
