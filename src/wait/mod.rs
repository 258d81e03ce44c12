//! Waiting for a position to be reached. Nothing here knows about standbys.
//!
//! ```text
//! new wait --claims a cell--> inbox --the combiner sorts it--> backlog --due--> batch --> wakers
//! ```
//!
//! # Algorithm
//!
//! Every wait is for a [`Counter`] to pass a value. A commit at 100 waits for its level's watermark
//! to get beyond 99. [`WaitQueues`] has one queue for each [`WaitKind`]. A queue is usually a
//! single *shard*: a lock-free *inbox* of new waits, and a *backlog* of older ones, sorted by
//! position.
//!
//! Starting a wait only claims a *cell* in the inbox. A cell holds one wait, and sixteen are
//! allocated together as a *segment*, which has nothing to do with a segment of WAL.
//!
//! A thread that has raised a counter *drains* the shard: it becomes the shard's *combiner*, moves
//! the new waits into the backlog, ends those that are due, steps down, and only then runs their
//! wakers. If another thread is the combiner already, it leaves a request for that thread instead
//! of waiting. This is flat combining.
//!
//! # Invariants
//!
//! - A wait is confirmed only by a thread that has read its counter beyond its position. The order
//!   of the backlog decides only when that check is made.
//! - No wake-up is lost. A waiter claims its cell and then reads the counter. A releaser raises the
//!   counter and then reads the inbox. Each has a fence in between, so at least one sees the other.
//! - A wait has one outcome, which one compare-and-swap on its cell decides (`waiter.rs`).
//! - None of the host's code runs while a thread is the combiner (`batch.rs`).
//!
//! # Fairness
//!
//! - A thread is the combiner for one *pass* at a time, and runs wakers between passes. A pass ends
//!   at most 128 waits, though receiving and sweeping are O(waits in the shard), and amortised O(1)
//!   for each wait (`shard.rs`).
//! - Once a combiner has been left a request, new waits go to another shard, as long as one is
//!   free. So the combiner's work is bounded, even if it stalls (`sharded_queue.rs`).
//! - A thread that starts waits in bulk gets a shard of its own, and a thread that gives waits up
//!   also frees them (`sharded_queue.rs`, `queued_wait.rs`).

mod batch;
mod outcome;
mod progress;
mod queue;
mod queued_wait;
mod queues;
mod shard;
mod sharded_queue;
mod sizes;
mod stats;

pub(crate) use self::outcome::Outcome;
pub use self::outcome::{Confirmed, Unconfirmed};
pub(crate) use self::progress::{Counter, Flags, Generation, Progress, Raised, WaitKind};
pub(crate) use self::queued_wait::{CancelHandle, QueuedWait, WaitState, block_on};
pub(crate) use self::queues::WaitQueues;
pub use self::stats::WaitCounts;
