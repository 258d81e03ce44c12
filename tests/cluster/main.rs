//! Clusters on the tokio driver, and what they store. The engine's rules have unit tests beside them,
//! and `tests/simulation/` has everything together, under random faults.
//!
//! Time is paused in most of these, so a sleep ends only once every task has nothing left to do.

#[cfg(feature = "prometheus")]
mod alerts;
mod automatic;
mod conformance;
mod driver;
mod dropping;
mod file_log;
mod history;
mod in_term;
mod losses;
mod memory;
mod own_trimming;
mod record;
mod replica;
mod rig;
mod stalls;
#[cfg(feature = "transport")]
mod transport;

#[global_allocator]
static ALLOCATOR: support::counting::Counting = support::counting::Counting;
