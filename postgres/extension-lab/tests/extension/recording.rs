//! A standby knows from the WAL who may confirm the commits that it lacks.

use syncrep::Policy;
use syncrep_lab::{Server, Signal};
use syncrep_votes::PolicyRecord;

use crate::rig::Rig;

#[track_caller]
fn until_recorded(rig: &Rig, standby: &Server, policy: &str, voters: &[&str]) -> PolicyRecord {
    let policy: Policy = policy.parse().unwrap();
    let record =
        || PolicyRecord::decode(&rig.lab.sql(standby, "SHOW syncrep.policy_record").ok()?).ok();
    let is_it = |it: &PolicyRecord| it.policies == [policy.clone()] && it.voters.iter().eq(voters);
    syncrep_lab::until("it is on record", || record().filter(is_it)).unwrap()
}

#[test]
fn a_standby_has_the_primarys_policy_and_standbys_whatever_its_own_settings() {
    let rig = Rig::new("ANY 2 (a, b)");
    let (mut a, b) = (rig.real_standby("a", &[]), rig.standby("B"));
    until_recorded(&rig, &a, "ANY 2 (a, b)", &["a", "b"]);
    rig.disconnect(b);
    rig.set_policy("a");
    assert!(until_recorded(&rig, &a, "a", &["a"]).standbys.contains("b"));

    rig.set("syncrep.policy", "");
    until_recorded(&rig, &a, "", &["a"]);
    rig.set("synchronous_standby_names", "ANY 1 (a, c)");
    until_recorded(&rig, &a, "ANY 1 (a, c)", &["a"]);

    // After a restart point, replay does not come by that record again.
    rig.sql("CHECKPOINT");
    let has_it =
        format!("SELECT pg_last_wal_replay_lsn() >= '{}'", syncrep::Lsn::new(rig.wal_end()));
    rig.lab.until_true(&a, &has_it).unwrap();
    a.process.stop(Signal::INT).unwrap();
    let a = rig.lab.start("a", a.port, &[]).unwrap();
    until_recorded(&rig, &a, "ANY 1 (a, c)", &["a"]);
}

#[test]
fn a_policy_is_in_the_wal_before_it_confirms_a_commit_and_the_old_one_until_after() {
    let rig = Rig::new("a");
    let (_commit, mut b) = (rig.commit(), rig.standby("b"));
    b.reply_to_postgres([rig.wal_end(); 3]);
    rig.set_policy("b");
    crate::until("the old policy is left out", || rig.policy_record().policies.len() == 1);
    let segments = std::fs::read_dir(rig.lab.path("primary/pg_wal")).unwrap();
    let wal = segments.filter_map(|it| std::fs::read(it.unwrap().path()).ok());
    let both = format!("{:?}", ["a", "b"].map(|it| it.parse::<Policy>().unwrap().to_string()));
    let both = format!("\"policies\":{}", both.replace("\", \"", "\",\""));
    assert!(wal.into_iter().any(|bytes| String::from_utf8_lossy(&bytes).contains(&both)), "{both}");
}

#[test]
fn a_server_without_the_module_replays_the_records() {
    let rig = Rig::new("a");
    rig.lab.copy(&rig.primary, "a").unwrap();
    let a = rig.lab.follow("a", rig.primary.port, &["shared_preload_libraries="]).unwrap();
    rig.set_policy("ANY 1 (a, b)");
    rig.sql("CREATE TABLE t ()");
    rig.lab.until_true(&a, "SELECT count(*) = 0 FROM t").unwrap();
}
