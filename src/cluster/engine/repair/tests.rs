use crate::cluster::engine::rig::*;
use crate::driver::Leader;

const ALL: &str = "ANY 1 (a, b, c)";

/// Only a and b have the WAL from 4 to 16, and have stored that it is confirmed.
fn with_c_behind() -> (Cluster, Leader) {
    let (mut cluster, leader) = Cluster::led(ALL);
    cluster.crash("c");
    cluster.commit_many(&leader, 3);
    (cluster, leader)
}

fn scrub(cluster: &mut Cluster, name: &str, damaged: usize) {
    cluster.node(name).damaged = Some(damaged);
    let range = cluster.node(name).log_start..Lsn::new(cluster.node(name).log.len() as u64);
    let request = cluster.engine(name).scrub(range);
    assert!(cluster.outcome(name, request).unwrap().is_err());
}

#[test]
fn a_node_is_durably_rebuilding_before_it_cuts_and_counts_again_once_it_has_caught_up() {
    for is_at_opening in [true, false] {
        let (mut cluster, leader) = with_c_behind();
        if is_at_opening {
            cluster.node("b").damaged = Some(9);
            cluster.open("b");
        } else {
            scrub(&mut cluster, "b", 9);
        }
        assert!(cluster.state("b").is_rebuilding() && cluster.node("b").log.len() == 16);
        cluster.node("b").trace.clear();
        cluster.pass(MOMENT);
        assert_eq!(cluster.trace("b", &["truncate", "append"]), ["truncate 8", "append 8..16"]);
        assert!(!cluster.state("b").is_rebuilding());
        cluster.commit_many(&leader, 1);
    }
}

#[test]
fn damage_that_is_known_is_not_forgotten_in_a_crash() {
    let (mut cluster, _) = with_c_behind();
    cluster.node("b").is_damage_latent = true;
    scrub(&mut cluster, "b", 9);
    cluster.open("b");
    cluster.pass(MOMENT);
    assert!(cluster.node("b").damaged.is_none() && cluster.node("b").log.len() == 16);
}

#[test]
fn damage_that_keeps_the_tail_from_being_written_again_is_not_tried_for_ever() {
    let (mut cluster, leader) = with_c_behind();
    assert!(cluster.commit(&leader, b"two ").is_ready());
    (cluster.node("b").damaged, cluster.node("b").is_damage_latent) = (Some(15), true);
    cluster.open("b");
    assert_eq!(cluster.state("b").former_end.unwrap().log.flushed, Lsn::new(20));
    cluster.pass(MOMENT);
    assert!(cluster.node("b").log.len() == 20 && !cluster.state("b").is_rebuilding());
}

#[test]
fn a_damaged_node_does_not_answer_for_what_it_has_lost() {
    let (mut cluster, _) = with_c_behind();
    cluster.crash("a");
    scrub(&mut cluster, "b", 9);
    cluster.open("c");
    for name in ["b", "c"] {
        let why = cluster.take_over(name).unwrap_err().to_string();
        assert!(
            why.contains("the WAL from 0/8 to 0/10 is gone from every node that answered"),
            "{why}"
        );
    }
    assert_eq!(cluster.node("b").log.len(), 16, "what follows the damage is still there");

    cluster.open("a");
    assert_eq!(cluster.take_over("c").unwrap().rep().wal_end(), Lsn::new(16));
}

#[test]
fn one_good_copy_is_enough_if_the_others_know_where_theirs_ended() {
    let (mut cluster, leader) = Cluster::led(ALL);
    cluster.commit_many(&leader, 3);
    for name in ["a", "b"] {
        cluster.node(name).damaged = Some(5);
        cluster.open(name);
    }
    cluster.node("c").trace.clear();
    let leader = cluster.take_over("a").unwrap();
    cluster.pass(MOMENT);
    assert!(leader.rep().wal_end() == Lsn::new(16) && cluster.node("b").damaged.is_none());
    assert_eq!(cluster.trace("c", &["truncate"]), [""; 0]);
}

#[test]
fn a_node_that_cannot_know_where_its_log_ended_does_not_count() {
    let (mut cluster, leader) = with_c_behind();
    cluster.open("c");
    cluster.pass(MOMENT);
    cluster.crash("c");
    // This is beyond the mark that b has stored.
    assert!(cluster.commit(&leader, b"two ").is_ready());
    cluster.crash("a");
    cluster.node("b").damaged = Some(17);
    cluster.open("b");
    cluster.open("c");
    assert!(matches!(cluster.take_over("c"), Err(Error::Refused { .. })));
}

#[test]
fn a_disk_that_another_has_replaced_does_not_count_by_being_damaged() {
    let (mut cluster, leader) = Cluster::led(ALL);
    cluster.crash("b");
    cluster.crash("c");
    cluster.open("b2");
    cluster.pass(MOMENT);
    cluster.commit_many(&leader, 3);
    cluster.crash("b2");
    cluster.node("b").damaged = Some(1);
    cluster.node("b").hangs = &["append"];
    cluster.open("b");
    cluster.pass(MOMENT);
    cluster.crash("a");
    cluster.node("b").hangs = &[];
    ["b", "c"].iter().for_each(|name| cluster.open(name));
    assert!(matches!(cluster.take_over("c"), Err(Error::Refused { .. })));
}

/// The primary has sent WAL that it has yet to sync, and b has voted for it before it finds damage.
#[test]
fn a_node_rebuilds_to_the_end_of_what_was_sent() {
    let (mut cluster, leader) = Cluster::led(ALL);
    cluster.crash("c");
    cluster.node("a").hangs = &["sync"];
    assert!(cluster.commit(&leader, b"two ").is_pending());
    cluster.node("b").hangs = &["append"];
    scrub(&mut cluster, "b", 5);
    cluster.pass(MOMENT);
    assert!(cluster.node("b").log == b"one " && cluster.state("b").is_rebuilding());
    cluster.heal("b");
    assert!(!cluster.state("b").is_rebuilding());
}

#[test]
fn a_primary_that_finds_damage_sends_none_and_steps_down() {
    let (mut cluster, leader) = with_c_behind();
    cluster.node("a").damaged = Some(9);
    cluster.open("c");
    cluster.pass(MOMENT);
    assert!(leader.rep().is_closed() && cluster.node("c").log == b"one ");
    assert_eq!(cluster.take_over("a").unwrap().rep().wal_end(), Lsn::new(16));
}

#[test]
fn a_candidate_that_finds_damage_does_not_lead_with_what_is_left() {
    let (mut cluster, _) = with_c_behind();
    cluster.crash("a");
    cluster.open("c");
    cluster.node("b").hangs = &["store promise 3"];
    let request = cluster.engine("b").take_over();
    cluster.node("c").hangs = &["store promise 3"];
    cluster.settle();
    cluster.heal("b");
    scrub(&mut cluster, "b", 9);
    cluster.heal("c");
    assert!(matches!(cluster.outcome("b", request), Some(Err(Error::Damaged(_)))));
}

#[test]
fn damage_to_wal_that_is_applied_costs_a_replica_nothing() {
    let (mut cluster, leader) = Cluster::of_replicas(ALL);
    cluster.crash("c");
    cluster.commit_many(&leader, 3);
    cluster.node("a").damaged = Some(9);
    cluster.open("c");
    cluster.pass(MOMENT);
    assert!(!leader.rep().is_closed() && cluster.has_applied_all("c", &leader));

    // It has made a checkpoint beyond the damage, so it needs no peer to start again.
    cluster.pass(TIMEOUT / 5);
    cluster.open("a");
    assert!(!cluster.state("a").is_rebuilding() && cluster.has_applied_all("a", &leader));
}

#[test]
fn a_replica_that_has_lost_its_whole_log_goes_on_from_its_base() {
    let (mut cluster, leader) = Cluster::of_replicas(ALL);
    cluster.commit_many(&leader, 10);
    (cluster.node("b").log, cluster.node("b").log_start) = Default::default();
    cluster.open("b");
    cluster.pass(MOMENT);
    assert!(cluster.has_applied_all("b", &leader) && !cluster.state("b").is_rebuilding());
    assert_eq!(cluster.trace("a", &["beginstream"]), [""; 0]);
}

#[test]
fn a_node_that_has_lost_its_base_still_hands_on_its_wal() {
    let (mut cluster, leader) = Cluster::of_replicas(ALL);
    cluster.commit_many(&leader, 50);
    cluster.crash("c");
    cluster.commit_many(&leader, 2);
    cluster.crash("a");
    cluster.machine("b").bases.clear();
    ["b", "c"].iter().for_each(|name| cluster.open(name));
    let why = cluster.take_over("b").unwrap_err().to_string();
    assert!(why.contains("is gone from this node: the base is missing"), "{why}");

    let next = cluster.take_over("c").unwrap();
    cluster.pass(MOMENT);
    assert!(next.rep().wal_end() == leader.rep().wal_end() && cluster.has_applied_all("b", &next));
}

fn that_can_mend() -> (Cluster, Leader) {
    let (mut cluster, leader) = Cluster::led(ALL);
    cluster.commit_many(&leader, 9);
    for name in ["a", "b", "c"] {
        (cluster.node(name).can_mend, cluster.node(name).trace) = (true, Vec::new());
    }
    (cluster, leader)
}

#[test]
fn a_standby_borrows_only_up_to_its_primarys_own_damage_and_keeps_the_rest() {
    let (mut cluster, _) = that_can_mend();
    (cluster.node("a").damaged, cluster.node("c").damaged) = (Some(21), Some(33));
    scrub(&mut cluster, "b", 9);
    cluster.pass(MOMENT);
    assert_eq!(cluster.trace("b", &["mend", "append"]), ["mend 8..16"]);
    assert!(!cluster.state("b").is_rebuilding() && cluster.node("b").log.len() == 40);
}

#[test]
fn a_cluster_whose_logs_are_all_damaged_in_different_places_loses_nothing() {
    for candidate in ["a", "b", "c"] {
        let (mut cluster, _) = that_can_mend();
        for (name, damaged) in [("a", 21), ("b", 9), ("c", 33)] {
            cluster.node(name).damaged = Some(damaged);
            cluster.open(name);
        }
        assert_eq!(cluster.take_over(candidate).unwrap().rep().wal_end(), Lsn::new(40));
        cluster.pass(MOMENT);
        for name in ["a", "b", "c"] {
            assert!(cluster.node(name).damaged.is_none() && !cluster.state(name).is_rebuilding());
            assert_eq!(cluster.trace(name, &["append"]), [""; 0]);
        }
    }
}

#[test]
fn if_they_are_all_damaged_in_one_place_nobody_leads_and_nothing_is_cut() {
    let (mut cluster, _) = that_can_mend();
    for name in ["a", "b", "c"] {
        cluster.node(name).damaged = Some(9);
        cluster.open(name);
    }
    let why = cluster.take_over("b").unwrap_err().to_string();
    assert!(why.contains("from 0/8 to 0/28 is gone"), "{why}");
    assert!(["a", "b", "c"].iter().all(|name| cluster.node(name).log.len() == 40));

    cluster.change_record(|record| record.give_up_on_the_rest(ALL.parse().unwrap()));
    assert_eq!(cluster.take_over("b").unwrap().rep().wal_end(), Lsn::new(8));
}

#[test]
fn a_dead_tail_is_not_mended_with_another_terms_bytes() {
    let (mut cluster, leader) = that_can_mend();
    cluster.node("a").is_cut_off = true;
    assert!(cluster.commit(&leader, b"dead ").is_pending());
    cluster.pass(TIMEOUT / 5);
    cluster.crash("a");
    let leader = cluster.take_over("b").unwrap();
    cluster.pass(MOMENT);
    cluster.commit_many(&leader, 3);
    (cluster.node("a").is_cut_off, cluster.node("a").damaged) = (false, Some(41));
    cluster.open("a");
    cluster.pass(MOMENT);
    assert_eq!(cluster.trace("a", &["mend"]), [""; 0]);
    assert!(
        cluster.node("a").log.clone() == cluster.node("b").log
            && !cluster.state("a").is_rebuilding()
    );
}

#[test]
fn mending_does_not_end_a_rebuild_that_had_another_cause() {
    let (mut cluster, _) = that_can_mend();
    cluster.node("b").log.truncate(20);
    cluster.open("b");
    cluster.node("a").hangs = &["read 28"];
    cluster.config = Config::default().send_bytes(8);
    cluster.open("a");
    cluster.take_over("a").unwrap();
    cluster.pass(MOMENT);
    assert_eq!(cluster.node("b").log.len(), 28);
    scrub(&mut cluster, "b", 1);
    cluster.pass(MOMENT);
    assert!(cluster.node("b").damaged.is_none() && cluster.state("b").is_rebuilding());
}

#[test]
fn a_damaged_base_is_done_without_if_nothing_is_trimmed() {
    let (mut cluster, leader) = Cluster::of_replicas(ALL);
    cluster.commit_many(&leader, 7);
    cluster.crash("a");
    assert!(cluster.state("b").base.is_some() && cluster.node("b").log_start == Lsn::ZERO);
    cluster.machine("b").bases.clear();
    cluster.open("b");
    assert!(cluster.has_applied_all("b", &leader));
}

#[test]
fn damage_that_cannot_be_mended_does_not_take_earlier_repairs_with_it() {
    let (mut cluster, _) = that_can_mend();
    for name in ["a", "c"] {
        cluster.node(name).damaged = Some(33);
        cluster.open(name);
    }
    cluster.node("b").damaged = Some(9);
    cluster.open("b");
    cluster.node("b").hangs = &["read 24"];
    cluster.config = Config::default().send_bytes(8);
    ["a", "b", "c"].iter().for_each(|name| cluster.open(name));
    let request = cluster.engine("b").take_over();
    cluster.settle();
    cluster.node("b").damaged = Some(33);
    cluster.heal("b");
    let why = cluster.outcome("b", request).unwrap().unwrap_err().to_string();
    assert!(why.contains("from 0/20 to 0/28 is gone") && why.ends_with("a flipped bit"), "{why}");
    assert_eq!(cluster.hello("b").flushed, Lsn::new(32));
}

#[test]
fn a_scrub_reads_what_there_is_of_its_range_and_says_what_it_has_found() {
    let (mut cluster, leader) = Cluster::of_replicas(ALL);
    cluster.commit_many(&leader, 50);
    for damaged in [None, Some(190)] {
        cluster.node("a").damaged = damaged;
        let request = cluster.engine("a").scrub(Lsn::ZERO..Lsn::MAX);
        let found = cluster.outcome("a", request).unwrap().err().map(|error| error.to_string());
        assert_eq!(
            found.as_deref(),
            damaged.map(|_| "damage was found on this node: a flipped bit")
        );
    }
}

#[test]
fn a_damaged_base_lets_nothing_be_trimmed_while_the_stored_state_still_names_it() {
    let (mut cluster, leader) = Cluster::of_replicas(ALL);
    cluster.commit_many(&leader, 7);
    cluster.crash("a");
    cluster.machine("b").bases.clear();
    cluster.config = cluster.config.clone().retained_bytes(4);
    cluster.node("b").hangs = &["load base"];
    cluster.open("b");
    cluster.node("b").hangs = &["store", "save"];
    cluster.settle();
    cluster.node("b").hangs = &["save"];
    cluster.settle();
    assert!(cluster.has_applied_all("b", &leader) && cluster.node("b").log_start == Lsn::ZERO);
}
