//! Release latency: from the reply that completes a quorum until the committer runs, on a thread
//! that blocks and in a tokio task. Then what its parts cost. All through the public API.

use std::hint::black_box;
use std::sync::mpsc;
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use syncrep::{Level, Lsn, Positions, SenderHandle, Standby, SyncRep, Wait};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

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

/// `start_committer` must have each wait that it is sent seen through, and send back when it was.
fn release_latency_of(
    c: &mut Criterion,
    committer: &str,
    start_committer: impl FnOnce(UnboundedReceiver<Wait>, mpsc::Sender<Instant>),
) {
    let rep = SyncRep::new("ANY 2 (a, b, c)".parse().unwrap(), Lsn::ZERO, 10).unwrap();
    let mut senders = ["a", "b", "c"].map(|name| rep.register(Standby::new(name)).unwrap());
    let ((waits, to_wait_for), (ran, ran_at)) = (unbounded_channel(), mpsc::channel());
    start_committer(to_wait_for, ran);

    let mut offsets = 1..;
    let mut commit = |offset| {
        rep.advance_wal_end(Lsn::new(offset));
        waits.send(rep.wait(Lsn::new(offset), Level::Flush)).unwrap();
        // The round trip, in which the committer goes to sleep.
        thread::sleep(Duration::from_micros(100));
        reply(&mut senders[0], offset);
        let start = Instant::now();
        reply(&mut senders[1], offset);
        reply(&mut senders[2], offset);
        // Busy, as a sender with more to do would be. Sleeping would lend the committer this core.
        loop {
            if let Ok(ran_at) = ran_at.try_recv() {
                return ran_at.checked_duration_since(start).expect("released early");
            }
            thread::yield_now();
        }
    };
    c.bench_function(&format!("release_latency/{committer}"), |b| {
        b.iter_custom(|commits| offsets.by_ref().take(commits as usize).map(&mut commit).sum());
    });
}

fn release_latency(c: &mut Criterion) {
    release_latency_of(c, "blocked_thread", |mut waits, ran| {
        thread::spawn(move || {
            while let Some(mut wait) = waits.blocking_recv() {
                wait.block().unwrap();
                ran.send(Instant::now()).unwrap();
            }
        });
    });
    let runtime = tokio::runtime::Runtime::new().unwrap();
    release_latency_of(c, "tokio_task", |mut waits, ran| {
        runtime.spawn(async move {
            while let Some(wait) = waits.recv().await {
                wait.await.unwrap();
                ran.send(Instant::now()).unwrap();
            }
        });
    });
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
    targets = release_latency, reply_to_decision, already_confirmed, async_waiters
}
criterion_main!(benches);
