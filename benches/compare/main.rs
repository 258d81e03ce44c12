//! Races syncrep against what a server would use instead. See docs/performance.md.
//!
//! ```text
//! cargo bench --bench compare [--features raft] [-- [--json | --plots] [CASE...]]
//! ```

mod contenders;
mod executor;
mod measure;
mod plot;
mod work;

use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use contenders::{BareUnpark, Contender, Heap, MutexCondvar, Ours, Pg, Shape, Spinning, Watch};
use measure::{Entry, Figure, race};
use plot::Plot;
use work::Pace::{self, InStep, Leapfrog};
use work::{commits, confirmed, decide, on_tokio, two_repliers, waiters, wake};

type Parking = Ours<false>;

/// A name, the ratio to reach, the rounds, and the entries: ours, the one to beat, any others.
type Case = (&'static str, Option<f64>, usize, fn() -> Vec<Entry>);

const SIZES: [usize; 5] = [100, 1000, 10_000, 100_000, 1_000_000];

const CASES: &[Case] = &[
    ("decide_3", Some(2.5), 101, || deciders(Shape::TWO_OF_THREE, Leapfrog)),
    ("decide_3_of_256_slots", Some(20.0), 41, || {
        deciders(Shape { slots: 256, ..Shape::TWO_OF_THREE }, Leapfrog)
    }),
    ("decide_64", Some(8.0), 41, || {
        deciders(Shape { needed: 33, standbys: 64, slots: 64 }, InStep)
    }),
    ("confirmed", Some(5.0), 101, || {
        vec![confirmed::<Parking>(), confirmed::<Pg>(), confirmed::<BareUnpark>()]
    }),
    ("wake_parked", Some(0.92), 61, || {
        vec![wake::<Parking>(), wake::<BareUnpark>(), wake::<Pg>(), wake::<MutexCondvar>()]
    }),
    ("wake_spinning", Some(20.0), 61, || vec![wake::<Spinning>(), wake::<BareUnpark>()]),
    ("async_10k", Some(6.0), 41, || {
        let (n, total) = (10_000, 100_000);
        vec![
            waiters::<Parking>(n, false, total),
            waiters::<Heap>(n, false, total),
            waiters::<Pg>(n, false, total),
        ]
    }),
    ("async_10k_shuffled", Some(80.0), 41, || {
        let (n, total) = (10_000, 100_000);
        vec![
            waiters::<Parking>(n, true, total),
            waiters::<Pg>(n, true, n),
            waiters::<Heap>(n, true, total),
        ]
    }),
    ("commits_64", Some(1.2), 21, || {
        vec![commits::<Parking>(), commits::<Pg>(), commits::<MutexCondvar>()]
    }),
    ("async_10k_watch", None, 5, || {
        vec![waiters::<Parking>(10_000, false, 100_000), waiters::<Watch>(10_000, false, 1)]
    }),
    ("async_10k_on_tokio", None, 21, || {
        let runtime = Arc::new(tokio::runtime::Runtime::new().unwrap());
        vec![
            on_tokio::<Parking>(runtime.clone()),
            on_tokio::<Heap>(runtime.clone()),
            on_tokio::<Pg>(runtime),
        ]
    }),
    ("two_repliers", None, 21, || {
        vec![two_repliers::<Parking>(), two_repliers::<Pg>(), two_repliers::<MutexCondvar>()]
    }),
    ("policies", None, 41, || {
        let entry = |name, policy, standbys, behind| {
            let cluster = Parking::with_policy(policy, Shape { standbys, ..Shape::ONE });
            work::decide_with(cluster, Leapfrog, behind).named(name)
        };
        vec![
            entry("ANY 2 of 3", "ANY 2 (0, 1, 2)", 3, 1),
            entry("FIRST 2 of 3", "FIRST 2 (0, 1, 2)", 3, 2),
            entry("two zones of 2", "ALL (ANY 1 (0, 2), ANY 1 (1, 3))", 4, 1),
        ]
    }),
    ("waiters", None, 11, || {
        SIZES.map(|n| waiters::<Parking>(n, false, 500_000).named(format!("{n} waiting"))).into()
    }),
];

fn deciders(shape: Shape, pace: Pace) -> Vec<Entry> {
    vec![
        decide::<Parking>(shape, pace),
        decide::<Pg>(shape, pace),
        decide::<MutexCondvar>(shape, pace).named("one mutex"),
        #[cfg(feature = "raft")]
        decide::<contenders::Raft>(shape, pace),
    ]
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|a| a != "--bench").collect();
    let has = |word: &str| arguments.iter().any(|argument| argument == word);
    let is_known = |a: &str| ["--json", "--plots"].contains(&a) || CASES.iter().any(|c| c.0 == a);
    if let Some(unknown) = arguments.iter().find(|argument| !is_known(argument)) {
        return Err(format!("{unknown} is not --json, --plots or a case").into());
    }
    // By default Linux lets a sleep of 100 µs take 150. Elsewhere there is no such file.
    let _ = std::fs::write("/proc/self/timerslack_ns", "1");
    if has("--plots") {
        return plots(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs"));
    }

    let all = !CASES.iter().any(|case| has(case.0));
    let cases = CASES.iter().filter(|case| all || has(case.0));
    if has("--json") {
        let ratios = cases.filter(|case| case.1.is_some()).map(|&(name, _, rounds, entries)| {
            let figures = race(rounds, entries().into_iter().take(2).collect());
            format!("\"{name}\": {:.3}", figures[1].median / figures[0].median)
        });
        println!("{{{}}}", ratios.collect::<Vec<_>>().join(", "));
        return Ok(());
    }
    // First, while the allocator has nothing to tidy up.
    let idle = all.then(work::idle_cpu::<Parking>).flatten();
    println!("{}", measure::HEADER);
    for &(name, target, rounds, entries) in cases {
        measure::print(name, &race(rounds, entries()), target);
    }
    if let Some(used) = idle {
        println!("\nA thread that waited for half a second used {used:?} of processor time.");
    }
    Ok(())
}

fn plots(directory: &Path) -> Result<(), Box<dyn Error>> {
    let entries =
        [wake::<Parking>, wake::<Spinning>, wake::<Pg>, wake::<MutexCondvar>, wake::<BareUnpark>];
    let percentiles = |Figure { name, latencies, .. }| {
        // On a logarithmic axis, "one in n is slower" spreads the tail out.
        let one_in = (0..=30).map(|step| 10_f64.powf(f64::from(step) / 10.0));
        (name, one_in.map(|n| (n, latencies.value_at_quantile(1.0 - 1.0 / n) as f64)).collect())
    };
    let latency = Plot {
        title: "From a reply to the committer running",
        x_axis: "percentile",
        x_label: |one_in| format!("{:.1}", 100.0 - 100.0 / one_in),
        y_axis: "ns",
        lines: race(61, entries.map(|entry| entry()).into()).into_iter().map(percentiles).collect(),
    };
    latency.save(&directory.join("latency.svg"))?;

    let line = |name: &str, sizes: &[usize], entry: &dyn Fn(usize) -> Entry| {
        let medians = race(5, sizes.iter().map(|&size| entry(size)).collect());
        (name.to_owned(), sizes.iter().zip(medians).map(|(&n, f)| (n as f64, f.median)).collect())
    };
    let cost = Plot {
        title: "Cost of each async waiter",
        x_axis: "waiters at once",
        x_label: |waiters| format!("{waiters:.0}"),
        y_axis: "ns",
        lines: vec![
            line(Parking::NAME, &SIZES, &|n| waiters::<Parking>(n, false, 200_000)),
            line(Heap::NAME, &SIZES, &|n| waiters::<Heap>(n, false, 200_000)),
            line(Pg::NAME, &SIZES, &|n| waiters::<Pg>(n, false, 200_000)),
            line("pg, shuffled", &SIZES[..3], &|n| waiters::<Pg>(n, true, 10_000)),
            line(Watch::NAME, &SIZES[..3], &|n| waiters::<Watch>(n, false, 10_000)),
        ],
    };
    cost.save(&directory.join("waiters.svg"))
}
