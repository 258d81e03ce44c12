use fastrand::Rng;
use support::reference::{NAMES, Rule, Voter};

use super::*;

/// The record after these primaries have used these policies, oldest first.
fn record(entries: &[(&str, &str)]) -> ClusterRecord {
    let mut record = ClusterRecord::new("test", "a".parse().unwrap()).unwrap();
    let mut entries =
        entries.iter().map(|(primary, policy)| Entry::new(policy.parse().unwrap(), primary));
    record.keep_only(entries.next().unwrap()).unwrap();
    entries.for_each(|entry| record.add(entry).unwrap());
    record
}

/// Of a node that is whole, with these terms and their starts.
fn report(name: &str, terms: &[(u64, u64)], flushed: u64) -> Report {
    let begin = |history: History, &(term, start): &(u64, u64)| {
        history.begin(Term::new(term), start.into()).unwrap()
    };
    let state = NodeState::new(name, &record(&[("a", "a")])).unwrap();
    let state = NodeState { history: terms.iter().fold(History::default(), begin), ..state };
    Report { is_rebuilding: false, ..Report::of(&state, flushed.into()) }
}

fn choose(
    record: &ClusterRecord,
    all: impl IntoIterator<Item = Report>,
) -> Result<String, Refusal> {
    let mut reports = Reports::new(record.clone(), "b");
    all.into_iter().for_each(|report| reports.add(report));
    reports.choose().map(|choice| choice.source.name)
}

fn needed(record: &ClusterRecord, fenced: &[&str]) -> Vec<String> {
    match choose(record, fenced.iter().map(|name| report(name, &[], 0))) {
        Err(Refusal::Unfenced { nodes, .. }) => nodes,
        outcome => outcome.map(|_| Vec::new()).unwrap(),
    }
}

/// By brute force: some set of the standbys that are not fenced, with any of the others lagging
/// beside them or absent, gets a commit confirmed.
#[test]
fn a_failover_blocks_exactly_when_the_others_could_have_confirmed_alone() {
    let mut outcomes = [0; 2];
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let (rule, is_fenced) = (Rule::random(&mut rng), [(); 6].map(|()| rng.bool()));
        if rule.to_string().contains('*') {
            continue;
        }
        let could_confirm = (0..3_usize.pow(5)).any(|case| {
            let voters = (1..6).filter_map(|slot| {
                let position = match case / 3_usize.pow(slot as u32 - 1) % 3 {
                    0 => return None,
                    2 if !is_fenced[slot] => 2,
                    _ => 1,
                };
                Some(Voter {
                    name: NAMES[slot].into(),
                    identity: NAMES[slot].into(),
                    slot,
                    position,
                })
            });
            rule.decide(&Vec::from_iter(voters)) == Some(2)
        });
        let fenced = (1..6).filter(|&slot| is_fenced[slot]).map(|slot| NAMES[slot]);
        let needed = needed(
            &record(&[("a", &rule.to_string())]),
            &Vec::from_iter(fenced.chain(["unlisted"])),
        );
        assert_eq!(!needed.is_empty(), could_confirm, "{rule} with {is_fenced:?}");
        outcomes[usize::from(could_confirm)] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 30), "{outcomes:?}");
}

#[test]
fn a_refusal_names_the_nodes_that_are_still_needed_under_every_policy() {
    let record =
        record(&[("a", "ANY 2 (a, b, c, d)"), ("a", "ALL (b, D)"), ("a", "FIRST 1 (b, e)")]);
    assert_eq!(
        choose(&record, [report("b", &[], 0)]).unwrap_err().to_string(),
        r#"more of ["a", "c", "d", "e"] must be fenced: they alone may hold commits made under ANY 2 (a, b, c, d) or under FIRST 1 (b, e)"#
    );
}

#[test]
fn a_primary_answers_for_its_own_policies_and_its_predecessors() {
    let record = record(&[("a", "ANY 1 (a, b, c)"), ("b", "ANY 1 (a, b, c)")]);
    assert_eq!(needed(&record, &["b"]), [""; 0]);
    assert_eq!(needed(&record, &["a"]), ["b", "c"]);
}

#[test]
fn a_primary_of_an_earlier_release_that_sent_before_it_synced_does_not() {
    let mut record = record(&[("a", "ANY 1 (b, c)")]);
    record
        .keep_only(Entry { primary: Some(("a".into(), false)), ..record.latest().clone() })
        .unwrap();
    assert_eq!(needed(&record, &["a"]), ["b", "c"]);
}

#[test]
fn after_an_empty_policy_only_the_primary_will_do() {
    let record = record(&[("a", "b"), ("a", "")]);
    let refusal = choose(&record, [report("b", &[], 0)]).unwrap_err().to_string();
    assert!(
        refusal.starts_with(r#"more of ["a"]"#) && refusal.ends_with("without a policy"),
        "{refusal}"
    );
    assert_eq!(needed(&record, &["a"]), [""; 0]);
}

#[test]
fn the_first_failover_needs_every_node_though_all_are_new() {
    let record = ClusterRecord::new("test", "ANY 2 (a, b, c)".parse().unwrap()).unwrap();
    let new = |name, end| Report { is_rebuilding: true, ..report(name, &[], end) };
    assert_eq!(needed(&record, &["a", "b"]), ["c"]);
    assert_eq!(choose(&record, [new("a", 1), new("b", 0), new("c", 2)]), Ok("c".into()));
}

#[test]
fn a_node_that_is_rebuilding_or_not_on_the_roster_is_not_fenced() {
    let (mut record, mut runs) = (record(&[("a", "ANY 1 (b, c)")]), Runs::default());
    runs.begin_another();
    record.enrol("B", &runs);
    runs.begin_another();
    let b = Report { runs, ..report("b", &[], 0) };
    assert!(choose(&record, [b.clone(), report("c", &[], 0)]).is_ok());
    for b in [Report { is_rebuilding: true, ..b.clone() }, Report { runs: Runs::default(), ..b }] {
        let refusal = choose(&record, [b, report("c", &[], 0)]).unwrap_err();
        assert!(matches!(refusal, Refusal::Unfenced { rebuilding, .. } if rebuilding == ["b"]));
    }
}

#[test]
fn the_latest_term_beats_the_longest_log() {
    // b knows of term 4, but has not got there.
    let all =
        [report("a", &[(2, 10)], 900), report("b", &[(4, 30)], 29), report("C", &[(3, 20)], 20)];
    assert_eq!(choose(&record(&[("a", "ANY 1 (b, c)")]), all), Ok("C".into()));
}

#[test]
fn a_log_that_cannot_be_read_is_passed_over_only_if_the_others_are_enough() {
    let record = record(&[("a", "ANY 1 (b, c)")]);
    let unreadable = |name| Report { unreadable: Some(String::new()), ..report(name, &[], 9) };
    assert_eq!(
        choose(&record, [unreadable("a"), report("b", &[], 4), report("c", &[], 5)]),
        Ok("c".into())
    );
    assert!(choose(&record, [report("b", &[], 4), unreadable("c")]).is_err());
}

#[test]
fn a_log_that_lacks_what_some_node_knows_was_confirmed_wins_only_after_an_accepted_loss() {
    let record = record(&[("a", "ANY 1 (b, c)")]);
    let lost = || report("a", &[(2, 0), (3, 10)], 10);
    let b = Report { confirmed: Lsn::new(100), ..report("b", &[(2, 0)], 100) };
    assert_eq!(choose(&record, [lost(), b.clone(), report("c", &[(2, 0)], 0)]), Ok("b".into()));

    let b = Report { unreadable: Some(String::new()), ..b };
    let refusal = choose(&record, [lost(), b.clone()]).unwrap_err();
    assert_eq!(
        refusal,
        Refusal::ConfirmedWalMissing { node: "b".into(), missing: Lsn::new(10)..Lsn::new(100) }
    );
    let record = record.changed(|record| record.give_up_on_the_rest("a".parse().unwrap())).unwrap();
    assert_eq!(choose(&record, [lost(), b]), Ok("a".into()));
}
