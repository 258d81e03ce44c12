//! Correct programs, for which loom must report nothing, and must reach every outcome.

#![cfg(loom)]

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::{Duration, Instant};

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicBool, Ordering};
use loom::thread;
use syncrep::{Level, Lsn, Positions, SenderHandle, Standby, SyncRep};

const COMMIT: Lsn = Lsn::new(100);
const HOUR: Duration = Duration::from_secs(3600);

/// Every result that `model` has in some execution.
fn outcomes<T: Debug + 'static>(preemptions: usize, model: fn() -> T) -> Vec<String> {
    let seen = Arc::new(Mutex::new(BTreeSet::new()));
    let (mut builder, record) = (loom::model::Builder::new(), Arc::clone(&seen));
    (builder.preemption_bound, builder.max_branches) = (Some(preemptions), 10_000);
    builder.check(move || {
        let outcome = format!("{:?}", model());
        record.lock().unwrap().insert(outcome);
    });
    seen.lock().unwrap().iter().cloned().collect()
}

fn cluster<const N: usize>(policy: &str, names: [&str; N]) -> (SyncRep, [SenderHandle; N]) {
    let rep = SyncRep::new(policy.parse().unwrap(), COMMIT, N).unwrap();
    let standbys = names.map(|name| rep.register(Standby::new(name)).unwrap());
    (rep, standbys)
}

fn reply_meanwhile(mut standby: SenderHandle) -> thread::JoinHandle<SenderHandle> {
    thread::spawn(move || standby.reply(Positions::all(COMMIT)).map(|()| standby).unwrap())
}

#[test]
fn a_confirmation_orders_the_hosts_own_memory() {
    let seen = outcomes(2, || {
        let (rep, [mut a]) = cluster("a", ["a"]);
        let disk = loom::sync::Arc::new(UnsafeCell::new(0));
        let written = disk.clone();
        thread::spawn(move || {
            // SAFETY: loom fails the model if this races with the read.
            written.with_mut(|disk| unsafe { *disk = 7 });
            a.reply(Positions::all(COMMIT)).unwrap();
        });
        rep.wait(COMMIT, Level::Flush).block().unwrap();
        // SAFETY: as above.
        disk.with(|disk| unsafe { *disk })
    });
    assert_eq!(seen, ["7"]);
}

#[test]
fn a_timed_wait_ends_before_between_and_after_another_threads_steps() {
    let seen = outcomes(2, || {
        let (rep, [mut a]) = cluster("a", ["a"]);
        let has_begun = Arc::new(AtomicBool::new(false));
        let begins = Arc::clone(&has_begun);
        thread::spawn(move || {
            begins.store(true, Ordering::Release);
            a.reply(Positions::all(COMMIT)).unwrap();
        });
        let outcome = rep.wait(COMMIT, Level::Flush).block_for(HOUR);
        (outcome.map(drop), has_begun.swap(true, Ordering::AcqRel))
    });
    assert_eq!(seen, ["(Err(TimedOut), false)", "(Err(TimedOut), true)", "(Ok(()), true)"]);
}

#[test]
fn loops_that_try_again_after_a_timeout_end() {
    let seen = outcomes(1, || {
        let (rep, [a]) = cluster("a", ["a"]);
        let (mut feed, _reply) = (rep.subscribe(Level::Flush), reply_meanwhile(a));
        while rep.wait(COMMIT, Level::Flush).block_for(HOUR).is_err() {}
        while feed.block_until(Instant::now() + HOUR) == Poll::Pending {}
        rep.watermark(Level::Flush)
    });
    assert_eq!(seen, ["0/64"]);
}

#[test]
fn all_five_of_looms_threads_may_race() {
    let seen = outcomes(1, || {
        let (rep, standbys) = cluster("ALL (a, b, c, d)", ["a", "b", "c", "d"]);
        let _standbys = standbys.map(reply_meanwhile).map(|reply| reply.join().unwrap());
        rep.watermark(Level::Flush)
    });
    assert_eq!(seen, ["0/64"]);
}

/// Were it to abort instead, it would take every other model of the host's with it.
#[test]
#[should_panic(expected = "deadlock")]
fn a_commit_that_nobody_confirms_fails_as_an_ordinary_test_does() {
    outcomes(1, || {
        let (rep, [a, _b]) = cluster("ALL (a, b)", ["a", "b"]);
        let _a = reply_meanwhile(a);
        rep.wait(COMMIT, Level::Flush).block()
    });
}

/// No thread is joined, so nothing but the count of references orders the last drop.
#[test]
fn any_thread_may_drop_the_last_handle() {
    let seen = outcomes(1, || {
        let (rep, [mut a]) = cluster("a", ["a"]);
        let (mut wait, feed) = (rep.wait(COMMIT, Level::Flush), rep.subscribe_wal_end());
        thread::spawn(move || a.reply(Positions::all(COMMIT)));
        thread::spawn(move || drop(rep.wait(Lsn::MAX, Level::Apply)));
        drop(feed);
        wait.block().map(drop)
    });
    assert_eq!(seen, ["Ok(())"]);
}
