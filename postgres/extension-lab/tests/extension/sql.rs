//! The views and functions.

use syncrep::Lsn;
use syncrep_lab::Wire;

use crate::rig::Rig;

#[test]
fn a_commit_that_did_not_wait_can_do_so_later() {
    let rig = Rig::new("a");
    let before = rig.wal_end();
    let mut a = rig.standby_at("a", before);
    let (mut client, _) = Wire::log_in(rig.primary.port, &[("synchronous_commit", "local")]);
    client.query("SELECT pg_logical_emit_message(true, 'x', 'x')");
    let pid = rig.pid_of(&client);
    assert!(client.query("SELECT syncrep.wait('10 ms')::text").contains("false"));
    assert_eq!(rig.sql(&format!("SELECT syncrep.wait('0', lsn => '{}')", Lsn::new(before))), "t");

    let until_asleep = || {
        rig.until_sql(
            &format!("SELECT wait_event FROM pg_stat_activity WHERE pid = {pid}"),
            "Extension",
        );
    };
    client.send(b"Q", b"SELECT syncrep.wait('178000000 years')\0");
    until_asleep();
    rig.sql(&format!("SELECT pg_cancel_backend({pid})"));
    assert!(client.answer().contains("canceling statement"));

    client.send(b"Q", b"SELECT syncrep.wait('1 h')::text\0");
    until_asleep();
    let end = rig.wal_end();
    a.reply_to_postgres([end, end, before]);
    assert!(client.answer().contains("true"));
    assert!(client.query("SELECT syncrep.wait('1 ms', 'APPLY')::text").contains("false"));
}

#[test]
fn a_wait_is_never_true_on_anything_but_the_policys_word() {
    let rig = Rig::new("a");
    let _a = rig.standby_at("a", rig.wal_end());
    rig.assert_fails("SELECT txid_current(), syncrep.wait('1 s')", "until it has committed");
    rig.assert_fails("SELECT syncrep.wait('-1 s')", "neither negative nor NULL");
    rig.assert_fails("SELECT syncrep.wait(NULL)", "neither negative nor NULL");
    rig.assert_fails("SELECT syncrep.wait('1 s', 'on')", "'write', 'flush' or 'apply'");

    // A commit that is not even flushed yet.
    let _a = rig.standby_at("a", rig.wal_end());
    let (mut client, _) = Wire::log_in(rig.primary.port, &[("synchronous_commit", "off")]);
    client.query("SELECT pg_logical_emit_message(true, 'x', 'x')");
    assert!(client.query("SELECT syncrep.wait('0')::text").contains("false"));

    // One that PostgreSQL acknowledged by a rule of its own.
    rig.set("synchronous_standby_names", "b");
    rig.until_sql("SELECT enforced FROM syncrep.status", "f");
    let (mut commit, _b) = (rig.commit(), rig.standby_at("b", rig.wal_end()));
    assert!(commit.is_acknowledged());
    assert_eq!(rig.sql("SELECT syncrep.wait('1 ms')"), "f");
}

#[test]
fn the_views_say_what_is_confirmed_and_established() {
    let rig = Rig::new("a");
    assert_eq!(
        rig.sql("TABLE syncrep.levels").lines().nth(1),
        Some("flush||f|0|needs the first 1 of (a), has 0: a is not connected")
    );
    let (early, end) = (rig.wal_end(), rig.write_wal(100));
    let (mut a, mut b) = (rig.standby("a"), rig.standby_at("b", early));
    a.reply_to_postgres([end, end, 0]);
    let end_text = Lsn::new(end);
    assert_eq!(
        rig.sql("SELECT level, confirmed_lsn, has_quorum FROM syncrep.levels"),
        format!("write|{end_text}|t\nflush|{end_text}|t\napply||f")
    );
    assert_eq!(
        rig.sql("TABLE syncrep.standbys").lines().next().unwrap(),
        format!("{}|a|physical|streaming|{end_text}|{end_text}||t|1|sync", rig.pid_of(&a))
    );

    rig.set_policy("ALL (a, b)");
    b.reply_to_postgres([early; 3]);
    assert_eq!(rig.sql("SELECT established FROM syncrep.status"), "f");
    crate::until("it is established", || {
        let end = rig.wal_end();
        a.reply_to_postgres([end; 3]);
        b.reply_to_postgres([end; 3]);
        rig.sql("SELECT established FROM syncrep.status") == "t"
    });
}

#[test]
fn details_need_the_privileges_that_pg_stat_replication_needs() {
    let rig = Rig::new("a");
    rig.let_readers_in("a");
    rig.set_policy("ALL (a, secret1)");
    let _standbys = ["a", "secret2"].map(|name| rig.standby_at(name, rig.wal_end()));
    rig.sql("CREATE ROLE plain; CREATE ROLE monitor IN ROLE pg_monitor");
    let standby = "SELECT application_name, state, flush_lsn IS NULL, sync_priority IS NULL";
    for (role, row, lints) in [("plain", "a||t|t", 0), ("monitor", "a|streaming|f|f", 1)] {
        rig.sql(&format!("SET ROLE {role}"));
        for view in ["pg_stat_replication", "syncrep.standbys"] {
            assert_eq!(
                rig.sql(&format!("{standby} FROM {view} WHERE application_name = 'a'")),
                row
            );
        }
        assert_eq!(rig.why_waiting().is_empty(), role == "plain");
        assert_eq!(rig.sql("SELECT syncrep.lint()").lines().count(), lints);
        assert_eq!(rig.sql("SELECT enforced, syncrep.wait('0') FROM syncrep.status"), "t|f");
    }
}

#[test]
fn names_stay_text_in_any_encoding() {
    let name = "%s %n'; DROP TABLE t; --\"";
    let rig = Rig::new(&format!("ALL ({}, 東京)", syncrep::Policy::quote(name)));
    let _standby = rig.standby_at(name, rig.wal_end() + 1000);
    assert_eq!(rig.sql("SELECT application_name FROM syncrep.standbys"), name);
    rig.until_logged(&format!("ignoring the replies of {name:?}"));
    assert!(rig.sql("SELECT syncrep.lint('ANY 3 (a, A)')").contains("\"A\" is listed twice"));
    rig.assert_fails("SELECT syncrep.lint('%s')", "bad policy");
    assert!(rig.why_waiting().ends_with("東京 is not connected"));

    rig.sql("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0");
    let function = rig.sql("SELECT pg_get_functiondef('syncrep.get_status'::regproc)");
    let (mut client, _) =
        Wire::log_in(rig.primary.port, &[("database", "latin"), ("synchronous_commit", "local")]);
    let answer = client.query(&format!(
        "CREATE SCHEMA syncrep; {function}; SELECT policy FROM syncrep.get_status()"
    ));
    assert!(answer.contains(r"\u{6771}\u{4eac}"), "{answer}");
}

#[test]
fn a_wait_is_not_held_up_by_a_record_that_is_half_flushed() {
    let rig = Rig::new("a");
    let mut a = rig.standby("a");
    let (mut other, _) = Wire::log_in(rig.primary.port, &[]);
    other.query("BEGIN; SELECT pg_logical_emit_message(true, 'x', repeat('x', 2000000))");
    let record_end = rig.sql("SELECT pg_current_wal_insert_lsn()");

    // Once the record is flushed whole, a standby can replay all that the wait asks for.
    assert_eq!(rig.sql("SELECT syncrep.wait('0', 'apply')"), "f");
    let is_whole = format!("SELECT pg_current_wal_flush_lsn() + 40 >= '{record_end}'");
    assert_eq!(rig.sql(&is_whole), "t");
    crate::until("it is confirmed", || {
        a.reply_to_postgres([rig.wal_end(); 3]);
        rig.sql("SELECT syncrep.wait('0', 'apply')") == "t"
    });
}
