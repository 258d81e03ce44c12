use fastrand::Rng;
use syncrep::failover::Publishes::{AfterSync, BeforeSync};
use syncrep::failover::{ClusterRecord, Failover, NodeState, Refusal};
use syncrep::{Lsn, Policy};

use crate::machine::{Machine, at_once, cluster, history, new_store, record_in};
use crate::memory::MemoryStore;
use crate::reference::{NAMES, Rule, Voter};
use crate::support::policy;

fn fenced<'a>(
    store: &MemoryStore,
    machines: impl IntoIterator<Item = &'a mut Machine>,
) -> Failover {
    let mut failover = at_once(Failover::begin(store)).unwrap();
    for machine in machines {
        assert!(failover.add(machine.report_to(&failover)));
    }
    failover
}

fn needed(failover: &Failover) -> Vec<String> {
    match failover.check() {
        Err(Refusal::Unfenced { nodes, .. }) => nodes,
        outcome => outcome.map(|()| Vec::new()).unwrap(),
    }
}

/// By brute force: some set of the standbys that are not fenced, with any of the others lagging
/// beside them or absent, gets a commit confirmed.
#[test]
fn a_failover_blocks_exactly_when_the_others_could_have_confirmed_alone() {
    let mut outcomes = [0; 2];
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let rule = Rule::random(&mut rng);
        if rule.to_string().contains('*') {
            continue;
        }
        let (store, _primary, mut machines) = cluster::<6>(&rule.to_string(), BeforeSync);
        let is_fenced = [(); 6].map(|()| rng.bool());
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
            rule.decide(&voters.collect::<Vec<_>>()) == Some(2)
        });
        // The policy that the record began with counts `a` too, until it is pruned.
        if record_in(&store).policies().len() == 1 {
            let failover = fenced(
                &store,
                machines.iter_mut().zip(is_fenced).filter_map(|(m, is)| is.then_some(m)),
            );
            assert_eq!(failover.check().is_err(), could_confirm, "{rule} with {is_fenced:?}");
            outcomes[usize::from(could_confirm)] += 1;
        }
    }
    assert!(outcomes.iter().all(|&count| count > 30), "{outcomes:?}");
}

#[test]
fn a_refusal_names_the_nodes_that_are_still_needed_under_every_policy() {
    let (store, mut primary, [_, mut b, _, _]) = cluster("ANY 2 (a, b, c, d)", BeforeSync);
    at_once(primary.set_policy(policy("ALL (b, D)"))).unwrap();
    at_once(primary.set_policy(policy("FIRST 1 (b, e)"))).unwrap();
    let failover = fenced(&store, [&mut b]);
    assert_eq!(failover.nodes().into_iter().collect::<Vec<_>>(), ["a", "b", "c", "d", "e"]);
    assert_eq!(
        failover.decide(|_| true).unwrap_err().to_string(),
        r#"more of ["c", "d", "e"] must be fenced: they alone may hold commits made under ANY 2 (a, b, c, d) or under FIRST 1 (b, e)"#
    );
}

#[test]
fn a_primary_that_syncs_first_is_enough_by_itself() {
    let (store, _primary, [mut a, mut b, _]) = cluster("ANY 1 (b, c)", AfterSync);
    assert_eq!(needed(&fenced(&store, [&mut b])), ["a", "c"]);
    assert_eq!(needed(&fenced(&store, [&mut a])), [""; 0]);

    let (store, _primary, [mut a, _, _]) = cluster("ANY 1 (b, c)", BeforeSync);
    assert_eq!(needed(&fenced(&store, [&mut a])), ["b", "c"]);
}

#[test]
fn after_an_empty_policy_only_the_primary_will_do() {
    let (store, mut primary, [mut a, mut b]) = cluster("b", BeforeSync);
    at_once(primary.set_policy(Policy::empty())).unwrap();
    let refusal = fenced(&store, [&mut b]).check().unwrap_err();
    assert!(
        refusal.to_string().starts_with(r#"more of ["a"]"#)
            && refusal.to_string().ends_with("made without a policy")
    );
    assert_eq!(fenced(&store, [&mut a, &mut b]).check(), Ok(()));
}

#[test]
fn a_node_that_lost_its_disk_is_not_fenced_until_it_has_caught_up() {
    let (store, primary, [a, _, mut c]) = cluster("ANY 1 (b, c)", BeforeSync);
    let mut b = Machine::new("b", &store);
    assert!(
        b.receiver.state().is_rebuilding()
            && b.receiver.state().promised() == primary.office().term()
    );
    let mut blank = Machine::open(b.receiver.state().clone(), b"");
    drop(b.catch_up(&primary, &a.log));

    let refusal = fenced(&store, [&mut blank, &mut c]).check().unwrap_err();
    assert!(
        refusal
            .to_string()
            .ends_with(r#"["b"] answered, but have not caught up since they were new"#)
    );
    assert_eq!(fenced(&store, [&mut b, &mut c]).check(), Ok(()));
}

#[test]
fn accepting_loss_lets_the_survivors_go_on() {
    let (store, _primary, [_, mut b, mut c, _]) = cluster("ANY 1 (b, c, d)", AfterSync);
    assert!(fenced(&store, [&mut b, &mut c]).check().is_err());
    let accept_loss = |text| at_once(ClusterRecord::accept_loss(&store, policy(text)));
    assert!(accept_loss("").is_err());
    accept_loss("ANY 2 (b, c)").unwrap();
    // Either of them may be the only one that is left with some commit.
    assert_eq!(needed(&fenced(&store, [&mut b])), ["c"]);
    drop(b.take_over(&mut [&mut c], &store, AfterSync));
    // That holds until a policy is established.
    assert_eq!(needed(&fenced(&store, [&mut c])), ["b"]);
}

#[test]
fn a_primary_that_syncs_first_has_all_that_its_predecessors_confirmed_too() {
    let (store, _old, [_, mut b, mut c]) = cluster("ANY 1 (a, b, c)", AfterSync);
    let _new = b.take_over(&mut [&mut c], &store, AfterSync);
    assert_eq!(record_in(&store).policies().len(), 2);
    assert_eq!(fenced(&store, [&mut b]).check(), Ok(()));

    // That does not hold the other way round.
    let (store, _old, [mut a, mut b, mut c]) = cluster("ANY 1 (a, b, c)", AfterSync);
    let _new = b.take_over(&mut [&mut c], &store, AfterSync);
    assert_eq!(needed(&fenced(&store, [&mut a])), ["b", "c"]);
}

#[test]
fn the_latest_term_beats_the_longest_log_and_a_node_that_may_not_lead_hands_it_on() {
    let store = new_store("ANY 1 (a, b, c)");
    (0..3).for_each(|_| drop(at_once(Failover::begin(&store))));
    let machine = |name, terms: &[(u64, u64)], end| {
        let state = NodeState::new(name, &record_in(&store)).unwrap();
        Machine::open(state.with_history(history(terms)), &vec![0; end])
    };
    // c knows of term 4, but has not got there.
    let mut machines =
        [machine("a", &[(2, 10)], 900), machine("B", &[(3, 20)], 20), machine("c", &[(4, 30)], 29)];
    let reports = machines.each_ref().map(|machine| machine.receiver.report().unwrap());
    assert_eq!(
        reports.each_ref().map(|r| (r.name(), r.last_term().get(), r.flushed())),
        [("a", 2, Lsn::new(900)), ("B", 3, Lsn::new(20)), ("c", 1, Lsn::new(29))]
    );

    let mut choose = |may_lead: &[&str]| {
        let choice = fenced(&store, &mut machines).decide(|name| may_lead.contains(&name))?;
        Ok((choice.leader().to_owned(), choice.source().map(String::from)))
    };
    assert_eq!(choose(&["a", "B", "c"]), Ok(("B".into(), None)));
    assert_eq!(choose(&["a", "c"]), Ok(("a".into(), Some("B".into()))));
    assert_eq!(choose(&[]), Err(Refusal::NobodyMayLead));

    let mut later = at_once(Failover::begin(&store)).unwrap();
    assert!(!reports.into_iter().any(|report| later.add(report)));
}
