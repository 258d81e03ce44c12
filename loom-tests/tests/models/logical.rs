//! A worker starts while its subscription is being created.

use syncrep_modelled::Lsn;
use syncrep_modelled::logical::{LogicalError, Publication, Subscriber, TableId};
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
            loom::thread::spawn(move || Subscriber::create(&prepared, &published, Some(copied_at)));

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
