//! Fills the next segment's file with zeros ahead of time. A sync then has only data to write, and
//! none of the file system's own bookkeeping.
//!
//! That only saves time. Without a spare, a segment is a file that grows.

use std::io;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::files::{self, Directory, File};
use super::worker::Job;
use crate::cluster::failover::Id;

const SUFFIX: &str = ".spare";
/// After larger writes, Linux keeps larger pieces of the file in memory, and syncs each as a whole.
const WRITE_BYTES: usize = 4096;
/// A commit's sync may have to wait for one of ours.
const SYNC_BYTES: u64 = 128 * 1024;

/// A file that is not a segment yet. Its name is its own, so it can be filled without the lock.
pub(super) struct Spare {
    pub(super) name: String,
    pub(super) file: Arc<dyn File>,
    pub(super) bytes: u64,
}

impl Spare {
    pub(super) fn has_name(name: &str) -> bool {
        files::number_in(name, SUFFIX).is_some()
    }

    pub(super) fn empty(directory: &dyn Directory) -> io::Result<Self> {
        let name = files::numbered(Id::random().get(), SUFFIX);
        Ok(Self { file: directory.create(&name)?, name, bytes: 0 })
    }
}

enum Stock {
    None,
    Ordered,
    Ready(Spare),
}

pub(super) struct Spares {
    directory: Arc<dyn Directory>,
    stock: Arc<Mutex<Stock>>,
    in_background: Box<dyn Fn(Job) + Send>,
}

impl Spares {
    pub(super) fn new(
        directory: Arc<dyn Directory>,
        in_background: Box<dyn Fn(Job) + Send>,
    ) -> Self {
        Self { directory, stock: Arc::new(Mutex::new(Stock::None)), in_background }
    }

    pub(super) fn is_ready(&self) -> bool {
        matches!(*self.stock.lock(), Stock::Ready(_))
    }

    pub(super) fn take(&self) -> io::Result<Spare> {
        let mut stock = self.stock.lock();
        let ready = match std::mem::replace(&mut *stock, Stock::None) {
            Stock::Ready(spare) => Some(spare),
            other => {
                *stock = other;
                None
            }
        };
        drop(stock);
        // An operator who is short of room may have deleted it.
        let ready = ready.filter(|spare| self.directory.open(&spare.name).is_ok());
        ready.map_or_else(|| Spare::empty(&*self.directory), Ok)
    }

    /// Does nothing if one is ready, or on its way.
    pub(super) fn order(&self, bytes: u64) {
        let mut stock = self.stock.lock();
        if !matches!(*stock, Stock::None) {
            return;
        }
        *stock = Stock::Ordered;
        drop(stock);
        let (directory, stock) = (Arc::clone(&self.directory), Arc::downgrade(&self.stock));
        (self.in_background)(Box::new(move || {
            let spare = fill(&*directory, bytes, &stock);
            stock
                .upgrade()
                .inspect(|stock| *stock.lock() = spare.map_or(Stock::None, Stock::Ready));
        }));
    }
}

/// Gives up if the disk is full, which leaves the room to the log, or if that has been closed.
fn fill(directory: &dyn Directory, bytes: u64, stock: &Weak<Mutex<Stock>>) -> Option<Spare> {
    let spare = Spare { bytes, ..Spare::empty(directory).ok()? };
    let fill_part = |start: u64| {
        let mut offsets = (start..bytes.min(start + SYNC_BYTES)).step_by(WRITE_BYTES);
        offsets.try_for_each(|offset| spare.file.write(offset, &[0; WRITE_BYTES]))?;
        spare.file.sync()
    };
    let mut parts = (0..bytes).step_by(SYNC_BYTES as usize);
    if parts.all(|start| stock.strong_count() > 0 && fill_part(start).is_ok()) {
        return Some(spare);
    }
    let _ = directory.remove(&spare.name);
    None
}
