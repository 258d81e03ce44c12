//! A durable log in a directory of files. docs/formats.md gives the layouts.
//!
//! The log is a list of *segments*. Each has a header with the position at which it starts, and
//! then *frames*, which hold the log's bytes under a checksum. Bytes that have been synced are
//! never written again, so no power cut can harm them: a truncation, and the first write after
//! opening, each begin a new segment. Damage is mended by a *patch*, which is a small segment laid
//! over the others.
//!
//! | File | Its job |
//! | --- | --- |
//! | `format.rs` | Headers and frames |
//! | `head.rs` | Where the log starts, and which segments make it up |
//! | `index.rs` | Where a segment's frames are, and what tells a torn tail from damage |
//! | `catalog.rs` | Reading |
//! | `recovery.rs` | What is found at an opening |
//! | `writer.rs` | Writing, trimming, and going on to the next segment |
//! | `spare.rs` | Filling that segment ahead of time |
//! | `records.rs` | Where the records end |
//! | `state.rs`, `bases.rs` | The node's state and its bases, which share the directory |
//! | `trimmable.rs` | What a log needs for a state machine |
//! | `mirrored.rs` | Keeping the head and the state twice |
//! | `files.rs`, `worker.rs` | The file system, and the threads that wait for it |

mod bases;
mod catalog;
mod files;
mod format;
mod head;
mod index;
mod mirrored;
mod records;
mod recovery;
mod spare;
mod state;
#[cfg(test)]
mod tests;
mod trimmable;
mod worker;
mod writer;

use std::fmt;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

pub use self::bases::BaseStore;
use self::catalog::Catalog;
use self::files::LockedDirectory;
pub use self::files::{Directory, File};
use self::format::Batch;
pub use self::records::Records;
use self::state::StateFile;
pub use self::trimmable::TrimmableLog;
use self::worker::Worker;
use self::writer::Writer;
use super::failover::Store;
use super::log::Log;
use crate::lsn::Lsn;

/// About the most that [`FileLog::records`] reads at once.
const RECORDS_BYTES: u64 = 1 << 20;
const LEAST_SEGMENT_BYTES: u64 = 1 << 20;

/// A [`Log`] that survives a power cut, with the node's state beside it.
///
/// A record is any bytes that a [`Leader`](super::driver::Leader) is given. The node puts its length in
/// front, and [`records`](Self::records) reads it back. Every read is checked, so a flipped bit, a bad
/// sector or a lost file gives [`Damage`](super::driver::Damage), never wrong bytes. After a write or a
/// sync has failed, as on a full disk, every later write and sync fails too, until the log is opened again.
///
/// It has threads of its own, so it works with any executor and blocks none.
///
/// ```
/// # use syncrep::{Lsn, driver::*, failover::*};
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let directory = tempfile::tempdir()?;
/// # let store = FileStore::new(directory.path().join("cluster"));
/// # ClusterRecord::create(&store, "orders", "a".parse()?).await?;
/// # let dial = |_| async { Err::<tokio::io::DuplexStream, _>(std::io::ErrorKind::NotFound.into()) };
/// let log = FileLog::open(directory.path().join("a")).await?;
/// let node = Node::open("a", log, store, Config::default()).await?;
/// # let leader = node.take_over(dial).await?;
/// # leader.set_policy(syncrep::Policy::empty()).await?;
/// leader.submit(b"any bytes").await?;
///
/// let confirmed = node.confirmed_beyond(Lsn::ZERO).await?;
/// let records = node.records(Lsn::ZERO..confirmed).await?;
/// assert_eq!(records.iter().collect::<Vec<_>>(), [(confirmed, &b"any bytes"[..])]);
/// # Ok(()) }
/// ```
pub struct FileLog {
    state: StateFile,
    bases: BaseStore,
    catalog: Arc<Catalog>,
    unwritten: Arc<Mutex<Batch>>,
    /// It holds the directory's lock. So does each job that has a reference to it.
    writer: Arc<Mutex<Writer>>,
    writing: Worker,
    /// So that a standby that is far behind does not hold up the syncs.
    reading: Worker,
}

impl FileLog {
    /// Opens the log in `directory`, and creates both if need be. On Unix, only their owner may
    /// read them. To wipe a node, remove the whole directory.
    ///
    /// The directory stays locked until the `FileLog` is dropped and its last write has ended. So before
    /// you open the log again, wait until its node has stopped, and drop every clone of the node.
    ///
    /// # Errors
    ///
    /// [`ResourceBusy`](ErrorKind::ResourceBusy) if the log is open already, in this process or another.
    /// [`InvalidData`](ErrorKind::InvalidData) if the directory has another log's segment, or was written
    /// by a later release. Neither error changes any file. A damaged log does open, so that it can be
    /// repaired.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the directory stays locked until the opening has ended.
    pub async fn open(directory: impl AsRef<Path>) -> io::Result<Self> {
        let path = std::path::absolute(directory)?;
        Self::open_with(|| LockedDirectory::open(path), LEAST_SEGMENT_BYTES, Worker::spawn).await
    }

    /// For our own simulation: on its file system, with small segments, and with no threads.
    #[doc(hidden)]
    pub async fn simulated(directory: Arc<dyn Directory>, segment_bytes: u64) -> io::Result<Self> {
        let locked = || Ok(LockedDirectory { directory, _lock: None });
        Self::open_with(locked, segment_bytes, |_| Ok(Worker::INLINE)).await
    }

    async fn open_with(
        lock: impl FnOnce() -> io::Result<LockedDirectory> + Send + 'static,
        least_segment_bytes: u64,
        spawn: fn(&str) -> io::Result<Worker>,
    ) -> io::Result<Self> {
        let (writing, background) = (spawn("syncrep-write")?, spawn("syncrep-fill")?);
        let open = move || {
            let locked = Arc::new(lock()?);
            Ok((Writer::open(Arc::clone(&locked), least_segment_bytes, background)?, locked))
        };
        let (writer, locked) = writing.run(open).await?;
        Ok(Self {
            bases: BaseStore::new(Arc::clone(&locked.directory), spawn)?,
            state: StateFile { locked, worker: spawn("syncrep-state")? },
            catalog: writer.catalog(),
            unwritten: Arc::new(Mutex::new(Batch::new(writer.end()))),
            writer: Arc::new(Mutex::new(writer)),
            writing,
            reading: spawn("syncrep-read")?,
        })
    }

    /// Reads whole records from the start of `range`: up to 1 MiB of them, or the first record alone if it
    /// is larger. A record that ends beyond `range` is left out. The range must start at a record boundary,
    /// such as zero.
    ///
    /// While a node runs on this log, call `Node::records` instead, which also repairs damage.
    ///
    /// # Errors
    ///
    /// If the range has not been synced or has been trimmed, starts inside a record, is damaged, or cannot
    /// be read.
    ///
    /// # Cancel safety
    ///
    /// It changes nothing.
    pub async fn records(&self, range: Range<Lsn>) -> io::Result<Records> {
        let catalog = Arc::clone(&self.catalog);
        self.reading
            .run(move || {
                Records::read(|start, length| catalog.read(start, length), range, RECORDS_BYTES)
            })
            .await
    }

    /// Writes and syncs all that has been appended, and then calls `then`.
    async fn flush_and<T: Send + 'static>(
        &self,
        then: impl FnOnce(&mut Writer) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (writer, unwritten) = (Arc::clone(&self.writer), Arc::clone(&self.unwritten));
        let job = move || {
            let mut writer = writer.lock();
            writer.flush(&unwritten)?;
            then(&mut writer)
        };
        self.writing.run(job).await
    }

    /// Like [`flush_and`](Self::flush_and), for a `change` that moves the end of the log.
    async fn move_end(
        &self,
        change: impl FnOnce(&mut Writer) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let unwritten = Arc::clone(&self.unwritten);
        self.flush_and(move |writer| {
            change(writer).map(|()| *unwritten.lock() = Batch::new(writer.end()))
        })
        .await
    }
}

impl Log for FileLog {
    const IS_LENGTH_PREFIXED: bool = true;

    fn state(&self) -> &impl Store {
        &self.state
    }

    async fn start(&self) -> io::Result<Lsn> {
        Ok(self.catalog.start().into())
    }

    async fn end_of_records(&self, known: Lsn) -> io::Result<Lsn> {
        self.flush_and(move |writer| writer.end_of_records(known.get()).map(Lsn::new)).await
    }

    async fn append(&self, start: Lsn, data: &[u8]) -> io::Result<()> {
        let mut unwritten = self.unwritten.lock();
        if start.get() != unwritten.end() {
            let end = Lsn::new(unwritten.end());
            return Err(io::Error::new(
                ErrorKind::InvalidInput,
                format!("the log ends at {end}, not at {start}"),
            ));
        }
        unwritten.push(data);
        Ok(())
    }

    async fn truncate(&self, end: Lsn) -> io::Result<()> {
        self.move_end(move |writer| writer.truncate(end.get())).await
    }

    async fn sync(&self) -> io::Result<()> {
        self.flush_and(|_| Ok(())).await
    }

    async fn read(&self, start: Lsn, buffer: &mut [u8]) -> io::Result<()> {
        let (catalog, length) = (Arc::clone(&self.catalog), buffer.len());
        let bytes = self.reading.run(move || catalog.read(start.get(), length)).await?;
        buffer.copy_from_slice(&bytes);
        Ok(())
    }

    async fn mend(&self, start: Lsn, data: &[u8]) -> io::Result<()> {
        let data = data.to_vec();
        self.flush_and(move |writer| writer.mend(start.get(), &data)).await
    }
}

impl TrimmableLog for FileLog {
    fn bases(&self) -> &BaseStore {
        &self.bases
    }

    async fn trim(&self, position: Lsn) -> io::Result<()> {
        self.flush_and(move |writer| writer.trim(position.get())).await
    }

    async fn restart(&self, start: Lsn) -> io::Result<()> {
        self.move_end(move |writer| writer.restart(start.get())).await
    }
}

impl fmt::Debug for FileLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FileLog").field(&self.state.locked.directory.path("")).finish()
    }
}
