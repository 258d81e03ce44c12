//! Checks generated programs of overlapping calls against the one-at-a-time rules.
//!
//! `generate` makes a program from a seed. `serial` works out, with the naive reference, what each
//! one-at-a-time order of its calls gives. `race` runs it on the real source under loom, and
//! `judge` requires each execution to be justified by those orders, and complete.
//!
//! `SYNCREP_LOOM_PROGRAMS=n` checks the first `n` seeds, and `SYNCREP_LOOM_PROGRAMS=m..n` a range.

#[path = "../models/explore.rs"]
#[allow(dead_code)]
mod explore;
#[path = "../models/quarantine.rs"]
mod quarantine;
#[path = "../../../tests/support/reference.rs"]
mod reference;

mod found;
mod generate;
mod judge;
mod program;
mod race;
mod serial;

use std::ops::Range;
use std::sync::Mutex;
use std::thread;

const SAMPLE: Range<u64> = 0..2000;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SYNCREP_LOOM_PROGRAMS") else { return SAMPLE };
    let (start, end) = text.split_once("..").unwrap_or(("0", &text));
    let number = |n: &str| n.parse().expect("SYNCREP_LOOM_PROGRAMS should be N or M..N");
    number(start)..number(end)
}

#[test]
fn every_generated_program_is_justified_and_complete() {
    let (programs, unchecked) = (seeds().count(), Mutex::new(seeds()));
    assert!(programs > 0, "SYNCREP_LOOM_PROGRAMS names no seed");
    let next_seed = || unchecked.lock().unwrap().next();
    let work = || {
        let check = |seed| generate::program(seed).check_as(&format!("seed_{seed}"));
        let executions =
            std::panic::catch_unwind(|| std::iter::from_fn(next_seed).map(check).sum());
        // The first failure is the one to read, so the other workers stop too.
        *unchecked.lock().unwrap() = 0..0;
        executions.ok()
    };
    let executions: Option<u64> = thread::scope(|scope| {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        workers.into_iter().map(|worker| -> Option<u64> { worker.join().unwrap() }).sum()
    });
    let executions = executions.expect("a program failed: it is printed above");
    println!("{programs} programs, {executions} executions");
}
