//! Whole clusters of `driver::Node`, on tokio's paused clock, under faults drawn from a seed.
//!
//! With an odd seed they run by themselves, and nobody calls `take_over`. With an even one, a reckless
//! operator does.
//!
//! `SYNCREP_SEEDS=M..N` picks the seeds. If it picks only one, every event of that run is printed.
//! `SYNCREP_SOUGHT=TEXT` passes over failures that do not say that, for mutants that cause several kinds.

mod checker;
mod counts;
mod deadlines;
mod disk;
mod drills;
mod files;
mod host;
mod ledger;
mod network;
mod oracle;
mod scenario;
mod store;
mod world;

use std::cell::RefCell;
use std::ops::Range;
use std::sync::{Mutex, Once, OnceLock};
use std::{env, panic, thread};

use counts::Counts;
use scenario::Run;

const QUICK_SAMPLE: Range<u64> = 0..160;

thread_local! {
    /// While a seed runs on this thread, what has panicked.
    static PANICS: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

fn seeds() -> Range<u64> {
    let Ok(text) = env::var("SYNCREP_SEEDS") else { return QUICK_SAMPLE };
    let (start, end) = text.split_once("..").expect("SYNCREP_SEEDS is M..N");
    start.parse().unwrap()..end.parse().unwrap()
}

/// Any panic fails the run, though tokio or the driver would keep it to itself.
fn run(seed: u64) -> Result<Run, String> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            PANICS.with_borrow_mut(|panics| match panics {
                Some(panics) => panics.push(panic.to_string().replace('\n', " ")),
                None => usual(panic),
            });
        }));
    });
    let is_replay = seeds().end - seeds().start == 1;
    PANICS.set(Some(Vec::new()));
    let outcome = panic::catch_unwind(|| {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap()
            .block_on(scenario::run(seed, is_replay))
    });
    match PANICS.take().into_iter().flatten().next() {
        Some(first) => Err(first),
        None => outcome.unwrap(),
    }
}

#[test]
fn no_acknowledged_record_is_lost_and_commits_resume() {
    let (left, total, failure) =
        (Mutex::new(seeds()), Mutex::new(Counts::default()), OnceLock::new());
    let sought = env::var("SYNCREP_SOUGHT").unwrap_or_default();
    let next_seed = || left.lock().unwrap().next().filter(|_| failure.get().is_none());
    let work = || {
        while let Some(seed) = next_seed() {
            match run(seed) {
                Ok(run) => total.lock().unwrap().add(&run.counts),
                Err(why) if why.contains(&sought) => drop(failure.set((seed, why))),
                Err(_) => {}
            }
        }
    };
    thread::scope(|scope| {
        (0..thread::available_parallelism().unwrap().get()).for_each(|_| drop(scope.spawn(work)));
    });

    if let Some((seed, why)) = failure.get() {
        panic!("{why}, with seed {seed}. To see how: scripts/simulate --replay {seed}");
    }
    let (all, total) = (seeds(), total.into_inner().unwrap());
    println!("seeds {all:?}: nothing lost, and no stall\n{total}");
    if all.end - all.start >= QUICK_SAMPLE.end {
        total.assert_everything_happened();
    }
}

#[test]
fn a_seed_gives_the_same_run_every_time() {
    let digests = || Vec::from_iter((0..8).map(|seed| run(seed).unwrap().digest));
    let first = digests();
    assert_eq!(first, digests());
    assert_ne!(first[0], first[1]);
}
