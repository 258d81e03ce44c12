//! The records that wait for the log, and the committers that wait for room among them.
//!
//! This is group commit. A committer copies its record into one buffer under a mutex, which gives
//! it its position. The engine takes the whole buffer for one append and one sync.
//!
//! While the buffer is full, committers line up. The engine *invites* as many from the front as
//! there is room for, so each is woken about once, however many there are.
//!
//! # Invariants
//!
//! - A record is queued whole or not at all, and records reach the log in the order of their
//!   positions.
//! - The engine is woken when the buffer or the line stops being empty, when an invitation is given
//!   back, and when the queue closes.

use std::collections::BTreeMap;
use std::task::{Poll, Waker};

use crate::lsn::Lsn;
use crate::sync::Mutex;

#[derive(Debug)]
pub(crate) struct Queue {
    capacity: usize,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    bytes: Vec<u8>,
    end: u64,
    is_closed: bool,
    engine: Option<Waker>,
    /// By ticket: the size of each committer's record, and its waker.
    line: BTreeMap<u64, (usize, Waker)>,
    /// By ticket: the room that is kept for each committer that has been woken.
    invited: BTreeMap<u64, usize>,
    invited_bytes: usize,
    tickets: u64,
}

/// What the engine has to do for the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Demand {
    Nothing,
    Records,
    /// There are no records, and the line waits for invited committers that have yet to come.
    Latecomers,
    Closed,
}

/// One committer's place in the line, if it has had to take one. Dropping it gives that up.
pub(super) struct Turn<'a> {
    queue: &'a Queue,
    ticket: Option<u64>,
}

impl Queue {
    pub(super) fn new(end: Lsn, capacity: usize) -> Self {
        let state = Mutex::new(State { end: end.get(), ..State::default() });
        Self { capacity: capacity.max(1), state }
    }

    pub(super) fn turn(&self) -> Turn<'_> {
        Turn { queue: self, ticket: None }
    }

    /// Invites the committers that there is room for, and has `waker` woken when there is more to do.
    pub(crate) fn poll_demand(&self, waker: &Waker) -> Demand {
        let (mut state, mut invited) = (self.state.lock(), Vec::new());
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
            State { is_closed: true, .. } => Demand::Closed,
            State { ref bytes, .. } if !bytes.is_empty() => Demand::Records,
            State { ref line, .. } if !line.is_empty() => Demand::Latecomers,
            _ => Demand::Nothing,
        };
        drop(state);
        invited.into_iter().for_each(Waker::wake);
        demand
    }

    pub(crate) fn take_records(&self) -> Vec<u8> {
        let bytes = &mut self.state.lock().bytes;
        // The next batch is likely to be of this one's size.
        std::mem::replace(bytes, Vec::with_capacity(bytes.len().min(self.capacity)))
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
    /// A record's own size is left out of this. Otherwise small records could starve a large one.
    fn has_room_beside_invited(&self, capacity: usize) -> bool {
        self.bytes.len() + self.invited_bytes < capacity
    }

    /// Returns whether the ticket had one.
    fn take_invitation(&mut self, ticket: u64) -> bool {
        self.invited.remove(&ticket).inspect(|bytes| self.invited_bytes -= bytes).is_some()
    }
}

impl Turn<'_> {
    /// Queues the record and returns its end, or `None` if the queue is closed.
    pub(super) fn poll_push(&mut self, record: &[u8], waker: &Waker) -> Poll<Option<Lsn>> {
        let (mut state, capacity) = (self.queue.state.lock(), self.queue.capacity);
        if state.is_closed {
            return Poll::Ready(None);
        }
        let may_go = match self.ticket {
            None => state.line.is_empty() && state.has_room_beside_invited(capacity),
            Some(ticket) => {
                state.take_invitation(ticket);
                !state.line.contains_key(&ticket) && state.bytes.len() < capacity
            }
        };
        let (is_news, mut replaced) = (state.bytes.is_empty(), None);
        let outcome = if may_go {
            self.ticket = None;
            state.bytes.extend_from_slice(record);
            state.end += record.len() as u64;
            Poll::Ready(Some(Lsn::new(state.end)))
        } else {
            state.tickets += 1;
            let ticket = *self.ticket.get_or_insert(state.tickets);
            replaced = state.line.insert(ticket, (record.len(), waker.clone()));
            Poll::Pending
        };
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
