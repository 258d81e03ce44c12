//! What syncrep's programs for PostgreSQL share.
//!
//! They connect through libpq itself, so a connection string, the `PG*` variables, `.pgpass`,
//! service files and certificates mean exactly what they do to `psql`.

#![warn(missing_docs)]

mod connection;
mod conninfo;
mod error;
mod libpq;
pub mod passwords;
pub mod policy_text;
pub mod report;

pub use self::connection::{Connection, Row};
pub use self::conninfo::ConnInfo;
pub use self::error::Error;
pub use self::libpq::CopyData;

/// The setting by which a relay is known at log-in. Its value differs for each run of each relay.
pub const RELAY_INSTANCE: &str = "syncrep.relay_instance";
