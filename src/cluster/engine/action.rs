//! What the engine asks of its host, and what it is told back.

use std::io;
use std::time::Instant;

use crate::cluster::error::Error;
use crate::cluster::leader::Leader;
use crate::cluster::shared_bytes::SharedBytes;
use crate::lsn::Lsn;

/// One of the host's requests, from when it is made until it is [finished](Action::Finished).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Request(pub(super) u64);

/// One connection to another node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Link(pub(super) u64);

/// One [`Task`], from when it is begun until it is answered or abandoned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Call(pub(super) u64);

/// What the host must begin, before it [polls](super::Engine::poll) again. The host should not wait for an
/// action to finish.
///
/// The enum is exhaustive on purpose: a host could not ignore an action that it did not know.
#[derive(Debug)]
#[must_use]
pub enum Action {
    /// Perform the task, and then give [`Event::Answered`].
    Call(Call, Task),
    /// Nobody waits for this call any more, so the host may drop it. A call that changes the log is never
    /// abandoned.
    Abandon(Call),
    /// Connect to a node, and then give [`Event::Connected`].
    Dial {
        /// The request that needs the connection.
        request: Request,
        /// The id of the new connection.
        link: Link,
        /// The node's name, in ASCII lower case.
        node: String,
    },
    /// Read once, and then give [`Event::Received`]. A link has one read under way at most.
    Receive(Link),
    /// Write all of these bytes, and then give [`Event::Sent`]. A link has one write under way at
    /// most.
    Send(Link, SharedBytes),
    /// Close the link, or stop dialling it. If the bytes are not empty, first make a time-limited attempt
    /// to write them, after any write that is under way. Later events of the link are ignored.
    Close(Link, SharedBytes),
    /// The node has opened. Requests that were made earlier now start.
    Opened,
    /// A request is over. Only a [take-over](super::Engine::take_over) gives a leader.
    Finished(Request, Result<Option<Leader>, Error>),
    /// A [read barrier](super::Engine::read_barrier) has completed, at this position. A barrier that fails
    /// gives [`Finished`](Self::Finished) instead.
    Readable(Request, Lsn),
    /// Let committers that are ready to run go first, so that their records share the next sync. Then
    /// give any events, and poll again without sleeping.
    Yield,
    /// Wait for an event, the waker, or this deadline if there is one.
    Sleep(Option<Instant>),
    /// The node has stopped, or could not open. It is no longer changing its log.
    Stopped(Error),
}

/// A call to the node's disk or to the cluster's store.
///
/// `FindStart` to `Mend` are the methods of a [`Log`](crate::driver::Log), with the same contract. `Load`
/// and `Swap` are the methods of a [`Store`](crate::failover::Store).
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Task {
    /// Gives the [`Position`](Answer::Position) of the oldest WAL that has not been removed.
    FindStart,
    /// Gives the [`Position`](Answer::Position) at which the last whole record ends. The search may start
    /// at this position, which is zero or the end of a record.
    FindEnd(Lsn),
    /// Writes these bytes at this position, and gives [`Done`](Answer::Done).
    Append(Lsn, SharedBytes),
    /// Removes everything after this position, and gives [`Done`](Answer::Done).
    Truncate(Lsn),
    /// Makes the log durable, and gives [`Done`](Answer::Done).
    Sync,
    /// Gives this many [`Bytes`](Answer::Bytes) from this position.
    Read(Lsn, usize),
    /// Overwrites damaged WAL at this position with these bytes, and gives [`Done`](Answer::Done). It may
    /// fail as [unsupported](io::ErrorKind::Unsupported).
    Mend(Lsn, SharedBytes),
    /// Gives the [`Value`](Answer::Value).
    Load(Stored),
    /// Does a compare-and-swap, and gives [`Swapped`](Answer::Swapped).
    Swap {
        /// Which value.
        stored: Stored,
        /// The expected current value, or `None` if there must be none.
        old: Option<Vec<u8>>,
        /// The new value.
        new: Vec<u8>,
    },
    /// Only an engine [with a state machine](super::Engine::with_machine) asks for these.
    Machine(MachineTask),
}

/// A call to the state machine, to the bases that are kept for it, or to a log that can be
/// [trimmed](crate::driver::TrimmableLog). Each gives [`Done`](Answer::Done), unless it says otherwise.
///
/// The `u64` in a task is a base's random id. At most one `Apply` or `Load` is under way at a time. Other
/// tasks may overlap it, but must never see the machine partway through a record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MachineTask {
    /// Applies the whole records in this WAL, and gives the [`Position`](Answer::Position) of the last
    /// one's end. Keep any partial record that is left over. The next `Apply` starts either where this WAL
    /// ends, and continues that record, or at the returned position, and replaces it.
    Apply(Lsn, SharedBytes),
    /// Gives the [`Position`](Answer::Position) up to which a machine with a disk of its own is
    /// durable.
    Persist,
    /// Durably stores a base of an in-memory machine, and gives [`Saved`](Answer::Saved).
    Save(u64),
    /// Replaces the machine's state with a stored base. Fail with [`Damage`](crate::driver::Damage) if the
    /// base is missing or corrupt.
    Load {
        /// Which base.
        id: u64,
        /// The position up to which the base has applied the log.
        position: Lsn,
        /// The base's size.
        bytes: u64,
        /// Whether to verify the whole base before changing the machine.
        check_first: bool,
    },
    /// Has the machine begin a base for a peer, and gives its [`Position`](Answer::Position).
    BeginStream(u64),
    /// Gives the streamed base's next [`Bytes`](Answer::Bytes): at most 4 MiB, and none at the end.
    ReadStream(u64),
    /// Drops the streamed base, finished or not. The engine ignores the answer.
    EndStream(u64),
    /// Adds these bytes to a base that is arriving from a peer.
    Write(u64, SharedBytes),
    /// Makes a base from a peer durable. If no `Write` came before, the base is empty.
    Finish(u64),
    /// Removes every base but this one, finished or not.
    Prune(Option<u64>),
    /// As [`TrimmableLog::trim`](crate::driver::TrimmableLog::trim).
    Trim(Lsn),
    /// As [`TrimmableLog::restart`](crate::driver::TrimmableLog::restart).
    Restart(Lsn),
}

impl From<MachineTask> for Task {
    fn from(task: MachineTask) -> Self {
        Self::Machine(task)
    }
}

/// One of the two values that a node loads and swaps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stored {
    /// The node's own state, beside its log.
    State,
    /// The cluster record, in the store that all nodes share.
    Record,
}

/// What a [`Task`] gave.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    /// For a task that has nothing more to say.
    Done,
    /// For [`Task::FindStart`], [`Task::FindEnd`], and the machine's `Apply`, `Persist` and `BeginStream`.
    Position(Lsn),
    /// For [`Task::Read`] and [`MachineTask::ReadStream`].
    Bytes(Vec<u8>),
    /// For [`Task::Load`].
    Value(Option<Vec<u8>>),
    /// For [`Task::Swap`].
    Swapped(bool),
    /// For [`MachineTask::Save`]: the base's position and size.
    Saved(Lsn, u64),
}

/// How an [`Action`] ended. The host may deliver an event at any later time, or never.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A task is done, or has failed. Report a panic as an error.
    Answered(Call, io::Result<Answer>),
    /// A dial has succeeded.
    Connected(Link),
    /// A read gave these bytes, or none if the peer has closed the link.
    Received(Link, &'a [u8]),
    /// A write is complete.
    Sent(Link),
    /// A dial, a read or a write has failed.
    Broken(Link, io::Error),
}

/// What one kind of [`Answer`] holds.
pub(super) trait FromAnswer: Sized {
    fn from_answer(answer: Answer) -> Option<Self>;
}

macro_rules! from_answer {
    ($($type:ty: $pattern:pat => $value:expr,)*) => {$(
        impl FromAnswer for $type {
            fn from_answer(answer: Answer) -> Option<Self> {
                if let $pattern = answer { Some($value) } else { None }
            }
        }
    )*};
}

from_answer! {
    (): Answer::Done => (),
    Lsn: Answer::Position(lsn) => lsn,
    Vec<u8>: Answer::Bytes(bytes) => bytes,
    Option<Vec<u8>>: Answer::Value(value) => value,
    bool: Answer::Swapped(is_swapped) => is_swapped,
    (Lsn, u64): Answer::Saved(position, bytes) => (position, bytes),
}
