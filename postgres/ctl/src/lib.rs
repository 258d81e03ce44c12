//! The program `syncrepctl`. This crate has no API: only its command line is kept from one release
//! to the next.

mod arguments;
mod candidate;
mod check;
mod command_line;
mod patroni;
mod primary;
mod promotion;
mod session;
mod status;
mod votes;

use std::ffi::OsString;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Parser;
use syncrep_postgres::passwords;
use tokio::time::Instant;

use crate::arguments::WrongUsage;
use crate::command_line::{Arguments, Command};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);

const GOOD: u8 = 0;
const FAILED: u8 = 1;
const WRONG_USAGE: u8 = 2;
const UNSAFE: u8 = 3;

/// What the program prints, and its exit code.
#[doc(hidden)]
#[derive(Debug, Default)]
pub struct Outcome {
    pub stdout: String,
    pub stderr: String,
    pub code: u8,
}

impl Outcome {
    fn report(text: impl std::fmt::Display, code: u8) -> Self {
        Self { stdout: format!("{}\n", text.to_string().trim_end()), code, ..Self::default() }
    }
}

/// `arguments` are those after the program's name.
#[doc(hidden)]
pub fn run(arguments: impl IntoIterator<Item = impl Into<OsString>>) -> Outcome {
    let arguments: Vec<OsString> = arguments.into_iter().map(Into::into).collect();
    let failure = |code, message: String| Outcome {
        stderr: passwords::hide(message, &arguments),
        code,
        ..Outcome::default()
    };
    let command_line = std::iter::once("syncrepctl".into()).chain(arguments.iter().cloned());
    match Arguments::try_parse_from(command_line) {
        Err(error) if error.use_stderr() => failure(WRONG_USAGE, error.to_string()),
        Err(help) => Outcome { stdout: help.to_string(), ..Outcome::default() },
        Ok(parsed) => execute(parsed).unwrap_or_else(|error| {
            let code = if error.is::<WrongUsage>() { WRONG_USAGE } else { FAILED };
            failure(code, format!("syncrepctl: {error:#}\n"))
        }),
    }
}

/// The command has a thread of its own, so that no file, name lookup or search can outlast the timeout.
fn execute(Arguments { command, timeout }: Arguments) -> Result<Outcome> {
    let is_hook = matches!(command, Command::PrePromote(_));
    let timeout = timeout.or((!is_hook).then_some(DEFAULT_TIMEOUT));
    // The servers get a little less, so that there is time to say what they answered.
    let deadline = timeout.map(|timeout| Instant::now() + timeout.mul_f32(0.9));
    let (done, outcome) = mpsc::channel();
    std::thread::Builder::new().spawn(move || done.send(dispatch(command, deadline)))?;
    let timeout = timeout.unwrap_or(Duration::MAX);
    outcome.recv_timeout(timeout).map_err(|error| match error {
        RecvTimeoutError::Timeout => anyhow!("it could not finish in {timeout:?}"),
        RecvTimeoutError::Disconnected => anyhow!("it has failed"),
    })?
}

fn dispatch(command: Command, deadline: Option<Instant>) -> Result<Outcome> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let by = deadline.unwrap_or_else(|| Instant::now() + DEFAULT_TIMEOUT);
    runtime.block_on(async {
        match command {
            Command::Check(options) => within(by, check::run(options)).await,
            Command::Status(options) => within(by, status::run(options, by)).await,
            Command::Candidate(options) => candidate::run(options, by).await,
            Command::PrePromote(options) => patroni::run(options, deadline).await,
        }
    })
}

async fn within<T>(deadline: Instant, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout_at(deadline, work)
        .await
        .map_err(|_| anyhow!("the server did not answer in time"))?
}

/// A policy may have anything inside its quotes, which must not reach a terminal as it is.
fn printable(text: impl ToString) -> String {
    let escaped = |c: char| match c {
        '"' | '\'' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    text.to_string().chars().map(escaped).collect()
}
