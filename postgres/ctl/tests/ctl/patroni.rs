//! The hook, under real Patroni and etcd.

use std::collections::BTreeSet;
use std::process::Command;

use pg_syncrep_lab::Patroni;
use serde_json::json;
use syncrep_lab::{Load, Signal, output, until};

const ZONES: &str = "ALL (ANY 1 (a1, a2), ANY 1 (b1, b2))";
const RELAXED: &str = "ANY 1 (a1, a2, b1, b2)";
const ALL: [&str; 4] = ["a1", "a2", "b1", "b2"];

struct Cluster {
    patroni: Patroni,
    load: Load,
}

impl Cluster {
    fn empty() -> Self {
        let patroni = Patroni::new(env!("CARGO_BIN_EXE_syncrepctl").as_ref()).unwrap();
        Self { patroni, load: Load::default() }
    }

    fn new(policy: &str, names: &[&str]) -> Self {
        let mut cluster = Self::empty();
        let shared = cluster.patroni.with_module(policy).unwrap();
        names.iter().for_each(|name| cluster.patroni.configure(name, &shared, &json!({})).unwrap());
        cluster.start_all(names);
        cluster
    }

    fn start_all(&mut self, names: &[&str]) {
        self.patroni.start_all(names).unwrap();
        self.patroni
            .sql(names[0], &format!("SET synchronous_commit = local; {}", Load::TABLE))
            .unwrap();
    }

    fn start(&mut self, names: &[&str]) {
        names.iter().for_each(|name| self.patroni.start(name).unwrap());
    }

    fn lose(&mut self, names: &[&str]) {
        names.iter().for_each(|name| self.patroni.kill(name));
        self.patroni.expire(names).unwrap();
    }

    /// Commits some rows on `primary`, and goes on committing until `end` has stopped that server.
    fn under_load(&mut self, primary: &str, end: impl FnOnce(&mut Patroni)) {
        /// Also when the test fails, or the writers would never be joined.
        struct Kill<'a>(&'a mut Patroni, &'a str);
        impl Drop for Kill<'_> {
            fn drop(&mut self) {
                std::thread::panicking().then(|| self.0.kill(self.1));
            }
        }
        self.patroni.until_true(primary, "SELECT count(*) >= 0 FROM t").unwrap();
        let (port, load) = (self.patroni.port(primary), &self.load);
        std::thread::scope(|scope| {
            let guard = Kill(&mut self.patroni, primary);
            (0..2).for_each(|_| drop(scope.spawn(move || load.write(port))));
            load.make_progress();
            end(guard.0);
        });
    }

    fn commit(&mut self, primary: &str) {
        let end = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'writer'";
        self.under_load(primary, |patroni| drop(patroni.sql(primary, end).unwrap()));
    }

    fn set_policy(&self, primary: &str, policy: &str) {
        let setting = format!("syncrep.policy={policy}");
        self.patroni.patronictl(primary, &["edit-config", "--force", "-p", &setting]).unwrap();
        let is_set = format!(
            "SELECT current_setting('syncrep.policy_record')::json ->> 'policies' = '[\"{policy}\"]'"
        );
        self.patroni.until_true(primary, &is_set).unwrap();
    }

    /// Waits for a primary, which must have every acknowledged row.
    #[track_caller]
    fn new_primary(&self) -> String {
        let primary = until("a member is promoted", || self.patroni.primary()).unwrap();
        let rows = self.patroni.sql(&primary, Load::ROWS).unwrap();
        assert_eq!(self.load.missing_among(&rows), [0; 0], "on {primary}");
        primary
    }

    /// Waits until the hook of one of these members has said so, and returns that member.
    #[track_caller]
    fn until_refused<'a>(&self, names: &[&'a str], cause: &str) -> &'a str {
        let says = |name: &&str| {
            let log = self.patroni.log(name);
            log.lines().any(|line| line.starts_with("syncrepctl: refusing") && line.contains(cause))
        };
        let refused = until(cause, || {
            assert_eq!(self.patroni.primary(), None);
            names.iter().copied().find(says)
        });
        refused.unwrap()
    }

    #[track_caller]
    fn switch_over(&mut self, from: &str, to: &str) {
        let arguments = ["switchover", "--force", "--leader", from, "--candidate", to];
        self.patroni.patronictl(from, &arguments).unwrap();
        self.patroni.until_true(to, "SELECT NOT pg_is_in_recovery()").unwrap();
        assert_eq!(self.new_primary(), to);
    }
}

#[test]
fn a_member_that_could_not_commit_gives_way_and_a_switchover_goes_where_it_is_told() {
    let mut cluster = Cluster::new(ZONES, &ALL);
    // The others are kept from the race until a2 has won it.
    cluster.under_load("a1", |patroni| patroni.kill("a1"));
    ["b1", "b2"].iter().for_each(|name| cluster.patroni.signal(name, Signal::STOP).unwrap());
    cluster.patroni.expire(&["a1"]).unwrap();
    until("a2 has won", || cluster.patroni.log("a2").contains("promoted self").then_some(()))
        .unwrap();
    ["b1", "b2"].iter().for_each(|name| cluster.patroni.signal(name, Signal::CONT).unwrap());
    let primary = cluster.new_primary();
    assert!(primary.starts_with('b') && cluster.patroni.log("a2").contains("would have no quorum"));
    cluster.commit(&primary);

    cluster.start(&["a1"]);
    cluster.patroni.until_streaming(&primary, 3).unwrap();
    cluster.switch_over(&primary, "a1");
    cluster.commit("a1");
    cluster.patroni.until_streaming("a1", 3).unwrap();
    cluster.lose(&["b2"]);
    cluster.switch_over("a1", "b1");
}

#[test]
fn a_standby_is_down_before_the_first_primary_dies() {
    let mut cluster = Cluster::new(ZONES, &ALL);
    cluster.lose(&["b2"]);
    cluster.under_load("a1", |patroni| patroni.kill("a1"));
    cluster.patroni.expire(&["a1"]).unwrap();
    // Neither can commit until its zone's other member is back.
    let primary = cluster.new_primary();
    cluster.start(&["a1", "b2"]);
    cluster.commit(&primary);
}

#[test]
fn a_zone_is_lost_after_a_policy_was_relaxed_and_restored() {
    let mut cluster = Cluster::new(ZONES, &ALL);
    cluster.lose(&["b1", "b2"]);
    cluster.set_policy("a1", RELAXED);
    cluster.commit("a1");
    cluster.start(&["b1", "b2"]);
    // Patroni misses a change that comes while it starts a server.
    cluster.patroni.until_streaming("a1", 3).unwrap();
    cluster.set_policy("a1", ZONES);
    for name in ["b1", "b2"] {
        cluster
            .patroni
            .until_true(name, &format!("SELECT current_setting('syncrep.policy') = '{ZONES}'"))
            .unwrap();
    }
    cluster.under_load("a1", |patroni| ["a2", "a1"].iter().for_each(|name| patroni.kill(name)));
    cluster.patroni.expire(&["a2", "a1"]).unwrap();
    let primary = cluster.new_primary();
    cluster.set_policy(&primary, RELAXED);
    cluster.commit(&primary);
}

/// Zone b then sees the same policy as when it left.
#[test]
fn a_zone_that_was_away_while_the_policy_was_relaxed_and_restored_does_not_lead() {
    let mut cluster = Cluster::new(ZONES, &ALL);
    cluster.lose(&["b1", "b2"]);
    cluster.set_policy("a1", RELAXED);
    cluster.commit("a1");
    cluster.set_policy("a1", ZONES);
    cluster.lose(&["a2", "a1"]);
    cluster.start(&["b1", "b2"]);
    let holder = cluster.until_refused(&["b1", "b2"], "may have been relaxed in between");

    // A member that restarts with the key overwrites the lost primary's position with its own.
    cluster.patroni.kill(holder);
    cluster.start(&[holder]);
    cluster.until_refused(&[holder], "may have been relaxed in between");
    cluster.start(&["a1"]);
    cluster.commit(&cluster.new_primary());
}

#[test]
fn a_zone_that_was_away_while_the_policy_was_relaxed_leads_only_on_the_operators_word() {
    let mut cluster = Cluster::new(ZONES, &ALL);
    cluster.lose(&["b1", "b2"]);
    cluster.set_policy("a1", RELAXED);
    cluster.commit("a1");
    cluster.lose(&["a2", "a1"]);
    cluster.start(&["b1", "b2"]);
    let holder =
        cluster.until_refused(&["b1", "b2"], &format!("could alone have satisfied {RELAXED}"));

    // Restoring the policy now changes nothing. Nor does a member that comes back with an empty disk.
    let setting = format!("syncrep.policy={ZONES}");
    cluster.patroni.patronictl(holder, &["edit-config", "--force", "-p", &setting]).unwrap();
    cluster.until_refused(&[holder], "seen during this election");
    std::fs::remove_dir_all(cluster.patroni.lab.path("a2")).unwrap();
    cluster.start(&["a2"]);
    cluster.patroni.until_true("a2", "SELECT true").unwrap();
    let is_noted = || {
        cluster
            .patroni
            .patronictl(holder, &["show-config"])
            .ok()
            .filter(|it| it.contains("rebuilt:\n  - a2"))
    };
    until("the clone is noted", is_noted).unwrap();
    assert_eq!(cluster.patroni.primary(), None);

    let manual = include_str!("../../../docs/patroni.md");
    let step = manual.lines().find(|line| line.starts_with("patronictl edit-config")).unwrap();
    let step = step.replace("b1", holder) + " --force";
    cluster.patroni.patronictl(holder, &Vec::from_iter(step.split(' ').skip(1))).unwrap();
    assert_eq!(until("it is promoted", || cluster.patroni.primary()).unwrap(), holder);
}

#[test]
fn everything_restarts_and_so_does_a_primary_whose_standbys_are_gone() {
    let names = ["pg-1", "pg-2", "pg-3"];
    let mut cluster = Cluster::new("ANY 1 (*)", &names);
    cluster.under_load("pg-1", |patroni| names.iter().for_each(|name| patroni.kill(name)));
    cluster.patroni.expire(&names).unwrap();
    cluster.start(&["pg-2"]);
    cluster.until_refused(&["pg-2"], "[\"pg-3\"] gave no position");
    cluster.start(&["pg-1"]);
    let primary = cluster.new_primary();
    cluster.start(&["pg-3"]);
    cluster.commit(&primary);
    cluster.patroni.until_streaming(&primary, 2).unwrap();

    names.iter().for_each(|name| cluster.patroni.stop(name).unwrap());
    cluster.start(&names);
    let primary = cluster.new_primary();
    cluster.commit(&primary);

    cluster
        .lose(&Vec::from_iter(BTreeSet::from(names).into_iter().filter(|&name| name != primary)));
    cluster.patroni.kill(&primary);
    cluster.start(&[&primary]);
    assert_eq!(cluster.new_primary(), primary);
}

/// Only two members, no module, TLS with a client's certificate, and a password that is only in a variable.
#[test]
fn it_takes_its_credentials_wherever_patroni_has_them() {
    let mut cluster = Cluster::empty();
    let lab = &cluster.patroni.lab;
    let request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=patroni -addext subjectAltName=IP:127.0.0.1 -keyout api.key -out api.crt";
    output(Command::new("openssl").args(request.split(' ')).current_dir(lab.path(""))).unwrap();
    lab.give_to_postgres("api.key").unwrap();
    let (certificate, key) = (lab.path("api.crt"), lab.path("api.key"));
    let own = json!({
        "restapi": { "certfile": certificate, "keyfile": key, "cafile": certificate, "verify_client": "required" },
        "ctl": { "certfile": certificate, "keyfile": key },
        "postgresql": { "authentication": { "superuser": { "password": "outdated" } } },
    });
    let shared =
        json!({ "postgresql": { "parameters": { "synchronous_standby_names": "ANY 1 (a, b)" } } });
    for name in ["a", "b"] {
        cluster.patroni.configure(name, &shared, &own).unwrap();
        cluster.patroni.set_variable(name, "PATRONI_SUPERUSER_PASSWORD", "admin's secret");
    }
    cluster.start_all(&["a", "b"]);

    let config = cluster.patroni.lab.path("b.d");
    let by_hand = ["pre-promote", config.to_str().unwrap()];
    crate::ctl(&by_hand).assert(3, &["password authentication failed", "not about to promote"]);
    let of_leader = cluster.patroni.lab.path("a.d");
    crate::ctl(&["pre-promote", of_leader.to_str().unwrap()]).assert(3, &["not about to promote"]);
    assert!(!cluster.patroni.patronictl("a", &["show-config"]).unwrap().contains("syncrep:"));
    let run = crate::ctl(&[&by_hand[..], &["--login", "user=postgres"]].concat());
    run.assert(3, &["\"a\" is a primary", "\"b\" has timeline 1", "ANY 1 (a, b)"]);
    assert!(!run.stderr.contains("cannot leave a note"), "{run:?}");

    cluster.under_load("a", |patroni| patroni.kill("a"));
    cluster.patroni.expire(&["a"]).unwrap();
    assert_eq!(cluster.new_primary(), "b");
    assert!(!cluster.patroni.log("b").contains("cannot leave a note"));
}

const ANY_1: &str = "ANY 1 (a, b, c)";

#[test]
fn the_first_member_restarts_before_any_other_has_joined() {
    let mut cluster = Cluster::empty();
    let shared = cluster.patroni.with_module(ANY_1).unwrap();
    cluster.patroni.configure("a", &shared, &json!({})).unwrap();
    cluster.patroni.start_first("a").unwrap();
    cluster.patroni.stop("a").unwrap();
    cluster.start(&["a"]);
    until("it is promoted", || cluster.patroni.primary()).unwrap();
}

/// Patroni compares positions as numbers, so it would elect no other.
#[test]
fn a_former_primary_that_was_never_rewound_gives_way_when_everything_restarts() {
    let mut cluster = Cluster::new(ANY_1, &["a", "b", "c"]);
    cluster.commit("a");
    cluster.patroni.signal("a", Signal::STOP).unwrap();
    ["b", "c"].iter().for_each(|name| cluster.patroni.kill(name));
    let unreplicated = "SET synchronous_commit = local; SELECT pg_logical_emit_message(true, 'x', repeat('x', 3000000))";
    cluster.patroni.sql("a", unreplicated).unwrap();
    cluster.lose(&["a", "b", "c"]);
    cluster.start(&["b", "c"]);
    let primary = cluster.new_primary();
    cluster.commit(&primary);
    until("the history is stored", || {
        cluster.patroni.patronictl("b", &["history"]).ok().filter(|it| it.contains("0"))
    })
    .unwrap();

    cluster.lose(&["b", "c"]);
    cluster.start(&["a"]);
    cluster.until_refused(&["a"], "is on timeline 1");
    // It restarts with the key, so Patroni stores its position in place of the lost primary's.
    cluster.patroni.kill("a");
    cluster.start(&["a"]);
    cluster.until_refused(&["a"], "is on timeline 1");
    cluster.start(&["b", "c"]);
    assert_ne!(cluster.new_primary(), "a");
}

/// It is cloned from another standby while the lost primary still has the leader key, so no hook sees that.
#[test]
fn a_member_that_was_cloned_just_before_the_election_counts_as_lost() {
    let mut cluster = Cluster::empty();
    let shared = cluster.patroni.with_module(ANY_1).unwrap();
    for name in ["a", "b", "c"] {
        let own = json!({ "tags": { "clonefrom": name == "c" } });
        cluster.patroni.configure(name, &shared, &own).unwrap();
    }
    cluster.start_all(&["a", "c", "b"]);
    ["a", "b"].iter().for_each(|name| cluster.patroni.kill(name));
    std::fs::remove_dir_all(cluster.patroni.lab.path("b")).unwrap();
    cluster.start(&["b"]);
    cluster
        .patroni
        .until_true("b", "SELECT now() > modification + '2 s' FROM pg_stat_file('PG_VERSION')")
        .unwrap();
    cluster.patroni.expire(&["a"]).unwrap();
    cluster.until_refused(&["b", "c"], "[\"b\"] gave no position");
    cluster.start(&["a"]);
    let primary = cluster.new_primary();

    // A fresh clone may lead, once another member vouches for it.
    let other = if primary == "b" { "a" } else { "b" };
    cluster.patroni.until_streaming(&primary, 2).unwrap();
    cluster.switch_over(&primary, other);
}

#[test]
fn a_standby_cluster_is_promoted_on_the_operators_word() {
    let mut cluster = Cluster::empty();
    let lab = &cluster.patroni.lab;
    let remote = lab.primary("remote", 1).unwrap();
    let roles = "CREATE ROLE admin LOGIN SUPERUSER PASSWORD 'admin''s secret'; CREATE ROLE replicator LOGIN REPLICATION";
    lab.sql(&remote, roles).unwrap();
    let shared = json!({ "standby_cluster": { "host": "127.0.0.1", "port": remote.port } });
    cluster.patroni.configure("x", &shared, &json!({})).unwrap();
    cluster.start(&["x"]);
    until("it follows", || {
        cluster.patroni.log("x").contains("the standby leader with the lock").then_some(())
    })
    .unwrap();
    cluster
        .patroni
        .patronictl("x", &["edit-config", "--force", "-s", "standby_cluster=null"])
        .unwrap();
    cluster.until_refused(&["x"], "accept_loss=NAME");
    let word = ["edit-config", "--force", "-s", "syncrep.accept_loss=x"];
    cluster.patroni.patronictl("x", &word).unwrap();
    until("it is promoted", || cluster.patroni.primary()).unwrap();
}
