//! The workloads. Each checks what was released, so that no contender wins by doing less.

use std::hint::black_box;
use std::pin::Pin;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Barrier};
use std::task::Context;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use hdrhistogram::Histogram;

use crate::contenders::{Awaiting, Blocking, Contender, Shape};
use crate::executor;
use crate::measure::Entry;

fn nanos_each(start: Instant, count: u64) -> f64 {
    start.elapsed().as_nanos() as f64 / count as f64
}

/// For workloads that time replies or waits alone. Each reply is still checked against the end.
fn with_endless_wal<C: Contender>(cluster: (C, Vec<C::Sender>)) -> (C, Vec<C::Sender>) {
    cluster.0.advance_wal_end(u64::MAX);
    cluster
}

#[derive(Clone, Copy)]
pub enum Pace {
    /// Each reply passes all the others, so each advances the watermark.
    Leapfrog,
    /// All report one position, and then all the next.
    InStep,
}

/// Time for each reply, with nobody waiting. The watermark ends `behind` the last position.
pub fn decide_with<C: Contender>(cluster: (C, Vec<C::Sender>), pace: Pace, behind: u64) -> Entry {
    let (server, mut senders) = with_endless_wal(cluster);
    let rounds = 20_000 / senders.len() as u64;
    let mut lsn = 0;
    Entry::new(C::NAME, move |_| {
        let start = Instant::now();
        for _ in 0..rounds {
            lsn += u64::from(matches!(pace, Pace::InStep));
            for sender in &mut senders {
                lsn += u64::from(matches!(pace, Pace::Leapfrog));
                server.reply(sender, black_box(lsn));
            }
        }
        let each = nanos_each(start, rounds * senders.len() as u64);
        assert_eq!(server.flushed(), lsn - behind, "{}", C::NAME);
        each
    })
}

pub fn decide<C: Contender>(shape: Shape, pace: Pace) -> Entry {
    let behind = if matches!(pace, Pace::Leapfrog) { shape.needed as u64 - 1 } else { 0 };
    decide_with(C::new(shape), pace, behind)
}

/// Time for each reply, while two standbys of `ANY 2` of three reply as fast as they can.
pub fn two_repliers<C: Contender>() -> Entry {
    const REPLIES: u64 = 100_000;
    let (server, mut senders) = with_endless_wal(C::new(Shape::TWO_OF_THREE));
    let mut end = 0;
    Entry::new(C::NAME, move |_| {
        let (server, lsns, start) = (&server, end + 1..=end + REPLIES, Instant::now());
        thread::scope(|scope| {
            for sender in &mut senders[..2] {
                let lsns = lsns.clone();
                scope.spawn(move || lsns.for_each(|lsn| server.reply(sender, lsn)));
            }
        });
        end += REPLIES;
        assert_eq!(server.flushed(), end, "{}", C::NAME);
        nanos_each(start, 2 * REPLIES)
    })
}

/// Time for a wait that is already confirmed.
pub fn confirmed<C: Blocking>() -> Entry {
    const WAITS: u64 = 500_000;
    let (server, mut senders) = with_endless_wal(C::new(Shape::ONE));
    server.reply(&mut senders[0], WAITS);
    Entry::new(C::NAME, move |_| {
        let start = Instant::now();
        (1..WAITS + 1).for_each(|lsn| black_box(&server).block(lsn));
        nanos_each(start, WAITS)
    })
}

/// Time for a commit from end to end on one thread: new WAL, a wait, six replies and the wake-up.
///
/// As PostgreSQL's do, each standby reports the write and then the flush, with apply one behind.
pub fn whole_commit<C: Awaiting>() -> Entry {
    const COMMITS: u64 = 5000;
    let (server, mut senders) = C::new(Shape::TWO_OF_THREE);
    let (mut lsn, mut woken) = (1, Vec::new());
    Entry::new(C::NAME, move |_| {
        let (start, waker) = (Instant::now(), executor::waker(0));
        for _ in 0..COMMITS {
            let previous = lsn;
            lsn = black_box(lsn + 1);
            server.advance_wal_end(lsn);
            let mut wait = server.wait(lsn);
            let mut poll = || Pin::new(&mut wait).poll(&mut Context::from_waker(&waker));
            assert!(poll().is_pending(), "{} released early", C::NAME);
            for flush in [previous, lsn] {
                senders.iter_mut().for_each(|sender| server.report(sender, [lsn, flush, previous]));
                executor::take_woken(&mut woken);
                assert_eq!(woken.len(), usize::from(flush == lsn), "{}", C::NAME);
            }
            assert!(poll().is_ready(), "{} stranded a waiter", C::NAME);
        }
        nanos_each(start, COMMITS)
    })
}

/// Median time from just before a reply until the committer runs, 50 µs into its wait, while
/// `others` stay parked for a later position.
pub fn wake<C: Blocking>(others: usize) -> Entry {
    Entry::new(C::NAME, move |latencies| {
        const WAKES: u64 = 400;
        let (server, mut senders) = C::new(Shape::ONE);
        let (waiting_for, started) =
            (CachePadded::new(AtomicU64::new(0)), Barrier::new(others + 1));
        let mut round = Histogram::<u64>::new(3).unwrap();
        thread::scope(|scope| {
            for _ in 0..others {
                scope.spawn(|| (started.wait(), server.block(WAKES + 1)));
            }
            started.wait();
            // Time for them to park.
            thread::sleep(Duration::from_micros(50) * others as u32);
            let committer = scope.spawn(|| {
                let commit = |lsn| {
                    server.advance_wal_end(lsn);
                    waiting_for.store(lsn, Release);
                    server.block(lsn);
                    Instant::now()
                };
                (1..=WAKES).map(commit).collect::<Vec<_>>()
            });
            let reply = |lsn| {
                while waiting_for.load(Acquire) < lsn {
                    thread::yield_now();
                }
                let asleep = Instant::now() + Duration::from_micros(50);
                while Instant::now() < asleep {}
                let replied = Instant::now();
                server.reply(&mut senders[0], lsn);
                replied
            };
            let replied: Vec<_> = (1..=WAKES).map(reply).collect();
            for (woken, replied) in committer.join().unwrap().into_iter().zip(replied) {
                let latency = woken.checked_duration_since(replied).expect("released early");
                round += latency.as_nanos() as u64;
            }
            server.advance_wal_end(WAKES + 1);
            server.reply(&mut senders[0], WAKES + 1);
        });
        *latencies += &round;
        round.value_at_quantile(0.5) as f64
    })
}

#[derive(Clone, Copy, PartialEq)]
pub enum Arrival {
    InOrder,
    Shuffled,
    /// In order, each after advancing the end of WAL to its position.
    WithNewWal,
}

/// Time for each waiter: `waiters` start and are polled, then replies release eight at a time.
pub fn waiters<C: Awaiting>(waiters: usize, arrival: Arrival, at_least: usize) -> Entry {
    let mut arrivals: Vec<usize> = (0..waiters).collect();
    if arrival == Arrival::Shuffled {
        fastrand::Rng::with_seed(1).shuffle(&mut arrivals);
    }
    let (server, mut senders) = C::new(Shape::ONE);
    if arrival != Arrival::WithNewWal {
        server.advance_wal_end(u64::MAX);
    }
    let (mut base, mut woken) = (0, Vec::new());
    Entry::new(C::NAME, move |_| {
        let mut tasks: Vec<_> = arrivals.iter().map(|_| None).collect();
        let poll = |task: &mut Option<_>, index| {
            let future = Pin::new(task.as_mut().expect("woken after it ended"));
            Future::poll(future, &mut Context::from_waker(&executor::waker(index))).is_ready()
        };
        let (waves, start) = (at_least.div_ceil(waiters), Instant::now());
        for _ in 0..waves {
            for &index in &arrivals {
                let lsn = base + index as u64 + 1;
                if arrival == Arrival::WithNewWal {
                    server.advance_wal_end(lsn);
                }
                tasks[index] = Some(server.wait(lsn));
                assert!(!poll(&mut tasks[index], index), "{} released early", C::NAME);
            }
            let mut released = 0;
            while released < waiters {
                let due = waiters.min(released + 8);
                server.reply(&mut senders[0], base + due as u64);
                executor::take_woken(&mut woken);
                for &index in &woken {
                    if poll(&mut tasks[index], index) {
                        assert!(index < due, "{} released early", C::NAME);
                        (tasks[index], released) = (None, released + 1);
                    }
                }
                assert_eq!(released, due, "{} stranded a waiter", C::NAME);
            }
            base += waiters as u64;
        }
        nanos_each(start, (waves * waiters) as u64)
    })
}

/// Time for each waiter, when 10,000 tasks on a tokio runtime commit ten times each.
pub fn on_tokio<C: Awaiting>(runtime: Arc<tokio::runtime::Runtime>) -> Entry {
    const TASKS: u64 = 10_000;
    const COMMITS: u64 = TASKS * 10;
    Entry::new(C::NAME, move |_| {
        let (server, mut senders) = C::new(Shape::ONE);
        let shared = Arc::new((server, CachePadded::new(AtomicU64::new(0))));
        let commit = |_| {
            let shared = Arc::clone(&shared);
            runtime.spawn(async move {
                for _ in 0..COMMITS / TASKS {
                    let lsn = shared.1.fetch_add(1, Relaxed) + 1;
                    shared.0.advance_wal_end(lsn);
                    shared.0.wait(lsn).await;
                }
            })
        };
        let (start, tasks) = (Instant::now(), (0..TASKS).map(commit).collect::<Vec<_>>());
        let mut replied = 0;
        while replied < COMMITS {
            match shared.1.load(Relaxed).min(replied + 8) {
                lsn if lsn == replied => thread::yield_now(),
                lsn => {
                    // The task that wrote this may not have published it yet.
                    shared.0.advance_wal_end(lsn);
                    shared.0.reply(&mut senders[0], lsn);
                    replied = lsn;
                }
            }
        }
        tasks.into_iter().for_each(|task| runtime.block_on(task).unwrap());
        nanos_each(start, COMMITS)
    })
}

/// Time for each commit, with 64 threads committing and standbys 100 µs away.
pub fn commits<C: Blocking>() -> Entry {
    Entry::new(C::NAME, |latencies| {
        let (server, mut senders) = C::new(Shape::TWO_OF_THREE);
        let (wal_end, stop) = (CachePadded::new(AtomicU64::new(0)), AtomicBool::new(false));
        let committer = || {
            let mut waited = Histogram::<u64>::new_with_bounds(1, 1 << 34, 2).unwrap();
            while !stop.load(Relaxed) {
                let (lsn, start) = (wal_end.fetch_add(1, Relaxed) + 1, Instant::now());
                server.advance_wal_end(lsn);
                server.block(lsn);
                assert!(server.flushed() >= lsn, "{} released early", C::NAME);
                waited.saturating_record(start.elapsed().as_nanos() as u64);
            }
            waited
        };
        thread::scope(|scope| {
            let committers: Vec<_> = (0..64).map(|_| scope.spawn(committer)).collect();
            let (first, start) = (wal_end.load(Relaxed), Instant::now());
            while start.elapsed() < Duration::from_millis(200) {
                let sent = wal_end.load(Relaxed);
                // The thread that wrote this may not have published it yet.
                server.advance_wal_end(sent);
                thread::sleep(Duration::from_micros(100));
                senders.iter_mut().for_each(|sender| server.reply(sender, sent));
            }
            let each = nanos_each(start, wal_end.load(Relaxed) - first);
            stop.store(true, Relaxed);
            server.advance_wal_end(u64::MAX);
            senders.iter_mut().for_each(|sender| server.reply(sender, u64::MAX));
            committers.into_iter().for_each(|thread| *latencies += thread.join().unwrap());
            each
        })
    })
}

/// The processor time that a thread uses in a wait of half a second, where Linux tells.
pub fn idle_cpu<C: Blocking>() -> Option<Duration> {
    let used = || {
        // The counter moves when the thread is switched out.
        thread::sleep(Duration::from_micros(1));
        let statistics = std::fs::read_to_string("/proc/thread-self/schedstat").ok()?;
        statistics.split(' ').next()?.parse().ok().map(Duration::from_nanos)
    };
    let (server, mut senders) = with_endless_wal(C::new(Shape::ONE));
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_millis(500));
            server.reply(&mut senders[0], 1);
        });
        let before = used()?;
        server.block(1);
        Some(used()? - before)
    })
}
