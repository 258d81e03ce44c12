//! The command line, and the run that it asks for.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::{Parser, value_parser};
use syncrep::{Level, Policy};

use crate::committers::Committers;

const DEFAULT_THREADS: u32 = 8;
/// Unless the committers are too few for that.
const DEFAULT_RATE: f64 = 5000.0;
const LONGEST_ROUND_TRIP: Duration = Duration::from_secs(1);
const LONGEST_RUN: Duration = Duration::from_secs(24 * 3600);

/// Measures how soon syncrep releases a commit, beside a bare unpark.
///
/// Commits arrive on a schedule, and each is due one round trip later. Its release latency runs from
/// then until its committer does, so a stall counts against every commit that it delays.
#[derive(Debug, Parser)]
#[command(version)]
pub struct Options {
    /// Which standbys must have a commit. Each that it names is connected.
    #[arg(long, default_value = "ANY 2 (a, b, c)")]
    pub policy: Policy,
    /// Commit on this many threads, which block [default: 8].
    #[arg(long, value_parser = value_parser!(u32).range(1..=4096))]
    threads: Option<u32>,
    /// Commit on this many tokio tasks instead.
    #[arg(long, conflicts_with = "threads", value_parser = value_parser!(u32).range(1..=100_000))]
    tasks: Option<u32>,
    /// What commits wait for: write, flush or apply.
    #[arg(long, default_value = "flush", value_parser = level)]
    pub level: Level,
    /// From sending a commit until the standbys' replies, such as 250us or 2ms. At most 1s.
    #[arg(long, default_value = "200us", value_parser = humantime::parse_duration)]
    pub round_trip: Duration,
    /// Commits a second [default: 5000, or what keeps half of the committers waiting].
    #[arg(long, value_parser = value_parser!(u32).range(1..=1_000_000))]
    rate: Option<u32>,
    /// How long to run, half of it for the bare unpark.
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration)]
    pub duration: Duration,
    /// Also write the figures to this file, in nanoseconds.
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Also draw the percentiles in this file, as SVG.
    #[arg(long, value_name = "FILE")]
    pub plot: Option<PathBuf>,
}

/// PostgreSQL's words for the levels are understood too.
fn level(text: &str) -> Result<Level> {
    match text.to_ascii_lowercase().as_str() {
        "write" | "remote_write" => Ok(Level::Write),
        "flush" | "on" => Ok(Level::Flush),
        "apply" | "remote_apply" => Ok(Level::Apply),
        _ => bail!("use write, flush or apply"),
    }
}

impl Options {
    pub fn committers(&self) -> Committers {
        match self.tasks {
            Some(tasks) => Committers::Tasks(tasks as usize),
            None => Committers::Threads(self.threads.unwrap_or(DEFAULT_THREADS) as usize),
        }
    }

    /// Commits a second.
    pub fn rate(&self) -> f64 {
        self.rate.map_or_else(|| DEFAULT_RATE.min(self.highest_rate() / 2.0), f64::from)
    }

    /// Each commit keeps its committer for a round trip.
    fn highest_rate(&self) -> f64 {
        self.committers().count() as f64 / self.round_trip.as_secs_f64()
    }

    pub fn check(&self) -> Result<()> {
        ensure!(self.round_trip <= LONGEST_ROUND_TRIP, "the limit for --round-trip is 1s");
        ensure!(self.duration <= LONGEST_RUN, "the limit for --duration is 24h");
        ensure!(self.duration > 2 * self.round_trip, "--duration must be over two round trips");
        ensure!(
            self.rate() <= self.highest_rate(),
            "with that round trip, {} can make at most {:.0} commits a second: lower --rate",
            self.committers(),
            self.highest_rate()
        );
        let is_svg =
            |path: &PathBuf| path.extension().is_none_or(|it| it.eq_ignore_ascii_case("svg"));
        ensure!(
            self.plot.as_ref().is_none_or(is_svg),
            "--plot writes SVG, so its file must end in .svg"
        );
        let is_dash = |path: &PathBuf| path.as_os_str() == "-";
        ensure!(!self.json.iter().chain(&self.plot).any(is_dash), "give a file, not -");
        ensure!(self.json.is_none() || self.json != self.plot, "--json and --plot name one file");
        Ok(())
    }
}
