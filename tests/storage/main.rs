//! What is kept on disk for consumers: replication slots, spill files and subscriptions.

mod logical;
mod replslot;
