//! The exclusive use of one replication slot.
//!
//! A lease is a fencing token. It has a generation, and each call compares that with the slot's
//! under the table's mutex. After a takeover they differ, so the old lease can change nothing.

use super::store::{Holder, Slot, Table};
use super::{NewSlot, Record, SlotError, SlotInfo, SlotStore};
use crate::activity::Feedback;
use crate::lsn::Lsn;
use crate::standby::Kind;
use crate::text::excerpt;

/// The right to move one replication slot, until it is dropped or [taken over].
///
/// Dropping the lease does no I/O, and deletes the slot if it is temporary.
///
/// [taken over]: SlotStore::take_over
///
/// ```
/// # use syncrep::{Lsn, replslot::*};
/// # let directory = tempfile::tempdir()?;
/// # let store = SlotStore::open(&directory, Lsn::ZERO)?;
/// let old = store.create(NewSlot::physical("standby_a", Lsn::ZERO), "first connection")?;
/// let new = store.take_over("standby_a", "second connection")?;
/// new.advance(Lsn::new(100), Lsn::new(100))?;
/// assert!(matches!(old.advance(Lsn::new(900), Lsn::new(900)), Err(SlotError::Displaced(_))));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping the lease frees the slot for others"]
pub struct Lease {
    pub(super) store: SlotStore,
    pub(super) name: String,
    pub(super) generation: u64,
}

enum IfInUse {
    Refuse,
    TakeOver,
}

impl SlotStore {
    /// Creates a slot, atomically and durably, and leases it to `holder`.
    ///
    /// # Errors
    ///
    /// If the name is invalid or taken, the WAL at the slot's restart position has been
    /// [trimmed](Self::trim), or the write fails.
    pub fn create(&self, slot: NewSlot, holder: &str) -> Result<Lease, SlotError> {
        let NewSlot { name, temporary, record } = slot;
        NewSlot::check_name(&name)?;
        let disk = self.0.disk.lock();
        let table = self.0.table.lock();
        if table.slots.contains_key(&name) {
            return Err(SlotError::AlreadyExists(name));
        }
        if record.restart < table.oldest_wal {
            return Err(SlotError::Gap { wanted: record.restart, oldest: table.oldest_wal });
        }
        drop(table);
        if !temporary {
            disk.write(&name, &record).inspect_err(|_| drop(disk.remove(&name)))?;
        }
        let mut table = self.0.table.lock();
        table.slots.insert(name.clone(), Slot::new(record, temporary));
        self.lease(&mut table, &name, holder, IfInUse::Refuse)
    }

    /// Leases a slot to `holder`, which is a name for people to read.
    ///
    /// # Errors
    ///
    /// If there is no such slot, or it is in use.
    pub fn acquire(&self, name: &str, holder: &str) -> Result<Lease, SlotError> {
        self.lease(&mut self.0.table.lock(), name, holder, IfInUse::Refuse)
    }

    /// Leases a slot even if it is in use. Once this returns, the old lease can change nothing.
    ///
    /// # Errors
    ///
    /// If there is no such slot.
    pub fn take_over(&self, name: &str, holder: &str) -> Result<Lease, SlotError> {
        let _no_write_in_flight = self.0.disk.lock();
        self.lease(&mut self.0.table.lock(), name, holder, IfInUse::TakeOver)
    }

    fn lease(
        &self,
        table: &mut Table,
        name: &str,
        holder: &str,
        if_in_use: IfInUse,
    ) -> Result<Lease, SlotError> {
        let slot = table.slots.get_mut(name).ok_or_else(|| SlotError::NotFound(excerpt(name)))?;
        if let (Some(Holder { name: holder, .. }), IfInUse::Refuse) = (&slot.holder, if_in_use) {
            return Err(SlotError::InUse { slot: name.to_owned(), holder: holder.clone() });
        }
        table.generations += 1;
        slot.holder = Some(Holder { generation: table.generations, name: holder.to_owned() });
        Ok(Lease { store: self.clone(), name: name.to_owned(), generation: table.generations })
    }
}

impl Lease {
    pub(super) fn slot<'a>(&self, table: &'a mut Table) -> Result<&'a mut Slot, SlotError> {
        let slot = table.slots.get_mut(&self.name);
        slot.filter(|slot| {
            slot.holder.as_ref().is_some_and(|held| held.generation == self.generation)
        })
        .ok_or_else(|| SlotError::Displaced(self.name.clone()))
    }

    pub(super) fn live_slot<'a>(&self, table: &'a mut Table) -> Result<&'a mut Slot, SlotError> {
        let slot = Some(self.slot(table)?).filter(|slot| !slot.record.lost);
        slot.ok_or_else(|| SlotError::Lost(self.name.clone()))
    }

    /// The slot, if it may move: its consumer has resumed since the log was last cut back.
    pub(super) fn resumed_slot<'a>(&self, table: &'a mut Table) -> Result<&'a mut Slot, SlotError> {
        let slot = self.live_slot(table)?;
        slot.record.fork.map_or(Ok(slot), |fork| Err(self.rewound(fork)))
    }

    fn rewound(&self, fork: Lsn) -> SlotError {
        SlotError::Rewound { slot: self.name.clone(), fork }
    }

    /// Changes the slot durably, or not at all.
    pub(super) fn update(&self, change: impl Fn(&mut Record)) -> Result<(), SlotError> {
        let disk = self.store.0.disk.lock();
        self.live_slot(&mut self.store.0.table.lock())?;
        self.store.0.update(&disk, &self.name, |_| true, change)
    }

    /// The slot as it is now.
    ///
    /// # Errors
    ///
    /// If the slot has been taken over.
    pub fn info(&self) -> Result<SlotInfo, SlotError> {
        Ok(self.slot(&mut self.store.0.table.lock())?.info(&self.name))
    }

    /// Checks that a consumer that has everything up to `from` can go on without a gap.
    ///
    /// PostgreSQL's clients restart at the beginning of a segment, which may be below the slot's
    /// restart position. If both are in the same segment, and the host removes only whole segments,
    /// pass the restart position as `from`.
    ///
    /// The first success after a [rewind](SlotStore::rewind) syncs the slot.
    ///
    /// # Errors
    ///
    /// [`SlotError::Gap`] if `from` is below a physical slot's restart position, or a logical
    /// slot's confirmed position. [`SlotError::Rewound`] if `from` is beyond where the log was cut
    /// back to. Also if the slot is lost or has been taken over.
    pub fn check_resume(&self, from: Lsn) -> Result<(), SlotError> {
        let mut table = self.store.0.table.lock();
        let record = &self.live_slot(&mut table)?.record;
        let oldest = if record.kind == Kind::Logical { record.confirmed } else { record.restart };
        let fork = record.fork;
        drop(table);
        match fork {
            _ if from < oldest => Err(SlotError::Gap { wanted: from, oldest }),
            Some(fork) if from > fork => Err(self.rewound(fork)),
            // The log may have been cut back again since we looked.
            Some(_) => self.update(|record| _ = record.fork.take_if(|fork| from <= *fork)),
            None => Ok(()),
        }
    }

    /// Moves the positions forward, in memory. Lower values are ignored, and `restart` goes no
    /// further than `confirmed`. For a physical slot, give the standby's flush as both.
    ///
    /// # Errors
    ///
    /// If the slot is lost, [rewound](SlotError::Rewound), or has been taken over.
    pub fn advance(&self, restart: Lsn, confirmed: Lsn) -> Result<(), SlotError> {
        let mut table = self.store.0.table.lock();
        self.resumed_slot(&mut table)?.record.advance(restart, confirmed);
        Ok(())
    }

    /// Replaces the hot standby feedback that the slot keeps, in memory. As in PostgreSQL, the feedback
    /// is kept while the standby is away, and across restarts once the slot has been synced.
    ///
    /// # Errors
    ///
    /// If the slot is lost or has been taken over.
    pub fn set_feedback(&self, feedback: Feedback) -> Result<(), SlotError> {
        self.live_slot(&mut self.store.0.table.lock())?.record.feedback = feedback;
        Ok(())
    }

    /// Makes the positions durable. Until then, [`SlotStore::trim`] keeps the WAL from the last
    /// synced position of a persistent slot.
    ///
    /// # Errors
    ///
    /// If the slot has been taken over, or the write fails. The file then has the old state or
    /// the new one, whole.
    pub fn sync(&self) -> Result<(), SlotError> {
        let disk = self.store.0.disk.lock();
        self.slot(&mut self.store.0.table.lock())?;
        disk.check_lock()?;
        self.store.0.sync(&disk, &self.name)
    }

    /// Deletes the slot.
    ///
    /// # Errors
    ///
    /// If the slot has been taken over, or its file cannot be removed.
    pub fn remove(self) -> Result<(), SlotError> {
        let disk = self.store.0.disk.lock();
        self.slot(&mut self.store.0.table.lock())?;
        disk.remove(&self.name)?;
        self.store.0.table.lock().slots.remove(&self.name);
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut table = self.store.0.table.lock();
        let Ok(slot) = self.slot(&mut table) else { return };
        slot.holder = None;
        if slot.temporary {
            table.slots.remove(&self.name);
        }
    }
}
