//! What recovery has made visible is read only once it is confirmed.

use syncrep_lab::{Signal, Wire, conninfo, output};

use crate::rig::Rig;

const CANNOT_CONNECT_NOW: &str = "57P03";

fn rig() -> Rig {
    let rig = Rig::new("a");
    rig.sql(
        "CREATE TABLE t (id int); CREATE VIEW v AS TABLE t; GRANT SELECT ON t, v TO PUBLIC;
         CREATE ROLE app LOGIN; CREATE ROLE monitor LOGIN IN ROLE pg_monitor;
         CREATE ROLE replicator LOGIN REPLICATION; CREATE ROLE rewinder LOGIN;
         GRANT EXECUTE ON FUNCTION pg_read_binary_file(text) TO rewinder",
    );
    rig.let_readers_in("a");
    rig
}

fn log_in(port: u16, user: &str) -> (Wire, String) {
    Wire::log_in(port, &[("user", user), ("database", "postgres")])
}

#[track_caller]
fn assert_closed(rig: &Rig) {
    let refusal = log_in(rig.primary.port, "app").1;
    assert!(refusal.contains("FATAL") && refusal.contains(CANNOT_CONNECT_NOW), "{refusal}");
    for user in ["postgres", "monitor", "replicator", "rewinder"] {
        let mut client = log_in(rig.primary.port, user).0;
        let answer =
            client.query("SELECT problem, pg_is_in_recovery() FROM syncrep.status, pg_class");
        assert!(
            answer.contains("not yet accepting reads") && !answer.contains("ERROR"),
            "{answer}"
        );
        let functions = ["SELECT pg_xact_status('3')", "SELECT lo_get(1)"];
        for sql in ["TABLE t", "TABLE v", "COPY t TO STDOUT", "DO $$ BEGIN PERFORM FROM t; END $$"]
            .iter()
            .chain(&functions)
        {
            assert!(client.query(sql).contains(CANNOT_CONNECT_NOW), "{user}: {sql}");
        }
    }
}

#[track_caller]
fn assert_open(rig: &Rig) {
    let answer = log_in(rig.primary.port, "app").0.query("SELECT 'row ' || count(*) FROM t");
    assert!(answer.contains("row 1"), "{answer}");
}

#[test]
fn after_a_crash_nobody_reads_a_commit_that_was_waiting() {
    let rig = rig();
    let before = rig.wal_end();
    let _commit = rig.begin("on", "INSERT INTO t VALUES (1)");
    rig.crash();
    assert_closed(&rig);
    let mut a = rig.standby_at("a", before);
    assert_closed(&rig);
    // An operator can still look, by saying that the policy does not matter.
    assert_eq!(rig.sql("TABLE t"), "1");
    a.reply_to_postgres([rig.wal_end(); 3]);
    assert_open(&rig);

    rig.disconnect(a);
    rig.write_wal(100);
    assert_open(&rig);
}

#[test]
fn after_a_restart_a_real_standby_or_an_empty_policy_lets_readers_in() {
    let mut rig = rig();
    let mut a = rig.real_standby("a", &[]);
    a.process.stop(Signal::INT).unwrap();
    let _commit = rig.begin("on", "INSERT INTO t VALUES (1)");
    rig.restart();
    assert_closed(&rig);
    let mut a = rig.lab.follow("a", rig.primary.port, &[]).unwrap();
    rig.until_sql("SELECT problem FROM syncrep.status", "");
    assert_open(&rig);

    a.process.stop(Signal::INT).unwrap();
    rig.restart();
    assert_closed(&rig);
    rig.set("syncrep.policy", "");
    rig.until_sql("SELECT policy FROM syncrep.status", "");
    assert_open(&rig);
}

#[test]
fn a_session_that_lives_through_a_promotion_waits_too() {
    let mut rig = rig();
    let successor = rig.real_standby("successor", &[]);
    let _commit = rig.begin("on", "INSERT INTO t VALUES (1)");
    rig.lab.until_true(&successor, "SELECT count(*) = 1 FROM t").unwrap();
    let mut reader = log_in(successor.port, "app").0;
    assert!(!reader.query("PREPARE p AS TABLE t; EXECUTE p").contains("ERROR"));

    drop(std::mem::replace(&mut rig.primary, successor));
    rig.reconnect();
    rig.sql("SELECT pg_promote()");
    assert!(reader.query("EXECUTE p").contains(CANNOT_CONNECT_NOW));
    assert_closed(&rig);
    let _a = rig.standby_at("a", rig.wal_end());
    assert!(!reader.query("EXECUTE p").contains("ERROR"));
}

/// The new primary needs the old one for its quorum, so `pg_rewind` must get in before it has that.
#[test]
fn pg_rewind_works_while_readers_are_kept_out() {
    let mut rig = rig();
    rig.set("wal_log_hints", "on");
    rig.restart();
    rig.sql("INSERT INTO t VALUES (1)");
    let successor = rig.real_standby("successor", &[]);
    let mut former = std::mem::replace(&mut rig.primary, successor);
    rig.reconnect();
    rig.sql("SELECT pg_promote(); CHECKPOINT");
    pg_syncrep_lab::local_sql(&rig.lab, &former, "INSERT INTO t VALUES (2)").unwrap();
    former.process.stop(Signal::QUIT).unwrap();
    assert_closed(&rig);

    let source = conninfo(rig.primary.port, "rewind");
    output(rig.lab.program("pg_rewind").args(["-D", "primary", "--source-server", &source]))
        .unwrap();
    std::fs::write(rig.lab.path("primary/standby.signal"), "").unwrap();
    let upstream = format!("primary_conninfo={}", conninfo(rig.primary.port, "a"));
    let _a = rig.lab.start("primary", former.port, &[&upstream]).unwrap();
    rig.until_sql("SELECT problem FROM syncrep.status", "");
    assert_open(&rig);
}
