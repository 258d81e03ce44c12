//! A setting of the transport that is refused.

use std::fmt;

/// A [`Transport`](super::Transport) cannot be started or changed as asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{setting}: {why}")]
pub struct TransportError {
    setting: &'static str,
    why: String,
}

impl TransportError {
    pub(super) fn new(setting: &'static str, why: impl fmt::Display) -> Self {
        Self { setting, why: why.to_string() }
    }

    /// The setting that is at fault: `addresses`, `listen_on`, `tls` or `insecure_plain_text`.
    pub fn setting(&self) -> &'static str {
        self.setting
    }
}
