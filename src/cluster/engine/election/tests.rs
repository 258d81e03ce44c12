use std::task::Poll;

use crate::cluster::engine::rig::*;

const ALL: &str = "ANY 1 (a, b, c)";

fn three() -> Cluster {
    Cluster::automatic_under(&[ALL], &["a", "b", "c"]).0
}

fn term(cluster: &Cluster) -> u64 {
    cluster.record().term().get()
}

#[test]
fn one_failover_follows_a_kill_or_a_silent_partition_within_two_seconds() {
    for is_killed in [true, false] {
        let mut cluster = three();
        if is_killed {
            cluster.crash("a");
        } else {
            (cluster.node("a").is_cut_off, cluster.node("a").hangs) = (true, &["record"]);
        }
        cluster.pass(SILENCE * 3 / 2);
        assert!(cluster.can_commit("b"));
        assert_eq!(cluster.engine("c").primary(), Some("b"));
        cluster.pass(2 * TIMEOUT);
        assert_eq!((term(&cluster), &cluster.node("c").log[..]), (3, &b"one more "[..]));
    }
}

#[test]
fn a_cluster_that_restarts_finds_a_primary_by_itself() {
    let mut cluster = three();
    ["a", "b", "c"].iter().for_each(|name| cluster.crash(name));
    cluster.open("c");
    cluster.pass(3 * SILENCE);
    assert_eq!(term(&cluster), 2);
    cluster.open("b");
    cluster.pass(2 * SILENCE);
    let leader = cluster.leaders().remove(0);
    assert!(cluster.can_commit(&leader) && cluster.node(&leader).log.starts_with(b"one "));
}

#[test]
fn the_highest_priority_leads_even_with_a_shorter_log() {
    let mut cluster =
        Cluster::automatic(&["ANY 2 (a, b, c, d)"], &[("a", 9), ("b", 1), ("c", 1), ("d", 5)]);
    cluster.part("d", &["a"]);
    assert!(cluster.can_commit("a"));
    cluster.crash("a");
    cluster.pass(2 * SILENCE);
    assert_eq!((cluster.leaders(), term(&cluster)), (vec!["d".into()], 3));
    assert_eq!(cluster.node("d").log, b"more ");
}

#[test]
fn of_equal_priorities_the_best_log_leads() {
    let mut cluster = three();
    cluster.part("b", &["a"]);
    assert!(cluster.can_commit("a"));
    cluster.crash("a");
    cluster.pass(2 * SILENCE);
    assert_eq!(cluster.leaders(), ["c"]);
}

#[test]
fn a_better_node_that_cannot_take_over_is_not_waited_for_long() {
    let mut cluster = three();
    cluster.node("b").hangs = &["record"];
    cluster.crash("a");
    cluster.pass(SILENCE * 7 / 4);
    assert_eq!(cluster.leaders(), ["c"]);
}

#[test]
fn a_priority_of_zero_never_leads() {
    let mut cluster = Cluster::automatic(&[ALL], &[("a", 1), ("b", 0), ("c", 0)]);
    cluster.crash("a");
    cluster.pass(TIMEOUT);
    assert_eq!((cluster.leaders().len(), term(&cluster)), (0, 2));
    assert!(matches!(cluster.take_over("b"), Err(Error::MayNotLead(_))));
}

#[test]
fn a_node_that_is_half_connected_or_flaps_deposes_nobody() {
    // Under this policy, b and c are enough to fence, and to commit.
    let mut cluster = three();
    for cuts in [&[("a", "b")][..], &[("b", "a")], &[("a", "b"), ("b", "a")]] {
        for millis in [300, 1100, 1300, 15_000] {
            cluster.cuts = cuts.into();
            cluster.pass(std::time::Duration::from_millis(millis));
            assert!(cluster.can_commit("a"));
            cluster.cuts.clear();
            cluster.pass(SILENCE / 5);
        }
    }
    assert_eq!(term(&cluster), 2);
}

#[test]
fn a_standby_that_was_suspended_asks_the_primary_before_it_acts() {
    // Here b alone is enough to fence, and could go on alone.
    let (mut cluster, _) = Cluster::automatic_under(&["ANY 1 (a, b)", ""], &["a", "b"]);
    cluster.node("a").hangs = &["record"];
    cluster.now += 5 * SILENCE;
    cluster.part("a", &["b"]);
    cluster.settle();
    cluster.cuts.clear();
    cluster.pass(3 * SILENCE);
    assert_eq!((term(&cluster), cluster.can_commit("a")), (2, true));
}

#[test]
fn nobody_takes_over_who_could_not_commit() {
    let (mut cluster, _) = Cluster::automatic_under(&["ANY 2 (a, b, c)"], &["a", "b", "c"]);
    cluster.crash("a");
    cluster.pass(TIMEOUT);
    assert_eq!(term(&cluster), 2);
    let why = cluster.status("b").why_commits_wait().unwrap().to_owned();
    assert!(why.contains("could meet neither the policy nor a fallback"), "{why}");
}

#[test]
fn a_primary_that_reaches_too_few_standbys_is_replaced() {
    let names = ["a", "b", "c", "d", "e"];
    let (mut cluster, _) = Cluster::automatic_under(&["ANY 2 (a, b, c, d, e)"], &names);
    cluster.part("a", &["c", "d", "e"]);
    cluster.pass(2 * SILENCE);
    let leaders = cluster.leaders();
    assert!(
        leaders.len() == 1 && leaders[0] != "a" && cluster.can_commit(&leaders[0]),
        "{leaders:?}"
    );
}

#[test]
fn a_primary_whose_disk_hangs_is_replaced_and_one_whose_disk_is_slow_is_not() {
    let mut cluster = three();
    for (hang, primary) in [(3 * SILENCE, "a"), (TIMEOUT * 7 / 10, "b")] {
        cluster.node("a").hangs = &["sync", "store"];
        assert!(!cluster.can_commit("a"));
        cluster.pass(hang);
        assert_eq!(cluster.leaders(), [primary]);
        cluster.heal("a");
        cluster.pass(SILENCE);
        assert!(cluster.can_commit(primary));
    }
}

#[test]
fn a_primary_whose_state_machine_hangs_is_replaced() {
    let mut cluster = Cluster::new(ALL, &[]);
    cluster.is_automatic = true;
    ["a", "b", "c"].iter().for_each(|name| cluster.open_replica(name, Machine::default()));
    cluster.pass(2 * SILENCE);
    cluster.node("a").hangs = &["apply"];
    assert!(cluster.can_commit("a"));
    cluster.pass(TIMEOUT * 7 / 10);
    assert_eq!(cluster.leaders(), ["b"]);
}

#[test]
fn a_node_whose_disk_hangs_is_not_counted_on() {
    let mut cluster = three();
    cluster.node("c").hangs = &["sync", "store"];
    assert!(cluster.can_commit("a"));
    cluster.pass(TIMEOUT / 2);
    cluster.crash("a");
    cluster.pass(3 * SILENCE);
    assert_eq!(term(&cluster), 2);
    cluster.heal("c");
    cluster.pass(2 * SILENCE);
    assert_eq!(cluster.leaders().len(), 1);
}

#[test]
fn of_two_that_notice_together_only_one_raises_the_term() {
    let mut cluster = three();
    ["b", "c"].iter().for_each(|name| cluster.node(name).hangs = &["record swap"]);
    cluster.crash("a");
    cluster.pass(3 * SILENCE);
    assert!(["b", "c"].iter().all(|name| !cluster.trace(name, &["record swap"]).is_empty()));
    cluster.heal("b");
    cluster.heal("c");
    cluster.pass(SILENCE);
    assert_eq!((cluster.leaders(), term(&cluster)), (vec!["b".into()], 3));
}

#[test]
fn a_failover_that_breaks_off_is_followed_by_another() {
    let mut cluster = three();
    cluster.node("b").hangs = &["store promise 3"];
    cluster.crash("a");
    cluster.pass(SILENCE * 3 / 2);
    assert_eq!((cluster.leaders().len(), term(&cluster)), (0, 3));
    cluster.crash("b");
    cluster.open("a");
    cluster.pass(2 * SILENCE);
    let leader = cluster.leaders().remove(0);
    assert!(cluster.can_commit(&leader));
}

#[test]
fn a_node_that_was_removed_does_not_stand() {
    let (mut cluster, leader) =
        Cluster::automatic_under(&["ANY 1 (b, c, d, e)", ""], &["b", "c", "d", "e"]);
    assert!(matches!(cluster.set_policy(&leader, "ANY 1 (b, d, e)"), Poll::Ready(Ok(()))));
    cluster.pass(SILENCE);
    cluster.crash("b");
    cluster.pass(2 * SILENCE);
    assert_eq!(cluster.leaders(), ["d"]);
}

#[test]
fn commits_go_on_while_the_store_is_down() {
    let mut cluster = three();
    ["a", "b", "c"].iter().for_each(|name| cluster.node(name).fails = &["record"]);
    cluster.pass(3 * TIMEOUT);
    assert!(cluster.can_commit("a"));
    let status = cluster.status("b");
    assert_eq!((status.is_store_reachable(), status.survivable_losses()), (false, 0));
}

#[test]
fn a_primary_that_cannot_read_what_its_standbys_lack_is_replaced() {
    for hangs in [true, false] {
        let mut cluster = three();
        let disk = cluster.node("a");
        *(if hangs { &mut disk.hangs } else { &mut disk.fails }) = &["read"];
        ["b", "c"].iter().for_each(|name| cluster.crash(name));
        assert!(!cluster.can_commit("a"));
        ["b", "c"].iter().for_each(|name| cluster.open(name));
        assert!(cluster.commits_within(TIMEOUT * 8 / 10, &["b", "c"]), "hangs: {hangs}");
    }
}
