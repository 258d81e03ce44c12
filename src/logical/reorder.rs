//! Holds each transaction's changes until it ends, and knows how far the slot may move.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use super::aborted::Aborted;
use super::delivered::Delivered;
use super::log::{Log, Reader};
use super::{Change, LogicalError, Record, Transaction, Xid};
use crate::lsn::Lsn;
use crate::replslot::Lease;
use crate::standby::Kind;

/// Takes interleaved records, and gives whole transactions in the order of their commits.
///
/// After any error, every later call fails. Reopen the buffer from the slot, which loses nothing.
/// The buffer owns the lease, so dropping the buffer deletes a temporary slot.
///
/// ```
/// # use syncrep::{Lsn, logical::*, replslot::*};
/// # let directory = tempfile::tempdir()?;
/// # let store = SlotStore::open(&directory, Lsn::ZERO)?;
/// # let lease = store.create(NewSlot::logical("feed", Lsn::ZERO, Lsn::ZERO), "me")?;
/// let mut buffer = ReorderBuffer::open(lease, Lsn::ZERO, 16 << 20)?;
/// let (first, second, table) = (Xid::new(1), Xid::new(2), TableId::new(7));
/// let change = |xid, data| Record::Change { xid, subtransaction: None, table, data };
/// buffer.push(Lsn::new(10), change(first, b"rolled back"))?;
/// buffer.push(Lsn::new(20), change(second, b"kept"))?;
/// buffer.push(Lsn::new(30), Record::Abort { xid: first })?;
///
/// let mut transaction = buffer.push(Lsn::new(40), Record::Commit { xid: second })?.unwrap();
/// assert_eq!(transaction.next_change()?.unwrap().data(), b"kept");
/// assert!(transaction.next_change()?.is_none());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct ReorderBuffer {
    open: BTreeMap<Xid, Open>,
    /// The open transactions again, oldest first.
    by_age: BTreeSet<(Lsn, Xid)>,
    /// Those of them that have anything in memory.
    in_memory: BTreeSet<Xid>,
    delivered: Delivered,
    position: Lsn,
    /// Where the slot knows that a change starts, until that has been fed.
    expected_change: Option<Lsn>,
    /// When this was opened, the consumer had every commit up to here.
    resumed: Lsn,
    memory: usize,
    budget: usize,
    failed: bool,
    directory: PathBuf,
    pub(super) lease: Arc<Lease>,
}

/// What to keep of a change. Its transaction counts as open either way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Keep {
    Data,
    Nothing,
}

#[derive(Debug, Default)]
struct Open {
    began: Lsn,
    log: Log,
    aborted: Aborted,
}

impl Open {
    fn memory(&self) -> usize {
        self.log.memory() + self.aborted.memory()
    }
}

impl ReorderBuffer {
    /// Starts to decode for a consumer that has every commit up to `from`, and clears whatever
    /// earlier holders of the slot had spilled. Changes past `memory_budget` bytes go to disk.
    ///
    /// Feed the buffer records from its [`position`](Self::position), which may be well before `from`.
    ///
    /// # Errors
    ///
    /// If the slot's confirmed position is beyond `from`, or the slot is physical, lost, taken over
    /// or cannot be written. Also if the log was [cut back](crate::replslot::SlotStore::rewind) to
    /// before `from`.
    pub fn open(lease: Lease, from: Lsn, memory_budget: usize) -> Result<Self, LogicalError> {
        let slot = lease.info()?;
        if slot.kind() != Kind::Logical {
            return Err(LogicalError::PhysicalSlot);
        }
        lease.check_resume(from)?;
        Ok(Self {
            open: BTreeMap::new(),
            by_age: BTreeSet::new(),
            in_memory: BTreeSet::new(),
            delivered: Delivered::default(),
            position: slot.restart(),
            expected_change: lease.needed_change()?,
            resumed: from,
            memory: 0,
            budget: memory_budget,
            failed: false,
            directory: lease.fresh_spill_directory()?,
            lease: Arc::new(lease),
        })
    }

    /// The position of the last record pushed. Before the first push, the position from which to
    /// read the WAL.
    pub fn position(&self) -> Lsn {
        self.position
    }

    /// The furthest that the consumer may have got.
    pub(super) fn horizon(&self) -> Lsn {
        self.position.max(self.resumed)
    }

    /// Every transaction that began before this has ended.
    pub(super) fn oldest_open(&self) -> Lsn {
        self.by_age.first().map_or(self.position, |&(began, _)| began)
    }

    /// Runs `step` unless an earlier one failed. If it fails, so does everything after it.
    pub(super) fn attempt<T>(
        &mut self,
        step: impl FnOnce(&mut Self) -> Result<T, LogicalError>,
    ) -> Result<T, LogicalError> {
        if std::mem::replace(&mut self.failed, true) {
            return Err(LogicalError::Failed);
        }
        step(self).inspect(|_| self.failed = false)
    }

    /// Takes the next record. Returns a transaction if the record commits changes that the consumer
    /// lacks.
    ///
    /// # Errors
    ///
    /// If the record is out of order or [one was left out](LogicalError::MissedChange), the slot
    /// is lost, rewound or taken over, a write fails, or an earlier call failed.
    #[inline]
    pub fn push(
        &mut self,
        lsn: Lsn,
        record: Record<'_>,
    ) -> Result<Option<Transaction<'_>>, LogicalError> {
        self.attempt(|buffer| buffer.take(lsn, record, Keep::Data))?;
        Ok(match record {
            Record::Commit { xid } => self.commit(xid),
            _ => None,
        })
    }

    #[inline]
    pub(super) fn take(
        &mut self,
        lsn: Lsn,
        record: Record<'_>,
        keep: Keep,
    ) -> Result<(), LogicalError> {
        // The consumer may have stored the last position, and on resuming would skip a commit there.
        let has_rows = matches!(record, Record::Commit { xid } if self.open.contains_key(&xid));
        if lsn < self.position || (has_rows && lsn == self.position) {
            let earliest = Lsn::new(self.position.get().saturating_add(has_rows.into()));
            return Err(LogicalError::OutOfOrder { lsn, earliest });
        }
        if !matches!(record, Record::Change { .. }) {
            self.lease.check_decoding()?;
        }
        match (self.expected_change, record) {
            (Some(expected), _) if lsn > expected => {
                return Err(LogicalError::MissedChange(expected));
            }
            (Some(expected), Record::Change { .. }) if lsn == expected => {
                self.expected_change = None
            }
            _ => {}
        }
        self.position = lsn;
        let (xid, before, after) = match record {
            Record::Change { xid, subtransaction, table, data } => {
                let open = match self.open.entry(xid) {
                    Entry::Occupied(open) => open.into_mut(),
                    Entry::Vacant(new) => {
                        self.lease.require_change(lsn)?;
                        self.by_age.insert((lsn, xid));
                        new.insert(Open { began: lsn, ..Open::default() })
                    }
                };
                if keep == Keep::Nothing {
                    return Ok(());
                }
                let before = open.memory();
                open.log.append(&Change {
                    xid: subtransaction.unwrap_or(xid),
                    lsn,
                    table,
                    data,
                })?;
                (xid, before, open.memory())
            }
            Record::AbortSubtransaction { xid, subtransaction } => {
                let Some(open) = self.open.get_mut(&xid) else { return Ok(()) };
                let before = open.memory();
                open.aborted.insert(subtransaction);
                (xid, before, open.memory())
            }
            Record::Abort { xid } => {
                self.end(xid);
                return Ok(());
            }
            Record::Commit { .. } | Record::Silence => return Ok(()),
        };
        if before == 0 {
            self.in_memory.insert(xid);
        }
        self.memory += after - before;
        if self.memory > self.budget { self.spill() } else { Ok(()) }
    }

    /// Spills the largest transactions first. It goes down to half the budget, so that it is seldom
    /// repeated.
    fn spill(&mut self) -> Result<(), LogicalError> {
        let mut by_size: Vec<_> =
            self.in_memory.iter().map(|xid| (self.open[xid].memory(), *xid)).collect();
        by_size.sort_unstable();
        while let Some((memory, xid)) = by_size.pop().filter(|_| self.memory > self.budget / 2) {
            let Some(open) = self.open.get_mut(&xid) else { continue };
            open.log.spill(&self.directory, xid)?;
            open.aborted.spill(&self.directory, xid)?;
            self.in_memory.remove(&xid);
            self.memory -= memory;
        }
        Ok(())
    }

    fn end(&mut self, xid: Xid) -> Option<Open> {
        let open = self.open.remove(&xid)?;
        self.by_age.remove(&(open.began, xid));
        self.in_memory.remove(&xid);
        self.memory -= open.memory();
        Some(open)
    }

    fn commit(&mut self, xid: Xid) -> Option<Transaction<'_>> {
        let (Open { began, log, mut aborted }, commit) = (self.end(xid)?, self.position);
        // Record it even if the consumer has it already. Until it is acknowledged, the consumer may
        // lose it again.
        self.delivered.push(began, commit);
        aborted.sort();
        let reader = Reader::new(log, aborted.window_bytes(self.budget));
        let (lease, failed) = (&*self.lease, &mut self.failed);
        let transaction = Transaction { xid, commit, reader, aborted, filter: None, lease, failed };
        (commit > self.resumed).then_some(transaction)
    }

    /// Says that the consumer has durably applied every commit up to `lsn`, and advances the slot
    /// in memory. The slot's restart position stays at the start of the oldest transaction that is
    /// still needed.
    ///
    /// # Errors
    ///
    /// If the slot is lost or taken over, or an earlier call failed.
    pub fn acknowledge(&mut self, lsn: Lsn) -> Result<(), LogicalError> {
        self.attempt(|buffer| {
            let confirmed = lsn.min(buffer.position);
            let oldest_open = buffer.by_age.first().map(|&(began, _)| began);
            let unacknowledged = buffer.delivered.acknowledge(confirmed);
            let needed =
                [oldest_open, unacknowledged, buffer.expected_change].into_iter().flatten();
            Ok(buffer.lease.advance_decoding(needed.min(), confirmed)?)
        })
    }
}

/// Frees the spill files. If this fails, the next `open` does it.
impl Drop for ReorderBuffer {
    fn drop(&mut self) {
        let _ = self.lease.clear_spill();
    }
}
