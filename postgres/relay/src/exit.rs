//! Tells a supervisor whether starting the relay again could help.

use std::fmt;
use std::process::ExitCode;

/// `EX_CONFIG` of `sysexits.h`.
const NEEDS_OPERATOR: u8 = 78;

/// An error that trying again cannot mend.
#[derive(Debug)]
pub struct NeedsOperator(pub String);

impl NeedsOperator {
    pub fn from_error(error: impl Into<anyhow::Error>) -> anyhow::Error {
        Self(format!("{:#}", error.into())).into()
    }
}

impl fmt::Display for NeedsOperator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for NeedsOperator {}

pub fn code_for(error: &anyhow::Error) -> ExitCode {
    if error.is::<NeedsOperator>() { NEEDS_OPERATOR.into() } else { ExitCode::FAILURE }
}
