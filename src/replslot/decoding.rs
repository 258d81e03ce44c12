//! What logical decoding keeps with a slot: its spill files, and its subscription.

use std::fs::File;
use std::io::{ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use super::disk::{Directory, JOURNAL, MOST_JOURNAL_BYTES};
use super::{Lease, Rewind, SlotError};
use crate::lsn::Lsn;
use crate::stored;

impl Lease {
    /// Clears all that earlier holders spilled. Returns a directory that is named after this
    /// lease's generation, so that no earlier holder can write to it.
    pub(crate) fn fresh_spill_directory(&self) -> Result<PathBuf, SlotError> {
        let disk = self.store.0.disk.lock();
        self.slot(&mut self.store.0.table.lock())?;
        disk.clear_spill(&self.name)?;
        let path = disk.file(&self.name, "spill").join(self.generation.to_string());
        stored::create_scratch_directory(&path).map_err(SlotError::io(&path))?;
        Ok(path)
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.store.0.disk.lock().file(&self.name, "state")
    }

    pub(crate) fn clear_spill(&self) -> Result<(), SlotError> {
        let disk = self.store.0.disk.lock();
        self.slot(&mut self.store.0.table.lock())?;
        disk.clear_spill(&self.name)
    }

    pub(crate) fn attachment(&self) -> Result<Arc<[u8]>, SlotError> {
        Ok(self.slot(&mut self.store.0.table.lock())?.record.attachment.clone())
    }

    /// Replaces the attachment and raises the confirmed position: both or neither, durably.
    pub(crate) fn attach(&self, attachment: &[u8], confirmed: Lsn) -> Result<(), SlotError> {
        self.update(|record| {
            (record.attachment, record.confirmed) =
                (attachment.into(), record.confirmed.max(confirmed));
        })
    }

    /// Where the log was cut back to, if the subscription may still have something from beyond.
    pub(crate) fn attachment_fork(&self) -> Result<Option<Lsn>, SlotError> {
        Ok(self.slot(&mut self.store.0.table.lock())?.record.attachment_fork)
    }

    /// The subscription has nothing from beyond `fork` any more.
    pub(crate) fn clear_attachment_fork(&self, fork: Lsn) -> Result<(), SlotError> {
        self.update(|record| _ = record.attachment_fork.take_if(|latest| fork <= *latest))
    }

    /// Has `dependent` rewound whenever the store is, for as long as it lives.
    pub(crate) fn rewind_with_store(&self, dependent: Weak<dyn Rewind>) {
        let dependents = &mut self.store.0.table.lock().dependents;
        dependents.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&dependent));
        dependents.push(dependent);
    }

    /// Fails if what is decoded under this lease must no longer reach the consumer.
    pub(crate) fn check_decoding(&self) -> Result<(), SlotError> {
        self.resumed_slot(&mut self.store.0.table.lock()).map(drop)
    }

    /// A transaction begins at `change`. Makes sure that the slot's file names that change or an
    /// earlier one, so that after a crash it can tell if the host starts to decode too late.
    ///
    /// This writes only if the slot was last synced while it needed no change.
    pub(crate) fn require_change(&self, change: Lsn) -> Result<(), SlotError> {
        let mut table = self.store.0.table.lock();
        let slot = self.resumed_slot(&mut table)?;
        slot.record.needed_change.get_or_insert(change);
        let is_stored = slot.temporary || slot.synced.needed_change.is_some();
        drop(table);
        if is_stored { Ok(()) } else { self.sync() }
    }

    /// Moves the slot up to `confirmed`, but not past the `oldest_change` that is still needed.
    pub(crate) fn advance_decoding(
        &self,
        oldest_change: Option<Lsn>,
        confirmed: Lsn,
    ) -> Result<(), SlotError> {
        let mut table = self.store.0.table.lock();
        let record = &mut self.resumed_slot(&mut table)?.record;
        record.advance(oldest_change.unwrap_or(confirmed), confirmed);
        record.needed_change = oldest_change.filter(|&change| change >= record.restart);
        Ok(())
    }

    pub(crate) fn needed_change(&self) -> Result<Option<Lsn>, SlotError> {
        Ok(self.slot(&mut self.store.0.table.lock())?.record.needed_change)
    }

    pub(crate) fn journal_path(&self) -> PathBuf {
        self.store.0.disk.lock().file(&self.name, JOURNAL)
    }

    pub(crate) fn read_journal(&self) -> Result<Vec<u8>, SlotError> {
        self.with_journal(|memory| memory.clone(), |disk| disk.read_journal(&self.name))
    }

    pub(crate) fn replace_journal(&self, bytes: &[u8]) -> Result<(), SlotError> {
        self.with_journal(
            |memory| *memory = bytes.into(),
            |disk| disk.replace(&self.name, JOURNAL, bytes),
        )
    }

    /// Writes at `end`, over whatever a crash has left there, durably.
    pub(crate) fn append_journal(&self, end: usize, bytes: &[u8]) -> Result<(), SlotError> {
        self.with_journal(
            |memory| memory.extend(bytes),
            |disk| disk.append_journal(&self.name, end, bytes),
        )
    }

    /// A temporary slot has its journal in memory. Any other has it in a file.
    fn with_journal<T>(
        &self,
        in_memory: impl FnOnce(&mut Vec<u8>) -> T,
        on_disk: impl FnOnce(&Directory) -> Result<T, SlotError>,
    ) -> Result<T, SlotError> {
        let disk = self.store.0.disk.lock();
        let mut table = self.store.0.table.lock();
        let slot = self.live_slot(&mut table)?;
        if slot.temporary {
            return Ok(in_memory(&mut slot.journal));
        }
        drop(table);
        disk.check_lock()?;
        on_disk(&disk)
    }
}

impl Directory {
    fn read_journal(&self, name: &str) -> Result<Vec<u8>, SlotError> {
        let (path, mut bytes) = (self.file(name, JOURNAL), Vec::new());
        let mut read = || {
            let file = File::options().read(true).write(true).open(&path)?;
            // An earlier process may have died between a write and its sync. Sync now, so that a
            // crash cannot take back what we are about to read.
            file.sync_data()?;
            file.take(MOST_JOURNAL_BYTES).read_to_end(&mut bytes)
        };
        match read().map_err(SlotError::io(&path))? as u64 {
            MOST_JOURNAL_BYTES => Err(SlotError::Damaged(path)),
            _ => Ok(bytes),
        }
    }

    fn append_journal(&self, name: &str, end: usize, bytes: &[u8]) -> Result<(), SlotError> {
        let path = self.file(name, JOURNAL);
        let append = || {
            if (end + bytes.len()) as u64 >= MOST_JOURNAL_BYTES {
                return Err(ErrorKind::FileTooLarge.into());
            }
            let mut file = File::options().write(true).open(&path)?;
            file.seek(SeekFrom::Start(end as u64))?;
            file.write_all(bytes)?;
            file.sync_data()
        };
        append().map_err(SlotError::io(&path))
    }
}
