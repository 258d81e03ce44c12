//! What a node logs, with the `tracing` feature.

#![cfg_attr(not(feature = "tracing"), allow(unused_variables))]

use std::fmt::Display;

use super::local::Local;

pub(super) fn warn(local: &Local, what: &str, why: impl Display) {
    #[cfg(feature = "tracing")]
    tracing::warn!(log = ?local.state().cluster, why = ?why.to_string(), "{what}");
}

/// `detail` is a peer's name, a term or a policy.
pub(super) fn note(local: &Local, what: &str, detail: impl Display) {
    #[cfg(feature = "tracing")]
    tracing::info!(log = ?local.state().cluster, term = %local.promised(), "{what} {:?}", detail.to_string());
}
