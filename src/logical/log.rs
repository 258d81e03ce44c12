//! One transaction's changes: the older in a spill file, the newer in memory.

use std::ops::Range;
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

/// Reads a log once, one *window* of whole blocks in memory at a time.
#[derive(Debug)]
pub(super) struct Reader {
    log: Log,
    /// The offset of the next block in the file.
    offset: u64,
    /// A window takes more blocks until it has this many bytes.
    window_bytes: usize,
    window: Vec<u8>,
    /// The entry that [`Self::current`] gives.
    entry: Range<usize>,
}

impl Reader {
    pub(super) fn new(log: Log, window_bytes: usize) -> Self {
        Self { log, offset: 0, window_bytes, window: Vec::new(), entry: 0..0 }
    }

    /// Moves to the next change in the window, and returns its size if there is one.
    #[inline]
    pub(super) fn advance(&mut self) -> Option<usize> {
        self.entry = self.entry_at(self.entry.end)?;
        Some(self.entry.len())
    }

    #[inline]
    fn entry_at(&self, start: usize) -> Option<Range<usize>> {
        let [_, _, _, bytes] = words(self.window.get(start..start + ENTRY_HEADER)?);
        Some(start..start + ENTRY_HEADER + bytes as usize)
    }

    #[inline]
    pub(super) fn current(&self) -> Change<'_> {
        let (header, data) = self.window[self.entry.clone()].split_at(ENTRY_HEADER);
        let [xid, lsn, table] = words(header);
        Change { xid: Xid(xid), lsn: lsn.into(), table: TableId(table), data }
    }

    /// Who made each change in the window.
    pub(super) fn xids(&self) -> impl Iterator<Item = Xid> {
        let entries = std::iter::successors(self.entry_at(0), |entry| self.entry_at(entry.end));
        entries.map(|entry| Xid(words::<1>(&self.window[entry])[0]))
    }

    /// Loads the next window, and says whether there is one.
    pub(super) fn next_window(&mut self) -> Result<bool, SlotError> {
        let mut filled = 0;
        while let Some(file) = self.log.file.as_mut().filter(|file| self.offset < file.bytes()) {
            self.offset = file.read(self.offset, &mut self.window, filled)?;
            filled = self.window.len();
            if filled >= self.window_bytes {
                break;
            }
        }
        if filled == 0 {
            self.window = std::mem::take(&mut self.log.recent);
        }
        self.entry = 0..0;
        Ok(!self.window.is_empty())
    }
}
