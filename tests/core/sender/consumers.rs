//! A logical consumer hears of no position that goes back, or that a failover could take back.

use super::*;

fn consumer(name: &str) -> Standby {
    Standby::new(name).kind(Kind::Logical)
}

#[test]
fn a_consumer_is_sent_only_what_is_confirmed() {
    for text in ["ANY 1 (a, b)", "ANY 1 (*)"] {
        let rep = with_wal(text, 100);
        let mut cdc = Rig::consumer(&rep, "cdc", 0);
        assert_eq!((cdc.drain(0), cdc.sent()), (vec![], 0));
        let _a = connect_at(&rep, "a", 70);
        assert!(cdc.wakes.count() > 0);
        assert_eq!(cdc.poll(0), send(0, 70));
    }
}

#[test]
fn a_consumer_that_the_policy_names_waits_for_the_standbys_but_not_for_consumers() {
    for (text, reach) in [
        ("cdc", 100),
        ("ANY 1 (a, cdc)", 100),
        ("ALL (cdc, other)", 100),
        ("ALL (a, cdc)", 70),
        ("ALL (a, b, cdc, other)", 30),
        ("ANY 2 (a, b, cdc)", 70),
        ("ANY 2 (*, cdc)", 70),
        ("FIRST 1 (b, cdc)", 30),
        ("ALL (absent, cdc)", 0),
    ] {
        let rep = with_wal(text, 100);
        let _standbys = [connect_at(&rep, "a", 70), connect_at(&rep, "b", 30)];
        let mut consumers = ["cdc", "other"].map(|name| Rig::consumer(&rep, name, 0));
        for rig in &mut consumers {
            rig.drain(0);
            rig.reply(0, at(rig.sent()), false);
        }
        assert_eq!((consumers[0].sent(), flushed(&rep)), (reach, reach), "{text}");
    }
}

#[test]
fn a_named_consumer_is_woken_by_a_reply_that_confirms_nothing_without_it() {
    let rep = with_wal("ALL (a, cdc)", 0);
    let (mut a, mut cdc) = (connect(&rep, "a"), Rig::consumer(&rep, "cdc", 0));
    cdc.reply(0, at(0), false);
    for wal_end in [100, 200, 300] {
        rep.advance_wal_end(Lsn::new(wal_end));
        cdc.drain(0);
        let wakes = cdc.wakes.count();
        a.reply(at(wal_end)).unwrap();
        assert_eq!(
            (cdc.wakes.count(), cdc.drain(0).pop()),
            (wakes + 1, Some(keepalive(wal_end, true)))
        );
        cdc.reply(0, at(wal_end), false);
        assert_eq!(flushed(&rep), wal_end);
    }
}

#[test]
fn a_consumer_is_sent_nothing_that_the_primary_has_not_synced() {
    for text in ["", "cdc", "a", "ALL (a, cdc)"] {
        let rep = with_wal(text, 10);
        let durable_end = rep.overlap_syncs();
        rep.advance_wal_end(Lsn::new(100));
        let (_a, mut cdc) = (connect_at(&rep, "a", 100), Rig::consumer(&rep, "cdc", 0));
        cdc.drain(0);
        let (sent, wakes) = (cdc.sent(), cdc.wakes.count());
        durable_end.advance(Lsn::new(70));
        assert!(cdc.wakes.count() > wakes, "{text}");
        cdc.drain(0);
        assert_eq!((sent, cdc.sent()), (10, 70), "{text}");
    }
}

#[test]
fn a_consumer_is_held_back_from_the_moment_that_the_policy_drops_it() {
    let rep = with_wal("cdc", 100);
    let mut cdc = Rig::consumer(&rep, "cdc", 0);
    cdc.drain(0);
    rep.set_policy(policy("a"));
    rep.advance_wal_end(Lsn::new(200));
    cdc.drain(0);
    assert_eq!(cdc.sent(), 100);

    let wakes = cdc.wakes.count();
    rep.set_policy(policy("cdc"));
    assert_eq!((cdc.wakes.count(), cdc.poll(0)), (wakes + 1, send(100, 200)));
}

#[test]
fn a_consumer_votes_only_where_it_is_named() {
    for (text, name, confirmed) in [
        ("ANY 1 (*)", "cdc", 0),
        ("ANY 1 (*)", "*", 0),
        ("FIRST 1 (a, *)", "cdc", 0),
        ("ANY 1 (CDC, *)", "cdc", 100),
        ("ANY 1 (*, cdc)", "CDC", 100),
    ] {
        // The policy comes before the consumer, and after it.
        for first in [text, ""] {
            let rep = with_wal(first, 100);
            let mut cdc = rep.register(consumer(name)).unwrap();
            cdc.reply(at(100)).unwrap();
            rep.set_policy(policy(text));
            let decision = policy(text).decide(&rep.snapshots()).unwrap_or_default();
            assert_eq!((flushed(&rep), decision), (confirmed, at(confirmed)), "{text}");
        }
    }
}

/// The slot is at 10, and the consumer has stored the commit at 40.
#[test]
fn no_keepalive_is_below_where_the_consumer_resumed() {
    let mut cdc = Rig::consumer(&with_wal("", 100), "cdc", 0);
    cdc.sender.resume(Lsn::new(10), Lsn::new(40), cdc.epoch).unwrap();
    cdc.sender.skipped(Lsn::new(30));
    assert_eq!([cdc.poll(0), cdc.poll(500)], [send(30, 100), keepalive(40, true)]);
    cdc.sender.skipped(Lsn::new(50));
    assert_eq!(cdc.poll(500), keepalive(50, false));
}

#[test]
fn a_consumer_whose_position_is_unknown_hears_of_none_that_could_be_behind_it() {
    let mut cdc = Rig::consumer(&with_wal("", 100), "cdc", 10);
    cdc.sender.skipped(Lsn::new(30));
    cdc.reply(0, at(0), true);
    assert_eq!([cdc.poll(0), cdc.poll(600)], [send(30, 100), send(30, 100)]);
    cdc.sender.skipped(Lsn::new(100));
    assert_eq!(cdc.poll(600), keepalive(100, true));

    let mut cdc = Rig::consumer(&with_wal("", 100), "cdc", 10);
    cdc.sender.skipped(Lsn::new(30));
    cdc.reply(0, at(40), true);
    assert_eq!(cdc.poll(0), keepalive(40, false));
}

#[test]
fn a_consumer_that_cannot_be_pinged_yet_times_out_only_once_decoding_stands_still() {
    let mut cdc = Rig::consumer(&with_wal("", 100), "cdc", 10);
    for step in 1..5 {
        cdc.sender.skipped(Lsn::new(10 + step));
        assert_eq!(cdc.poll(step * 900), send(10 + step, 100));
    }
    assert_eq!(cdc.poll(4600), Step::Disconnect(Disconnect::TimedOut));
}

#[test]
fn a_consumer_that_has_been_told_nothing_holds_up_no_shutdown() {
    let rep = with_wal("a", 100);
    let mut cdc = Rig::consumer(&rep, "cdc", 10);
    rep.close();
    assert_eq!(cdc.poll(0), Step::Disconnect(Disconnect::Stopped));
}

#[test]
fn no_keepalive_is_below_what_the_consumer_has_reported() {
    let mut cdc = Rig::consumer(&with_wal("", 100), "cdc", 10);
    cdc.reply(0, at(10), false);
    cdc.reply(0, at(40), true);
    cdc.sender.skipped(Lsn::new(30));
    assert_eq!(cdc.poll(0), keepalive(40, false));
}
