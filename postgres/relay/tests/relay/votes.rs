//! Whose positions are believed, and what the relay claims after a restart.

use syncrep::sender::{StandbyMessage, Timestamp};
use syncrep::{Lsn, Positions};
use syncrep_lab::{conninfo, output};

use crate::script::*;
use crate::{lab, status, until_status_says};

const A: &[&str] = &["--policy", "a"];

#[test]
fn a_standby_ahead_of_the_primary_stays_refused_until_it_is_readmitted() {
    let mut rig = Rig::with(lab(), Log { end: START + 100, ..LOG }, A);
    rig.write(START, START + 100);
    let mut a = rig.standby("A");
    let (positions, time) = (Positions::all(Lsn::new(START + 200)), Timestamp::default());
    a.receive_wal(START, START + 100);
    a.say(StandbyMessage::Reply { positions, time, reply_requested: true });
    assert_eq!(a.tag_after_keepalives(), b'E');

    rig.restart(LOG, A);
    rig.write(START, START + 300);
    let answer = Peer::client(&rig.relay, "a").query("START_REPLICATION 0/500000");
    assert!(answer.contains("another history") && answer.contains("readmit"), "{answer}");
    rig.primary.reports_nothing();

    let relay = conninfo(rig.relay.port, "operator");
    let readmit = || output(rig.lab.relay_command().args(["readmit", "--relay", &relay, "a"]));
    assert_eq!(readmit().unwrap(), r#""a" may connect again"#);
    assert!(readmit().unwrap_err().to_string().contains("no standby called"));
    rig.restart(LOG, A);
    rig.standby("a");
}

#[test]
fn a_standby_is_not_refused_on_old_news_of_the_primary() {
    let mut rig = Rig::with(lab(), Log { end: START + 100, ..LOG }, A);
    rig.write(START, START + 100);
    rig.set_log(Some(LOG));
    let mut a = Peer::standby(&rig.relay, "a", "", START + 2 * SEGMENT);
    a.reply([START + 2 * SEGMENT + 8; 3]);
    rig.primary.settles_at([START + 100; 3]);
}

#[test]
fn replay_may_jump_to_the_end_of_a_segment_that_has_not_all_arrived() {
    let mut rig = Rig::with(lab(), Log { end: START + 100, ..LOG }, A);
    rig.write(START, START + 100);
    let mut a = rig.standby("a");
    a.reply([START + 100; 3]);
    a.reply([START + 100, START + 100, START + SEGMENT]);
    rig.write(START + 100, START + SEGMENT);
    rig.primary.settles_at([START + 100, START + 100, START + SEGMENT]);
}

#[test]
fn a_standby_that_has_flushed_and_not_replayed_has_no_vote_until_it_does() {
    let mut rig = Rig::new(A);
    rig.write(START, START + 100);
    let mut a = rig.standby("a");
    a.reply_exactly([START + 50; 3]);
    until_status_says(&rig.lab, &rig.relay, r#""a" has no vote: it has not yet replayed"#);
    assert_eq!(status(&rig.lab, &rig.relay)["watermarks"]["flush"], "0/0");
    a.reply_exactly([START + 100, START + 100, START + 58]);
    rig.primary.settles_at([START + 100, START + 100, START + 58]);
}

/// `a1` has confirmed up to 100 by itself. The primary and the relay are killed.
fn after_a_crash(is_progress_lost: bool) -> (Rig, Peer) {
    let options = ["--policy", "ANY 1 (a1, a2)"];
    let mut rig = Rig::new(&options);
    rig.write(START, START + 100);
    rig.standby("a1").reply([START + 100; 3]);
    rig.primary.settles_at([START + 100; 3]);
    if is_progress_lost {
        std::fs::remove_file(rig.lab.path("wal/progress")).unwrap();
    }
    rig.restart_under(None, &options);
    let mut a2 = rig.standby("a2");
    a2.reply([START + 20; 3]);
    (rig, a2)
}

#[test]
fn after_a_restart_the_status_tells_standbys_apart_and_the_last_segment_is_served() {
    let (rig, _a2) = after_a_crash(false);
    assert_eq!(status(&rig.lab, &rig.relay)["established"], false);
    let mut a1 = rig.standby("a1");
    a1.receive_wal(START, START + 100);
    a1.reply([START + 100; 3]);
    let report = status(&rig.lab, &rig.relay);
    assert_eq!([0, 1].map(|row| &report["standbys"][row]["flush"]), ["0/500014", "0/500064"]);
    assert_eq!(report["established"], true);
}

#[test]
fn after_the_machine_has_crashed_the_status_has_what_each_reported_and_what_counts() {
    let (rig, _a2) = after_a_crash(true);
    assert_eq!(status(&rig.lab, &rig.relay)["established"], false);
    let mut a1 = rig.standby("a1");
    a1.reply([START + 100; 3]);
    let text = rig.lab.status(&rig.relay, &[]).unwrap();
    for line in [
        r#""a1" reported write 0/500064, flush 0/500064"#,
        r#""a2" reported write 0/500014, flush 0/500014"#,
        r#""a2" has no vote: it lacks WAL that may have been confirmed"#,
    ] {
        assert!(text.contains(line), "{text}");
    }
}

/// Any two servers that have switched segments end at the same place.
#[test]
fn being_level_at_the_end_of_a_segment_proves_nothing() {
    let (mut rig, end) = (Rig::new(A), START + SEGMENT);
    rig.write(START, end);
    let mut a = Peer::standby(&rig.relay, "a", "", end);
    a.reply_exactly([end; 3]);
    let report = status(&rig.lab, &rig.relay);
    assert_eq!(report["watermarks"]["flush"], "0/0");
    assert!(report["no_vote"][0]["why"].as_str().unwrap().contains("CHECKPOINT"));
}

#[test]
fn an_archiver_is_asked_for_a_reply_at_the_end_of_each_segment() {
    let mut rig = Rig::new(&["--policy", "a", "--standby-timeout", "0"]);
    let mut a = rig.standby("a");
    a.reply([START, START, 0]);
    rig.write(START, START + SEGMENT);
    a.receive_wal(START, START + SEGMENT);
    let (_, keepalive) = a.read().unwrap();
    assert_eq!((keepalive[0], keepalive.last()), (b'k', Some(&1)));
}

#[test]
fn an_archiver_that_was_sent_an_old_timeline_whole_votes_on_the_next() {
    let (fork, segment) = (7 * SEGMENT + 100, 7 * SEGMENT);
    let mut rig = Rig::new(A);
    rig.write(START, fork);
    rig.reconnect(Log { timeline: 2, switch: fork, ..LOG });
    rig.write(segment, fork + 100);
    let mut a = Peer::client(&rig.relay, "a");
    assert!(a.query("START_REPLICATION 0/500000 TIMELINE 1").starts_with("W:"));
    while a.read().unwrap().0 != b'c' {}
    a.send(b"c", b"");
    a.answer();
    assert!(a.query("START_REPLICATION 0/700000 TIMELINE 2").starts_with("W:"));
    a.receive_wal(segment, fork + 100);
    a.reply([fork + 100, fork + 100, 0]);
    assert_eq!(status(&rig.lab, &rig.relay)["watermarks"]["flush"], "0/7000C8");
}

/// `pg_receivewal` goes on reporting the flush of a timeline that it has left.
#[test]
fn an_archivers_flush_from_beyond_a_fork_neither_counts_nor_gets_it_refused() {
    let (stale, end) = (START + 500, START + 600);
    let mut rig = Rig::with(lab(), Log { end: START + 100, ..LOG }, A);
    rig.write(START, START + 100);
    Peer::client(&rig.relay, "test").query("CREATE_REPLICATION_SLOT s PHYSICAL");
    let mut a = Peer::standby(&rig.relay, "a", "SLOT s", START);
    a.reply([START, stale, 0]);
    rig.write(START + 100, end);
    a.reply([end, stale, 0]);
    rig.primary.settles_at([end, START, 0]);
    assert_eq!(status(&rig.lab, &rig.relay)["slots"][0]["restart"], "0/500000");
    a.reply([end, end, 0]);
    rig.primary.settles_at([end, end, 0]);
}

#[test]
fn a_slot_vouches_for_a_standby_that_is_level_at_the_end_of_a_segment() {
    let (mut rig, end) = (Rig::new(&["--policy", "ALL (a, b)"]), START + SEGMENT);
    rig.write(START, end);
    Peer::client(&rig.relay, "test").query("CREATE_REPLICATION_SLOT s PHYSICAL");
    Peer::standby(&rig.relay, "a", "SLOT s", end).reply([end; 3]);
    until_status_says(&rig.lab, &rig.relay, r#"absent: "a""#);
    let (mut a, mut b) = (Peer::standby(&rig.relay, "a", "SLOT s", end), rig.standby("b"));
    a.reply_exactly([end; 3]);
    b.receive_wal(START, end);
    b.reply([end; 3]);
    assert_eq!(status(&rig.lab, &rig.relay)["watermarks"]["flush"], "0/600000");
}
