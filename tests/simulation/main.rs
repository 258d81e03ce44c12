//! Whole clusters of `driver::Node`, on turmoil's network and clock, under faults drawn from a seed.
//!
//! `SYNCREP_SEEDS=M..N` picks the seeds. If it picks only one, every event of that run is printed.
//! `SYNCREP_SOUGHT=TEXT` passes over failures that do not say that, for mutants that cause several kinds.

mod disk;
mod host;
mod oracle;
mod scenario;
mod slow_link;
mod world;

use std::cell::Cell;
use std::ops::Range;
use std::sync::Mutex;
use std::{panic, thread};

use world::Counts;

const QUICK_SAMPLE: Range<u64> = 0..100;

thread_local!(static HAS_PANICKED: Cell<bool> = const { Cell::new(false) });

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SYNCREP_SEEDS") else { return QUICK_SAMPLE };
    let (start, end) = text.split_once("..").expect("SYNCREP_SEEDS is M..N");
    start.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn no_acknowledged_record_is_lost_and_commits_resume() {
    // Tokio keeps a spawned task's panic to itself.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| (HAS_PANICKED.set(true), report(panic)).1));

    let (all, total, failure) = (seeds(), Mutex::new(Counts::default()), Mutex::new(None));
    let (is_replay, left) = (all.end - all.start == 1, Mutex::new(all.clone()));
    let sought = std::env::var("SYNCREP_SOUGHT").unwrap_or_default();
    let work = || {
        while let Some(seed) =
            { left.lock().unwrap().next() }.filter(|_| failure.lock().unwrap().is_none())
        {
            let outcome = panic::catch_unwind(|| scenario::run(seed, is_replay));
            match outcome
                .ok()
                .filter(|_| !HAS_PANICKED.get())
                .unwrap_or(Err("a task panicked".into()))
            {
                Ok(run) => total.lock().unwrap().add(&run.counts),
                Err(why) if !why.contains(&sought) => {}
                Err(why) => drop(failure.lock().unwrap().get_or_insert((seed, why))),
            }
        }
    };
    thread::scope(|scope| {
        (0..thread::available_parallelism().unwrap().get()).for_each(|_| drop(scope.spawn(work)));
    });

    let total = total.into_inner().unwrap();
    if let Some((seed, why)) = failure.into_inner().unwrap() {
        panic!("{why}, with seed {seed}. To see how: scripts/simulate --replay {seed}");
    }
    println!("seeds {all:?}: nothing lost\n{total}");
    if all.end - all.start >= QUICK_SAMPLE.end {
        total.assert_everything_happened();
    }
}

#[test]
fn a_seed_gives_the_same_run_every_time() {
    let trace =
        |seed| thread::spawn(move || scenario::run(seed, false).unwrap().digest).join().unwrap();
    let traces = [1, 2, 3, 1, 2, 3].map(trace);
    assert_eq!(traces[..3], traces[3..]);
    assert_ne!(traces[0], traces[1]);
}
