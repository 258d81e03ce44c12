//! The array of WalSnd slots, and the record of which connection is in each.
//!
//! | Part | Holds | Guarded by |
//! | --- | --- | --- |
//! | [`WalSndArray`] | Each connection's state and positions | One mutex for each slot |
//! | [`Registry`] | Each connection's name, and the installed policy | One mutex, which replies never take |
//! | [`VotingConfig`] | The policy, and the slots of the connections that it lists | Nothing: it is immutable |
//!
//! Connecting, leaving and changing the policy update the registry, and publish a new voting
//! configuration from it. A reply reads only that configuration and the slots.
//!
//! # Invariants
//!
//! - Only a slot's own connection writes to it.
//! - A decision uses only whole copies, taken under the slot's mutex. Hints are read without it,
//!   and only choose which slots to copy.
//! - A copy is asked for by slot *and* connection. If the slot has changed hands, there is no copy,
//!   so its new owner is never counted under the old one's name.
//! - Locks are taken in one order: the registry, and then one slot at a time.

mod diverged;
mod registry;
mod slot;
mod voting_config;

pub(crate) use self::diverged::Evidence;
pub use self::registry::RegisterError;
pub(crate) use self::registry::Registry;
pub(crate) use self::slot::WalSndArray;
pub use self::voting_config::PolicyVersion;
pub(crate) use self::voting_config::{InstalledPolicy, VotingConfig};
