//! Bases, each in a file of its own. docs/formats.md gives the layout.
//!
//! A file counts only once the node's state names it, so a half-written file does no harm. Names are never
//! reused, so a job that outlives its node does no harm either.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;

use super::files::{self, Directory, File, RealDirectory, invalid};
use super::worker::Worker;
use crate::cluster::damage::Damage;
use crate::cluster::failover::FormatError;
use crate::cluster::shared_bytes::SharedBytes;
use crate::limits;
use crate::lsn::Lsn;
use crate::stored::{self, Lock};

const SUFFIX: &str = ".base";
const MAGIC: &[u8; 8] = b"SYNCBASE";
const VERSION: u32 = 1;
const HEADER_BYTES: u64 = 16;
const CHUNK_HEADER_BYTES: u64 = 8;
/// A commit's sync may have to wait for one of ours, and a peer waits for the last.
const SYNC_BYTES: u64 = 16 << 20;

/// Where a node keeps the bases of its state machine, under checksums. A [`FileLog`](super::FileLog)
/// includes a `BaseStore`; your own [`TrimmableLog`](crate::driver::TrimmableLog) must open one.
///
/// The store does its I/O on its own threads. Its files end in `.base`, and it leaves other files alone.
#[derive(Clone)]
pub struct BaseStore {
    files: Arc<Files>,
    worker: Worker,
    /// Without a lock, two nodes would remove each other's bases. `None` in a `FileLog`, which has its own
    /// lock.
    _lock: Option<Arc<Lock>>,
}

struct Files {
    directory: Arc<dyn Directory>,
    /// A separate thread, so that writing goes on during a sync.
    syncing: Worker,
    /// By id.
    unfinished: Mutex<BTreeMap<u64, Unfinished>>,
}

struct Unfinished {
    file: Arc<dyn File>,
    length: u64,
    /// Of the sync that may be under way.
    outcome: Option<mpsc::Receiver<io::Result<()>>>,
}

impl Unfinished {
    fn await_sync(&mut self) -> io::Result<()> {
        self.outcome.take().map_or(Ok(()), |outcome| outcome.recv().map_err(io::Error::other)?)
    }
}

impl BaseStore {
    /// Opens the store in `directory`, creating the directory if need be. The store holds a lock on
    /// `bases.lock` there until its last clone is dropped.
    ///
    /// # Errors
    ///
    /// [`ResourceBusy`](ErrorKind::ResourceBusy) if the store is open already. Also if the directory cannot
    /// be created, or the threads cannot be spawned.
    pub fn open(directory: impl AsRef<Path>) -> io::Result<Self> {
        let path = std::path::absolute(directory)?;
        let lock = || {
            stored::create_directory(&path)?;
            Lock::try_on(Lock::file(&path.join("bases.lock"))?)?.map_err(|_| {
                io::Error::new(ErrorKind::ResourceBusy, "these bases are open already")
            })
        };
        let _lock = Some(Arc::new(lock().map_err(stored::at_path(&path))?));
        Ok(Self { _lock, ..Self::new(Arc::new(RealDirectory(path)), Worker::spawn)? })
    }

    pub(super) fn new(
        directory: Arc<dyn Directory>,
        spawn: fn(&str) -> io::Result<Worker>,
    ) -> io::Result<Self> {
        let files =
            Files { directory, syncing: spawn("syncrep-base-sync")?, unfinished: Mutex::default() };
        Ok(Self { files: Arc::new(files), worker: spawn("syncrep-base")?, _lock: None })
    }

    async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Files) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let files = Arc::clone(&self.files);
        self.worker.run(move || job(&files)).await
    }
}

#[cfg_attr(not(feature = "tokio"), allow(dead_code, reason = "only the driver uses a base"))]
impl BaseStore {
    /// Adds a chunk to the base `id`, and begins that if need be.
    pub(crate) async fn append(&self, id: u64, chunk: SharedBytes) -> io::Result<()> {
        self.run(move |files| files.append(id, &chunk)).await
    }

    /// Makes it durable.
    pub(crate) async fn finish(&self, id: u64) -> io::Result<()> {
        self.run(move |files| {
            let mut base = files.take(id)?;
            base.await_sync().and_then(|()| base.file.sync()).and_then(|()| files.directory.sync())
        })
        .await
    }

    /// Removes every base but `kept`.
    pub(crate) async fn prune(&self, kept: Option<u64>) -> io::Result<()> {
        // In two jobs, so that one which outlives its node removes nothing that a later node wrote.
        let mut names = self.run(|files| files.directory.names()).await?;
        names.retain(|name| files::number_in(name, SUFFIX).is_some_and(|id| Some(id) != kept));
        self.run(move |files| {
            files.unfinished.lock().clear();
            names.iter().try_for_each(|name| match files.directory.remove(name) {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                outcome => outcome,
            })
        })
        .await
    }

    /// Of the base `id`, which has so many `bytes`.
    pub(crate) fn chunks(&self, id: u64, bytes: u64) -> Chunks<'_> {
        Chunks { store: self, id, unread: bytes, offset: None }
    }
}

pub(crate) struct Chunks<'a> {
    store: &'a BaseStore,
    id: u64,
    unread: u64,
    /// In the file. `None` until its header has been read.
    offset: Option<u64>,
}

#[cfg_attr(not(feature = "tokio"), allow(dead_code, reason = "only the driver uses a base"))]
impl Chunks<'_> {
    /// It fails with [`Damage`] unless the next is good.
    pub(crate) async fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        let Self { store, id, unread: 1.., offset } = *self else { return Ok(None) };
        let (chunk, next) = store.run(move |files| files.read(id, offset)).await?;
        (self.unread, self.offset) = (self.unread.saturating_sub(chunk.len() as u64), Some(next));
        Ok(Some(chunk))
    }
}

impl Files {
    fn take(&self, id: u64) -> io::Result<Unfinished> {
        if let Some(unfinished) = self.unfinished.lock().remove(&id) {
            return Ok(unfinished);
        }
        let file = self.directory.create(&files::numbered(id, SUFFIX))?;
        file.write(0, &stored::seal(MAGIC, VERSION, &[]))?;
        Ok(Unfinished { file, length: HEADER_BYTES, outcome: None })
    }

    fn append(&self, id: u64, chunk: &[u8]) -> io::Result<()> {
        let mut base = self.take(id)?;
        let offset = base.length;
        base.file.write(offset, &chunk_header(id, offset, chunk))?;
        base.file.write(offset + CHUNK_HEADER_BYTES, chunk)?;
        base.length += CHUNK_HEADER_BYTES + chunk.len() as u64;
        if base.length / SYNC_BYTES > offset / SYNC_BYTES {
            base.await_sync()?;
            let (file, (synced, outcome)) = (Arc::clone(&base.file), mpsc::channel());
            self.syncing.begin(Box::new(move || drop(synced.send(file.sync()))));
            base.outcome = Some(outcome);
        }
        self.unfinished.lock().insert(id, base);
        Ok(())
    }

    fn read(&self, id: u64, offset: Option<u64>) -> io::Result<(Vec<u8>, u64)> {
        let name = files::numbered(id, SUFFIX);
        let damage = |what: &str| {
            let path = self.directory.path(&name);
            io::Error::from(Damage::new(Lsn::ZERO, format!("{path:?}: the base is {what}")))
        };
        let file = match self.directory.open(&name) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(damage("missing")),
            file => file?,
        };
        let read = |offset, bytes: u64| files::salvage(&*file, offset, bytes as usize);
        if offset.is_none() {
            let header = read(0, HEADER_BYTES)?.bytes;
            let version = stored::unseal(MAGIC, &header).ok_or_else(|| damage("damaged"))?.version;
            if version != VERSION {
                let error = FormatError::UnknownVersion { what: "base", version };
                return Err(invalid(&*self.directory, &name, error));
            }
        }
        let offset = offset.unwrap_or(HEADER_BYTES);
        let header = read(offset, CHUNK_HEADER_BYTES)?.bytes;
        let length = header.first_chunk().map_or(0, |length| u32::from_be_bytes(*length));
        let length = u64::from(length).min(limits::ENCODED_BYTES as u64);
        let chunk = read(offset + CHUNK_HEADER_BYTES, length)?.bytes;
        if chunk.is_empty() || header != chunk_header(id, offset, &chunk) {
            return Err(damage("damaged"));
        }
        Ok((chunk, offset + CHUNK_HEADER_BYTES + length))
    }
}

fn chunk_header(id: u64, offset: u64, chunk: &[u8]) -> Vec<u8> {
    let mut checksum = crc32fast::Hasher::new();
    for part in [&id.to_be_bytes()[..], &offset.to_be_bytes(), chunk] {
        checksum.update(part);
    }
    [chunk.len() as u32, checksum.finalize()].map(u32::to_be_bytes).concat()
}

impl fmt::Debug for BaseStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BaseStore").field(&self.files.directory.path("")).finish()
    }
}
