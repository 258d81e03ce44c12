use std::task::Poll;

use crate::Policy;
use crate::cluster::engine::Task;
use crate::cluster::engine::rig::*;

fn policies(cluster: &Cluster) -> Vec<String> {
    cluster.record().policies().map(Policy::to_string).collect()
}

/// Lets the swap that hangs time out, and returns what it would still do.
fn give_up_swap(cluster: &mut Cluster) -> (Vec<u8>, Vec<u8>) {
    let (_, Task::Swap { old, new, .. }) = cluster.node("a").held.remove(0) else { panic!() };
    cluster.pass(TIMEOUT);
    (old.unwrap(), new)
}

#[test]
fn a_policy_is_stored_before_it_is_in_force() {
    let (mut cluster, leader) = Cluster::led("ANY 2 (b, c)");
    cluster.node("a").hangs = &["record swap"];
    assert!(cluster.set_policy(&leader, "b").is_pending());
    assert_eq!(leader.rep().policy().to_string(), "ANY 2 (b, c)");
    cluster.heal("a");
    assert_eq!(leader.rep().policy().to_string(), "FIRST 1 (b)");
    assert!(matches!(
        cluster.set_policy(&leader, "*"),
        Poll::Ready(Err(Error::Record(RecordError::Wildcard)))
    ));
}

#[test]
fn older_policies_go_only_once_the_latest_is_established() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (b)");
    cluster.node("c").hangs = &["sync"];
    assert!(cluster.commit(&leader, b"two ").is_ready());
    assert!(cluster.set_policy(&leader, "ANY 1 (c)").is_ready());
    // This has the record written for another reason.
    cluster.wipe("b");
    cluster.pass(MOMENT);
    assert_eq!(policies(&cluster), ["ANY 1 (b)", "ANY 1 (c)"]);
    cluster.heal("c");
    assert_eq!(policies(&cluster), ["ANY 1 (c)"]);
}

#[test]
fn a_deposed_primary_cannot_weaken_its_policy() {
    let (mut cluster, leader) = Cluster::led("ANY 2 (b, c)");
    cluster.fence("b");
    assert!(matches!(cluster.set_policy(&leader, ""), Poll::Ready(Err(_))));
    assert!(leader.rep().is_closed() && policies(&cluster) == ["ANY 2 (b, c)"]);
}

#[test]
fn a_swap_that_timed_out_is_defeated_by_the_next() {
    let (mut cluster, leader) = Cluster::led("ANY 2 (b, c)");
    cluster.node("a").hangs = &["record swap"];
    assert!(cluster.set_policy(&leader, "").is_pending());
    let (old, _) = give_up_swap(&mut cluster);
    cluster.heal("a");
    cluster.pass(MOMENT);
    assert!(cluster.record != old && policies(&cluster) == ["ANY 2 (b, c)"]);
}

#[test]
fn a_policy_that_was_stored_but_never_in_force_does_not_stay() {
    let (mut cluster, leader) = Cluster::led("ANY 2 (b, c)");
    cluster.node("a").hangs = &["record swap"];
    assert!(cluster.set_policy(&leader, "").is_pending());
    cluster.record = give_up_swap(&mut cluster).1;
    cluster.heal("a");
    cluster.pass(MOMENT);
    assert_eq!(policies(&cluster), ["ANY 2 (b, c)"]);
}

#[test]
fn a_backup_of_this_term_or_an_earlier_one_is_put_right() {
    let (mut cluster, _) = Cluster::led("ANY 2 (b, c)");
    let (earlier, leader) = (cluster.record.clone(), cluster.take_over("a").unwrap());
    cluster.pass(MOMENT);
    let backups = [cluster.record.clone(), earlier];
    assert!(cluster.set_policy(&leader, "ANY 1 (b, c)").is_ready());
    for backup in backups {
        cluster.record = backup;
        cluster.pass(TIMEOUT / 2);
        assert_eq!(
            (policies(&cluster), cluster.record().term()),
            (vec!["ANY 1 (b, c)".into()], leader.term())
        );
    }
}

#[test]
fn the_record_is_migrated_only_once_every_node_is_known_to_read_it() {
    let mut record = ClusterRecord::new("test", "ANY 1 (a, b, c)".parse().unwrap()).unwrap();
    record.identity = None;
    let mut cluster = Cluster::with_record(&record, &["a", "b", "c"]);
    let leader = cluster.take_over("a").unwrap();
    cluster.crash("c");
    cluster.pass(TIMEOUT);
    assert!(cluster.commit(&leader, b"one ").is_ready() && cluster.record().identity.is_none());

    cluster.open("c");
    cluster.pass(TIMEOUT);
    let record = cluster.record();
    assert!(record.identity.is_some() && cluster.commit(&leader, b"two ").is_ready());
    for name in ["a", "b", "c"] {
        let state = cluster.state(name);
        assert_eq!(
            (state.identity, state.runs.latest()),
            (record.identity, record.roster.get(name).copied())
        );
    }
}
