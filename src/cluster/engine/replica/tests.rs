use std::task::Poll;

use crate::Level;
use crate::cluster::engine::rig::*;
use crate::cluster::failover::History;

const ALL: &str = "ANY 1 (a, b, c)";

/// b has been away for 200 bytes, of which the others have trimmed most.
fn with_b_outrun() -> (Cluster, crate::driver::Leader) {
    let (mut cluster, leader) = Cluster::of_replicas(ALL);
    cluster.crash("b");
    cluster.commit_many(&leader, 50);
    assert!(cluster.node("a").log_start > Lsn::new(100));
    cluster.node("b").trace.clear();
    (cluster, leader)
}

#[test]
fn only_what_is_confirmed_is_applied_and_it_is_not_read_back() {
    let (mut cluster, leader) = Cluster::of_replicas("ALL (b, c)");
    cluster.node("c").hangs = &["sync"];
    assert!(cluster.commit(&leader, b"001 ").is_pending());
    cluster.pass(MOMENT);
    assert!(["a", "b"].iter().all(|name| cluster.machine(name).applied == b"000 "));
    cluster.heal("c");
    cluster.pass(MOMENT);
    assert_eq!(leader.rep().watermark(Level::Apply), Lsn::new(8));
    assert_eq!(cluster.trace("a", &["read", "apply"]), ["apply 0..4", "apply 4..8"]);
}

#[test]
fn a_node_replays_from_its_base_with_no_primary() {
    let (mut cluster, leader) = Cluster::of_replicas(ALL);
    cluster.commit_many(&leader, 50);
    cluster.crash("a");
    cluster.node("b").hangs = &["apply"];
    cluster.open("b");
    assert!(!cluster.engine("b").is_machine_ready());
    cluster.heal("b");
    assert!(cluster.has_applied_all("b", &leader));
    assert_eq!(
        (cluster.trace("b", &["load base"]).len(), cluster.machine("b").bases.len()),
        (1, 1)
    );
}

#[test]
fn a_new_primary_is_not_read_until_it_has_applied_all_that_it_inherited() {
    let (mut cluster, leader) = Cluster::of_replicas(ALL);
    assert!(cluster.commit(&leader, b"001 ").is_ready());
    ["b", "c"].iter().for_each(|name| cluster.crash(name));
    cluster.open("a");
    let leader = cluster.take_over("a").unwrap();
    assert!(!cluster.engine("a").is_machine_ready());
    cluster.open("b");
    cluster.pass(MOMENT);
    assert!(cluster.has_applied_all("a", &leader));
}

#[test]
fn the_log_is_trimmed_up_to_what_is_durably_applied_less_the_retained_size() {
    let (mut cluster, leader) = Cluster::of_replicas(ALL);
    cluster.open_replica("b", Machine { is_lazy: true, ..Machine::with_a_disk() });
    cluster.pass(MOMENT);
    cluster.commit_many(&leader, 50);
    assert_eq!(cluster.node("b").log_start, Lsn::ZERO);

    cluster.machine("b").is_lazy = false;
    cluster.commit_many(&leader, 50);
    let kept = leader.rep().wal_end().get() - cluster.node("b").log_start.get();
    assert!((40..=54).contains(&kept), "{kept}");
    assert!(cluster.machine("b").bases.is_empty());
}

#[test]
fn a_base_counts_only_once_the_state_names_it() {
    let (mut cluster, leader) = Cluster::of_replicas(ALL);
    cluster.node("b").hangs = &["store"];
    cluster.commit_many(&leader, 50);
    assert!(cluster.has_applied_all("b", &leader) && !cluster.machine("b").bases.is_empty());
    assert_eq!(cluster.node("b").log_start, Lsn::ZERO);
}

#[test]
fn a_standby_that_is_away_for_less_than_the_retained_size_needs_no_base() {
    let (mut cluster, leader) = Cluster::of_replicas(ALL);
    cluster.commit_many(&leader, 50);
    cluster.crash("b");
    cluster.commit_many(&leader, 10);
    cluster.open("b");
    cluster.pass(MOMENT);
    assert!(cluster.has_applied_all("b", &leader));
    assert_eq!(cluster.trace("a", &["beginstream"]), [""; 0]);
}

#[test]
fn an_outrun_node_gets_a_base_and_then_the_wal_on_one_connection() {
    let (mut cluster, leader) = with_b_outrun();
    cluster.open("b");
    cluster.pass(MOMENT);
    let steps = cluster.trace("b", &["dial", "send hello", "finish", "restart", "load base"]);
    assert_eq!(
        steps,
        ["dial a", "send hello", "finish", "send hello", "load base 204", "restart 204"]
    );
    cluster.crash("c");
    cluster.commit_many(&leader, 1);
    assert!(cluster.has_applied_all("b", &leader) && cluster.machine("a").streams.is_empty());
}

#[test]
fn a_base_from_a_peer_goes_before_one_that_the_node_is_saving() {
    let (mut cluster, leader) = Cluster::of_replicas(ALL);
    cluster.node("b").hangs = &["save"];
    cluster.commit_many(&leader, 10);
    assert_eq!(cluster.trace("b", &["save"]), ["save"]);
    cluster.node("b").is_cut_off = true;
    cluster.pass(2 * TIMEOUT);
    cluster.commit_many(&leader, 50);

    cluster.node("b").is_cut_off = false;
    cluster.pass(2 * TIMEOUT);
    assert!(cluster.has_applied_all("b", &leader));
    assert_eq!(cluster.trace("a", &["beginstream"]).len(), 1);
}

#[test]
fn a_machine_with_a_disk_keeps_its_base_only_until_it_has_that_durably() {
    let (mut cluster, leader) = with_b_outrun();
    cluster.open_replica("b", Machine { is_lazy: true, ..Machine::with_a_disk() });
    cluster.pass(MOMENT);
    cluster.open("b");
    assert!(cluster.has_applied_all("b", &leader) && cluster.machine("b").bases.len() == 1);
    cluster.machine("b").is_lazy = false;
    cluster.commit_many(&leader, 10);
    assert!(cluster.machine("b").bases.is_empty() && cluster.state("b").base.is_none());
}

#[test]
fn a_crash_at_any_step_of_seeding_leaves_the_base_whole_or_absent() {
    let steps: [&[_]; 5] = [&["write"], &["finish"], &["store"], &["load base"], &["restart"]];
    for (hangs, is_installed) in steps.into_iter().zip([false, false, false, true, true]) {
        let (mut cluster, leader) = with_b_outrun();
        cluster.open("b");
        cluster.node("b").hangs = hangs;
        cluster.pass(MOMENT);
        cluster.node("b").hangs = &[];
        cluster.open("b");
        assert_eq!(
            cluster.machine("b").applied.len(),
            if is_installed { 204 } else { 4 },
            "{hangs:?}"
        );
        cluster.pass(MOMENT);
        assert!(cluster.has_applied_all("b", &leader), "{hangs:?}");
        assert_eq!(cluster.machine("b").bases.len(), 1, "{hangs:?}");
    }
}

#[test]
fn a_machine_is_not_touched_until_its_base_is_installed() {
    let (mut cluster, _) = with_b_outrun();
    cluster.open("b");
    cluster.node("b").hangs = &["store"];
    cluster.pass(MOMENT);
    assert_eq!(cluster.trace("b", &["finish", "load base"]), ["finish"]);
}

#[test]
fn a_base_that_breaks_off_is_removed_and_another_primary_sends_its_own() {
    let (mut cluster, _) = with_b_outrun();
    cluster.open("b");
    cluster.node("b").hangs = &["write"];
    cluster.pass(MOMENT);
    cluster.node("a").hangs = &["stream"];
    cluster.heal("b");
    cluster.crash("a");
    let leader = cluster.take_over("c").unwrap();
    cluster.pass(MOMENT);
    assert!(cluster.has_applied_all("b", &leader) && cluster.machine("b").bases.len() == 1);
}

#[test]
fn the_history_comes_with_the_base() {
    let (mut cluster, _) = with_b_outrun();
    let leader = cluster.take_over("c").unwrap();
    cluster.pass(MOMENT);
    cluster.commit_many(&leader, 50);
    cluster.open("b");
    cluster.node("b").hangs = &["restart"];
    cluster.pass(MOMENT);
    assert_eq!(cluster.state("b").history.last_term(Lsn::new(404)), leader.term());
}

#[test]
fn a_fence_ends_the_seeding_of_an_earlier_term() {
    let (mut cluster, _) = with_b_outrun();
    cluster.open("b");
    cluster.node("b").hangs = &["finish"];
    cluster.pass(MOMENT);
    let fence = cluster.fence("c");
    cluster.call("b", &Message::Fence(fence));
    cluster.heal("b");
    assert!(cluster.state("b").base.is_none() && cluster.machine("b").bases.is_empty());
}

#[test]
fn the_source_holds_the_wal_from_the_base_on_until_the_node_has_it() {
    let (mut cluster, leader) = with_b_outrun();
    cluster.open("b");
    cluster.node("b").hangs = &["finish"];
    cluster.pass(MOMENT);
    cluster.commit_many(&leader, 200);
    assert!(cluster.node("a").log_start <= Lsn::new(204));
    cluster.heal("b");
    cluster.pass(MOMENT);
    assert!(cluster.has_applied_all("b", &leader) && cluster.node("a").log_start > Lsn::new(204));
    assert_eq!(cluster.trace("a", &["beginstream"]).len(), 1);
}

#[test]
fn a_peer_that_is_connected_and_stuck_cannot_fill_the_disk() {
    let (mut cluster, _) = with_b_outrun();
    cluster.config = cluster.config.clone().queue_bytes(1);
    cluster.open("a");
    let leader = cluster.take_over("a").unwrap();
    cluster.open("b");
    cluster.node("b").hangs = &["finish"];
    cluster.pass(MOMENT);
    cluster.commit_many(&leader, 600);
    assert!(cluster.node("a").log_start > Lsn::new(1000));
    cluster.heal("b");
    cluster.pass(MOMENT);
    assert!(cluster.has_applied_all("b", &leader));
    assert!(cluster.unfollowed("b").unwrap().to_string().contains("has been trimmed"));
}

#[test]
fn a_slow_base_outlasts_the_timeout_and_one_that_hangs_is_given_up() {
    let (mut cluster, leader) = with_b_outrun();
    cluster.node("a").hangs = &["beginstream"];
    cluster.open("b");
    cluster.pass(5 * TIMEOUT);
    assert!(cluster.unfollowed("b").is_none());
    cluster.pass(6 * TIMEOUT);
    assert!(cluster.unfollowed("b").is_some());
    cluster.heal("a");
    cluster.pass(MOMENT);
    assert!(cluster.has_applied_all("b", &leader) && cluster.machine("a").streams.is_empty());
}

#[test]
fn a_base_that_cannot_be_written_for_a_peer_does_not_stop_its_source() {
    let (mut cluster, leader) = with_b_outrun();
    cluster.node("a").fails = &["stream"];
    cluster.open("b");
    cluster.pass(MOMENT);
    let why = cluster.unfollowed("b").unwrap().to_string();
    assert!(why.contains("could not write a base: on purpose"), "{why}");
    cluster.commit_many(&leader, 1);
}

#[test]
fn a_failover_that_meets_trimmed_wal_takes_a_base() {
    let (mut cluster, _) = with_b_outrun();
    cluster.crash("a");
    cluster.open("b");
    let leader = cluster.take_over("b").unwrap();
    cluster.pass(MOMENT);
    assert!(leader.rep().wal_end() == Lsn::new(204) && cluster.has_applied_all("b", &leader));
}

#[test]
fn a_failover_prefers_a_node_that_still_has_the_wal() {
    let (mut cluster, _) = Cluster::of_replicas("ANY 2 (a, b, c)");
    cluster.config = Config::default();
    cluster.open("a");
    let leader = cluster.take_over("a").unwrap();
    assert!(cluster.set_policy(&leader, ALL).is_ready());
    cluster.pass(MOMENT);
    cluster.crash("b");
    cluster.commit_many(&leader, 50);
    cluster.open("b");
    cluster.take_over("b").unwrap();
    assert_eq!(cluster.trace("b", &["write"]), [""; 0]);
}

#[test]
fn a_node_without_a_state_machine_is_told_that_its_wal_is_trimmed() {
    let (mut cluster, _) = with_b_outrun();
    (cluster.config, cluster.node("b").machine) = Default::default();
    cluster.open("b");
    cluster.pass(MOMENT);
    let why = cluster.unfollowed("b").unwrap().to_string();
    assert!(why.contains("the WAL from 0/4 is needed, but the log has been trimmed"), "{why}");
}

#[test]
fn a_state_machine_that_hangs_stops_its_log_from_growing() {
    let (mut cluster, _) = Cluster::of_replicas(ALL);
    cluster.config = cluster.config.clone().queue_bytes(1);
    ["a", "b"].iter().for_each(|name| cluster.open(name));
    let leader = cluster.take_over("a").unwrap();
    cluster.pass(MOMENT);
    cluster.node("b").hangs = &["apply"];
    cluster.commit_many(&leader, 100);
    assert!(cluster.node("b").log.len() < 120);

    cluster.node("a").hangs = &["apply"];
    let commits = (0..1000).take_while(|_| cluster.commit(&leader, b"any ").is_ready()).count();
    assert!(commits < 500, "{commits}");
    cluster.heal("a");
    assert_eq!(cluster.commit(&leader, b"any "), Poll::Ready(Ok(())));
}

#[test]
fn the_state_of_another_log_is_replaced_and_never_passed_on() {
    let (mut cluster, leader) = Cluster::of_replicas(ALL);
    cluster
        .open_replica("b", Machine { durable: Some(b"far ahead ".into()), ..Machine::default() });
    assert!(!cluster.engine("b").is_machine_ready());
    assert_eq!(cluster.take_over("c").unwrap().rep().wal_end(), leader.rep().wal_end());
    cluster.pass(MOMENT);
    assert!(cluster.has_applied_all("b", &leader));

    // Without the node's state, nothing says which log it was.
    cluster.node("b").state = None;
    cluster.open_replica("b", Machine { durable: Some(b"bad ".into()), ..Machine::default() });
    assert!(!cluster.engine("b").is_machine_ready());
    cluster.pass(MOMENT);
    assert!(cluster.has_applied_all("b", &leader));
}

#[test]
fn a_new_cluster_does_not_wipe_a_state_machine_that_has_records() {
    let mut cluster = Cluster::new(ALL, &[]);
    cluster.open_replica("a", Machine { durable: Some(b"old ".into()), ..Machine::default() });
    assert!(matches!(cluster.node("a").stopped, Some(Error::Config(_))));
}

#[test]
fn a_cluster_of_version_1_has_no_replicas() {
    let record = ClusterRecord::decode(&support::record_of_version_1(ALL)).unwrap();
    let mut cluster = Cluster::with_record(&record, &[]);
    cluster.open_replica("a", Machine::default());
    assert!(matches!(cluster.node("a").stopped, Some(Error::NotUpgraded)));
}

#[test]
fn after_an_accepted_loss_a_base_takes_back_what_was_applied() {
    let (mut cluster, leader) = Cluster::of_replicas(ALL);
    cluster.crash("b");
    cluster.commit_many(&leader, 3);
    ["a", "c"].iter().for_each(|name| cluster.crash(name));
    cluster.change_record(|record| record.give_up_on_the_rest("b".parse().unwrap()));
    cluster.open("b");
    let leader = cluster.take_over("b").unwrap();
    cluster.open("c");
    cluster.pass(MOMENT);
    assert!(leader.rep().wal_end() == Lsn::new(4) && cluster.has_applied_all("c", &leader));
}

#[test]
fn so_it_does_if_the_replay_is_still_under_way() {
    let (mut cluster, leader) = Cluster::of_replicas(ALL);
    cluster.crash("b");
    assert!(cluster.commit(&leader, b"old ").is_ready());
    cluster.pass(TIMEOUT / 5);
    ["a", "c"].iter().for_each(|name| cluster.crash(name));
    cluster.change_record(|record| record.give_up_on_the_rest("b".parse().unwrap()));
    cluster.open("b");
    let leader = cluster.take_over("b").unwrap();
    assert!(cluster.set_policy(&leader, "c").is_ready());
    cluster.node("c").hangs = &["apply"];
    cluster.open("c");
    cluster.pass(MOMENT);
    cluster.heal("c");
    cluster.commit_many(&leader, 2);
    assert!(cluster.has_applied_all("c", &leader));
}

#[test]
fn a_standby_whose_state_machine_hangs_gives_up_its_seat_and_says_so() {
    let (mut cluster, leader) = Cluster::of_replicas("FIRST 1 (b, c)");
    cluster.config = cluster.config.clone().queue_bytes(1);
    cluster.node("b").hangs = &["apply 4"];
    cluster.open("b");
    cluster.pass(MOMENT);
    assert!((0..100).any(|_| cluster.commit(&leader, b"any ").is_pending()));
    cluster.pass(TIMEOUT + MOMENT);
    assert!(matches!(cluster.unfollowed("b"), Some(Error::MachineStalled)));
    cluster.commit_many(&leader, 1);
}

#[test]
fn a_node_that_has_lost_its_state_is_not_taken_for_one_that_is_slow() {
    let (mut cluster, leader) = Cluster::of_replicas(ALL);
    cluster.open_replica("b", Machine::with_a_disk());
    cluster.pass(MOMENT);
    cluster.commit_many(&leader, 50);
    cluster.config = cluster.config.clone().queue_bytes(1);
    cluster.open_replica("b", Machine::with_a_disk());
    cluster.pass(MOMENT);
    assert!(cluster.has_applied_all("b", &leader));
}

#[test]
fn terms_whose_wal_is_trimmed_leave_the_history() {
    let (mut cluster, _) = Cluster::of_replicas(ALL);
    cluster.crash("b");
    for name in ["c", "a"].repeat(10) {
        let leader = cluster.take_over(name).unwrap();
        cluster.pass(MOMENT);
        cluster.commit_many(&leader, 20);
    }
    let history = cluster.state("a").history;
    assert!(
        history.iter().len() < 15 && history.iter().all(|(term, _)| term.get() > 2),
        "{history:?}"
    );
    // b's last term has left it.
    cluster.open("b");
    let leader = cluster.take_over("b").unwrap();
    cluster.pass(MOMENT);
    assert!(cluster.has_applied_all("b", &leader));
}

#[test]
fn terms_that_wrote_nothing_or_little_cannot_fill_it() {
    for (machine, bytes_in_each) in [(None, 0), (Some(Machine::default()), 1)] {
        let mut cluster = Cluster::new("a", &[]);
        let terms = (1..=2000).map(|term| (Term::new(term), Lsn::new(bytes_in_each * (term - 1))));
        let (history, end) = (History::from_terms(terms.collect()).unwrap(), bytes_in_each * 1999);
        cluster.change_record(|record| record.raise_term_beyond(history.term()));
        let state = NodeState {
            history,
            confirmed: end.into(),
            ..NodeState::new("a", &cluster.record()).unwrap()
        };
        let node = cluster.node("a");
        (node.state, node.log, node.machine) =
            (Some(state.encode()), vec![b' '; end as usize], machine);
        cluster.open("a");
        (0..3).for_each(|_| drop(cluster.take_over("a").unwrap()));
        assert!(cluster.state("a").history.iter().len() <= if end == 0 { 2000 } else { 5 });
    }
}
