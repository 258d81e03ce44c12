//! What is allocated, and that it comes back.

use std::task::Waker;
use std::time::Duration;

use support::counting::{allocations, live_bytes};
use support::*;
use syncrep::{Lsn, SyncRep, Wait};

const MILLION: u64 = 1_000_000;

/// What `work` leaves allocated, give or take the test harness's own few kilobytes.
fn assert_flat(work: impl FnOnce()) {
    let before = live_bytes();
    work();
    let grown = live_bytes() - before;
    assert!(grown < 64 * 1024, "{grown} bytes were not given back");
}

fn pending(rep: &SyncRep, offset: u64) -> Wait {
    let mut wait = flush_wait(rep, offset);
    assert!(wait.poll_with(Waker::noop()).is_pending());
    wait
}

#[test]
fn replies_do_not_allocate_in_steady_state() {
    run_alone!();
    for text in ["ANY 2 (*)", "FIRST 2 (0, 1, 2)", "ANY 33 (*)", "ALL (ANY 1 (0, 1), 2, 3)"] {
        let rep = SyncRep::new(policy(text), Lsn::MAX, 64).unwrap();
        let mut senders: Vec<_> = (0..64).map(|n| connect(&rep, &n.to_string())).collect();
        let mut wave = |number: u64| {
            let offsets = (1..=3000).rev().chain(1..=3000).map(|n| number * 3000 + n);
            let mut waits: Vec<_> = offsets.map(|offset| pending(&rep, offset)).collect();
            let before = allocations();
            for step in 1..=30 {
                let reply = at(number * 3000 + step * 100);
                senders.iter_mut().for_each(|sender| sender.reply(reply).unwrap());
            }
            let allocated = allocations() - before;
            assert!(waits.iter_mut().all(|wait| peek(wait) == Some(Ok(()))));
            allocated
        };
        let waves: Vec<u64> = (0..30).map(&mut wave).collect();
        // The first waves size the queue, and collect the rosters that connecting left behind.
        assert!(waves[0] > 0);
        assert_eq!(waves[20..], [0; 10], "{text}: {waves:?}");
    }
}

/// A WAL writer that sorted the waiting commits could be kept at it by the committers.
#[test]
fn new_wal_does_no_work_for_waiting_commits() {
    run_alone!();
    let rep = SyncRep::new(policy("a"), Lsn::ZERO, 1).unwrap();
    let _waits: Vec<_> = (1..=10_000).map(|offset| pending(&rep, offset)).collect();
    let before = allocations();
    rep.advance_wal_end(Lsn::new(10_000));
    assert_eq!(allocations(), before);
    rep.status();
    assert!(allocations() > before + 10, "sorting them allocates, and the status sorts them");
}

#[test]
fn a_confirmed_wait_does_not_allocate() {
    run_alone!();
    let rep = coordinator("a");
    let _a = connect_at(&rep, "a", 9);
    let before = allocations();
    assert!(flush_wait(&rep, 9).block().is_ok());
    assert_eq!(allocations(), before);
}

#[test]
fn a_million_waits_given_up_one_by_one_leave_nothing() {
    run_alone!();
    let rep = coordinator("a");
    // It stays at the front, so that only a sweep can reach those behind it.
    let _oldest = pending(&rep, 1);
    assert_flat(|| {
        for offset in 2..MILLION {
            let mut wait = pending(&rep, offset);
            match offset % 3 {
                0 => assert!(wait.cancel().is_err()),
                1 => assert!(wait.block_for(Duration::ZERO).is_err()),
                _ => drop(wait),
            }
        }
    });
}

#[test]
fn a_million_waits_take_128_bytes_each_and_leave_nothing_when_cancelled() {
    run_alone!();
    for is_newest_first in [true, false] {
        let rep = coordinator("a");
        assert_flat(|| {
            let before = live_bytes();
            let mut waits: Vec<_> = (0..MILLION).map(|n| pending(&rep, n + 1)).collect();
            assert_eq!(rep.status().waits(syncrep::Level::Flush).waiting(), MILLION);
            let each = (live_bytes() - before) / MILLION as isize;
            assert!(each <= 128, "{each} bytes a waiter");
            if is_newest_first {
                waits.reverse();
            }
        });
    }
}

#[test]
fn a_million_waits_that_are_confirmed_leave_little_although_no_others_follow() {
    run_alone!();
    let rep = coordinator("a");
    let (mut a, before) = (connect(&rep, "a"), live_bytes());
    let burst: Vec<_> = (1..=MILLION).map(|offset| pending(&rep, offset)).collect();
    a.reply(at(1)).unwrap();
    a.reply(at(MILLION)).unwrap();
    drop(burst);
    assert!(live_bytes() - before < 1 << 20, "{} bytes stay", live_bytes() - before);
}

#[test]
fn the_room_that_a_burst_took_comes_back_under_a_lighter_load() {
    run_alone!();
    let rep = coordinator("a");
    let mut a = connect(&rep, "a");
    assert_flat(|| {
        let burst: Vec<_> = (1..=50_000).map(|offset| pending(&rep, offset)).collect();
        a.reply(at(1)).unwrap();
        a.reply(at(50_000)).unwrap();
        drop(burst);
        let mut oldest = pending(&rep, 50_001);
        for offset in 50_001..150_000 {
            let next = pending(&rep, offset + 1);
            a.reply(at(offset)).unwrap();
            assert!(std::mem::replace(&mut oldest, next).block().is_ok());
        }
    });
}

#[test]
fn a_million_policy_changes_and_many_connections_leave_nothing() {
    run_alone!();
    let rep = coordinator("a");
    let _a = connect_at(&rep, "a", 1);
    let policies = ["a", "ANY 2 (*)", ""].map(policy);
    assert_flat(|| {
        for n in 0..MILLION as usize {
            rep.set_policy(policies[n % 3].clone());
            if n % 10 == 0 {
                drop(connect(&rep, &n.to_string()));
            }
        }
    });
}

#[test]
fn an_idle_coordinator_of_ten_slots_is_under_4_kib() {
    run_alone!();
    let before = live_bytes();
    let new = |_| SyncRep::new(policy("ANY 2 (a, b, c)"), Lsn::ZERO, 10).unwrap();
    let coordinators: Vec<_> = (0..1000).map(new).collect();
    let each = || (live_bytes() - before) / coordinators.len() as isize;
    assert!(each() < 4096, "{} bytes when new", each());
    for rep in &coordinators {
        rep.advance_wal_end(Lsn::new(1));
        let mut commit = pending(rep, 1);
        let _senders = ["a", "b"].map(|name| connect_at(rep, name, 1));
        assert!(commit.block().is_ok());
    }
    assert!(each() < 4096, "{} bytes after a commit", each());
}

/// Each round ends a transaction or a subtransaction, and none is acknowledged.
#[cfg(feature = "logical")]
#[test]
fn a_reorder_buffer_keeps_to_its_budget_however_much_has_ended() {
    use syncrep::logical::{Record, ReorderBuffer, TableId, Xid};
    use syncrep::replslot::{NewSlot, SlotStore};

    run_alone!();
    let directory = tempfile::tempdir().unwrap();
    let store = SlotStore::open(&directory, Lsn::ZERO).unwrap();
    for has_subtransactions in [false, true] {
        let slot = NewSlot::logical("s", Lsn::ZERO, Lsn::ZERO).temporary(true);
        let lease = store.create(slot, "test").unwrap();
        let mut buffer = ReorderBuffer::open(lease, Lsn::ZERO, 32 * 1024).unwrap();
        assert_flat(|| {
            for n in 1..100_000 {
                let (own, table) = (Xid::new(n * 1000), TableId::new(1));
                let (xid, subtransaction, end) = if has_subtransactions {
                    let xid = Xid::new(1);
                    (xid, Some(own), Record::AbortSubtransaction { xid, subtransaction: own })
                } else {
                    (own, None, Record::Commit { xid: own })
                };
                let change = Record::Change { xid, subtransaction, table, data: b"row" };
                buffer.push(Lsn::new(2 * n), change).unwrap();
                drop(buffer.push(Lsn::new(2 * n + 1), end).unwrap());
            }
        });
    }
}
