//! The program `syncrepctl`. This crate has no API: only its command line is kept from one release
//! to the next.

mod arguments;
mod candidate;
mod check;
mod command_line;
mod primary;
mod status;
mod votes;

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Parser;

use crate::arguments::{WrongUsage, without_passwords};
use crate::command_line::{Arguments, Command};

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
        stderr: without_passwords(message, &arguments),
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

fn execute(Arguments { command, timeout }: Arguments) -> Result<Outcome> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        match command {
            Command::Check(options) => within(timeout, check::run(options)).await,
            Command::Status(options) => within(timeout, status::run(options, timeout)).await,
            Command::Candidate(options) => candidate::run(options, timeout).await,
        }
    })
}

async fn within<T>(timeout: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let timed_out = |_| anyhow!("the server did not answer in {timeout:?}");
    tokio::time::timeout(timeout, work).await.map_err(timed_out)?
}

/// A policy may have anything inside its quotes, which must not reach a terminal as it is.
fn printable(text: impl ToString) -> String {
    let escaped = |c: char| match c {
        '"' | '\'' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    text.to_string().chars().map(escaped).collect()
}
