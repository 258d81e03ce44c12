//! On a subscriber, a subscription with `synchronous_commit = on` is held like any client.

use pg_syncrep_lab::primary;
use syncrep_lab::{Server, Signal, Wire, conninfo};

use crate::commits::{INSERT, rig};
use crate::rig::{Rig, freeze, signal, until_signals_are_taken};
use crate::until;

const APPLY_WORKER: &str = "SELECT pid FROM pg_stat_subscription";

/// Makes the rig's primary a subscriber, and returns the publisher.
fn subscribe(rig: &Rig) -> Server {
    let lines = "wal_level = logical\nmax_prepared_transactions = 4";
    let publisher = primary(&rig.lab, "publisher", 1, lines).unwrap();
    rig.lab.sql(&publisher, "CREATE TABLE t (id int); CREATE PUBLICATION p FOR TABLE t").unwrap();
    rig.set("wal_retrieve_retry_interval", "20ms");
    rig.sql(&format!(
        "CREATE SUBSCRIPTION s CONNECTION '{}' PUBLICATION p \
         WITH (copy_data = false, two_phase, synchronous_commit = on)",
        conninfo(publisher.port, "s")
    ));
    until_applying(rig, &publisher);
    publisher
}

fn until_applying(rig: &Rig, publisher: &Server) {
    let is_streaming = "SELECT count(*) = 1 FROM pg_stat_replication WHERE state = 'streaming'";
    rig.lab.until_true(publisher, is_streaming).unwrap();
}

#[test]
fn a_termination_of_the_apply_worker_shows_nothing() {
    let rig = rig();
    let (mut a, publisher) = (rig.standby("a"), subscribe(&rig));
    let prepare = format!("BEGIN; {INSERT}; PREPARE TRANSACTION 'p'");
    let state = "SELECT (SELECT count(*) FROM t), (SELECT count(*) FROM pg_prepared_xacts)";
    for (sql, while_waiting, afterwards) in [
        (INSERT, "0|0", "1|0"),
        (&prepare, "1|1", "1|1"),
        ("COMMIT PREPARED 'p'", "1|1", "2|0"),
        (&prepare, "2|1", "2|1"),
        ("ROLLBACK PREPARED 'p'", "2|1", "2|0"),
    ] {
        rig.lab.sql(&publisher, sql).unwrap();
        until("the worker waits", || rig.waiting() == 1);
        let pid = rig.sql(APPLY_WORKER);
        signal(&pid, Signal::TERM);
        until_signals_are_taken(&pid);
        assert_eq!((rig.waiting(), &*rig.sql(state)), (1, while_waiting), "{sql}");

        a.reply_to_postgres([rig.wal_end(); 3]);
        until("the worker ends", || rig.sql(APPLY_WORKER) != pid);
        assert_eq!(rig.sql(state), afterwards, "{sql}");
    }
}

/// The worker finds out about the change only after it has received the message.
#[test]
fn a_termination_shows_nothing_just_after_the_subscription_is_made_to_wait() {
    let rig = rig();
    let (_a, publisher) = (rig.standby("a"), subscribe(&rig));
    rig.sql("ALTER SUBSCRIPTION s SET (synchronous_commit = off)");
    rig.lab.sql(&publisher, &format!("BEGIN; {INSERT}; PREPARE TRANSACTION 'p'")).unwrap();
    rig.until_sql("SELECT count(*) FROM pg_prepared_xacts", "1");
    let pid = rig.sql(APPLY_WORKER);
    let wait_event = format!("SELECT wait_event FROM pg_stat_activity WHERE pid = {pid}");
    rig.until_sql(&wait_event, "LogicalApplyMain");

    freeze(&pid);
    rig.sql("ALTER SUBSCRIPTION s SET (synchronous_commit = on)");
    rig.lab.sql(&publisher, "COMMIT PREPARED 'p'").unwrap();
    let has_sent_it = "SELECT sent_lsn = pg_current_wal_flush_lsn() FROM pg_stat_replication";
    rig.lab.until_true(&publisher, has_sent_it).unwrap();
    signal(&pid, Signal::CONT);

    until("the worker waits", || rig.waiting() == 1);
    signal(&pid, Signal::TERM);
    until_signals_are_taken(&pid);
    assert_eq!((rig.waiting(), &*rig.sql("SELECT count(*) FROM t")), (1, "0"));
}

/// A table's first copy comes through the same function as the stream, and its rows can hold any bytes.
#[test]
fn a_worker_can_be_terminated_while_it_copies_a_row_that_looks_like_a_commit() {
    let rig = rig();
    let (_a, publisher) = (rig.real_standby("a", &[]), subscribe(&rig));
    let insert = format!("INSERT INTO words VALUES ('w{}K')", "-".repeat(24));
    let publish =
        format!("CREATE TABLE words (word text); {insert}; ALTER PUBLICATION p ADD TABLE words");
    rig.lab.sql(&publisher, &publish).unwrap();
    // With a volatile default, each row is inserted before the next is received.
    rig.sql("CREATE TABLE words (word text PRIMARY KEY, weight float DEFAULT random())");
    let (mut rival, _) = Wire::log_in(rig.primary.port, &[]);
    rival.query(&format!("BEGIN; {insert}"));
    rig.sql(&format!(
        "CREATE SUBSCRIPTION copy CONNECTION '{}' PUBLICATION p WITH (synchronous_commit = on)",
        conninfo(publisher.port, "copy")
    ));

    let blocked = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'transactionid'";
    until("the copy waits for the rival", || !rig.sql(blocked).is_empty());
    let pid = rig.sql(blocked);
    signal(&pid, Signal::TERM);
    rig.until_sql(&format!("SELECT count(*) FROM pg_stat_activity WHERE pid = {pid}"), "0");
}

/// It would tell the publisher that it has flushed all that recovery made visible.
#[test]
fn after_a_crash_the_apply_worker_waits_for_the_policy() {
    let rig = rig();
    let publisher = subscribe(&rig);
    rig.lab.sql(&publisher, INSERT).unwrap();
    until("the worker waits", || rig.waiting() == 1);
    rig.crash();
    rig.until_logged("not yet accepting reads");
    let has_none = "SELECT count(*) = 0 FROM pg_stat_replication";
    rig.lab.until_true(&publisher, has_none).unwrap();

    let _a = rig.standby_at("a", rig.wal_end());
    until_applying(&rig, &publisher);
}

#[test]
fn a_subscription_that_does_not_wait_goes_on_after_a_crash() {
    let rig = rig();
    let publisher = subscribe(&rig);
    rig.sql("ALTER SUBSCRIPTION s SET (synchronous_commit = off, disable_on_error)");
    // From PostgreSQL 16 on, the trigger's query runs as the table's owner.
    rig.sql(
        "CREATE ROLE app; ALTER TABLE t OWNER TO app; \
         CREATE FUNCTION count_rows() RETURNS trigger LANGUAGE plpgsql \
             AS 'BEGIN PERFORM count(*) FROM public.t; RETURN NEW; END'; \
         CREATE TRIGGER count_rows BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION count_rows(); \
         ALTER TABLE t ENABLE ALWAYS TRIGGER count_rows",
    );
    rig.crash();
    rig.lab.sql(&publisher, INSERT).unwrap();
    rig.until_sql("SELECT count(*) FROM t", "1");
}
