//! What a supervisor and a monitor see.

use std::process::Stdio;

use syncrep_lab::{Signal, conninfo, free_port};

use crate::postgres::{commit, primary_and_relay, standby};
use crate::script::*;
use crate::{http_get, lab, until, until_logged, until_status_says};

fn free_address() -> String {
    format!("127.0.0.1:{}", free_port().unwrap())
}

#[track_caller]
fn until_page_says(address: &str, path: &str, parts: &[&str]) {
    until(parts[0], || {
        let page = http_get(address, path);
        parts.iter().all(|part| page.contains(part))
    });
}

#[test]
fn the_status_the_metrics_and_readiness_say_whether_commits_are_safe_and_can_proceed() {
    let (lab, metrics) = (lab(), free_address());
    let (primary, relay) = primary_and_relay(&lab, &["--policy", "a", "--metrics", &metrics]);
    until_status_says(&lab, &relay, "warning: the primary does not wait for the relay");
    until_page_says(
        &metrics,
        "/",
        &["\nsyncrep_relay_primary_waits 0\n", "connections{standby=\"a\"} 0\n"],
    );

    let assert_fires = |expected: &[&str]| {
        let repository = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
        lab.check_alerts(&repository, expected, || http_get(&metrics, "/")).unwrap();
    };
    lab.set_synchronous(&primary, "relay").unwrap();
    let mut waiting = commit(&lab, &primary, "on");
    until_logged(&relay, "does not wait");
    until("the warning goes", || !lab.status(&relay, &[]).unwrap().contains("warning"));
    until_status_says(&lab, &relay, "commits cannot proceed: there is no quorum");
    until_page_says(&metrics, "/ready", &["503", "no quorum"]);
    let expected = ["primary_waits 1\n", "relay_ready 0\n", "commits_waiting{level=\"flush\"} 1\n"];
    until_page_says(&metrics, "/metrics", &expected);
    assert_fires(&["PostgresQuorumLost"]);

    let _a = standby(&lab, &primary, "a", &relay, &[]);
    assert!(waiting.exit().unwrap().success());
    until_page_says(&metrics, "/ready", &["200 OK", "commits can proceed"]);
    assert_fires(&[]);
    lab.set_synchronous(&primary, "").unwrap();
    until_status_says(&lab, &relay, "does not wait for the relay");
    assert_fires(&["PostgresPolicyBypassed"]);
}

#[test]
fn a_quorum_that_confirms_nothing_at_the_primarys_level_is_not_ready() {
    let metrics = free_address();
    let log = Log { synchronous_commit: "remote_apply", ..LOG };
    let mut rig = Rig::with(lab(), log, &["--policy", "a", "--metrics", &metrics]);
    rig.write(START, START + 100);
    let mut a = rig.standby("a");
    a.reply([START + 100; 3]);
    until_page_says(&metrics, "/ready", &["200 OK"]);
    rig.write(START + 100, START + 200);
    a.reply([START + 200, START + 200, START + 100]);
    until_page_says(&metrics, "/ready", &["503", "nothing has been confirmed for"]);
}

/// One has a log that is closed, one a log that is full, and one a log that nobody reads.
#[test]
fn it_answers_before_it_has_ever_reached_its_upstream_whatever_becomes_of_its_log() {
    let lab = lab();
    for log in ["closed", "full", "unread"] {
        let (port, metrics) = (free_port().unwrap(), free_address());
        let (upstream, listen) =
            (conninfo(free_port().unwrap(), "relay"), format!("127.0.0.1:{port}"));
        let mut command = lab.relay_command();
        command.args(["run", "--upstream", &upstream, "--wal-dir", "wal", "--policy", "a"]);
        command.args(["--listen", &listen, "--metrics", &metrics, "--trust"]);
        let full =
            || std::fs::File::create("/dev/full").map_or_else(|_| Stdio::piped(), Stdio::from);
        let mut process = lab
            .spawn_with_stderr(
                log,
                &mut command,
                if log == "full" { full() } else { Stdio::piped() },
            )
            .unwrap();
        let _unread = process.child.stderr.take().filter(|_| log == "unread");
        let mut relay = syncrep_lab::Server { name: "relay".into(), port, process };

        until_status_says(&lab, &relay, "not streaming from the upstream: connection to server");
        until_page_says(&metrics, "/ready", &["503"]);
        until_page_says(&metrics, "/metrics", &["syncrep_relay_upstream_streaming 0\n"]);
        // Each refusal is logged, and together they are more than a pipe holds.
        let mut client = Peer::client(&relay, &"x".repeat(1000));
        (0..100).for_each(|_| assert!(client.query("IDENTIFY_SYSTEM").contains("57P03")));
        assert_eq!(relay.process.stop(Signal::TERM).unwrap().code(), Some(0), "{log}");
    }
}

#[test]
fn the_log_level_is_honoured() {
    let mut rig = Rig::new(&["--policy", "a"]);
    rig.restart(Log { slot: 0, ..LOG }, &["--policy", "ANY 2 (a)", "--log-level", "warn"]);
    let log = rig.relay.process.log();
    assert!(
        log.contains("WARN") && !log.contains("INFO") && log.contains("no longer has the slot"),
        "{log}"
    );
}

#[test]
fn on_sigterm_the_standbys_take_all_the_wal_first_up_to_a_timeout() {
    let end = START + 20 * SEGMENT;
    let mut rig = Rig::new(&["--policy", "ANY 1 (a, b)", "--drain-timeout", "3600"]);
    let mut slow = rig.standby("b");
    rig.write(START, end);
    rig.relay.process.signal(Signal::TERM).unwrap();
    while rig.primary.next_report().is_some() {}
    slow.receive_wal(START, end);
    assert!(
        rig.relay.process.child.try_wait().unwrap().is_none(),
        "it waits for the acknowledgement"
    );
    let (positions, time) = (syncrep::Positions::all(end.into()), Default::default());
    slow.say(syncrep::sender::StandbyMessage::Reply { positions, time, reply_requested: false });
    assert!(slow.answer().contains("C:COPY 0"));
    assert!(rig.relay.process.exit().unwrap().success());

    rig.restart(LOG, &["--policy", "a", "--drain-timeout", "1"]);
    let _hung = rig.standby("b");
    assert!(rig.relay.process.stop(Signal::TERM).unwrap().success());
    assert!(rig.relay.process.log().contains("not every standby has all the WAL"));
}

#[test]
fn a_chained_relay_follows_and_outlasts_a_restart_of_the_one_above() {
    let (lab, below) = (lab(), lab());
    let (mut primary, mut upper) = primary_and_relay(&lab, &["--policy", "lower"]);
    let mut lower = below
        .relay(&conninfo(upper.port, "lower"), free_port().unwrap(), &["--policy", "a"])
        .unwrap();
    let _a = standby(&lab, &primary, "a", &lower, &[]);
    lab.set_synchronous(&primary, "relay").unwrap();
    assert!(commit(&lab, &primary, "remote_apply").exit().unwrap().success());

    primary.process.stop(Signal::QUIT).unwrap();
    upper.process.stop(Signal::KILL).unwrap();
    std::fs::remove_file(lab.path("wal/progress")).unwrap();
    let _upper =
        lab.relay(&conninfo(primary.port, "relay"), upper.port, &["--policy", "lower"]).unwrap();
    until_status_says(&below, &lower, "may yet catch up");
    let primary = lab.start("primary", primary.port, &[]).unwrap();
    assert!(commit(&lab, &primary, "on").exit().unwrap().success());
    assert!(lower.process.child.try_wait().unwrap().is_none());
}

#[test]
fn a_primary_that_is_slow_to_log_in_to_is_still_asked_and_one_that_refuses_is_not_vouched_for() {
    let lab = lab();
    let (primary, relay) = primary_and_relay(&lab, &["--policy", "a"]);
    lab.set_synchronous(&primary, "relay").unwrap();
    until("the warning goes", || !lab.status(&relay, &[]).unwrap().contains("warning"));
    let set = |setting: &str| {
        lab.sql(&primary, &format!("ALTER SYSTEM SET {setting}")).unwrap();
        lab.sql(&primary, "SELECT pg_reload_conf()").unwrap();
    };
    set("pre_auth_delay = 2");
    set("synchronous_standby_names = ''");
    until_status_says(&lab, &relay, "the primary does not wait for the relay");

    set("pre_auth_delay = 0");
    std::fs::write(lab.path("primary/pg_hba.conf"), "host all all 127.0.0.1/32 trust").unwrap();
    lab.set_synchronous(&primary, "relay").unwrap();
    until_status_says(&lab, &relay, "does not know whether the primary waits");
}

#[test]
fn the_directory_stays_locked_while_a_write_hangs_after_sigterm() {
    let mut rig = Rig::new(&["--policy", "a"]);
    // Creating the next segment then blocks, as on a disk that hangs.
    syncrep_lab::output(
        std::process::Command::new("mkfifo").arg(rig.lab.path("wal/incomplete.tmp")),
    )
    .unwrap();
    rig.primary.send_wal(START, START + SEGMENT);
    until("it is making the segment", || {
        let last = std::fs::read(rig.lab.path("wal/000000010000000000000005")).unwrap();
        last.last() != Some(&0)
    });
    rig.relay.process.signal(Signal::TERM).unwrap();
    let progress = || std::fs::read(rig.lab.path("wal/progress")).unwrap();
    until("it has marked its stop", || progress()[32..68] == [0; 36]);
    until("it has stopped listening", || {
        std::net::TcpStream::connect(("127.0.0.1", rig.relay.port)).is_err()
    });

    let mut second = crate::bare_relay(&rig.lab, &conninfo(free_port().unwrap(), "relay"));
    let mut second = rig.lab.spawn("second", &mut second).unwrap();
    until("the second has tried", || {
        second.log().contains("listening on") || second.child.try_wait().unwrap().is_some()
    });
    assert!(second.log().contains("another relay is using"), "{}", second.log());
}

#[test]
fn only_a_segment_that_is_gone_is_called_removed() {
    let mut rig = Rig::new(&["--policy", "a"]);
    rig.write(START, START + 3 * SEGMENT);
    let segment = rig.lab.path("wal/000000010000000000000005");
    std::fs::remove_file(&segment).unwrap();
    assert!(rig.standby("a").answer().contains("58P01"));
    std::fs::create_dir(&segment).unwrap();
    assert!(rig.standby("a").answer().contains("58030"));
}
