//! Which replies count, and when a decision is made. `reply_to_postgres` returns after the decision.

use std::io::Write;

use syncrep::sender::{StandbyMessage, Timestamp};
use syncrep::{Lsn, Positions};
use syncrep_lab::{Signal, Wire, conninfo};

use crate::rig::{Rig, pass_trial};

const SEGMENT: u64 = 1 << 20;

#[test]
fn a_commit_is_released_at_its_last_byte_and_no_sooner() {
    let rig = Rig::new("a");
    let before = rig.wal_end();
    let (mut a, mut commit) = (rig.standby_at("a", before), rig.commit());
    let why = rig.why_waiting();
    let lacks = why.strip_prefix("needs the first 1 of (a), has 0: a is ").expect(&why);
    let end = before + lacks.strip_suffix(" bytes behind").expect(&why).parse::<u64>().unwrap();
    a.reply_to_postgres([end, end - 1, end]);
    assert_eq!(rig.waiting(), 1);
    a.reply_to_postgres([end - 1, end, 1]);
    assert!(commit.is_acknowledged());
}

#[test]
fn a_reply_beyond_the_end_of_wal_stays_unbelieved_when_the_wal_passes_it() {
    let rig = Rig::new("a");
    let (mut commit, claim) = (rig.commit(), rig.wal_end() + 5000);
    let mut a = rig.standby_at("a", claim);
    assert_eq!(rig.waiting(), 1);
    rig.until_logged("ignoring the replies of \"a\": it reports");
    assert!(rig.sql("SELECT syncrep.lint()").contains("its replies are ignored"));

    let end = rig.write_wal(10_000);
    a.reply_to_postgres([claim; 3]);
    a.reply_to_postgres([end, end, claim]);
    assert_eq!(rig.waiting(), 1);
    a.reply_to_postgres([end; 3]);
    assert!(commit.is_acknowledged());
    assert_eq!(rig.sql("SELECT syncrep.lint()"), "");
}

#[test]
fn replay_may_jump_to_the_end_of_the_segment_but_confirms_nothing_there() {
    let rig = Rig::new("a");
    let (mut commit, end) = (rig.commit(), rig.wal_end());
    let mut a = rig.standby("a");
    a.reply_to_postgres([end, end, end.next_multiple_of(SEGMENT)]);
    assert!(commit.is_acknowledged());
    let _still_waits = rig.commit_with("remote_apply");
}

#[test]
fn an_archivers_flush_from_another_timeline_is_ignored_until_it_changes() {
    let rig = Rig::new("archiver");
    let before = rig.wal_end();
    rig.disconnect(rig.standby_at("archiver", before));
    let mut commit = rig.commit();
    let (stale, end) = (rig.wal_end(), rig.write_wal(100));
    let mut archiver = rig.newcomer("archiver", before);
    archiver.reply_to_postgres([before, stale, 0]);
    archiver.reply_to_postgres([end, stale, 0]);
    assert_eq!(rig.waiting(), 1);
    archiver.reply_to_postgres([end, end, 0]);
    assert!(commit.is_acknowledged());
    assert!(rig.sql("SELECT syncrep.lint()").contains("votes but replays nothing"));
}

#[test]
fn a_stream_that_ends_gives_up_its_seat_and_the_next_starts_afresh() {
    let rig = Rig::new("FIRST 1 (a, b)");
    let before = rig.wal_end();
    let (mut a, mut commit) = (rig.standby_at("a", before), rig.commit());
    let _b = rig.standby_at("b", rig.wal_end());
    assert_eq!(rig.waiting(), 1);
    a.send(b"c", b"");
    a.answer();
    assert!(commit.is_acknowledged());

    let flush = "SELECT flush_lsn FROM syncrep.standbys WHERE application_name = 'a'";
    rig.stream(&mut a, &Lsn::new(before).to_string());
    assert_eq!(rig.sql(flush), "");
    pass_trial(&mut a);
    a.reply_to_postgres([before; 3]);
    assert_eq!(rig.sql(flush), Lsn::new(before).to_string());
}

#[test]
fn a_stream_that_fails_gives_up_its_seat() {
    let rig = Rig::new("FIRST 1 (a, b)");
    let (a, mut commit) = (rig.standby_at("a", rig.wal_end()), rig.commit());
    let _b = rig.standby_at("b", rig.wal_end());
    rig.sql(&format!("SELECT pg_cancel_backend({})", rig.pid_of(&a)));
    assert!(commit.is_acknowledged());
    assert_ne!(rig.pid_of(&a), "", "it should still be connected");
}

#[test]
fn a_reply_that_comes_with_the_goodbye_counts() {
    let rig = Rig::new("a");
    let (mut commit, mut a) = (rig.commit(), rig.standby("a"));
    let (sender, positions) = (rig.pid_of(&a), Positions::all(rig.wal_end().into()));
    crate::rig::freeze(&sender);
    a.say(StandbyMessage::Reply { positions, time: Timestamp::default(), reply_requested: false });
    a.send(b"X", b"");
    crate::rig::signal(&sender, Signal::CONT);
    assert!(commit.is_acknowledged());
}

#[test]
fn a_client_with_the_placeholders_name_is_refused_however_it_came_by_it() {
    let rig = Rig::new("a");
    let log_in = |parameters: &[(&str, &str)]| Wire::log_in(rig.primary.port, parameters);
    let assert_refused = |answer: String| {
        assert!(answer.contains("FATAL") && answer.contains("is reserved"), "{answer}");
    };
    assert_refused(rig.replication_client("pg_syncrep").1);
    assert_refused(rig.replication_client("PG_SyncRep").1);
    assert_refused(
        log_in(&[("replication", "true"), ("options", "-capplication_name=pg_syncrep")]).1,
    );
    assert_refused(
        log_in(&[("replication", "database")]).0.query("SET application_name = pg_syncrep"),
    );
    // An ordinary session cannot confirm anything.
    assert!(log_in(&[("application_name", "pg_syncrep")]).1.contains("Z:"));

    let (mut unnamed, _) = log_in(&[("replication", "true")]);
    rig.set("application_name", "pg_syncrep");
    rig.until_logged("parameter \"application_name\" changed");
    crate::until("a new session has it", || log_in(&[]).1.contains("pg_syncrep"));
    assert_refused(unnamed.query(&format!("START_REPLICATION {}", Lsn::new(rig.wal_end()))));
}

/// Such a standby may have WAL from beyond the fork, at positions that now hold other commits.
#[test]
fn a_standby_on_an_earlier_timeline_has_no_vote() {
    let mut rig = Rig::new("a");
    let successor = rig.real_standby("successor", &[]);
    let before = Lsn::new(rig.wal_end());
    let caught_up = format!("SELECT pg_last_wal_replay_lsn() >= '{before}'");
    rig.lab.until_true(&successor, &caught_up).unwrap();
    drop(std::mem::replace(&mut rig.primary, successor));
    rig.reconnect();
    let mut cascading = rig.replication_client("a").0;
    rig.stream(&mut cascading, &before.to_string());
    rig.sql("SELECT pg_promote()");

    let (mut commit, end) = (rig.commit(), rig.wal_end());
    let mut diverged = rig.replication_client("a").0;
    rig.stream(&mut diverged, &format!("{} TIMELINE 1;", Lsn::new(before.get() - 8)));
    for standby in [&mut cascading, &mut diverged] {
        let positions = Positions::all(end.into());
        standby.say(StandbyMessage::Reply {
            positions,
            time: Timestamp::default(),
            reply_requested: false,
        });
        standby.send(b"c", b"");
        standby.answer();
    }
    assert_eq!(rig.waiting(), 1);
    rig.stream(&mut cascading, &format!("{} TIMELINE 2", Lsn::new(end)));
    cascading.reply_to_postgres([end; 3]);
    assert!(commit.is_acknowledged());
}

/// From version 16, each byte that is not ASCII becomes four, after the name has been cut to 63.
#[test]
fn a_name_that_postgresql_has_lengthened_still_streams() {
    let rig = Rig::new("*");
    let mut commit = rig.commit();
    let _standby = rig.standby_at(&"я".repeat(40), rig.wal_end());
    assert!(commit.is_acknowledged());
}

/// PostgreSQL looks for a cancellation at the end of every message that is logged.
#[test]
fn a_sender_that_is_cancelled_while_we_log_can_stream_again() {
    let rig = Rig::new("a");
    let (mut commit, mut a) = (rig.commit(), rig.standby("a"));
    let (sender, mut reply) = (rig.pid_of(&a), b"d\0\0\0\x26".to_vec());
    let (positions, time) = (Positions::all(Lsn::MAX), Timestamp::default());
    StandbyMessage::Reply { positions, time, reply_requested: false }.encode(&mut reply);
    a.0.write_all(&reply[..10]).unwrap();
    rig.until_sql(
        &format!("SELECT wait_event FROM pg_stat_activity WHERE pid = {sender}"),
        "ClientRead",
    );
    rig.sql(&format!("SELECT pg_cancel_backend({sender})"));
    a.0.write_all(&reply[10..]).unwrap();
    assert!(a.answer().contains("canceling statement"));
    rig.stream(&mut a, &Lsn::new(rig.wal_end()).to_string());
    a.reply_to_postgres([rig.wal_end(); 3]);
    assert!(commit.is_acknowledged());
}

#[test]
fn a_new_archiver_does_not_confirm_what_it_has_skipped() {
    let rig = Rig::new("archiver");
    let (_commit, end) = (rig.commit(), rig.write_wal(100));
    let mut archiver = rig.newcomer("archiver", end);
    archiver.reply_to_postgres([end, end, 0]);
    assert_eq!(rig.waiting(), 1);
    assert!(rig.sql("SELECT syncrep.lint()").contains("it replays nothing, and started after"));
}

#[test]
fn nor_does_it_once_it_has_reconnected_on_its_slot() {
    let rig = Rig::new("archiver");
    rig.sql("SELECT pg_create_physical_replication_slot('kept')");
    let (_commit, end) = (rig.commit(), rig.write_wal(100));
    for _ in 0..2 {
        let (mut archiver, _) = rig.replication_client("archiver");
        rig.stream(&mut archiver, &format!("SLOT kept {}", Lsn::new(end)));
        archiver.reply_to_postgres([end, end, 0]);
        assert_eq!(rig.waiting(), 1);
        rig.disconnect(archiver);
    }
}

/// One that has run as a primary flushes our WAL on top of its own, and only its replay notices.
#[test]
fn a_standby_votes_only_once_it_has_replayed_some_of_our_wal() {
    let rig = Rig::new("a");
    let (before, mut commit) = (rig.wal_end(), rig.commit());
    let (end, mut a) = (rig.wal_end(), rig.newcomer("a", before));
    a.reply_to_postgres([before; 3]);
    assert!(rig.sql("SELECT syncrep.lint()").contains("has not yet replayed"));
    // It is asked, since it would not say so by itself.
    while !matches!(a.read().unwrap().1[..], [b'k', .., 1]) {}
    a.reply_to_postgres([end, end, end]);
    assert!(commit.is_acknowledged());
}

#[test]
fn a_base_backup_has_no_vote() {
    let rig = Rig::new("b1");
    rig.sql("SELECT pg_create_physical_replication_slot('kept', true)");
    for (directory, slot) in [("one", &[][..]), ("two", &["--slot=kept"])] {
        rig.disconnect(rig.standby_at("b1", rig.wal_end()));
        let mut command = rig.lab.program("pg_basebackup");
        let source = conninfo(rig.primary.port, "b1");
        command.args(["-D", directory, "-d", &source, "-cfast", "-r32k", "-s1"]).args(slot);
        let _backup = rig.lab.spawn("backup", &mut command).unwrap();
        rig.until_sql("SELECT count(*) FROM syncrep.standbys", "1");
        let (waiting, _commit) = (rig.waiting(), rig.commit());
        let end = Lsn::new(rig.wal_end());
        rig.sql("SELECT pg_switch_wal()");
        rig.until_sql(&format!("SELECT flush_lsn >= '{end}' FROM syncrep.standbys"), "t");
        assert_eq!(rig.waiting(), waiting + 1);
        assert!(rig.sql("SELECT syncrep.lint()").contains("the stream of a base backup"));
        rig.sql("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_replication");
    }
}

#[test]
fn the_log_has_one_line_when_the_quorum_is_lost_and_one_when_it_is_back() {
    let rig = Rig::new("ALL (ANY 1 (a1, a2), b)");
    let count = |text| rig.primary.process.log().matches(text).count();
    let [a1, a2, _b] = ["a1", "a2", "b"].map(|name| rig.standby_at(name, rig.wal_end()));
    rig.until_logged("has its quorum");
    [a1, a2].into_iter().for_each(|standby| rig.disconnect(standby));
    rig.until_logged("a2 is not connected");
    crate::until("it is lost", || count("has lost its quorum") == 1);
    let _a2 = rig.standby_at("a2", rig.wal_end());
    crate::until("it is back", || count("has its quorum") == 2);
    assert_eq!(count("has lost its quorum"), 1);
}
