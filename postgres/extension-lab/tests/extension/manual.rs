//! Follows the steps of postgres/docs/extension.md.

use std::process::Command;

use syncrep_lab::output;

use crate::rig::Rig;

const MANUAL: &str = include_str!("../../../docs/extension.md");

/// The manual's text between the first `start` and the `end` after it.
fn excerpt(start: &str, end: &str) -> &'static str {
    MANUAL.split_once(start).unwrap().1.split_once(end).unwrap().0
}

#[test]
fn it_is_set_up_and_turned_off_as_the_manual_says() {
    let rig = Rig::with(excerpt("```ini\n", "```"));
    let _standbys = ["a1", "b1"].map(|name| rig.real_standby(name, &[]));
    rig.until_voting("a1 b1");
    let commit = |sql| rig.lab.sql(&rig.primary, sql).unwrap();
    commit("CREATE TABLE t (id int)");
    assert_eq!(commit(excerpt("ask:\n\n```sql\n", "```")), "t");

    let own_rule = excerpt("such as `'", "'`").replace('\n', "");
    rig.set("synchronous_standby_names", &own_rule);
    rig.until_sql("SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'quorum'", "2");
    // Before 18, the lab can only run the extension's script, so there is no extension to drop.
    if rig.sql("SELECT current_setting('server_version_num')::int >= 180000") == "t" {
        commit(excerpt("2. Run `", "`"));
        assert_eq!(rig.sql("SELECT to_regnamespace('syncrep') IS NULL"), "t");
    }
    commit("INSERT INTO t VALUES (1)");
}

#[test]
fn the_demo_runs() {
    let shown = output(Command::new(env!("CARGO_BIN_EXE_pg-syncrep-lab")).arg("demo")).unwrap();
    assert!(shown.contains("b1 is not connected") && shown.contains("b2 is back"), "{shown}");
    assert!(shown.contains("is told of success. Rows that others see: 1"), "{shown}");
    assert!(shown.contains("still waits. Rows that others see: 0"), "{shown}");
}
