//! Moves the directory to a later timeline, which forks off somewhere in the stored WAL or beyond
//! it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use syncrep::Lsn;
use syncrep::failover::History;

use super::{Origin, Wal, files, fill_with_zeros, segment_name};

/// The headers of a segment's first page, and of the others.
const LONG_PAGE_HEADER: u64 = 40;
const SHORT_PAGE_HEADER: u64 = 24;

impl Wal {
    /// Whether a commit that ends beyond `fork` may have been acknowledged.
    ///
    /// A standby can flush part of a record, and its new timeline then starts before that part. So
    /// the confirmed position may be beyond the fork, as long as no whole record lies between them.
    pub fn has_acknowledged_beyond(&self, fork: Lsn, page_bytes: u64) -> Result<bool> {
        let acknowledged = self.progress.get().confirmed_at_most;
        if acknowledged <= fork || fork < self.oldest() {
            return Ok(acknowledged > fork);
        }
        let header_at = |offset: u64| match offset {
            _ if offset.is_multiple_of(self.origin.segment_bytes) => LONG_PAGE_HEADER,
            _ if offset.is_multiple_of(page_bytes) => SHORT_PAGE_HEADER,
            _ => 0,
        };
        // A record starts with its length, which leaves out the headers of the pages that it
        // crosses.
        let (mut end, mut length) = (fork.get() + header_at(fork.get()), [0; 4]);
        let path = self.segment_path(fork);
        let read = File::open(&path)
            .and_then(|it| it.read_exact_at(&mut length, end % self.origin.segment_bytes));
        read.with_context(|| format!("cannot read {path:?}"))?;
        // A primary and its standbys have the same byte order, and we take ours to be that too.
        let mut left = u64::from(u32::from_ne_bytes(length));
        while left > 0 && end <= acknowledged.get() {
            end += header_at(end);
            let on_this_page = left.min(page_bytes - end % page_bytes);
            (end, left) = (end + on_this_page, left - on_this_page);
        }
        Ok(end <= acknowledged.get())
    }

    /// Blocks. Writing `origin` is the one step that makes the change, so a crash leaves either
    /// timeline whole. The old timeline's WAL beyond the fork stays under its own names.
    pub fn switch_to(&self, origin: &Origin, history: &History, fork: Lsn) -> Result<()> {
        let (directory, last) = (self.directory(), origin.segment_start(fork.min(self.end())));
        let (old_name, new_name) = (self.segment_name(last), segment_name(origin, history, last));

        // An attempt that was cut short, or a timeline that we left earlier, may have files that
        // the new history would take for its own.
        for name in files::names(directory)? {
            let Some(start) = origin.start_of_segment(&name) else { continue };
            let is_adopted = name == segment_name(origin, history, start);
            if is_adopted && name != self.segment_name(start) {
                fs::remove_file(directory.join(&name))?;
            }
        }
        if new_name != old_name {
            // As in PostgreSQL, a timeline's first segment starts with a copy of the old one.
            let shared = if last < self.oldest() { 0 } else { fork.bytes_since(last).unwrap_or(0) };
            files::replace_with(directory, &new_name, |file| {
                fill_with_zeros(file, origin)?;
                if shared > 0 {
                    io::Seek::rewind(file)?;
                    copy_in_pages(File::open(directory.join(&old_name))?.take(shared), file)?;
                }
                Ok(())
            })?;
        }
        self.progress.rewind(fork)?;
        origin.write(directory)
    }
}

/// `io::copy` could have the two files share their blocks, and then the new one would not be
/// allocated in advance.
fn copy_in_pages(mut from: impl Read, to: &mut impl io::Write) -> io::Result<()> {
    let mut page = [0; 8192];
    loop {
        match from.read(&mut page)? {
            0 => return Ok(()),
            bytes => to.write_all(&page[..bytes])?,
        }
    }
}
