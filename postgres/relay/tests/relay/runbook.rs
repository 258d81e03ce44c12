//! Follows the steps of postgres/docs/relay.md and postgres/docs/relay-runbook.md, and checks the sample unit against
//! the program.

use std::fs;
use std::process::Command;

use syncrep_lab::{Lab, Server, Signal, conninfo, conninfo_of_primary, free_port, output};

use crate::postgres::commit;
use crate::script::Peer;
use crate::{lab, status, until_status_says};

const RUNBOOK: &str = include_str!("../../../docs/relay-runbook.md");

/// Cargo builds no program of another package for a test, so the test runs `syncrepctl` for the shell.
const ASK_THE_TEST: &str = r#"syncrepctl() {
    rm -f code; printf '%s\n' "$@" >asking; mv asking asked
    until [ -s code ]; do sleep 0.05; done; return "$(cat code)"
}"#;

/// Runs the shell blocks under a heading, with the variables that the page describes.
fn follow(heading: &str, lab: &Lab, relay: &Server, old: &Server, new: &Server) {
    let section = RUNBOOK.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let steps: String =
        section.split("```sh\n").skip(1).map(|block| block.split("```").next().unwrap()).collect();
    assert!(!steps.is_empty());
    let mut shell = shell(lab, &format!("{ASK_THE_TEST}\n{steps}"));
    shell.env("RELAY", conninfo(relay.port, "operator")).env("NEW_NAME", &new.name);
    shell.env("OLD_DATA", &old.name).env("OLD_NAME", &old.name);
    let mut script =
        lab.spawn("runbook", shell.env("NEW", conninfo(new.port, "operator"))).unwrap();
    crate::until("the steps are over", || {
        if let Ok(arguments) = fs::read_to_string(lab.path("asked")) {
            fs::remove_file(lab.path("asked")).unwrap();
            let outcome = syncrepctl::run(arguments.lines());
            eprint!("{}", outcome.stderr);
            fs::write(lab.path("code"), outcome.code.to_string()).unwrap();
        }
        script.child.try_wait().unwrap().is_some()
    });
    assert!(script.exit().unwrap().success(), "{heading}");
}

/// A shell that finds PostgreSQL's programs and the relay.
fn shell(lab: &Lab, steps: &str) -> Command {
    // PostgreSQL's programs may run as another user, who cannot reach the build directory.
    let binary = lab.path("syncrep-relay");
    if !binary.exists() {
        output(Command::new("cp").arg(env!("CARGO_BIN_EXE_syncrep-relay")).arg(&binary)).unwrap();
    }
    let path = format!("{}:{}:/usr/bin:/bin", lab.programs().display(), lab.path("").display());
    let mut shell = lab.program("/bin/bash");
    shell.args(["-euc", steps]).env("PATH", path);
    shell
}

#[test]
fn a_relay_is_set_up_as_the_manual_says() {
    let lab = lab();
    let (primary, port) = (lab.primary("primary", 1).unwrap(), free_port().unwrap());
    lab.sql(&primary, "CREATE TABLE t (id bigint)").unwrap();
    let manual = include_str!("../../../docs/relay.md");
    let step = |start: &str, end: &str| {
        let rest = manual.split_once(start).unwrap().1.split_once(end).unwrap().0;
        // One port at a time, since a free port may have the other's digits in it.
        let parts = rest.split("5432").map(|part| part.replace("5433", &port.to_string()));
        format!("{start}{}", Vec::from_iter(parts).join(&primary.port.to_string()))
    };

    let run = step("(umask 077", "```").replace("syncrep-relay run", "exec syncrep-relay run");
    let process = lab.spawn("relay", &mut shell(&lab, &run)).unwrap();
    let relay = Server { name: "relay".into(), port, process };
    lab.until_true(
        &primary,
        "SELECT count(*) = 1 FROM pg_stat_replication WHERE state = 'streaming'",
    )
    .unwrap();
    lab.sql(&primary, &step("ALTER SYSTEM SET", "`")).unwrap();
    let password = fs::read_to_string(lab.path("password")).unwrap();
    fs::write(lab.path(".pgpass"), format!("*:{port}:*:*:{password}")).unwrap();
    lab.give_to_postgres(".pgpass").unwrap();
    output(shell(&lab, &step("pg_receivewal -h", "`")).env("PGUSER", "postgres")).unwrap();
    let _standbys = ["a1", "b1"].map(|name| {
        lab.copy(&primary, name).unwrap();
        lab.follow(name, port, &[]).unwrap()
    });
    lab.set_synchronous(&primary, "relay").unwrap();
    assert!(commit(&lab, &primary, "on").exit().unwrap().success());
    let status = lab.status(&relay, &[]).unwrap();
    assert!(status.contains("slot a1 keeps"), "{status}");
}

#[test]
fn a_switchover_and_then_a_failover_go_as_the_runbook_says() {
    let lab = lab();
    let a = lab.primary("a", 1).unwrap();
    lab.sql(&a, "CREATE TABLE t (id bigint)").unwrap();
    let ports = [a.port, free_port().unwrap(), free_port().unwrap()];
    let options = ["--policy", "ANY 1 (a, b, c)"];
    let relay =
        lab.relay(&conninfo_of_primary(&ports, "relay"), free_port().unwrap(), &options).unwrap();
    lab.set_synchronous(&a, "relay").unwrap();
    let [mut b, c] = [("b", ports[1]), ("c", ports[2])].map(|(name, port)| {
        lab.copy(&a, name).unwrap();
        Peer::client(&relay, "test").query(&format!("CREATE_REPLICATION_SLOT {name} PHYSICAL"));
        let standby = lab.follow_on(port, name, relay.port, &["hot_standby_feedback=on"]).unwrap();
        lab.sql(&standby, &format!("ALTER SYSTEM SET primary_slot_name = '{name}'")).unwrap();
        lab.sql(&standby, "SELECT pg_reload_conf()").unwrap();
        lab.until_true(&standby, "SELECT slot_name IS NOT NULL FROM pg_stat_wal_receiver").unwrap();
        standby
    });
    let commits = |primary: &Server| assert!(commit(&lab, primary, "on").exit().unwrap().success());
    commits(&a);

    follow("Switchover", &lab, &relay, &a, &b);
    commits(&b);
    follow("Bringing the old primary back", &lab, &relay, &a, &b);
    let a = lab.start("a", a.port, &[]).unwrap();
    until_status_says(&lab, &relay, "\na ");
    lab.until_true(&a, "SELECT count(*) = 2 FROM t").unwrap();

    b.process.stop(Signal::QUIT).unwrap();
    follow("Failover", &lab, &relay, &b, &c);
    commits(&c);
    follow("Bringing the old primary back", &lab, &relay, &b, &c);
    let b = lab.start("b", b.port, &[]).unwrap();
    [&a, &b]
        .iter()
        .for_each(|standby| lab.until_true(standby, "SELECT count(*) = 3 FROM t").unwrap());
    let report = status(&lab, &relay);
    assert_eq!(report["timeline"], 3);
    assert_eq!(
        report["slots"],
        serde_json::json!([]),
        "a primary's slot would hold back its own vacuum"
    );
}

#[test]
fn the_sample_unit_has_real_options_and_the_right_exit_code() {
    let unit = include_str!("../../syncrep-relay.service");
    let help = output(lab().relay_command().args(["run", "--help"])).unwrap();
    let options: Vec<_> = unit
        .lines()
        .filter_map(|line| line.split_whitespace().next().filter(|word| word.starts_with("--")))
        .collect();
    assert!(
        options.len() >= 4 && options.iter().all(|option| help.contains(&format!("{option} <")))
    );
    assert!(
        unit.contains(&format!("RestartPreventExitStatus=2 {}\n", crate::NEEDS_OPERATOR.unwrap()))
    );
}

#[test]
fn the_check_before_a_promotion_refuses_whatever_it_cannot_prove() {
    let lab = lab();
    let options = ["--policy", "ANY 1 (a, b)"];
    let (mut primary, mut relay) = crate::postgres::primary_and_relay(&lab, &options);
    let [mut a, mut b] =
        ["a", "b"].map(|name| crate::postgres::standby(&lab, &primary, name, &relay, &[]));
    lab.set_synchronous(&primary, "relay").unwrap();
    let says = |relay: u16, standby: &Server, code: u8, text: &str| {
        let member = format!("{}={}", standby.name, conninfo(standby.port, "ctl"));
        let arguments = ["candidate", "--timeout=1", "--relay", &conninfo(relay, "ctl"), &member];
        let outcome = || {
            Some(syncrepctl::run(arguments))
                .filter(|it| it.code == code && it.stderr.contains(text))
        };
        assert!(syncrep_lab::until(text, outcome).is_ok(), "{:?}", syncrepctl::run(arguments));
    };
    assert!(commit(&lab, &primary, "on").exit().unwrap().success());
    says(relay.port, &a, 3, "still streaming");
    b.process.stop(Signal::INT).unwrap();
    assert!(commit(&lab, &primary, "remote_apply").exit().unwrap().success());

    let elsewhere = crate::lab();
    let other = elsewhere
        .relay(
            &conninfo(primary.port, "other"),
            free_port().unwrap(),
            &["--policy", "a", "--slot", "other"],
        )
        .unwrap();
    // The primary lives, though the relay has lost it for now.
    fs::write(lab.path("primary/pg_hba.conf"), "host all all 127.0.0.1/32 trust").unwrap();
    lab.set_synchronous(&primary, "Relay").unwrap();
    lab.sql(&primary, "SELECT pg_terminate_backend(pid) FROM pg_stat_replication").unwrap();
    until_status_says(&lab, &relay, "no pg_hba.conf entry");
    says(relay.port, &a, 3, "the primary may be alive");
    primary.process.stop(Signal::QUIT).unwrap();
    says(other.port, &a, 3, "none of these standbys follows the relay");
    a.process.stop(Signal::INT).unwrap();
    let mut a = lab.follow("a", relay.port, &[]).unwrap();
    says(relay.port, &a, 0, "has every commit");

    // Its machine crashes, and so does the only standby that has the last commit.
    a.process.stop(Signal::QUIT).unwrap();
    relay.process.stop(Signal::KILL).unwrap();
    fs::remove_file(lab.path("wal/progress")).unwrap();
    let relay = lab.relay(&conninfo(primary.port, "relay"), relay.port, &options).unwrap();
    says(relay.port, &lab.follow("b", relay.port, &[]).unwrap(), 3, "machine has crashed");
}
