//! A WAL server on syncrep. It streams from a PostgreSQL primary as its one synchronous standby,
//! serves real standbys, and acknowledges upstream only what its own policy has confirmed.

mod client;
mod conninfo;
mod downstream;
mod lab;
mod metrics;
mod policy;
mod relay;
mod report;
mod run;
mod tls;
mod upstream;
mod wal;
mod wire;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::client::Client;
use crate::conninfo::ConnInfo;

/// Zone-aware quorums and synchronous cascading for unmodified PostgreSQL.
#[derive(Parser)]
#[command(name = "syncrep-relay", version)]
enum Command {
    /// Run the relay.
    Run(Box<run::Options>),
    /// Show a running relay's standbys, and why commits wait.
    Status {
        /// The relay, as a connection string. PGPASSWORD gives its password.
        #[arg(long, value_name = "CONNINFO", default_value = "host=127.0.0.1 port=5433")]
        relay: String,
        /// Print JSON.
        #[arg(long)]
        json: bool,
    },
    /// Parse a policy, and warn of anything in it that looks like a slip.
    Check {
        /// For example: 'ALL (ANY 1 (a1, a2), ANY 1 (b1, b2))'
        policy: String,
    },
    /// Start a throw-away primary and standbys, and take a zone down and up again.
    Demo,
    /// Compare pgbench through the relay with PostgreSQL's own ANY 2 (a, b, c).
    Bench {
        /// The length of each run of pgbench.
        #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
        seconds: u32,
    },
}

fn main() -> ExitCode {
    tracing_subscriber::fmt().with_target(false).with_writer(std::io::stderr).init();
    match execute(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("syncrep-relay: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn execute(command: Command) -> Result<()> {
    // One thread: a commit crosses the relay without a hand-over. The disk has threads of its own.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let output = match command {
        Command::Run(options) => return runtime.block_on(run::run(*options)),
        Command::Demo => return lab::demo(),
        Command::Bench { seconds } => return lab::bench(seconds),
        Command::Status { relay, json } => runtime.block_on(async {
            let setting = if json { report::JSON_SETTING } else { report::TEXT_SETTING };
            Client::connect(&ConnInfo::parse(&relay)?).await?.show(setting).await
        })?,
        Command::Check { policy } => {
            let policy = policy::parse(&policy)?;
            let warnings = policy.lint().into_iter().map(|lint| format!("\nwarning: {lint}"));
            format!("{policy}{}", warnings.collect::<String>())
        }
    };
    Ok(writeln!(std::io::stdout(), "{output}")?)
}
