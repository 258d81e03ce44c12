//! Loom models over the library's own source, through its public API. See docs/verification.md.

mod explore;
mod quarantine;
mod world;

mod durable_end;
mod establishment;
mod events;
mod feed;
mod group_commit;
mod host;
mod hosted;
mod leader;
mod liveness;
mod logical;
mod policy_change;
mod queue;
mod quorum;
mod reconnect;
mod replslot;
mod sender;
mod slot_reuse;
mod term;
mod waiting;
mod watermarks;
