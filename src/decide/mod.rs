//! From the slots to the watermarks.
//!
//! Only a *candidate* votes: a standby that the host lets vote, that has caught up, and that has
//! reported a flush. A policy is *established* once its own standbys have flushed the WAL that
//! existed when it was set.
//!
//! # The path of a reply
//!
//! Take `ANY 2 (a, b, c)`, with `a` at 300, `b` at 100, and a commit that waits for 200. Now `b`
//! replies 200, and `SenderHandle` checks that this is not beyond the end of WAL.
//!
//! 1. **Store.** `reply.rs` writes it to the slot of `b`, under that slot's mutex. `hints.rs` sees
//!    that two standbys are now beyond the watermark, so a decision is worth making.
//! 2. **Copy.** `scan.rs` copies the slot of `a` into a snapshot, under its mutex. For `b` it has
//!    the handle's own copy.
//! 3. **Tally.** `policy/tally.rs` takes the lower of the two votes, which is 200.
//! 4. **Validate.** `scan.rs` checks that nothing has happened meanwhile, except that positions
//!    rose.
//! 5. **Raise.** The watermark goes to 200. `wait/queues.rs` finds the commit's shard,
//!    `wait/shard.rs` ends its wait, and `wait/batch.rs` wakes it with no lock held.
//!
//! A disconnect or a new policy (`shared.rs`), or a change of state or vote (`reply.rs`), stores
//! what it changes and goes on from step 2.
//!
//! # Invariants
//!
//! - Only a scan raises a watermark, and it looks at nothing but snapshots and one version of the
//!   policy.
//! - When a call returns, the watermarks have counted its event.
//! - No waker or log subscriber runs under one of our locks.

mod changes;
mod config_cache;
mod established;
#[cfg(feature = "tracing")]
mod events;
mod hints;
mod quorum;
mod reply;
mod scan;
mod shared;
mod spare_tally;
mod view;

pub(crate) use self::changes::{Changes, Overtaken};
pub(crate) use self::config_cache::ConfigCache;
pub use self::established::Established;
pub(crate) use self::established::Inheritance;
pub use self::quorum::Quorum;
pub(crate) use self::shared::{Shared, Succession};
pub(crate) use self::view::View;
