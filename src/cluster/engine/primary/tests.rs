use std::pin::pin;
use std::task::{Poll, Waker};
use std::time::Duration;

use crate::cluster::engine::rig::*;
use crate::cluster::engine::{Action, Answer, Event, Task};
use crate::cluster::leader::Leader;
use crate::sender::StandbyMessage;
use crate::{Explanation, Level, Positions, Unconfirmed};

#[test]
fn wal_is_sent_during_the_sync_and_confirmed_only_after_it() {
    for policy in ["ANY 1 (a, b, c)", ""] {
        let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
        assert!(cluster.set_policy(&leader, policy).is_ready());
        cluster.node("a").hangs = &["sync"];
        let Poll::Ready(Ok(end)) = poll_once(leader.push(&[b"two "])) else { panic!() };
        let mut waits = Level::ALL.map(|level| leader.rep().wait(end, level));
        cluster.pass(MOMENT);
        assert_eq!(cluster.node("b").log, b"one two ");
        assert!(waits.iter_mut().all(|wait| poll_once(wait).is_pending()));
        assert_eq!(["a", "b"].map(|name| cluster.engine(name).confirmed().get()), [4; 2]);
        assert_eq!(leader.rep().explain(end, Level::Flush), Explanation::SyncedUpTo(Lsn::new(4)));

        cluster.heal("a");
        let expected = if policy.is_empty() { Err(Unconfirmed::NotRequired) } else { Ok(()) };
        assert_eq!(poll_once(&mut waits[1]).map_ok(drop), Poll::Ready(expected));
        assert_eq!(cluster.trace("a", &["read"]), [""; 0]);
    }
}

#[test]
fn a_standby_that_comes_during_a_sync_gets_the_rest_from_memory() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    cluster.crash("b");
    assert!(cluster.commit(&leader, b"two ").is_ready());
    cluster.node("a").hangs = &["sync"];
    assert!(cluster.commit(&leader, b"three ").is_pending());
    for (log, reads) in [(&b"one "[..], &["read 4..8"][..]), (b"", &["read 0..8"])] {
        cluster.node("b").log.truncate(log.len());
        cluster.open("b");
        cluster.pass(MOMENT);
        assert_eq!((&cluster.node("b").log[..]), b"one two three ");
        assert_eq!(cluster.trace("a", &["read"]), reads);
    }
}

#[test]
fn a_full_message_goes_out_while_an_earlier_batch_is_being_synced() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    cluster.node("a").hangs = &["sync"];
    for (bytes, sent) in [(4, 4), (1, 4), (128 * 1024, 5 + 128 * 1024)] {
        assert!(cluster.commit(&leader, &vec![b' '; bytes]).is_pending());
        assert_eq!(cluster.node("b").log.len(), 4 + sent);
    }
}

#[test]
fn the_next_sync_begins_before_the_committers_of_the_last_are_woken() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    cluster.node("a").hangs = &["sync"];
    assert!(cluster.commit(&leader, b"two ").is_pending());
    assert!(cluster.commit(&leader, &vec![b' '; 128 * 1024]).is_pending());
    let mut wait = leader.rep().wait(Lsn::new(8), Level::Flush);

    let (now, (mut call, mut task)) = (cluster.now, cluster.node("a").held.remove(0));
    for next_is_sync in [false, true] {
        cluster.engine("a").handle(Event::Answered(call, Ok(Answer::Done)), now);
        let action = cluster.engine("a").poll(now, Waker::noop());
        let Action::Call(next, next_task) = action else { panic!("{action:?} after {task:?}") };
        (call, task) = (next, next_task);
        assert_eq!(task == Task::Sync, next_is_sync);
        assert!(poll_once(&mut wait).is_pending());
    }
    cluster.settle();
    assert!(matches!(poll_once(&mut wait), Poll::Ready(Ok(_))));
}

#[test]
fn a_message_that_comes_together_with_the_logs_answer_is_acted_on() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    let hello = Message::Hello(cluster.hello("b"));
    cluster.crash("b");
    let peer = cluster.call("a", &hello);
    cluster.node("a").hangs = &["append"];
    assert!(cluster.commit(&leader, b"two ").is_pending());
    cluster.heard(peer);

    cluster.node("a").is_cut_off = true;
    let (positions, time) = (Positions::all(Lsn::new(4)), Default::default());
    let first_reply = StandbyMessage::Reply { positions, time, reply_requested: false };
    cluster.say(peer, &Message::Standby(first_reply));
    cluster.heal("a");
    assert!(cluster.heard(peer).contains(&wal(4, b"two ", 8)));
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
fn a_batch_of_records_is_appended_together_and_confirmed_at_its_end() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    let confirmed = cluster.drive(leader.commit_batch(&["two ", "three "]));
    assert_eq!(confirmed.map_ok(|it| it.lsn()), Poll::Ready(Ok(Lsn::new(14))));
    assert_eq!(cluster.trace("a", &["append", "sync"]), ["append 4..14", "sync"]);
    assert_eq!(cluster.node("b").log, b"one two three ");
}

/// Has the standbys sync in this order, a microsecond apart. Returns whether that confirms the commit.
fn commit_quickly(cluster: &mut Cluster, leader: &Leader, standbys: &[&str]) -> bool {
    ["b", "c"].into_iter().for_each(|name| cluster.node(name).hangs = &["sync"]);
    let mut commit = pin!(leader.commit(b" "));
    assert!(poll_once(commit.as_mut()).is_pending());
    cluster.settle();
    for name in standbys {
        cluster.now += Duration::from_micros(1);
        cluster.heal(name);
    }
    poll_once(commit).is_ready()
}

#[test]
fn a_spare_standby_is_sent_wal_later_until_its_reply_is_needed() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    let lag = |cluster: &mut Cluster| cluster.node("a").log.len() - cluster.node("c").log.len();
    (0..50).for_each(|_| assert!(commit_quickly(&mut cluster, &leader, &["b", "c"])));
    assert!(lag(&mut cluster) > 10);

    // From here on b hangs, which costs one commit the delay.
    assert!(!commit_quickly(&mut cluster, &leader, &["c"]));
    cluster.now += Duration::from_millis(5);
    cluster.settle();
    assert!(leader.rep().is_confirmed(leader.rep().wal_end(), Level::Flush));
    (0..50).for_each(|_| assert!(commit_quickly(&mut cluster, &leader, &["c"])));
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
