//! The records that wait for the log, and the committers that wait for room among them.
//!
//! This is group commit. A committer copies its record into the queue under a mutex, which gives it
//! its position. The engine takes all that is there as one batch.
//!
//! While the queue is full, committers line up. What the engine has taken counts until it is synced.
//! The engine *invites* as many from the front as
//! there is room for, so each is woken about once, however many there are.
//!
//! # Invariants
//!
//! - A record is queued whole or not at all, and records reach the log in the order of their
//!   positions.
//! - The engine is woken when the queue or the line stops being empty, when a piece is full, when an
//!   invitation is given back, and when the queue closes.

use std::collections::BTreeMap;
use std::task::{Poll, Waker};

use crate::cluster::config::Config;
use crate::cluster::log::{LENGTH_BYTES, LengthPrefix};
use crate::cluster::protocol::OpenPiece;
use crate::lsn::Lsn;
use crate::sync::Mutex;

#[derive(Debug)]
pub(crate) struct Queue {
    capacity: usize,
    piece_bytes: usize,
    is_length_prefixed: bool,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// All but the last are full.
    pieces: Vec<OpenPiece>,
    size: Size,
    /// The next batch is likely to have as many bytes as the last.
    usual_bytes: usize,
    end: u64,
    durable_end: u64,
    is_closed: bool,
    engine: Option<Waker>,
    /// By ticket: the size of each committer's record, and its waker.
    line: BTreeMap<u64, (usize, Waker)>,
    /// By ticket: the room that is kept for each committer that has been woken.
    invited: BTreeMap<u64, usize>,
    invited_bytes: usize,
    tickets: u64,
}

/// How much a batch has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Size {
    pub(crate) bytes: usize,
    /// Each call that queues records is one.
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
            capacity: config.queue_bytes.max(1),
            piece_bytes: config.send_bytes,
            is_length_prefixed: config.is_length_prefixed,
            state: Mutex::new(State { end: end.get(), durable_end: end.get(), ..State::default() }),
        }
    }

    pub(super) fn turn(&self) -> Turn<'_> {
        Turn { queue: self, ticket: None }
    }

    /// Invites the committers that there is room for, and has `waker` woken when there is more to do.
    pub(crate) fn poll_demand(&self, durable_end: Lsn, waker: &Waker) -> Demand {
        let (mut state, mut invited) = (self.state.lock(), Vec::new());
        if state.is_closed {
            return Demand::Closed;
        }
        state.durable_end = durable_end.get();
        if state.engine.as_ref().is_none_or(|engine| !engine.will_wake(waker)) {
            state.engine = Some(waker.clone());
        }
        while state.has_room_beside_invited(self.capacity) {
            let Some((ticket, (bytes, waker))) = state.line.pop_first() else { break };
            state.invited.insert(ticket, bytes);
            state.invited_bytes += bytes;
            invited.push(waker);
        }
        let demand = match *state {
            State { size: size @ Size { bytes: 1.., .. }, .. } => Demand::Records(size),
            State { ref line, .. } if !line.is_empty() && state.unsynced() == 0 => {
                Demand::Latecomers
            }
            _ => Demand::Nothing,
        };
        drop(state);
        invited.into_iter().for_each(Waker::wake);
        demand
    }

    pub(crate) fn take_batch(&self) -> (Vec<OpenPiece>, Size) {
        let state = &mut *self.state.lock();
        state.usual_bytes = state.size.bytes;
        (std::mem::take(&mut state.pieces), std::mem::take(&mut state.size))
    }

    /// How many bytes of the log these records take, unless one is too long for its prefix.
    pub(super) fn bytes_of(&self, records: &[impl AsRef<[u8]>]) -> Option<usize> {
        let with_prefix = |length: usize| u32::try_from(length).ok().map(|_| LENGTH_BYTES + length);
        let lengths = records.iter().map(|record| record.as_ref().len());
        if self.is_length_prefixed { lengths.map(with_prefix).sum() } else { Some(lengths.sum()) }
    }

    /// Stops keeping room for invited committers. One whose future is not being polled would
    /// otherwise hold up the whole line.
    pub(crate) fn withdraw_invitations(&self) {
        let mut state = self.state.lock();
        (state.invited, state.invited_bytes) = (BTreeMap::new(), 0);
    }

    pub(super) fn close(&self) {
        let closed = State { is_closed: true, ..State::default() };
        let State { line, engine, .. } = std::mem::replace(&mut *self.state.lock(), closed);
        line.into_values().map(|(_, waker)| waker).chain(engine).for_each(Waker::wake);
    }
}

impl State {
    fn unsynced(&self) -> usize {
        (self.end - self.durable_end) as usize
    }

    /// A record's own size is left out of this. Otherwise small records could starve a large one.
    fn has_room_beside_invited(&self, capacity: usize) -> bool {
        self.unsynced() + self.invited_bytes < capacity
    }

    fn push(&mut self, mut wal: &[u8], piece_bytes: usize) {
        (self.end, self.size.bytes) = (self.end + wal.len() as u64, self.size.bytes + wal.len());
        loop {
            wal = self.pieces.last_mut().map_or(wal, |last| last.fill(wal, piece_bytes));
            if wal.is_empty() {
                return;
            }
            let expected = self.usual_bytes.saturating_sub(self.size.bytes) + wal.len();
            self.pieces.push(OpenPiece::with_capacity(expected.min(piece_bytes)));
        }
    }

    /// Returns whether the ticket had one.
    fn take_invitation(&mut self, ticket: u64) -> bool {
        self.invited.remove(&ticket).inspect(|bytes| self.invited_bytes -= bytes).is_some()
    }
}

impl Turn<'_> {
    /// Queues the records, which take `bytes` of the log. Returns their end, or `None` if the queue
    /// is closed.
    pub(super) fn poll_push(
        &mut self,
        records: &[impl AsRef<[u8]>],
        bytes: usize,
        waker: &Waker,
    ) -> Poll<Option<Lsn>> {
        let Queue { capacity, piece_bytes, is_length_prefixed, ref state } = *self.queue;
        let mut state = state.lock();
        if state.is_closed {
            return Poll::Ready(None);
        }
        let may_go = match self.ticket {
            None => state.line.is_empty() && state.has_room_beside_invited(capacity),
            Some(ticket) => {
                state.take_invitation(ticket);
                !state.line.contains_key(&ticket) && state.unsynced() < capacity
            }
        };
        let (before, mut replaced) = (state.size.bytes, None);
        let outcome = if may_go {
            self.ticket = None;
            for record in records.iter().map(AsRef::as_ref) {
                if is_length_prefixed {
                    let prefix: LengthPrefix = (record.len() as u32).to_be_bytes();
                    state.push(&prefix, piece_bytes);
                }
                state.push(record, piece_bytes);
            }
            state.size.commits += usize::from(bytes > 0);
            Poll::Ready(Some(Lsn::new(state.end)))
        } else {
            state.tickets += 1;
            let ticket = *self.ticket.get_or_insert(state.tickets);
            replaced = state.line.insert(ticket, (bytes, waker.clone()));
            Poll::Pending
        };
        let is_news = before == 0 || (before < piece_bytes && state.size.bytes >= piece_bytes);
        let engine = state.engine.take_if(|_| is_news);
        drop((state, replaced));
        engine.into_iter().for_each(Waker::wake);
        outcome
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let Some(ticket) = self.ticket else { return };
        let mut state = self.queue.state.lock();
        let (in_line, was_invited) = (state.line.remove(&ticket), state.take_invitation(ticket));
        let engine = state.engine.take_if(|_| was_invited);
        drop((state, in_line));
        engine.into_iter().for_each(Waker::wake);
    }
}
