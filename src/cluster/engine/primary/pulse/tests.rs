use crate::cluster::engine::rig::*;

fn three() -> Cluster {
    Cluster::automatic_under(&["ANY 1 (a, b, c)"], &["a", "b", "c"]).0
}

fn roles(status: &ClusterStatus) -> Vec<NodeRole> {
    status.nodes().iter().map(|node| node.role()).collect()
}

#[test]
fn every_node_shows_the_whole_cluster() {
    let mut cluster = three();
    for name in ["a", "b", "c"] {
        let status = cluster.status(name);
        assert_eq!((status.node(), status.primary()), (name, Some("a")));
        assert_eq!((status.condition(), status.why_commits_wait()), (Condition::Committing, None));
        assert_eq!((status.survivable_losses(), status.confirmed()), (1, Some(Lsn::new(4))));
        assert_eq!(roles(&status), [NodeRole::Primary, NodeRole::Standby, NodeRole::Standby]);
    }
}

#[test]
fn a_standby_that_hangs_shows_a_lag_that_grows() {
    let mut cluster = three();
    cluster.node("c").is_cut_off = true;
    assert!(cluster.can_commit("a"));
    cluster.pass(3 * SILENCE);
    let table = "\
test, as a sees it in term 2: committing
policy ANY 1 (a, b, c); survivable losses: 0
name  role     behind   lag    unapplied
a     primary  0 bytes         9 bytes
b     standby  0 bytes  0.0ns  9 bytes
c     absent   5 bytes  3.0s   9 bytes";
    assert_eq!(cluster.status("a").to_string(), table);
}

#[test]
fn each_reason_for_commits_to_wait_is_named() {
    type Fault = fn(&mut Cluster);
    let faults: [(Fault, _, _); 4] = [
        (|it| it.node("a").hangs = &["sync"], Condition::DiskStalled, "the primary's disk"),
        (|it| it.crash("c"), Condition::NoQuorum, r#"["c"] do not answer"#),
        (|it| it.node("c").hangs = &["sync"], Condition::StandbysBehind, "c is 5 bytes behind"),
        (|it| it.crash("a"), Condition::NoPrimary, "connection refused"),
    ];
    for (fault, condition, words) in faults {
        let (mut cluster, _) = Cluster::automatic_under(&["ANY 2 (a, b, c)"], &["a", "b", "c"]);
        fault(&mut cluster);
        assert!(!cluster.can_commit("a"));
        cluster.pass(2 * SILENCE);
        let status = cluster.status("b");
        assert_eq!(status.condition(), condition);
        assert!(status.why_commits_wait().unwrap().contains(words), "{status}");
    }
}

#[test]
fn a_primary_that_was_suspended_reads_before_it_judges_its_standbys() {
    let (mut cluster, leader) = Cluster::automatic_under(&["ANY 1 (a, b)", ""], &["a", "b"]);
    cluster.node("b").hangs = &["record"];
    cluster.part("a", &["b"]);
    cluster.now += 3 * SILENCE;
    cluster.settle();
    cluster.cuts.clear();
    cluster.pass(SILENCE);
    assert_eq!(leader.rep().status().policy_version().get(), 1);
}

#[test]
fn a_standby_that_cannot_reach_the_store_is_not_counted_on_to_take_over() {
    let (mut cluster, _) = Cluster::automatic_under(&["ANY 1 (a, b)", ""], &["a", "b"]);
    assert_eq!(cluster.status("a").survivable_losses(), 1);
    cluster.node("b").fails = &["record"];
    cluster.pass(TIMEOUT);
    assert_eq!(cluster.status("a").survivable_losses(), 0);
}

#[test]
fn a_node_that_is_being_seeded_says_who_leads() {
    let (mut cluster, leader) = Cluster::of_replicas("ANY 1 (a, b, c)");
    cluster.crash("c");
    (0..2).for_each(|_| cluster.commit_many(&leader, 60));
    cluster.node("c").hangs = &["write"];
    cluster.wipe("c");
    cluster.pass(SILENCE / 2);
    let status = cluster.status("c");
    assert_eq!((status.primary(), status.why_commits_wait()), (Some("a"), None), "{status}");
    assert_eq!(status.condition().to_string(), "unknown");
}

#[test]
fn standbys_that_cannot_dial_each_other_are_not_counted_on_for_a_failover() {
    let (mut cluster, _) = Cluster::automatic_under(&["ANY 1 (a, b, c)"], &["a", "b", "c"]);
    cluster.part("b", &["c"]);
    cluster.pass(2 * TIMEOUT + SILENCE);
    assert_eq!(cluster.status("a").survivable_losses(), 0);
    assert!(cluster.status("b").to_string().contains(r#"cannot dial "c""#));
    cluster.cuts.clear();
    cluster.pass(TIMEOUT + 2 * SILENCE);
    assert_eq!(cluster.status("a").survivable_losses(), 1);
}

#[test]
fn a_store_that_has_lost_the_record_counts_as_unreachable() {
    let (mut cluster, _) = Cluster::automatic_under(&["ANY 1 (a, b, c)"], &["a", "b", "c"]);
    cluster.record = Default::default();
    cluster.pass(TIMEOUT);
    assert!(!cluster.status("b").is_store_reachable());
}
