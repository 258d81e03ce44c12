use std::io::{self, Write};
use std::process::ExitCode;

fn main() -> ExitCode {
    let outcome = syncrepctl::run(std::env::args_os().skip(1));
    let _ = io::stderr().write_all(outcome.stderr.as_bytes());
    match io::stdout().write_all(outcome.stdout.as_bytes()) {
        Ok(()) => outcome.code.into(),
        Err(_) => ExitCode::FAILURE,
    }
}
