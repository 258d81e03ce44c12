//! A WAL server and its standbys, on std threads and TCP.
//!
//! The host brings a [`Wal`] and the sockets. A [`WalServer`] appends with group commit and streams
//! to each standby, and a [`WalReceiver`] is the standby's end. `docs/integration.md` has a whole
//! server.
//!
//! There is one primary here, and no failover. For failover, use the `driver` module.

mod connection;
mod error;
mod frames;
mod group_commit;
mod receiver;
mod server;

use std::io;
use std::ops::Range;
use std::time::Duration;

pub use self::error::Error;
pub use self::receiver::WalReceiver;
pub use self::server::WalServer;
use crate::lsn::Lsn;

/// The host's write-ahead log: bytes that are only ever appended.
///
/// One append and one sync may be under way at once, beside any number of reads. Once an append or
/// a sync has failed or panicked, neither method is called again.
pub trait Wal: Send + Sync + 'static {
    /// The range of positions that the log holds now. The host must already have cut off any record
    /// that a crash tore.
    ///
    /// # Errors
    ///
    /// If the range cannot be determined.
    fn span(&self) -> io::Result<Range<Lsn>>;

    /// Fills `buffer` with the bytes from `start`, which have been synced.
    ///
    /// # Errors
    ///
    /// If they are no longer kept, or cannot be read. Only the connection that needed them ends.
    fn read(&self, start: Lsn, buffer: &mut [u8]) -> io::Result<()>;

    /// Writes `bytes` at the end. On a standby they may begin or end inside a record.
    ///
    /// # Errors
    ///
    /// If they could not all be written.
    fn append(&self, bytes: &[u8]) -> io::Result<()>;

    /// Makes durable all that was appended before this call.
    ///
    /// # Errors
    ///
    /// If any of those bytes may not be durable.
    fn sync(&self) -> io::Result<()>;

    /// On a standby, applies the whole records up to `synced`, and returns where the last one ends.
    /// If the result is below `synced`, this is called again, at least once a second while a commit
    /// waits. By default nothing is applied, so the standby confirms nothing at
    /// [`Level::Apply`](crate::Level::Apply).
    ///
    /// # Errors
    ///
    /// If a record cannot be applied. That ends the connection.
    fn apply(&self, synced: Lsn) -> io::Result<Lsn> {
        let _ = synced;
        Ok(Lsn::ZERO)
    }
}

/// Connection settings, for both a [`WalServer`] and a [`WalReceiver`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Config {
    timeout: Option<Duration>,
    trusts_network: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self { timeout: Some(Duration::from_secs(10)), trusts_network: false }
    }
}

impl Config {
    /// A connection ends once its peer has been silent, or has read nothing, for this long. The
    /// default is ten seconds. Zero disables the timeout.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout).filter(|timeout| !timeout.is_zero());
        self
    }

    /// Allows peers beyond loopback. The stream is neither encrypted nor authenticated, so whoever
    /// the host lets connect can read the WAL, and vote under any name.
    pub fn trust_network(mut self, trust: bool) -> Self {
        self.trusts_network = trust;
        self
    }
}
