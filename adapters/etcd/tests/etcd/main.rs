//! The store, on real etcd.

mod guide;
mod server;
#[path = "../../../tests/servers.rs"]
mod servers;
mod store;
