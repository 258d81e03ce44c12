//! A sender never sleeps while a commit waits for a reply that it could ask for.

use super::*;

#[test]
fn a_standby_that_returns_with_all_the_wal_is_asked_at_once() {
    let rep = with_wal("ANY 2 (a, b, c)", 100);
    let _a = connect_at(&rep, "a", 100);
    let mut b = Rig::on(&rep, "b", 100, config().timeout(Duration::ZERO));
    assert_eq!([b.poll(0), b.poll(0)], [keepalive(100, true), Step::Sleep(None)]);
    b.reply(0, at(100), false);
    assert_eq!((flushed(&rep), b.poll(0)), (100, Step::Sleep(None)));
}

#[test]
fn a_logical_client_is_asked_before_its_sender_sleeps() {
    let rep = with_wal("a", 100);
    let mut a = Rig::consumer(&rep, "a", 50);
    a.reply(0, at(50), false);
    assert_eq!(a.drain(0), [keepalive(100, true)]);

    // The answer is for the earlier position, so the later one needs a request of its own.
    rep.advance_wal_end(Lsn::new(200));
    assert_eq!(a.drain(0), []);
    a.reply(0, at(100), false);
    assert_eq!(a.drain(0), [keepalive(200, true)]);
}

#[test]
fn a_physical_standby_gets_a_millisecond_to_reply_unasked() {
    let mut rig = Rig::new(40, config());
    assert_eq!(rig.drain(0), []);
    rig.sleeps(0, 1);
    rig.reply(0, at(100), false);
    rig.sleeps(1, 500);

    // More WAL does not put the request off.
    for (millis, wal_end, requests) in [(10, 150, vec![]), (11, 200, vec![keepalive(150, true)])] {
        rig.rep.advance_wal_end(Lsn::new(wal_end));
        assert_eq!(rig.drain(millis), requests);
    }
    rig.sleeps(11, 500);
}

#[test]
fn a_standby_that_gets_no_further_is_asked_ever_more_slowly_until_it_does() {
    for stuck in [positions(100, 90, 90), positions(100, 100, 90)] {
        let mut rig = Rig::new(100, config().timeout(Duration::ZERO));
        rig.reply(0, stuck, false);
        let mut asked_at = Vec::new();
        for millis in 0..4000 {
            if rig.drain(millis) == [keepalive(100, true)] {
                asked_at.push(millis);
                rig.reply(millis, stuck, false);
                assert_eq!(rig.drain(millis), []);
            }
        }
        assert_eq!(asked_at, [0, 2, 6, 14, 30, 62, 126, 254, 510, 1022, 2022, 3022]);
        rig.reply(4000, at(100), false);
        assert_eq!(rig.poll(9000), Step::Sleep(None));
    }
}

#[test]
fn an_archiver_is_not_asked_for_the_level_that_it_never_reports() {
    let mut rig = Rig::new(100, config());
    rig.reply(0, positions(100, 100, 0), false);
    rig.sleeps(0, 500);
}

#[test]
fn a_standby_without_a_vote_is_left_alone_until_it_gets_one() {
    let rep = with_wal("a", 100);
    let mut b = Rig::on(&rep, "b", 100, config());
    b.sleeps(0, 500);
    rep.set_policy(policy("b"));
    assert_eq!((b.wakes.count(), b.poll(0)), (1, keepalive(100, true)));

    let mut b = Rig::try_on(&rep, Standby::new("b").voting(false), 100, config()).unwrap();
    b.sleeps(0, 500);
    b.sender.set_voting(true);
    assert_eq!(b.poll(0), keepalive(100, true));
}

#[test]
fn a_standby_that_has_applied_nothing_yet_is_asked_while_a_commit_waits_for_that() {
    let rep = with_wal("a", 100);
    let mut a = Rig::on(&rep, "a", 0, config().timeout(Duration::ZERO));
    let _commit = rep.wait(Lsn::new(100), Level::Apply);
    a.drain(0);
    a.reply(0, Positions::new(100.into(), 100.into(), 0.into()), false);
    assert_eq!([a.drain(0), a.drain(2000)].concat(), [keepalive(100, true)]);
}
