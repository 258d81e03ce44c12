use std::pin::pin;
use std::task::Poll;

use crate::cluster::engine::rig::*;
use crate::cluster::leader::MemberChange;

const ALL: &str = "ANY 1 (a, b, c)";

fn policies(cluster: &Cluster) -> Vec<String> {
    cluster.record().policies().map(ToString::to_string).collect()
}

#[test]
fn a_node_joins_the_policy_only_once_a_failover_can_count_on_it() {
    let (mut cluster, leader) = Cluster::led("ALL (b, c)");
    let mut adding = pin!(leader.add_node("d"));
    assert!(cluster.drive(adding.as_mut()).is_pending());
    cluster.open("d");
    // It has all the WAL, but has yet to store that it is no longer rebuilding.
    cluster.node("d").hangs = &["store promise 2, history 2, synced 4"];
    cluster.pass(MOMENT);
    assert!(cluster.node("d").log == b"one " && cluster.state("d").is_rebuilding());
    assert_eq!(policies(&cluster), ["ALL (b, c)"]);
    cluster.commit_many(&leader, 1);

    cluster.heal("d");
    cluster.pass(MOMENT);
    assert!(matches!(poll_once(adding), Poll::Ready(Ok(()))));
    assert_eq!(policies(&cluster), ["ALL (b, c, d)"]);
}

#[test]
fn a_replica_joins_only_once_it_has_loaded_its_base() {
    let (mut cluster, leader) = Cluster::of_replicas(ALL);
    cluster.commit_many(&leader, 50);
    let mut replacing = pin!(leader.replace_node("b", "d"));
    cluster.node("d").hangs = &["load base"];
    cluster.open_replica("d", Machine::default());
    assert!(cluster.drive(replacing.as_mut()).is_pending());
    cluster.pass(2 * MOMENT);
    assert_eq!(policies(&cluster), [ALL]);
    cluster.heal("d");
    cluster.pass(MOMENT);
    assert!(matches!(poll_once(replacing), Poll::Ready(Ok(()))));
}

#[test]
fn a_removal_that_is_asked_for_again_still_waits_for_the_old_policy_to_go() {
    let (mut cluster, leader) = Cluster::led(ALL);
    cluster.node("c").hangs = &["sync"];
    cluster.commit_many(&leader, 1);
    assert!(cluster.set_policy(&leader, "ANY 1 (a, c)").is_ready());
    let mut removing = pin!(leader.remove_node("b"));
    assert!(cluster.drive(removing.as_mut()).is_pending());
    cluster.heal("c");
    cluster.pass(MOMENT);
    assert!(matches!(poll_once(removing), Poll::Ready(Ok(()))));
}

#[test]
fn a_removal_waits_for_the_others_and_returns_once_no_failover_needs_the_node() {
    let (mut cluster, leader) = Cluster::led(ALL);
    cluster.crash("c");
    let mut removing = pin!(leader.remove_node("b"));
    assert!(cluster.drive(removing.as_mut()).is_pending());
    cluster.commit_many(&leader, 1);
    cluster.open("c");
    for _ in 0..20 {
        cluster.pass(MOMENT / 6);
        if let Poll::Ready(outcome) = poll_once(removing.as_mut()) {
            return assert!(outcome.is_ok() && policies(&cluster) == ["ANY 1 (a, c)"]);
        }
    }
    panic!("it does not return");
}

#[test]
fn a_removal_does_not_return_while_the_old_policy_still_counts() {
    let (mut cluster, leader) = Cluster::led(ALL);
    cluster.node("c").hangs = &["sync"];
    cluster.commit_many(&leader, 1);
    let mut removing = pin!(leader.remove_node("b"));
    assert!(cluster.drive(removing.as_mut()).is_pending());
    cluster.pass(MOMENT);
    assert!(poll_once(removing.as_mut()).is_pending());
    cluster.heal("c");
    cluster.pass(MOMENT);
    assert!(matches!(poll_once(removing), Poll::Ready(Ok(()))));
}

#[test]
fn changes_that_overlap_are_all_made_and_one_that_is_dropped_is_not() {
    let (mut cluster, leader) = Cluster::led(ALL);
    assert!(cluster.drive(leader.add_node("f")).is_pending());
    let (mut adding, mut replacing) =
        (pin!(leader.add_node("d")), pin!(leader.replace_node("C", "e")));
    assert!(poll_once(adding.as_mut()).is_pending() && poll_once(replacing.as_mut()).is_pending());
    ["d", "e", "f"].iter().for_each(|name| cluster.open(name));
    cluster.pass(2 * MOMENT);
    assert_eq!(policies(&cluster), ["ANY 1 (a, b, e, d)"]);
}

#[test]
fn the_end_of_the_term_ends_the_wait() {
    let (mut cluster, leader) = Cluster::led(ALL);
    let mut adding = pin!(leader.add_node("d"));
    assert!(cluster.drive(adding.as_mut()).is_pending());
    cluster.take_over("b").unwrap();
    assert!(matches!(poll_once(adding), Poll::Ready(Err(Error::NotPrimary))));
}

#[test]
fn each_change_gives_its_policy_or_says_why_not() {
    let add = |name: &str, beside: Option<&str>| MemberChange::Add {
        name: name.into(),
        beside: beside.map(String::from),
    };
    let replace = |old: &str, new: &str| MemberChange::Replace { old: old.into(), new: new.into() };
    let zones = "ALL (ANY 1 (a, b), ANY 1 (c, d))";
    let cases = [
        (zones, add("e-1", Some("C")), r#"ALL (ANY 1 (a, b), ANY 1 (c, d, "e-1"))"#),
        (zones, add("e", None), "the policy has inner groups"),
        (zones, add("e", Some("x")), r#""x""#),
        (zones, MemberChange::Remove("b".into()), "too few standbys"),
        (ALL, add("B", None), ALL),
        (ALL, add("", None), "cannot name a cluster or a node"),
        (ALL, add("*", None), "*"),
        ("", add("b", None), "the policy is empty"),
        (ALL, replace("x", "b"), ALL),
        (ALL, replace("c", "b"), r#""b""#),
        (ALL, replace("A", "d"), "that node is the primary"),
        (ALL, MemberChange::Remove("x".into()), r#""x""#),
    ];
    for (policy, change, expected) in cases {
        match change.applied_to(&Ladder::of(policy.parse().unwrap()), "a") {
            Ok(ladder) => assert_eq!(ladder.preferred().to_string(), expected),
            Err(error) => assert!(error.to_string().contains(expected), "{change:?}: {error}"),
        }
    }
}
