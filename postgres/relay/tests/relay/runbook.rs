//! Follows the steps of docs/relay.md and docs/relay-runbook.md, and checks the sample unit against
//! the program.

use std::process::Command;

use syncrep_lab::{Lab, Server, Signal, conninfo, conninfo_of_primary, free_port, output};

use crate::postgres::commit;
use crate::script::Peer;
use crate::{lab, status, until_status_says};

const RUNBOOK: &str = include_str!("../../../../docs/relay-runbook.md");

/// Runs the shell blocks under a heading, with the variables that the page describes.
fn follow(heading: &str, lab: &Lab, relay: &Server, old: &Server, new: &Server) {
    let section = RUNBOOK.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let steps: String =
        section.split("```sh\n").skip(1).map(|block| block.split("```").next().unwrap()).collect();
    assert!(!steps.is_empty());
    let mut shell = shell(lab, &steps);
    shell.env("RELAY", conninfo(relay.port, "operator"));
    shell
        .env("OLD", conninfo(old.port, "operator"))
        .env("OLD_DATA", &old.name)
        .env("OLD_NAME", &old.name);
    let mut script =
        lab.spawn("runbook", shell.env("NEW", conninfo(new.port, "operator"))).unwrap();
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
    let manual = include_str!("../../../../docs/relay.md");
    let step = |start: &str, end: &str| {
        let rest = manual.split_once(start).unwrap().1.split_once(end).unwrap().0;
        // One port at a time, since a free port may have the other's digits in it.
        let parts = rest.split("5432").map(|part| part.replace("5433", &port.to_string()));
        format!("{start}{}", Vec::from_iter(parts).join(&primary.port.to_string()))
    };

    let run = format!("exec {}", step("syncrep-relay run --upstream", "```"));
    let process = lab.spawn("relay", &mut shell(&lab, &run)).unwrap();
    let relay = Server { name: "relay".into(), port, process };
    lab.until_true(
        &primary,
        "SELECT count(*) = 1 FROM pg_stat_replication WHERE state = 'streaming'",
    )
    .unwrap();
    lab.sql(&primary, &step("ALTER SYSTEM SET", "`")).unwrap();
    output(shell(&lab, &step("pg_receivewal -h", "`")).env("PGUSER", "postgres")).unwrap();
    let _standbys = ["a1", "b1"].map(|name| {
        lab.copy(&primary, name).unwrap();
        lab.follow(name, port, &[]).unwrap()
    });
    lab.set_synchronous(&primary, "relay").unwrap();
    assert!(commit(&lab, &primary, "on").exit().unwrap().success());
    assert_eq!(status(&lab, &relay)["slots"][0]["name"], "a1");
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
