//! Fills the next segment's file with zeros ahead of time. A sync then has only data to write, and
//! none of the file system's own bookkeeping.
//!
//! That only saves time. Without a spare, a segment is a file that grows.

use std::io;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::files::{self, Directory, File};
use super::worker::Worker;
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
        let name = new_name();
        Ok(Self { file: directory.create(&name)?, name, bytes: 0 })
    }

    /// Has it begin with `bytes`, and then gives it `name`, both durably.
    pub(super) fn publish(
        &self,
        directory: &dyn Directory,
        name: &str,
        bytes: &[u8],
    ) -> io::Result<()> {
        self.file.write(0, bytes)?;
        self.file.sync()?;
        directory.rename(&self.name, name)?;
        directory.sync()
    }
}

fn new_name() -> String {
    files::numbered(Id::random().get(), SUFFIX)
}

enum Stock {
    None,
    Ordered,
    Ready(Spare),
}

pub(super) struct Spares {
    directory: Arc<dyn Directory>,
    stock: Arc<Mutex<Stock>>,
    background: Worker,
}

impl Spares {
    pub(super) fn new(directory: Arc<dyn Directory>, background: Worker) -> Self {
        Self { directory, stock: Arc::new(Mutex::new(Stock::None)), background }
    }

    /// Removes a segment that the log no longer has. That can take longer than many commits, so it is
    /// done in the background, under a spare's name. One that stays goes at the next opening.
    pub(super) fn discard(&self, segment: &str) {
        let (directory, name) = (Arc::clone(&self.directory), new_name());
        if directory.rename(segment, &name).is_ok() {
            self.background.begin(Box::new(move || drop(directory.remove(&name))));
        }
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
        self.background.begin(Box::new(move || {
            let spare = fill(&*directory, bytes, &stock);
            stock
                .upgrade()
                .inspect(|stock| *stock.lock() = spare.map_or(Stock::None, Stock::Ready));
        }));
    }
}

/// Gives up if the log has been closed, or if the disk is full, so as to leave the room to the log.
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
