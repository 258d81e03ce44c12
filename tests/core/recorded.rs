//! Plays what real PostgreSQL did, and the cases in which we must do better.

#[path = "../../examples/replay/scenario.rs"]
mod scenario;

use scenario::Scenario;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use syncrep::Policy;

fn lines<T: DeserializeOwned>(text: &str) -> Vec<T> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn differences(scenario: &Scenario) -> Vec<String> {
    scenario.differences(&scenario.play().unwrap())
}

fn assert_all_match(text: &str, count: usize) {
    let scenarios: Vec<Scenario> = lines(text);
    assert_eq!(scenarios.len(), count);
    let differences: Vec<_> = scenarios.iter().flat_map(differences).collect();
    assert_eq!(differences, [""; 0]);
}

#[test]
fn releases_priorities_and_sync_states_are_those_of_postgres() {
    assert_all_match(include_str!("../data/release.jsonl"), 266);
}

#[test]
fn safety_cases_end_as_required() {
    assert_all_match(include_str!("../data/safety.jsonl"), 22);
}

#[test]
fn the_grammar_is_that_of_postgres() {
    #[derive(serde::Deserialize)]
    struct Case {
        input: String,
        accepted: bool,
    }
    let cases: Vec<Case> = lines(include_str!("../data/names.jsonl"));
    assert_eq!(cases.len(), 342);

    let mut differing = Vec::new();
    for Case { input, accepted } in &cases {
        let parsed = input.parse::<Policy>();
        if let Ok(policy) = &parsed {
            assert_eq!(policy.to_string().parse().as_ref(), Ok(policy), "{input:?}");
            assert_eq!(policy.is_postgres_compatible(), *accepted, "{input:?}");
        }
        if parsed.is_ok() != *accepted {
            differing.push((
                input.as_str(),
                parsed.err().map(|error| error.to_string().contains("is not between")),
            ));
        }
    }
    let wrapped = Some(true);
    assert_eq!(
        differing,
        [
            ("ANY 1 (a, ANY 1 (b))", None),
            ("4294967297(a)", wrapped),
            ("9223372032559808513(a)", wrapped)
        ]
    );
}

/// Where we differ on purpose: the step, from 1, at which wait 1 ends and how; and the last
/// step's sync states.
type Pin = (&'static str, Option<(usize, &'static str)>, &'static [&'static str]);

const PINNED: &[Pin] = &[
    ("same-name-twice-any", None, &["quorum", "quorum", "quorum"]),
    ("same-name-twice-first", None, &["sync", "sync", "sync"]),
    ("apply-zero-in-earlier-slot", None, &["sync", "sync"]),
    ("apply-zero-in-later-slot-then-third-standby", None, &["sync", "sync", "potential"]),
    ("name-over-63-bytes", Some((5, "confirmed")), &["async"]),
    ("name-not-ascii", Some((5, "confirmed")), &["async"]),
    ("count-wraps-at-32-bits", Some((6, "not_required")), &["async", "async"]),
];

#[test]
fn each_quirk_matches_or_is_pinned_and_documented() {
    let scenarios: Vec<Scenario> = lines(include_str!("../data/quirks.jsonl"));
    assert_eq!(scenarios.len(), 19);
    let mut pinned = 0;
    for scenario in &scenarios {
        let name = &scenario.name;
        assert!(include_str!("../../docs/postgres.md").contains(&format!("`{name}`")), "{name}");
        let Some((_, ending, sync_states)) = PINNED.iter().find(|pin| pin.0 == name) else {
            assert_eq!(differences(scenario), [""; 0]);
            continue;
        };
        pinned += 1;
        assert_ne!(differences(scenario), [""; 0], "{name} needs no pin");
        let steps = scenario.play().unwrap();
        let ended = (1..).zip(&steps).find_map(|(n, step)| Some((n, *step.outcomes.get(&1)?)));
        assert_eq!(ended, *ending, "{name}");
        let last = steps.last().unwrap().standbys.iter().map(|row| &row.sync_state);
        assert_eq!(last.collect::<Vec<_>>(), *sync_states, "{name}");
    }
    assert_eq!(pinned, PINNED.len());
}

/// The recording has no end of WAL, so it matches only because its log is played as endless.
#[test]
fn the_reply_that_postgres_believed_is_refused_once_the_wal_has_an_end() {
    let mut quirks: Vec<Value> = lines(include_str!("../data/quirks.jsonl"));
    quirks.retain(|scenario| scenario["name"] == "reply-beyond-end-of-wal");
    quirks[0]["steps"].as_array_mut().unwrap().insert(0, json!({"op": "wal_end", "lsn": 400}));
    let steps = serde_json::from_value::<Scenario>(quirks.remove(0)).unwrap().play().unwrap();
    assert!(steps[5].refused);
    assert!(steps.iter().flat_map(|step| step.outcomes.values()).all(|&how| how != "confirmed"));
}

#[test]
fn the_player_reports_each_kind_of_difference() {
    let step = json!({
        "op": "wait", "id": 1, "mode": "flush", "lsn": 1,
        "refused": true, "outcomes": {"1": "confirmed"}, "settled": [],
        "standbys": [{"id": 0, "priority": 1, "sync_state": "sync"}],
    });
    let scenario = serde_json::from_value(json!({"name": "wrong", "steps": [step]})).unwrap();
    assert_eq!(differences(&scenario).len(), 4);
}
