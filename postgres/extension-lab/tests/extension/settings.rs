//! The configuration: good, bad, missing, and at odds with PostgreSQL's own.

use pg_syncrep_lab::{configuration, configure, initialise, lab};
use syncrep_lab::Signal;

use crate::rig::Rig;

const STATUS: &str = "SELECT enforced, established FROM syncrep.status";

#[test]
fn a_bad_policy_is_refused_and_leaves_the_old_one() {
    let rig = Rig::new("a");
    let ours = "ANY 1 (a,".parse::<syncrep::Policy>().unwrap_err().to_string();
    rig.assert_fails("ALTER SYSTEM SET syncrep.policy = 'ANY 1 (a,'", &ours);
    rig.assert_fails("ALTER SYSTEM SET syncrep.non_voting = 'ANY 1 (a)'", "names with commas");
    rig.assert_fails("ALTER SYSTEM SET syncrep.non_voting = '*'", "no *");
    rig.assert_fails("ALTER SYSTEM SET syncrep.polcy = 'a'", "syncrep.polcy");
    rig.assert_fails("SET syncrep.policy = 'b'", "cannot be changed now");
    let long = format!("ALTER SYSTEM SET syncrep.policy = '{}'", "a".repeat(300_000));
    rig.assert_fails(&long, "limit");

    let (mut commit, _b) = (rig.commit(), rig.standby_at("b", rig.wal_end()));
    let version: u64 = rig.sql("SELECT policy_version FROM syncrep.status").parse().unwrap();
    configure(&rig.lab, "primary", "syncrep.policy = 'ANY 1 (b,'\nsyncrep.non_voting = z").unwrap();
    rig.sql("SELECT pg_reload_conf()");
    rig.until_sql(
        "SELECT policy_version, policy FROM syncrep.status",
        &format!("{}|FIRST 1 (a)", version + 1),
    );
    rig.until_logged(&ours);
    assert_eq!(rig.waiting(), 1);
    let _a = rig.standby_at("a", rig.wal_end());
    assert!(commit.is_acknowledged());
}

#[test]
fn with_the_placeholder_commits_wait_under_a_missing_or_empty_policy() {
    let preload = "shared_preload_libraries = pg_syncrep\nsynchronous_standby_names = pg_syncrep";
    for line in ["", "syncrep.policy = ''"] {
        let rig = Rig::with(&format!("{preload}\n{line}"));
        rig.until_logged("syncrep.policy is empty, so commits wait");
        let (mut commit, _a) = (rig.commit(), rig.standby_at("a", rig.wal_end()));
        assert!(rig.why_waiting().contains("syncrep.policy is empty"));
        rig.set_policy("a");
        assert!(commit.is_acknowledged());

        rig.sql("ALTER SYSTEM RESET syncrep.policy");
        rig.sql("SELECT pg_reload_conf()");
        rig.until_in_force("");
        let (_commit, _a) = (rig.commit(), rig.standby_at("a", rig.wal_end()));
        assert_eq!(rig.waiting(), 1);
    }
}

#[test]
fn a_server_does_not_start_with_a_bad_or_misspelt_setting() {
    let lab = lab().unwrap();
    initialise(&lab, "primary", 1, &configuration("a")).unwrap();
    for (setting, cause) in [
        ("syncrep.non_voting=a-1", "invalid value for parameter \"syncrep.non_voting\""),
        ("syncrep.policy=a,", "invalid value for parameter \"syncrep.policy\""),
        ("syncrep.nonvoting=a", "\"syncrep.nonvoting\" is neither"),
        ("pg_syncrep.policy=a", "\"pg_syncrep.policy\" is neither"),
    ] {
        let mut postgres = lab.program("postgres");
        postgres.args(["-D", "primary", "-h", "", "-k", "", "-c", setting]);
        let mut server = lab.spawn("primary", &mut postgres).unwrap();
        assert!(!server.exit().unwrap().success());
        assert!(server.log().contains(&format!("FATAL:  {cause}")), "{}", server.log());
    }
}

#[test]
fn a_setting_on_the_command_line_outlasts_a_reload() {
    let mut rig = Rig::new("a");
    rig.primary.process.stop(Signal::INT).unwrap();
    rig.primary = rig.lab.start("primary", rig.primary.port, &["syncrep.policy=b"]).unwrap();
    rig.reconnect();
    rig.set("syncrep.non_voting", "x");
    rig.until_sql("SHOW syncrep.non_voting", "x");
    assert_eq!(rig.sql("SHOW syncrep.policy"), "b");
}

#[test]
fn a_list_or_a_policy_in_double_quotes_is_named() {
    let rig = Rig::new("\"ANY 1 (a)\"");
    rig.set("syncrep.non_voting", "\"pg1, x\"");
    rig.until_logged("syncrep.non_voting: \"pg1, x\" is one name");
    assert_eq!(rig.sql("SELECT syncrep.lint()").matches("is one name").count(), 2);
}

#[test]
fn it_says_when_the_server_makes_no_commit_wait() {
    for (line, cause) in [
        ("synchronous_commit = local", "synchronous_commit is local"),
        ("max_wal_senders = 0", "max_wal_senders is 0"),
    ] {
        let rig = Rig::with(&(configuration("a") + line));
        rig.until_logged(cause);
        let status = format!("SELECT enforced, problem LIKE '%{cause}%' FROM syncrep.status");
        assert_eq!(rig.sql(&status), "f|t");
    }
}

#[test]
fn a_non_voter_confirms_nothing_even_in_the_reload_that_lists_it() {
    let rig = Rig::new("a");
    let (mut commit, _archiver) = (rig.commit(), rig.standby_at("Archive-1", rig.wal_end()));
    let policy = "ANY 1 (a, \"archive-1\")";
    rig.try_set(&[("syncrep.policy", policy), ("syncrep.non_voting", "x, \"ARCHIVE-1\"")]).unwrap();
    rig.until_in_force(policy);
    assert!(rig.why_waiting().ends_with("Archive-1 is non-voting"));
    assert_eq!(rig.sql("SELECT voting, sync_state FROM syncrep.standbys"), "f|async");
    assert_eq!(rig.waiting(), 1);
    rig.set("syncrep.non_voting", "");
    assert!(commit.is_acknowledged());
}

/// A sender that is stopped cannot reload, or decide. Neither is needed of it.
#[test]
fn a_new_policy_is_in_force_for_senders_that_have_not_reloaded() {
    let rig = Rig::new("a");
    let (mut commit, b) = (rig.commit(), rig.standby_at("b", rig.wal_end()));
    let sender = rig.pid_of(&b);
    crate::rig::freeze(&sender);
    rig.set_policy("b");
    let is_acknowledged = commit.is_acknowledged();
    crate::rig::signal(&sender, Signal::CONT);
    assert!(is_acknowledged);
}

#[test]
fn postgresqls_own_rule_is_not_weakened_and_the_log_says_who_decides() {
    let rig = Rig::new("a");
    let mut a = rig.standby_at("a", rig.wal_end());
    rig.set("synchronous_standby_names", "ANY 2 (a, b)");
    rig.until_logged("synchronous_standby_names names other standbys");
    let mut commit = rig.commit();
    a.reply_to_postgres([rig.wal_end(); 3]);
    assert_eq!((rig.waiting(), &*rig.sql(STATUS)), (1, "f|f"));
    assert!(rig.why_waiting().contains("names other standbys"));

    rig.set("synchronous_standby_names", "ANY 1 (\"PG_syncrep\")");
    assert!(commit.is_acknowledged());
    crate::until("it is established", || {
        a.reply_to_postgres([rig.wal_end(); 3]);
        rig.sql(STATUS) == "t|t"
    });

    let (mut commit, version) =
        (rig.commit(), rig.sql("SELECT policy_version FROM syncrep.status"));
    rig.set("synchronous_standby_names", "");
    rig.until_sql(
        &format!("SELECT policy_version > {version} AND enforced FROM syncrep.status"),
        "t",
    );
    assert_eq!((rig.waiting(), &*rig.sql("SHOW synchronous_standby_names")), (1, ""));
    a.reply_to_postgres([rig.wal_end(); 3]);
    assert!(commit.is_acknowledged());
}

#[test]
fn it_is_not_enforced_until_the_senders_have_reloaded() {
    let rig = Rig::with(&(configuration("a") + "synchronous_standby_names = b"));
    let b = rig.standby("b");
    let sender = rig.pid_of(&b);
    crate::rig::freeze(&sender);
    rig.set("synchronous_standby_names", "");
    let status = "SELECT enforced, problem LIKE 'some processes%' FROM syncrep.status";
    rig.until_sql(status, "f|t");
    crate::rig::signal(&sender, Signal::CONT);
    rig.until_sql("SELECT enforced FROM syncrep.status", "t");
}

#[test]
fn a_reload_is_not_missed_by_a_worker_that_is_just_starting() {
    let mut rig = Rig::new("a");
    rig.primary.process.stop(Signal::INT).unwrap();
    // The delay comes before the worker has a handler. The reload takes it away for our session.
    configure(&rig.lab, "primary", "post_auth_delay = 2").unwrap();
    rig.primary = rig.lab.start("primary", rig.primary.port, &[]).unwrap();
    configure(&rig.lab, "primary", "post_auth_delay = 0\nsyncrep.policy = b").unwrap();
    rig.primary.process.signal(Signal::HUP).unwrap();
    rig.reconnect();
    rig.until_in_force("b");
}

#[test]
fn without_its_worker_or_its_module_commits_wait_and_sql_says_why() {
    let rig = Rig::with(&(configuration("a") + "max_worker_processes = 0"));
    rig.has_worker.set(false);
    let (_commit, mut a) = (rig.commit(), rig.replication_client("a").0);
    rig.stream(&mut a, &syncrep::Lsn::new(rig.wal_end()).to_string());
    a.reply_to_postgres([rig.wal_end(); 3]);
    assert!(rig.waiting() == 1 && rig.why_waiting().contains("max_worker_processes"));

    let rig = Rig::with("");
    rig.assert_fails("TABLE syncrep.status", "add it to shared_preload_libraries");
}

#[test]
fn a_non_voter_whose_name_postgresql_would_rewrite_is_matched_or_refused() {
    let (rig, long) = (Rig::new("*"), "x".repeat(70));
    rig.assert_fails("ALTER SYSTEM SET syncrep.non_voting = 'archivé'", "pg_stat_replication");
    rig.set("syncrep.non_voting", &long);
    let _archiver = rig.standby(&long);
    rig.until_sql("SELECT voting FROM syncrep.standbys", "f");
}

#[test]
fn a_new_policy_does_not_come_into_force_without_its_non_voters() {
    let rig = Rig::new("a");
    let (mut commit, _cdc) = (rig.commit(), rig.standby_at("cdc-1", rig.wal_end()));
    let status = "SELECT policy, problem LIKE '%earlier values%' FROM syncrep.status";
    let file = rig.lab.path("primary/postgresql.conf");
    let good = std::fs::read_to_string(&file).unwrap() + "syncrep.policy = '*'\n";
    std::fs::write(&file, good.clone() + "syncrep.non_voting = 'cdc-1'").unwrap();
    rig.sql("SELECT pg_reload_conf()");
    rig.until_sql(status, "FIRST 1 (a)|t");

    // A new worker inherits the half that the postmaster took.
    let version = rig.sql("SELECT policy_version FROM syncrep.status");
    crate::rig::signal(&rig.worker(), Signal::TERM);
    rig.until_sql(&format!("SELECT policy_version > {version} FROM syncrep.status"), "t");
    assert_eq!((&*rig.sql(status), rig.waiting()), ("FIRST 1 (a)|t", 1));

    std::fs::write(&file, good).unwrap();
    rig.sql("SELECT pg_reload_conf()");
    assert!(commit.is_acknowledged());
    assert_eq!(rig.sql(status), "FIRST 1 (*)|");
}

#[test]
fn commits_that_slipped_past_a_slow_worker_are_not_called_established() {
    let rig = Rig::new("a");
    let mut a = rig.standby("a");
    crate::until("it is established", || {
        a.reply_to_postgres([rig.wal_end(); 3]);
        rig.sql(STATUS) == "t|t"
    });
    let (worker, version) = (rig.worker(), rig.sql("SELECT policy_version FROM syncrep.status"));
    crate::rig::freeze(&worker);
    rig.has_worker.set(false);
    let mut commit = rig.commit();
    rig.set("synchronous_standby_names", "b");
    rig.until_sql("SHOW synchronous_standby_names", "b");
    let _b = rig.standby_at("b", rig.wal_end());
    let (is_acknowledged, meanwhile) = (commit.is_acknowledged(), rig.sql(STATUS));
    rig.set("synchronous_standby_names", "");
    crate::rig::signal(&worker, Signal::CONT);
    assert_eq!((is_acknowledged, &*meanwhile), (true, "f|f"));
    rig.until_sql(&format!("{STATUS} WHERE policy_version > {version}"), "t|f");
}

#[test]
fn a_bad_policy_does_not_replace_postgresqls_own_rule_with_none() {
    let rig = Rig::with(&(configuration("") + "synchronous_standby_names = a"));
    let mut commit = rig.commit();
    configure(&rig.lab, "primary", "synchronous_standby_names = ''\nsyncrep.policy = 'ANY 1 (a'")
        .unwrap();
    rig.sql("SELECT pg_reload_conf()");
    rig.until_sql("SELECT problem LIKE '%earlier values%' FROM syncrep.status", "t");
    assert_eq!(rig.waiting(), 1);
    rig.set_policy("a");
    let _a = rig.standby_at("a", rig.wal_end());
    assert!(commit.is_acknowledged());
}
