//! How far the WAL has been synced and confirmed. postgres/docs/formats.md gives the file's layout.
//!
//! It is written before each report to the upstream, but not synced, which would slow every commit
//! down. So it is exact after the process is killed, and may be behind after the machine has
//! crashed. It names the machine's boot, to tell those two apart.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use syncrep::Lsn;

use super::files;

const FILE: &str = "progress";
const MAGIC: &[u8; 8] = b"SYNCPROG";
const BYTES: usize = 72;

type BootId = [u8; 36];
/// In place of a boot: the file was synced as the relay stopped.
const STOPPED: BootId = [0; 36];
/// On a system that does not name its boots.
const UNKNOWN_BOOT: BootId = [b'?'; 36];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// All the WAL before this is on disk.
    pub synced: Lsn,
    /// The standbys have all the WAL before this, or it is from before our time.
    pub confirmed: Lsn,
    /// No commit beyond this has been acknowledged.
    pub confirmed_at_most: Lsn,
}

pub enum Stored {
    Exact(Progress),
    /// Later writes may have been lost.
    Stale(Progress),
    /// There is no file, or a crash has torn it.
    Nothing,
}

pub struct ProgressFile {
    file: File,
    boot: BootId,
    current: Mutex<Progress>,
}

impl ProgressFile {
    pub fn read(directory: &Path) -> Stored {
        match std::fs::read(directory.join(FILE)).ok().and_then(|bytes| decode(&bytes)) {
            Some((progress, STOPPED)) => Stored::Exact(progress),
            Some((progress, boot)) if boot != UNKNOWN_BOOT && boot == this_boot() => {
                Stored::Exact(progress)
            }
            Some((progress, _)) => Stored::Stale(progress),
            None => Stored::Nothing,
        }
    }

    /// Stores `progress` durably. A file that is there is overwritten, which a full disk allows.
    pub fn open(directory: &Path, progress: Progress) -> Result<Self> {
        let (path, boot) = (directory.join(FILE), this_boot());
        if !path.metadata().is_ok_and(|file| file.len() == BYTES as u64) {
            files::replace(directory, FILE, [encode(progress, boot)])?;
        }
        let file = File::options()
            .write(true)
            .open(&path)
            .with_context(|| format!("cannot open {path:?}"))?;
        let opened = Self { file, boot, current: Mutex::new(progress) };
        opened.write(progress, boot)?;
        opened.sync().map(|()| opened)
    }

    pub fn get(&self) -> Progress {
        *self.current.lock()
    }

    /// Raises the positions. Call it before the upstream is told that `acknowledged` is flushed.
    pub fn advance(&self, synced: Lsn, acknowledged: Lsn) -> Result<()> {
        self.update(|old| Progress {
            synced: old.synced.max(synced),
            confirmed: old.confirmed.max(acknowledged),
            confirmed_at_most: old.confirmed_at_most.max(acknowledged),
        })
    }

    /// Lowers the positions to `fork`, durably.
    pub fn rewind(&self, fork: Lsn) -> Result<()> {
        self.update(|old| Progress {
            synced: old.synced.min(fork),
            confirmed: old.confirmed.min(fork),
            confirmed_at_most: old.confirmed_at_most.min(fork),
        })?;
        self.sync()
    }

    /// Marks the file as exact for good. Nothing may be acknowledged afterwards.
    pub fn close(&self) -> Result<()> {
        self.write(self.get(), STOPPED)?;
        self.sync()
    }

    fn update(&self, change: impl FnOnce(Progress) -> Progress) -> Result<()> {
        let mut current = self.current.lock();
        let new = change(*current);
        if new != *current {
            self.write(new, self.boot)?;
            *current = new;
        }
        Ok(())
    }

    fn write(&self, progress: Progress, boot: BootId) -> Result<()> {
        self.file
            .write_all_at(&encode(progress, boot), 0)
            .context("cannot record the relay's progress")
    }

    fn sync(&self) -> Result<()> {
        self.file.sync_data().context("cannot sync the relay's progress")
    }
}

fn this_boot() -> BootId {
    let id = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    id.first_chunk().copied().unwrap_or(UNKNOWN_BOOT)
}

fn encode(progress: Progress, boot: BootId) -> Vec<u8> {
    let positions = [progress.synced, progress.confirmed, progress.confirmed_at_most];
    let mut bytes =
        [MAGIC, positions.map(|lsn| lsn.get().to_be_bytes()).as_flattened(), &boot].concat();
    bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
    bytes
}

fn decode(bytes: &[u8]) -> Option<(Progress, BootId)> {
    let (checked, checksum) = bytes.split_last_chunk()?;
    let (positions, boot) = checked.strip_prefix(MAGIC)?.split_last_chunk()?;
    let (&[synced, confirmed, confirmed_at_most], []) = positions.as_chunks() else { return None };
    let [synced, confirmed, confirmed_at_most] =
        [synced, confirmed, confirmed_at_most].map(|bytes| Lsn::new(u64::from_be_bytes(bytes)));
    let is_intact = crc32fast::hash(checked).to_be_bytes() == *checksum;
    is_intact.then_some((Progress { synced, confirmed, confirmed_at_most }, *boot))
}
