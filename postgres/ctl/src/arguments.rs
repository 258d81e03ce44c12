//! The command line.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use syncrep::Policy;
use syncrep_postgres::{ConnInfo, policy_text};

use crate::{candidate, check, status};

/// Checks a PostgreSQL cluster's synchronous replication, and says which standby is safe to
/// promote. It only reads.
#[derive(clap::Parser)]
#[command(
    name = "syncrepctl",
    version,
    after_help = "Exit codes: 0 good, 2 wrong usage, 3 unsafe or no quorum, 1 anything else."
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// How long the servers may take, in all.
    #[arg(long, global = true, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
    pub timeout: Duration,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Lint a policy, and say which failures stop commits and which prevent a safe promotion.
    Check(check::Options),
    /// Show a primary's standbys, and why commits wait.
    Status(status::Options),
    /// Print the name of the standby to promote. Make sure first that the primary stays down.
    Candidate(candidate::Options),
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number of seconds, from 0.001 to 86400")
}

/// A mistake in the arguments that only shows once they are put to use.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct WrongUsage(pub String);

/// A policy, or the name of a file that has one.
pub fn policy(argument: &str) -> Result<Policy> {
    if is_conninfo(argument) {
        Err(WrongUsage("expected a policy or a file, but found a connection string".into()))?;
    }
    Ok(policy_text::read_or_parse(argument).map_err(|error| WrongUsage(format!("{error:#}")))?)
}

pub fn conninfo(argument: &str) -> Result<ConnInfo> {
    let info = ConnInfo::parse(argument).map_err(|error| WrongUsage(error.to_string()))?;
    Ok(info.or("fallback_application_name", "syncrepctl").or("client_encoding", "UTF8"))
}

/// A policy has `=` only inside quotes or a comment, or after the name of its setting.
pub fn is_conninfo(argument: &str) -> bool {
    let argument = argument.trim_start();
    let is_key = |key: &str| {
        key.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
            && !["synchronous_standby_names", "shared_preload_libraries"]
                .contains(&&*key.to_ascii_lowercase())
    };
    let has_key = argument.split_once('=').is_some_and(|(key, _)| is_key(key.trim_end()));
    argument.contains("://") || (has_key && !Path::new(argument).is_file())
}

/// A message may quote an argument that was in the wrong place, or the value of an option.
pub fn without_passwords(mut message: String, arguments: &[OsString]) -> String {
    for argument in arguments.iter().map(|argument| argument.to_string_lossy()) {
        let option = argument.split_once('=').filter(|(name, _)| name.starts_with("--"));
        let value = option.map_or(&*argument, |(_, value)| value);
        let has_user_info = value.split_once(':').is_some_and(|(_, rest)| rest.contains('@'));
        if (value.contains("password") && value.contains('='))
            || value.contains("://")
            || has_user_info
        {
            let quoted = format!("{value:?}");
            message = message.replace(&quoted, "\"...\"").replace(value, "...");
        }
    }
    message
}
