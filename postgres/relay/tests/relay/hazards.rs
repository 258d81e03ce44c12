//! The ways in which a relay could mislead a primary, each provoked by a script.

use syncrep::sender::{SenderMessage, StandbyMessage, Timestamp};
use syncrep::{Feedback, Lsn};

use crate::script::*;
use crate::{lab, status, until_status_says};

const A: &[&str] = &["--policy", "a"];

#[test]
fn a_standby_that_is_ahead_counts_only_as_far_as_the_relay_has_synced() {
    let mut rig = Rig::new(A);
    rig.write(START, START + 100);
    let mut a = Peer::standby(&rig.relay, "a", "", START + SEGMENT);
    a.reply([START + SEGMENT + 7; 3]);
    rig.primary.settles_at([START + 100; 3]);
    rig.write(START + 100, START + 2 * SEGMENT);
    rig.primary.settles_at([START + SEGMENT + 7; 3]);
}

#[test]
fn each_level_is_gated_by_itself() {
    let mut rig = Rig::new(&["--policy", "ANY 2 (a, b)"]);
    rig.write(START, START + 100);
    let (mut a, mut b) = (rig.standby("a"), rig.standby("b"));
    a.reply([START + 100; 3]);
    b.reply([START + 90, START + 50, 0]);
    rig.primary.settles_at([START + 90, START + 50, 0]);
    until_status_says(
        &rig.lab,
        &rig.relay,
        "apply: needs 2 of (a, b), has 1: b does not report apply",
    );
}

#[test]
fn a_report_is_repeated_unasked_in_case_the_primary_was_in_catch_up() {
    let mut rig = Rig::new(A);
    rig.write(START, START + 100);
    let mut a = rig.standby("a");
    a.reply([START + 100; 3]);
    let reports = std::iter::from_fn(|| rig.primary.next_report());
    assert_eq!(reports.take(50).filter(|report| *report == [START + 100; 3]).take(3).count(), 3);
}

#[test]
fn the_slot_upstream_is_never_moved_back() {
    let mut rig = Rig::new(A);
    rig.write(START, START + 100);
    assert_eq!(rig.restart(Log { slot: START + 80, ..LOG }, A), Some(START));
    rig.write(START, START + 100);
    let mut a = rig.standby("a");
    a.reply([START + 100, START + 79, START + 79]);
    rig.until_heard(1, START + 100);
    rig.primary.reports_nothing();
    a.reply([START + 80; 3]);
    rig.primary.settles_at([START + 100, START + 80, START + 80]);
}

#[test]
fn a_write_without_a_flush_is_reported_as_three_zeros() {
    let mut rig = Rig::new(A);
    rig.write(START, START + 100);
    let mut a = rig.standby("a");
    a.reply([START + 100, 0, 0]);
    rig.until_heard(1, START + 100);
    rig.primary.reports_nothing();
}

#[test]
fn a_shutdown_without_the_quorum_is_paced_and_then_let_go() {
    let mut rig = Rig::new(&["--policy", "a", "--shutdown-timeout", "1"]);
    rig.write(START, START + 100);
    let mut answers = 0;
    while let Some(report) = rig.primary.next_report() {
        assert_eq!(report, [0; 3]);
        answers += 1;
        assert!(answers < 100, "a storm of answers");
        rig.primary.ping(START + 100);
    }
    crate::until("it says why", || {
        rig.relay.process.log().contains("shutting down without our quorum")
    });
}

#[test]
fn a_reconnecting_standby_may_report_beyond_sent_and_write_below_flush() {
    let mut rig = Rig::new(A);
    rig.write(START, START + 3 * SEGMENT);
    let mut a = rig.standby("a");
    let (positions, time) = (
        syncrep::Positions::new(START.into(), (START + 2 * SEGMENT).into(), (START + 9).into()),
        Timestamp::default(),
    );
    a.say(StandbyMessage::Reply { positions, time, reply_requested: false });
    a.receive_wal(START, START + 3 * SEGMENT);
    rig.primary.settles_at([START, START + 2 * SEGMENT, START + 9]);
}

#[test]
fn an_archiver_votes_only_if_it_skipped_nothing() {
    let (late, end) = (START + SEGMENT, START + SEGMENT + 100);
    let mut rig = Rig::new(&["--policy", "ANY 1 (*)", "--non-voting", "Excluded"]);
    rig.write(START, end);
    Peer::client(&rig.relay, "test").query("CREATE_REPLICATION_SLOT s PHYSICAL");
    let mut voteless = [("bare", "", late), ("slotted", "SLOT s", late), ("excluded", "", START)]
        .map(|(name, slot, from)| Peer::standby(&rig.relay, name, slot, from));
    voteless.iter_mut().for_each(|archiver| archiver.reply([end, end, 0]));
    rig.until_heard(3, end);
    rig.primary.reports_nothing();

    let text = rig.lab.status(&rig.relay, &[]).unwrap();
    for why in [
        "0/600000, after the last confirmed",
        "after its slot's position and the last",
        "--non-voting",
    ] {
        assert!(text.contains(why), "{text}");
    }
    assert_eq!(status(&rig.lab, &rig.relay)["slots"][0]["restart"], Lsn::new(START).to_string());

    let mut whole = rig.standby("whole");
    whole.reply([end, START + 5, 0]);
    rig.primary.settles_at([end, START + 5, 0]);
}

#[test]
fn an_old_timeline_is_served_and_counted_up_to_its_end() {
    let mut rig = Rig::with(lab(), Log { timeline: 2, ..LOG }, A);
    rig.write(START, SWITCH + 100);
    let mut a = Peer::client(&rig.relay, "a");
    assert!(a.query("TIMELINE_HISTORY 2").contains("promoted"));
    let mut start = |from, timeline| {
        a.query(&format!("START_REPLICATION {} TIMELINE {timeline}", Lsn::new(from)))
    };
    assert!(start(SWITCH + 1, 1).contains("not in this server's history"));
    assert!(start(START, 3).contains("not in this server's history"));
    assert!(start(SWITCH, 1).starts_with("T:"));

    // In one packet, so that the reply is there before the stream ends.
    let positions = syncrep::Positions::new((SWITCH + 50).into(), (SWITCH + 50).into(), Lsn::ZERO);
    let mut reply = Vec::new();
    StandbyMessage::Reply { positions, time: Timestamp::default(), reply_requested: false }
        .encode(&mut reply);
    let query = b"START_REPLICATION 0/500000 TIMELINE 1\0";
    let both = [&[b'Q', 0, 0, 0, query.len() as u8 + 4], &query[..], &[b'd', 0, 0, 0, 38], &reply]
        .concat();
    std::io::Write::write_all(&mut a.0, &both).unwrap();
    a.receive_wal(START, SWITCH);
    assert_eq!(a.tag_after_keepalives(), b'c');
    a.send(b"c", b"");
    let ending = a.answer();
    assert!(
        ["0/500064", "C:START_STREAMING", "C:START_REPLICATION"]
            .iter()
            .all(|part| ending.contains(part))
    );
    rig.primary.settles_at([SWITCH, SWITCH, 0]);
}

#[test]
fn the_oldest_feedback_is_forwarded_and_then_cleared() {
    let mut rig = Rig::new(A);
    let [a, b] = [(700, None), (900, Some(800))].map(|(xmin, catalog)| {
        let mut standby = rig.standby(&xmin.to_string());
        let (feedback, time) = (Feedback::new(Some(xmin), catalog), Timestamp::default());
        standby.say(StandbyMessage::Feedback { feedback, time });
        standby
    });
    let mut until_forwarded = |expected| {
        let is_it = |message| matches!(message, StandbyMessage::Feedback { feedback, .. } if feedback == expected);
        assert!(std::iter::from_fn(|| rig.primary.next_message()).take(60).any(is_it));
    };
    until_forwarded(Feedback::new(Some(700), Some(800)));
    drop((a, b));
    until_forwarded(Feedback::default());
}

#[test]
fn an_archiver_past_its_slot_votes_once_the_wal_between_is_confirmed() {
    let (late, end) = (START + SEGMENT, START + SEGMENT + 100);
    let mut rig = Rig::new(&["--policy", "ANY 1 (*)"]);
    rig.write(START, end);
    Peer::client(&rig.relay, "test").query("CREATE_REPLICATION_SLOT s PHYSICAL");
    let mut a = rig.standby("a");
    a.reply([late; 3]);
    rig.primary.settles_at([late; 3]);
    let mut archiver = Peer::standby(&rig.relay, "archiver", "SLOT s", late);
    archiver.reply([end, end, 0]);
    assert_eq!(status(&rig.lab, &rig.relay)["slots"][0]["restart"], Lsn::new(end).to_string());
    rig.primary.settles_at([end, end, late]);
}

#[test]
fn a_slot_keeps_its_feedback_while_its_standby_or_the_relay_is_away() {
    let mut rig = Rig::new(A);
    let mut admin = Peer::client(&rig.relay, "test");
    admin.query("CREATE_REPLICATION_SLOT s PHYSICAL");
    let (kept, time) = (Feedback::new(Some(700), Some(650)), Timestamp::default());
    let mut a = Peer::standby(&rig.relay, "a", "SLOT s", START);
    a.say(StandbyMessage::Feedback { feedback: kept, time });
    a.reply([0; 3]);
    drop(a);
    let next_feedback = |primary: &mut Peer| {
        std::iter::from_fn(|| primary.next_message()).find_map(|message| match message {
            StandbyMessage::Feedback { feedback, .. } => Some(feedback),
            _ => None,
        })
    };
    assert_eq!(next_feedback(&mut rig.primary), Some(kept));

    rig.relay.process.stop(syncrep_lab::Signal::TERM).unwrap();
    rig.restart(LOG, A);
    assert_eq!(next_feedback(&mut rig.primary), Some(kept));
    Peer::client(&rig.relay, "test").query("DROP_REPLICATION_SLOT s WAIT");
    assert_eq!(next_feedback(&mut rig.primary), Some(Feedback::default()));
}

#[test]
fn the_primarys_request_for_a_reply_is_passed_on() {
    // With no timeout, the relay has no pings of its own.
    let mut rig = Rig::new(&["--policy", "a", "--standby-timeout", "0"]);
    rig.write(START, START + 100);
    let mut a = rig.standby("a");
    a.receive_wal(START, START + 100);
    a.reply([START + 100, START, 0]);
    rig.primary.ping(START + 100);
    let (_, payload) = a.read().unwrap();
    let asks = SenderMessage::decode(&payload).unwrap();
    assert!(matches!(asks, SenderMessage::Keepalive { reply_requested: true, .. }));
}
