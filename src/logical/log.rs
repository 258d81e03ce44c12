//! One transaction's changes: the older in a spill file, the newer in memory.

use std::path::Path;

use super::spill::{SpillFile, words};
use super::{Change, TableId, Xid};
use crate::replslot::SlotError;

const ENTRY_HEADER: usize = 32;
/// Once a transaction has spilled, it goes on in blocks of this size, which stay in the cache.
const BLOCK_BYTES: usize = 256 * 1024;

#[derive(Debug, Default)]
pub(super) struct Log {
    recent: Vec<u8>,
    file: Option<SpillFile>,
}

impl Log {
    pub(super) fn memory(&self) -> usize {
        self.recent.capacity()
    }

    pub(super) fn append(&mut self, change: &Change<'_>) -> Result<(), SlotError> {
        let header = [change.xid.0, change.lsn.get(), change.table.0, change.data.len() as u64];
        self.recent.extend_from_slice(header.map(u64::to_ne_bytes).as_flattened());
        self.recent.extend_from_slice(change.data);
        if self.recent.len() >= BLOCK_BYTES { self.write_block() } else { Ok(()) }
    }

    /// Moves what is in memory to the transaction's file in `directory`.
    pub(super) fn spill(&mut self, directory: &Path, xid: Xid) -> Result<(), SlotError> {
        if self.file.is_none() {
            self.file = Some(SpillFile::create(directory.join(xid.0.to_string()), xid)?);
        }
        self.write_block()?;
        self.recent = Vec::new();
        Ok(())
    }

    /// Does nothing until the transaction has a file.
    fn write_block(&mut self) -> Result<(), SlotError> {
        if let Some(file) = self.file.as_mut().filter(|_| !self.recent.is_empty()) {
            file.append(&self.recent)?;
            self.recent.clear();
        }
        Ok(())
    }
}

/// Reads a log once, one block in memory at a time.
#[derive(Debug)]
pub(super) struct Reader {
    log: Log,
    /// The offset of the next block in the file.
    offset: u64,
    block: Vec<u8>,
    /// The entry that [`Self::current`] gives.
    entry: std::ops::Range<usize>,
}

impl Reader {
    pub(super) fn new(log: Log) -> Self {
        Self { log, offset: 0, block: Vec::new(), entry: 0..0 }
    }

    /// Moves to the next change, and says whether there is one.
    #[inline]
    pub(super) fn advance(&mut self) -> Result<bool, SlotError> {
        if self.entry.end == self.block.len() {
            self.next_block()?;
            self.entry = 0..0;
        }
        let start = self.entry.end;
        let Some(header) = self.block.get(start..start + ENTRY_HEADER) else { return Ok(false) };
        let [_, _, _, bytes] = words(header);
        self.entry = start..start + ENTRY_HEADER + bytes as usize;
        Ok(true)
    }

    #[inline]
    pub(super) fn current(&self) -> Change<'_> {
        let (header, data) = self.block[self.entry.clone()].split_at(ENTRY_HEADER);
        let [xid, lsn, table] = words(header);
        Change { xid: Xid(xid), lsn: lsn.into(), table: TableId(table), data }
    }

    fn next_block(&mut self) -> Result<(), SlotError> {
        match self.log.file.as_mut().filter(|file| self.offset < file.bytes()) {
            Some(file) => self.offset = file.read(self.offset, &mut self.block)?,
            None => self.block = std::mem::take(&mut self.log.recent),
        }
        Ok(())
    }
}
