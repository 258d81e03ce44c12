//! Everything that involves more than one node's log. Nothing outside this folder knows of it.
//!
//! Each part uses only those before it: `failover`, `status`, `protocol`, `leader`, `engine`,
//! `driver`. `file_log` and `conformance` need only `failover` and `log`, and `engine` needs neither.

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
