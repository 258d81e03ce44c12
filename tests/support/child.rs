//! Runs the current test again in a process of its own: to be killed, or to be alone.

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

/// Has the rest of the test run with no other beside it. The allocator's count, the epoch collector
/// and the log subscriber are the whole process's.
#[macro_export]
macro_rules! run_alone {
    () => {
        if $crate::child::directory().is_none() {
            return $crate::child::run_to_its_end();
        }
    };
}

pub fn run_to_its_end() {
    let output = this_test(Path::new(".")).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    print!("{said}");
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && said.contains("ok. 1 passed"));
}

fn this_test(directory: &Path) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
    command.env(DIRECTORY, directory).stdout(Stdio::piped());
    command
}

/// Kills the child soon after its `count`th number, and returns all that it said.
pub fn kill_after(count: usize, directory: &Path, rng: &mut fastrand::Rng) -> Vec<u64> {
    let mut child = this_test(directory).spawn().unwrap();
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
