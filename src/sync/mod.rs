//! The primitives that the loom models replace with their own.
//!
//! The switch is a private cfg: `cfg(loom)` would break users who run loom on their own code.

mod combining;
#[cfg_attr(
    not(all(target_os = "linux", target_pointer_width = "64", not(syncrep_portable))),
    path = "no_futex.rs"
)]
#[cfg(not(syncrep_loom))]
mod futex;
mod once;
#[cfg(syncrep_loom)]
#[path = "modelled.rs"]
mod primitives;
#[cfg(not(syncrep_loom))]
#[path = "real.rs"]
mod primitives;
mod published;

use std::sync::Arc;

pub(crate) use self::combining::{Combining, Requests, Work};
pub(crate) use self::once::OnceBox;
pub(crate) use self::primitives::*;
#[cfg(syncrep_loom)]
pub use self::primitives::{alone, live_segments};
pub(crate) use self::published::Published;
