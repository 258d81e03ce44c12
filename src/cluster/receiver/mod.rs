//! The standby's side: a state machine with no I/O and no clock, like the [sender](crate::sender).
//!
//! A node has one [`Receiver`] for as long as it runs, through all its connections and any time as
//! the primary. The host calls [`Receiver::poll`] in a loop, and does what each [`Step`] says.
//!
//! What must become durable is a queue of steps. Each comes again until the host calls
//! [`Receiver::done`], and no message leaves while one is left. So a host cannot reply before its
//! sync, store a history before it has truncated, or report before it has promised.
//!
//! ```
//! # use std::time::Instant;
//! # use syncrep::{Lsn, protocol::Message, receiver::*, sender::Output};
//! /// Does all that can be done now, and returns the time until which to wait for a message.
//! fn work(
//!     receiver: &mut Receiver,
//!     (log, state): (&mut Vec<u8>, &mut Vec<u8>), // On a real disk, each step ends with a sync.
//!     socket: &mut Vec<u8>,
//! ) -> Result<Option<Instant>, Box<dyn std::error::Error>> {
//!     loop {
//!         match receiver.poll(Instant::now(), Output::Ready) {
//!             Step::Durably(task) => {
//!                 match task {
//!                     Task::Truncate(end) => log.truncate(end.get() as usize),
//!                     Task::Store(new) => *state = new.encode(),
//!                     Task::Sync | Task::StepDown => {}
//!                 }
//!                 receiver.done();
//!             }
//!             Step::Send(message) => message.encode(socket)?,
//!             Step::Sleep(deadline) => return Ok(deadline),
//!             Step::Disconnect(why) => return Err(why.into()),
//!             Step::Lead(_) => unreachable!("this host never calls `lead`"),
//!         }
//!     }
//! }
//! ```

mod leading;
mod link;
mod machine;

use std::time::{Duration, Instant};

pub use self::leading::LeadError;
pub use self::machine::Receiver;
use crate::failover::{NodeState, Term};
use crate::lsn::Lsn;
use crate::primary::Mandate;
use crate::protocol::Message;

/// How a [`Receiver`] behaves.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Config {
    timeout: Option<Duration>,
}

impl Default for Config {
    fn default() -> Self {
        Self { timeout: Some(Duration::from_secs(60)) }
    }
}

impl Config {
    /// `wal_receiver_timeout`, by default a minute. After half of it in silence the primary is
    /// pinged, and after all of it the connection ends. Zero turns both off.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout).filter(|timeout| !timeout.is_zero());
        self
    }
}

/// What the host must do next, before it [polls](Receiver::poll) again.
///
/// It is exhaustive on purpose: a host could not ignore a step that it did not know.
#[derive(Debug)]
#[must_use]
pub enum Step {
    /// Do this, and then call [`Receiver::done`]. If it fails, stop the node: after a failed sync,
    /// nobody knows what the disk holds.
    Durably(Task),
    /// Queue this message. A reply's clock is left at zero.
    Send(Message<'static>),
    /// The node is ready to [take office](crate::primary::Primary::take_office).
    Lead(Mandate),
    /// Wait for a message, room to write, or this deadline if there is one.
    Sleep(Option<Instant>),
    /// Close the connection. Keep the receiver.
    Disconnect(Disconnect),
}

/// Something that must be complete, and survive a crash, before the node says anything more.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Task {
    /// The node's term is over, and its coordinator is closed. Stop writing, and drop every sender:
    /// the log is about to change under them.
    StepDown,
    /// Cut the log back to this position, and sync it. Nothing may still be reading it.
    Truncate(Lsn),
    /// Replace the node's stored state.
    Store(NodeState),
    /// Sync all the WAL that has been appended.
    Sync,
}

/// What a message from the primary asks of the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "the receiver takes it that the WAL will be appended"]
pub enum Received<'a> {
    /// Append this WAL, before the next [`poll`](Receiver::poll). It need not be synced yet.
    Wal {
        /// Where it starts, which is the end of the log.
        start: Lsn,
        /// The bytes.
        data: &'a [u8],
    },
    /// Nothing but to poll.
    Nothing,
}

/// Why a connection must end, or a request is refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Disconnect {
    /// The log that was being [fetched](Receiver::fetch) is here, and durable.
    #[error("the whole log has been fetched")]
    Fetched,
    /// The peer was silent for the whole [timeout](Config::timeout).
    #[error("the peer was silent for too long")]
    TimedOut,
    /// The peer refused, for this reason.
    #[error("the peer refused: {0:?}")]
    Refused(String),
    /// The peer acts for an earlier term than this one, which the node has promised.
    #[error("a later failover has begun: this node has promised term {0}")]
    Promised(Term),
    /// The peer belongs to the cluster of this name, shown cut short.
    #[error("the peer belongs to another cluster, {0:?}")]
    OtherCluster(String),
    /// The node is the primary, so it follows nobody.
    #[error("this node is the primary")]
    Leading,
    /// The stream skipped WAL, or repeated some.
    #[error("the stream went on at {got}, but the log ends at {expected}")]
    #[non_exhaustive]
    Gap {
        /// The end of the log.
        expected: Lsn,
        /// Where the stream went on.
        got: Lsn,
    },
    /// The primary lacks WAL that the host has [applied](Receiver::applied). Nothing was truncated.
    /// Unless an operator accepted that loss, the primary's log is damaged, and this node has the
    /// better copy. It does not remember what was applied once it restarts.
    #[error(
        "the primary has lost WAL: its log parts from ours at {start}, but ours was applied up to {applied}; copy this node's log before restarting it"
    )]
    #[non_exhaustive]
    BelowApplied {
        /// Where the two logs part.
        start: Lsn,
        /// How far the host has applied.
        applied: Lsn,
    },
    /// The log to be fetched is no longer as it was reported. Begin another failover.
    #[error("the log to be fetched has changed since it was reported")]
    LogChanged,
    /// The peer sent something that has no place at this point.
    #[error("the peer sent an unexpected message")]
    Unexpected,
}
