//! Holds each transaction's changes until it ends, and knows how far the slot may move.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::PathBuf;

use super::log::{Log, Reader};
use super::{Change, LogicalError, Record, Transaction, Xid};
use crate::lsn::Lsn;
use crate::replslot::Lease;
use crate::standby::Kind;

/// Takes interleaved records, and gives whole transactions in the order of their commits.
///
/// After any error it refuses everything. Open it again from the slot, which loses nothing.
/// It owns the lease, so a temporary slot goes with it.
#[derive(Debug)]
pub struct ReorderBuffer {
    open: BTreeMap<Xid, Open>,
    /// Commits that are not acknowledged, with where each began. Both columns only grow: one that
    /// began after a later one holds nothing back.
    delivered: VecDeque<(Lsn, Lsn)>,
    position: Lsn,
    last_commit: Option<Lsn>,
    /// The consumer came with every commit up to here.
    resumed: Lsn,
    memory: usize,
    budget: usize,
    failed: bool,
    directory: PathBuf,
    pub(super) lease: Lease,
}

#[derive(Debug, Default)]
struct Open {
    began: Lsn,
    log: Log,
    aborted: BTreeSet<Xid>,
}

impl ReorderBuffer {
    /// Starts to decode for a consumer that has every commit up to `from`, and clears whatever
    /// earlier holders of the slot had spilled. Changes past `memory_budget` bytes go to disk.
    ///
    /// Feed it from its [`position`](Self::position), which may be well before `from`.
    ///
    /// # Errors
    ///
    /// If the slot is past `from`, physical, lost or taken over, or its spill cannot be cleared.
    pub fn open(lease: Lease, from: Lsn, memory_budget: usize) -> Result<Self, LogicalError> {
        let slot = lease.info()?;
        if slot.kind() != Kind::Logical {
            return Err(LogicalError::PhysicalSlot);
        }
        lease.check_resume(from)?;
        Ok(Self {
            open: BTreeMap::new(),
            delivered: VecDeque::new(),
            position: slot.restart(),
            last_commit: None,
            resumed: from,
            memory: 0,
            budget: memory_budget,
            failed: false,
            directory: lease.fresh_spill_directory()?,
            lease,
        })
    }

    /// The position of the last record, or before the first, where to start reading the WAL.
    pub fn position(&self) -> Lsn {
        self.position
    }

    /// The furthest that the consumer may have got.
    pub(super) fn horizon(&self) -> Lsn {
        self.position.max(self.resumed)
    }

    /// Every transaction that began before this has ended.
    pub(super) fn oldest_open(&self) -> Lsn {
        self.open.values().map(|open| open.began).fold(self.position, Lsn::min)
    }

    /// Takes the next record. If that commits changes which the consumer lacks, it returns them.
    ///
    /// # Errors
    ///
    /// If the record is out of order, spilling fails, or an earlier call failed.
    #[inline]
    pub fn push(
        &mut self,
        lsn: Lsn,
        record: Record<'_>,
    ) -> Result<Option<Transaction<'_>>, LogicalError> {
        if std::mem::replace(&mut self.failed, true) {
            return Err(LogicalError::Failed);
        }
        if lsn < self.position {
            return Err(LogicalError::OutOfOrder { lsn, earliest: self.position });
        }
        self.position = lsn;
        match record {
            Record::Change { xid, subtransaction, table, data } => {
                self.add(xid, &Change { xid: subtransaction.unwrap_or(xid), lsn, table, data })?;
            }
            Record::Commit { xid } => return self.commit(xid),
            Record::Abort { xid } => drop(self.end(xid)),
            Record::AbortSubtransaction { xid, subtransaction } => {
                self.open.entry(xid).and_modify(|open| _ = open.aborted.insert(subtransaction));
            }
            Record::Silence => {}
        }
        self.failed = false;
        Ok(None)
    }

    fn add(&mut self, top: Xid, change: &Change<'_>) -> Result<(), LogicalError> {
        let begin = || Open { began: change.lsn, ..Open::default() };
        let log = &mut self.open.entry(top).or_insert_with(begin).log;
        let before = log.memory();
        log.append(change)?;
        let grown = log.memory() - before;
        self.memory += grown;
        if self.memory > self.budget { self.spill() } else { Ok(()) }
    }

    /// The largest first, and down to half the budget so that the sorting is seldom repeated.
    fn spill(&mut self) -> Result<(), LogicalError> {
        let mut logs: Vec<_> =
            self.open.iter_mut().map(|(&xid, open)| (xid, &mut open.log)).collect();
        logs.sort_unstable_by_key(|(_, log)| log.memory());
        while let Some((xid, log)) = logs.pop().filter(|_| self.memory > self.budget / 2) {
            self.memory -= log.memory();
            log.spill(&self.directory, xid)?;
        }
        Ok(())
    }

    fn end(&mut self, xid: Xid) -> Option<Open> {
        self.open.remove(&xid).inspect(|open| self.memory -= open.log.memory())
    }

    fn commit(&mut self, xid: Xid) -> Result<Option<Transaction<'_>>, LogicalError> {
        let (commit, ended) = (self.position, self.end(xid));
        let Some(Open { began, log, aborted }) = ended else {
            self.failed = false;
            return Ok(None);
        };
        // Two commits at one position could not be told apart on resuming.
        if self.last_commit.replace(commit) == Some(commit) {
            return Err(LogicalError::OutOfOrder {
                lsn: commit,
                earliest: Lsn::new(commit.get().saturating_add(1)),
            });
        }
        while self.delivered.back().is_some_and(|&(_, earlier)| earlier >= began) {
            self.delivered.pop_back();
        }
        // Even one that the consumer has: it may lose it again, until it acknowledges it.
        self.delivered.push_back((commit, began));
        self.failed = false;
        let (reader, failed) = (Reader::new(log), &mut self.failed);
        Ok((commit > self.resumed).then_some(Transaction {
            xid,
            commit,
            reader,
            aborted,
            filter: None,
            failed,
        }))
    }

    /// The consumer has durably applied every commit up to `lsn`: moves the slot, in memory. Its
    /// restart position stays at the start of the oldest transaction that is still needed.
    ///
    /// # Errors
    ///
    /// If the slot is lost or taken over, or an earlier call failed.
    pub fn acknowledge(&mut self, lsn: Lsn) -> Result<(), LogicalError> {
        if std::mem::replace(&mut self.failed, true) {
            return Err(LogicalError::Failed);
        }
        let confirmed = lsn.min(self.position);
        self.delivered.drain(..self.delivered.partition_point(|&(commit, _)| commit <= confirmed));
        let undelivered = self.delivered.front().map_or(confirmed, |&(_, began)| began);
        self.lease.advance(undelivered.min(self.oldest_open()), confirmed)?;
        self.failed = false;
        Ok(())
    }
}

/// Only to give the space back.
impl Drop for ReorderBuffer {
    fn drop(&mut self) {
        let _ = self.lease.clear_spill();
    }
}
