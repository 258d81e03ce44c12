//! The shipped alert rules, on what real clusters report in health and in each outage.

use std::path::Path;

use pg_syncrep_lab::{configuration, local_sql};
use syncrep_lab::{Lab, Server, Signal};

use crate::{address, ctl, eventually, standby};

#[track_caller]
fn assert_fires(lab: &Lab, primary: &Server, expected: &[&str], before_scrape: impl Fn()) {
    let scrape = || {
        before_scrape();
        ctl(&["status", &address(primary), "--prometheus"]).stdout
    };
    lab.check_alerts(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."), expected, scrape)
        .unwrap();
}

/// `a1` is the primary. Commits depend on `b1` once `b2` is gone.
fn each_outage_has_one_alert(lab: &Lab, primary: Server, bypass: &str) {
    let [_a2, b1, mut b2] = ["a2", "b1", "b2"].map(|name| standby(lab, &primary, name));
    lab.until_true(
        &primary,
        "SELECT count(*) = 3 FROM pg_stat_replication WHERE flush_lsn > '0/0'",
    )
    .unwrap();
    eventually(&["status", &address(&primary)], 0, &[]);
    let commit =
        || drop(lab.sql(&primary, "SELECT pg_logical_emit_message(true, 'x', 'x')").unwrap());
    assert_fires(lab, &primary, &[], commit);
    assert_fires(lab, &primary, &[], || {});

    let receivers =
        [&b1, &b2].map(|it| lab.sql(it, "SELECT pid FROM pg_stat_wal_receiver").unwrap());
    let signal = |name| {
        syncrep_lab::output(std::process::Command::new("kill").arg(name).args(&receivers)).unwrap()
    };
    signal("-STOP");
    let mut waiting = lab.spawn("commit", &mut lab.psql(&primary, "CREATE TABLE t ()")).unwrap();
    let frozen = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        eventually(&["status", &address(&primary)], 0, &["commits waiting: 1"]);
        assert_fires(lab, &primary, &["PostgresQuorumLost"], || {});
    }));
    signal("-CONT");
    assert!(frozen.is_ok() && waiting.exit().unwrap().success());

    b2.process.stop(Signal::INT).unwrap();
    eventually(&["status", &address(&primary)], 0, &["no spare left for: ", "\"b1\""]);
    assert_fires(lab, &primary, &["PostgresNoRedundancy"], commit);
    drop(b1);
    eventually(&["status", &address(&primary)], 3, &["no quorum"]);
    assert_fires(lab, &primary, &["PostgresQuorumLost"], || {});

    lab.set_synchronous(&primary, bypass).unwrap();
    eventually(&["status", &address(&primary), "--prometheus"], 3, &["policy_bypassed 1"]);
    assert_fires(lab, &primary, &["PostgresPolicyBypassed"], commit);

    let scrapes = std::cell::Cell::new(0);
    assert_fires(lab, &primary, &["PostgresPrimaryUnseen"], || {
        if scrapes.replace(scrapes.get() + 1) == 1 {
            local_sql(lab, &primary, "ALTER ROLE postgres NOLOGIN").unwrap();
        }
    });
}

#[test]
fn under_zones() {
    let lab = pg_syncrep_lab::lab().unwrap();
    let lines = configuration("ALL (ANY 1 (a1, a2), ANY 1 (b1, b2))");
    each_outage_has_one_alert(&lab, pg_syncrep_lab::primary(&lab, "a1", 1, &lines).unwrap(), "a2");
}

#[test]
fn on_stock_postgresql() {
    let lab = Lab::new().unwrap();
    let primary = lab.primary("a1", 1).unwrap();
    lab.set_synchronous(&primary, "ANY 2 (a1, a2, b1, b2)").unwrap();
    each_outage_has_one_alert(&lab, primary, "");
}
