//! Following a failover in the same directory.

use std::fs;

use syncrep_lab::{Lab, Server, Signal, conninfo, conninfo_of_primary, free_port};

use crate::postgres::{commit, standby};
use crate::script::*;
use crate::{NEEDS_OPERATOR, lab, status, until, until_logged, until_status_says};

const A: &[&str] = &["--policy", "a"];

/// The scripted log has a record of `length` bytes at `fork`, and is confirmed up to `confirmed`.
fn confirmed_past_a_record(fork: u64, length: u32, confirmed: u64) -> Rig {
    let mut rig = Rig::new(A);
    rig.write(START, fork);
    rig.primary.send_bytes(fork, &length.to_ne_bytes());
    rig.write(fork + 4, confirmed);
    Peer::client(&rig.relay, "test").query("CREATE_REPLICATION_SLOT s PHYSICAL");
    Peer::standby(&rig.relay, "a", "SLOT s", START).reply([confirmed; 3]);
    rig.primary.settles_at([confirmed; 3]);
    rig
}

#[test]
fn a_fork_below_an_acknowledged_record_needs_an_operators_word() {
    let (fork, end) = (START + 8000, START + 8192 + 24 + 8);
    let promoted = Log { timeline: 2, switch: fork, slot: 0, ..LOG };
    let mut rig = confirmed_past_a_record(fork, 200, end);
    assert_eq!(rig.reconnect(promoted), None);
    assert_eq!(rig.relay.process.exit().unwrap().code(), NEEDS_OPERATOR);
    assert!(rig.relay.process.log().contains("forks off at 0/501F40, but WAL up to 0/502020 was"));

    assert_eq!(rig.restart(promoted, &["--policy", "a", "--accept-loss", "3"]), None);
    fs::remove_file(rig.lab.path("wal/progress")).unwrap();
    assert_eq!(rig.restart(promoted, A), None);
    assert!(rig.relay.process.log().contains("may have been acknowledged"));
    assert_eq!(rig.restart(promoted, &["--policy", "a", "--accept-loss", "2"]), Some(START));
}

#[test]
fn half_a_record_beyond_the_fork_is_dropped_and_confirms_nothing_afterwards() {
    let (fork, end) = (6 * SEGMENT - 96, 6 * SEGMENT + 8192);
    let mut rig = confirmed_past_a_record(fork, 20_000, end);
    let mut a = Peer::standby(&rig.relay, "a", "", 6 * SEGMENT);
    a.receive_wal(6 * SEGMENT, end);
    a.reply([end; 3]);

    assert_eq!(rig.reconnect(Log { timeline: 2, switch: fork, slot: 0, ..LOG }), Some(START));
    assert_eq!(a.tag_after_keepalives(), b'c', "its stream is ended, and not its connection");
    a.send(b"c", b"");
    assert!(a.answer().contains("0/5FFFA0"));
    let report = status(&rig.lab, &rig.relay);
    assert_eq!([&report["wal_end"], &report["slots"][0]["restart"]], ["0/5FFFA0"; 2]);

    let segment = |name| fs::read(rig.lab.path("wal").join(name)).unwrap();
    let (old, new) = (segment("000000010000000000000005"), segment("000000020000000000000005"));
    assert!(new == [&old[..SEGMENT as usize - 96], &[0; 96]].concat());
    rig.write(START, end + 100);
    rig.primary.reports_nothing();
}

#[test]
fn two_timelines_of_one_number_are_told_apart() {
    let mut rig = Rig::with(lab(), Log { timeline: 2, ..LOG }, A);
    assert_eq!(rig.reconnect(Log { timeline: 2, switch: SWITCH + 8, ..LOG }), None);
    until_logged(&rig.relay, "is not the timeline 2 of the stored WAL");
}

fn rows(lab: &Lab, server: &Server, count: u32) {
    lab.until_true(server, &format!("SELECT count(*) = {count} FROM t")).unwrap();
}

/// The relay stays up. The old primary is listed first, and comes back as it was.
#[test]
fn it_finds_the_new_primary_and_every_client_crosses_over() {
    let lab = lab();
    let mut first = lab.primary("first", 1).unwrap();
    lab.sql(&first, "CREATE TABLE t (id bigint)").unwrap();
    let second_port = free_port().unwrap();
    let service = conninfo_of_primary(&[first.port, second_port], "relay").replace(' ', "\n");
    fs::write(lab.path(".pg_service.conf"), format!("[cluster]\n{service}\n")).unwrap();
    let relay = lab
        .relay(
            "service=cluster",
            free_port().unwrap(),
            &["--policy", "ANY 1 (second, a)", "--keep", "0"],
        )
        .unwrap();
    lab.set_synchronous(&first, "relay").unwrap();
    for slot in ["lagging", "archive"] {
        Peer::client(&relay, "test").query(&format!("CREATE_REPLICATION_SLOT {slot} PHYSICAL"));
    }
    lab.copy(&first, "second").unwrap();
    let second = lab.follow_on(second_port, "second", relay.port, &[]).unwrap();
    let a = standby(&lab, &first, "a", &relay, &["hot_standby_feedback=on"]);
    lab.copy(&first, "lagging").unwrap();
    fs::create_dir(lab.path("archive")).unwrap();
    lab.give_to_postgres("archive").unwrap();
    let mut receivewal = lab.program("pg_receivewal");
    receivewal.args([
        "-d",
        &conninfo(relay.port, "archive"),
        "-D",
        "archive",
        "-S",
        "archive",
        "--no-loop",
    ]);
    let mut archiver = lab.spawn("archive", &mut receivewal).unwrap();
    until_status_says(&lab, &relay, "\narchive ");

    lab.sql(&first, &"INSERT INTO t VALUES (1); SELECT pg_switch_wal();".repeat(3)).unwrap();
    [&second, &a].iter().for_each(|standby| rows(&lab, standby, 3));
    first.process.stop(Signal::INT).unwrap();
    let end = status(&lab, &relay)["wal_end"].as_str().unwrap().to_owned();
    lab.until_true(&second, &format!("SELECT pg_last_wal_replay_lsn() >= '{end}'")).unwrap();
    let receiver = lab.sql(&a, "SELECT pid FROM pg_stat_wal_receiver").unwrap();
    lab.sql(&second, "SELECT pg_promote()").unwrap();

    assert!(commit(&lab, &second, "remote_apply").exit().unwrap().success());
    let now =
        lab.sql(&a, "SELECT count(*), max(pid), max(received_tli) FROM t, pg_stat_wal_receiver");
    assert_eq!(now.unwrap(), format!("4|{receiver}|2"), "it kept its connection");
    rows(&lab, &lab.follow("lagging", relay.port, &["primary_slot_name=lagging"]).unwrap(), 4);
    until("the archiver has crossed", || lab.path("archive/00000002.history").exists());
    assert!(archiver.child.try_wait().unwrap().is_none());
    lab.until_true(&second, "SELECT xmin IS NOT NULL FROM pg_replication_slots").unwrap();

    let _first = lab.start("first", first.port, &[]).unwrap();
    lab.sql(&second, "SELECT pg_terminate_backend(pid) FROM pg_stat_replication").unwrap();
    assert!(commit(&lab, &second, "on").exit().unwrap().success());
    assert!(relay.process.log().contains("is still on timeline 1"));
}

/// The relay is down meanwhile, and lacks segments of timeline 1 that the new primary has.
#[test]
fn it_catches_up_across_a_promotion_that_passed_over_an_abandoned_timeline() {
    let lab = lab();
    let mut first = lab.primary("first", 1).unwrap();
    lab.sql(&first, "CREATE TABLE t (id bigint)").unwrap();
    let mut relay = lab.relay(&conninfo(first.port, "relay"), free_port().unwrap(), A).unwrap();
    let a = standby(&lab, &first, "a", &relay, &[]);
    lab.copy(&first, "third").unwrap();
    until_status_says(&lab, &relay, "\na ");
    relay.process.stop(Signal::KILL).unwrap();

    let settings = ["wal_keep_size=64MB", "recovery_target_timeline=current"];
    let third = lab.follow("third", first.port, &settings).unwrap();
    lab.sql(&first, &"INSERT INTO t VALUES (1); SELECT pg_switch_wal();".repeat(3)).unwrap();
    rows(&lab, &third, 3);
    first.process.stop(Signal::QUIT).unwrap();
    fs::write(lab.path("third/pg_wal/00000002.history"), "1\t0/100000\tabandoned\n").unwrap();
    lab.sql(&third, "SELECT pg_promote()").unwrap();
    lab.set_synchronous(&third, "relay").unwrap();

    let relay = lab.relay(&conninfo(third.port, "relay"), relay.port, A).unwrap();
    assert!(commit(&lab, &third, "remote_apply").exit().unwrap().success());
    rows(&lab, &a, 4);
    assert_eq!(status(&lab, &relay)["timeline"], 3);
}

#[test]
fn after_a_restart_unacknowledged_wal_is_held_back_until_the_timeline_is_known() {
    let (acknowledged, end) = (START + 100, START + 200);
    let mut rig = Rig::new(A);
    rig.write(START, end);
    rig.standby("a").reply([acknowledged; 3]);
    rig.primary.settles_at([acknowledged; 3]);
    rig.relay.process.stop(Signal::TERM).unwrap();
    rig.restart_under(None, A);
    assert_eq!(status(&rig.lab, &rig.relay)["wal_end"], "0/500064");
    rig.accept(LOG);
    rig.until_it_has(end);

    // As after a crash of the machine, which may have lost the record of an acknowledgement.
    rig.relay.process.stop(Signal::KILL).unwrap();
    fs::remove_file(rig.lab.path("wal/progress")).unwrap();
    rig.restart_under(None, A);
    assert!(status(&rig.lab, &rig.relay)["wal_end"].is_null());
    assert!(!rig.lab.status(&rig.relay, &[]).unwrap().contains("WAL ends at"));
}

#[test]
fn a_new_directory_does_not_start_from_a_slot_that_was_invalidated() {
    let lab = lab();
    let primary = lab.primary("primary", 1).unwrap();
    lab.sql(&primary, "SELECT pg_create_physical_replication_slot('syncrep_relay', true)").unwrap();
    // Before 18 a slot is invalidated only for the WAL that it keeps.
    let limit = match lab.sql(&primary, "SHOW idle_replication_slot_timeout") {
        Ok(_) => "idle_replication_slot_timeout = 1",
        Err(_) => "max_slot_wal_keep_size = 0",
    };
    lab.sql(&primary, &format!("ALTER SYSTEM SET {limit}")).unwrap();
    lab.sql(&primary, "SELECT pg_reload_conf()").unwrap();
    let move_on =
        "SELECT pg_logical_emit_message(true, 'x', 'x'); SELECT pg_switch_wal(); CHECKPOINT";
    until("the slot is lost", || {
        lab.sql(&primary, move_on).unwrap();
        lab.sql(&primary, "SELECT wal_status FROM pg_replication_slots").unwrap() == "lost"
    });
    lab.sql(&primary, "ALTER SYSTEM RESET ALL").unwrap();
    lab.sql(&primary, &format!("SELECT pg_reload_conf(); {move_on}; {move_on}")).unwrap();

    let relay = lab.relay(&conninfo(primary.port, "relay"), free_port().unwrap(), A).unwrap();
    let end = lab.sql(&primary, "SELECT pg_current_wal_flush_lsn()").unwrap();
    until_status_says(&lab, &relay, &format!("WAL ends at {end}"));
}
