//! Shows and measures `pg_syncrep` on a throw-away cluster.

mod bench;
mod demo;
mod suites;

use std::path::PathBuf;

use clap::Parser;

/// Runs pg_syncrep on a throw-away cluster. PG_BINDIR picks the PostgreSQL.
#[derive(Parser)]
enum Action {
    /// Cancels a commit, with and without the module. Then loses a zone, and gets it back.
    Demo,
    /// Compares it with PostgreSQL's own ANY 2, in turns.
    Bench {
        /// The length of each run.
        #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
        seconds: u32,
        /// How many turns each side gets.
        #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
        turns: u32,
    },
    /// Runs PostgreSQL's regression and isolation suites with the module loaded.
    Suites {
        /// PostgreSQL's source tree, of the server's own version.
        source: PathBuf,
    },
}

fn main() -> anyhow::Result<()> {
    let action = Action::parse();
    eprintln!("Building pg_syncrep, which takes two minutes the first time.");
    let lab = pg_syncrep_lab::lab()?.private()?;
    match action {
        Action::Demo => demo::run(&lab),
        Action::Bench { seconds, turns } => bench::run(&lab, seconds, turns),
        Action::Suites { source } => suites::run(&lab, &source),
    }
}
