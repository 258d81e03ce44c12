//! The three hand-offs of logical replication.

#[allow(dead_code)]
#[path = "../../../examples/cdc.rs"]
mod cdc;

mod buffer;
mod killed;
mod reading;
mod restart;
mod rewinding;
mod stored;
mod subscription;

use std::fs;
use std::path::{Path, PathBuf};

use support::child::{self, scratch};
use syncrep::Lsn;
use syncrep::logical::{
    LogicalError, Publication, Record, ReorderBuffer, Subscriber, TableId, Transaction, Xid,
};
use syncrep::replslot::{Lease, NewSlot, SlotError, SlotStore};

const T: TableId = TableId::new(1);
const BUDGET: usize = 32 * 1024;

fn change(xid: u64) -> Record<'static> {
    change_in(xid, None)
}

fn change_in(xid: u64, subtransaction: Option<u64>) -> Record<'static> {
    Record::Change {
        xid: Xid::new(xid),
        subtransaction: subtransaction.map(Xid::new),
        table: T,
        data: &[7; 100],
    }
}

fn commit(xid: u64) -> Record<'static> {
    Record::Commit { xid: Xid::new(xid) }
}

fn abort_in(xid: u64, subtransaction: u64) -> Record<'static> {
    Record::AbortSubtransaction { xid: Xid::new(xid), subtransaction: Xid::new(subtransaction) }
}

fn abort(xid: u64) -> Record<'static> {
    Record::Abort { xid: Xid::new(xid) }
}

/// The store in `directory`, and its slot, which starts at 0.
fn slot(directory: impl AsRef<Path>) -> (SlotStore, Lease) {
    let store = SlotStore::open(directory, Lsn::ZERO).unwrap();
    let lease = store
        .acquire("s", "test")
        .or_else(|_| store.create(NewSlot::logical("s", Lsn::ZERO, Lsn::ZERO), "test"));
    (store, lease.unwrap())
}

/// The positions of a transaction's changes.
fn read(transaction: Option<Transaction<'_>>) -> Result<Vec<u64>, LogicalError> {
    let (Some(mut transaction), mut changes) = (transaction, Vec::new()) else {
        return Ok(Vec::new());
    };
    while let Some(change) = transaction.next_change()? {
        assert_eq!(change.data(), [7; 100]);
        changes.push(change.lsn().get());
    }
    Ok(changes)
}

/// Record `n` is at position `n + 1`. Feeds those from the buffer's position on.
fn feed(buffer: &mut ReorderBuffer, wal: &[Record<'_>]) -> Result<Vec<u64>, LogicalError> {
    let (start, mut changes) = (buffer.position().get(), Vec::new());
    for (lsn, &record) in (1..).zip(wal).filter(|&(lsn, _)| lsn >= start) {
        changes.extend(read(buffer.push(Lsn::new(lsn), record)?)?);
    }
    Ok(changes)
}

fn spill_files(directory: &Path) -> Vec<PathBuf> {
    let list = |path: PathBuf| fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
    list(directory.join("slot-s.spill")).flat_map(list).collect()
}

fn spill_bytes(directory: &Path) -> u64 {
    spill_files(directory).iter().map(|path| fs::metadata(path).unwrap().len()).sum()
}

fn push(subscriber: &mut Subscriber, records: &[(u64, Record<'_>)]) -> Vec<u64> {
    records
        .iter()
        .flat_map(|&(lsn, record)| read(subscriber.push(Lsn::new(lsn), record).unwrap()).unwrap())
        .collect()
}
