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
//! | Read a watermark | Wait-free: one atomic load. |
//! | Start, poll or cancel a wait | Lock-free, the allocator and the host's wakers aside. |
//! | Read the policy | Lock-free. |
//! | Reply | Slot mutexes, one at a time. No other lock; no allocation in steady state. |
//! | Register, drop a sender, change a state or the policy, read the status | One mutex, which the rows above never take. |
//!
//! A thread that stalls inside a slot's mutex delays the decisions that need that slot, and one
//! that stalls in mid-change of policy delays them all. One that stalls while it sorts the waiters
//! delays wake-ups, though not what a poll returns. A slow waker delays the rest of its own batch,
//! and the thread that runs it.
//!
//! # Beyond releasing commits
//!
//! [`sender`] runs a standby's connection. The `replslot` feature adds durable replication slots,
//! and `logical` the hand-offs of logical replication. `serde` serialises positions, policies and
//! the [`Status`], and `tracing` logs changes of the quorum.

#![warn(missing_docs, clippy::missing_errors_doc, clippy::missing_panics_doc)]

mod activity;
mod coordinator;
mod level;
pub mod limits;
#[cfg(feature = "logical")]
pub mod logical;
mod lsn;
mod policy;
#[cfg(feature = "replslot")]
pub mod replslot;
pub mod sender;
#[cfg(feature = "serde")]
mod serde_text;
mod snapshot;
mod standby;
mod sync;
mod text;
mod wait;
mod walsnd;

pub use crate::activity::Feedback;
pub use crate::coordinator::{
    BeyondWalEnd, Canceller, Established, Feed, Horizon, SenderHandle, StandbyStatus, Status,
    SyncRep, TooManySlots, Wait,
};
pub use crate::level::{Level, ParseSynchronousCommitError, Positions, SynchronousCommit};
pub use crate::lsn::{Lsn, ParseLsnError};
pub use crate::policy::{
    Explanation, Lint, Obstacle, ParsePolicyError, ParsePolicyErrorKind, Policy, PromotionRefused,
    Shortfall, SyncState, choose_promotion,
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
