//! The sender's side of a standby's connection: a state machine with no I/O and no clock.
//!
//! The host calls [`Sender::poll`] in a loop and does what each [`Step`] says, and passes in what
//! the standby sends. That works alike on a thread, in a tokio task or in a simulator.
//!
//! ```
//! use std::{task::Waker, time::Instant};
//! use syncrep::sender::{Config, Output, Sender, Step};
//! use syncrep::{Lsn, Standby, SyncRep};
//!
//! let rep = SyncRep::new("a".parse()?, Lsn::new(100), 4)?;
//! let mut sender = Sender::new(&rep, Standby::new("a"), Config::default())?;
//! let now = Instant::now();
//! sender.start(Lsn::new(40), now)?;
//!
//! assert_eq!(sender.poll(now, Output::Ready, Waker::noop()), Step::Send(Lsn::new(40)..Lsn::new(100)));
//! sender.sent(Lsn::new(100));
//! assert!(matches!(sender.poll(now, Output::Ready, Waker::noop()), Step::Sleep(_)));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod lag;
mod machine;
mod prompt;
mod sendable;
mod stream;
mod wire;

use std::fmt;
use std::ops::Range;
use std::time::{Duration, Instant};

pub use self::machine::Sender;
pub use self::wire::{DecodeError, SenderMessage, StandbyMessage, Timestamp};
use crate::coordinator::BeyondWalEnd;
use crate::level::Level;
use crate::lsn::Lsn;

/// How a [`Sender`] behaves.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Config {
    timeout: Option<Duration>,
    held_back_to: Option<Level>,
    allow_ahead: bool,
    asks_for_replies: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            timeout: Some(Duration::from_secs(60)),
            held_back_to: None,
            allow_ahead: false,
            asks_for_replies: true,
        }
    }
}

impl Config {
    /// `wal_sender_timeout`, by default a minute. A standby that is silent for half the timeout is
    /// pinged. After the whole timeout, the connection ends. Zero disables both.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout).filter(|timeout| !timeout.is_zero());
        self
    }

    /// Sends only what is confirmed at `level`, as [`subscribe`](crate::SyncRep::subscribe) yields
    /// it. Such a sender never votes, since it would be waiting for itself. A logical sender is
    /// [held back](Sender::new) even without this setting.
    pub fn held_back_to(mut self, level: Level) -> Self {
        self.held_back_to = Some(level);
        self
    }

    /// Lets a standby start and reply beyond the end of WAL. Its positions are clamped to the end
    /// of WAL, and count further as the WAL grows.
    ///
    /// Only for a host that is itself a standby (a cascading sender), and knows that the standby
    /// has the same history.
    pub fn allow_ahead(mut self, allow: bool) -> Self {
        self.allow_ahead = allow;
        self
    }

    /// For standbys that are known to report all that they do.
    pub(crate) fn without_asking(self) -> Self {
        Self { asks_for_replies: false, ..self }
    }
}

/// Back-pressure: whether the connection can take more output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    /// All earlier output has been handed to the network.
    Ready,
    /// Some output is still queued. No WAL is offered, but timers run.
    Blocked,
}

/// What the host must do next, before it [polls](Sender::poll) again.
///
/// The enum is exhaustive on purpose: a host cannot safely ignore an unknown step.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub enum Step {
    /// Send or skip this range of WAL, or a prefix of it. Then report the position reached, with
    /// [`Sender::sent`] or [`Sender::skipped`].
    Send(Range<Lsn>),
    /// Queue a [keepalive](SenderMessage::Keepalive), behind all earlier output.
    Keepalive {
        /// How far the sender has got. This is never below where the standby resumed.
        position: Lsn,
        /// Whether the standby should reply at once.
        reply_requested: bool,
    },
    /// Wait for the waker, a message, room to write, or this deadline if there is one.
    Sleep(Option<Instant>),
    /// A [bounded stream](Sender::start_until) is complete, and the sender is back in startup.
    EndOfStream,
    /// Close the connection, and drop the sender.
    Disconnect(Disconnect),
}

/// Why a connection must end.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Disconnect {
    /// The sender was [stopped](Sender::stop), and the standby has all that was sent.
    Stopped,
    /// The standby was silent for the whole [timeout](Config::timeout).
    TimedOut,
    /// The standby replied beyond the end of the WAL, so its log has diverged.
    BeyondWalEnd(BeyondWalEnd),
    /// The standby asked to start beyond the end of the WAL, so its log has diverged.
    #[non_exhaustive]
    StartBeyondWalEnd {
        /// Where it asked to start.
        start: Lsn,
        /// The end of the WAL then.
        wal_end: Lsn,
    },
    /// An earlier connection of this standby was beyond the end of the WAL, so the standby may hold
    /// different WAL at positions that this server has since written. The standby is refused until
    /// it has truncated its log to `fork`, or is [readmitted](crate::SyncRep::readmit).
    #[non_exhaustive]
    Diverged {
        /// The end of the WAL when the coordinator was made. The two logs diverge there or earlier.
        fork: Lsn,
    },
    /// The standby has promised this later term, so this primary is deposed. The coordinator has
    /// been closed, and the host must stop writing.
    Deposed(u64),
    /// The coordinator belongs to a failover term, and a voting standby was started without
    /// `start_from_history`. That standby may hold an earlier primary's WAL at the very positions
    /// that it would confirm.
    NoHistory,
    /// The standby's first reply was beyond this position, to which it was told to truncate.
    NotTruncated(Lsn),
}

impl fmt::Display for Disconnect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stopped => write!(f, "the server is shutting down"),
            Self::TimedOut => write!(f, "the standby did not reply in time"),
            Self::BeyondWalEnd(error) => error.fmt(f),
            Self::StartBeyondWalEnd { start, wal_end } => {
                write!(f, "the standby starts at {start}, beyond the end of WAL at {wal_end}")
            }
            Self::Diverged { fork } => write!(
                f,
                "the standby had WAL that this server never wrote: rebuild and readmit it, or cut \
                 its log back to where the two part, which is {fork} at the latest"
            ),
            Self::Deposed(term) => write!(f, "deposed: the standby has promised term {term}"),
            Self::NoHistory => write!(f, "a standby that votes in a term must give its history"),
            Self::NotTruncated(start) => {
                write!(f, "the standby has not truncated its log to {start}")
            }
        }
    }
}

impl std::error::Error for Disconnect {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::BeyondWalEnd(error) => Some(error),
            _ => None,
        }
    }
}
