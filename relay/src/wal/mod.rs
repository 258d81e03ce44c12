//! The stored WAL: ordinary segment files of one timeline, with no gap between them.
//!
//! A segment appears at its full size, and only once the one before it is complete and synced.
//! So every file but the last is whole. The last is always fetched again from its start, which is
//! why a crash cannot leave torn WAL.

pub mod history;
mod origin;
mod writer;

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use syncrep::Lsn;

use self::history::Switch;
pub use self::origin::Origin;
pub use self::writer::Writer;

/// What is kept in memory, so that standbys that are up to date never wait for the disk.
const TAIL_BYTES: usize = 1 << 20;
/// PostgreSQL's largest chunk, and a multiple of every page size: chunks must not split a page.
const CHUNK_BYTES: u64 = 128 * 1024;

pub struct Wal {
    directory: PathBuf,
    pub origin: Origin,
    pub switches: Vec<Switch>,
    oldest: Mutex<Lsn>,
    tail: Mutex<Tail>,
}

struct Tail {
    end: Lsn,
    bytes: VecDeque<u8>,
}

/// Creates the directory if need be, and keeps other relays out of it until the file is dropped.
pub fn lock(directory: &Path) -> Result<File> {
    let open = || {
        // WAL has all the database's data in it.
        fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        File::open(directory.join(".."))?.sync_all()?;
        File::open(directory)
    };
    let file = open().with_context(|| format!("cannot open {directory:?}"))?;
    file.try_lock().with_context(|| format!("another relay is using {directory:?}"))?;
    Ok(file)
}

/// The file is either absent or complete, whenever the machine stops.
fn create_whole(
    directory: &Path,
    name: &str,
    parts: impl IntoIterator<Item: AsRef<[u8]>>,
) -> Result<()> {
    let temporary = directory.join("incomplete.tmp");
    let create = || {
        let mut file = File::create(&temporary)?;
        parts.into_iter().try_for_each(|part| file.write_all(part.as_ref()))?;
        file.sync_all()?;
        fs::rename(&temporary, directory.join(name))?;
        File::open(directory)?.sync_all()
    };
    create().with_context(|| format!("cannot create {:?}", directory.join(name)))
}

/// Filled, so that later syncs have no metadata to write, and a full disk shows here.
fn create_segment(directory: &Path, origin: &Origin, start: Lsn) -> Result<()> {
    // In small writes: Linux caches a file in pieces as large as the writes that made it, and
    // each commit would then sync a whole piece.
    let pages = std::iter::repeat_n(&[0; 8192], origin.segment_bytes as usize / 8192);
    create_whole(directory, &origin.segment_name(start), pages)
}

fn file_names(directory: &Path) -> Result<Vec<String>> {
    let name =
        |entry: std::io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into());
    fs::read_dir(directory)?.map(name).collect()
}

impl Wal {
    /// Starts a log at `start`, which is where a segment begins.
    pub fn create(
        directory: &Path,
        origin: &Origin,
        histories: &[(u32, Vec<u8>)],
        start: Lsn,
    ) -> Result<()> {
        let is_segment = |name: &&String| {
            let name = name.trim_end_matches(".partial");
            name.len() == 24 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
        };
        for name in file_names(directory)?.iter().filter(is_segment) {
            // An attempt that was cut short leaves a blank one.
            let mut header = [0; 8];
            File::open(directory.join(name))?.read_exact_at(&mut header, 0)?;
            ensure!(header == [0; 8], "{directory:?} has WAL that no relay put there: {name}");
            fs::remove_file(directory.join(name))?;
        }
        for (timeline, content) in histories {
            create_whole(directory, &history::file_name(*timeline), [content])?;
        }
        create_segment(directory, origin, start)?;
        origin.write(directory)
    }

    pub fn open(directory: &Path, origin: Origin) -> Result<Self> {
        let names = file_names(directory)?;
        let mut starts: Vec<_> =
            names.iter().filter_map(|n| origin.parse_segment_name(n)).collect();
        starts.sort();
        let (Some(&oldest), Some(&end)) = (starts.first(), starts.last()) else {
            bail!("{directory:?} has lost all its WAL segments");
        };
        let mut expected = oldest;
        for &start in &starts {
            let path = directory.join(origin.segment_name(expected));
            ensure!(start == expected, "{path:?} is missing");
            ensure!(
                fs::metadata(&path)?.len() == origin.segment_bytes,
                "{path:?} has the wrong size"
            );
            expected = origin.segment_end(start);
        }

        let tail = Mutex::new(Tail { end, bytes: VecDeque::with_capacity(TAIL_BYTES) });
        let (directory, oldest) = (directory.to_owned(), Mutex::new(oldest));
        let mut wal = Self { directory, origin, switches: Vec::new(), oldest, tail };
        if let timeline @ 2.. = wal.origin.timeline {
            wal.switches = history::parse(timeline, &wal.history(timeline)?)?;
        }
        Ok(wal)
    }

    pub fn history(&self, timeline: u32) -> Result<Vec<u8>> {
        let name = history::file_name(timeline);
        fs::read(self.directory.join(&name)).with_context(|| format!("cannot read {name}"))
    }

    pub fn oldest(&self) -> Lsn {
        *self.oldest.lock()
    }

    /// How far WAL has been written, synced or not.
    pub fn end(&self) -> Lsn {
        self.tail.lock().end
    }

    fn segment_path(&self, lsn: Lsn) -> PathBuf {
        self.directory.join(self.origin.segment_name(lsn))
    }

    /// PostgreSQL's own words, which tools look for.
    pub fn removed(&self, lsn: Lsn) -> String {
        let (name, oldest) = (self.origin.segment_name(lsn), self.oldest());
        format!(
            "requested WAL segment {name} has already been removed: the relay's WAL starts at {oldest}"
        )
    }

    /// One chunk from the start of `range`, which must be below [`Self::end`].
    pub async fn read(self: &Arc<Self>, range: Range<Lsn>) -> Result<Vec<u8>> {
        let start = range.start.get();
        let length = (range.end.get() - start).min(CHUNK_BYTES - start % CHUNK_BYTES) as usize;
        if let Some(bytes) = self.read_tail(start, length) {
            return Ok(bytes);
        }
        let wal = Arc::clone(self);
        let read = move || {
            let (path, mut bytes) = (wal.segment_path(range.start), vec![0; length]);
            let offset = start % wal.origin.segment_bytes;
            match File::open(&path).and_then(|file| file.read_exact_at(&mut bytes, offset)) {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    bail!(wal.removed(range.start))
                }
                read => read.map(|()| bytes).with_context(|| format!("cannot read {path:?}")),
            }
        };
        tokio::task::spawn_blocking(read).await?
    }

    fn read_tail(&self, start: u64, length: usize) -> Option<Vec<u8>> {
        let tail = self.tail.lock();
        let from = tail.bytes.len().checked_sub(usize::try_from(tail.end.get() - start).ok()?)?;
        Some(tail.bytes.range(from..from + length).copied().collect())
    }

    /// Notes that `bytes`, which end at `end`, are in their segment. They may be there again.
    fn extend_tail(&self, bytes: &[u8], end: Lsn) {
        let mut tail = self.tail.lock();
        let new = (end.get().saturating_sub(tail.end.get()) as usize).min(TAIL_BYTES);
        let excess = (tail.bytes.len() + new).saturating_sub(TAIL_BYTES);
        tail.bytes.drain(..excess);
        tail.bytes.extend(&bytes[bytes.len() - new..]);
        tail.end = tail.end.max(end);
    }

    /// Removes the segments that end at or before `lsn`, oldest first so as to leave no gap.
    pub fn remove_before(&self, lsn: Lsn) -> Result<()> {
        while self.origin.segment_end(self.oldest()) <= lsn.min(self.end()) {
            // Under the lock, so that no client is promised a segment whose file has gone.
            let mut oldest = self.oldest.lock();
            let path = self.segment_path(*oldest);
            fs::remove_file(&path).with_context(|| format!("cannot remove {path:?}"))?;
            *oldest = self.origin.segment_end(*oldest);
            drop(oldest);
            File::open(&self.directory)?.sync_all()?;
        }
        Ok(())
    }
}
