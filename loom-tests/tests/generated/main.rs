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
#[allow(dead_code)]
#[path = "../../../tests/support/reference.rs"]
mod reference;

mod found;
mod generate;
mod judge;
mod program;
mod race;
mod serial;

use std::ops::Range;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::{env, thread};

const SEEDS: &str = "SYNCREP_LOOM_PROGRAMS";
const SAMPLE: Range<u64> = 0..1000;
/// Programs for one child process. Loom maps and unmaps stacks all the time, which takes twice as
/// long in a process that runs on several cores.
const CHUNK: u64 = 20;

fn seeds() -> Range<u64> {
    let Ok(text) = env::var(SEEDS) else { return SAMPLE };
    let (start, end) = text.split_once("..").unwrap_or(("0", &text));
    let number = |n: &str| n.parse().unwrap_or_else(|_| panic!("{SEEDS} should be N or M..N"));
    number(start)..number(end)
}

#[test]
fn every_generated_program_is_justified_and_complete() {
    let (seeds, programs) = (seeds(), seeds().count());
    assert!(programs > 0, "{SEEDS} names no seed");
    let executions: u64 = if programs as u64 <= CHUNK {
        seeds.map(|seed| generate::program(seed).sample(&format!("seed_{seed}"))).sum()
    } else {
        check_on_every_core(seeds)
    };
    println!("{programs} programs, {executions} executions");
}

fn check_on_every_core(seeds: Range<u64>) -> u64 {
    let (test, unchecked) = (thread::current(), Mutex::new(seeds));
    let next_chunk = || {
        let mut unchecked = unchecked.lock().unwrap();
        let chunk = unchecked.start..unchecked.end.min(unchecked.start + CHUNK);
        unchecked.start = chunk.end;
        Some(chunk).filter(|chunk| !chunk.is_empty())
    };
    let check = |chunk| {
        let executions = check_in_child(test.name().unwrap(), chunk);
        if executions.is_none() {
            // The first failure is the one to read.
            *unchecked.lock().unwrap() = 0..0;
        }
        executions
    };
    let work = || std::iter::from_fn(next_chunk).map(check).sum::<Option<u64>>();
    let executions: Option<u64> = thread::scope(|scope| {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        workers.into_iter().map(|worker| worker.join().unwrap()).sum()
    });
    executions.expect("a program has failed, and is printed above")
}

/// Returns the number of executions, or `None` if a program failed.
fn check_in_child(test: &str, seeds: Range<u64>) -> Option<u64> {
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", "--nocapture", test]).env(SEEDS, format!("{seeds:?}"));
    let output = child.stderr(Stdio::inherit()).output().unwrap();
    let text = String::from_utf8(output.stdout).ok().filter(|_| output.status.success())?;
    text.split_once(" executions")?.0.rsplit_once(' ')?.1.parse().ok()
}
