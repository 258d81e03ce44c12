//! Real primaries, standbys and `pg_receivewal`.

use std::fs;

use syncrep::Lsn;

use crate::script::Peer;
use crate::{NEEDS_OPERATOR, lab, status, until, until_logged, until_status_says};
use syncrep_lab::{Lab, Process, Server, Signal, conninfo, free_port, output};

pub fn primary_and_relay(lab: &Lab, options: &[&str]) -> (Server, Server) {
    let primary = lab.primary("primary", 1).unwrap();
    lab.sql(&primary, "CREATE TABLE t (id bigint)").unwrap();
    let relay = lab.relay(&conninfo(primary.port, "relay"), free_port().unwrap(), options).unwrap();
    (primary, relay)
}

pub fn standby(
    lab: &Lab,
    primary: &Server,
    name: &str,
    relay: &Server,
    settings: &[&str],
) -> Server {
    lab.copy(primary, name).unwrap();
    lab.follow(name, relay.port, settings).unwrap()
}

fn until_waiting(lab: &Lab, primary: &Server, expected: &str) {
    let names = "SELECT coalesce(string_agg(application_name, ' ' ORDER BY application_name), '')";
    lab.until_true(
        primary,
        &format!("{names} = '{expected}' FROM pg_stat_activity WHERE wait_event = 'SyncRep'"),
    )
    .unwrap();
}

/// Starts a commit that calls itself by its level.
pub fn commit(lab: &Lab, primary: &Server, level: &str) -> Process {
    let sql = format!("SET synchronous_commit = {level}; INSERT INTO t VALUES (1)");
    let mut psql = lab.program("psql");
    lab.spawn(level, psql.args(["-Xq", "-d", &conninfo(primary.port, level), "-c", &sql])).unwrap()
}

#[test]
fn a_commit_waits_for_the_policy_at_each_level() {
    let lab = lab();
    let (primary, relay) = primary_and_relay(&lab, &["--policy", "ALL (ANY 1 (a1, a2), b)"]);
    let a1 = standby(&lab, &primary, "a1", &relay, &["wal_receiver_create_temp_slot=on"]);
    lab.set_synchronous(&primary, "relay").unwrap();
    lab.sql(&a1, "SELECT pg_wal_replay_pause()").unwrap();
    lab.until_true(&a1, "SELECT pg_get_wal_replay_pause_state() = 'paused'").unwrap();
    let mut commits =
        ["remote_write", "on", "remote_apply"].map(|level| commit(&lab, &primary, level));
    until_waiting(&lab, &primary, "on remote_apply remote_write");

    // Scripted, since a real standby cannot be held between its write and its flush.
    let end: Lsn = lab.sql(&primary, "SELECT pg_current_wal_flush_lsn()").unwrap().parse().unwrap();
    lab.until_true(&a1, &format!("SELECT pg_last_wal_receive_lsn() >= '{end}'")).unwrap();
    until_status_says(&lab, &relay, "has 1: b is not connected");
    until_waiting(&lab, &primary, "on remote_apply remote_write");
    let behind: Lsn = lab.sql(&a1, "SELECT pg_last_wal_replay_lsn()").unwrap().parse().unwrap();
    let (mut b, [end, behind]) =
        (Peer::standby(&relay, "b", "", end.get()), [end, behind].map(Lsn::get));
    b.reply([end, behind, behind]);
    until_waiting(&lab, &primary, "on remote_apply");
    b.reply([end; 3]);
    until_waiting(&lab, &primary, "remote_apply");
    lab.sql(&a1, "SELECT pg_wal_replay_resume()").unwrap();
    assert!(commits.iter_mut().all(|commit| commit.exit().unwrap().success()));
    assert_eq!(lab.sql(&a1, "SELECT count(*) FROM t").unwrap(), "3");
}

#[test]
fn segments_are_the_primarys_byte_for_byte_and_so_are_the_archives() {
    let lab = lab();
    let (primary, relay) = primary_and_relay(&lab, &["--policy", "ANY 2 (slotted, bare)"]);
    lab.sql(&primary, "SELECT pg_create_physical_replication_slot('keeps_the_originals', true)")
        .unwrap();
    let receivewal = |name: &str| {
        let mut command = lab.program("pg_receivewal");
        command.args(["-d", &conninfo(relay.port, name)]);
        command
    };
    for _ in 0..2 {
        output(receivewal("x").args(["--create-slot", "--if-not-exists", "-S", "s"])).unwrap();
    }
    let _archivers = [("slotted", &["-S", "s"][..]), ("bare", &[])].map(|(name, slot)| {
        fs::create_dir(lab.path(name)).unwrap();
        lab.give_to_postgres(name).unwrap();
        let archiver =
            lab.spawn(name, receivewal(name).args(["--synchronous", "-D", name]).args(slot));
        until_status_says(&lab, &relay, &format!("\n{name} "));
        archiver.unwrap()
    });
    lab.set_synchronous(&primary, "relay").unwrap();
    let switch = "SELECT pg_walfile_name(pg_switch_wal())";
    let first = lab.sql(&primary, switch).unwrap();
    lab.sql(&primary, "INSERT INTO t SELECT generate_series(1, 60000)").unwrap();
    let last = lab.sql(&primary, switch).unwrap();
    assert!(commit(&lab, &primary, "on").exit().unwrap().success());

    let names = fs::read_dir(lab.path("wal"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let names: Vec<_> = names.filter(|name| (&first..=&last).contains(&name)).collect();
    assert!(names.len() >= 4);
    for name in &names {
        let read = |directory| fs::read(lab.path(directory).join(name)).unwrap();
        assert!(
            ["wal", "slotted", "bare"].into_iter().all(|copy| read(copy) == read("primary/pg_wal")),
            "{name}"
        );
    }
    let mut waldump = std::process::Command::new(lab.program("pg_waldump").get_program());
    let records = output(waldump.arg("-p").arg(lab.path("wal")).args([&first, &last])).unwrap();
    assert!(records.matches("INSERT").count() >= 60000);
}

#[test]
fn a_clean_shutdown_completes_with_the_quorum_and_without_it() {
    let lab = lab();
    let (mut primary, relay) =
        primary_and_relay(&lab, &["--policy", "a", "--shutdown-timeout", "3"]);
    let mut a = standby(&lab, &primary, "a", &relay, &[]);
    lab.set_synchronous(&primary, "relay").unwrap();
    lab.sql(&primary, "INSERT INTO t VALUES (1)").unwrap();
    assert!(primary.process.stop(Signal::INT).unwrap().success());
    let with_quorum = status(&lab, &relay);
    assert_eq!(with_quorum["watermarks"]["flush"], with_quorum["wal_end"]);
    assert!(!relay.process.log().contains("without our quorum"));

    a.process.stop(Signal::INT).unwrap();
    let mut primary = lab.start("primary", primary.port, &[]).unwrap();
    lab.until_true(&primary, "SELECT state = 'streaming' FROM pg_stat_replication").unwrap();
    assert!(primary.process.stop(Signal::INT).unwrap().success());
    until("it says why", || relay.process.log().contains("without our quorum"));
    assert_eq!(status(&lab, &relay)["watermarks"]["flush"], with_quorum["wal_end"]);
}

#[test]
fn switching_segments_under_load_disturbs_no_standby() {
    let lab = lab();
    let primary = lab.primary("primary", 16).unwrap();
    let relay = lab
        .relay(&conninfo(primary.port, "relay"), free_port().unwrap(), &["--policy", "a"])
        .unwrap();
    let _a = standby(&lab, &primary, "a", &relay, &[]);
    lab.set_synchronous(&primary, "relay").unwrap();
    lab.sql(&primary, "CREATE TABLE t (id bigint)").unwrap();
    let connection = |report: serde_json::Value| report["standbys"][0]["connection"].clone();
    let before = connection(status(&lab, &relay));
    for _ in 0..4 {
        lab.sql(&primary, "SELECT pg_switch_wal()").unwrap();
        assert!(commit(&lab, &primary, "remote_apply").exit().unwrap().success());
    }
    assert_eq!(connection(status(&lab, &relay)), before);
}

/// It is started once without `standby.signal`, written to, and pointed back.
#[test]
fn a_standby_that_was_written_to_never_confirms_a_commit() {
    let lab = lab();
    let (primary, relay) = primary_and_relay(&lab, &["--policy", "ANY 1 (ahead, behind)"]);
    for (name, rows) in [("ahead", 30_000), ("behind", 10)] {
        lab.copy(&primary, name).unwrap();
        fs::remove_file(lab.path(name).join("standby.signal")).unwrap();
        let mut stray = lab.start(name, free_port().unwrap(), &[]).unwrap();
        lab.sql(&stray, &format!("INSERT INTO t SELECT generate_series(1, {rows})")).unwrap();
        stray.process.stop(Signal::INT).unwrap();
        fs::write(lab.path(name).join("standby.signal"), "").unwrap();
    }
    let _ahead = lab.follow("ahead", relay.port, &[]).unwrap();
    until_status_says(&lab, &relay, r#""ahead" is refused until it is readmitted"#);

    // The primary has passed the other before the relay first hears of it.
    lab.sql(&primary, "INSERT INTO t SELECT generate_series(1, 60000)").unwrap();
    lab.set_synchronous(&primary, "relay").unwrap();
    let _commit = commit(&lab, &primary, "on");
    until_waiting(&lab, &primary, "on");
    let behind = lab.follow("behind", relay.port, &[]).unwrap();
    until_logged(&behind, "terminating walreceiver process");
    until_status_says(&lab, &relay, "behind is not connected");
    assert_eq!(status(&lab, &relay)["watermarks"]["flush"], "0/0");
    until_waiting(&lab, &primary, "on");
}

#[test]
fn a_standby_whose_replay_is_delayed_still_votes() {
    let lab = lab();
    let (primary, relay) = primary_and_relay(&lab, &["--policy", "a"]);
    let a = standby(&lab, &primary, "a", &relay, &["recovery_min_apply_delay=1h"]);
    lab.set_synchronous(&primary, "relay").unwrap();
    assert!(commit(&lab, &primary, "on").exit().unwrap().success());
    assert_eq!(lab.sql(&a, "SELECT count(*) FROM t").unwrap(), "0");
}

#[test]
fn a_slot_that_the_primary_invalidated_is_made_again_unless_wal_is_missing() {
    let lab = lab();
    let (primary, mut relay) = primary_and_relay(&lab, &["--policy", "a"]);
    let settings = ["max_slot_wal_keep_size = '1MB'", "min_wal_size = '2MB'"];
    settings
        .iter()
        .for_each(|it| drop(lab.sql(&primary, &format!("ALTER SYSTEM SET {it}")).unwrap()));
    lab.sql(&primary, "SELECT pg_reload_conf()").unwrap();
    let write_segments = || {
        let step = "INSERT INTO t VALUES (1); SELECT pg_switch_wal();";
        lab.sql(&primary, &(step.repeat(4) + "INSERT INTO t VALUES (1)")).unwrap();
        lab.sql(&primary, "SELECT pg_current_wal_flush_lsn()").unwrap().parse::<Lsn>().unwrap()
    };
    let relay_has = |relay: &Server, end: Lsn| {
        until("the relay has the WAL", || {
            status(&lab, relay)["wal_end"].as_str().unwrap().parse::<Lsn>().unwrap() >= end
        });
    };
    relay_has(&relay, write_segments());
    lab.sql(&primary, "CHECKPOINT").unwrap();
    until_logged(&relay, "is made again");
    relay_has(&relay, write_segments());

    relay.process.stop(Signal::TERM).unwrap();
    write_segments();
    lab.sql(&primary, "CHECKPOINT").unwrap();
    let mut relay =
        lab.relay(&conninfo(primary.port, "relay"), relay.port, &["--policy", "a"]).unwrap();
    assert_eq!(relay.process.exit().unwrap().code(), NEEDS_OPERATOR);
    assert!(relay.process.log().contains("has removed WAL that the relay lacks"));
}
