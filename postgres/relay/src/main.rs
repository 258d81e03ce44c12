//! A WAL server on syncrep. It streams from a PostgreSQL primary as its one synchronous standby,
//! serves real standbys, and acknowledges upstream only what its own policy has confirmed.
//!
//! Each module uses only those that come after it: `run`; `upstream`, `downstream` and `metrics`;
//! `report`; `primary`; `relay`; `refused`; `wal`; and then the small helpers.

mod downstream;
mod exit;
mod listener;
mod metrics;
mod options;
mod primary;
mod refused;
mod relay;
mod report;
mod run;
mod size;
mod upstream;
mod wal;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use syncrep_postgres::report::Warnings;
use syncrep_postgres::{ConnInfo, Connection, passwords, policy_text};
use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::NonBlockingBuilder;

/// Zone-aware quorums and synchronous cascading for unmodified PostgreSQL.
#[derive(Parser)]
#[command(name = "syncrep-relay", version)]
enum Command {
    /// Run the relay.
    Run(Box<options::Options>),
    /// Show a running relay's standbys, and why commits wait.
    Status {
        #[command(flatten)]
        relay: RunningRelay,
        /// Print JSON.
        #[arg(long)]
        json: bool,
    },
    /// Let a standby back in that was refused for having another history. Rebuild it first.
    Readmit {
        #[command(flatten)]
        relay: RunningRelay,
        /// The standby's application_name.
        name: String,
    },
    /// Parse a policy, and warn of anything in it that looks like a slip.
    Check {
        /// A policy, as in 'ALL (ANY 1 (a1, a2), ANY 1 (b1, b2))'.
        #[arg(required_unless_present = "policy_file")]
        policy: Option<String>,
        /// A file with the policy.
        #[arg(long, value_name = "FILE", conflicts_with = "policy")]
        policy_file: Option<PathBuf>,
    },
}

#[derive(clap::Args)]
struct RunningRelay {
    /// The relay, as a connection string. PGPASSWORD or .pgpass gives its password.
    #[arg(long, value_name = "CONNINFO", default_value = "host=127.0.0.1 port=5433")]
    relay: String,
}

impl RunningRelay {
    async fn ask(&self, command: &str) -> Result<String> {
        let mut relay =
            Connection::connect(&ConnInfo::parse(&self.relay)?.for_replication()).await?;
        Ok(relay.query(command).await?.parse(0, "text")?)
    }
}

fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args_os());
    let command = match Command::try_parse_from(&arguments) {
        Ok(command) => command,
        Err(help) if !help.use_stderr() => help.exit(),
        Err(error) => {
            let _ = std::io::stderr()
                .write_all(passwords::hide(error.to_string(), &arguments).as_bytes());
            return exit::WRONG_USAGE.into();
        }
    };
    let level = match &command {
        Command::Run(options) => options.log_level,
        _ => LevelFilter::INFO,
    };
    // Commits must not wait for whoever reads the log, so lines are lost instead. The guard gives the last ones a
    // moment to be written.
    let (mut log, _guard) =
        NonBlockingBuilder::default().buffered_lines_limit(1024).finish(std::io::stderr());
    tracing_subscriber::fmt()
        .with_target(false)
        .with_max_level(level)
        .with_writer(log.clone())
        .init();
    execute(command).map_or_else(
        |error| {
            let _ = log.write_all(
                passwords::hide(format!("syncrep-relay: {error:#}\n"), &arguments).as_bytes(),
            );
            exit::code_for(&error)
        },
        |()| ExitCode::SUCCESS,
    )
}

fn execute(command: Command) -> Result<()> {
    // One thread: a commit crosses the relay without a hand-over. The disk has threads of its own.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let output = match command {
        Command::Run(options) => return runtime.block_on(run::run(*options)),
        Command::Status { relay, json } => {
            let setting = if json { report::JSON_SETTING } else { report::TEXT_SETTING };
            runtime.block_on(relay.ask(&format!("SHOW {setting}")))?
        }
        Command::Readmit { relay, name } => {
            let command = format!("READMIT_STANDBY \"{}\"", name.replace('"', "\"\""));
            runtime.block_on(relay.ask(&command))?
        }
        Command::Check { policy, policy_file } => {
            let policy = match policy_file {
                Some(path) => policy_text::read(&path)?,
                None => policy_text::parse(&policy.unwrap_or_default())?,
            };
            format!("{policy}{}", Warnings::from_iter(policy.lint()))
        }
    };
    Ok(writeln!(std::io::stdout(), "{output}")?)
}
