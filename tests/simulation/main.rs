//! Whole clusters of `driver::Node`, on turmoil's network and clock, under faults drawn from a seed.
//!
//! `SYNCREP_SEEDS=M..N` picks the seeds. If it picks only one, every event of that run is printed.
//! `SYNCREP_SOUGHT=TEXT` passes over failures that do not say that, for mutants that cause several kinds.
//!
//! Each seed runs in a process of its own. Tokio numbers tasks across a whole process, and a crash
//! drops them in an order that depends on their numbers, so a run would otherwise not be repeatable.

mod disk;
mod host;
mod oracle;
mod scenario;
mod slow_link;
mod world;

use std::ops::Range;
use std::process::{self, Command, Stdio};
use std::sync::{Mutex, OnceLock};
use std::{env, panic, thread};

use scenario::Run;
use world::Counts;

const QUICK_SAMPLE: Range<u64> = 0..100;
const MAIN_TEST: &str = "no_acknowledged_record_is_lost_and_commits_resume";
const CHILD_SEED: &str = "SYNCREP_CHILD_SEED";

fn seeds() -> Range<u64> {
    let Ok(text) = env::var("SYNCREP_SEEDS") else { return QUICK_SAMPLE };
    let (start, end) = text.split_once("..").expect("SYNCREP_SEEDS is M..N");
    start.parse().unwrap()..end.parse().unwrap()
}

fn is_replay() -> bool {
    seeds().end - seeds().start == 1
}

/// The child prints its events, and gives its outcome on standard error.
fn run_as_child(seed: u64) -> ! {
    let finish = |outcome: Result<Run, String>| -> ! {
        eprint!("{}", serde_json::to_string(&outcome).unwrap());
        process::exit(0)
    };
    // Tokio would keep a spawned task's panic to itself.
    panic::set_hook(Box::new(move |panic| finish(Err(panic.to_string()))));
    finish(scenario::run(seed, is_replay()))
}

fn run_in_child(seed: u64) -> Result<Run, String> {
    let child = Command::new(env::current_exe().unwrap())
        .args(["--exact", "--nocapture", MAIN_TEST])
        .env(CHILD_SEED, seed.to_string())
        .stdout(if is_replay() { Stdio::inherit() } else { Stdio::null() })
        .output()
        .unwrap();
    serde_json::from_slice(&child.stderr).unwrap_or_else(|_| Err(format!("{child:?}")))
}

#[test]
fn no_acknowledged_record_is_lost_and_commits_resume() {
    if let Ok(seed) = env::var(CHILD_SEED) {
        run_as_child(seed.parse().unwrap());
    }
    let (left, total, failure) =
        (Mutex::new(seeds()), Mutex::new(Counts::default()), OnceLock::new());
    let sought = env::var("SYNCREP_SOUGHT").unwrap_or_default();
    let next_seed = || left.lock().unwrap().next().filter(|_| failure.get().is_none());
    let work = || {
        while let Some(seed) = next_seed() {
            match run_in_child(seed) {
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
    println!("seeds {all:?}: nothing lost\n{total}");
    if all.end - all.start >= QUICK_SAMPLE.end {
        total.assert_everything_happened();
    }
}

/// These seeds have crashes in which the order of dropping matters.
#[test]
fn a_seed_gives_the_same_run_every_time() {
    let traces = [38, 44, 50, 44, 50, 38].map(|seed| run_in_child(seed).unwrap().digest);
    assert_eq!(traces[..3], [traces[5], traces[3], traces[4]]);
    assert_ne!(traces[0], traces[1]);
}
