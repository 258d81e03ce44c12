//! Following a coordinator: feeds, establishment, serialised status and log events.

use std::task::Poll;
use std::time::Instant;

use support::*;
use syncrep::{Feed, Horizon, Level, Lsn, Policy, SyncRep, Unconfirmed};

/// The next value if there is one now, and whether it is confirmed.
fn next(feed: &mut Feed) -> Option<(u64, bool)> {
    let Poll::Ready(horizon) = feed.block_until(Instant::now()) else { return None };
    let horizon = horizon.expect("the feed has ended");
    Some((horizon.lsn().get(), matches!(horizon, Horizon::Confirmed(_))))
}

#[test]
fn a_feed_skips_to_the_latest_and_never_goes_back() {
    let rep = SyncRep::new(policy("ANY 1 (a, b)"), Lsn::new(500), 4).unwrap();
    let mut feed = rep.subscribe(Level::Flush);
    assert_eq!(next(&mut feed), None);
    let mut a = connect_at(&rep, "a", 50);
    a.reply(at(100)).unwrap();
    assert_eq!([next(&mut feed), next(&mut feed)], [Some((100, true)), None]);

    rep.set_policy(Policy::empty());
    assert_eq!([next(&mut feed), next(&mut feed)], [Some((500, false)), None]);
    rep.advance_wal_end(Lsn::new(600));
    assert_eq!(next(&mut feed), Some((600, false)));

    rep.set_policy(policy("a"));
    rep.advance_wal_end(Lsn::new(700));
    a.reply(at(600)).unwrap();
    assert_eq!(next(&mut feed), None);
    a.reply(at(601)).unwrap();
    rep.close();
    assert_eq!(next(&mut feed), Some((601, true)));
    assert_eq!([feed.block(), feed.block()], [None, None]);
}

#[tokio::test]
async fn a_feed_at_the_highest_position_still_sleeps_and_ends() {
    let rep = coordinator("");
    let mut feed = rep.subscribe(Level::Apply);
    assert_eq!(feed.next().await, Some(Horizon::WalEnd(Lsn::MAX)));
    let task = tokio::spawn(async move { feed.next().await });
    tokio::task::yield_now().await;
    rep.close();
    assert_eq!(task.await.unwrap(), None);
}

#[test]
fn a_policy_is_established_by_its_own_standbys() {
    let rep = SyncRep::new(policy("a"), Lsn::new(100), 4).unwrap();
    let mut first = rep.wait_established();
    let (mut a, mut b) = (connect_at(&rep, "a", 99), connect_at(&rep, "b", 10));
    assert_eq!((peek(&mut first), rep.is_established()), (None, false));
    a.reply(at(100)).unwrap();
    assert_eq!(first.block().unwrap().version().get(), 1);

    let version = rep.set_policy(policy("b"));
    rep.advance_wal_end(Lsn::new(200));
    let mut second = rep.wait_established();
    assert_eq!((peek(&mut second), rep.status().is_established()), (None, false));
    b.reply(at(100)).unwrap();
    assert_eq!((second.block().unwrap().version(), rep.status().is_established()), (version, true));

    rep.set_policy(Policy::empty());
    assert_eq!(rep.wait_established().block(), Err(Unconfirmed::NotRequired));
}

#[test]
fn on_an_empty_log_replies_of_zero_establish_a_policy_and_confirm_nothing() {
    for text in ["ANY 2 (a, b, c)", "FIRST 2 (c, a, b)", "ALL (a, ANY 1 (b, c))"] {
        let rep = SyncRep::new(policy(text), Lsn::ZERO, 4).unwrap();
        let wakes = Wakes::default();
        let mut established = wakes.watch(rep.wait_established());
        let (_a, mut b) = (connect_at(&rep, "a", 0), connect(&rep, "b"));
        assert_eq!((wakes.count(), rep.is_established()), (0, false), "{text}");
        b.reply(at(0)).unwrap();
        assert_eq!((wakes.count(), peek(&mut established)), (1, Some(Ok(()))), "{text}");

        rep.set_policy(policy("b"));
        assert!(rep.is_established(), "the replies count for the next policy too");
        b.set_voting(false);
        rep.set_policy(policy("b"));
        assert!(!rep.is_established(), "only those who may vote count");
        assert_eq!(rep.status().watermarks(), at(0));
    }
}

#[test]
fn a_wait_for_establishment_is_explained_by_the_policys_own_standbys() {
    let why = |wait: &syncrep::Wait<_>| wait.explain_establishment().unwrap().to_string();
    let rep = SyncRep::new(policy("a"), Lsn::new(100), 4).unwrap();
    let (_a, mut b) = (connect_at(&rep, "a", 100), connect_at(&rep, "b", 30));
    rep.set_policy(policy("b"));
    rep.advance_wal_end(Lsn::new(500));
    let mut wait = rep.wait_established();
    assert_eq!(why(&wait), "needs the first 1 of (b), has 0: b is 70 bytes behind");
    assert_eq!(wait.time_out(), Err(Unconfirmed::TimedOut));
    assert_eq!(why(&wait), "needs the first 1 of (b), has 0: b is 70 bytes behind");
    b.reply(at(100)).unwrap();
    assert_eq!(why(&wait), "enough standbys have it");

    let empty_log = SyncRep::new(policy("ANY 2 (a, b)"), Lsn::ZERO, 4).unwrap();
    let (_a, _b) = (connect_at(&empty_log, "a", 0), connect(&empty_log, "b"));
    let mut wait = empty_log.wait_established();
    assert_eq!(why(&wait), "needs 2 of (a, b), has 1: b has reported no flush");
    wait.time_out().unwrap_err();
    empty_log.close();
    assert_eq!(why(&wait), "the coordinator was shut down");
}

#[cfg(feature = "serde")]
#[test]
fn the_status_serialises_with_stable_names() {
    use serde_json::{from_value, json, to_value};

    let rep = SyncRep::new(policy("\"a\"\"\""), Lsn::new(255), 4).unwrap();
    let (_a, _wait) = (connect_at(&rep, "A\"", 16), flush_wait(&rep, 17));
    let counts = |waiting, oldest| json!({"waiting": waiting, "oldest": oldest, "confirmed": 0, "not_required": 0, "closed": 0, "timed_out": 0, "cancelled": 0});
    let expected = json!({
        "policy": "FIRST 1 (\"a\"\"\")", "policy_version": 1, "established": false,
        "quorum": {"write": "met", "flush": "met", "apply": "met"}, "absent": [],
        "unconfirmed_bytes": {"write": 239, "flush": 239, "apply": 239},
        "wal_end": "0/FF", "watermarks": {"write": "0/10", "flush": "0/10", "apply": "0/10"},
        "waits": {"write": counts(0, None), "flush": counts(1, Some("0/11")), "apply": counts(0, None)},
        "standbys": [{
            "name": "A\"", "identity": "a\"", "connection": 1, "slot": 0, "kind": "physical",
            "state": "streaming", "voting": true, "write": "0/10", "flush": "0/10", "apply": "0/10",
            "priority": 1, "sync_state": "sync", "sent": "0/0",
            "current_lag_micros": {"write": null, "flush": null, "apply": null},
            "since_last_reply_micros": null,
            "feedback": {"xmin": null, "catalog_xmin": null},
        }],
    });
    assert_eq!(to_value(rep.status()).unwrap(), expected);
    assert_eq!(from_value::<Policy>(expected["policy"].clone()).unwrap(), rep.policy());
    assert_eq!(from_value::<syncrep::Positions>(expected["watermarks"].clone()).unwrap(), at(16));
    assert!(from_value::<Policy>(json!("pg-1")).unwrap_err().to_string().contains("double quotes"));
}

#[cfg(feature = "tracing")]
#[test]
fn changes_are_logged_once_with_names_inert() {
    run_alone!();
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().without_time().with_target(false).with_ansi(false);
    // For the whole process, since tracing caches across threads whether anyone listens.
    let subscriber = subscriber.with_thread_names(true).with_writer(log.reopen().unwrap());
    subscriber.init();

    let rep = SyncRep::new(policy("\"a\n\", b"), Lsn::new(100), 4).unwrap();
    let (a, mut b) = (connect_at(&rep, "a\n", 1), connect_at(&rep, "b", 1));
    drop(a);
    b.reply(at(2)).unwrap();
    b.reply(at(101)).unwrap_err();
    b.reply(at(0)).unwrap();
    let named = SyncRep::named("log\n7", policy("a"), Lsn::new(100), 4).unwrap();
    connect_at(&named, "a", 1).reply(at(101)).unwrap_err();

    let text = std::fs::read_to_string(log.path()).unwrap();
    let ours = text.lines().filter_map(|line| line.split_once("with_names_inert "));
    assert_eq!(
        Vec::from_iter(ours.map(|(_, event)| event)),
        [
            r#"standby is now synchronous name="a\n" connection=1"#,
            "quorum reached",
            r#"standby is no longer synchronous name="a\n" connection=1"#,
            r#"standby is now synchronous name="b" connection=2"#,
            r#"reply refused name="b" error=the standby reports write at 0/65, beyond the end of WAL at 0/64"#,
            r#"standby is no longer synchronous name="b" connection=2"#,
            "quorum lost: commits will wait",
            r#"standby is now synchronous log="log\n7" name="a" connection=1"#,
            r#"quorum reached log="log\n7""#,
            r#"reply refused log="log\n7" name="a" error=the standby reports write at 0/65, beyond the end of WAL at 0/64"#,
            r#"standby is no longer synchronous log="log\n7" name="a" connection=1"#,
            r#"quorum lost: commits will wait log="log\n7""#,
        ]
    );
}
