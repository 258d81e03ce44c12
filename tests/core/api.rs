//! The traits of public types that a listing of the API does not show, and that users rely on.

use std::error::Error;
use std::fmt::Debug;

use syncrep::*;

fn shareable<T: Send + Sync + Debug + Unpin>() {}

fn error<T: Error + Send + Sync + 'static>() {}

macro_rules! pin_traits {
    ($check:ident: $($type:ty),*) => { $($check::<$type>();)* };
}

/// It is the compiler that checks this.
#[test]
fn public_types_move_between_threads() {
    pin_traits!(shareable: SyncRep, SenderHandle, Wait, Wait<Established>, Canceller, Feed, Feed<Quorum>);
    pin_traits!(error: InvalidPolicy);
    pin_traits!(shareable: Policy, Snapshots, Status, Standby, Explanation, Lint, Confirmed, Horizon);
    pin_traits!(shareable: sender::Sender, sender::Config, sender::Step, sender::SenderMessage<'_>);
    pin_traits!(error: Unconfirmed, BeyondWalEnd, RegisterError, TooManySlots, PromotionRefused);
    pin_traits!(error: ParsePolicyError, ParseLsnError, ParseSynchronousCommitError, sender::DecodeError);
    #[cfg(feature = "blocking")]
    {
        pin_traits!(shareable: blocking::Config);
        pin_traits!(error: blocking::Error);
    }
    #[cfg(feature = "prometheus")]
    {
        pin_traits!(shareable: prometheus::Exporter);
        pin_traits!(error: prometheus::RepeatedLogName);
    }
    #[cfg(feature = "replslot")]
    {
        use replslot::*;
        pin_traits!(shareable: SlotStore, Lease, NewSlot, SlotInfo, FencingToken);
        pin_traits!(error: SlotError);
    }
    #[cfg(feature = "failover")]
    {
        use failover::*;
        pin_traits!(shareable: Term, History, ClusterRecord, NodeState, FileStore);
        pin_traits!(shareable: driver::Leader, driver::Submitted, driver::Observer, driver::Config);
        pin_traits!(shareable: engine::Engine, engine::Action, engine::Event<'_>);
        pin_traits!(error: HistoryError, FormatError, RecordError, driver::Error);
    }
    #[cfg(feature = "logical")]
    {
        use logical::*;
        pin_traits!(shareable: ReorderBuffer, Subscriber, Publication);
        pin_traits!(shareable: Transaction<'_>, TableCopy<'_>);
        pin_traits!(error: LogicalError);
    }
}

#[test]
fn a_wait_can_be_spawned_and_a_coordinator_printed() {
    fn spawnable(_: impl Future + Send) {}
    let rep = SyncRep::new("a".parse().unwrap(), Lsn::new(16), 1).unwrap();
    spawnable(rep.wait(Lsn::MAX, Level::Flush));
    spawnable(rep.subscribe_wal_end().next());
    assert!(format!("{rep:?}").contains(r#"policy: Policy("FIRST 1 (a)"), wal_end: 0/10"#));
}

#[cfg(all(feature = "logical", feature = "failover"))]
#[tokio::test]
async fn an_error_that_wraps_another_gives_it_as_its_source() {
    use std::error::Error;
    use std::io;

    use syncrep::failover::{FileStore, Store};
    use syncrep::logical::LogicalError;
    use syncrep::replslot::{SlotError, SlotStore};
    use syncrep::sender::Disconnect;
    use syncrep::{BeyondWalEnd, Lsn, Positions, Standby, SyncRep};

    let file = tempfile::NamedTempFile::new().unwrap();
    let below_a_file = file.path().join("x");
    let slot_error = SlotStore::open(&below_a_file, Lsn::ZERO).unwrap_err();
    assert!(slot_error.source().unwrap().is::<io::Error>());
    assert!(LogicalError::from(slot_error).source().unwrap().is::<SlotError>());
    let store_error = FileStore::new(below_a_file).load().await.unwrap_err();
    assert!(store_error.source().unwrap().is::<io::Error>());

    let rep = SyncRep::new("a".parse().unwrap(), Lsn::ZERO, 1).unwrap();
    let refusal = rep.register(Standby::new("a")).unwrap().reply(Positions::all(Lsn::MAX));
    assert!(Disconnect::BeyondWalEnd(refusal.unwrap_err()).source().unwrap().is::<BeyondWalEnd>());
}
