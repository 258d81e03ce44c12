//! Waiting for a position to be reached. Nothing here knows a standby.
//!
//! ```text
//! waiter --claims a cell--> inbox --whoever holds the role--> backlog --due--> batch --> wakers
//! ```
//!
//! How a wait ends is always read off the [`Marks`]. The queue only decides when to look.
//!
//! The [`Queue`] has a *lane* for each thing that can be waited for. A lane is usually one *shard*:
//! an inbox of new waits, and a backlog of the same waits in order of position. Starting a wait
//! only claims a cell in the inbox. A thread that raises a mark takes the shard's *role*, sorts in
//! the new waits, ends those that are due, gives the role back, and then runs their wakers. If
//! another thread has the role, it leaves a request for that thread instead of waiting.
//!
//! Three rules keep a busy thread from delaying the others:
//!
//! - The role is held for one pass at a time, and wakers run between the passes (`shard.rs`).
//! - Once a holder has been left a request, new waits go to another shard. So its work has an end,
//!   and if it stalls, nothing piles up behind it (`lane.rs`).
//! - A thread that starts waits in bulk gets a shard of its own, and whoever gives waits up also
//!   frees them (`lane.rs`, `ticket.rs`).

mod backlog;
mod batch;
mod counters;
mod inbox;
mod lane;
mod marks;
mod outcome;
mod queue;
mod segment;
mod shard;
mod sizes;
mod ticket;
mod waiter;

pub use self::counters::WaitCounts;
pub(crate) use self::marks::{Era, Gate, Mark, MarkSet, Marks, Subject};
pub(crate) use self::outcome::Outcome;
pub use self::outcome::{Confirmed, Unconfirmed};
pub(crate) use self::queue::Queue;
pub(crate) use self::ticket::{Remote, Ticket, block_on};
