//! Measures release latency under the user's own policy and load. See docs/performance.md.

mod cluster;
mod committers;
mod contenders;
mod options;
mod report;
mod schedule;

use std::fs::{self, File};
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use clap::Parser;

use crate::cluster::Cluster;
use crate::options::Options;
use crate::report::{Figures, Report};
use crate::schedule::Schedule;

/// The contenders take turns of about this length, so that a noisy moment falls on both.
const TURN: Duration = Duration::from_millis(500);
const WARM_UP: Duration = Duration::from_millis(20);

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("syncrep-latency: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    options.check()?;
    let cluster = Cluster::new(&options.policy, options.level)?;
    // A bad path should not cost a whole run.
    for path in options.json.iter().chain(&options.plot) {
        let file = File::options().create(true).append(true).open(path);
        file.with_context(|| format!("cannot write {path:?}"))?;
    }
    options.policy.lint().iter().for_each(|lint| eprintln!("warning: {lint}"));
    if cfg!(debug_assertions) {
        eprintln!("warning: this is not a release build, so the figures say little");
    }

    if options.rate() * options.duration.as_secs_f64() / 2.0 < 1000.0 {
        eprintln!("warning: under 1,000 commits are too few for p99.9");
    }

    let report = measure(options, cluster)?;
    if let Some(path) = &options.json {
        let written = fs::write(path, format!("{:#}\n", report.to_json()));
        written.with_context(|| format!("cannot write {path:?}"))?;
    }
    if let Some(path) = &options.plot {
        report.to_plot().save(path).map_err(|error| anyhow!("cannot write {path:?}: {error}"))?;
    }
    Ok(writeln!(io::stdout(), "{report}")?)
}

fn measure(options: &Options, mut cluster: Cluster) -> Result<Report<'_>> {
    let (committers, round_trip) = (options.committers(), options.round_trip);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut schedule = |length| Schedule::new(options.rate(), length, round_trip, &mut rng);
    contenders::syncrep(&mut cluster, committers, &schedule(WARM_UP), Instant::now)?;

    let share = options.duration / 2;
    let turns = (share.div_duration_f64(TURN.max(4 * round_trip)) as u32).max(1);
    let (mut syncrep, mut bare_unpark) = (Figures::default(), Figures::default());
    for _ in 0..turns {
        let schedule = schedule((share / turns).saturating_sub(round_trip));
        syncrep.add(contenders::syncrep(&mut cluster, committers, &schedule, Instant::now)?);
        bare_unpark.add(contenders::bare_unpark(committers, &schedule)?);
    }
    Ok(Report { options, standbys: cluster.standbys(), syncrep, bare_unpark })
}
