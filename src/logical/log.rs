//! One transaction's changes: the older in a spill file, the newer in memory.
//!
//! A file is a run of blocks, each with its length and a checksum that covers its place too. Only
//! the process that wrote it ever reads it, so it is never synced and has no version.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use super::{Change, TableId, Xid};
use crate::replslot::SlotError;

const ENTRY_HEADER: usize = 32;
const BLOCK_HEADER: usize = 16;
/// Once a transaction has spilled, it goes on in blocks of this size, which stay in the cache.
const BLOCK_BYTES: usize = 256 * 1024;

fn words<const N: usize>(bytes: &[u8]) -> [u64; N] {
    let word = |n: usize| u64::from_ne_bytes(bytes[8 * n..][..8].try_into().expect("eight bytes"));
    std::array::from_fn(word)
}

fn checksum(xid: Xid, offset: u64, block: &[u8]) -> u64 {
    u64::from(crc32fast::hash(block)) ^ offset ^ xid.0.rotate_left(32)
}

#[derive(Debug, Default)]
pub(super) struct Log {
    recent: Vec<u8>,
    spill: Option<Spill>,
}

#[derive(Debug)]
struct Spill {
    path: PathBuf,
    xid: Xid,
    bytes: u64,
    largest_block: usize,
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
        if self.spill.is_none() {
            let path = directory.join(xid.0.to_string());
            // Never somebody else's file.
            File::create_new(&path).map_err(SlotError::io(&path))?;
            self.spill = Some(Spill { path, xid, bytes: 0, largest_block: 0 });
        }
        self.write_block()?;
        self.recent = Vec::new();
        Ok(())
    }

    /// Does nothing until the transaction has a file.
    fn write_block(&mut self) -> Result<(), SlotError> {
        let Some(spill) = self.spill.as_mut().filter(|_| !self.recent.is_empty()) else {
            return Ok(());
        };
        let block = &self.recent[..];
        let header =
            [block.len() as u64, checksum(spill.xid, spill.bytes, block)].map(u64::to_ne_bytes);
        // Opened each time, since there may be more transactions than descriptors.
        let file = File::options().append(true).open(&spill.path);
        file.and_then(|mut file| {
            file.write_all(header.as_flattened()).and_then(|()| file.write_all(block))
        })
        .map_err(SlotError::io(&spill.path))?;
        spill.bytes += (BLOCK_HEADER + block.len()) as u64;
        spill.largest_block = spill.largest_block.max(block.len());
        self.recent.clear();
        Ok(())
    }
}

/// Only to give the space back: opening a buffer clears whatever this did not.
impl Drop for Spill {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Reads a log once, one block in memory at a time.
#[derive(Debug)]
pub(super) struct Reader {
    file: Option<File>,
    log: Log,
    offset: u64,
    block: Vec<u8>,
    /// The entry that [`Self::current`] gives.
    entry: std::ops::Range<usize>,
}

impl Reader {
    pub(super) fn new(log: Log) -> Self {
        Self { file: None, log, offset: 0, block: Vec::new(), entry: 0..0 }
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
        let Some(spill) = self.log.spill.as_ref().filter(|spill| self.offset < spill.bytes) else {
            self.block = std::mem::take(&mut self.log.recent);
            return Ok(());
        };
        let damaged = || SlotError::Damaged(spill.path.clone());
        let failed = |error: std::io::Error| match error.kind() {
            ErrorKind::UnexpectedEof => damaged(),
            _ => SlotError::io(&spill.path)(error),
        };
        let file = match &mut self.file {
            Some(file) => file,
            empty => empty.insert(File::open(&spill.path).map_err(failed)?),
        };
        let mut header = [0; BLOCK_HEADER];
        file.read_exact(&mut header).map_err(failed)?;
        let [bytes, expected] = words(&header);
        if !(1..=spill.largest_block as u64).contains(&bytes) {
            return Err(damaged());
        }
        self.block.resize(bytes as usize, 0);
        file.read_exact(&mut self.block).map_err(failed)?;
        if checksum(spill.xid, self.offset, &self.block) != expected {
            return Err(damaged());
        }
        self.offset += BLOCK_HEADER as u64 + bytes;
        Ok(())
    }
}
