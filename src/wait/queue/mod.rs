//! The memory of waits, and the lock-free inbox through which they reach the combiner.
//!
//! All the `unsafe` code of `wait/` is here. Nothing that this module exports lets safe code cause
//! undefined behaviour.

mod backlog;
mod inbox;
mod segment;
mod waiter;

pub(super) use self::backlog::Backlog;
pub(super) use self::inbox::{Arrival, Inbox, Reader};
pub(super) use self::segment::{CellRef, Claim, Entry, Garbage, Owner};
pub(super) use self::waiter::{Sleeper, Waiter};
