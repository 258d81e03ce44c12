//! Nothing but the policy ends a commit's wait.

use pg_syncrep_lab::configuration;
use syncrep_lab::{Signal, Wire};

use crate::rig::{Rig, signal, until_signals_are_taken};

pub const INSERT: &str = "INSERT INTO t VALUES (1)";

pub fn rig() -> Rig {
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
