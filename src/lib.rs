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
//! # Releasing commits
//!
//! These ten types are all that it takes.
//!
//! | Type | Is |
//! | --- | --- |
//! | [`SyncRep`] | The coordinator of one log. Start here. |
//! | [`Policy`] | Which standbys must have a commit, such as `ANY 2 (a, b, c)` |
//! | [`Lsn`] | A position in the write-ahead log (WAL) |
//! | [`Level`] | What the standbys must have done with a commit: written, flushed or applied |
//! | [`Standby`] | A connection, as you describe it to the coordinator |
//! | [`SenderHandle`] | That connection's WalSnd slot, which takes the standby's replies |
//! | [`Positions`] | One reply: a position for each level |
//! | [`Wait`] | A commit's wait, to block on or to await |
//! | [`Confirmed`], [`Unconfirmed`] | How the wait ended. Acknowledge a commit only on `Confirmed`. |
//!
//! A reply goes into the connection's slot of a shared WalSnd array. A decision copies each slot
//! that the policy lists, under that slot's own mutex, into a [`SyncRepStandbyData`]. The policy
//! turns those copies into one *watermark* for each level, and every wait at or below its level's
//! watermark is confirmed.
//!
//! # When you need more
//!
//! | To | Use |
//! | --- | --- |
//! | See who is connected, and why commits wait | [`Status`], [`StandbyStatus`], [`Explanation`], [`Snapshots`] |
//! | Follow a watermark, or the quorum | [`Feed`] |
//! | Send WAL while you sync it | [`DurableEnd`] |
//! | Cancel a wait from another thread | [`Canceller`] |
//! | Build, check and change policies | [`Policy::new`], [`Lint`], [`Established`] |
//! | Choose a standby to promote | [`choose_promotion`] |
//! | Run a standby's connection, with PostgreSQL's keepalives and timeouts | [`sender`] |
//! | Make the same decisions in a multi-process server, over slots in shared memory | [`hosted`] |
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `blocking`, by default | `blocking`: group commit and both ends of the stream, on std threads and TCP |
//! | `tokio` | `driver`: a whole node, which keeps every confirmed commit across a change of primary, and can drive a state machine |
//! | `transport` | `driver::Transport`: TCP with mutual TLS, the network for a self-managing cluster |
//! | `failover` | `engine`: the same node with no runtime; `driver::FileLog`; `failover`: terms, histories and the cluster record; and `conformance`: checks for your own log or store |
//! | `replslot` | `replslot`: named, durable replication slots |
//! | `logical` | `logical`: a reorder buffer, publications and subscriptions |
//! | `prometheus` | `prometheus`: the status as metrics |
//! | `loom` | Under `--cfg loom`, your own models explore our atomics and mutexes |
//! | `serde` | Serialised positions, policies and status |
//! | `tracing` | Log events for the quorum, the synchronous standbys, and a cluster's primary and faults |
//!
//! # Progress guarantees
//!
//! | Operation | Guarantee |
//! | --- | --- |
//! | Read a watermark | Wait-free: two atomic loads. |
//! | Start or poll a wait, read the policy | Lock-free, apart from the allocator. They run no waker. |
//! | Cancel or time out a wait, advance the end of WAL | Lock-free, apart from the allocator and the wakers that they may run. |
//! | Reply, change a sender's state or vote | Slot mutexes, one at a time. No other lock of ours; no allocation in steady state. |
//! | Register, drop a sender, change the policy, close, read the status or the quorum | Also one shared mutex, which the rows above never take. |
//! | Be woken | By the call that ended the wait, or by a concurrent call that is already running wakers. |
//!
//! No call waits for another call to finish running wakers, and no waker, destructor or log
//! subscriber runs under one of our locks. A thread that stalls inside a slot's mutex delays the
//! decisions that need that slot. A slow waker delays the thread that runs it, and the wake-ups
//! that this thread has yet to make. `docs/architecture.md` has the exact bounds.

#![warn(missing_docs, clippy::missing_errors_doc, clippy::missing_panics_doc)]
// The core's private helpers for optional features are compiled even when those features are off.
#![cfg_attr(not(all(feature = "failover", feature = "logical")), allow(dead_code))]

mod activity;
#[cfg(feature = "blocking")]
pub mod blocking;
#[cfg(feature = "failover")]
mod cluster;
mod coordinator;
mod decide;
pub mod hosted;
mod level;
pub mod limits;
#[cfg(feature = "logical")]
pub mod logical;
mod lsn;
mod policy;
#[cfg(feature = "prometheus")]
pub mod prometheus;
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
#[cfg(feature = "failover")]
pub use crate::cluster::{conformance, driver, engine, failover};
pub use crate::coordinator::{
    BeyondWalEnd, Canceller, DurableEnd, Feed, Horizon, SenderHandle, StandbyStatus, Status,
    SyncRep, TooManySlots, Wait,
};
pub use crate::decide::{Established, Quorum};
pub use crate::level::{Level, ParseSynchronousCommitError, Positions, SynchronousCommit};
pub use crate::lsn::{Lsn, ParseLsnError};
pub use crate::policy::{
    Explanation, InvalidPolicy, Lint, Member, Method, ParsePolicyError, Policy, PromotionRefused,
    Role, Shortfall, SyncState, choose_promotion, choose_promotion_among,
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

#[cfg(all(doctest, feature = "blocking"))]
#[doc = include_str!("../docs/integration.md")]
struct Integration;

#[cfg(all(doctest, feature = "logical"))]
#[doc = include_str!("../docs/logical.md")]
struct Logical;

#[cfg(all(doctest, feature = "transport"))]
#[doc = include_str!("../docs/replicas.md")]
struct Replicas;

#[cfg(all(doctest, feature = "failover"))]
#[doc = include_str!("../docs/availability.md")]
struct Availability;
