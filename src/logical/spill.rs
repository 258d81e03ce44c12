//! A file of blocks, for what does not fit the memory budget.
//!
//! Each block has its length, and a checksum that covers its place too. Only the process that wrote
//! the file ever reads it, so it is never synced and has no version.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;

use super::Xid;
use crate::replslot::SlotError;
use crate::stored;

pub(super) const BLOCK_HEADER: usize = 16;

pub(super) fn words<const N: usize>(bytes: &[u8]) -> [u64; N] {
    let word = |n: usize| u64::from_ne_bytes(bytes[8 * n..][..8].try_into().expect("eight bytes"));
    std::array::from_fn(word)
}

#[derive(Debug)]
pub(super) struct SpillFile {
    path: PathBuf,
    /// The transaction that it belongs to.
    xid: Xid,
    bytes: u64,
    largest_block: usize,
    /// Open only once it is being read, since there may be more transactions than descriptors.
    reader: Option<File>,
}

impl SpillFile {
    pub(super) fn create(path: PathBuf, xid: Xid) -> Result<Self, SlotError> {
        // Fail if the file exists. Appending to one that was left behind would repeat its changes.
        stored::private_file().create_new(true).open(&path).map_err(SlotError::io(&path))?;
        Ok(Self { path, xid, bytes: 0, largest_block: 0, reader: None })
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// `block` must not be empty.
    pub(super) fn append(&mut self, block: &[u8]) -> Result<(), SlotError> {
        let header = [block.len() as u64, self.checksum(self.bytes, block)].map(u64::to_ne_bytes);
        let file = File::options().append(true).open(&self.path);
        file.and_then(|mut file| {
            file.write_all(header.as_flattened()).and_then(|()| file.write_all(block))
        })
        .map_err(SlotError::io(&self.path))?;
        self.bytes += (BLOCK_HEADER + block.len()) as u64;
        self.largest_block = self.largest_block.max(block.len());
        Ok(())
    }

    /// Reads the block that starts at `offset`, to follow the first `kept` bytes of `buffer`.
    /// Returns where the next one starts.
    pub(super) fn read(
        &mut self,
        offset: u64,
        buffer: &mut Vec<u8>,
        kept: usize,
    ) -> Result<u64, SlotError> {
        self.try_read(offset, buffer, kept).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::InvalidData => {
                SlotError::Damaged(self.path.clone())
            }
            _ => SlotError::io(&self.path)(error),
        })
    }

    fn try_read(&mut self, offset: u64, buffer: &mut Vec<u8>, kept: usize) -> io::Result<u64> {
        let file = match &mut self.reader {
            Some(file) => file,
            closed => closed.insert(File::open(&self.path)?),
        };
        let mut header = [0; BLOCK_HEADER];
        file.seek(SeekFrom::Start(offset))?;
        file.read_exact(&mut header)?;
        let [bytes, expected] = words(&header);
        if !(1..=self.largest_block as u64).contains(&bytes) {
            return Err(ErrorKind::InvalidData.into());
        }
        buffer.resize(kept + bytes as usize, 0);
        let block = &mut buffer[kept..];
        file.read_exact(block)?;
        if self.checksum(offset, block) != expected {
            return Err(ErrorKind::InvalidData.into());
        }
        Ok(offset + BLOCK_HEADER as u64 + bytes)
    }

    fn checksum(&self, offset: u64, block: &[u8]) -> u64 {
        u64::from(crc32fast::hash(block)) ^ offset ^ self.xid.0.rotate_left(32)
    }
}

/// Removes the file. If this fails, opening the next buffer does it.
impl Drop for SpillFile {
    fn drop(&mut self) {
        self.reader = None;
        let _ = fs::remove_file(&self.path);
    }
}
