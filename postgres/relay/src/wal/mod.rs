//! The stored WAL: ordinary segment files, with no gap between them.
//!
//! A segment appears at its full size, and only once the one before it is complete and synced.
//! So every file but the last is whole. The last is served only as far as it is known to be synced,
//! and is always fetched again from its start, which is why a crash cannot leave torn WAL.
//!
//! As in PostgreSQL, a segment is named after the latest timeline that has any part of it.

pub mod files;
mod fork;
mod origin;
mod progress;
mod writer;

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use syncrep::Lsn;
use syncrep::failover::{History, Term};

pub use self::files::lock;
pub use self::origin::Origin;
pub use self::progress::Progress;
use self::progress::{ProgressFile, Stored};
pub use self::writer::Writer;
use crate::exit::NeedsOperator;

/// What is kept in memory, so that standbys that are up to date never wait for the disk.
const TAIL_BYTES: usize = 1 << 20;
/// PostgreSQL's largest chunk, and a multiple of every page size: chunks must not split a page.
const CHUNK_BYTES: u64 = 128 * 1024;

pub struct Wal {
    directory: PathBuf,
    pub origin: Origin,
    pub history: History,
    pub progress: ProgressFile,
    /// Whether the directory had no record of what was confirmed.
    pub had_no_progress: bool,
    oldest: Mutex<Lsn>,
    tail: Mutex<Tail>,
    /// The segments of timelines that were left, beyond their ends. Nobody is served from them.
    abandoned: Mutex<Vec<(Lsn, String)>>,
}

struct Tail {
    end: Lsn,
    bytes: VecDeque<u8>,
}

/// Where a timeline was left, and for which.
#[derive(Clone, Copy, Debug)]
pub struct Switch {
    pub to: u32,
    pub at: Lsn,
}

/// In PostgreSQL's own words, which tools look for.
#[derive(Debug, thiserror::Error)]
#[error("requested WAL segment {0} has already been removed")]
pub struct Removed(String);

pub fn history_file_name(timeline: u32) -> String {
    format!("{timeline:08X}.history")
}

pub fn parse_history(timeline: u32, content: &[u8]) -> Result<History> {
    let history = History::from_timeline_file(Term::new(timeline.into()), content);
    history.with_context(|| history_file_name(timeline))
}

/// The terms of a history that was read from PostgreSQL's file all fit.
fn timeline_of(term: Term) -> u32 {
    term.get() as u32
}

fn timeline_of_segment(origin: &Origin, history: &History, lsn: Lsn) -> u32 {
    timeline_of(history.last_term(Lsn::new(origin.segment_end(lsn).get() - 1)))
}

fn segment_name(origin: &Origin, history: &History, lsn: Lsn) -> String {
    origin.segment_name(timeline_of_segment(origin, history, lsn), lsn)
}

/// Fills a new segment, so that later syncs have no metadata to write and a full disk shows now.
fn fill_with_zeros(file: &mut File, origin: &Origin) -> io::Result<()> {
    // In small writes: Linux caches a file in pieces as large as the writes that made it, and
    // each commit would then sync a whole piece.
    (0..origin.segment_bytes / 8192).try_for_each(|_| file.write_all(&[0; 8192]))
}

impl Wal {
    /// Starts a log at the segment that has `start`. Its history files must be there already.
    pub fn create(
        directory: &Path,
        origin: &Origin,
        history: &History,
        start: Lsn,
        progress: Progress,
    ) -> Result<()> {
        let is_segment =
            |name: &&String| origin.start_of_segment(name.trim_end_matches(".partial")).is_some();
        for name in files::names(directory)?.iter().filter(is_segment) {
            // An attempt that was cut short leaves a blank one.
            let mut header = [0; 8];
            File::open(directory.join(name))?.read_exact_at(&mut header, 0)?;
            ensure!(
                header == [0; 8],
                NeedsOperator(format!("{directory:?} has WAL that no relay put there: {name}"))
            );
            fs::remove_file(directory.join(name))?;
        }
        let name = segment_name(origin, history, start);
        files::replace_with(directory, &name, |file| fill_with_zeros(file, origin))?;
        ProgressFile::open(directory, progress)?;
        origin.write(directory)
    }

    pub fn open(directory: &Path, origin: Origin) -> Result<Self> {
        let history =
            read_history(directory, origin.timeline).map_err(NeedsOperator::from_error)?;
        let segments = files::names(directory)?.into_iter();
        let segments = segments.filter_map(|name| Some((origin.start_of_segment(&name)?, name)));
        let (mut ours, abandoned): (Vec<_>, Vec<_>) =
            segments.partition(|(start, name)| *name == segment_name(&origin, &history, *start));
        ours.sort();
        let (oldest, last) = check_segments(directory, &origin, &history, &ours)
            .map_err(NeedsOperator::from_error)?;

        let stored = ProgressFile::read(directory);
        let path = directory.join(segment_name(&origin, &history, last));
        let bound = || {
            File::open(&path)
                .and_then(|file| end_of_data(&file, last))
                .with_context(|| format!("cannot read {path:?}"))
        };
        let progress = match stored {
            Stored::Exact(progress) => progress,
            // Only WAL that had been synced was ever acknowledged, so all of that is still here.
            Stored::Stale(stale) => {
                Progress { confirmed_at_most: bound()?.max(stale.confirmed_at_most), ..stale }
            }
            Stored::Nothing => Progress { confirmed_at_most: bound()?, ..Progress::default() },
        };
        let end =
            Some(progress.synced).filter(|&it| origin.segment_start(it) == last).unwrap_or(last);
        let progress = ProgressFile::open(directory, Progress { synced: end, ..progress })?;
        origin.upgrade(directory)?;
        Ok(Self {
            directory: directory.to_owned(),
            origin,
            history,
            progress,
            had_no_progress: matches!(stored, Stored::Nothing),
            oldest: Mutex::new(oldest),
            tail: Mutex::new(Tail { end, bytes: VecDeque::with_capacity(TAIL_BYTES) }),
            abandoned: Mutex::new(abandoned),
        })
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn has_timeline(&self, timeline: u32) -> bool {
        self.history.iter().any(|(term, _)| timeline_of(term) == timeline)
    }

    /// Where one of the history's timelines was left, or `None` for the current one.
    pub fn end_of_timeline(&self, timeline: u32) -> Option<Switch> {
        let next = self.history.iter().find(|&(term, _)| timeline_of(term) > timeline);
        next.map(|(term, at)| Switch { to: timeline_of(term), at })
    }

    /// The timeline that wrote the byte at `lsn`.
    pub fn timeline_at(&self, lsn: Lsn) -> u32 {
        timeline_of(self.history.last_term(lsn))
    }

    /// The timeline that a server has the segment of `lsn` under.
    pub fn timeline_of_segment(&self, lsn: Lsn) -> u32 {
        timeline_of_segment(&self.origin, &self.history, lsn)
    }

    pub fn oldest(&self) -> Lsn {
        *self.oldest.lock()
    }

    /// How far WAL has been written, synced or not.
    pub fn end(&self) -> Lsn {
        self.tail.lock().end
    }

    fn segment_name(&self, lsn: Lsn) -> String {
        segment_name(&self.origin, &self.history, lsn)
    }

    fn segment_path(&self, lsn: Lsn) -> PathBuf {
        self.directory.join(self.segment_name(lsn))
    }

    pub fn removed(&self, lsn: Lsn) -> Removed {
        Removed(self.segment_name(lsn))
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

    /// The last data in the segment before the current one, and where it starts, if the current one
    /// has less than a page. Blocks.
    pub fn end_of_previous_segment(&self) -> Result<Option<(Lsn, Vec<u8>)>> {
        const SAMPLE_BYTES: u64 = 1024;
        // Held, so that the segment is not removed meanwhile.
        let (oldest, current) = (self.oldest.lock(), self.origin.segment_start(self.end()));
        if current <= *oldest || self.end().get() - current.get() >= 8192 {
            return Ok(None);
        }
        let previous = Lsn::new(current.get() - self.origin.segment_bytes);
        let path = self.segment_path(previous);
        let file = File::open(&path).with_context(|| format!("cannot read {path:?}"))?;
        drop(oldest);
        let offset =
            (end_of_data(&file, previous)?.get() - previous.get()).saturating_sub(SAMPLE_BYTES);
        let mut sample = vec![0; SAMPLE_BYTES as usize];
        file.read_exact_at(&mut sample, offset)?;
        Ok(Some((Lsn::new(previous.get() + offset), sample)))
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
            files::sync_directory(&self.directory)?;
        }
        let oldest = self.oldest();
        for (_, name) in self.abandoned.lock().extract_if(.., |(start, _)| *start < oldest) {
            // The operator may have moved it away already.
            let _ = fs::remove_file(self.directory.join(name));
        }
        Ok(())
    }
}

fn read_history(directory: &Path, timeline: u32) -> Result<History> {
    let path = directory.join(history_file_name(timeline));
    let content = if timeline == 1 { Ok(Vec::new()) } else { fs::read(&path) };
    parse_history(timeline, &content.with_context(|| format!("cannot read {path:?}"))?)
}

/// Returns where the first and the last of these sorted segments start.
fn check_segments(
    directory: &Path,
    origin: &Origin,
    history: &History,
    segments: &[(Lsn, String)],
) -> Result<(Lsn, Lsn)> {
    let (Some(&(oldest, _)), Some(&(last, _))) = (segments.first(), segments.last()) else {
        bail!("{directory:?} has lost all its WAL segments");
    };
    let mut expected = oldest;
    for &(start, _) in segments {
        let path = directory.join(segment_name(origin, history, expected));
        ensure!(start == expected, "{path:?} is missing");
        ensure!(fs::metadata(&path)?.len() == origin.segment_bytes, "{path:?} has the wrong size");
        expected = origin.segment_end(start);
    }
    Ok((oldest, last))
}

/// Where the last byte that is not zero ends, in the segment that begins at `start`. A record
/// starts with its length, so none starts at or beyond that.
fn end_of_data(file: &File, start: Lsn) -> io::Result<Lsn> {
    let mut chunk = vec![0; CHUNK_BYTES as usize];
    for offset in (0..file.metadata()?.len() / CHUNK_BYTES).rev().map(|n| n * CHUNK_BYTES) {
        file.read_exact_at(&mut chunk, offset)?;
        if let Some(index) = chunk.iter().rposition(|&byte| byte != 0) {
            return Ok(Lsn::new(start.get() + offset + index as u64 + 1));
        }
    }
    Ok(start)
}
