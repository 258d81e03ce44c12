//! A decoder races with whoever else writes its slot.

use loom::thread;
use syncrep_modelled::Lsn;
use syncrep_modelled::logical::{
    LogicalError, Publication, Record, ReorderBuffer, Subscriber, TableId, Xid,
};
use syncrep_modelled::replslot::{NewSlot, SlotStore};

use crate::explore::{Bound, explore};

#[test]
fn a_worker_sees_no_subscription_or_a_complete_one() {
    explore("", Bound::Exhaustive, || {
        let (directory, publication, copied_at) =
            (tempfile::tempdir().unwrap(), Publication::new(), Lsn::new(10));
        publication.add_table(TableId::new(1), Lsn::ZERO).unwrap();
        let store = SlotStore::open(&directory, Lsn::ZERO).unwrap();
        let prepared = store.create(NewSlot::logical("s", Lsn::ZERO, Lsn::ZERO), "tool").unwrap();
        let published = publication.clone();
        let tool =
            thread::spawn(move || Subscriber::create(&prepared, &published, Some(copied_at)));

        let worker =
            Subscriber::open(store.take_over("s", "worker").unwrap(), &publication, copied_at, 0);
        let created = tool.join().unwrap();
        match worker {
            Ok(worker) => {
                assert_eq!(worker.tables_to_copy(), [], "it would copy afresh");
                assert_eq!((store.list()[0].confirmed(), created.is_ok()), (copied_at, true));
            }
            Err(error) => assert!(matches!(error, LogicalError::NotSubscribed) && created.is_err()),
        }
    });
}

/// The sync may have copied the slot before the transaction began, and write that copy after.
#[test]
fn a_slots_file_names_an_open_transaction_whatever_sync_was_under_way() {
    explore("", Bound::Exhaustive, || {
        let directory = tempfile::tempdir().unwrap();
        let store = SlotStore::open(&directory, Lsn::ZERO).unwrap();
        let lease = store.create(NewSlot::logical("s", Lsn::ZERO, Lsn::ZERO), "old").unwrap();
        let mut buffer = ReorderBuffer::open(lease, Lsn::ZERO, usize::MAX).unwrap();
        let (xid, table) = (Xid::new(1), TableId::new(1));
        let change = Record::Change { xid, subtransaction: None, table, data: b"" };
        drop(buffer.push(Lsn::new(10), change).unwrap());
        drop(buffer.push(Lsn::new(20), Record::Commit { xid }).unwrap());
        buffer.acknowledge(Lsn::new(20)).unwrap();

        let syncing = store.clone();
        let sync = thread::spawn(move || syncing.sync().unwrap());
        drop(buffer.push(Lsn::new(30), change).unwrap());
        sync.join().unwrap();
        drop((buffer, store));

        let lease = SlotStore::open(&directory, Lsn::ZERO).unwrap().acquire("s", "new").unwrap();
        let mut buffer = ReorderBuffer::open(lease, Lsn::new(40), usize::MAX).unwrap();
        let too_late = buffer.push(Lsn::new(50), Record::Commit { xid }).map(drop);
        assert!(too_late.is_err(), "the transaction is lost");
    });
}
