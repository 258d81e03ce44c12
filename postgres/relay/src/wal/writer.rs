//! Appends the upstream's WAL to the segments.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use syncrep::Lsn;
use tokio::task::{JoinHandle, spawn_blocking};

use super::{Wal, files, fill_with_zeros};
use crate::exit::NeedsOperator;

/// Lasts for one connection. After any error it must be dropped: a failed sync may have thrown
/// pages away, and only writing the segment again makes them dirty again.
pub struct Writer {
    wal: Arc<Wal>,
    file: Arc<File>,
    position: Lsn,
    /// Whether the segment may have WAL in it already.
    is_refetching: bool,
    synced: Lsn,
    syncing: Option<JoinHandle<std::io::Result<Lsn>>>,
}

fn open(wal: &Wal, lsn: Lsn) -> Result<Arc<File>> {
    let path = wal.segment_path(lsn);
    let file = File::options().read(true).write(true).open(&path);
    file.map(Arc::new).with_context(|| format!("cannot open {path:?}"))
}

impl Writer {
    pub fn new(wal: &Arc<Wal>) -> Result<Self> {
        let position = wal.origin.segment_start(wal.end());
        let (wal, file) = (Arc::clone(wal), open(wal, position)?);
        Ok(Self { wal, file, position, is_refetching: true, synced: position, syncing: None })
    }

    /// Where the next bytes must start.
    pub fn position(&self) -> Lsn {
        self.position
    }

    pub fn synced(&self) -> Lsn {
        self.synced
    }

    pub async fn append(&mut self, start: Lsn, mut bytes: &[u8]) -> Result<()> {
        ensure!(start == self.position, "the upstream sent WAL at {start}, not {}", self.position);
        while !bytes.is_empty() {
            let segment_bytes = self.wal.origin.segment_bytes;
            let offset = self.position.get() % segment_bytes;
            let (part, rest) = bytes.split_at(bytes.len().min((segment_bytes - offset) as usize));
            if self.is_refetching {
                self.check_same_history(part, offset)?;
            }
            // This blocks, but only to copy into cached pages, which is quicker than handing it to
            // a thread.
            self.file.write_all_at(part, offset).context("cannot write WAL")?;
            let end = Lsn::new(self.position.get() + part.len() as u64);
            if end.get().is_multiple_of(segment_bytes) {
                self.next_segment(end).await?;
            }
            self.wal.extend_tail(part, end);
            (self.position, bytes) = (end, rest);
        }
        Ok(())
    }

    /// A restored backup has the same system and timeline, but writes other WAL.
    fn check_same_history(&self, fetched: &[u8], offset: u64) -> Result<()> {
        let mut stored = vec![0; fetched.len()];
        self.file.read_exact_at(&mut stored, offset).context("cannot read WAL")?;
        // Zeros are what was never written, or what a crash lost.
        match stored.iter().zip(fetched).position(|(&old, &new)| old != 0 && old != new) {
            None => Ok(()),
            Some(index) => {
                let at = Lsn::new(self.position.get() + index as u64);
                Err(NeedsOperator(format!(
                    "the upstream's WAL differs from the stored WAL at {at}"
                ))
                .into())
            }
        }
    }

    async fn next_segment(&mut self, start: Lsn) -> Result<()> {
        // Only one of two overlapping syncs would hear of an error.
        if self.syncing.is_some() {
            self.sync().await?;
        }
        let (wal, full) = (Arc::clone(&self.wal), Arc::clone(&self.file));
        let roll = move || {
            full.sync_data().context("cannot sync WAL")?;
            let fill = |file: &mut File| fill_with_zeros(file, &wal.origin);
            files::replace_with(&wal.directory, &wal.segment_name(start), fill)?;
            open(&wal, start)
        };
        self.file = spawn_blocking(roll).await??;
        (self.synced, self.is_refetching) = (start, false);
        Ok(())
    }

    pub fn needs_sync(&self) -> bool {
        self.synced < self.position
    }

    /// Syncs what was written when this sync began. Cancel safe: the sync goes on meanwhile.
    pub async fn sync(&mut self) -> Result<()> {
        let syncing = self.syncing.get_or_insert_with(|| {
            let (file, position) = (Arc::clone(&self.file), self.position);
            spawn_blocking(move || file.sync_data().map(|()| position))
        });
        let synced = syncing.await;
        self.syncing = None;
        self.synced = synced?.context("cannot sync WAL")?;
        Ok(())
    }
}
