//! Plays the recorded scenarios with real backends and scripted standbys. After each step the same
//! commits must be released, and the same roles shown, as in the library's replay. The library's
//! own tests hold that replay to what PostgreSQL did, or to the release rules where they differ.
//!
//! A backend cannot be made to queue late, so all of a scenario's commits wait from its start. Each
//! is compared from its own step on, unless it ends because the policy is empty: here that waits.

#[allow(dead_code)]
#[path = "../../../../examples/replay/scenario.rs"]
mod replay;

use std::collections::{BTreeMap, BTreeSet};

use pg_syncrep_lab::configuration;
use serde_json::Value;
use syncrep_lab::Wire;

use crate::rig::Rig;
use crate::until;

/// Each level, and the `synchronous_commit` that waits for it.
const LEVELS: [(&str, &str); 3] =
    [("write", "remote_write"), ("flush", "on"), ("apply", "remote_apply")];

#[test]
fn what_postgres_recorded() {
    assert_eq!(play_all(include_str!("../../../../tests/data/release.jsonl")), (266, vec![]));
}

#[test]
fn quirks() {
    let (played, left_out) = play_all(include_str!("../../../../tests/data/quirks.jsonl"));
    assert_eq!(left_out, ["reply-beyond-end-of-wal", "name-over-63-bytes", "name-not-ascii"]);
    assert_eq!(played, 16);
}

#[test]
fn safety_cases() {
    let (played, left_out) = play_all(include_str!("../../../../tests/data/safety.jsonl"));
    assert_eq!((played, left_out.len()), (14, 8), "{left_out:?}");
}

/// A client cannot choose its state, identity or vote, or a name that PostgreSQL would rewrite.
/// Other tests have the end of WAL and cancelling.
fn can_be_played(step: &Value) -> bool {
    match step["op"].as_str().unwrap() {
        "connect" => {
            let name = step["name"].as_str().unwrap();
            let is_plain = ["identity", "voting", "state"].iter().all(|key| step[key].is_null());
            is_plain && name.is_ascii() && name.len() < 64
        }
        "reply" => step["flush"].as_u64() < Some(1_000_000),
        op => ["config", "disconnect", "wait"].contains(&op),
    }
}

/// Returns how many were played, and the names of the others.
fn play_all(file: &str) -> (usize, Vec<String>) {
    let (rig, mut played, mut left_out) =
        (Rig::with(&(configuration("") + "synchronous_standby_names = pg_syncrep")), 0, Vec::new());
    for line in file.lines() {
        let scenario: Value = serde_json::from_str(line).unwrap();
        let (name, steps) =
            (scenario["name"].as_str().unwrap(), scenario["steps"].as_array().unwrap());
        if steps.iter().all(can_be_played) {
            let expected = serde_json::from_str::<replay::Scenario>(line).unwrap().play().unwrap();
            Player::new(&rig, steps).play(name, steps, &expected);
            played += 1;
        } else {
            left_out.push(name.to_owned());
        }
    }
    (played, left_out)
}

struct Commit {
    id: u64,
    level: &'static str,
    client: Wire,
}

struct Player<'a> {
    rig: &'a Rig,
    /// A real position for each of the scenario's, in the same order.
    positions: BTreeMap<u64, u64>,
    /// Those that still wait, in the order of their positions.
    commits: Vec<Commit>,
    released: BTreeSet<u64>,
    standbys: BTreeMap<u64, (Wire, String)>,
}

impl<'a> Player<'a> {
    fn new(rig: &'a Rig, steps: &[Value]) -> Self {
        let fields =
            steps.iter().flat_map(|step| ["write", "flush", "apply", "lsn"].map(|it| &step[it]));
        let wanted: BTreeSet<_> = fields.filter_map(Value::as_u64).filter(|&it| it > 0).collect();
        let (mut positions, mut commits) = (BTreeMap::from([(0, 0)]), Vec::new());
        let mut real = rig.wal_end();
        for position in wanted {
            // Unless a commit is there, it falls inside the next record.
            real += 1;
            for step in steps.iter().filter(|step| step["lsn"] == position) {
                let (level, setting) = LEVELS.into_iter().find(|it| step["mode"] == it.0).unwrap();
                let (id, client) = (step["id"].as_u64().unwrap(), rig.commit_with(setting));
                commits.push(Commit { id, level, client });
                real = rig.wal_end();
            }
            positions.insert(position, real);
        }
        rig.write_wal(300);
        Self { rig, positions, commits, released: BTreeSet::new(), standbys: BTreeMap::new() }
    }

    fn play(mut self, name: &str, steps: &[Value], expected: &[replay::Observed]) {
        let mut begun = BTreeSet::new();
        for (number, (step, expected)) in (1..).zip(steps.iter().zip(expected)) {
            let context = format!("{name}, step {number}");
            begun.extend(step["id"].as_u64().filter(|_| step["op"] == "wait"));
            assert_eq!(self.apply(step).is_err(), expected.refused, "{context}");

            let outcome = |id: &u64| expected.outcomes.get(id).copied();
            begun.retain(|id| outcome(id) != Some("not_required"));
            let confirmed: BTreeSet<_> = begun.iter().filter(|id| outcome(id).is_some()).collect();
            until(&context, || {
                self.collect_released();
                let released: BTreeSet<_> = begun.intersection(&self.released).collect();
                assert!(released.is_subset(&confirmed), "{context}: {released:?} were released");
                released == confirmed
            });
            for replay::Row { id, priority, sync_state } in &expected.standbys {
                let pid = &self.standbys[id].1;
                let role = format!(
                    "SELECT sync_priority, sync_state FROM syncrep.standbys WHERE pid = {pid}"
                );
                assert_eq!(self.rig.sql(&role), format!("{priority}|{sync_state}"), "{context}");
            }
        }
        self.standbys.into_values().for_each(|(standby, _)| self.rig.disconnect(standby));
        self.rig.set_policy("last");
        self.rig.disconnect(self.rig.standby_at("last", self.rig.wal_end()));
        self.rig.set_policy("");
    }

    fn apply(&mut self, step: &Value) -> Result<(), String> {
        let id = step["id"].as_u64().unwrap_or_default();
        match step["op"].as_str().unwrap() {
            "config" => {
                let policy = step["value"].as_str().unwrap();
                // ALTER SYSTEM cannot store a line break.
                self.rig.try_set(&[("syncrep.policy", &policy.replace('\n', " "))])?;
                self.rig.until_in_force(policy);
            }
            "connect" => {
                let standby = self.rig.standby(step["name"].as_str().unwrap());
                let pid = self.rig.pid_of(&standby);
                self.standbys.insert(id, (standby, pid));
            }
            "disconnect" => self.rig.disconnect(self.standbys.remove(&id).unwrap().0),
            "reply" => {
                let reply = LEVELS.map(|(level, _)| self.positions[&step[level].as_u64().unwrap()]);
                self.standbys.get_mut(&id).unwrap().0.reply_to_postgres(reply);
            }
            _ => {}
        }
        Ok(())
    }

    /// A queue loses its lowest commits first. Each of those must then be answered.
    fn collect_released(&mut self) {
        let waiting = self.rig.sql("SELECT waiting FROM syncrep.levels");
        for ((level, _), waiting) in LEVELS.into_iter().zip(waiting.lines()) {
            let before = self.commits.iter().filter(|it| it.level == level).count();
            let gone = before - waiting.parse::<usize>().unwrap();
            for mut commit in self.commits.extract_if(.., |it| it.level == level).take(gone) {
                assert!(commit.client.is_acknowledged());
                self.released.insert(commit.id);
            }
        }
    }
}
