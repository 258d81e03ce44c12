//! The coordinator, its policies and its senders, through the public API.

mod advice;
mod api;
#[cfg(feature = "blocking")]
mod blocking;
mod durable_end;
mod editing;
mod parsing;
#[cfg(feature = "prometheus")]
mod prometheus;
mod properties;
mod quorum;
mod recorded;
mod sender;
mod slots;
mod watching;
mod wire;
