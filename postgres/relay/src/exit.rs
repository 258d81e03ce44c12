//! Tells a supervisor whether starting the relay again could help.

use std::process::ExitCode;

use syncrep::replslot::SlotError;

pub const WRONG_USAGE: u8 = 2;
/// `EX_CONFIG` of `sysexits.h`.
const NEEDS_OPERATOR: u8 = 78;

/// An error that trying again cannot mend.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NeedsOperator(pub String);

impl NeedsOperator {
    pub fn from_error(error: impl Into<anyhow::Error>) -> anyhow::Error {
        Self(format!("{:#}", error.into())).into()
    }
}

/// The message of a `SlotError` includes that of its source, which `{:#}` would then repeat.
pub fn flattened(error: SlotError) -> anyhow::Error {
    anyhow::Error::msg(error)
}

pub fn code_for(error: &anyhow::Error) -> ExitCode {
    if error.is::<NeedsOperator>() { NEEDS_OPERATOR.into() } else { ExitCode::FAILURE }
}
