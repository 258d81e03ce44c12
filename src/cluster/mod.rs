//! Everything that involves more than one node's log. Nothing outside this folder knows of it.
//!
//! Each part uses only those before it: `failover`, `status`, `protocol`, `leader`, `engine`, `driver`. Of
//! those, `file_log` and `conformance` use only `failover`. `engine` uses neither `file_log` nor
//! `conformance`.

mod config;
pub mod conformance;
mod damage;
pub mod driver;
pub mod engine;
mod error;
pub mod failover;
mod file_log;
mod leader;
mod log;
mod mailbox;
mod protocol;
mod shared_bytes;
mod status;
