//! The commands, and the options that they all take.

use std::time::Duration;

use crate::{candidate, check, patroni, status};

/// Checks a PostgreSQL cluster's synchronous replication, and says which standby is safe to
/// promote.
#[derive(clap::Parser)]
#[command(
    name = "syncrepctl",
    version,
    after_help = "Exit codes: 0 good, 2 wrong usage, 3 unsafe or no quorum, 1 anything else."
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// How long the command may take. The default is 5, or for pre-promote 300.
    #[arg(long, global = true, value_name = "SECONDS", value_parser = seconds)]
    pub timeout: Option<Duration>,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Lint a policy, and say which failures stop commits and which prevent a safe promotion.
    Check(check::Options),
    /// Show a primary's standbys, and why commits wait.
    Status(status::Options),
    /// Print the name of the standby to promote. Make sure first that the primary stays down.
    Candidate(candidate::Options),
    /// Patroni's pre_promote hook. It succeeds only if this member has every acknowledged commit.
    PrePromote(patroni::Options),
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number of seconds, from 0.001 to 86400")
}
