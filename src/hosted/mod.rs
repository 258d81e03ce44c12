//! Decisions over WalSnd slots that the host owns, for a server made of processes.
//!
//! A [`SyncRep`](crate::SyncRep) keeps its slots and its waits on one process's heap. Here the host
//! keeps them wherever it likes, usually in shared memory, and gives access to them as a [`Host`].
//! The host also keeps one shared [`Counters`]. Each process has a [`Decider`] of its own, which
//! makes the snapshots and evaluates the policy with the same code as a `SyncRep`.
//!
//! | Event | What the host does |
//! | --- | --- |
//! | A standby replies | [`Decider::reply`] |
//! | A standby connects | Fills a slot under its lock, with an id from [`Counters::next_connection`]; then [`Decider::changed`] |
//! | A standby changes state, gains or loses its vote, or leaves | Changes the slot under its lock; then [`Decider::changed`] |
//! | The policy is replaced | Stores it and calls [`Counters::next_policy_version`], both under the policy's lock; then [`Decider::changed`] |
//!
//! Only one process at a time may write each slot. Hold none of the host's locks while calling a
//! `Decider`, which takes those locks through the `Host`, one at a time.
//!
//! The host implements the waits itself. An empty policy confirms nothing, so the host must also
//! decide how waits end under one.
//!
//! # Example
//!
//! Here the shared memory is an ordinary struct, and its locks are the standard library's.
//!
//! ```
//! use std::sync::Mutex;
//! use syncrep::hosted::{Counters, Decider, Host, SlotCopy};
//! use syncrep::{ConnectionId, Level, Lsn, Policy, Positions, Standby, State};
//!
//! #[derive(Default)]
//! struct SharedMemory {
//!     counters: Counters,
//!     policy: Mutex<&'static str>,
//!     slots: [Mutex<Option<(&'static str, SlotCopy)>>; 4],
//!     flush_confirmed: Mutex<Lsn>,
//! }
//!
//! impl Host for &SharedMemory {
//!     fn counters(&self) -> &Counters {
//!         &self.counters
//!     }
//!     fn policy(&self) -> Policy {
//!         self.policy.lock().unwrap().parse().unwrap_or_default()
//!     }
//!     fn slots(&self) -> usize {
//!         self.slots.len()
//!     }
//!     fn standby(&self, slot: usize) -> Option<(ConnectionId, Standby)> {
//!         let (name, copy) = (*self.slots[slot].lock().unwrap())?;
//!         Some((copy.connection(), Standby::new(name)))
//!     }
//!     fn copy(&self, slot: usize) -> Option<SlotCopy> {
//!         self.slots[slot].lock().unwrap().map(|(_, copy)| copy)
//!     }
//!     fn store(&self, slot: usize, new: SlotCopy) {
//!         if let Some((_, copy)) = &mut *self.slots[slot].lock().unwrap() {
//!             *copy = new;
//!         }
//!     }
//!     fn wal_end(&self) -> Lsn {
//!         Lsn::new(500)
//!     }
//!     fn release(&self, decision: Positions) {
//!         let mut confirmed = self.flush_confirmed.lock().unwrap();
//!         *confirmed = decision.get(Level::Flush).max(*confirmed); // and wake the waiters
//!     }
//! }
//!
//! let memory = SharedMemory::default();
//!
//! // The process that reads the configuration.
//! let mut policy = memory.policy.lock().unwrap();
//! *policy = "ALL (a, b)";
//! memory.counters.next_policy_version();
//! drop(policy);
//! Decider::new(&memory).changed();
//!
//! // Each standby's own process.
//! for (slot, name, flushed) in [(0, "a", 300), (1, "b", 200)] {
//!     let mut decider = Decider::new(&memory);
//!     let copy = SlotCopy::new(memory.counters.next_connection(), State::Streaming);
//!     *memory.slots[slot].lock().unwrap() = Some((name, copy));
//!     decider.changed();
//!     decider.reply(slot, Positions::all(Lsn::new(flushed)))?;
//! }
//! assert_eq!(*memory.flush_confirmed.lock().unwrap(), Lsn::new(200));
//! # Ok::<(), syncrep::BeyondWalEnd>(())
//! ```

mod counters;
mod decider;
mod host;
mod view;

pub use self::counters::Counters;
pub use self::decider::Decider;
pub use self::host::{Host, SlotCopy};
pub use self::view::View;
