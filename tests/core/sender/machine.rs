//! States, timers, lag and shutdown.

use super::*;

#[test]
fn streaming_begins_when_all_is_sent_and_does_not_end_with_new_wal() {
    let mut rig = Rig::new(40, config());
    assert_eq!(rig.poll(0), send(40, 100));
    rig.sender.sent(Lsn::new(100));
    rig.reply(0, at(100), false);
    assert!(matches!(rig.poll_when(0, Output::Blocked), Step::Sleep(_)));
    assert_eq!((rig.state(), flushed(&rig.rep)), (State::Catchup, 0));
    rig.sleeps(0, 500);
    assert_eq!((rig.state(), flushed(&rig.rep), rig.wakes.count()), (State::Streaming, 100, 0));

    rig.rep.advance_wal_end(Lsn::new(200));
    assert_eq!(
        (rig.wakes.count(), rig.poll(0), rig.state()),
        (1, send(100, 200), State::Streaming)
    );
    rig.sender.start_backup();
    assert_eq!((rig.poll(9999), rig.state()), (Step::Sleep(None), State::Backup));
    rig.sender.reset();
    assert_eq!((rig.state(), rig.sender.handle().snapshot().positions()), (State::Startup, at(0)));
    rig.rep.close();
    assert_eq!(rig.poll(9999), Step::Disconnect(Disconnect::Stopped));
}

#[test]
fn a_sender_that_keeps_up_streams_although_the_wal_grows_before_every_poll() {
    let mut rig = Rig::new(40, config());
    assert_eq!(rig.poll(0), send(40, 100));
    rig.sender.sent(Lsn::new(70));
    rig.rep.advance_wal_end(Lsn::new(110));
    assert_eq!((rig.poll(0), rig.state()), (send(70, 110), State::Catchup), "it sent only a part");

    rig.sender.sent(Lsn::new(110));
    rig.reply(0, at(110), false);
    rig.rep.advance_wal_end(Lsn::new(120));
    assert!(matches!(rig.poll_when(0, Output::Blocked), Step::Sleep(_)));
    assert_eq!(rig.state(), State::Catchup, "its output has not drained");
    rig.rep.advance_wal_end(Lsn::new(130));
    assert_eq!(rig.poll(0), send(110, 130));
    assert_eq!((rig.state(), flushed(&rig.rep)), (State::Streaming, 110));
}

/// It would otherwise take a synchronous seat, and hold commits up, while it is far behind.
#[test]
fn a_sender_stays_in_catch_up_while_it_is_far_behind_and_gaining() {
    const MIB: u64 = 1 << 20;
    for last_gap in [MIB / 8, 10 * MIB] {
        let rep = SyncRep::new(policy("a"), Lsn::new(1000 * MIB), 4).unwrap();
        let mut rig = Rig::on(&rep, "a", 0, config());
        let states = [100 * MIB, 10 * MIB, last_gap, 0].map(|written_meanwhile| {
            let Step::Send(range) = rig.poll(0) else { panic!("there is WAL to send") };
            rig.sender.sent(range.end);
            rep.advance_wal_end(Lsn::new(range.end.get() + written_meanwhile));
            rig.state()
        });
        assert_eq!(states, [State::Catchup, State::Catchup, State::Catchup, State::Streaming]);
    }
}

#[test]
fn on_an_empty_log_the_first_reply_establishes_the_policy() {
    let rep = SyncRep::new(policy("a"), Lsn::ZERO, 4).unwrap();
    let mut rig = Rig::on(&rep, "a", 0, config());
    assert_eq!(rig.drain(0), [keepalive(0, true)]);
    assert_eq!((rig.state(), rep.is_established()), (State::Streaming, false));
    rig.reply(0, at(0), false);
    assert!(rep.is_established());

    rig.sender.start(Lsn::ZERO, rig.time(0)).unwrap();
    rig.drain(0);
    rep.set_policy(policy("a"));
    assert!(!rep.is_established(), "a new stream forgets the replies of the last");
}

#[test]
fn silence_draws_one_ping_and_then_the_timeout() {
    let mut rig = Rig::new(100, config());
    rig.reply(0, at(100), false);
    rig.sleeps(499, 500);
    assert_eq!(rig.poll(500), keepalive(100, true));
    rig.sleeps(500, 1000);
    rig.reply(999, at(100), false);
    rig.sleeps(1000, 1499);
    assert_eq!(rig.poll_when(1499, Output::Blocked), keepalive(100, true));
    assert_eq!(rig.poll(1999), Step::Disconnect(Disconnect::TimedOut));
    assert!(!rig.sender.handle().snapshot().is_voting());

    for never in [Duration::ZERO, Duration::MAX] {
        let mut rig = Rig::new(100, config().timeout(never));
        rig.reply(0, at(100), false);
        let step = rig.poll(1 << 40);
        assert!(matches!(step, Step::Sleep(_)), "{step:?}");
    }
}

#[test]
fn requests_for_a_reply_get_one_answer_when_there_is_room() {
    let mut rig = Rig::new(100, config());
    assert!((0..3).all(|_| rig.reply(0, at(100), true)));
    assert!(matches!(rig.poll_when(0, Output::Blocked), Step::Sleep(_)));
    assert_eq!(rig.poll(0), keepalive(100, false));
    rig.sleeps(0, 500);
}

#[test]
fn an_announcement_is_made_once_and_is_no_ping() {
    let mut rig = Rig::on(&with_wal("a", 100), "unlisted", 40, config());
    rig.sender.skipped(Lsn::new(60));
    assert_eq!([rig.poll(0), rig.poll(0)], [keepalive(60, false), send(60, 100)]);
    rig.sender.skipped(Lsn::new(100));
    assert_eq!(rig.poll_when(0, Output::Blocked), keepalive(100, false));
    assert_eq!(rig.poll(1), Step::Sleep(Some(rig.time(500))));
    assert_eq!(rig.poll(500), keepalive(100, true));
}

#[test]
fn a_reply_beyond_the_wal_ends_the_connection() {
    let mut rig = Rig::new(100, config());
    rig.drain(0);
    assert!(!rig.reply(0, at(101), false));
    rig.sender.set_voting(true);
    rig.reply(0, at(100), false);
    assert!(matches!(rig.poll(0), Step::Disconnect(Disconnect::BeyondWalEnd(_))));
    assert_eq!(flushed(&rig.rep), 0);
}

#[test]
fn a_standby_that_may_be_ahead_counts_as_the_wal_grows() {
    let mut rig = Rig::new(150, config().allow_ahead(true));
    rig.reply(0, at(150), false);
    for (wal_end, confirmed) in [(100, 100), (120, 120), (150, 150)] {
        rig.rep.advance_wal_end(Lsn::new(wal_end));
        rig.sleeps(0, 500);
        assert_eq!(flushed(&rig.rep), confirmed);
    }
}

#[test]
fn a_bounded_stream_ends_and_counts_no_further() {
    let mut rig = Rig::new(0, config());
    rig.sender.start_until(Lsn::new(40), Lsn::new(60), rig.epoch).unwrap();
    rig.reply(0, at(90), false);
    assert_eq!(rig.poll(0), send(40, 60));
    rig.sender.sent(Lsn::new(60));
    assert_eq!(
        (rig.poll(0), rig.state(), flushed(&rig.rep)),
        (Step::EndOfStream, State::Startup, 60)
    );
}

#[test]
fn shutdown_waits_for_the_standby_without_a_storm_of_pings() {
    for last_reply in [at(100), positions(100, 0, 0)] {
        let mut rig = Rig::new(40, config());
        rig.sender.stop();
        assert_eq!(rig.poll(0), send(40, 100));
        rig.sender.sent(Lsn::new(100));
        let mut pings = 0;
        for millis in 0..1000 {
            pings += usize::from(rig.poll(millis) == keepalive(100, true));
            rig.reply(millis, positions(100, 99, 0), false);
        }
        assert_eq!((pings, rig.state()), (5, State::Stopping));
        rig.reply(1000, last_reply, false);
        assert_eq!(rig.poll(1000), Step::Disconnect(Disconnect::Stopped));
    }
}

#[test]
fn a_sender_that_has_stopped_holds_up_no_commit_while_it_waits_to_be_dropped() {
    let rep = SyncRep::new(policy("FIRST 1 (a, b)"), Lsn::new(100), 4).unwrap();
    let mut rig = Rig::on(&rep, "a", 100, config());
    rig.sender.stop();
    rig.reply(0, at(100), false);
    assert_eq!(rig.poll(0), Step::Disconnect(Disconnect::Stopped));

    rep.advance_wal_end(Lsn::new(200));
    let _b = connect_at(&rep, "b", 200);
    assert_eq!((flushed(&rep), rig.poll(0)), (200, Step::Disconnect(Disconnect::Stopped)));
}

#[test]
fn a_held_back_sender_follows_the_watermark_and_cannot_vote() {
    let rep = SyncRep::new(policy("ANY 1 (*)"), Lsn::new(100), 4).unwrap();
    let mut rig = Rig::on(&rep, "feed", 0, config().held_back_to(Level::Flush));
    rig.sender.set_voting(true);
    rig.reply(0, at(90), false);
    rig.sleeps(0, 500);
    let _a = connect_at(&rep, "a", 70);
    assert_eq!((rig.wakes.count(), rig.poll(0)), (1, send(0, 70)));
}

#[test]
fn a_hung_standby_shows_its_silence_and_a_lag_that_grows() {
    let mut rig = Rig::new(100, config().timeout(Duration::ZERO));
    let row = |rig: &Rig, millis| rig.rep.status_at(rig.time(millis)).standbys()[0].clone();
    let times = |rig: &Rig, millis| {
        let row = row(rig, millis);
        let lags = Level::ALL.map(|level| row.current_lag(level).map(|lag| lag.as_millis()));
        (row.since_last_reply().map(|time| time.as_millis()), lags)
    };
    let grow = |rig: &mut Rig, millis, wal_end| {
        rig.rep.advance_wal_end(Lsn::new(wal_end));
        let _ = rig.poll_when(millis, Output::Blocked);
    };
    grow(&mut rig, 0, 100);
    assert_eq!(times(&rig, 5), (Some(5), [Some(0); 3]));
    grow(&mut rig, 10, 200);
    rig.reply(11, positions(200, 200, 0), false);
    assert_eq!(times(&rig, 90), (Some(79), [Some(0), Some(0), None]));

    // The socket is full, and the history is thinned many times over.
    (1..5000).for_each(|n| grow(&mut rig, 99 + n, 200 + n));
    assert_eq!(times(&rig, 54_100), (Some(54_089), [Some(54_000), Some(54_000), None]));
    let shown = rig.rep.status_at(rig.time(54_100)).to_string();
    assert!(shown.contains("  54.0s\n"), "{shown}");
    assert!(shown.ends_with("\n\"a\" is 54.0s behind, and last replied 54.1s ago"), "{shown}");

    rig.reply(60_100, positions(5199, 200, 0), false);
    assert_eq!(times(&rig, 60_100), (Some(0), [Some(0), Some(60_000), None]));
    rig.sender.reset();
    assert_eq!(times(&rig, 60_100), (None, [None; 3]));
}

#[test]
fn the_oldest_feedback_is_that_of_the_senders_that_are_left() {
    let rep = coordinator("a");
    let [a, _b] = [(Some(10), None), (Some(1 << 32 | 5), Some(7))].map(|(xmin, catalog)| {
        let mut rig = Rig::on(&rep, "a", 0, config());
        let (feedback, time) = (Feedback::new(xmin, catalog), Timestamp::default());
        rig.sender.receive(StandbyMessage::Feedback { feedback, time }, rig.epoch).unwrap();
        rig
    });
    assert_eq!(rep.oldest_feedback(), Feedback::new(Some(10), Some(7)));
    drop(a);
    let _in_its_slot = connect(&rep, "c");
    assert_eq!(rep.oldest_feedback(), Feedback::new(Some(1 << 32 | 5), Some(7)));
}

#[test]
fn a_start_beyond_the_wal_confirms_nothing_when_the_wal_gets_there() {
    let mut rig = Rig::new(100, config());
    assert!(rig.sender.start(Lsn::new(200), rig.epoch).is_err());
    let step = rig.poll(0);
    rig.rep.advance_wal_end(Lsn::new(250));
    rig.reply(0, at(200), false);
    assert_eq!(flushed(&rig.rep), 0);
    assert!(matches!(step, Step::Disconnect(_)));
}

#[test]
fn a_held_back_sender_stops_only_after_the_last_wal_or_the_close() {
    for closes in [false, true] {
        let rep = SyncRep::new(policy("a"), Lsn::new(200), 4).unwrap();
        let mut a = connect_at(&rep, "a", 100);
        let mut rig = Rig::on(&rep, "feed", 100, config().held_back_to(Level::Flush));
        rig.reply(0, at(100), false);
        rig.sender.stop();
        rig.sleeps(0, 500);
        if closes {
            rep.close();
        } else {
            a.reply(at(200)).unwrap();
            assert_eq!(rig.poll(0), send(100, 200));
            rig.sender.sent(Lsn::new(200));
            rig.reply(0, at(200), false);
        }
        assert_eq!(rig.poll(0), Step::Disconnect(Disconnect::Stopped));
    }
}

#[test]
fn a_standby_that_is_losing_ground_takes_no_seat_from_one_that_is_in_step() {
    const MIB: u64 = 1 << 20;
    let rep = with_wal("FIRST 1 (a, b)", 100 * MIB + 1);
    let (mut a, mut b) = (Rig::on(&rep, "a", 1, config()), connect(&rep, "b"));
    a.reply(0, at(1), false);
    for written_meanwhile in [120 * MIB, 120 * MIB, MIB / 8] {
        b.reply(Positions::all(rep.wal_end())).unwrap();
        let Step::Send(range) = a.poll(0) else { panic!("there is WAL to send") };
        assert_eq!((a.state(), rep.watermark(Level::Flush)), (State::Catchup, range.end));
        a.sender.sent(range.end);
        rep.advance_wal_end(Lsn::new(range.end.get() + written_meanwhile));
    }
    let _ = a.poll(0);
    assert_eq!(a.state(), State::Streaming);
}

#[test]
fn the_lag_of_a_slow_standby_is_within_a_fifth_of_the_truth() {
    for percent in [1, 40, 90] {
        let mut rig = Rig::new(100, config().timeout(Duration::ZERO));
        for millis in 1..=100_000 {
            rig.rep.advance_wal_end(Lsn::new(100 + millis));
            rig.drain(millis);
            let flushed = millis * percent / 100;
            rig.reply(millis, at(100 + flushed), false);
            if millis % 5000 == 0 {
                let status = rig.rep.status_at(rig.time(millis));
                let lag = status.standbys()[0].current_lag(Level::Flush).unwrap().as_millis();
                let truth = millis - flushed;
                assert!(truth.abs_diff(lag as u64) <= truth / 5, "{lag} for {truth}");
            }
        }
    }
}

#[test]
fn a_needed_standby_that_stays_two_messages_behind_gets_its_vote() {
    const MESSAGE: u64 = 128 * 1024;
    let rep = with_wal("a", 2 * MESSAGE);
    let mut a = Rig::on(&rep, "a", 0, config());
    for sent in 1..=5 {
        while !matches!(a.poll(sent), Step::Send(_)) {}
        a.sender.sent(Lsn::new(sent * MESSAGE));
        a.reply(sent, at(sent * MESSAGE), false);
        rep.advance_wal_end(Lsn::new((sent + 2) * MESSAGE));
    }
    assert_eq!(flushed(&rep), 5 * MESSAGE);
}
