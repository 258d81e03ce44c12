//! Logical decoding stays behind the policy.

use pg_syncrep_lab::{configuration, major_version};
use syncrep::sender::SenderMessage;
use syncrep_lab::{Signal, Wire};

use crate::rig::Rig;

const POLICY: &str = "ANY 1 (a, b)";
const CHANGES: &str = "pg_logical_slot_get_binary_changes('plain', NULL, NULL, 'proto_version', '1', 'publication_names', 'p')";

fn rig() -> (Rig, Wire) {
    let rig = Rig::with(&(configuration(POLICY) + "wal_level = logical"));
    rig.until_in_force(POLICY);
    rig.sql("CREATE TABLE t (word text); CREATE PUBLICATION p FOR TABLE t");
    rig.sql("SELECT pg_create_logical_replication_slot('plain', 'pgoutput')");
    let a = rig.standby_at("a", rig.wal_end());
    (rig, a)
}

fn consumer(rig: &Rig, name: &str) -> Wire {
    Wire::log_in(rig.primary.port, &[("replication", "database"), ("application_name", name)]).0
}

fn start(consumer: &mut Wire, slot: &str) {
    let options = "(proto_version '1', publication_names 'p')";
    let answer = consumer.query(&format!("START_REPLICATION SLOT {slot} LOGICAL 0/0 {options}"));
    assert!(answer.starts_with("W:"), "{answer}");
}

/// Reads until the sender says that it is held. It must send no data, and no position beyond `confirmed`.
fn until_held(consumer: &mut Wire, confirmed: u64) {
    loop {
        match SenderMessage::decode(&consumer.read().unwrap().1).unwrap() {
            SenderMessage::Keepalive { position, .. } if position.get() == 0 => return,
            SenderMessage::Keepalive { position, .. } => assert!(position.get() <= confirmed),
            other => panic!("{other:?}"),
        }
    }
}

fn until_sent(consumer: &mut Wire, word: &str) {
    crate::until(word, || String::from_utf8_lossy(&consumer.read().unwrap().1).contains(word));
}

fn until_waiting(rig: &Rig, client: &Wire) {
    let pid = rig.pid_of(client);
    rig.until_sql(
        &format!("SELECT wait_event FROM pg_stat_activity WHERE pid = {pid}"),
        "Extension",
    );
}

#[test]
fn a_stream_has_nothing_unconfirmed_and_does_not_stall_on_one_lost_standby() {
    let (rig, mut a) = rig();
    let mut slots = vec!["plain"];
    if major_version(&rig.lab, "primary").unwrap() >= 17 {
        rig.sql(
            "SELECT pg_create_logical_replication_slot('failover', 'pgoutput', failover => true)",
        );
        slots.push("failover");
    }
    let confirmed = rig.wal_end();
    a.reply_to_postgres([confirmed; 3]);
    let _commit = rig.begin("on", "INSERT INTO t VALUES ('waiting')");
    rig.sql("INSERT INTO t VALUES ('local')");
    let mut consumers = Vec::from_iter(slots.iter().map(|_| consumer(&rig, "cdc")));
    consumers.iter_mut().zip(&slots).for_each(|(consumer, slot)| start(consumer, slot));
    consumers.iter_mut().for_each(|consumer| until_held(consumer, confirmed));

    rig.disconnect(a);
    let _b = rig.standby_at("b", rig.wal_end());
    for consumer in &mut consumers {
        ["waiting", "local"].iter().for_each(|word| until_sent(consumer, word));
    }
}

#[test]
fn a_sender_that_is_held_gives_up_its_slot_to_a_new_consumer_and_lets_the_server_stop() {
    let (mut rig, a) = rig();
    let confirmed = rig.wal_end();
    rig.disconnect(a);
    rig.sql("INSERT INTO t VALUES ('local')");
    for is_last in [false, true] {
        let mut consumer = consumer(&rig, "cdc");
        start(&mut consumer, "plain");
        until_held(&mut consumer, confirmed);
        if is_last {
            assert!(rig.primary.process.stop(Signal::INT).unwrap().success());
            assert!(!consumer.answer().contains("local"));
        } else {
            rig.disconnect(consumer);
        }
    }
}

#[test]
fn a_shutdown_that_gives_up_a_wait_still_sends_a_consumer_what_is_confirmed() {
    let (mut rig, mut a) = rig();
    let mut consumer = consumer(&rig, "cdc");
    a.reply_to_postgres([rig.wal_end(); 3]);
    start(&mut consumer, "plain");
    rig.sql("INSERT INTO t VALUES ('early')");
    a.reply_to_postgres([rig.wal_end(); 3]);
    until_sent(&mut consumer, "early");
    let (sender, worker) = (rig.pid_of(&consumer), rig.worker());
    crate::rig::freeze(&sender);
    let mut commit = rig.begin("on", "INSERT INTO t VALUES ('late')");
    let end = rig.wal_end();
    rig.primary.process.signal(Signal::INT).unwrap();
    assert!(!commit.is_acknowledged());
    rig.until_logged(&format!("(PID {worker}) exited"));
    // The second answer shows that the first reply has been acted on.
    (0..2).for_each(|_| a.reply_to_postgres([end; 3]));
    crate::rig::signal(&sender, Signal::CONT);
    until_sent(&mut consumer, "late");
}

#[test]
fn a_sender_that_is_held_outlasts_the_start_of_a_smart_shutdown() {
    let (mut rig, mut a) = rig();
    let (confirmed, mut consumer) = (rig.wal_end(), consumer(&rig, "cdc"));
    rig.sql("INSERT INTO t VALUES ('local')");
    start(&mut consumer, "plain");
    rig.begin_smart_shutdown();
    // The first may have been sent before the shutdown began.
    (0..2).for_each(|_| until_held(&mut consumer, confirmed));
    a.reply_to_postgres([rig.wal_end(); 3]);
    until_sent(&mut consumer, "local");
}

#[test]
fn a_consumer_is_held_unless_it_has_a_vote() {
    let (rig, _a) = rig();
    let (confirmed, mut consumer) = (rig.wal_end(), consumer(&rig, "cdc"));
    rig.try_set(&[("syncrep.policy", "ANY 1 (*, cdc)"), ("syncrep.non_voting", "cdc")]).unwrap();
    rig.until_in_force("ANY 1 (*, cdc)");
    rig.sql("INSERT INTO t VALUES ('local')");
    start(&mut consumer, "plain");
    until_held(&mut consumer, confirmed);
    rig.set("syncrep.non_voting", "");
    until_sent(&mut consumer, "local");
}

#[test]
fn a_function_decodes_nothing_unconfirmed_and_loses_nothing_when_it_is_cancelled() {
    let (rig, mut a) = rig();
    let (mut client, _) = Wire::log_in(rig.primary.port, &[]);
    let query = format!("SELECT encode(data, 'escape') FROM {CHANGES}\0");
    for word in ["first", "second"] {
        rig.sql(&format!("INSERT INTO t VALUES ('{word}')"));
        client.send(b"Q", query.as_bytes());
        until_waiting(&rig, &client);
        rig.sql(&format!("SELECT pg_cancel_backend({})", rig.pid_of(&client)));
        assert!(client.answer().contains("canceling statement"));

        client.send(b"Q", query.as_bytes());
        until_waiting(&rig, &client);
        a.reply_to_postgres([rig.wal_end(); 3]);
        assert!(client.answer().contains(word));
    }
}

#[test]
fn a_new_slot_gives_its_snapshot_only_once_that_is_confirmed() {
    let (rig, mut a) = rig();
    let mut consumer = consumer(&rig, "cdc");
    consumer.send(b"Q", b"CREATE_REPLICATION_SLOT new LOGICAL pgoutput\0");
    until_waiting(&rig, &consumer);
    a.reply_to_postgres([rig.wal_end(); 3]);
    assert!(consumer.answer().contains("D:"));
}

#[test]
fn a_function_is_held_after_an_advance_in_the_same_transaction() {
    let (rig, mut a) = rig();
    let (mut client, _) = Wire::log_in(rig.primary.port, &[]);
    a.reply_to_postgres([rig.wal_end(); 3]);
    client
        .send(b"Q", b"BEGIN; SELECT pg_replication_slot_advance('plain', pg_current_wal_lsn())\0");
    let is_idle = format!("SELECT state FROM pg_stat_activity WHERE pid = {}", rig.pid_of(&client));
    crate::until("it has advanced", || {
        a.reply_to_postgres([rig.wal_end(); 3]);
        rig.sql(&is_idle) == "idle in transaction"
    });
    rig.sql("INSERT INTO t VALUES ('local')");
    client.send(b"Q", format!("SELECT FROM {CHANGES}\0").as_bytes());
    until_waiting(&rig, &client);
}

/// A subscriber stops replying while it waits for the sync of a table.
#[test]
fn the_sync_of_a_table_is_held_unless_a_logical_voter_streams() {
    let (rig, _a) = rig();
    rig.sql("SELECT pg_copy_logical_replication_slot('plain', 'sync')");
    let (confirmed, mut sync) = (rig.wal_end(), consumer(&rig, "pg_16400_sync_16390_7000"));
    rig.set_policy("voter");
    rig.sql("INSERT INTO t VALUES ('local')");
    start(&mut sync, "sync");
    until_held(&mut sync, confirmed);
    let mut voter = consumer(&rig, "voter");
    start(&mut voter, "plain");
    until_sent(&mut sync, "local");
}

#[test]
fn a_real_subscriber_that_is_the_only_voter_syncs_its_table() {
    let (rig, _a) = rig();
    rig.sql("INSERT INTO t VALUES ('copied')");
    let subscriber = rig.lab.primary("subscriber", 1).unwrap();
    rig.set_policy("voter");
    let source = syncrep_lab::conninfo(rig.primary.port, "voter");
    rig.lab.sql(&subscriber, "CREATE TABLE t (word text)").unwrap();
    let subscribe = format!("CREATE SUBSCRIPTION s CONNECTION '{source}' PUBLICATION p");
    rig.lab.sql(&subscriber, &subscribe).unwrap();
    rig.lab.sql(&rig.primary, "INSERT INTO t VALUES ('streamed')").unwrap();
    rig.lab.until_true(&subscriber, "SELECT srsubstate = 'r' FROM pg_subscription_rel").unwrap();
    rig.lab.until_true(&subscriber, "SELECT count(*) = 2 FROM t").unwrap();
}
