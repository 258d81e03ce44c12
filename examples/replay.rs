//! Plays recorded scenarios, one to a line, and prints what followed each step.
//!
//! ```text
//! cargo run --release --example replay -- tests/data/release.jsonl
//! ```
//!
//! Exits with 1 if a result is not the one that the file expects, and with 2 on bad input.

#[path = "replay/scenario.rs"]
mod scenario;

use std::error::Error;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::ExitCode;

use scenario::{Observed, Scenario};

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [path] = &arguments[..] else {
        eprintln!("usage: replay FILE   (- for standard input)");
        return ExitCode::from(2);
    };
    match replay(path.as_ref()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("replay: {}: {error}", Path::new(path).display());
            ExitCode::from(2)
        }
    }
}

/// Returns whether every scenario went as expected.
fn replay(path: &Path) -> Result<bool, Box<dyn Error>> {
    let input: Box<dyn BufRead> = match path.to_str() {
        Some("-") => Box::new(io::stdin().lock()),
        _ => Box::new(BufReader::new(File::open(path)?)),
    };
    let mut as_expected = true;
    for (number, line) in (1..).zip(input.lines()) {
        let played = line.map_err(Into::into).and_then(|line| play(&line));
        as_expected &= played.map_err(|error| format!("line {number}: {error}"))?;
    }
    Ok(as_expected)
}

fn play(line: &str) -> Result<bool, Box<dyn Error>> {
    #[derive(serde::Serialize)]
    struct Report<'a> {
        name: &'a str,
        steps: &'a [Observed],
    }

    let line = line.trim_start_matches('\u{feff}').trim();
    if line.is_empty() {
        return Ok(true);
    }
    let scenario: Scenario = serde_json::from_str(line)
        .map_err(|error| format!("expected one whole scenario as JSON: {error}"))?;
    let steps = scenario.play()?;
    let report = Report { name: &scenario.name, steps: &steps };
    writeln!(io::stdout(), "{}", serde_json::to_string(&report)?)?;

    let differences = scenario.differences(&steps);
    differences.iter().for_each(|difference| eprintln!("{difference}"));
    Ok(differences.is_empty())
}
