use std::task::Poll;

use crate::Unconfirmed;
use crate::cluster::engine::rig::*;

#[test]
fn wal_is_sent_only_once_it_is_durable() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    cluster.node("a").hangs = &["sync"];
    assert!(cluster.commit(&leader, b"two ").is_pending());
    assert_eq!(cluster.node("b").log, b"one ");
    cluster.heal("a");
    assert_eq!(cluster.node("b").log, b"one two ");
}

#[test]
fn the_records_that_come_during_a_sync_share_the_next() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    cluster.node("a").hangs = &["sync"];
    (0..4).for_each(|_| assert!(cluster.commit(&leader, b" ").is_pending()));
    cluster.heal("a");
    assert_eq!(cluster.trace("a", &["append"]), ["append 4..5", "append 5..8"]);
}

#[test]
fn a_standby_that_has_promised_a_later_term_ends_this_one() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    cluster.node("a").hangs = &["record"];
    let fence = Message::Fence(cluster.fence("c"));
    cluster.call("b", &fence);
    cluster.pass(MOMENT);
    assert!(leader.rep().is_closed());
    assert_eq!(cluster.commit(&leader, b"two "), Poll::Ready(Err(Unconfirmed::NotAppended)));
}

#[test]
fn standbys_hear_what_is_confirmed_without_further_wal() {
    let (mut cluster, leader) = Cluster::led("ANY 2 (b, c)");
    assert!(cluster.commit(&leader, b"two ").is_ready());
    cluster.pass(MOMENT / 6);
    assert_eq!(["a", "b", "c"].map(|name| cluster.engine(name).confirmed().get()), [8; 3]);
}

#[test]
fn dropping_the_engine_ends_the_term() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    cluster.crash("a");
    assert!(leader.rep().is_closed());
}
