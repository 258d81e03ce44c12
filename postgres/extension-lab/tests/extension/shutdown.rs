//! A fast shutdown ends every wait and lets no commit out. A smart one ends none.

use std::time::SystemTime;

use pg_syncrep_lab::configuration;
use syncrep::sender::{SenderMessage, StandbyMessage};
use syncrep::{Lsn, Positions};
use syncrep_lab::{Signal, Wire};

use crate::commits::{INSERT, rig};
use crate::rig::{Rig, freeze, signal, until_signals_are_taken};

/// It runs SQL, but the postmaster takes it for a WAL sender.
fn replication_session(rig: &Rig) -> Wire {
    Wire::log_in(rig.primary.port, &[("replication", "database")]).0
}

#[track_caller]
fn assert_hears_of_no_success(mut client: Wire) {
    let tags = Vec::from_iter(std::iter::from_fn(|| client.read().map(|it| it.0)));
    assert!(!tags.contains(&b'C') && !tags.contains(&b'Z'), "{tags:?}");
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
    clients.into_iter().for_each(assert_hears_of_no_success);
}

/// The kernel keeps one pending SIGTERM, and names its first sender.
#[test]
fn it_ends_when_its_signal_merges_with_a_termination() {
    let mut rig = rig();
    let client = rig.commit();
    let (pid, worker) = (rig.pid_of(&client), rig.worker());
    freeze(&pid);
    rig.sql(&format!("SELECT pg_terminate_backend({pid})"));
    rig.primary.process.signal(Signal::INT).unwrap();
    rig.until_logged(&format!("(PID {worker}) exited"));
    signal(&pid, Signal::CONT);
    assert!(rig.primary.process.exit().unwrap().success());
    assert_hears_of_no_success(client);
}

#[test]
fn it_ends_when_the_worker_is_the_last_to_hear_of_it() {
    let mut rig = rig();
    let client = rig.commit();
    let (pid, worker) = (rig.pid_of(&client), rig.worker());
    freeze(&worker);
    rig.primary.process.signal(Signal::INT).unwrap();
    // The postmaster logs this once it has signalled them all.
    rig.until_logged("\"logical replication launcher\" (PID");
    until_signals_are_taken(&pid);
    signal(&worker, Signal::CONT);
    assert!(rig.primary.process.exit().unwrap().success());
    assert_hears_of_no_success(client);
}

#[test]
fn it_ends_without_a_worker() {
    let mut rig = Rig::with(&(configuration("a") + "max_worker_processes = 0"));
    let client = rig.commit();
    assert!(rig.primary.process.stop(Signal::INT).unwrap().success());
    assert_hears_of_no_success(client);
}

#[test]
fn it_ends_when_only_a_replication_session_waits() {
    let mut rig = rig();
    let mut client = replication_session(&rig);
    client.send(b"Q", format!("{INSERT}\0").as_bytes());
    crate::until("it waits", || rig.waiting() == 1);
    assert!(rig.primary.process.stop(Signal::INT).unwrap().success());
    assert_hears_of_no_success(client);
}

#[test]
fn a_physical_stream_on_a_connection_to_a_database_is_left_to_finish() {
    let mut rig = rig();
    let mut standby = replication_session(&rig);
    rig.stream(&mut standby, &Lsn::new(rig.wal_end()).to_string());
    rig.primary.process.signal(Signal::INT).unwrap();
    // The sender ends the stream once its standby has answered for all the WAL.
    let last = loop {
        let (tag, body) = standby.read().unwrap();
        match (tag, SenderMessage::decode(&body)) {
            (b'd', Ok(SenderMessage::Keepalive { position, .. })) => {
                let (positions, time) = (Positions::all(position), SystemTime::now().into());
                let mut reply = Vec::new();
                StandbyMessage::Reply { positions, time, reply_requested: false }
                    .encode(&mut reply);
                let _ = standby.try_send(b"d", &reply);
            }
            (b'd', _) => {}
            _ => break String::from_utf8_lossy(&body).into_owned(),
        }
    };
    assert_eq!(last, "COPY 0\0");
}

#[test]
fn a_termination_during_a_smart_shutdown_ends_no_wait_and_no_other_session() {
    let mut rig = rig();
    let client = rig.begin("on", INSERT);
    let pid = rig.pid_of(&client);
    rig.begin_smart_shutdown();
    rig.sql(&format!("SELECT pg_terminate_backend({pid})"));
    until_signals_are_taken(&pid);
    assert_eq!((rig.waiting(), &*rig.sql("SELECT count(*) FROM t")), (1, "0"));
    assert!(rig.primary.process.stop(Signal::INT).unwrap().success());
    assert_hears_of_no_success(client);
}

#[test]
fn a_smart_shutdown_lets_a_session_go_on_when_another_drops_its_temporary_table() {
    let mut rig = rig();
    let [mut leaving, mut staying] = [(); 2].map(|()| Wire::log_in(rig.primary.port, &[]).0);
    leaving.query("BEGIN; SET LOCAL synchronous_commit = local; CREATE TEMP TABLE u (); COMMIT");
    let pid = rig.pid_of(&leaving);
    rig.begin_smart_shutdown();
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

/// The postmaster comes to WAL senders only once the sessions have gone.
#[test]
fn a_wait_that_is_given_up_shows_its_row_to_no_replication_session() {
    let mut rig = rig();
    rig.sql(INSERT);
    let mut reader = replication_session(&rig);
    let _writer = rig.begin("on", "UPDATE t SET id = 777");
    reader.send(b"Q", b"BEGIN; SELECT id FROM t FOR SHARE\0");
    rig.until_sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'", "1");
    assert!(rig.primary.process.stop(Signal::INT).unwrap().success());
    assert!(!reader.answer().contains("D:"));
}

/// A session that wakes late finds its lock granted, and does not look for the postmaster.
#[test]
fn a_wait_that_ends_with_the_postmaster_shows_its_row_to_no_session() {
    let mut rig = rig();
    rig.sql(INSERT);
    let (mut reader, _) = Wire::log_in(rig.primary.port, &[]);
    let (pid, writer) = (rig.pid_of(&reader), rig.begin("on", "UPDATE t SET id = 777"));
    reader.send(b"Q", b"BEGIN; SELECT id FROM t FOR SHARE\0");
    rig.until_sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'", "1");
    freeze(&pid);
    rig.primary.process.stop(Signal::KILL).unwrap();
    assert_hears_of_no_success(writer);
    signal(&pid, Signal::CONT);
    assert!(!reader.answer().contains("D:"));
}

/// Starts one query, which asks again and again whether the prepared transaction has committed, and gives a row
/// if so. Each time, it first takes a lock that shows it has begun, and evaluates `detour`.
fn poll_for_the_commit(rig: &Rig, detour: &str) -> Wire {
    let id = rig.sql("SELECT transaction FROM pg_prepared_xacts");
    let (mut reader, _) = Wire::log_in(rig.primary.port, &[("options", "-c jit=off")]);
    let pid = rig.pid_of(&reader);
    let polls = format!(
        "SELECT FROM (SELECT generate_series(0, 1e18::int8)) AS polls (n) \
         WHERE CASE WHEN NOT pg_try_advisory_lock(1) OR ({detour}) IS NULL THEN false \
         ELSE pg_xact_status('{id}') = 'committed' END LIMIT 1\0"
    );
    reader.send(b"Q", polls.as_bytes());
    rig.until_sql("SELECT pid FROM pg_locks WHERE locktype = 'advisory'", &pid);
    reader
}

/// The hash checks for no interrupt, so the reader looks after its signal has come, as a preempted one would.
#[test]
fn a_wait_that_is_given_up_shows_nothing_to_a_query_that_is_slow_to_end() {
    let mut rig = rig();
    rig.sql(&format!("BEGIN; {INSERT}; PREPARE TRANSACTION 'p'"));
    let _writer = rig.begin("on", "COMMIT PREPARED 'p'");
    let mut reader = poll_for_the_commit(&rig, "md5(repeat('0123456789', 10000000) || n)");
    assert!(rig.primary.process.stop(Signal::INT).unwrap().success());
    let answer = reader.answer();
    assert!(!answer.contains("D:"), "{answer}");
    // If its row was dropped, nothing follows the description of its columns. Otherwise it is told why it ends.
    assert!(answer == "T:\0\0 " || answer.contains("57P01"), "{answer:?}");
}

/// A commit shows before it removes the files of the tables that it has dropped, which gives a reader time.
#[test]
fn a_wait_that_ends_with_the_postmaster_shows_nothing_to_a_query_that_is_running() {
    let mut rig = rig();
    let tables = Vec::from_iter((0..500).map(|number| format!("u{number}")));
    rig.sql(&String::from_iter(tables.iter().map(|table| format!("CREATE TABLE {table} ();"))));
    rig.sql(&format!("BEGIN; DROP TABLE {}; PREPARE TRANSACTION 'p'", tables.join(", ")));
    let _writer = rig.begin("on", "COMMIT PREPARED 'p'");
    let mut reader = poll_for_the_commit(&rig, "n");
    rig.primary.process.stop(Signal::KILL).unwrap();
    let answer = reader.answer();
    assert!(!answer.contains("D:"), "{answer}");
}

/// No new postmaster starts while a child of the old one is left.
#[test]
fn a_busy_session_ends_with_the_postmaster() {
    let mut rig = rig();
    let (mut busy, _) = Wire::log_in(rig.primary.port, &[("statement_timeout", "20s")]);
    let pid = rig.pid_of(&busy);
    busy.send(b"Q", b"DO $$ BEGIN LOOP PERFORM pg_try_advisory_lock(1); END LOOP; END $$\0");
    rig.until_sql("SELECT pid FROM pg_locks WHERE locktype = 'advisory'", &pid);
    rig.primary.process.stop(Signal::KILL).unwrap();
    let answer = busy.answer();
    assert!(answer.contains("57P01"), "{answer}");
}

/// An error in answer to a commit would say that it had failed.
#[test]
fn a_confirmed_commit_gets_no_error_when_another_is_given_up() {
    let mut rig = rig();
    let mut a = rig.standby("a");
    let mut confirmed = rig.begin("on", INSERT);
    let pid = rig.pid_of(&confirmed);
    freeze(&pid);
    a.reply_to_postgres([rig.wal_end(); 3]);
    crate::until("it is released", || rig.waiting() == 0);
    let given_up = rig.commit();
    rig.primary.process.signal(Signal::INT).unwrap();
    assert_hears_of_no_success(given_up);
    signal(&pid, Signal::CONT);
    assert_eq!(confirmed.answer(), "");
}

/// It was streaming when the sessions were told to end.
#[test]
fn a_session_whose_answer_is_dropped_ends() {
    let mut rig = rig();
    let mut standby = replication_session(&rig);
    rig.stream(&mut standby, &Lsn::new(rig.wal_end()).to_string());
    let given_up = rig.commit();
    // Until this has gone, the postmaster does not come to the WAL senders.
    let last = rig.sql("SELECT pg_backend_pid()");
    freeze(&last);
    rig.primary.process.signal(Signal::INT).unwrap();
    assert_hears_of_no_success(given_up);
    standby.send(b"c", b"");
    let tags = std::iter::from_fn(|| standby.read().map(|it| it.0));
    let tags = Vec::from_iter(tags.filter(|&tag| tag != b'd'));
    signal(&last, Signal::CONT);
    assert_eq!(tags, b"c");
}
