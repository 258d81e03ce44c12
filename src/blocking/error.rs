//! Why an append failed, or a connection ended.

use std::net::SocketAddr;
use std::{fmt, io};

use crate::lsn::Lsn;
use crate::sender::Disconnect;
use crate::text::Inert;
use crate::walsnd::RegisterError;

/// An append failed, or a connection has ended.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// A call to the [`Wal`](super::Wal) failed.
    Wal(io::Error),
    /// The server has been shut down, or this end's WAL failed earlier.
    Closed,
    /// The coordinator and the WAL do not end at the same position.
    #[non_exhaustive]
    WrongEnd {
        /// Where the WAL ends, as far as the server knows.
        wal: Lsn,
        /// The end of WAL that the coordinator was given.
        published: Lsn,
    },
    /// The socket failed, closed or timed out, or the peer does not speak this protocol.
    Connection(io::Error),
    /// This peer is beyond loopback, and the network is not [trusted](super::Config::trust_network).
    Untrusted(SocketAddr),
    /// The standby could not be given a WalSnd slot.
    Register(RegisterError),
    /// The standby's sender ended the connection.
    Sender(Disconnect),
    /// The standby has diverged: its log ends at this position, and its last bytes differ from the
    /// server's.
    OtherHistory(Lsn),
    /// A newer connection with the same standby name has replaced this one.
    Replaced,
    /// The server ended the connection, for this reason.
    Refused(String),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Wal(error) => write!(f, "the WAL failed: {error}"),
            Self::Closed => write!(f, "this end has been shut down, or its WAL failed earlier"),
            Self::WrongEnd { wal, published } => {
                write!(
                    f,
                    "the server has the WAL up to {wal}, but its coordinator was told {published}"
                )
            }
            Self::Connection(error) => write!(f, "the connection failed: {error}"),
            Self::Untrusted(peer) => {
                write!(f, "{peer} is beyond loopback, and Config::trust_network is not set")
            }
            Self::Register(error) => error.fmt(f),
            Self::Sender(why) => why.fmt(f),
            Self::OtherHistory(end) => {
                write!(
                    f,
                    "the standby's WAL before {end} is not the server's: rebuild and readmit it"
                )
            }
            Self::Replaced => write!(f, "another standby of the same name has connected"),
            Self::Refused(why) => write!(f, "the server ended the connection: {}", Inert(why)),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Wal(error) | Self::Connection(error) => Some(error),
            Self::Register(error) => Some(error),
            Self::Sender(why) => Some(why),
            _ => None,
        }
    }
}
