//! Waiting for a position to be reached. Nothing here knows a standby.
//!
//! ```text
//! waiter --push--> inbox --whoever holds the draining role--> backlog --due--> batch --> wakers
//! ```
//!
//! What a wait ends as is always read off the [`Marks`]. The queue only decides when to look.

mod backlog;
mod counters;
mod inbox;
mod marks;
mod node;
mod outcome;
mod queue;
mod ticket;

pub use self::counters::WaitCounts;
pub(crate) use self::marks::{Lane, Mark, Marks};
pub(crate) use self::outcome::Outcome;
pub use self::outcome::{Confirmed, Unconfirmed};
pub(crate) use self::queue::Queue;
pub(crate) use self::ticket::{Remote, Ticket, block_on};
