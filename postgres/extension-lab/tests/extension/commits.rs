//! Nothing but the policy ends a commit's wait.

use pg_syncrep_lab::configuration;
use syncrep_lab::{Signal, Wire};

use crate::rig::{Rig, signal, until_signals_are_taken};

const INSERT: &str = "INSERT INTO t VALUES (1)";

fn rig() -> Rig {
    let rig = Rig::with(&(configuration("a") + "max_prepared_transactions = 4"));
    rig.until_in_force("a");
    rig.sql("CREATE TABLE t (id int)");
    rig.let_readers_in("a");
    rig
}

#[test]
fn no_signal_shows_a_commit_or_answers_its_client() {
    let rig = rig();
    let mut a = rig.standby("a");
    let procedure = format!("DO $$ BEGIN {INSERT}; COMMIT; END $$");
    let prepare = format!("BEGIN; {INSERT}; PREPARE TRANSACTION 'p'");
    for function in ["pg_cancel_backend", "pg_terminate_backend"] {
        for sql in [INSERT, &procedure, &prepare, "COMMIT PREPARED 'p'"] {
            let before = rig.sql("SELECT count(*) FROM t");
            let mut client = rig.begin("on", sql);
            let pid = rig.pid_of(&client);
            rig.sql(&format!("SELECT {function}({pid})"));
            until_signals_are_taken(&pid);
            let now = (rig.waiting(), rig.sql("SELECT count(*) FROM t"));
            assert_eq!(now, (1, before.clone()), "{function}, {sql}");

            a.reply_to_postgres([rig.wal_end(); 3]);
            let answer = client.answer();
            assert!(!answer.contains("WARNING"), "{answer}");
            if function == "pg_terminate_backend" {
                assert!((answer + &client.answer()).contains("57P01"), "{sql}");
            } else if sql != procedure {
                assert!(!answer.contains("ERROR") && !client.query("SELECT 1").contains("ERROR"));
            }
            assert_eq!(rig.sql("SELECT count(*) FROM t") == before, sql == prepare);
        }
    }
}

#[test]
fn a_timeout_or_a_cancel_stops_a_procedure_once_its_commit_is_confirmed() {
    let rig = rig();
    let mut a = rig.standby("a");
    let (mut client, _) = Wire::log_in(rig.primary.port, &[("log_min_messages", "error")]);
    let pid = rig.pid_of(&client);
    client.send(b"Q", format!("DO $$ BEGIN LOOP {INSERT}; COMMIT; END LOOP; END $$\0").as_bytes());
    crate::until("it waits", || rig.waiting() == 1);
    // A timeout is this same signal, which the backend sends to itself.
    signal(&pid, Signal::INT);
    until_signals_are_taken(&pid);
    assert_eq!(rig.sql("SELECT count(*) FROM t"), "0");
    a.reply_to_postgres([rig.wal_end(); 3]);
    assert!(client.answer().contains("canceling statement"));
    assert_eq!(rig.sql("SELECT count(*) FROM t"), "1");
}

#[test]
fn a_lost_connection_shows_nothing() {
    let rig = rig();
    rig.set("client_connection_check_interval", "1ms");
    let client = rig.begin("on", INSERT);
    let pid = rig.pid_of(&client);
    drop(client);
    signal(&pid, Signal::ALARM);
    until_signals_are_taken(&pid);
    assert_eq!((rig.waiting(), &*rig.sql("SELECT count(*) FROM t")), (1, "0"));
    let _a = rig.standby_at("a", rig.wal_end());
    rig.until_sql("SELECT count(*) FROM t", "1");
}

#[test]
fn a_session_can_be_cancelled_again_after_a_commit_that_has_failed() {
    let rig = rig();
    let (mut client, _) = Wire::log_in(rig.primary.port, &[]);
    assert!(client.query("COMMIT PREPARED 'none'").contains("does not exist"));
    client.query("BEGIN; SAVEPOINT s; COMMIT PREPARED 'none'");
    client.query("ROLLBACK TO s");
    let answer = client.query("SELECT pg_cancel_backend(pg_backend_pid()), pg_sleep(3600)");
    assert!(answer.contains("canceling statement"), "{answer}");
}

#[test]
fn a_shutdown_with_no_quorum_ends_and_tells_nobody_of_success() {
    let mut rig = rig();
    rig.sql(&format!("BEGIN; {INSERT}; PREPARE TRANSACTION 'p'"));
    let (mut with_temporary, _) = Wire::log_in(rig.primary.port, &[]);
    with_temporary
        .query("BEGIN; SET LOCAL synchronous_commit = local; CREATE TEMP TABLE u (); COMMIT");
    let clients = [INSERT, INSERT, "COMMIT PREPARED 'p'"].map(|sql| rig.begin("on", sql));
    rig.sql(&format!("SELECT pg_terminate_backend({})", rig.pid_of(&clients[0])));
    assert!(rig.primary.process.stop(Signal::INT).unwrap().success());
    for mut client in clients {
        let tags = Vec::from_iter(std::iter::from_fn(|| client.read().map(|it| it.0)));
        assert!(!tags.contains(&b'C') && !tags.contains(&b'Z'), "{tags:?}");
    }
}

#[test]
fn relaxing_or_emptying_the_policy_is_the_way_out() {
    let rig = rig();
    let (mut commit, _b) = (rig.commit(), rig.standby_at("b", rig.wal_end()));
    rig.set_policy("b");
    assert!(commit.is_acknowledged());
    let mut commit = rig.commit();
    rig.set("syncrep.policy", "");
    assert!(commit.is_acknowledged());
    rig.lab.sql(&rig.primary, INSERT).unwrap();
    assert_eq!(rig.sql("SELECT enforced FROM syncrep.status"), "f");
    rig.set_policy("a");
    let _waits = rig.commit();
}

#[test]
fn under_postgresqls_own_rule_a_cancel_means_what_it_does_there() {
    let rig = Rig::with(&(configuration("") + "synchronous_standby_names = a"));
    rig.until_logged("names other standbys");
    let mut client = rig.commit();
    signal(&rig.pid_of(&client), Signal::INT);
    assert!(client.answer().contains("might not have been replicated"));
}

#[test]
fn a_smart_shutdown_lets_a_session_go_on_when_another_drops_its_temporary_table() {
    let mut rig = rig();
    let [mut leaving, mut staying] = [(); 2].map(|()| Wire::log_in(rig.primary.port, &[]).0);
    leaving.query("BEGIN; SET LOCAL synchronous_commit = local; CREATE TEMP TABLE u (); COMMIT");
    let pid = rig.pid_of(&leaving);
    rig.primary.process.signal(Signal::TERM).unwrap();
    rig.until_logged("smart shutdown");
    drop(leaving);
    rig.until_sql(&format!("SELECT count(*) FROM pg_stat_activity WHERE pid = {pid}"), "0");
    assert!(!staying.query("TABLE t").contains("FATAL"));
}

/// The postmaster signals its children one after another, and the idle ones come between these two.
#[test]
fn a_wait_that_is_given_up_shows_its_row_to_no_session_that_waits_for_its_lock() {
    let mut rig = rig();
    rig.sql(INSERT);
    let (mut reader, _) = Wire::log_in(rig.primary.port, &[]);
    let _idle = Vec::from_iter((0..80).map(|_| Wire::log_in(rig.primary.port, &[])));
    let _writer = rig.begin("on", "UPDATE t SET id = 777");
    reader.send(b"Q", b"BEGIN; SELECT id FROM t FOR SHARE\0");
    rig.until_sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'", "1");
    assert!(rig.primary.process.stop(Signal::INT).unwrap().success());
    assert!(!reader.answer().contains("D:"));
}
