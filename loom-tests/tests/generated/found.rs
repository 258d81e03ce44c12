//! Programs that once failed, kept whatever the generator draws in future.

use syncrep_modelled::State::*;

use crate::program::Call::*;
use crate::program::Peer::*;
use crate::program::Program;

/// `b` is never the synchronous standby at 100.
#[test]
fn a_scan_that_a_better_standby_overtakes_confirms_nothing_outranked() {
    Program::new("FIRST 1 (a, b, c)", 0)
        .setup([AdvanceWal(100), Connect(B), Reply(B, [10; 3]), Connect(C), Reply(C, [10; 3])])
        .thread([Reply(C, [20; 3])])
        .thread([Connect(A), Reply(A, [20; 3]), Reply(B, [100; 3])])
        .check();
}

/// The same, where the better standby is listed all along.
#[test]
fn a_scan_that_the_end_of_catch_up_overtakes_confirms_nothing_outranked() {
    Program::new("FIRST 1 (a, b, c)", 0)
        .setup([AdvanceWal(100), Connect(A), SetState(A, Catchup), Reply(A, [0, 20, 0])])
        .setup([Connect(B), Reply(B, [0, 10, 0]), Connect(C), Reply(C, [0, 10, 0])])
        .thread([Reply(C, [0, 20, 0])])
        .thread([SetState(A, Streaming), Reply(B, [0, 100, 0])])
        .check();
}

/// `a` and `b` are never both at 100.
#[test]
fn a_scan_does_not_join_a_withdrawn_vote_to_a_later_one() {
    for withdrawal in [Reply(A, [0, 5, 0]), SetVoting(A, false), Disconnect(A)] {
        Program::new("ANY 2 (a, b, c)", 100)
            .setup([Connect(A), Reply(A, [0, 100, 0]), Connect(B), Reply(B, [0, 10, 0])])
            .setup([Connect(C)])
            .thread([Reply(C, [0, 20, 0])])
            .thread([withdrawal, Reply(B, [0, 100, 0])])
            .check();
    }
}

/// Both policies confirm the reply, so the wait cannot end as cancelled after it.
#[test]
fn a_reply_that_returns_during_a_change_of_policy_has_been_counted() {
    Program::new("ANY 1 (a, b)", 0)
        .setup([AdvanceWal(100), Connect(A), Reply(A, [0, 10, 0]), Wait(0, 100)])
        .thread([SetPolicy("FIRST 1 (a, b)")])
        .thread([Reply(A, [0, 100, 0]), Cancel(0)])
        .check();
}

/// The wait ends when the policy is emptied, however late the queue gets to it.
#[test]
fn a_wait_that_was_not_required_is_not_confirmed_afterwards() {
    for last in [Reply(A, [0, 100, 0]), Close] {
        Program::new("ANY 1 (a, b)", 0)
            .setup([AdvanceWal(100), Connect(A), Wait(0, 100), Wait(1, 100)])
            .thread([Cancel(1)])
            .thread([SetPolicy(""), SetPolicy("ANY 1 (a, b)"), last])
            .check();
    }
}

/// The answers show that the looser policy came first, so it must have had its decision.
#[test]
fn a_policy_that_is_replaced_at_once_has_still_decided() {
    Program::new("", 30)
        .setup([
            AdvanceWal(100),
            Connect(A),
            Reply(A, [0, 10, 0]),
            Connect(B),
            Reply(B, [0, 50, 0]),
        ])
        .thread([SetPolicy("ALL (a, b)")])
        .thread([SetPolicy("ANY 1 (a, b)")])
        .check();
}

/// The cancellation's pass lets go of the last segment while `close` looks for waits to end.
#[test]
fn closing_finds_the_waits_of_a_shard_that_has_let_go_of_its_segment() {
    Program::new("ANY 1 (a, b)", 0)
        .setup([Wait(0, 20), Wait(1, 21)])
        .thread([Close])
        .thread([Cancel(0)])
        .check();
}

#[test]
fn a_scan_that_overlaps_closing_counts_no_later_reply() {
    Program::new("FIRST 1 (a, b)", 0)
        .setup([AdvanceWal(100), Connect(A), Reply(A, [0, 10, 0]), Connect(B)])
        .thread([Reply(B, [0, 100, 0])])
        .thread([Close, Reply(A, [0, 20, 0])])
        .check();
}
