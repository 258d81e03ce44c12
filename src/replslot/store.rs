//! The set of replication slots, and the position below which WAL may be removed.
//!
//! # Algorithm
//!
//! Each slot has two records: the current one, and the one that was last synced. A reply changes
//! only the current one, under the `table` mutex. A sync copies it, writes the file with `table`
//! unlocked, and then marks that copy as synced. The `disk` mutex is held throughout, and is always
//! taken first.
//!
//! # Invariants
//!
//! - WAL is kept from each persistent slot's *synced* position, since a crash goes back to that,
//!   and from each temporary slot's current one. A slot that passes the cap is lost, and keeps
//!   none.
//! - Creating a slot and trimming both hold `disk`. So a new slot either keeps its WAL, or is
//!   refused.
//! - Taking a slot over holds `disk` too, so a write by the old holder cannot land afterwards.
//! - `table` is never held across I/O, so no reply waits for a sync.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Weak};

use super::disk::Directory;
use super::{Record, Rewind, SlotError, SlotInfo};
use crate::activity::Feedback;
use crate::lsn::Lsn;
use crate::sync::{Mutex, assert_visible_to_loom};

/// The replication slots of one log, in a directory that nothing else may use. Cheap to clone.
///
/// ```
/// # use syncrep::{Lsn, replslot::*};
/// # let directory = tempfile::tempdir()?;
/// let store = SlotStore::open(&directory, Lsn::ZERO)?;
/// drop(store.create(NewSlot::physical("standby_a", Lsn::new(100)), "set-up")?);
/// drop(store);
///
/// // After a restart, the slot still keeps its WAL.
/// let store = SlotStore::open(&directory, Lsn::ZERO)?;
/// assert_eq!(store.trim(Lsn::new(500)), Lsn::new(100));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct SlotStore(pub(super) Arc<Inner>);

#[derive(Debug)]
pub(super) struct Inner {
    /// Held across a write, a creation, a takeover or a trim.
    pub(super) disk: Mutex<Directory>,
    pub(super) table: Mutex<Table>,
}

#[derive(Debug)]
pub(super) struct Table {
    pub(super) slots: BTreeMap<String, Slot>,
    pub(super) dependents: Vec<Weak<dyn Rewind>>,
    /// The host may have removed the WAL below this.
    pub(super) oldest_wal: Lsn,
    cap: Option<u64>,
    pub(super) generations: u64,
}

#[derive(Debug)]
pub(super) struct Slot {
    pub(super) record: Record,
    /// The record in the slot's file, which a crash would go back to.
    pub(super) synced: Record,
    pub(super) temporary: bool,
    pub(super) holder: Option<Holder>,
    /// The journal of its subscription, if it is temporary.
    #[cfg(feature = "logical")]
    pub(super) journal: Vec<u8>,
}

#[derive(Debug)]
pub(super) struct Holder {
    /// Each lease has a new one, so a lease that was taken over can tell.
    pub(super) generation: u64,
    pub(super) name: String,
}

impl Slot {
    pub(super) fn new(record: Record, temporary: bool) -> Self {
        Self {
            synced: record.clone(),
            record,
            temporary,
            holder: None,
            #[cfg(feature = "logical")]
            journal: Vec::new(),
        }
    }

    /// The oldest WAL that it could need after a crash, unless it is lost.
    fn needs(&self) -> Option<Lsn> {
        // The current position is the lower one after a rewind, until that has been synced.
        let restart = if self.temporary {
            self.record.restart
        } else {
            self.synced.restart.min(self.record.restart)
        };
        (!self.record.lost).then_some(restart)
    }

    pub(super) fn info(&self, name: &str) -> SlotInfo {
        let Record { kind, lost, restart, confirmed, feedback, .. } = self.record;
        let (name, holder) = (name.to_owned(), self.holder.as_ref().map(|it| it.name.clone()));
        SlotInfo {
            name,
            kind,
            temporary: self.temporary,
            lost,
            restart,
            confirmed,
            feedback,
            holder,
        }
    }
}

impl SlotStore {
    /// Opens `directory`, creating it if need be. The host's log starts at `oldest_wal`; a slot
    /// that needs earlier WAL is marked lost.
    ///
    /// # Errors
    ///
    /// If the directory is in use, or a slot's file cannot be read. No slot is changed.
    pub fn open(directory: impl AsRef<Path>, oldest_wal: Lsn) -> Result<Self, SlotError> {
        assert_visible_to_loom();
        let directory = Directory::open(directory.as_ref())?;
        let slots = directory.read_all()?.into_iter().map(|(name, record)| {
            let lost = record.lost || record.restart < oldest_wal;
            (name, Slot::new(Record { lost, ..record }, false))
        });
        directory.clear_all_spills()?;
        let (slots, dependents) = (slots.collect(), Vec::new());
        let table = Table { slots, dependents, oldest_wal, cap: None, generations: 0 };
        Ok(Self(Arc::new(Inner { disk: Mutex::new(directory), table: Mutex::new(table) })))
    }

    /// Every slot, sorted by name.
    pub fn list(&self) -> Vec<SlotInfo> {
        self.0.table.lock().slots.iter().map(|(name, slot)| slot.info(name)).collect()
    }

    /// Makes every slot's positions durable, leased or not.
    ///
    /// # Errors
    ///
    /// If the directory or its lock has been deleted, or a write fails. One slot's failed write
    /// does not stop the others from being synced.
    pub fn sync(&self) -> Result<(), SlotError> {
        let disk = self.0.disk.lock();
        disk.check_lock()?;
        let names: Vec<_> = self.0.table.lock().slots.keys().cloned().collect();
        names.iter().map(|name| self.0.sync(&disk, name)).fold(Ok(()), Result::and)
    }

    /// Says that the log is about to be cut back to `fork` and continue with different WAL, as
    /// after a failover. Call this before the cut. Otherwise a crash in between would leave slots
    /// at positions that the new WAL reuses.
    ///
    /// A physical slot beyond the fork moves back to it, and a logical slot that is confirmed
    /// beyond the fork is lost. No slot then moves until its consumer has
    /// [resumed](super::Lease::check_resume) at the fork or before. Each publication that a
    /// subscriber of this store has used loses its additions and removals beyond the fork.
    ///
    /// # Errors
    ///
    /// If a write fails. Call it again before going on.
    pub fn rewind(&self, fork: Lsn) -> Result<(), SlotError> {
        let disk = self.0.disk.lock();
        let mut table = self.0.table.lock();
        table.oldest_wal = table.oldest_wal.min(fork);
        table.slots.values_mut().for_each(|slot| slot.record.rewind(fork));
        let dependents = table.dependents.clone();
        drop((table, disk));
        dependents.iter().filter_map(Weak::upgrade).for_each(|dependent| dependent.rewind(fork));
        self.sync()
    }

    /// The oldest hot standby feedback that any slot [keeps](super::Lease::set_feedback). Lost
    /// slots are ignored.
    pub fn oldest_feedback(&self) -> Feedback {
        let table = self.0.table.lock();
        let kept = table.slots.values().filter(|slot| !slot.record.lost);
        kept.map(|slot| slot.record.feedback).fold(Feedback::default(), Feedback::oldest)
    }

    /// Limits how much WAL a slot may retain. [`trim`](Self::trim) marks a slot lost if it needs WAL
    /// below `wanted - bytes`, so that the slot cannot fill the disk. By default there is no cap.
    pub fn set_cap(&self, bytes: Option<u64>) {
        self.0.table.lock().cap = bytes;
    }

    /// Given that the host itself needs nothing below `wanted`, returns the position below which it
    /// may remove WAL. From then on, no slot can be created below the returned position.
    ///
    /// Each persistent slot counts at its last *synced* position, since a crash would put the slot back
    /// there. If the store has [lost its lock](SlotError::LockDeleted), the result stops advancing.
    #[must_use]
    pub fn trim(&self, wanted: Lsn) -> Lsn {
        let disk = self.0.disk.lock();
        let is_locked = disk.check_lock().is_ok();
        let table = self.0.table.lock();
        if !is_locked {
            return table.oldest_wal.min(wanted);
        }
        let oldest_allowed = Lsn::new(table.cap.map_or(0, |cap| wanted.get().saturating_sub(cap)));
        let is_over = |slot: &Slot| slot.needs().is_some_and(|needs| needs < oldest_allowed);
        let over = table.slots.iter().filter(|(_, slot)| is_over(slot));
        let over: Vec<_> = over.map(|(name, _)| name.clone()).collect();
        drop(table);

        // Failed writes must not stop this, since a full disk is what the cap is for. If "lost"
        // does not reach the file, `open` works it out from the slot's position.
        let mut lost = Vec::new();
        for name in over {
            let _ = self.0.sync(&disk, &name);
            if let Some(slot) = self.0.table.lock().slots.get_mut(&name) {
                slot.record.lost = is_over(slot);
                lost.extend(slot.record.lost.then(|| (name.clone(), disk.file(&name, "state"))));
            }
            let _ = self.0.sync(&disk, &name);
        }

        let mut table = self.0.table.lock();
        let needed = table.slots.values().filter_map(Slot::needs).fold(wanted, Lsn::min);
        table.oldest_wal = table.oldest_wal.max(needed);
        // Unlock first: the host's `tracing` subscriber may be slow, or call back into the store.
        drop((table, disk));
        #[cfg(feature = "tracing")]
        for (slot, file) in lost {
            tracing::warn!(slot, ?file, "replication slot is lost: it passed the cap");
        }
        needed
    }
}

impl Inner {
    pub(super) fn sync(&self, disk: &Directory, name: &str) -> Result<(), SlotError> {
        let is_on_disk = disk.file(name, "state").exists();
        self.update(disk, name, |slot| !is_on_disk || slot.record != slot.synced, |_| ())
    }

    /// Makes a `change` to a slot that `needs_it`: first to its file, and then in memory.
    pub(super) fn update(
        &self,
        disk: &Directory,
        name: &str,
        needs_it: impl FnOnce(&Slot) -> bool,
        change: impl Fn(&mut Record),
    ) -> Result<(), SlotError> {
        let mut table = self.table.lock();
        let Some(slot) = table.slots.get_mut(name).filter(|slot| needs_it(slot)) else {
            return Ok(());
        };
        let mut record = slot.record.clone();
        change(&mut record);
        if !slot.temporary {
            // The file is about to stop naming a change, so a decoder must not rely on that.
            if record.needed_change.is_none() {
                slot.synced.needed_change = None;
            }
            drop(table);
            disk.write(name, &record)?;
            table = self.table.lock();
        }
        if let Some(slot) = table.slots.get_mut(name) {
            change(&mut slot.record);
            slot.synced = record;
        }
        Ok(())
    }
}
