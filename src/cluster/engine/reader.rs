//! Reads the log for one peer or for the state machine, a message at a time. A slow peer so costs a
//! bounded amount of memory.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::task::{Poll, ready};
use std::time::Instant;

use super::action::{Call, Link, Task};
use super::disk::Disk;
use super::outside::Outside;
use crate::cluster::error::Error;
use crate::cluster::protocol::{Message, NO_TIME};
use crate::lsn::Lsn;
use crate::sender::SenderMessage;

/// One read from the start of a range of WAL, of at most one message's worth.
#[derive(Debug)]
pub(super) struct Read {
    unsent: Range<Lsn>,
    pub(super) since: Instant,
    /// `None` while it waits for a truncation.
    call: Option<Call>,
    generation: u64,
}

impl Read {
    /// `generation` is that of the log in which the peer was promised this WAL.
    pub(super) fn new(outside: &Outside, unsent: Range<Lsn>, generation: u64) -> Self {
        Self { unsent, since: outside.now, call: None, generation }
    }

    pub(super) fn poll(
        &mut self,
        outside: &mut Outside,
        disk: &Disk,
    ) -> Poll<Result<Vec<u8>, Error>> {
        // The peer would otherwise get a later term's bytes as those of the term that it asked for.
        if self.generation != disk.generation() {
            return Poll::Ready(Err(Error::LogChanged));
        }
        let Range { start, end } = self.unsent;
        if start < disk.start() {
            return Poll::Ready(Err(Error::Trimmed { needed: start, start: disk.start() }));
        }
        if end > disk.held_end() {
            return Poll::Ready(Err(Error::LogChanged));
        }
        debug_assert!(start < end);
        let length = (end.get() - start.get()).min(outside.config.send_bytes as u64) as usize;
        if self.call.is_none() && disk.may_read() {
            self.call = Some(outside.call(Task::Read(start, length)));
        }
        let Some(call) = self.call else {
            outside.check_timeout(self.since).map_err(Error::Read)?;
            return Poll::Pending;
        };
        let bytes: io::Result<Vec<u8>> = ready!(outside.answer_in_time(call, self.since));
        let whole = |bytes: Vec<u8>| {
            Some(bytes).filter(|it| it.len() == length).ok_or(ErrorKind::UnexpectedEof.into())
        };
        Poll::Ready(bytes.and_then(whole).map_err(Error::Read))
    }

    /// Sends the WAL once it has been read, and returns where that message ends.
    pub(super) fn poll_send(
        &mut self,
        outside: &mut Outside,
        disk: &Disk,
        link: Link,
    ) -> Poll<Result<Lsn, Error>> {
        let (data, Range { start, end: wal_end }) =
            (ready!(self.poll(outside, disk))?, self.unsent.clone());
        let wal = SenderMessage::Wal { start, wal_end, time: NO_TIME, data: &data };
        outside.links.send(link, &Message::Sender(wal));
        Poll::Ready(Ok(Lsn::new(start.get() + data.len() as u64)))
    }

    pub(super) fn abandon(&self, outside: &mut Outside) {
        self.call.into_iter().for_each(|call| outside.abandon(call));
    }
}
