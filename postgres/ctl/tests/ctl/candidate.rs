//! `candidate`, with real standbys that are in awkward states.

use std::net::TcpListener;

use syncrep_lab::{Lab, Server, Signal, conninfo, free_port};

use crate::{Run, address, ctl, eventually, standby};

/// A primary with standbys `a`, `b` and `c`.
struct Cluster {
    primary: Server,
    standbys: [Server; 3],
    lab: Lab,
}

const A: usize = 0;
const B: usize = 1;
const C: usize = 2;

impl Cluster {
    fn new() -> Self {
        let lab = Lab::new().unwrap();
        let primary = lab.primary("primary", 1).unwrap();
        lab.sql(&primary, "ALTER SYSTEM SET wal_keep_size = '64MB'").unwrap();
        lab.sql(&primary, "SELECT pg_reload_conf(); CREATE TABLE t (id int)").unwrap();
        let cluster =
            Self { standbys: ["a", "b", "c"].map(|it| standby(&lab, &primary, it)), primary, lab };
        cluster.commit(&cluster.primary, &[A, B, C]);
        cluster
    }

    /// Returns once these standbys have flushed it.
    fn commit(&self, primary: &Server, standbys: &[usize]) {
        self.lab.sql(primary, "INSERT INTO t VALUES (1)").unwrap();
        let end = self.lab.sql(primary, "SELECT pg_current_wal_flush_lsn()").unwrap();
        for &standby in standbys {
            let has_it = format!("SELECT pg_last_wal_receive_lsn() >= '{end}'");
            self.lab.until_true(&self.standbys[standby], &has_it).unwrap();
        }
    }

    fn stop(&mut self, standby: usize) {
        self.standbys[standby].process.stop(Signal::INT).unwrap();
    }

    fn kill_primary(&mut self) {
        self.primary.process.stop(Signal::QUIT).unwrap();
    }

    fn start(&mut self, standby: usize, upstream: u16, settings: &[&str]) {
        let Server { name, port, .. } = &self.standbys[standby];
        self.standbys[standby] = self.lab.follow_on(*port, name, upstream, settings).unwrap();
    }

    fn arguments(&self, policy: &str, options: &[&str]) -> Vec<String> {
        let members = self.standbys.iter().map(|it| format!("{}={}", it.name, address(it)));
        let start = [&["candidate", "--policy", policy], options].concat();
        start.into_iter().map(String::from).chain(members).collect()
    }

    /// On the way there it may refuse, but never name another.
    #[track_caller]
    fn picks(&self, policy: &str, options: &[&str], name: &str) -> Run {
        let run = eventually(&self.arguments(policy, options), 0, &[]);
        assert_eq!(run.stdout, format!("{name}\n"), "{run:#?}");
        run
    }

    #[track_caller]
    fn refuses(&self, policy: &str, options: &[&str], phrases: &[&str]) {
        assert_eq!(eventually(&self.arguments(policy, options), 3, phrases).stdout, "");
    }
}

const IS_STREAMING: &str = "SELECT status = 'streaming' FROM pg_stat_wal_receiver";
const ANY_1: &str = "ANY 1 (a, b, c)";
const ANY_2: &str = "ANY 2 (a, b, c)";

#[test]
fn it_picks_the_furthest_once_the_primary_is_gone_and_enough_answer() {
    let mut cluster = Cluster::new();
    cluster.refuses(ANY_2, &[], &["\"a\" is still streaming"]);
    let primary = format!("p={}", address(&cluster.primary));
    cluster.refuses(ANY_2, &[&primary], &["\"p\" is running as a primary"]);

    cluster.stop(A);
    cluster.commit(&cluster.primary, &[B, C]);
    cluster.stop(B);
    cluster.commit(&cluster.primary, &[C]);
    cluster.kill_primary();
    cluster.refuses(ANY_2, &[], &["[\"a\", \"b\"] gave no position", "Connection refused"]);
    cluster.start(B, cluster.primary.port, &[]);
    cluster.picks(ANY_2, &[], "c");
    cluster.refuses(ANY_2, &["--policy", ANY_1], &["could alone have satisfied ANY 1"]);
    cluster.refuses(ANY_2, &["--no-lead", "C"], &["could have commits that \"b\" lacks"]);

    // With no primary_conninfo it never reports a received position.
    cluster.start(A, cluster.primary.port, &["primary_conninfo="]);
    cluster.picks(ANY_1, &[], "c");
    cluster
        .picks(ANY_2, &["--no-lead", "c"], "b")
        .assert(0, &["\"c\" has unconfirmed WAL that it lacks"]);
    cluster.refuses(ANY_1, &["--no-lead", "c"], &["[\"c\"] could have commits"]);
    cluster.refuses("ANY 1 (a, b, c, p)", &[], &["[\"p\"] gave no position"]);
    cluster.picks("ANY 1 (a, b, c, p)", &["--primary", "p", "--timeline", "1"], "c");
    cluster.refuses(
        "ANY 1 (a, b, c, p)",
        &["--primary", "p", "--timeline", "2"],
        &["the lost primary was on 2"],
    );

    // As Patroni has them do while the new leader's hook is running.
    cluster.stop(B);
    cluster.start(B, cluster.standbys[C].port, &[]);
    eventually(&cluster.arguments(ANY_2, &[]), 0, &["is streaming from 127.0.0.1"]);

    let twin = format!("d={}", address(&cluster.standbys[C]));
    cluster.refuses(ANY_2, &[&twin], &["are the same server"]);
    let other = cluster.lab.primary("other", 1).unwrap();
    cluster.lab.copy(&other, "stranger").unwrap();
    let stranger = cluster.lab.follow("stranger", free_port().unwrap(), &[]).unwrap();
    cluster.refuses(ANY_2, &[&format!("s={}", address(&stranger))], &["different clusters"]);
}

#[test]
fn a_restarted_standby_that_has_not_replayed_its_files_is_not_taken_for_behind() {
    let mut cluster = Cluster::new();
    let (port, delay) = (cluster.primary.port, "recovery_min_apply_delay=1h");
    cluster.lab.sql(&cluster.standbys[C], "SELECT pg_wal_replay_pause()").unwrap();
    cluster
        .lab
        .until_true(&cluster.standbys[C], "SELECT pg_get_wal_replay_pause_state() = 'paused'")
        .unwrap();
    cluster.commit(&cluster.primary, &[A, B, C]);
    [A, B].into_iter().for_each(|standby| cluster.stop(standby));
    cluster.commit(&cluster.primary, &[C]);
    cluster.kill_primary();
    [A, B].into_iter().for_each(|standby| cluster.start(standby, port, &[]));
    cluster.picks(ANY_1, &[], "c");

    cluster.stop(C);
    cluster.start(C, port, &[delay]);
    let is_delayed =
        "SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'RecoveryApplyDelay'";
    cluster.lab.until_true(&cluster.standbys[C], is_delayed).unwrap();
    cluster.refuses(ANY_1, &[], &["\"c\" cannot yet say", "[\"c\"] gave no position"]);
    cluster.picks(ANY_2, &[], "a");
}

#[test]
fn positions_on_different_timelines_are_not_compared_as_numbers() {
    let mut cluster = Cluster::new();
    cluster.lab.copy(&cluster.primary, "second").unwrap();
    [B, C].into_iter().for_each(|standby| cluster.stop(standby));
    let mut second = cluster.lab.follow("second", free_port().unwrap(), &[]).unwrap();
    cluster.lab.sql(&second, "SELECT pg_promote()").unwrap();
    // `a` goes far along the first timeline, and `b` a little way along the second.
    cluster.lab.sql(&cluster.primary, "INSERT INTO t SELECT generate_series(1, 100000)").unwrap();
    cluster.commit(&cluster.primary, &[A]);
    cluster.kill_primary();
    cluster.start(B, second.port, &[]);
    cluster.commit(&second, &[B]);
    second.process.stop(Signal::QUIT).unwrap();
    cluster.start(C, second.port, &[]);

    cluster
        .picks(ANY_2, &[], "b")
        .assert(0, &["\"b\" has timeline 2", "\"a\" has unconfirmed WAL that it lacks"]);
    // Each of the two could have confirmed commits by itself, and no standby has both.
    cluster.refuses(ANY_1, &[], &["[\"a\"] could have commits"]);
    cluster.refuses(ANY_2, &["--timeline", "1"], &["\"b\" is on a later timeline"]);
    // Naming the lost primary's timeline says which side of the fork counts.
    cluster
        .picks(ANY_1, &["--timeline", "2"], "b")
        .assert(0, &["\"a\" has unconfirmed WAL that it lacks"]);
}

#[test]
fn a_standby_with_a_recovery_target_does_not_lead_and_a_delayed_one_loses_a_tie() {
    let mut cluster = Cluster::new();
    let port = cluster.primary.port;
    [A, B].into_iter().for_each(|standby| cluster.stop(standby));
    cluster.start(A, port, &["recovery_target_name=never"]);
    cluster.start(B, port, &["recovery_min_apply_delay=1h", "restore_command=false"]);
    cluster.lab.until_true(&cluster.standbys[B], IS_STREAMING).unwrap();
    cluster.commit(&cluster.primary, &[A, B, C]);
    // A clean shutdown leaves them all at one position.
    cluster.primary.process.stop(Signal::INT).unwrap();

    cluster.picks(ANY_1, &[], "c").assert(0, &["(it may not lead: it has a recovery target)"]);
    cluster.refuses(ANY_1, &["--no-lead", "c"], &["clear its restore_command"]);
}

#[test]
fn a_standby_that_waits_at_the_end_of_a_timeline_is_not_streaming() {
    let mut cluster = Cluster::new();
    cluster.stop(C);
    cluster.start(C, cluster.standbys[A].port, &["recovery_min_apply_delay=1h"]);
    cluster.lab.until_true(&cluster.standbys[C], IS_STREAMING).unwrap();
    cluster.commit(&cluster.primary, &[A, B, C]);
    cluster.stop(B);
    cluster.kill_primary();
    cluster.lab.sql(&cluster.standbys[A], "SELECT pg_promote()").unwrap();
    cluster.start(B, cluster.standbys[A].port, &[]);
    cluster.commit(&cluster.standbys[A], &[B]);
    let is_waiting = "SELECT status = 'waiting' FROM pg_stat_wal_receiver";
    cluster.lab.until_true(&cluster.standbys[C], is_waiting).unwrap();
    cluster.standbys[A].process.stop(Signal::QUIT).unwrap();
    cluster.picks("ANY 1 (b, c)", &[], "b");
}

#[test]
fn how_a_server_is_addressed_makes_no_difference() {
    let mut cluster = Cluster::new();
    cluster.lab.sql(&cluster.primary, "CREATE ROLE plain LOGIN REPLICATION").unwrap();
    cluster.stop(C);
    let from_a =
        format!("primary_conninfo={} host=localhost", conninfo(cluster.standbys[A].port, "c"));
    cluster.start(C, cluster.standbys[A].port, &[&from_a]);
    cluster.commit(&cluster.primary, &[A, B, C]);
    cluster.primary.process.stop(Signal::INT).unwrap();
    cluster.picks(ANY_1, &[], "a").assert(0, &["is streaming from localhost"]);

    let twin = format!("d={} options=-cDateStyle=German", address(&cluster.standbys[B]));
    cluster.refuses(ANY_1, &[&twin], &["are the same server"]);

    cluster.stop(B);
    cluster.start(B, cluster.primary.port, &["primary_conninfo="]);
    let b = format!("b={} user=plain dbname=postgres", address(&cluster.standbys[B]));
    eventually(&["candidate", "--policy", "b", &b], 3, &["grant it pg_monitor"]);
}

/// Waiting for the ten in turn would take the last of them past the deadline, and with it the
/// others.
#[test]
fn standbys_that_hang_do_not_keep_the_others_from_answering() {
    let mut cluster = Cluster::new();
    cluster.kill_primary();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = silent.local_addr().unwrap().port();
    let hanging = Vec::from_iter((0..10).map(|n| format!("h{n}=host=127.0.0.1 port={port}")));
    let options =
        [vec!["--timeout", "2", "--all-given"], hanging.iter().map(String::as_str).collect()]
            .concat();
    let run = eventually(
        &cluster.arguments("ANY 11 (*)", &options),
        0,
        &["\"h9\" cannot be asked: no answer in time"],
    );
    assert!(["a\n", "b\n", "c\n"].contains(&&*run.stdout));
    ctl(&["status", &format!("host=127.0.0.1 port={port}"), "--timeout", "0.1"])
        .assert(1, &["did not answer"]);
}

#[test]
fn the_example_in_the_manual_names_a_standby() {
    let mut cluster = Cluster::new();
    cluster.primary.process.stop(Signal::INT).unwrap();
    cluster.picks(ANY_2, &[], "a");
    let manual = include_str!("../../../docs/syncrepctl.md");
    let mut step =
        manual.lines().find(|line| line.starts_with("syncrepctl candidate")).unwrap().to_owned();
    for (number, standby) in (1..).zip(&cluster.standbys) {
        step = step.replace(&format!("host=db{number}"), &address(standby));
    }
    assert!(!step.contains("host=db"), "{step}");
    let directory = std::path::Path::new(env!("CARGO_BIN_EXE_syncrepctl")).parent().unwrap();
    let mut shell = std::process::Command::new("/bin/bash");
    let shell = shell.env_clear().env("PATH", directory).args(["-c", &step]);
    assert_eq!(syncrep_lab::output(shell).unwrap(), "a");
}

#[test]
fn a_primary_that_lives_is_found_though_no_standby_is_streaming() {
    let mut cluster = Cluster::new();
    let port = cluster.primary.port;
    for standby in [A, B, C] {
        cluster.stop(standby);
        cluster.start(
            standby,
            port,
            &["primary_slot_name=missing", "wal_retrieve_retry_interval=1h"],
        );
    }
    cluster.refuses(
        ANY_2,
        &[],
        &[&format!("port {port}, which \"a\" follows, is running as a primary")],
    );
    std::fs::write(cluster.lab.path("primary/pg_hba.conf"), "host all all 127.0.0.1/32 reject")
        .unwrap();
    cluster.primary.process.signal(Signal::HUP).unwrap();
    cluster.refuses(ANY_2, &[], &["answers, and may be the primary"]);
    cluster.kill_primary();
    eventually(&cluster.arguments(ANY_2, &[]), 0, &[]);
}

#[test]
fn a_name_is_not_an_identity() {
    let mut cluster = Cluster::new();
    cluster.lab.copy(&cluster.primary, "other").unwrap();
    [B, C].into_iter().for_each(|standby| cluster.stop(standby));
    [B, C].into_iter().for_each(|standby| cluster.start(standby, 0, &["primary_conninfo="]));
    let from_b = format!("primary_conninfo={}", conninfo(cluster.standbys[B].port, "a"));
    let other = cluster.lab.start("other", free_port().unwrap(), &[&from_b]).unwrap();
    cluster
        .lab
        .until_true(&cluster.standbys[B], "SELECT count(*) = 1 FROM pg_stat_replication")
        .unwrap();
    cluster.refuses(ANY_2, &[], &["\"a\" is still streaming"]);

    cluster.kill_primary();
    let swapped = ["candidate", "--policy", "ANY 1 (a, b)", &format!("b={}", address(&other))];
    eventually(&swapped, 3, &["given as \"b\" streams as \"a\""]);
}

#[test]
fn what_cannot_be_proved_is_refused() {
    let mut cluster = Cluster::new();
    cluster.kill_primary();
    cluster.refuses("ANY 1 (*)", &[], &["has *", "--all-given"]);
    eventually(&cluster.arguments("ANY 1 (*)", &["--all-given"]), 0, &[]);
    // It may have confirmed commits as a standby, and died just after it took over.
    cluster.refuses("ANY 1 (a, b, c, p)", &["--primary", "p"], &["without --timeline"]);

    let a = address(&cluster.standbys[A]);
    cluster.stop(A);
    cluster.start(A, 0, &["primary_conninfo="]);
    let quoted = ["candidate", "--policy", "\"pg-1\"", &format!("\"pg-1\"={a}")];
    assert_eq!(eventually(&quoted, 0, &[]).stdout, "pg-1\n");
    ctl(&["candidate", "--policy", "\"pg-1\"", &format!("pg_1={a}")])
        .assert(3, &["is \"pg_1\" meant to be \"pg-1\"?"]);

    cluster.stop(B);
    cluster.stop(C);
    cluster.start(C, 0, &["primary_conninfo=", "synchronous_standby_names=ANY 1 (a, b, c)"]);
    cluster.refuses(ANY_2, &[], &["ANY 1 (a, b, c), the policy in the settings of \"c\""]);
}

#[test]
fn a_standby_that_is_always_in_its_restore_command_is_named() {
    let mut cluster = Cluster::new();
    let manual = include_str!("../../../docs/syncrepctl.md");
    let role = manual.split("```sql\n").nth(1).unwrap().split("```").next().unwrap();
    cluster.lab.sql(&cluster.primary, role).unwrap();
    cluster.commit(&cluster.primary, &[A, B, C]);
    cluster.kill_primary();
    cluster.stop(A);
    // It fails at once until the server is up, and then never ends.
    let restore = "restore_command=while test -e ../slow; do sleep 0.1; done; false";
    cluster.start(A, 0, &["primary_conninfo=", restore]);
    let a = format!("a={} user=syncrepctl dbname=postgres", address(&cluster.standbys[A]));
    eventually(&["candidate", "--policy", "a", &a], 0, &[]);
    std::fs::write(cluster.lab.path("slow"), "").unwrap();
    let is_in_it = "SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'RestoreCommand'";
    cluster.lab.until_true(&cluster.standbys[A], is_in_it).unwrap();
    ctl(&["candidate", "--policy", "a", &a]).assert(0, &[]);
}

#[test]
fn under_zones_it_prefers_one_that_can_commit_and_reads_the_policy_from_the_wal() {
    const ZONES: &str = "ALL (ANY 1 (a1, a2), ANY 1 (b1, b2))";
    let lab = pg_syncrep_lab::lab().unwrap();
    let mut a1 =
        pg_syncrep_lab::primary(&lab, "a1", 1, &pg_syncrep_lab::configuration(ZONES)).unwrap();
    let mut standbys = ["a2", "b1", "b2"].map(|name| standby(&lab, &a1, name));
    let members = standbys.each_ref().map(|it| format!("{}={}", it.name, address(it)));
    let start = ["candidate", "--policy", ZONES, "--primary=a1", "--timeline=1"];
    let arguments = [&start[..], &members.each_ref().map(String::as_str)].concat();
    let all_stream = "SELECT count(*) = 3 FROM syncrep.standbys WHERE voting";
    lab.until_true(&a1, all_stream).unwrap();
    a1.process.stop(Signal::INT).unwrap();
    assert_eq!(eventually(&arguments, 0, &[]).stdout, "b1\n");

    a1 = lab.start("a1", a1.port, &[]).unwrap();
    lab.sql(&a1, "ALTER SYSTEM SET syncrep.policy = 'ANY 1 (a2, b1, b2)'").unwrap();
    lab.sql(&a1, "SELECT pg_reload_conf()").unwrap();
    for standby in &standbys {
        lab.until_true(standby, "SELECT current_setting('syncrep.policy_record') LIKE '%a2, b1%'")
            .unwrap();
    }
    a1.process.stop(Signal::QUIT).unwrap();
    standbys[0].process.stop(Signal::QUIT).unwrap();
    eventually(&arguments, 3, &["ANY 1 (a2, b1, b2), the policy in the WAL of"]);
}

#[test]
fn a_standby_that_is_ahead_may_have_a_policy_in_the_wal_that_it_has_not_replayed() {
    let lab = pg_syncrep_lab::lab().unwrap();
    let mut primary =
        pg_syncrep_lab::primary(&lab, "p", 1, &pg_syncrep_lab::configuration(ANY_2)).unwrap();
    let [mut a, mut b, c] = ["a", "b", "c"].map(|name| standby(&lab, &primary, name));
    lab.until_true(&primary, "SELECT count(*) = 3 FROM syncrep.standbys WHERE voting").unwrap();
    lab.sql(&c, "SELECT pg_wal_replay_pause()").unwrap();
    for standby in [&mut a, &mut b] {
        standby.process.stop(Signal::INT).unwrap();
        *standby = lab.start(&standby.name, standby.port, &[]).unwrap();
    }
    lab.sql(&primary, &format!("ALTER SYSTEM SET syncrep.policy = '{ANY_1}'")).unwrap();
    lab.sql(&primary, "SELECT pg_reload_conf()").unwrap();
    lab.until_true(&primary, "SELECT problem IS NULL AND policy LIKE 'ANY 1%' FROM syncrep.status")
        .unwrap();
    lab.sql(&primary, "CREATE TABLE t ()").unwrap();
    primary.process.stop(Signal::QUIT).unwrap();

    let members = [&a, &b, &c].map(|it| format!("{}={}", it.name, address(it)));
    let arguments =
        [&["candidate", "--policy", ANY_2], &members.each_ref().map(String::as_str)[..]].concat();
    ctl(&arguments).assert(3, &["\"c\" has WAL left to replay"]);
    lab.sql(&c, "SELECT pg_wal_replay_resume()").unwrap();
    assert_eq!(eventually(&arguments, 0, &[]).stdout, "c\n");
}
