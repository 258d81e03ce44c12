//! Immutable copies of WalSnd slots: the only thing that a decision may look at.

use std::sync::Arc;

use crate::level::{Level, Positions};
use crate::lsn::Lsn;
use crate::standby::{ConnectionId, Kind, Standby, State};

/// An immutable copy of one WalSnd slot, taken under that slot's mutex.
///
/// The copy stays valid after its sender has gone: the standby really did receive that WAL. It has
/// no priority, which depends on the policy that reads the copy. It is plain `Copy` data, so the
/// standby's name is kept beside it, in [`Snapshots`].
///
/// ```
/// # use syncrep::{Lsn, Positions, Standby, SyncRep};
/// let rep = SyncRep::new("a".parse()?, Lsn::new(500), 4)?;
/// let mut a = rep.register(Standby::new("a"))?;
/// a.reply(Positions::all(Lsn::new(100)))?;
///
/// let snapshots = rep.snapshots();
/// a.reply(Positions::all(Lsn::new(200)))?;
/// let (name, snapshot) = snapshots.iter().next().unwrap();
/// assert_eq!((name, snapshot.positions()), ("a", Positions::all(Lsn::new(100))));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct SyncRepStandbyData {
    pub(crate) connection: ConnectionId,
    #[cfg_attr(feature = "serde", serde(flatten))]
    pub(crate) positions: Positions,
    pub(crate) slot: u32,
    pub(crate) kind: Kind,
    pub(crate) state: State,
    pub(crate) voting: bool,
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(crate) is_me: bool,
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(crate) last_reply: LastReply,
}

/// Whether a standby's last reply lets it vote, and if not, why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LastReply {
    /// There has been none.
    None,
    NoFlush,
    /// Its flush is below the start of the primary's term.
    BelowFloor,
    Counts,
}

impl LastReply {
    pub(crate) fn of(positions: Positions, floor: Lsn) -> Self {
        match positions.get(Level::Flush) {
            Lsn::ZERO => Self::NoFlush,
            flush if flush < floor => Self::BelowFloor,
            _ => Self::Counts,
        }
    }

    /// Classifies a standby of which only the positions are known. All zeros are taken for no
    /// reply.
    pub(crate) fn of_last_known(positions: Positions) -> Self {
        if positions == Positions::default() { Self::None } else { Self::of(positions, Lsn::ZERO) }
    }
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

    /// Whether this copy came from the slot's own
    /// [`SenderHandle::snapshot`](crate::SenderHandle::snapshot).
    pub fn is_me(&self) -> bool {
        self.is_me
    }

    /// Why the standby cannot vote even if the policy lists it. This is the only definition of a
    /// candidate.
    #[inline]
    pub(crate) fn disqualification(&self) -> Option<Disqualification> {
        if !self.voting {
            Some(Disqualification::NonVoting)
        } else if !self.state.has_caught_up() {
            Some(Disqualification::NotStreaming(self.state))
        } else {
            match self.last_reply {
                LastReply::None | LastReply::NoFlush => Some(Disqualification::NoFlush),
                LastReply::BelowFloor => Some(Disqualification::BelowFloor),
                LastReply::Counts => None,
            }
        }
    }

    /// Pretends that the standby has one byte at every level, so that it may be a candidate. This
    /// is for questions about a log that began empty. It must never feed a release.
    pub(crate) fn with_one_byte(self) -> Self {
        Self { positions: Positions::all(Lsn::new(1)), last_reply: LastReply::Counts, ..self }
    }

    pub(crate) fn has_replied(&self) -> bool {
        self.last_reply != LastReply::None
    }

    /// Whether its last reply was all zeros, which is all that a standby of an empty log can say.
    pub(crate) fn reports_empty_log(&self) -> bool {
        self.has_replied() && self.positions == Positions::default()
    }

    #[inline]
    pub(crate) fn is_candidate(&self) -> bool {
        self.disqualification().is_none()
    }

    /// Splits a new connection into its strings and the first contents of its slot.
    pub(crate) fn new(standby: Standby, connection: ConnectionId, slot: u32) -> (Arc<Label>, Self) {
        let Standby { name, identity, kind, state, voting } = standby;
        let (positions, is_me, last_reply) = (Positions::default(), false, LastReply::None);
        let data = Self { connection, positions, slot, kind, state, voting, is_me, last_reply };
        (Arc::new(Label { name, identity }), data)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Disqualification {
    NonVoting,
    NotStreaming(State),
    NoFlush,
    BelowFloor,
}

/// The strings of a connection, which stay out of its slot.
#[derive(Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub(crate) struct Label {
    pub(crate) name: String,
    pub(crate) identity: String,
}

/// A [`SyncRepStandbyData`] for each connection, with its name, in slot order.
///
/// [`SyncRep::snapshots`](crate::SyncRep::snapshots) takes them from a running coordinator. To try a
/// policy on hypothetical standbys, collect `(Standby, Positions)` pairs, as [`Policy::decide`] shows.
///
/// [`Policy::decide`]: crate::Policy::decide
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshots(pub(crate) Vec<(Arc<Label>, SyncRepStandbyData)>);

impl Snapshots {
    /// Each connection's name and snapshot.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &SyncRepStandbyData)> {
        self.0.iter().map(|(label, data)| (&*label.name, data))
    }

    /// Pretends that each logical consumer with a stream has caught up and flushed all the WAL. It
    /// must never feed a release.
    pub(crate) fn assume_consumers_have_everything(&mut self) {
        for (_, data) in &mut self.0 {
            let has_stream = data.state == State::Catchup || data.state.has_caught_up();
            if data.kind == Kind::Logical && has_stream {
                (data.state, data.last_reply) = (State::Streaming, LastReply::Counts);
                data.positions = Positions::all(Lsn::MAX);
            }
        }
    }

    pub(crate) fn at(&self, index: u32) -> (&str, SyncRepStandbyData) {
        let (label, data) = &self.0[index as usize];
        (&label.name, *data)
    }
}

impl FromIterator<(Standby, Positions)> for Snapshots {
    fn from_iter<I: IntoIterator<Item = (Standby, Positions)>>(standbys: I) -> Self {
        let snapshots = (0..).zip(standbys).map(|(slot, (standby, positions))| {
            let connection = ConnectionId(u64::from(slot) + 1);
            let (label, data) = SyncRepStandbyData::new(standby, connection, slot);
            let last_reply = LastReply::of_last_known(positions);
            (label, SyncRepStandbyData { positions, last_reply, ..data })
        });
        Self(snapshots.collect())
    }
}
