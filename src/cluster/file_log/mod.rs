//! A durable log in a directory of files. docs/formats.md gives the layouts.
//!
//! The log is a chain of *segments*. Each has a header with the position at which it starts, and
//! then *frames*, which hold the log's bytes under a checksum. Bytes that have been synced are never
//! written again, so no power cut can harm them: a truncation, and the first write after opening,
//! each begin a new segment.
//!
//! | File | Its job |
//! | --- | --- |
//! | `format.rs` | Headers, frames, and the search that tells a torn tail from damage |
//! | `chain.rs` | Which of the directory's segments make up the log |
//! | `catalog.rs` | Reading from them |
//! | `writer.rs` | Recovery, writing, and going on to the next segment |
//! | `spare.rs` | Filling that segment ahead of time |
//! | `records.rs` | Where the records end |
//! | `files.rs`, `worker.rs` | The file system, and the threads that wait for it |

mod catalog;
mod chain;
mod files;
mod format;
mod records;
mod spare;
#[cfg(test)]
mod tests;
mod worker;
mod writer;

use std::fmt;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use self::catalog::Catalog;
use self::files::{LockedDirectory, STATE};
use self::format::Batch;
pub use self::records::Records;
use self::worker::Worker;
use self::writer::Writer;
use super::failover::{FileStore, Store};
use super::log::Log;
use crate::lsn::Lsn;

/// About the most that [`FileLog::records`] reads at once.
const RECORDS_BYTES: u64 = 1 << 20;

/// A [`Log`] that survives a power cut, with the node's state beside it.
///
/// A record is any bytes that a [`Leader`](super::driver::Leader) is given. The node puts its length
/// in front, and [`records`](Self::records) reads it back. Every read is checked, so damage is an
/// error of the kind [`InvalidData`](ErrorKind::InvalidData), never wrong bytes. After a write or a
/// sync has failed, as on a full disk, so does every later one. Open it again to go on.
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
/// let records = node.log().records(Lsn::ZERO..confirmed).await?;
/// assert_eq!(records.iter().collect::<Vec<_>>(), [(confirmed, &b"any bytes"[..])]);
/// # Ok(()) }
/// ```
pub struct FileLog {
    state: FileStore,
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
    /// The directory is locked until this is dropped, and its last write has ended. So before you
    /// open it again, wait until its node has stopped, and drop every handle of that.
    ///
    /// # Errors
    ///
    /// [`ResourceBusy`](ErrorKind::ResourceBusy) if it is open already, in this process or another.
    /// [`InvalidData`](ErrorKind::InvalidData) if it is damaged, lacks a file, has another log's, or is
    /// from a later release. Nothing has then been changed.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the directory stays locked until the opening has ended.
    pub async fn open(directory: impl AsRef<Path>) -> io::Result<Self> {
        let path = std::path::absolute(directory)?;
        let (state, writing) = (FileStore::new(path.join(STATE)), Worker::spawn("syncrep-write")?);
        let filling = Worker::spawn("syncrep-fill")?;
        let open = move || {
            Writer::open(LockedDirectory::open(path)?, Box::new(move |job| filling.begin(job)))
        };
        let writer = writing.run(open).await?;
        Ok(Self {
            state,
            catalog: writer.catalog(),
            unwritten: Arc::new(Mutex::new(Batch::new(writer.end()))),
            writer: Arc::new(Mutex::new(writer)),
            writing,
            reading: Worker::spawn("syncrep-read")?,
        })
    }

    /// Reads the first of the records that lie wholly in `range`: about a megabyte of them, but at
    /// least one if there is one. The range must start where a record does, such as at zero.
    ///
    /// # Errors
    ///
    /// If the range has not been synced, starts elsewhere, is damaged, or cannot be read.
    ///
    /// # Cancel safety
    ///
    /// It changes nothing.
    pub async fn records(&self, range: Range<Lsn>) -> io::Result<Records> {
        let catalog = Arc::clone(&self.catalog);
        self.reading.run(move || Records::read(&catalog, range, RECORDS_BYTES)).await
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
}

impl Log for FileLog {
    const IS_LENGTH_PREFIXED: bool = true;

    fn state(&self) -> &impl Store {
        &self.state
    }

    async fn end_of_records(&self, _known: Lsn) -> io::Result<Lsn> {
        self.flush_and(|writer| Ok(writer.end_of_records().into())).await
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
        let unwritten = Arc::clone(&self.unwritten);
        self.flush_and(move |writer| {
            writer.truncate(end.get()).map(|()| *unwritten.lock() = Batch::new(end.get()))
        })
        .await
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
}

impl fmt::Debug for FileLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileLog").field("state", &self.state).finish_non_exhaustive()
    }
}
