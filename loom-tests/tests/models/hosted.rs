//! The protocol for slots that a host owns. Each thread stands for a process.

#[allow(dead_code)]
#[path = "../../../tests/support/host.rs"]
mod host;

use host::{Memory, Process};
use loom::sync::Mutex;
use loom::sync::atomic::AtomicU64;
use loom::thread::{JoinHandle, spawn};
use syncrep_modelled as library;
use syncrep_modelled::hosted::Decider;
use syncrep_modelled::{Level, State};

use crate::explore::{Bound, explore};
use crate::world::BOTH;

/// Each standby has replied since the last change, so that its process has the names cached.
fn cluster<const N: usize>(
    policy: &str,
    wal_end: u64,
    standbys: [(&str, u64); N],
) -> (Memory, [Process; N]) {
    syncrep_modelled::alone(|| {
        let memory = Memory::new(policy, wal_end, N);
        let mut processes: [_; N] =
            std::array::from_fn(|slot| memory.connect_at(slot, standbys[slot].0, standbys[slot].1));
        processes.iter_mut().zip(standbys).for_each(|(process, (_, at))| process.reply(at));
        (memory, processes)
    })
}

fn reply_meanwhile(mut process: Process, offset: u64) -> JoinHandle<()> {
    spawn(move || process.reply(offset))
}

fn flushed(memory: &Memory) -> u64 {
    memory.watermark(Level::Flush)
}

#[test]
fn two_processes_that_make_a_quorum_release() {
    for policy in BOTH {
        explore(policy, Bound::Exhaustive, move || {
            let (memory, [a, mut b]) = cluster(policy, 100, [("a", 10), ("b", 10)]);
            let a = reply_meanwhile(a, 100);
            b.reply(100);
            a.join().unwrap();
            assert_eq!(flushed(&memory), 100);
        });
    }
}

#[test]
fn a_slot_that_changes_hands_does_not_vote_under_its_old_name() {
    for (order, is_counted_first) in [("counted first", true), ("replies first", false)] {
        explore(order, Bound::Preemptions(3), move || {
            let (memory, [a, b]) = cluster("ANY 2 (a, b)", 100, [("a", 10), ("b", 10)]);
            let b = reply_meanwhile(b, 100);
            // The process of `a` has died, and its slot is simply overwritten.
            if is_counted_first {
                memory.connect_at(a.slot, "z", 100);
            } else {
                memory.connect_and_reply_at_once(a.slot, "z", 100);
            }
            b.join().unwrap();
            assert_eq!(flushed(&memory), 10);
        });
    }
}

#[test]
fn a_standby_that_was_outranked_all_along_confirms_nothing() {
    explore("", Bound::Preemptions(3), || {
        let (memory, [mut a, mut b, c]) =
            cluster("a, b, c", 100, [("a", 10), ("b", 10), ("c", 10)]);
        a.set_state(State::Catchup);
        let c = reply_meanwhile(c, 20);
        a.set_state(State::Streaming);
        b.reply(100);
        c.join().unwrap();
        assert_eq!(flushed(&memory), 10);
    });
}

#[test]
fn a_withdrawn_vote_is_not_joined_to_a_later_one() {
    explore("", Bound::Preemptions(3), || {
        let standbys = [("a", 100), ("b", 10), ("c", 10)];
        let (memory, [mut a, mut b, c]) = cluster("ANY 2 (a, b, c)", 100, standbys);
        let c = reply_meanwhile(c, 20);
        a.reply(10);
        b.reply(100);
        c.join().unwrap();
        assert_eq!(flushed(&memory), 20);
    });
}

#[test]
fn the_next_standby_takes_over_while_it_replies() {
    explore("", Bound::Preemptions(3), || {
        let (memory, [a, b]) = cluster("a, b", 100, [("a", 10), ("b", 10)]);
        let b = reply_meanwhile(b, 100);
        a.disconnect();
        b.join().unwrap();
        assert_eq!(flushed(&memory), 100);
    });
}

#[test]
fn a_newly_listed_standby_decides() {
    explore("", Bound::Preemptions(3), || {
        let (memory, [_a, b]) = cluster("a", 100, [("a", 10), ("b", 10)]);
        let b = reply_meanwhile(b, 100);
        memory.set_policy("b");
        b.join().unwrap();
        assert_eq!(flushed(&memory), 100);
    });
}

#[test]
fn a_replaced_policy_confirms_no_later_wal() {
    explore("", Bound::Preemptions(3), || {
        let (memory, [mut a, b]) = cluster("ANY 1 (a, b)", 20, [("a", 10), ("b", 10)]);
        let b = reply_meanwhile(b, 20);
        memory.set_policy("ALL (a, b)");
        memory.write_wal(100);
        a.reply(100);
        b.join().unwrap();
        assert_eq!(flushed(&memory), 20);
    });
}

#[test]
fn a_policy_is_out_of_force_once_its_successor_can_be_read() {
    explore("", Bound::Preemptions(3), || {
        let (memory, [mut a]) = cluster("a", 100, [("a", 10)]);
        let reloader = memory.clone();
        let reload = spawn(move || reloader.set_policy("b"));
        if *Decider::new(memory.clone()).view().policy() == "b".parse().unwrap() {
            a.reply(100);
        }
        reload.join().unwrap();
        assert_eq!(flushed(&memory), 10);
    });
}

#[test]
fn an_established_policy_covers_all_that_the_old_one_confirmed() {
    explore("", Bound::Preemptions(3), || {
        let (memory, [mut a, mut b]) = cluster("a", 10, [("a", 10), ("b", 10)]);
        let writer = memory.clone();
        let commit = spawn(move || {
            writer.write_wal(100);
            a.reply(100);
        });
        memory.set_policy("b");
        b.reply(10);
        commit.join().unwrap();
        assert!(flushed(&memory) == 10 || !b.decider.view().is_established());
    });
}
