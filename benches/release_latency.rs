//! What a reply, a confirmed wait, a wake-up and an async waiter cost, through the public API.

use std::hint::black_box;
use std::sync::mpsc;
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use syncrep::{Level, Lsn, Positions, SenderHandle, Standby, SyncRep};

/// A coordinator with an endless log, and standbys called `0`, `1`, … that have all replied.
fn cluster(policy: &str, standbys: usize) -> (SyncRep, Vec<SenderHandle>) {
    let rep = SyncRep::new(policy.parse().unwrap(), Lsn::ZERO, standbys.max(10)).unwrap();
    rep.advance_wal_end(Lsn::MAX);
    let register = |n: usize| rep.register(Standby::new(n.to_string())).unwrap();
    let mut senders: Vec<_> = (0..standbys).map(register).collect();
    senders.iter_mut().for_each(|sender| reply(sender, 1));
    (rep, senders)
}

fn reply(sender: &mut SenderHandle, offset: u64) {
    sender.reply(Positions::all(Lsn::new(offset))).unwrap();
}

fn reply_to_decision(c: &mut Criterion) {
    let mut group = c.benchmark_group("reply_to_decision");
    for (name, policy, standbys) in [
        ("any_2_of_3", "ANY 2 (0, 1, 2)", 3),
        ("first_2_of_3", "FIRST 2 (0, 1, 2)", 3),
        ("two_zones", "ALL (ANY 1 (0, 1), ANY 1 (2, 3))", 4),
        ("any_33_of_64", "ANY 33 (*)", 64),
    ] {
        let (_rep, mut senders) = cluster(policy, standbys);
        let mut turns = (2..).zip((0..standbys).cycle());
        group.bench_function(name, |b| {
            b.iter(|| turns.next().map(|(offset, turn)| reply(&mut senders[turn], offset)));
        });
    }
}

fn already_confirmed(c: &mut Criterion) {
    let (rep, _senders) = cluster("0", 1);
    c.bench_function("already_confirmed", |b| {
        b.iter(|| black_box(&rep).wait(black_box(Lsn::new(1)), Level::Flush).block().is_ok());
    });
}

fn reply_to_woken_thread(c: &mut Criterion) {
    let (rep, mut senders) = cluster("0", 1);
    let (woken, woken_at) = mpsc::channel();
    let committer = thread::spawn({
        let rep = rep.clone();
        move || {
            for offset in 2.. {
                if rep.wait(Lsn::new(offset), Level::Flush).block().is_err() {
                    return;
                }
                woken.send(Instant::now()).unwrap();
            }
        }
    });
    let mut offsets = 2..;
    let mut wake = |offset| {
        // Time for the committer to park.
        thread::sleep(Duration::from_micros(20));
        let start = Instant::now();
        reply(&mut senders[0], offset);
        woken_at.recv().unwrap() - start
    };
    c.bench_function("reply_to_woken_thread", |b| {
        b.iter_custom(|wakes| offsets.by_ref().take(wakes as usize).map(&mut wake).sum());
    });
    rep.close();
    committer.join().unwrap();
}

fn async_waiters(c: &mut Criterion) {
    let mut group = c.benchmark_group("async_waiters");
    for waiters in [100, 10_000] {
        let (rep, mut senders) = cluster("0", 1);
        let (mut waits, mut confirmed) = (Vec::new(), 1);
        group.throughput(Throughput::Elements(waiters));
        group.bench_function(BenchmarkId::from_parameter(waiters), |b| {
            b.iter(|| {
                for offset in confirmed + 1..=confirmed + waiters {
                    let mut wait = rep.wait(Lsn::new(offset), Level::Flush);
                    assert!(wait.poll_with(Waker::noop()).is_pending());
                    waits.push(wait);
                }
                for batch in waits.chunks_mut(8) {
                    confirmed += batch.len() as u64;
                    reply(&mut senders[0], confirmed);
                    assert!(batch.iter_mut().all(|wait| wait.poll_with(Waker::noop()).is_ready()));
                }
                waits.clear();
            });
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .warm_up_time(Duration::from_secs(1))
        .measurement_time(Duration::from_secs(2));
    targets = reply_to_decision, already_confirmed, reply_to_woken_thread, async_waiters
}
criterion_main!(benches);
