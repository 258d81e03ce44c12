use std::task::Poll;

use crate::Unconfirmed;
use crate::cluster::engine::rig::*;

const ALL: &str = "ANY 1 (a, b, c)";

fn failure(cluster: &mut Cluster, successor: &str, time: std::time::Duration) -> String {
    let request = cluster.engine("a").hand_over(successor);
    cluster.pass(time);
    cluster.outcome("a", request).unwrap().unwrap_err().to_string()
}

#[test]
fn a_hand_over_leaves_no_commit_in_doubt_and_waits_for_no_timer() {
    let (mut cluster, leader) = Cluster::automatic_under(&[ALL], &["a", "b", "c"]);
    cluster.node("a").hangs = &["sync"];
    let (mut before, mut during) =
        (Box::pin(leader.commit(b"two ")), Box::pin(leader.commit(b"no ")));
    assert!(cluster.drive(&mut before).is_pending());
    let request = cluster.engine("a").hand_over("C");
    cluster.settle();
    assert!(cluster.drive(&mut during).is_pending());
    assert_eq!(cluster.status("a").condition(), Condition::HandingOver);

    cluster.heal("a");
    assert!(matches!(cluster.outcome("a", request), Some(Ok(None))));
    assert!(matches!(poll_once(before), Poll::Ready(Ok(_))));
    assert_eq!(poll_once(during).map_ok(drop), Poll::Ready(Err(Unconfirmed::NotAppended)));
    assert!(cluster.can_commit("c"));
    assert_eq!(cluster.node("a").log, b"one two more ");
    assert_eq!(cluster.engine("a").primary(), Some("c"));
}

#[test]
fn commits_do_not_pause_for_a_successor_that_is_away() {
    let (mut cluster, _) = Cluster::automatic_under(&[ALL], &["a", "b", "c"]);
    cluster.crash("b");
    let request = cluster.engine("a").hand_over("b");
    cluster.pass(TIMEOUT / 2);
    assert!(cluster.can_commit("a"));
    cluster.pass(TIMEOUT);
    let why = cluster.outcome("a", request).unwrap().unwrap_err().to_string();
    assert_eq!(why, r#"the hand-over failed: "b" is not connected, or has not caught up"#);
}

#[test]
fn a_successor_that_cannot_take_over_says_why_and_commits_go_on() {
    let mut cluster = Cluster::automatic(&[ALL], &[("a", 1), ("b", 0), ("c", 1)]);
    assert!(failure(&mut cluster, "b", SILENCE / 10).contains("its priority is 0"));
    cluster.node("c").fails = &["record"];
    assert!(
        failure(&mut cluster, "c", SILENCE / 10).contains("the store of the cluster record failed")
    );
    assert!(cluster.can_commit("a"));

    let (mut cluster, _) = Cluster::led(ALL);
    assert!(
        failure(&mut cluster, "b", SILENCE / 10)
            .contains("it uses `follow`, and a hand-over needs `run`")
    );
    assert!(cluster.can_commit("a"));
}

#[test]
fn a_successor_that_hangs_holds_commits_up_only_briefly_and_deposes_nobody_later() {
    let (mut cluster, leader) = Cluster::automatic_under(&[ALL], &["a", "b", "c"]);
    cluster.node("b").hangs = &["record"];
    let request = cluster.engine("a").hand_over("b");
    cluster.settle();
    let mut commit = Box::pin(leader.commit(b"two "));
    assert!(cluster.drive(&mut commit).is_pending());
    cluster.pass(SILENCE + MOMENT);
    assert!(matches!(cluster.outcome("a", request), Some(Err(Error::HandOver(_)))));
    assert!(matches!(cluster.drive(commit), Poll::Ready(Ok(_))));
    cluster.heal("b");
    cluster.pass(SILENCE);
    assert!(cluster.can_commit("a"));
}

#[test]
fn giving_up_a_hand_over_lets_commits_go_on() {
    let (mut cluster, _) = Cluster::automatic_under(&[ALL], &["a", "b", "c"]);
    cluster.node("b").hangs = &["record"];
    let request = cluster.engine("a").hand_over("b");
    cluster.settle();
    cluster.engine("a").cancel(request);
    assert!(cluster.can_commit("a"));
}

#[test]
fn only_a_primary_hands_over() {
    let (mut cluster, _) = Cluster::automatic_under(&[ALL], &["a", "b", "c"]);
    let requests = [cluster.engine("b").hand_over("c"), cluster.engine("a").hand_over("a")];
    assert!(matches!(cluster.outcome("b", requests[0]), Some(Err(Error::NotPrimary))));
    assert!(matches!(cluster.outcome("a", requests[1]), Some(Ok(None))));
}

#[test]
fn a_successor_that_could_not_commit_is_not_invited() {
    let zones = "ALL (ANY 1 (a, b), ANY 1 (c, d))";
    let (mut cluster, _) = Cluster::automatic_under(&[zones], &["a", "b", "c", "d"]);
    cluster.crash("d");
    cluster.pass(SILENCE);
    assert!(failure(&mut cluster, "c", TIMEOUT + MOMENT).contains("could not commit"));
    assert!(cluster.can_commit("a"));

    let (mut cluster, leader) = Cluster::automatic_under(&[ALL], &["a", "b", "c"]);
    assert!(cluster.set_policy(&leader, "ANY 2 (b, c)").is_ready());
    assert!(failure(&mut cluster, "b", TIMEOUT + MOMENT).contains("could not commit"));
    assert!(cluster.can_commit("a"));
}

#[test]
fn a_node_that_has_just_been_added_takes_over() {
    let (mut cluster, leader) = Cluster::automatic_under(&[ALL], &["a", "b", "c"]);
    cluster.open("d");
    cluster.pass(SILENCE);
    let mut adding = Box::pin(leader.add_node("d"));
    assert!(cluster.drive(&mut adding).is_pending());
    cluster.pass(MOMENT);
    assert!(matches!(poll_once(adding), Poll::Ready(Ok(()))));
    let request = cluster.engine("a").hand_over("d");
    cluster.pass(MOMENT);
    assert!(matches!(cluster.outcome("a", request), Some(Ok(None))));
}

#[test]
fn a_successor_that_hangs_once_it_has_raised_the_term_is_replaced_as_a_primary_would_be() {
    let (mut cluster, _) = Cluster::automatic_under(&[ALL], &["a", "b", "c"]);
    cluster.node("b").hangs = &["store promise 3"];
    cluster.engine("a").hand_over("b");
    cluster.pass(SILENCE);
    assert!(cluster.leaders().is_empty());
    assert!(cluster.commits_within(TIMEOUT * 6 / 10, &["a", "c"]));
}

#[test]
fn an_invitation_that_arrives_late_deposes_nobody() {
    let (mut cluster, _) = Cluster::automatic_under(&[ALL], &["a", "b", "c"]);
    cluster.part("a", &["c"]);
    assert!(failure(&mut cluster, "c", 3 * SILENCE).contains("has not taken over in time"));
    cluster.cuts.clear();
    cluster.pass(2 * SILENCE);
    assert_eq!(cluster.leaders(), ["a"]);
}

#[test]
fn a_hand_over_waits_for_the_policy_to_return_but_not_for_a_name_that_is_unknown() {
    let (mut cluster, _) = Cluster::automatic_under(&["ANY 1 (a, b)", ""], &["a", "b"]);
    assert!(failure(&mut cluster, "zz", SILENCE / 10).contains("in none of the cluster's"));
    cluster.crash("b");
    cluster.pass(SILENCE);
    cluster.open("b");
    let request = cluster.engine("a").hand_over("b");
    cluster.pass(2 * SILENCE);
    assert!(matches!(cluster.outcome("a", request), Some(Ok(None))));
}
