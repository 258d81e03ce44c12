//! The standby's end: it appends all that has arrived, syncs once, and replies.

use std::net::TcpStream;
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, io};

use super::connection::SEND_BYTES;
use super::frames::{self, Input, Message};
use super::{Config, Error, Wal};
use crate::level::Positions;
use crate::limits;
use crate::lsn::Lsn;
use crate::sender::{SenderMessage, StandbyMessage};
use crate::walsnd::RegisterError;

/// The size of the read buffer, and so about how much is synced at once during catch-up.
const INPUT_BYTES: usize = 8 * SEND_BYTES;
/// How much of the end of its log a standby shows, for the server to compare with its own.
const TAIL_BYTES: u64 = 4096;

/// A standby: keeps a [`Wal`] in step with a [`WalServer`](super::WalServer)'s.
pub struct WalReceiver<W> {
    name: String,
    wal: W,
    config: Config,
    /// A failed sync is never retried: a retry could report success although the bytes are lost.
    has_failed: bool,
}

/// Where the log stands during one connection.
struct Progress {
    written: Lsn,
    flushed: Lsn,
    applied: Lsn,
}

impl<W: Wal> WalReceiver<W> {
    /// A standby that votes as `name`. This does no I/O.
    pub fn new(name: impl Into<String>, wal: W, config: Config) -> Self {
        Self { name: name.into(), wal, config, has_failed: false }
    }

    /// Follows the server at the other end of `socket`, from where the WAL ends, until that server
    /// shuts down. To stop following sooner, call `shutdown` on a clone of the socket.
    ///
    /// # Errors
    ///
    /// If the connection fails or is refused: call this again with a new socket. Once an append or
    /// a sync has failed, every later call gives [`Error::Closed`].
    pub fn follow(&mut self, socket: TcpStream) -> Result<(), Error> {
        // Both ends hear from each other well within the timeout, even if the WAL is idle.
        let interval = self.config.timeout.map(|it| (it / 3).max(Duration::from_millis(1)));
        frames::prepare(&socket, &self.config, interval)?;
        let (mut input, mut scratch) = (Input::new(INPUT_BYTES), Vec::new());
        let mut at = self.greet(&socket)?;
        let mut reply = |at: &Progress, reply_requested| {
            let (positions, time) =
                (Positions::new(at.written, at.flushed, at.applied), SystemTime::now().into());
            let reply = StandbyMessage::Reply { positions, time, reply_requested };
            Message::Standby(reply).send(&socket, &mut scratch).map(|()| Instant::now())
        };

        let (mut heard, mut replied) = (Instant::now(), Instant::now());
        loop {
            let is_silent = !input.fill(&socket)?;
            if is_silent && self.config.timeout.is_some_and(|timeout| heard.elapsed() >= timeout) {
                return Err(frames::timed_out());
            }
            let mut owes_reply = is_silent || interval.is_some_and(|it| replied.elapsed() >= it);
            while let Some(message) = input.next()? {
                match message {
                    Message::Sender(SenderMessage::Wal { start, data, .. })
                        if start == at.written =>
                    {
                        self.change(|wal| wal.append(data))?;
                        at.written = Lsn::new(start.get() + data.len() as u64);
                    }
                    Message::Sender(SenderMessage::Keepalive { reply_requested, .. }) => {
                        owes_reply |= reply_requested;
                    }
                    Message::Done => return Ok(()),
                    Message::Refused(why) => return Err(Error::Refused(why.to_owned())),
                    _ => return Err(frames::unexpected()),
                }
            }
            if at.flushed < at.written {
                // Reply before the sync, so that commits at the write level do not wait for it.
                reply(&at, false)?;
                self.change(W::sync)?;
                at.flushed = at.written;
                (replied, owes_reply) = (reply(&at, false)?, false);
            }
            // The server keeps requesting replies while apply trails, so this is retried.
            if at.applied < at.flushed {
                owes_reply |= self.apply(&mut at)?;
            }
            if owes_reply {
                replied = reply(&at, is_silent)?;
            }
            if !is_silent {
                heard = Instant::now();
            }
        }
    }

    /// Syncs and applies what is there already, and tells the server where that ends.
    fn greet(&mut self, socket: &TcpStream) -> Result<Progress, Error> {
        if self.name.len() > limits::NAME_BYTES {
            return Err(Error::Register(RegisterError::NameTooLong { bytes: self.name.len() }));
        }
        self.change(W::sync)?;
        let span = self.wal.span().map_err(Error::Wal)?;
        let (end, kept) = (span.end, span.end.bytes_since(span.start).unwrap_or(0));
        let mut tail = vec![0; kept.min(TAIL_BYTES) as usize];
        if !tail.is_empty() {
            self.wal
                .read(Lsn::new(end.get() - tail.len() as u64), &mut tail)
                .map_err(Error::Wal)?;
        }
        let mut at = Progress { written: end, flushed: end, applied: Lsn::ZERO };
        self.apply(&mut at)?;
        Message::Hello { name: &self.name, end, tail: &tail }.send(socket, &mut Vec::new())?;
        Ok(at)
    }

    /// Returns whether more has been applied than before.
    fn apply(&self, at: &mut Progress) -> Result<bool, Error> {
        let applied = self.wal.apply(at.flushed).map_err(Error::Wal)?.min(at.flushed);
        Ok(std::mem::replace(&mut at.applied, applied) < applied)
    }

    /// Makes a change to the WAL, unless an earlier one failed or panicked.
    fn change(&mut self, change: impl FnOnce(&W) -> io::Result<()>) -> Result<(), Error> {
        if std::mem::replace(&mut self.has_failed, true) {
            return Err(Error::Closed);
        }
        change(&self.wal).map_err(Error::Wal)?;
        self.has_failed = false;
        Ok(())
    }
}

impl<W> fmt::Debug for WalReceiver<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WalReceiver").field("name", &self.name).finish_non_exhaustive()
    }
}
