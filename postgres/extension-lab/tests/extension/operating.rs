//! Ordinary operations, with real standbys and subscribers.

use std::fs;

use pg_syncrep_lab::{configuration, major_version};
use syncrep_lab::{Load, Server, Signal, Wire, conninfo, output};

use crate::rig::{Rig, signal};
use crate::until;

/// Runs `operate` while clients commit, and then has `stop` end their connections.
fn under_load(rig: &mut Rig, operate: impl FnOnce(&mut Rig, &Load), stop: Signal) -> Load {
    /// Also when the test fails, or the writers would never be joined.
    struct Stop<'a>(&'a mut Rig, Signal);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            let signal = if std::thread::panicking() { Signal::QUIT } else { self.1 };
            self.0.primary.process.stop(signal).unwrap();
        }
    }
    rig.sql(Load::TABLE);
    rig.until_sql("SELECT problem FROM syncrep.status", "");
    let (load, port) = (Load::default(), rig.primary.port);
    std::thread::scope(|scope| {
        let rig = Stop(rig, stop);
        (0..4).for_each(|_| drop(scope.spawn(|| load.write(port))));
        load.make_progress();
        operate(rig.0, &load);
    });
    load
}

/// What a standby has received, once its primary is gone.
fn assert_has_all(rig: &Rig, standby: &Server, load: &Load) {
    let replayed = "SELECT pg_last_wal_replay_lsn() >= pg_last_wal_receive_lsn() OR wait_event = \
        'RecoveryRetrieveRetryInterval' FROM pg_stat_activity WHERE backend_type = 'startup'";
    rig.lab.until_true(standby, replayed).unwrap();
    assert_eq!(load.missing_from(&rig.lab, standby), [0; 0]);
}

/// Every policy needs `b`, so that it must have each acknowledged commit whichever was in force.
#[test]
fn commits_go_on_through_reloads_reconnects_wal_switches_and_backups() {
    let policies = ["ALL (ANY 1 (a1, a2), b)", "FIRST 2 (b, a1, a2)", "ALL (b, FIRST 1 (a2, a1))"];
    let mut rig = Rig::new(policies[0]);
    rig.set("wal_keep_size", "1GB");
    let standbys = ["a1", "a2", "b"].map(|name| rig.real_standby(name, &[]));
    let operate = |rig: &mut Rig, load: &Load| {
        for round in 0..30 {
            rig.set_policy(policies[round % 3]);
            // `b` is away only while FIRST, which would do without it, is not in force.
            let victim = ["b", "a1", "a2"][round % 3];
            rig.sql(&format!(
                "SELECT pg_terminate_backend(pid, 60000) FROM syncrep.standbys WHERE application_name = '{victim}'"
            ));
            rig.sql("SELECT pg_switch_wal()");
            load.make_progress();
        }
        rig.lab.copy(&rig.primary, "backup").unwrap();
        rig.until_sql("SELECT established FROM syncrep.status", "t");
        assert!(!rig.primary.process.log().contains("ignoring the replies"));
    };
    let load = under_load(&mut rig, operate, Signal::QUIT);
    assert_has_all(&rig, &standbys[2], &load);
}

#[test]
fn a_killed_sender_restarts_the_server_and_the_policy_still_holds() {
    let mut rig = Rig::new("ALL (a, b)");
    let (a, mut b) = (rig.real_standby("a", &[]), rig.real_standby("b", &[]));
    let operate = |rig: &mut Rig, load: &Load| {
        b.process.stop(Signal::QUIT).unwrap();
        rig.until_voting("a");
        signal(&rig.sql("SELECT pid FROM syncrep.standbys"), Signal::KILL);
        rig.until_logged("reinitializing");
        rig.reconnect();
        rig.until_voting("a");
        assert_eq!(load.missing_from(&rig.lab, &rig.primary), [0; 0]);

        let mut commit = rig.commit();
        rig.until_sql("SELECT flush_lsn = pg_current_wal_flush_lsn() FROM syncrep.standbys", "t");
        assert_eq!(rig.waiting(), 1);
        b = rig.lab.follow("b", rig.primary.port, &[]).unwrap();
        assert!(commit.is_acknowledged());
    };
    let load = under_load(&mut rig, operate, Signal::QUIT);
    [a, b].iter().for_each(|standby| assert_has_all(&rig, standby, &load));
}

#[test]
fn a_clean_shutdown_hands_over_all_the_wal() {
    let mut rig = Rig::new("ANY 1 (a, archiver)");
    rig.set("syncrep.non_voting", "archiver");
    let a = rig.real_standby("a", &[]);
    fs::create_dir(rig.lab.path("archive")).unwrap();
    rig.lab.give_to_postgres("archive").unwrap();
    let mut receive = rig.lab.program("pg_receivewal");
    receive.args(["-D", "archive", "--synchronous", "-d", &conninfo(rig.primary.port, "archiver")]);
    let _archiver = rig.lab.spawn("archiver", &mut receive).unwrap();
    rig.until_sql("SELECT count(*) FROM syncrep.standbys WHERE state = 'streaming'", "2");

    let load = under_load(&mut rig, |_, _| {}, Signal::INT);
    assert!(rig.primary.process.exit().unwrap().success());
    let control = output(rig.lab.program("pg_controldata").arg("primary")).unwrap();
    let checkpoint = control.split("Latest checkpoint location:").nth(1).unwrap();
    let checkpoint = checkpoint.split_whitespace().next().unwrap();
    rig.lab.until_true(&a, &format!("SELECT pg_last_wal_replay_lsn() > '{checkpoint}'")).unwrap();
    assert_has_all(&rig, &a, &load);
}

fn subscribe(rig: &Rig, name: &str, options: &str) -> Server {
    let subscriber = rig.lab.primary(name, 1).unwrap();
    // Creating the slot must not wait for the subscriber that it is for.
    let source = conninfo(rig.primary.port, name) + " options=-csynchronous_commit=local";
    for sql in [
        "CREATE TABLE IF NOT EXISTS t (id bigint)",
        "ALTER SYSTEM SET wal_retrieve_retry_interval = '100ms'",
        "SELECT pg_reload_conf()",
        &format!(
            "CREATE SUBSCRIPTION {name} CONNECTION '{source}' PUBLICATION p WITH (copy_data = false, synchronous_commit = local{options})"
        ),
    ] {
        rig.lab.sql(&subscriber, sql).unwrap();
    }
    subscriber
}

#[test]
fn a_logical_subscriber_votes() {
    let rig = Rig::with(&(configuration("s") + "wal_level = logical"));
    rig.sql(
        "CREATE TABLE t (id bigint); CREATE TABLE other (id int); CREATE PUBLICATION p FOR TABLE t",
    );
    let mut subscriber = subscribe(&rig, "s", "");
    rig.until_sql("SELECT problem FROM syncrep.status", "");
    let commit = |sql: &str| {
        let mut client = Wire::log_in(rig.primary.port, &[]).0;
        client.send(b"Q", format!("{sql}\0").as_bytes());
        client
    };
    for id in 0..50 {
        assert!(commit(&format!("INSERT INTO t VALUES ({id})")).is_acknowledged());
        // Nothing of this is sent, so it is confirmed by the answer to a keepalive.
        assert!(commit("INSERT INTO other VALUES (1)").is_acknowledged());
    }
    // More than the socket holds, so that the sender reads replies while it waits to write.
    let large =
        "SET synchronous_commit = remote_apply; INSERT INTO t SELECT generate_series(1, 200000)";
    assert!(commit(large).is_acknowledged());
    assert_eq!(rig.lab.sql(&subscriber, "SELECT count(*) FROM t").unwrap(), "200050");
    assert_eq!(rig.sql("SELECT kind, sync_state FROM syncrep.standbys"), "logical|sync");

    subscriber.process.stop(Signal::INT).unwrap();
    rig.until_voting("");
    let mut waiting = rig.commit();
    let _subscriber = rig.lab.start("s", subscriber.port, &[]).unwrap();
    assert!(waiting.is_acknowledged());
}

#[test]
fn a_promoted_standby_enforces_the_policy_with_its_cascading_standbys() {
    let mut rig = Rig::new("ANY 1 (a, b)");
    let a = rig.real_standby("a", &[]);
    rig.lab.copy(&a, "b").unwrap();
    let mut b = rig.lab.follow("b", a.port, &[]).unwrap();
    drop(std::mem::replace(&mut rig.primary, a));
    rig.reconnect();
    rig.until_sql("SELECT application_name, voting FROM syncrep.standbys", "b|f");
    assert_eq!(rig.sql("SELECT established FROM syncrep.status"), "f");
    rig.assert_fails("SELECT syncrep.wait('0')", "a standby confirms no commits");

    rig.sql("SELECT pg_promote()");
    rig.lab.sql(&rig.primary, "CREATE TABLE after_promotion ()").unwrap();
    rig.until_sql("SELECT established FROM syncrep.status", "t");
    b.process.stop(Signal::QUIT).unwrap();
    rig.until_voting("");
    let _waits = rig.commit();
}

#[test]
fn a_failover_slot_goes_on_voting_from_the_promoted_standby() {
    let mut rig = Rig::with(&(configuration("ANY 1 (a, s)") + "wal_level = logical"));
    if major_version(&rig.lab, "primary").unwrap() < 17 {
        println!("PostgreSQL has failover slots only from version 17");
        return rig.assert_fails("SELECT pg_sync_replication_slots()", "does not exist");
    }
    rig.sql("CREATE TABLE t (id bigint); CREATE PUBLICATION p FOR TABLE t");
    rig.sql("SELECT pg_create_physical_replication_slot('a', true)");
    let source = format!("primary_conninfo={} dbname=postgres", conninfo(rig.primary.port, "a"));
    let settings = [&source, "primary_slot_name=a", "hot_standby_feedback=on"];
    let a = rig.real_standby("a", &settings);
    rig.set("synchronized_standby_slots", "a");
    rig.set_policy("ALL (a, s)");
    let subscriber = subscribe(&rig, "s", ", failover = true");
    // One session, since the copy of the slot is temporary until the original has caught up with
    // it.
    let (mut session, mut rows) = (Wire::log_in(a.port, &[]).0, 0);
    until("the slot is synchronised", || {
        rows += 1;
        rig.lab.sql(&rig.primary, "INSERT INTO t VALUES (1)").unwrap();
        rig.sql("SELECT pg_log_standby_snapshot()");
        session.query("SELECT pg_sync_replication_slots()");
        rig.lab.sql(&a, "SELECT synced AND NOT temporary FROM pg_replication_slots").unwrap() == "t"
    });

    drop(std::mem::replace(&mut rig.primary, a));
    rig.reconnect();
    rig.sql("SELECT pg_promote()");
    let mut commit = rig.commit();
    let source = conninfo(rig.primary.port, "s");
    rig.lab.sql(&subscriber, &format!("ALTER SUBSCRIPTION s CONNECTION '{source}'")).unwrap();
    assert!(commit.is_acknowledged());
    rig.lab.sql(&rig.primary, "INSERT INTO t VALUES (2)").unwrap();
    assert_eq!(rig.lab.sql(&subscriber, "SELECT count(*) FROM t").unwrap(), (rows + 1).to_string());
}
