//! Runs the current test again in a process of its own, to be killed.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub fn scratch() -> tempfile::TempDir {
    tempfile::tempdir().unwrap()
}

const DIRECTORY: &str = "SYNCREP_TEST_CHILD_DIRECTORY";

/// In the child, the directory that the parent gave.
pub fn directory() -> Option<PathBuf> {
    std::env::var_os(DIRECTORY).map(PathBuf::from)
}

/// Tells the parent how far the child has got.
pub fn say(number: u64) {
    println!("\nchild says {number}");
}

/// Kills the child soon after its `count`th number, and returns all that it said.
pub fn kill_after(count: usize, directory: &Path, rng: &mut fastrand::Rng) -> Vec<u64> {
    let mut child = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "--nocapture", std::thread::current().name().unwrap()])
        .env(DIRECTORY, directory)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut numbers = lines.filter_map(|line| line.strip_prefix("child says ")?.parse().ok());
    let mut said: Vec<u64> = numbers.by_ref().take(count).collect();
    // Not to wait for anything, but to move the moment of death about.
    std::thread::sleep(std::time::Duration::from_micros(rng.u64(..500)));
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(said.len(), count, "the child ended by itself");
    said.extend(numbers);
    said
}
