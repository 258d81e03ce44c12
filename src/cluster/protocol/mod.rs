//! What the nodes of a cluster say to each other. docs/formats.md gives the layouts.
//!
//! The first message of a connection says what it is for:
//!
//! | First message | Answer | Then |
//! | --- | --- | --- |
//! | `Hello`, from a standby | `Welcome` | The standby truncates and replies, and the stream begins. |
//! | `Poll`, from a candidate | `Polled` | A `Fence`, if the candidate goes on. |
//! | `Fence` | `Report` | Nothing. |
//! | `Borrow`, from a node that is damaged | `Lent` | Any first message. |
//! | `Fetch`, from a candidate | `Welcome` | As for a standby, until it has the whole log. |
//!
//! A node that cannot go on from the other's log gets a `Base` in place of its `Welcome`: the same
//! fields, then `Chunk`s, and a `BaseEnd`. Once it has installed that, it says hello again.
//!
//! Either end may say why it closes, with `Refused`. The stream has PostgreSQL's own messages, and
//! ours for what is confirmed, for heartbeats and the status, for reads, and for a hand-over.
//!
//! A node dials in the version of its cluster record, and answers in the version that it was
//! dialled in. So it speaks version 2 only once every node does.

mod frame;
mod piece;

use std::sync::Arc;

pub(crate) use self::frame::frame_length;
pub(crate) use self::piece::{NO_TIME, OpenPiece, Piece};
use super::failover::codec::{Field, fields, versioned};
use super::failover::{History, Identity, NodeState, Report, Runs, Stamp, Term};
use super::status::Overview;
use crate::lsn::Lsn;
use crate::sender::{SenderMessage, StandbyMessage};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Message<'a> {
    /// A standby asks to follow the primary.
    Hello(Box<Hello>),
    /// A candidate asks for the log that it must start from.
    Fetch(Box<Hello>),
    /// The answer to either.
    Welcome(Box<Welcome>),
    /// A candidate asks what the node would report, which changes nothing.
    Poll(Box<Hello>),
    Polled(Box<Report>),
    /// A candidate asks for a promise.
    Fence(Box<Fence>),
    /// What the node holds, now that it has durably promised.
    Report(Box<Report>),
    Refused(Refused),
    /// WAL, or a keepalive. A primary's `wal_end` is always the end of a record.
    Sender(SenderMessage<'a>),
    /// A reply. In place of a clock it has the latest version that the standby speaks, or zero.
    Standby(StandbyMessage),
    /// How far the primary's log is confirmed.
    Confirmed(Lsn),
    /// The primary asks whether the standby still follows it. The standby echoes the number at once.
    Probe(u64),
    /// The number of the last probe. It is also the standby's heartbeat.
    Echo(u64, Readiness),
    /// Says whether the primary is healthy. One that is not should be replaced, if that can be done.
    Heartbeat(bool),
    Overview(Arc<Overview>),
    /// A standby asks for the position of its read barriers, up to the one of this number.
    Barrier(u64),
    BarrierAt(u64, Lsn),
    /// The primary has stopped taking commits, and asks this standby to take over.
    Invite,
    /// Why the invited standby has not taken over.
    Declined(String),
    /// A base is about to be sent. The welcome's `start` is its position.
    Base(Box<Welcome>),
    /// Its bytes from this offset on. One with none only shows that the sender is still there.
    Chunk(u64, &'a [u8]),
    /// It had this many bytes.
    BaseEnd(u64),
    /// Asks for WAL from this position on, to mend the log that the hello describes.
    Borrow(Lsn, Box<Hello>),
    /// Some of that WAL, or none if the node has no good copy.
    Lent(&'a [u8]),
}

/// Who a node is, and what its durable log holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    pub(crate) cluster: String,
    pub(crate) name: String,
    pub(crate) promised: Term,
    pub(crate) history: History,
    pub(crate) flushed: Lsn,
    pub(crate) identity: Option<Identity>,
    pub(crate) seen: Stamp,
    pub(crate) runs: Runs,
    /// Whether the node is rebuilding, and does not know how far its name has voted.
    pub(crate) is_rebuilding: bool,
    /// What its state machine has applied, if it has one. `Lsn::MAX` asks for a base.
    pub(crate) applied: Option<Lsn>,
}

versioned!(Hello { cluster, name, promised, history, flushed } and {
    identity, seen, runs, is_rebuilding, applied
});

impl Hello {
    pub(crate) fn of(state: &NodeState, flushed: Lsn, applied: Option<Lsn>) -> Box<Self> {
        let NodeState { promised, identity, .. } = *state;
        Box::new(Self {
            cluster: state.cluster.clone(),
            name: state.name.clone(),
            promised,
            history: state.history.clone(),
            flushed,
            identity,
            seen: state.seen.clone(),
            runs: state.runs.clone(),
            is_rebuilding: !state.knows_its_votes(),
            applied,
        })
    }
}

/// How a standby would fare if its primary were lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Readiness {
    pub(crate) may_lead: bool,
    /// If false, the standby might be unable to fence or follow its peers.
    pub(crate) reaches_peers: bool,
}

fields!(Readiness { may_lead, reaches_peers });

/// The log that a node is about to be sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Welcome {
    pub(crate) cluster: String,
    /// The term on whose authority it is sent. When a log is handed on, its history lacks that
    /// term.
    pub(crate) term: Term,
    pub(crate) history: History,
    /// Where the node must truncate, and the stream begins.
    pub(crate) start: Lsn,
    pub(crate) wal_end: Lsn,
    pub(crate) identity: Option<Identity>,
    pub(crate) seen: Stamp,
}

versioned!(Welcome { cluster, term, history, start, wal_end } and { identity, seen });

impl Welcome {
    pub(crate) fn of(state: &NodeState, start: Lsn, wal_end: Lsn) -> Box<Self> {
        let NodeState { promised: term, identity, .. } = *state;
        let (cluster, history, seen) =
            (state.cluster.clone(), state.history.clone(), state.seen.clone());
        Box::new(Self { cluster, term, history, start, wal_end, identity, seen })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Fence {
    pub(crate) cluster: String,
    pub(crate) term: Term,
    pub(crate) identity: Option<Identity>,
    pub(crate) seen: Stamp,
    pub(crate) candidate: Option<String>,
}

versioned!(Fence { cluster, term } and { identity, seen, candidate });

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Refused {
    /// For people.
    pub(crate) reason: String,
    pub(crate) cause: Cause,
}

versioned!(Refused { reason } and { cause });

/// What the node that is refused must act on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Cause {
    #[default]
    Other,
    /// The refusing node has promised this later term.
    Promised(Term),
    /// It has seen a record from which ours cannot have come.
    RecordWentBack,
    /// Our log cannot vouch for all that was voted for under our name.
    MustRebuild,
}

impl Field for Cause {
    fn put(&self, out: &mut Vec<u8>) {
        match self {
            Self::Other => out.push(0),
            Self::Promised(term) => {
                out.push(1);
                term.put(out);
            }
            Self::RecordWentBack => out.push(2),
            Self::MustRebuild => out.push(3),
        }
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        let (tag, rest) = input.split_first()?;
        *input = rest;
        match tag {
            0 => Some(Self::Other),
            1 => Term::take(input).map(Self::Promised),
            2 => Some(Self::RecordWentBack),
            3 => Some(Self::MustRebuild),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests;
