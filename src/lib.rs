//! Decides when a WAL server may acknowledge a commit: PostgreSQL's synchronous replication, as a
//! library.
//!
//! ```
//! use syncrep::{Level, Lsn, Positions, Standby, SyncRep};
//!
//! let rep = SyncRep::new("ANY 1 (a, b)".parse()?, Lsn::ZERO, 10)?;
//! let mut a = rep.register(Standby::new("a"))?;
//!
//! let commit = Lsn::new(100);
//! rep.advance_wal_end(commit);
//! std::thread::spawn(move || a.reply(Positions::all(commit)));
//! rep.wait(commit, Level::Flush).block()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Each connection has a [`SenderHandle`], through which its replies go into a slot of a shared
//! WalSnd array. A decision copies each listed slot, under that slot's own mutex, into a
//! [`SyncRepStandbyData`]. The [`Policy`] turns those copies into one watermark for each
//! [`Level`], and the watermarks end each committer's [`Wait`].
//!
//! # What can wait for what
//!
//! | Operation | Guarantee |
//! | --- | --- |
//! | Read a watermark | Wait-free: two atomic loads. |
//! | Start or poll a wait, read the policy | Lock-free, the allocator aside. They wake nobody. |
//! | Give a wait up, advance the end of WAL | Lock-free, the allocator and the wakers that they may run aside. |
//! | Reply, change a state or a vote | Slot mutexes, one at a time. No other lock of ours; no allocation in steady state. |
//! | Register, drop a sender, change the policy, close, read the status or the quorum | One more mutex, which the rows above never take. |
//! | Be woken | By the call that ended the wait, or by one that is already waking others. |
//!
//! No call waits for another to finish waking. Once a call has been left another's wake-ups, new
//! waits go to a different queue, so its work has an end unless all 32 queues are held up at once.
//! No waker, destructor or log subscriber runs under one of our locks.
//!
//! A thread that stalls inside a slot's mutex delays the decisions that need that slot. One that
//! stalls while it sorts a batch of waiters delays the wake-ups of those that were already queued
//! with it, though not what a poll returns. A slow waker delays the thread that runs it, and the
//! wake-ups that this thread has yet to make.
//!
//! # Beyond releasing commits
//!
//! [`hosted`] decides over slots that live elsewhere, as in memory that processes share.
//! [`sender`] runs a standby's connection. The `replslot` feature adds durable replication slots,
//! and `logical` the hand-offs of logical replication. `serde` serialises positions, policies and
//! the [`Status`], `prometheus` turns that into metrics, and `tracing` logs changes of the quorum.
//!
//! The `failover` feature keeps every confirmed commit across a change of primary, with state
//! machines that do no I/O. `tokio` adds a `driver` that runs them for you.

#![warn(missing_docs, clippy::missing_errors_doc, clippy::missing_panics_doc)]

mod activity;
mod changes;
mod coordinator;
#[cfg(feature = "tokio")]
pub mod driver;
#[cfg(feature = "failover")]
pub mod failover;
pub mod hosted;
mod level;
pub mod limits;
#[cfg(feature = "logical")]
pub mod logical;
mod lsn;
mod policy;
#[cfg(feature = "failover")]
pub mod primary;
#[cfg(feature = "prometheus")]
pub mod prometheus;
#[cfg(feature = "failover")]
pub mod protocol;
#[cfg(feature = "failover")]
pub mod receiver;
#[cfg(feature = "replslot")]
pub mod replslot;
pub mod sender;
#[cfg(feature = "serde")]
mod serde_text;
mod silence;
mod snapshot;
mod standby;
#[cfg(any(feature = "failover", feature = "replslot"))]
mod stored;
mod sync;
mod text;
mod wait;
mod walsnd;

pub use crate::activity::Feedback;
pub use crate::coordinator::{
    BeyondWalEnd, Canceller, Established, Feed, Horizon, Quorum, QuorumFeed, SenderHandle,
    StandbyStatus, Status, SyncRep, TooManySlots, Wait,
};
pub use crate::level::{Level, ParseSynchronousCommitError, Positions, SynchronousCommit};
pub use crate::lsn::{Lsn, ParseLsnError};
pub use crate::policy::{
    Explanation, InvalidPolicy, Lint, Member, Method, Obstacle, ParsePolicyError,
    ParsePolicyErrorKind, Policy, PromotionRefused, Role, Shortfall, SyncState, choose_promotion,
    choose_promotion_among,
};
pub use crate::snapshot::{Snapshots, SyncRepStandbyData};
pub use crate::standby::{ConnectionId, Kind, Standby, State};
#[cfg(syncrep_loom)]
pub use crate::sync::{alone, live_segments};
pub use crate::wait::{Confirmed, Unconfirmed, WaitCounts};
pub use crate::walsnd::{PolicyVersion, RegisterError};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/policies.md")]
struct Policies;

#[cfg(all(doctest, feature = "replslot"))]
#[doc = include_str!("../docs/integration.md")]
struct Integration;

#[cfg(all(doctest, feature = "logical"))]
#[doc = include_str!("../docs/logical.md")]
struct Logical;
