//! The records that wait for the log, and the committers that wait for room among them.
//!
//! This is group commit. A committer copies its record into the queue, which gives it its position. The
//! engine takes all that is there as one batch. A batch counts as queued until it is synced.
//!
//! While the queue is full, committers line up. The engine *invites* as many from the front as there
//! is room for, so each is woken about once, however many there are.
//!
//! # Invariants
//!
//! - A record is queued whole or not at all, and records reach the log in the order of their
//!   positions.
//! - The engine is woken when the queue stops being empty, when it has a whole message, when a
//!   committer lines up or gives an invitation back, and when it closes. Each of those takes the
//!   line's mutex afterwards, and the engine looks at the queue under it.

use std::collections::BTreeMap;
use std::task::{Poll, Waker};

use super::lanes::{Batch, Lanes, Pushed};
use crate::cluster::config::Config;
use crate::lsn::Lsn;
use crate::sync::{AtomicU64, Mutex, Ordering};

#[derive(Debug)]
pub(crate) struct Queue {
    capacity: u64,
    message_bytes: u64,
    lanes: Lanes,
    /// A record that starts before this need not look at the line. Relaxed: it is written under the
    /// line's mutex, and an older value lets a record in only as it would have then.
    free_until: AtomicU64,
    line: Mutex<Line>,
}

#[derive(Debug, Default)]
struct Line {
    durable_end: u64,
    is_paused: bool,
    is_closed: bool,
    engine: Option<Waker>,
    /// By ticket: the size of each committer's record, and its waker.
    waiting: BTreeMap<u64, (usize, Waker)>,
    /// By ticket: the room that is kept for each committer that has been woken.
    invited: BTreeMap<u64, usize>,
    invited_bytes: u64,
    tickets: u64,
}

/// How much a batch has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Size {
    pub(crate) bytes: usize,
    /// Each call that queues records counts as one commit.
    pub(crate) commits: usize,
}

/// What the engine has to do for the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Demand {
    Nothing,
    Records(Size),
    /// All is synced, and the line waits for invited committers that have yet to come.
    Latecomers,
    Closed,
}

/// One committer's place in the line, if it has had to take one. Dropping it gives that up.
pub(super) struct Turn<'a> {
    queue: &'a Queue,
    ticket: Option<u64>,
}

impl Queue {
    pub(super) fn new(end: Lsn, config: &Config) -> Self {
        Self {
            capacity: config.queue_bytes.max(1) as u64,
            message_bytes: config.send_bytes as u64,
            lanes: Lanes::new(end.get(), config.is_length_prefixed),
            free_until: AtomicU64::new(0),
            line: Mutex::new(Line { durable_end: end.get(), ..Line::default() }),
        }
    }

    #[inline]
    pub(super) fn turn(&self) -> Turn<'_> {
        Turn { queue: self, ticket: None }
    }

    /// The end of the room that is not reserved for invited committers. A record need only start before it:
    /// otherwise small records could starve a large one.
    fn end_of_room(&self, line: &Line) -> u64 {
        line.durable_end.saturating_add(self.capacity).saturating_sub(line.invited_bytes)
    }

    /// Invites the committers that there is room for, and has `waker` woken when there is more to do.
    /// The engine has taken the records up to `taken`, and synced them up to `durable_end`.
    pub(crate) fn poll_demand(&self, taken: Lsn, durable_end: Lsn, waker: &Waker) -> Demand {
        let (mut line, mut invited) = (self.line.lock(), Vec::new());
        if line.is_closed {
            return Demand::Closed;
        }
        if line.engine.as_ref().is_none_or(|engine| !engine.will_wake(waker)) {
            line.engine = Some(waker.clone());
        }
        let end = self.lanes.end();
        line.durable_end = durable_end.get();
        while end < self.end_of_room(&line) && !line.is_paused {
            let Some((ticket, (bytes, waker))) = line.waiting.pop_first() else { break };
            line.invited.insert(ticket, bytes);
            line.invited_bytes += bytes as u64;
            invited.push(waker);
        }
        let free_until = if line.waiting.is_empty() { self.end_of_room(&line) } else { 0 };
        if self.free_until.load(Ordering::Relaxed) != free_until {
            self.free_until.store(free_until, Ordering::Relaxed);
        }
        let demand = match (end - taken.get()) as usize {
            0 if end == line.durable_end && !line.waiting.is_empty() && !line.is_paused => {
                Demand::Latecomers
            }
            0 => Demand::Nothing,
            bytes => Demand::Records(Size { bytes, commits: self.lanes.commits() }),
        };
        drop(line);
        invited.into_iter().for_each(Waker::wake);
        demand
    }

    /// Returns how many calls have queued the batch. Once the queue is closed, there is none.
    pub(crate) fn take(&self, batch: &mut Batch) -> Option<usize> {
        self.lanes.take(batch)
    }

    /// Stops keeping room for invited committers. One whose future is not being polled would
    /// otherwise hold up the whole line.
    pub(crate) fn withdraw_invitations(&self) {
        let mut line = self.line.lock();
        (line.invited, line.invited_bytes) = (BTreeMap::new(), 0);
    }

    /// While the queue is paused, committers line up as if it were full. If the term then ends, their
    /// records are in no log. Returns the end of the records that have got in.
    pub(crate) fn set_paused(&self, is_paused: bool) -> Lsn {
        self.line.lock().is_paused = is_paused;
        self.lanes.set_paused(is_paused);
        Lsn::new(self.lanes.end())
    }

    pub(super) fn close(&self) {
        self.lanes.close();
        let closed = Line { is_closed: true, ..Line::default() };
        let Line { waiting, engine, .. } = std::mem::replace(&mut *self.line.lock(), closed);
        waiting.into_values().map(|(_, waker)| waker).chain(engine).for_each(Waker::wake);
    }

    fn wake_engine(&self) {
        let engine = self.line.lock().engine.take();
        engine.into_iter().for_each(Waker::wake);
    }
}

impl Line {
    /// Returns whether the ticket had an invitation.
    fn take_invitation(&mut self, ticket: u64) -> bool {
        self.invited.remove(&ticket).inspect(|&bytes| self.invited_bytes -= bytes as u64).is_some()
    }
}

impl Turn<'_> {
    /// Queues the records and returns their end, or `None` if they are refused.
    pub(super) fn poll_push(&mut self, records: &[&[u8]], waker: &Waker) -> Poll<Option<Lsn>> {
        let Queue { lanes, free_until, message_bytes, .. } = self.queue;
        let Some(bytes) = lanes.bytes_of(records) else { return Poll::Ready(None) };
        let free_until = if self.ticket.is_none() { free_until.load(Ordering::Relaxed) } else { 0 };
        let pushed = match lanes.push(records, bytes, free_until) {
            Pushed::NoRoom => self.push_in_turn(records, bytes, waker),
            pushed => pushed,
        };
        match pushed {
            Pushed::At(span, batch_start) => {
                if span.contains(&batch_start) || span.contains(&(batch_start + message_bytes - 1))
                {
                    self.queue.wake_engine();
                }
                Poll::Ready(Some(Lsn::new(span.end)))
            }
            Pushed::NoRoom => {
                self.queue.wake_engine();
                Poll::Pending
            }
            Pushed::Closed => Poll::Ready(None),
        }
    }

    /// Lines up if there is no room.
    fn push_in_turn(&mut self, records: &[&[u8]], bytes: usize, waker: &Waker) -> Pushed {
        let (queue, mut line) = (self.queue, self.queue.line.lock());
        let limit = match self.ticket {
            None if line.waiting.is_empty() => queue.end_of_room(&line),
            Some(ticket) if !line.waiting.contains_key(&ticket) => {
                line.take_invitation(ticket);
                line.durable_end.saturating_add(queue.capacity)
            }
            _ => 0,
        };
        let pushed = queue.lanes.push(records, bytes, limit);
        if !matches!(pushed, Pushed::NoRoom) {
            self.ticket = None;
            return pushed;
        }
        queue.free_until.store(0, Ordering::Relaxed);
        line.tickets += 1;
        let ticket = *self.ticket.get_or_insert(line.tickets);
        let replaced = line.waiting.insert(ticket, (bytes, waker.clone()));
        drop((line, replaced));
        pushed
    }
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        let Some(ticket) = self.ticket else { return };
        let mut line = self.queue.line.lock();
        let (waiting, was_invited) = (line.waiting.remove(&ticket), line.take_invitation(ticket));
        let engine = line.engine.take_if(|_| was_invited);
        drop((line, waiting));
        engine.into_iter().for_each(Waker::wake);
    }
}
