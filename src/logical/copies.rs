//! What a subscription stores: the tables that its consumer has a copy of.
//!
//! They are in a journal beside the slot's own file, so that recording one more copy takes two
//! small writes however many there are. docs/formats.md gives the layout.
//!
//! Each write to the journal raises its *revision*, and the slot's own file then stores that
//! number. Only after that is the write relied on. So a bad last entry is a torn write if the
//! slot's file has an earlier revision, and is damage otherwise.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{LogicalError, TableId};
use crate::lsn::Lsn;
use crate::replslot::{Lease, SlotError};
use crate::stored;

const MAGIC: &[u8; 8] = b"SYNCTABL";
/// The slot's own file stores this version as one byte, whose presence says that there is a subscription.
const VERSION: u8 = 3;
const ENTRY_BYTES: usize = 33;
const CHECKSUM_BYTES: usize = 4;
/// A journal is rewritten after n + `SLACK` appends, where n is the number of entries that it began with.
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
    /// Whether the copy depends on any WAL beyond `fork`. A removal beyond `fork` counts, since the
    /// consumer may then hold a later copy that was never recorded.
    fn reaches_beyond(&self, fork: Lsn) -> bool {
        self.since.max(self.at).max(self.until.unwrap_or_default()) > fork
    }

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
    revision: u64,
    /// The end of its last whole entry.
    end: usize,
    /// How many more entries may be appended before it is rewritten.
    room: usize,
}

impl Copies {
    /// Gives the slot a subscription, and raises its confirmed position. The journal comes first,
    /// and counts for nothing until the slot's own file says that it exists.
    pub(super) fn create(
        lease: &Lease,
        copies: &ByTable,
        removals: Removals,
        confirmed: Lsn,
    ) -> Result<(), SlotError> {
        // The journal of an earlier slot of this name then counts as too old.
        let revision = stored::micros_since_1970();
        lease.replace_journal(&encode_journal(copies, removals, revision))?;
        lease.attach(&encode_attachment(revision), confirmed)
    }

    /// Reads the slot's subscription, and migrates it if it is of an earlier version. Copies that
    /// rest on WAL that has been cut away are dropped.
    pub(super) fn open(lease: Arc<Lease>) -> Result<Self, LogicalError> {
        let damaged = || SlotError::Damaged(lease.journal_path());
        let attachment = lease.attachment()?;
        let journal = match attachment.split_first().ok_or(LogicalError::NotSubscribed)? {
            (1, entries) => Journal::new(decode_version_1(entries), Removals::Incomplete),
            (2, _) => {
                let bytes = lease.read_journal()?;
                let mut journal = decode_journal(&bytes).ok_or_else(damaged)?;
                // This version cannot tell whether a bad last entry was relied on.
                if journal.end < bytes.len() {
                    journal.by_table.clear();
                }
                journal
            }
            (&VERSION, relied_on) => {
                let relied_on = u64::from_be_bytes(relied_on.try_into().map_err(|_| damaged())?);
                let journal = decode_journal(&lease.read_journal()?);
                journal.filter(|journal| journal.revision >= relied_on).ok_or_else(damaged)?
            }
            (&version, _) => {
                let (path, version) = (lease.path(), version.into());
                return Err(SlotError::UnknownVersion { path, version }.into());
            }
        };

        let (fork, mut copies) = (lease.attachment_fork()?, Self { lease, journal });
        copies.journal.by_table.retain(|_, copy| fork.is_none_or(|it| !copy.reaches_beyond(it)));
        if fork.is_some() || *attachment != encode_attachment(copies.journal.revision) {
            copies.rewrite(copies.journal.removals)?;
        }
        fork.map(|fork| copies.lease.clear_attachment_fork(fork)).transpose()?;
        Ok(copies)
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
        journal.appended((table, copy));
        self.rely_on_journal()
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
        (journal.removals, journal.revision) = (removals, journal.revision + 1);
        let bytes = encode_journal(&journal.by_table, removals, journal.revision);
        self.lease.replace_journal(&bytes)?;
        (journal.end, journal.room) = (bytes.len(), journal.by_table.len() + SLACK);
        self.rely_on_journal()
    }

    fn rely_on_journal(&self) -> Result<(), SlotError> {
        self.lease.attach(&encode_attachment(self.journal.revision), Lsn::ZERO)
    }
}

impl Journal {
    fn new(by_table: ByTable, removals: Removals) -> Self {
        Self { room: by_table.len() + SLACK, by_table, removals, revision: 0, end: 0 }
    }

    fn appended(&mut self, (table, copy): (TableId, Option<Copied>)) {
        match copy {
            Some(copy) => self.by_table.insert(table, copy),
            None => self.by_table.remove(&table),
        };
        self.revision += 1;
        self.end += ENTRY_BYTES + CHECKSUM_BYTES;
        self.room = self.room.saturating_sub(1);
    }
}

fn encode_attachment(revision: u64) -> Vec<u8> {
    [VERSION].into_iter().chain(revision.to_be_bytes()).collect()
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

fn encode_journal(copies: &ByTable, removals: Removals, revision: u64) -> Vec<u8> {
    let mut body = Vec::from((copies.len() as u64).to_be_bytes());
    body.push(removals as u8);
    body.extend(revision.to_be_bytes());
    body.extend(copies.iter().flat_map(|(&table, &copy)| encode_entry(table, Some(copy))));
    stored::seal(MAGIC, VERSION.into(), &body)
}

/// Reads version 2 or 3, without a bad last entry. Returns `None` if there is any other damage.
fn decode_journal(bytes: &[u8]) -> Option<Journal> {
    let (&version, rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
    let (&count, rest) = rest.split_first_chunk()?;
    let (&flag, rest) = rest.split_first()?;
    let (&revision, rest) = match u32::from_be_bytes(version) {
        2 => (&[0; 8], rest),
        3 => rest.split_first_chunk()?,
        _ => return None,
    };
    let count = usize::try_from(u64::from_be_bytes(count)).ok()?;
    let (entries, rest) = rest.split_at_checked(count.checked_mul(ENTRY_BYTES)?)?;
    let appended = rest.get(CHECKSUM_BYTES..)?;
    let end = bytes.len() - appended.len();
    stored::unseal(MAGIC, &bytes[..end])?;

    let copies = entries.chunks_exact(ENTRY_BYTES).map(|entry| {
        let (table, copy) = decode_entry(entry)?;
        Some((table, copy?))
    });
    let removals = if flag == 0 { Removals::Incomplete } else { Removals::Complete };
    let revision = u64::from_be_bytes(revision);
    let mut journal =
        Journal { revision, end, ..Journal::new(copies.collect::<Option<_>>()?, removals) };
    for sealed in appended.chunks_exact(ENTRY_BYTES + CHECKSUM_BYTES) {
        let (entry, checksum) = sealed.split_at(ENTRY_BYTES);
        if crc32fast::hash(entry).to_be_bytes() != checksum {
            return (journal.end + sealed.len() == bytes.len()).then_some(journal);
        }
        journal.appended(decode_entry(entry)?);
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
