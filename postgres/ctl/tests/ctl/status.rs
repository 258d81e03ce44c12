//! `status`, and `check` with a live primary.

use pg_syncrep_lab::{configuration, local_sql};
use serde_json::{Value, json};
use syncrep::Lsn;
use syncrep_lab::{Lab, Server, Signal, Wire};

use crate::{address, ctl, eventually, standby};

/// A client that has flushed all the WAL so far, and replays none.
fn archiver(lab: &Lab, primary: &Server, name: &str, command: &str) -> Wire {
    let replication = if command.contains("LOGICAL") { "database" } else { "true" };
    let (mut client, _) =
        Wire::log_in(primary.port, &[("replication", replication), ("application_name", name)]);
    let end: Lsn = lab.sql(primary, "SELECT pg_current_wal_flush_lsn()").unwrap().parse().unwrap();
    let answer = client.query(&command.replace("END", &end.to_string()));
    assert!(answer.starts_with("W:"), "{answer}");
    client.reply_exactly([end.get(), end.get(), 0]);
    client
}

#[test]
fn a_stock_primary_says_why_commits_wait_and_what_it_lets_pass() {
    let lab = Lab::new().unwrap();
    lab.initialise("primary", 1).unwrap();
    let primary =
        lab.start("primary", syncrep_lab::free_port().unwrap(), &["wal_level=logical"]).unwrap();
    let (a, server) = (standby(&lab, &primary, "a"), address(&primary));
    let status = ["status", &server];
    ctl(&status).assert(3, &["warning: commits wait for no standby"]);
    ctl(&["check", &server]).assert(3, &["policy is empty"]);
    ctl(&["status", &address(&a)]).assert(1, &["is a standby"]);
    lab.sql(&primary, "CREATE ROLE plain LOGIN; CREATE ROLE watcher LOGIN IN ROLE pg_monitor; CREATE PUBLICATION p").unwrap();
    lab.sql(&primary, "SELECT pg_create_logical_replication_slot('cdc', 'pgoutput')").unwrap();
    ctl(&["status", &format!("{server} user=plain dbname=postgres")])
        .assert(1, &["grant it pg_monitor"]);

    lab.set_synchronous(&primary, "ANY 2 (a, backup, cdc, \"café\")").unwrap();
    let mut commit = lab.spawn("commit", &mut lab.psql(&primary, "CREATE TABLE t ()")).unwrap();
    let phrases = [
        "commits waiting: 1",
        "no quorum: write, flush, apply",
        "has 1: backup is not connected",
        "\"café\" is not ASCII",
    ];
    eventually(&["status", &format!("{server} user=watcher dbname=postgres")], 3, &phrases);
    ctl(&["check", &server]).assert(3, &["it is not met right now"]);
    ctl(&["check", "ANY 1 (*)", &server]).assert(0, &["it would be met right now"]);
    ctl(&["check", "ALL (a, b)", &server])
        .assert(3, &["would not be met right now", "b is not connected"]);

    // PostgreSQL takes a second connection of one name for a second copy.
    let _twin = archiver(&lab, &primary, "A", "START_REPLICATION END");
    eventually(
        &status,
        0,
        &[
            "2 connections are called \"a\": PostgreSQL gives each a vote",
            "\"A\" has a vote, but is an archiver",
        ],
    );
    ctl(&["check", &server]).assert(3, &["shares its identity"]);
    let logical =
        "START_REPLICATION SLOT cdc LOGICAL END (proto_version '1', publication_names 'p')";
    let _cdc = archiver(&lab, &primary, "cdc", logical);
    eventually(&status, 0, &["\"cdc\" has a vote, but is a logical client"]);
    assert!(commit.exit().unwrap().success());

    let _odd = archiver(&lab, &primary, "x\"\\'", "START_REPLICATION END");
    let json: Value = serde_json::from_str(&ctl(&["status", &server, "--json"]).stdout).unwrap();
    assert_eq!(json["absent"], json!(["backup", "café"]));
    assert_eq!(
        (&json["decided_by"], &json["quorum"]["flush"]),
        (&json!("postgresql"), &json!("met"))
    );
    assert_eq!(json["standbys"].as_array().unwrap().last().unwrap()["name"], "x\"\\'");
    ctl(&["status", &server, "--prometheus"]).assert(
        0,
        &[
            "\nsyncrep_quorum{level=\"apply\"} 0\n",
            "\nsyncrep_standby_connections{standby=\"a\"} 2\n",
            "\nsyncrep_standby_connections{standby=\"backup\"} 0\n",
            "{standby=\"x\\\"\\\\'\"} 1\n",
        ],
    );
}

#[test]
fn an_audit_finds_commits_that_are_in_one_zone_only() {
    let lab = Lab::new().unwrap();
    let primary = lab.primary("primary", 1).unwrap();
    let (_zone_a, b1) =
        (["a1", "a2"].map(|name| standby(&lab, &primary, name)), standby(&lab, &primary, "b1"));
    lab.set_synchronous(&primary, "ANY 2 (a1, a2, b1)").unwrap();
    let audit = ["status", &address(&primary), "--policy", "ALL (ANY 1 (a1, a2), b1)"];
    eventually(&audit, 0, &["it holds for every commit", "a1, a2 can confirm a commit alone"]);
    assert!(
        !ctl(&["status", &address(&primary), "--policy", "ANY 1 (a1, a2)"])
            .stdout
            .contains("warning")
    );

    // It stays connected, and takes no more WAL.
    let receiver = lab.sql(&b1, "SELECT pid FROM pg_stat_wal_receiver").unwrap();
    let signal = |name| {
        assert!(
            std::process::Command::new("kill")
                .args([name, receiver.as_str()])
                .status()
                .unwrap()
                .success()
        )
    };
    signal("-STOP");
    lab.sql(&primary, "CREATE TABLE t ()").unwrap();
    let (text, metrics) = (ctl(&audit), ctl(&[&audit[..], &["--prometheus"]].concat()));
    signal("-CONT");
    text.assert(3, &["it may not hold", "b1 is", "behind"]);
    metrics.assert(3, &["\nsyncrep_audit_holds 0\n"]);
    eventually(&audit, 0, &["it holds"]);
}

#[test]
fn an_outranked_standby_passes_an_audit_and_a_roles_own_setting_is_pointed_out() {
    let lab = Lab::new().unwrap();
    let primary = lab.primary("primary", 1).unwrap();
    let _b = standby(&lab, &primary, "b");
    let _stuck = archiver(&lab, &primary, "a", "START_REPLICATION END");
    lab.sql(&primary, "CREATE ROLE watcher LOGIN IN ROLE pg_monitor").unwrap();
    lab.sql(&primary, "ALTER ROLE watcher SET synchronous_commit = off").unwrap();
    let server = format!("{} user=watcher dbname=postgres", address(&primary));
    let phrases = ["it holds", r#"synchronous_commit is "off" for the role "watcher""#];
    lab.set_synchronous(&primary, "b").unwrap();
    eventually(&["status", &server, "--policy", "FIRST 1 (a, b)"], 0, &phrases);
}

#[test]
fn the_extension_is_asked_or_else_its_settings_are_read() {
    let lab = pg_syncrep_lab::lab().unwrap();
    let lines = configuration("ALL (a, ANY 1 (b, archiver))") + "syncrep.non_voting = archiver";
    let primary = pg_syncrep_lab::primary(&lab, "primary", 1, &lines).unwrap();
    let (_a, mut b) = (standby(&lab, &primary, "a"), standby(&lab, &primary, "b"));
    let (server, without_views) = (address(&primary), address(&primary) + " dbname=template1");
    eventually(
        &["status", &server],
        0,
        &["from pg_syncrep, established", "(confirmed)", " quorum"],
    );
    ctl(&["check", &server]).assert(0, &["it is met right now"]);

    let _archiver = archiver(&lab, &primary, "archiver", "START_REPLICATION END");
    b.process.stop(Signal::INT).unwrap();
    let why = "b is not connected, archiver is non-voting";
    eventually(&["status", &server], 3, &[why]);
    eventually(&["status", &without_views], 3, &[why, " sync\n", "worked out from the settings"]);

    // Views of that name which are not a superuser's could run anything.
    local_sql(&lab, &primary, "CREATE ROLE mallory; ALTER VIEW syncrep.status OWNER TO mallory")
        .unwrap();
    ctl(&["status", &server]).assert(3, &["worked out from the settings"]);
    lab.set_synchronous(&primary, "a").unwrap();
    eventually(&["status", &server], 3, &["commits do not wait for syncrep.policy"]);
}

#[test]
fn each_logical_slot_that_is_not_held_is_named() {
    let lab = pg_syncrep_lab::lab().unwrap();
    let lines = configuration("ANY 1 (a, voter)") + "wal_level = logical";
    let primary = pg_syncrep_lab::primary(&lab, "primary", 1, &lines).unwrap();
    let (_a, server) = (standby(&lab, &primary, "a"), address(&primary));
    let create = "SELECT pg_create_logical_replication_slot(unnest('{held, free}'::name[]), 'test_decoding')";
    local_sql(&lab, &primary, create).unwrap();
    let (mut command, source) =
        (lab.program("pg_recvlogical"), syncrep_lab::conninfo(primary.port, "voter"));
    command.args(["--start", "-Sfree", "-f-", "-d", &(source + " dbname=postgres")]);
    let _voter = lab.spawn("voter", &mut command).unwrap();
    let run =
        eventually(&["check", &server], 0, &[r#"the slot "free" decodes commits that are not"#]);
    assert!(!run.says(0, &[r#""held""#]));

    lab.set_synchronous(&primary, "a").unwrap();
    eventually(&["check", &server], 3, &[r#"the slot "held" decodes commits that are not"#]);
}

#[test]
fn no_default_changes_an_answer_and_those_that_stop_commits_from_waiting_are_named() {
    let lab = Lab::new().unwrap();
    let mut primary = lab.primary("primary", 1).unwrap();
    let awkward = [
        "default_transaction_isolation = serializable",
        "statement_timeout = 1",
        "idle_session_timeout = 1",
        "synchronous_commit = off",
        "role = plain",
        "client_encoding = 'LATIN1'",
        "bytea_output = escape",
    ];
    let defaults = String::from_iter(awkward.map(|it| format!("ALTER ROLE watcher SET {it};")));
    let roles =
        "CREATE ROLE plain; CREATE ROLE watcher LOGIN REPLICATION IN ROLE pg_monitor, plain";
    lab.sql(
        &primary,
        &format!("{roles}; {defaults} ALTER DATABASE template1 SET synchronous_commit = local"),
    )
    .unwrap();
    let a = standby(&lab, &primary, "a");
    lab.set_synchronous(&primary, "a").unwrap();
    let as_watcher = |server: &Server| address(server) + " user=watcher dbname=postgres";
    let check = ["check", &as_watcher(&primary)];
    let named = [
        r#""off" for the role "watcher", so"#,
        r#""local" for every role in the database "template1""#,
    ];
    eventually(&check, 0, &named);

    lab.sql(&primary, "ALTER SYSTEM SET synchronous_commit = local").unwrap();
    lab.sql(&primary, "SELECT pg_reload_conf(); SET synchronous_commit = on; ALTER ROLE watcher SET synchronous_commit = on").unwrap();
    eventually(&check, 3, &["synchronous_commit is local, so"]);
    let member = format!("a={}", as_watcher(&a));
    primary.process.stop(Signal::INT).unwrap();
    eventually(&["candidate", "--policy", "a", &member], 0, &[]);
}

#[test]
fn on_a_primary_the_losses_that_commits_survive_leave_its_own_name_out() {
    let lab = Lab::new().unwrap();
    let primary = lab.primary("a1", 1).unwrap();
    let _standbys = ["a2", "b1", "b2"].map(|name| standby(&lab, &primary, name));
    let check = ["check", "ALL (ANY 1 (a1, a2), ANY 1 (b1, b2))", &address(&primary)];
    eventually(&check, 0, &["committing may not survive the loss of even 1 standby", "of zone a"]);
}
