use std::task::Poll;

use crate::cluster::engine::rig::*;

const BOTH: &str = "ANY 1 (a, b)";
const ZONES: &str = "ALL (ANY 1 (a, b), ANY 1 (c, d))";
const ANY_ONE: &str = "ANY 1 (a, b, c, d)";

fn two() -> Cluster {
    Cluster::automatic_under(&[BOTH, ""], &["a", "b"]).0
}

fn policies(cluster: &Cluster) -> Vec<String> {
    cluster.record().policies().map(ToString::to_string).collect()
}

#[test]
fn by_default_a_lost_quorum_stops_commits() {
    let (mut cluster, _) = Cluster::automatic_under(&[BOTH], &["a", "b"]);
    cluster.crash("b");
    cluster.pass(3 * TIMEOUT);
    assert!(!cluster.can_commit("a"));
    assert_eq!(policies(&cluster), [BOTH]);
}

#[test]
fn a_lost_zone_is_done_without_until_it_has_caught_up() {
    let (mut cluster, _) = Cluster::automatic_under(&[ZONES, ANY_ONE], &["a", "b", "c", "d"]);
    cluster.crash("c");
    cluster.pass(SILENCE);
    assert_eq!(policies(&cluster), [ZONES]);
    cluster.crash("d");
    cluster.pass(SILENCE);
    assert!(cluster.can_commit("a") && cluster.status("b").has_fallen_back());
    assert_eq!(policies(&cluster), [ANY_ONE]);

    // Only what is listed is used.
    cluster.crash("b");
    cluster.pass(TIMEOUT);
    assert!(!cluster.can_commit("a"));
    ["b", "d"].iter().for_each(|name| cluster.open(name));
    cluster.pass(2 * SILENCE);
    assert!(cluster.can_commit("a") && !cluster.status("b").has_fallen_back());
    assert_eq!(policies(&cluster), [ZONES]);
}

#[test]
fn two_nodes_survive_the_loss_of_either_in_turn() {
    let (mut cluster, mut log) = (two(), b"one ".to_vec());
    for (lost, left) in [("b", "a"), ("a", "b"), ("b", "a"), ("a", "b"), ("a", "b")] {
        assert_eq!(cluster.status(left).survivable_losses(), 1);
        cluster.crash(lost);
        cluster.pass(SILENCE * 3 / 2);
        assert!(cluster.can_commit(left));
        log.extend(b"more ");
        assert_eq!(
            (&cluster.node(left).log.clone(), cluster.status(left).survivable_losses()),
            (&log, 0)
        );
        cluster.open(lost);
        cluster.pass(3 * SILENCE);
        assert_eq!(policies(&cluster), [BOTH]);
    }
}

#[test]
fn a_node_that_was_left_out_does_not_lead() {
    let mut cluster = two();
    cluster.crash("b");
    cluster.pass(SILENCE);
    assert!(cluster.can_commit("a"));
    cluster.crash("a");
    cluster.open("b");
    cluster.pass(TIMEOUT);
    assert_eq!((cluster.leaders().len(), cluster.record().term().get()), (0, 2));
    assert!(matches!(cluster.take_over("b"), Err(Error::Refused { .. })));
    cluster.open("a");
    cluster.pass(2 * SILENCE);
    assert_eq!(cluster.node("b").log, b"one more ");
}

#[test]
fn between_two_that_are_parted_the_primary_goes_on_if_it_has_the_store() {
    for (hangs, leader) in [(&[][..], "a"), (&["record"], "b")] {
        let mut cluster = two();
        cluster.part("a", &["b"]);
        cluster.node("a").hangs = hangs;
        cluster.pass(SILENCE * 3 / 2);
        assert_eq!(["a", "b"].map(|name| cluster.can_commit(name)), [leader == "a", leader == "b"]);
    }
}

#[test]
fn a_standby_that_is_heard_but_hears_nothing_is_done_without() {
    let mut cluster = two();
    cluster.cuts = vec![("a", "b")];
    for _ in 0..30 {
        cluster.read_barrier("b");
        cluster.pass(SILENCE / 10);
    }
    assert_eq!((cluster.can_commit("a"), cluster.record().term().get()), (true, 2));
}

#[test]
fn a_fallback_that_lands_after_the_poll_stops_the_failover() {
    let mut cluster = two();
    cluster.part("a", &["b"]);
    ["a", "b"].iter().for_each(|name| cluster.node(name).hangs = &["record swap"]);
    cluster.pass(2 * SILENCE);
    cluster.heal("a");
    cluster.heal("b");
    cluster.pass(TIMEOUT);
    assert!(cluster.can_commit("a"));
    assert_eq!(cluster.record().term().get(), 2);
}

#[test]
fn a_standby_that_flaps_or_is_briefly_away_changes_the_policy_at_most_once() {
    let mut cluster = two();
    cluster.open("b");
    cluster.pass(2 * SILENCE);
    assert_eq!(cluster.leader("a").unwrap().rep().status().policy_version().get(), 1);
    for _ in 0..10 {
        cluster.part("a", &["b"]);
        cluster.pass(SILENCE * 7 / 10);
        cluster.cuts.clear();
        cluster.pass(SILENCE * 3 / 10);
    }
    assert_eq!(cluster.leader("a").unwrap().rep().status().policy_version().get(), 2);
}

#[test]
fn a_standby_whose_disk_is_slow_is_waited_for_and_one_whose_disk_hangs_is_not() {
    let mut cluster = two();
    cluster.node("b").hangs = &["sync"];
    let leader = cluster.leader("a").unwrap();
    // It stops reading, and so no longer sees heartbeats.
    let record = [vec![b'x'; 3 << 20], vec![b' ']].concat();
    (0..3).for_each(|_| assert!(cluster.commit(&leader, &record).is_pending()));
    cluster.pass(3 * SILENCE);
    assert_eq!(policies(&cluster), [BOTH]);
    cluster.pass(TIMEOUT);
    assert!(cluster.can_commit("a"));
}

#[test]
fn a_change_of_nodes_reaches_the_fallbacks_and_a_new_policy_drops_them() {
    let ladder = ["ANY 2 (a, b, c)", "ANY 1 (a, b, c)", "ANY 1 (a, b)", ""];
    let (mut cluster, leader) = Cluster::automatic_under(&ladder, &["a", "b", "c"]);
    let fallbacks = |cluster: &Cluster| {
        Vec::from_iter(cluster.record().fallbacks().iter().map(ToString::to_string))
    };
    ["d", "e"].iter().for_each(|name| cluster.open(name));
    let mut change = |change: std::pin::Pin<&mut dyn Future<Output = Result<(), Error>>>| {
        let mut change = change;
        assert!(poll_once(change.as_mut()).is_pending());
        cluster.pass(SILENCE);
        assert!(matches!(poll_once(change), Poll::Ready(Ok(()))));
        fallbacks(&cluster)
    };
    assert_eq!(change(std::pin::pin!(leader.add_node("d"))), ["ANY 1 (a, b, c, d)", BOTH, ""]);
    let replaced = change(std::pin::pin!(leader.replace_node("b", "e")));
    assert_eq!(replaced, ["ANY 1 (a, e, c, d)", "ANY 1 (a, e)", ""]);
    assert_eq!(
        change(std::pin::pin!(leader.remove_node("c"))),
        ["ANY 1 (a, e, d)", "ANY 1 (a, e)", ""]
    );
    assert!(matches!(cluster.set_policy(&leader, "ANY 1 (a, d)"), Poll::Ready(Ok(()))));
    assert!(fallbacks(&cluster).is_empty());
}

#[test]
fn fallbacks_that_cannot_be_used_are_refused() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    for fallbacks in [&["*"][..], &["", "b"], &["b"; 9]] {
        let fallbacks = fallbacks.iter().map(|text| text.parse().unwrap());
        let outcome =
            cluster.drive(leader.set_policy_with_fallbacks(BOTH.parse().unwrap(), fallbacks));
        assert!(matches!(outcome, Poll::Ready(Err(Error::Record(RecordError::Fallbacks(_))))));
    }
}

#[test]
fn a_node_that_has_just_been_let_in_again_takes_over_in_time() {
    let mut cluster = two();
    cluster.crash("b");
    cluster.pass(SILENCE);
    cluster.open("b");
    cluster.pass(SILENCE * 3 / 2);
    assert_eq!(policies(&cluster), [BOTH]);
    (cluster.node("a").is_cut_off, cluster.node("a").hangs) = (true, &["record"]);
    assert!(cluster.commits_within(2 * SILENCE, &["b"]));
}

#[test]
fn a_silent_standby_gives_its_place_under_first_to_the_next() {
    let mut cluster = Cluster::automatic_under(&["FIRST 1 (a, b, c)"], &["a", "b", "c"]).0;
    cluster.node("b").is_cut_off = true;
    assert!(cluster.commits_within(SILENCE, &["a"]));
}
