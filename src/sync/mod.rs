//! The primitives that a loom model replaces with loom's own.
//!
//! That takes both `--cfg loom` and the `loom` feature. The feature alone changes nothing, so that
//! `--all-features` still builds the real thing.

mod combining;
#[cfg_attr(
    not(all(target_os = "linux", target_pointer_width = "64", not(syncrep_portable))),
    path = "no_futex.rs"
)]
#[cfg(not(all(loom, feature = "loom")))]
mod futex;
mod once;
#[cfg_attr(all(loom, feature = "loom"), path = "modelled/mod.rs")]
#[cfg_attr(not(all(loom, feature = "loom")), path = "real.rs")]
mod primitives;
mod published;

use std::sync::Arc;

pub(crate) use self::combining::{Combining, Requests, Work};
pub(crate) use self::once::OnceBox;
pub(crate) use self::primitives::*;
#[cfg(syncrep_loom)]
pub use self::primitives::{alone, live_segments};
pub(crate) use self::published::Published;

pub(crate) const IS_MODELLED: bool = cfg!(all(loom, feature = "loom"));

/// Stops a loom model that could not see our atomics and mutexes. It would pass with real bugs in
/// it, or hang on a wait that is correct.
#[inline]
#[track_caller]
pub(crate) fn assert_visible_to_loom() {
    if cfg!(loom) && !IS_MODELLED {
        panic!(
            "syncrep is built with `--cfg loom` but without its `loom` feature, so loom cannot see \
             inside it. Add `features = [\"loom\"]` to syncrep under \
             `[target.'cfg(loom)'.dependencies]`."
        );
    }
}
