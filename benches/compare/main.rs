//! Races syncrep against what a server would use instead. See docs/performance.md.
//!
//! ```text
//! cargo bench --bench compare [--features raft] [-- [--json | --plots] [CASE...]]
//! ```

mod cases;
mod contenders;
mod executor;
mod measure;
mod work;

use std::error::Error;
use std::path::Path;

use cases::{CASES, SIZES};
use contenders::{BareUnpark, Contender, Heap, MutexCondvar, Ours, Pg, Watch};
use measure::{Entry, race};
use syncrep_latency::plot::Plot;
use work::Arrival::{InOrder, Shuffled};
use work::{waiters, wake};

fn main() -> Result<(), Box<dyn Error + Send + Sync>> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|a| a != "--bench").collect();
    let has = |word: &str| arguments.iter().any(|argument| argument == word);
    let is_known = |a: &str| ["--json", "--plots"].contains(&a) || CASES.iter().any(|c| c.key == a);
    if let Some(unknown) = arguments.iter().find(|argument| !is_known(argument)) {
        return Err(format!("{unknown} is not --json, --plots or a case").into());
    }
    // By default Linux lets a sleep of 100 µs take 150. Elsewhere there is no such file.
    let _ = std::fs::write("/proc/self/timerslack_ns", "1");
    if has("--plots") {
        return plots(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs"));
    }

    let all = !CASES.iter().any(|case| has(case.key));
    let cases = CASES.iter().filter(|case| all || has(case.key));
    if has("--json") {
        let ratios = cases.filter(|case| !case.rivals.is_empty()).map(|case| {
            let mut entries = (case.entries)();
            let rivals = entries.split_off(1).into_iter();
            entries.extend(rivals.filter(|entry| case.rivals.contains(&&*entry.name)));
            let figures = race(case.rounds, entries);
            let best = figures[1..].iter().map(|figure| figure.median).min_by(f64::total_cmp);
            let ratio = best.expect("a case's rivals are among its entries") / figures[0].median;
            format!("\"{}\": {ratio:.3}", case.key)
        });
        println!("{{{}}}", ratios.collect::<Vec<_>>().join(", "));
        return Ok(());
    }
    // First, while the allocator has nothing to tidy up.
    let idle = all.then(work::idle_cpu::<Ours>).flatten();
    println!("{}", measure::HEADER);
    for case in cases {
        measure::print(case.key, &race(case.rounds, (case.entries)()));
    }
    if let Some(used) = idle {
        println!("\nA thread that waited for half a second used {used:?} of processor time.");
    }
    Ok(())
}

fn plots(directory: &Path) -> Result<(), Box<dyn Error + Send + Sync>> {
    let entries = [wake::<Ours>, wake::<Pg>, wake::<MutexCondvar>, wake::<BareUnpark>];
    let figures = race(61, entries.map(|entry| entry(0)).into());
    let latencies = figures.iter().map(|figure| (figure.name.as_str(), &figure.latencies));
    Plot::of_percentiles("From a reply to the committer running", 3, latencies)
        .save(&directory.join("latency.svg"))?;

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
            line(Ours::NAME, &SIZES, &|n| waiters::<Ours>(n, InOrder, 200_000)),
            line(Heap::NAME, &SIZES, &|n| waiters::<Heap>(n, InOrder, 200_000)),
            line(Pg::NAME, &SIZES, &|n| waiters::<Pg>(n, InOrder, 200_000)),
            line("pg, shuffled", &SIZES[..3], &|n| waiters::<Pg>(n, Shuffled, 10_000)),
            line(Watch::NAME, &SIZES[..3], &|n| waiters::<Watch>(n, InOrder, 10_000)),
        ],
    };
    cost.save(&directory.join("waiters.svg"))
}
