//! Everything that involves more than one node's log. Nothing outside this folder knows of it.

#[cfg(feature = "tokio")]
pub mod driver;
pub mod failover;
pub mod primary;
pub mod protocol;
pub mod receiver;
