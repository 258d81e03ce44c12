//! How the host describes a standby's connection.

use std::fmt;

/// A standby's connection, as the host [registers](crate::SyncRep::register) it.
///
/// ```
/// use syncrep::{Standby, State};
///
/// let unnamed = Standby::new("walreceiver").identity("10.0.0.7").state(State::Catchup);
/// let archiver = Standby::new("pg_receivewal").voting(false);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Standby {
    pub(crate) name: String,
    pub(crate) identity: String,
    pub(crate) kind: Kind,
    pub(crate) state: State,
    pub(crate) voting: bool,
}

impl Standby {
    /// A physical, streaming, voting standby. `name` is its `application_name`, which a policy
    /// matches with ASCII case ignored.
    pub fn new(name: impl Into<String>) -> Self {
        let name = name.into();
        Self {
            identity: name.to_ascii_lowercase(),
            name,
            kind: Kind::Physical,
            state: State::Streaming,
            voting: true,
        }
    }

    /// Says which copy of the data is behind this connection. Connections with equal identities share one
    /// vote. The default is the name in ASCII lower case. An identity set here is case-sensitive.
    pub fn identity(mut self, identity: impl Into<String>) -> Self {
        self.identity = identity.into();
        self
    }

    /// Sets what the connection streams.
    pub fn kind(mut self, kind: Kind) -> Self {
        self.kind = kind;
        self
    }

    /// Sets the state in which the connection starts.
    pub fn state(mut self, state: State) -> Self {
        self.state = state;
        self
    }

    /// With `false`, the connection confirms nothing even if the policy lists it.
    pub fn voting(mut self, voting: bool) -> Self {
        self.voting = voting;
        self
    }
}

/// What a connection streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
#[non_exhaustive]
pub enum Kind {
    /// The WAL's own bytes.
    Physical,
    /// Changes decoded from the WAL. Such a consumer votes only where a policy names it, never
    /// under `*`, and its [`Sender`](crate::sender::Sender) holds back what a failover could lose.
    Logical,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Physical => "physical",
            Self::Logical => "logical",
        })
    }
}

/// A sender's state, as in `pg_stat_replication`. Only `Streaming` and `Stopping` senders vote.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
#[non_exhaustive]
pub enum State {
    /// Connected, but not streaming.
    Startup,
    /// Sending a base backup.
    Backup,
    /// Sending older WAL.
    Catchup,
    /// Has sent all the WAL there was, at least once.
    Streaming,
    /// Sending the last WAL before a shutdown.
    Stopping,
}

impl State {
    #[inline]
    pub(crate) fn has_caught_up(self) -> bool {
        matches!(self, Self::Streaming | Self::Stopping)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Startup => "startup",
            Self::Backup => "backup",
            Self::Catchup => "catchup",
            Self::Streaming => "streaming",
            Self::Stopping => "stopping",
        })
    }
}

/// Identifies one connection. A coordinator reuses WalSnd slots, but never an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct ConnectionId(pub(crate) u64);

impl ConnectionId {
    /// The id as a number. Later connections have higher ones.
    pub const fn get(self) -> u64 {
        self.0
    }
}

impl fmt::Display for ConnectionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
