//! Immutable copies of WalSnd slots: the only thing that a decision may look at.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::level::{Level, Positions};
use crate::lsn::Lsn;
use crate::standby::{ConnectionId, Kind, Standby, State};

/// An immutable copy of one WalSnd slot, taken under that slot's mutex.
///
/// It stays good after its sender has gone: that standby really did receive that WAL. It has no
/// priority, since that comes from the version of the policy that reads it. It is plain data, so
/// the standby's name is beside it in [`Snapshots`], not in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct SyncRepStandbyData {
    pub(crate) connection: ConnectionId,
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(crate) identity: Identity,
    #[cfg_attr(feature = "serde", serde(flatten))]
    pub(crate) positions: Positions,
    pub(crate) slot: u32,
    pub(crate) kind: Kind,
    pub(crate) state: State,
    pub(crate) voting: bool,
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(crate) is_me: bool,
}

impl SyncRepStandbyData {
    /// The connection that owned the slot.
    pub fn connection(&self) -> ConnectionId {
        self.connection
    }

    /// The slot's index in the WalSnd array.
    pub fn slot(&self) -> usize {
        self.slot as usize
    }

    /// What the connection streams.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// The sender's state.
    pub fn state(&self) -> State {
        self.state
    }

    /// Whether the host lets this connection vote.
    pub fn is_voting(&self) -> bool {
        self.voting
    }

    /// The standby's last reply, or zeros before its first.
    pub fn positions(&self) -> Positions {
        self.positions
    }

    /// Whether the slot's own sender took this copy.
    pub fn is_me(&self) -> bool {
        self.is_me
    }

    /// Whether it is a candidate under any policy that lists it.
    #[inline]
    pub(crate) fn can_vote(&self) -> bool {
        self.voting && self.state.may_vote() && self.has_flushed()
    }

    #[inline]
    pub(crate) fn has_flushed(&self) -> bool {
        self.positions.get(Level::Flush) != Lsn::ZERO
    }
}

/// An interned identity: the id of the connection that introduced it, so never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Identity(ConnectionId);

/// The strings of a connection, which stay out of its slot.
#[derive(Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub(crate) struct Label {
    pub(crate) name: String,
    pub(crate) identity: String,
}

/// Gives out connection ids, and interns the identities in use.
#[derive(Debug, Default)]
pub(crate) struct Interner {
    connections: u64,
    identities: BTreeMap<String, (Identity, usize)>,
}

impl Interner {
    /// Splits a new connection into its strings and the first contents of its slot.
    pub(crate) fn admit(
        &mut self,
        standby: Standby,
        slot: u32,
    ) -> (Arc<Label>, SyncRepStandbyData) {
        self.connections += 1;
        let connection = ConnectionId(self.connections);
        let (identity, users) =
            self.identities.entry(standby.identity.clone()).or_insert((Identity(connection), 0));
        *users += 1;
        let data = SyncRepStandbyData {
            connection,
            identity: *identity,
            positions: Positions::default(),
            slot,
            kind: standby.kind,
            state: standby.state,
            voting: standby.voting,
            is_me: false,
        };
        let Standby { name, identity, .. } = standby;
        (Arc::new(Label { name, identity }), data)
    }

    pub(crate) fn release(&mut self, label: &Label) {
        if let Some((_, users)) = self.identities.get_mut(&label.identity) {
            *users -= 1;
            if *users == 0 {
                self.identities.remove(&label.identity);
            }
        }
    }
}

/// A [`SyncRepStandbyData`] for each connection, with its name, in slot order.
///
/// [`SyncRep::snapshots`](crate::SyncRep::snapshots) takes them from a running coordinator. To ask
/// "what if", collect them from standbys and their positions, as [`Policy::decide`] shows.
///
/// [`Policy::decide`]: crate::Policy::decide
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshots(pub(crate) Vec<(Arc<Label>, SyncRepStandbyData)>);

impl Snapshots {
    /// Each connection's name and snapshot.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &SyncRepStandbyData)> {
        self.0.iter().map(|(label, data)| (&*label.name, data))
    }
}

impl FromIterator<(Standby, Positions)> for Snapshots {
    fn from_iter<I: IntoIterator<Item = (Standby, Positions)>>(standbys: I) -> Self {
        let mut interner = Interner::default();
        let snapshots = (0..).zip(standbys).map(|(slot, (standby, positions))| {
            let (label, data) = interner.admit(standby, slot);
            (label, SyncRepStandbyData { positions, ..data })
        });
        Self(snapshots.collect())
    }
}
