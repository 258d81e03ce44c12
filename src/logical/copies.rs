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
/// The magic, the version and the count of entries.
const HEADER_BYTES: usize = 20;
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
    by_table: ByTable,
    /// The end of the journal's last whole entry.
    journal_end: usize,
    /// How many more entries may be appended before the journal is rewritten.
    room: usize,
}

impl Copies {
    /// Gives the slot a subscription, and raises its confirmed position. The journal comes first,
    /// and counts for nothing until the slot's own file says that it exists.
    pub(super) fn create(lease: &Lease, copies: &ByTable, confirmed: Lsn) -> Result<(), SlotError> {
        lease.replace_journal(&encode_journal(copies))?;
        lease.attach(vec![VERSION], confirmed)
    }

    /// A subscription of version 1 is migrated, keeping the copies for which `keep` is true.
    pub(super) fn open(
        lease: Arc<Lease>,
        keep: impl Fn(TableId, &Copied) -> bool,
    ) -> Result<Self, LogicalError> {
        match lease.attachment()?.split_first().ok_or(LogicalError::NotSubscribed)? {
            (1, entries) => {
                let confirmed = lease.info()?.confirmed();
                let copies = decode_version_1(entries, confirmed);
                let kept = copies.filter(|(table, copy)| keep(*table, copy));
                Self::create(&lease, &kept.collect(), confirmed)?;
            }
            (&VERSION, _) => {}
            (&version, _) => {
                let (path, version) = (lease.path(), version.into());
                return Err(SlotError::UnknownVersion { path, version }.into());
            }
        }
        let journal = decode_journal(&lease.read_journal()?);
        let (by_table, journal_end, room) =
            journal.ok_or_else(|| SlotError::Damaged(lease.journal_path()))?;
        Ok(Self { lease, by_table, journal_end, room })
    }

    pub(super) fn by_table(&self) -> &ByTable {
        &self.by_table
    }

    /// Records a table's copy, or with `None` that it has none, durably.
    pub(super) fn set(&mut self, table: TableId, copy: Option<Copied>) -> Result<(), SlotError> {
        if self.room == 0 {
            self.rewrite()?;
        }
        let mut entry = encode_entry(table, copy);
        entry.extend(crc32fast::hash(&entry).to_be_bytes());
        self.lease.append_journal(self.journal_end, &entry)?;
        (self.journal_end, self.room) = (self.journal_end + entry.len(), self.room - 1);
        apply(&mut self.by_table, (table, copy));
        Ok(())
    }

    /// Drops an [obsolete](Copied::is_obsolete) copy. The journal loses it when it is next rewritten.
    pub(super) fn discard(&mut self, table: TableId) {
        self.by_table.remove(&table);
    }

    fn rewrite(&mut self) -> Result<(), SlotError> {
        // A crash must not put the slot back to where it needs an obsolete copy.
        self.lease.sync()?;
        let restart = self.lease.info()?.restart();
        self.by_table.retain(|_, copy| !copy.is_obsolete(restart));
        let journal = encode_journal(&self.by_table);
        self.lease.replace_journal(&journal)?;
        (self.journal_end, self.room) = (journal.len(), self.by_table.len() + SLACK);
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

fn encode_journal(copies: &ByTable) -> Vec<u8> {
    let entries = copies.iter().flat_map(|(&table, &copy)| encode_entry(table, Some(copy)));
    let body: Vec<_> = (copies.len() as u64).to_be_bytes().into_iter().chain(entries).collect();
    stored::seal(MAGIC, VERSION.into(), &body)
}

/// The copies, the end of the last whole entry, and the room that is left. `None` if it is damaged.
fn decode_journal(bytes: &[u8]) -> Option<(ByTable, usize, usize)> {
    let [count] = big_endian_words(bytes.get(HEADER_BYTES - 8..HEADER_BYTES)?);
    let count = usize::try_from(count).ok()?;
    let mut end = count.checked_mul(ENTRY_BYTES)?.checked_add(HEADER_BYTES + CHECKSUM_BYTES)?;
    let sealed =
        stored::unseal(MAGIC, bytes.get(..end)?).filter(|it| it.version == VERSION.into())?;
    let (mut copies, mut room) = (ByTable::new(), count + SLACK);
    for entry in sealed.body[8..].chunks_exact(ENTRY_BYTES) {
        apply(&mut copies, decode_entry(entry)?);
    }
    for appended in bytes[end..].chunks_exact(ENTRY_BYTES + CHECKSUM_BYTES) {
        let (entry, checksum) = appended.split_at(ENTRY_BYTES);
        if crc32fast::hash(entry).to_be_bytes() != checksum {
            // A crash may have torn the last entry, which nobody has then relied on.
            return (end + appended.len() == bytes.len()).then_some((copies, end, room));
        }
        apply(&mut copies, decode_entry(entry)?);
        (end, room) = (end + appended.len(), room.saturating_sub(1));
    }
    Some((copies, end, room))
}

/// Version 1 recorded no removals. Each copy is taken to be as of `confirmed`, before which nothing
/// is delivered again, so that a removal before that is not expected to be on record.
fn decode_version_1(entries: &[u8], confirmed: Lsn) -> impl Iterator<Item = (TableId, Copied)> {
    entries.chunks_exact(24).map(move |entry| {
        let [table, since, at] = big_endian_words(entry);
        (TableId(table), Copied { since: since.into(), at: confirmed.max(at.into()), until: None })
    })
}

fn big_endian_words<const N: usize>(bytes: &[u8]) -> [u64; N] {
    std::array::from_fn(|n| u64::from_be_bytes(std::array::from_fn(|byte| bytes[8 * n + byte])))
}
