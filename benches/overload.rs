//! How long a confirmed commit sleeps, and what memory stays, while other threads flood the
//! coordinator with waits. See docs/performance.md.

use std::sync::atomic::{AtomicIsize, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use support::counting::{Counting, live_bytes};
use support::overload::{Load, Overload};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const RUN: Duration = Duration::from_secs(5);

fn main() {
    println!(
        "| Each busy thread | Threads | Their waits a second | Commits | Median wake-up | Worst \
         | Peak memory | With nothing pending |\n| --- |{}",
        " ---: |".repeat(7)
    );
    for (name, load) in [
        ("drops each wait at once", Load::Abandon(0)),
        ("drops the oldest of 100,000", Load::Abandon(100_000)),
        ("keeps 100,000 commits pending", Load::Pipeline(100_000)),
    ] {
        for threads in [2, 8, 64] {
            measure(name, load, threads);
        }
    }
}

fn measure(name: &str, load: Load, threads: usize) {
    let (before, overload, start) = (live_bytes(), Overload::new(), Instant::now());
    let (peak, started) = (AtomicIsize::new(0), AtomicU64::new(0));
    let mut wake_ups = overload.run(load, threads, |busy_waits, _| {
        peak.fetch_max(live_bytes() - before, Relaxed);
        started.fetch_max(busy_waits, Relaxed);
        start.elapsed() > RUN
    });
    wake_ups.sort_by_key(|wake_up| wake_up.time);
    let commits = wake_ups.len();
    let [median, worst] = [commits / 2, commits - 1].map(|n| wake_ups[n].time.as_secs_f64() * 1e3);
    drop(wake_ups);
    let [peak, left] =
        [peak.into_inner(), live_bytes() - before].map(|bytes| bytes.max(0) as f64 / 1e6);
    let millions = started.into_inner() as f64 / RUN.as_secs_f64() / 1e6;
    println!(
        "| {name} | {threads} | {millions:.1} million | {commits} | {median:.2} ms | {worst:.0} ms \
         | {peak:.1} MB | {left:.1} MB |"
    );
}
