//! A host that sends WAL while it syncs it: nothing gets out before the primary's own sync.

use std::task::Poll;
use std::time::Instant;

use support::*;
use syncrep::{DurableEnd, Explanation, Level, Lsn, Policy, SyncRep, Unconfirmed};

/// The log is synced up to 10, and written up to 100.
fn syncing(text: &str) -> (SyncRep, DurableEnd) {
    let rep = SyncRep::new(policy(text), Lsn::new(10), 4).unwrap();
    let durable_end = rep.overlap_syncs();
    rep.advance_wal_end(Lsn::new(100));
    (rep, durable_end)
}

#[test]
fn no_level_is_confirmed_beyond_the_durable_end() {
    for text in ["a", "ANY 1 (a, b)", "ALL (ANY 1 (a, b), c)"] {
        let ((rep, durable_end), wakes) = (syncing(text), Wakes::default());
        let mut waits = Level::ALL.map(|level| wakes.watch(rep.wait(Lsn::new(60), level)));
        let _standbys = ["a", "c"].map(|name| connect_at(&rep, name, 80));
        for (synced, confirmed, woken) in [(10, 10, 0), (59, 59, 0), (100, 80, 3), (20, 80, 3)] {
            durable_end.advance(Lsn::new(synced));
            assert_eq!(Level::ALL.map(|level| rep.watermark(level).get()), [confirmed; 3]);
            assert_eq!(wakes.count(), woken, "{text}");
        }
        assert_eq!(waits.each_mut().map(peek), [Some(Ok(())); 3]);
        assert_eq!(rep.durable_end(), Lsn::new(100));
    }
}

#[test]
fn an_empty_policy_ends_only_the_waits_that_are_synced() {
    for is_emptied_later in [false, true] {
        let (rep, durable_end) = syncing(if is_emptied_later { "a" } else { "" });
        let wakes = Wakes::default();
        let mut waits = [50, 100].map(|offset| wakes.watch(flush_wait(&rep, offset)));
        rep.set_policy(Policy::empty());
        assert_eq!((wakes.count(), waits.each_mut().map(peek)), (0, [None; 2]));

        waits = waits.map(|wait| wakes.watch(wait));
        durable_end.advance(Lsn::new(99));
        assert_eq!(wakes.count(), 1);
        assert_eq!(waits.each_mut().map(peek), [Some(Err(Unconfirmed::NotRequired)), None]);
        rep.close();
        assert_eq!(peek(&mut waits[1]), Some(Err(Unconfirmed::Closed)));
    }
}

#[test]
fn a_policy_that_is_set_before_the_sync_has_to_confirm_the_commit() {
    let (rep, durable_end) = syncing("");
    let mut commit = flush_wait(&rep, 100);
    rep.set_policy(policy("a"));
    durable_end.advance(Lsn::new(100));
    assert_eq!(peek(&mut commit), None);
    let _a = connect_at(&rep, "a", 100);
    assert_eq!(peek(&mut commit), Some(Ok(())));
}

#[test]
fn a_feed_under_an_empty_policy_stops_at_the_durable_end() {
    let (rep, durable_end) = syncing("");
    let mut feeds = [rep.subscribe(Level::Flush), rep.subscribe_wal_end()];
    let mut next = || {
        feeds
            .each_mut()
            .map(|feed| feed.block_until(Instant::now()).map(|it| it.unwrap().lsn().get()))
    };
    assert_eq!(next(), [Poll::Ready(10), Poll::Ready(100)]);
    durable_end.advance(Lsn::new(70));
    assert_eq!(next(), [Poll::Ready(70), Poll::Pending]);
}

#[test]
fn the_sync_is_named_once_it_is_all_that_a_commit_waits_for() {
    let (rep, _durable_end) = syncing("a");
    let explain = || rep.explain(Lsn::new(100), Level::Flush);
    assert!(matches!(explain(), Explanation::Unmet(_)));
    let _a = connect_at(&rep, "a", 100);
    assert_eq!(explain().to_string(), "the primary itself has synced only up to 0/A");
    rep.set_policy(Policy::empty());
    assert_eq!(explain(), Explanation::SyncedUpTo(Lsn::new(10)));
}

#[test]
fn a_second_handle_does_not_move_the_durable_end() {
    let (rep, _first) = syncing("a");
    let second = rep.overlap_syncs();
    assert_eq!(rep.durable_end(), Lsn::new(10));
    second.advance(Lsn::new(200));
    assert_eq!([rep.durable_end(), rep.wal_end()], [Lsn::new(200); 2]);
}
