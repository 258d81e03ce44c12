//! Edits, reloads, crashes and restarts in any order, against a model of what should be in force.
//!
//! `SYNCREP_RELOAD_STEPS` sets how many; by default 120.

use std::fs;

use fastrand::Rng;
use pg_syncrep_lab::configure;
use syncrep::Policy;
use syncrep_lab::{Signal, Wire};

use crate::rig::{Rig, signal};

const POLICIES: [&str; 4] = ["a", "ANY 1 (*)", "ANY 1 (a, cdc)", ""];
const LISTS: [&str; 3] = ["", "cdc", "x, CDC"];

/// What is wrong with the file's last line.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    BadPolicy,
    BadList,
    Misspelt,
    /// PostgreSQL abandons the whole reload for these two.
    HalfWritten,
    UnknownSetting,
}

/// The policy, and the non-voters.
type Pair = [&'static str; 2];

#[derive(Debug, Default)]
struct Model {
    file: Pair,
    flaw: Option<Flaw>,
    altered: [Option<&'static str>; 2],
    in_force: Pair,
    is_held_back: bool,
}

impl Model {
    fn text(&self) -> String {
        let names = ["syncrep.policy", "syncrep.non_voting"];
        let lines = names.iter().zip(self.file).filter(|(_, value)| !value.is_empty());
        String::from_iter(lines.map(|(name, value)| format!("{name} = '{value}'\n")))
            + match self.flaw {
                None => "",
                Some(Flaw::BadPolicy) => "syncrep.policy = 'ANY 1 (a,'",
                Some(Flaw::BadList) => "syncrep.non_voting = 'cdc-1'",
                Some(Flaw::Misspelt) => "syncrep.nonvoting = 'cdc'",
                Some(Flaw::HalfWritten) => "syncrep.non_voting = 'cd",
                Some(Flaw::UnknownSetting) => "no_such_setting = 1",
            }
    }

    /// `ALTER SYSTEM` overrules a bad value too.
    fn is_good(&self) -> bool {
        match self.flaw {
            Some(Flaw::BadPolicy) => self.altered[0].is_some(),
            Some(Flaw::BadList) => self.altered[1].is_some(),
            flaw => flaw.is_none(),
        }
    }

    fn read(&mut self) {
        self.is_held_back = !self.is_good();
        if self.is_good() {
            self.in_force = [0, 1].map(|index| self.altered[index].unwrap_or(self.file[index]));
        }
    }

    fn lets_cdc_confirm(&self) -> bool {
        self.in_force[0].contains(['*', 'c']) && self.in_force[1].is_empty()
    }
}

#[test]
fn what_is_in_force_is_what_a_reload_accepted_and_what_is_shown() {
    let steps = std::env::var("SYNCREP_RELOAD_STEPS").map_or(120, |it| it.parse().unwrap());
    let mut rig = Rig::with("shared_preload_libraries = pg_syncrep");
    let (mut rng, mut model) = (Rng::with_seed(30), Model::default());
    let file = rig.lab.path("primary/ours.conf");
    configure(&rig.lab, "primary", "include_if_exists = 'ours.conf'").unwrap();
    let version = |rig: &Rig| rig.sql("SELECT policy_version FROM syncrep.status");
    let after_publishing = |rig: &Rig, act: &dyn Fn()| {
        let before = version(rig);
        act();
        crate::until("the worker publishes", || version(rig) != before);
    };
    for step in 0..steps {
        let action = rng.u8(..20);
        match action {
            0..=6 => {
                use Flaw::*;
                model.file = [rng.choice(POLICIES).unwrap(), rng.choice(LISTS).unwrap()];
                let flaws = [BadPolicy, BadList, Misspelt, HalfWritten, UnknownSetting];
                model.flaw = rng.choice(flaws).filter(|_| rng.bool());
                fs::write(&file, model.text()).unwrap();
            }
            7..=8 => {
                let (name, index, values) =
                    rng.choice([("policy", 0, &POLICIES[..]), ("non_voting", 1, &LISTS)]).unwrap();
                model.altered[index] = rng.choice(values).copied().filter(|_| rng.bool());
                let value = model.altered[index].map_or("DEFAULT".into(), |it| format!("'{it}'"));
                rig.sql(&format!("ALTER SYSTEM SET syncrep.{name} = {value}"));
            }
            9..=15 => {
                after_publishing(&rig, &|| drop(rig.sql("SELECT pg_reload_conf()")));
                model.read();
            }
            16 if rng.bool() => after_publishing(&rig, &|| signal(&rig.worker(), Signal::TERM)),
            18..=19 if model.is_good() => {
                rig.restart();
                model.read();
            }
            _ => rig.crash(),
        }
        check(&rig, &model, &format!("step {step}, action {action}: {model:?}"));
    }
}

fn check(rig: &Rig, model: &Model, context: &str) {
    rig.until_sql(
        "SELECT count(*) FROM syncrep.status WHERE problem LIKE '%has not started%'",
        "0",
    );
    // After a crash, the policy shows as enforced only once the new checkpointer has started.
    rig.until_sql("SELECT enforced OR policy = '' FROM syncrep.status", "t");
    let [policy, list] = model.in_force;
    let shown = rig.sql(
        "SELECT policy, enforced, current_setting('syncrep.policy'), current_setting('syncrep.non_voting'), \
         EXISTS (SELECT FROM syncrep.lint() WHERE lint LIKE '%earlier values%') FROM syncrep.status",
    );
    let [is_enforced, is_held_back] =
        [!policy.is_empty(), model.is_held_back].map(|it| if it { "t" } else { "f" });
    let parsed: Policy = policy.parse().unwrap();
    assert_eq!(
        shown,
        format!("{parsed}|{is_enforced}|{policy}|{list}|{is_held_back}"),
        "{context}"
    );

    // And commits do as that says.
    if policy.is_empty() {
        let (mut client, _) = Wire::log_in(rig.primary.port, &[]);
        client.send(b"Q", b"SELECT pg_logical_emit_message(true, 'x', 'x')\0");
        return assert!(client.is_acknowledged());
    }
    let mut commit = rig.commit();
    let cdc = rig.standby_at("cdc", rig.wal_end());
    assert_eq!(rig.waiting() == 0, model.lets_cdc_confirm(), "{context}");
    let a = rig.standby_at("a", rig.wal_end());
    assert!(commit.is_acknowledged());
    [a, cdc].into_iter().for_each(|standby| rig.disconnect(standby));
}
