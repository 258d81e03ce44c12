//! The three kinds of disk. Every contender writes through the same ones.

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use support::memory::MemoryStore;
use syncrep::Lsn;
use syncrep::driver::{FileLog, Log};
use syncrep::failover::Store;
use tokio::sync::oneshot;

pub trait Disk: Log + Sized {
    async fn open(directory: &Path) -> Self;
}

pub type Files = FileLog;

impl Disk for FileLog {
    async fn open(directory: &Path) -> Self {
        Self::open(directory).await.unwrap()
    }
}

const RING_BYTES: usize = 64 << 20;
/// They are used again, or page faults would be most of what is measured.
static SPARE_RINGS: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// It keeps the latest bytes. With `IS_SLOW`, a sync takes a millisecond.
pub struct Ring<const IS_SLOW: bool> {
    /// The bytes, and the end of the log.
    log: Mutex<(Vec<u8>, u64)>,
    state: MemoryStore,
    syncs: mpsc::Sender<(Instant, oneshot::Sender<()>)>,
}

pub type Memory = Ring<false>;
pub type Modelled = Ring<true>;

impl<const IS_SLOW: bool> Disk for Ring<IS_SLOW> {
    async fn open(_: &Path) -> Self {
        let (syncs, asked) = mpsc::channel::<(Instant, oneshot::Sender<()>)>();
        std::thread::spawn(|| {
            for (end, done) in asked {
                std::thread::sleep(end.saturating_duration_since(Instant::now()));
                let _ = done.send(());
            }
        });
        let ring = SPARE_RINGS.lock().pop().unwrap_or_else(|| vec![1; RING_BYTES]);
        Self { log: Mutex::new((ring, 0)), state: MemoryStore::default(), syncs }
    }
}

impl<const IS_SLOW: bool> Drop for Ring<IS_SLOW> {
    fn drop(&mut self) {
        SPARE_RINGS.lock().push(std::mem::take(&mut self.log.get_mut().0));
    }
}

/// Where some bytes lie in a ring: from this offset, this many of them before it wraps.
fn place(start: Lsn, length: usize) -> (usize, usize) {
    let offset = start.get() as usize % RING_BYTES;
    (offset, length.min(RING_BYTES - offset))
}

impl<const IS_SLOW: bool> Log for Ring<IS_SLOW> {
    const IS_LENGTH_PREFIXED: bool = true;

    fn state(&self) -> &impl Store {
        &self.state
    }

    /// It is only ever asked while it is empty.
    async fn end_of_records(&self, _: Lsn) -> io::Result<Lsn> {
        Ok(Lsn::new(self.log.lock().1))
    }

    async fn append(&self, start: Lsn, data: &[u8]) -> io::Result<()> {
        let ((ring, end), (offset, first)) = (&mut *self.log.lock(), place(start, data.len()));
        ring[offset..][..first].copy_from_slice(&data[..first]);
        ring[..data.len() - first].copy_from_slice(&data[first..]);
        *end += data.len() as u64;
        Ok(())
    }

    async fn truncate(&self, end: Lsn) -> io::Result<()> {
        self.log.lock().1 = end.get();
        Ok(())
    }

    async fn sync(&self) -> io::Result<()> {
        if IS_SLOW {
            let (done, is_done) = oneshot::channel();
            self.syncs.send((Instant::now() + Duration::from_millis(1), done)).unwrap();
            is_done.await.unwrap();
        }
        Ok(())
    }

    async fn read(&self, start: Lsn, buffer: &mut [u8]) -> io::Result<()> {
        let ((ring, end), (offset, first)) = (&*self.log.lock(), place(start, buffer.len()));
        assert!(end - start.get() <= RING_BYTES as u64, "a standby has fallen too far behind");
        let (before, after) = buffer.split_at_mut(first);
        before.copy_from_slice(&ring[offset..][..first]);
        after.copy_from_slice(&ring[..after.len()]);
        Ok(())
    }
}

/// A handle to a disk, which knows how much of it has been synced.
pub struct Counted<D>(Arc<(D, AtomicU64, AtomicU64)>);

impl<D> Clone for Counted<D> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<D: Disk> Counted<D> {
    pub async fn three_in(directory: &Path) -> [Self; 3] {
        let open =
            async |name| Self(Arc::new((D::open(&directory.join(name)).await, 0.into(), 0.into())));
        [open("a").await, open("b").await, open("c").await]
    }

    pub fn synced(&self) -> u64 {
        self.0.2.load(Ordering::Relaxed)
    }

    /// Appends each of `parts` as a record, and syncs.
    pub async fn persist(self, parts: Vec<Bytes>) {
        for part in parts {
            for bytes in [&[0xF5, 0x52], &(part.len() as u32).to_be_bytes()[..], &part[..]] {
                self.append(self.0.1.load(Ordering::Relaxed).into(), bytes).await.unwrap();
            }
        }
        self.sync().await.unwrap();
    }
}

impl<D: Disk> Log for Counted<D> {
    const IS_LENGTH_PREFIXED: bool = D::IS_LENGTH_PREFIXED;

    fn state(&self) -> &impl Store {
        self.0.0.state()
    }

    async fn end_of_records(&self, known: Lsn) -> io::Result<Lsn> {
        self.0.0.end_of_records(known).await
    }

    async fn append(&self, start: Lsn, data: &[u8]) -> io::Result<()> {
        self.0.1.store(start.get() + data.len() as u64, Ordering::Relaxed);
        self.0.0.append(start, data).await
    }

    async fn truncate(&self, end: Lsn) -> io::Result<()> {
        self.0.0.truncate(end).await
    }

    async fn sync(&self) -> io::Result<()> {
        let (disk, appended, synced) = &*self.0;
        let end = appended.load(Ordering::Relaxed);
        disk.sync().await.map(|()| synced.store(end, Ordering::Relaxed))
    }

    async fn read(&self, start: Lsn, buffer: &mut [u8]) -> io::Result<()> {
        self.0.0.read(start, buffer).await
    }
}
