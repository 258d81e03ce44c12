//! Groups a node's readers, so that they share read barriers.
//!
//! One round trip is under way at a time. Readers in a loop would settle into two groups, each waiting for
//! the other's round trip and then for its own. So readers that arrive during a round trip are held
//! briefly, and share the next one with the readers that have just been released.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use crate::cluster::engine::Request;
use crate::cluster::error::Error;
use crate::lsn::Lsn;

/// Beside a longer round trip, the time that readers take to come back does not matter.
const LONGEST_HOLD: Duration = Duration::from_millis(1);

pub(super) type Reader = oneshot::Sender<Result<Lsn, Error>>;

#[derive(Default)]
pub(super) struct Readers {
    by_barrier: BTreeMap<Request, Vec<Reader>>,
    new: Vec<Reader>,
    /// When the first of the new ones was first seen.
    since: Option<Instant>,
    /// How many new ones there were at the last look, and will be if all that were released come back.
    seen: usize,
    expected: usize,
}

impl Readers {
    pub(super) fn push(&mut self, reader: Reader) {
        self.new.push(reader);
    }

    /// Has the new readers `ask` for a barrier, unless they should wait.
    pub(super) fn advance(&mut self, now: Instant, ask: impl FnOnce() -> Request) {
        if self.new.is_empty() {
            return;
        }
        let has_grown = std::mem::replace(&mut self.seen, self.new.len()) < self.new.len();
        let is_gathering = has_grown && self.new.len() < self.expected;
        let is_early = now < *self.since.get_or_insert(now) + LONGEST_HOLD;
        if is_early && (is_gathering || !self.by_barrier.is_empty()) {
            return;
        }
        let next = Vec::with_capacity(self.new.len());
        self.by_barrier.insert(ask(), std::mem::replace(&mut self.new, next));
        (self.since, self.seen) = (None, 0);
    }

    /// When to advance again, if readers are held. `now` means once other tasks have had a turn.
    pub(super) fn due(&self, now: Instant) -> Option<Instant> {
        self.since.map(|since| if self.by_barrier.is_empty() { now } else { since + LONGEST_HOLD })
    }

    /// Does nothing if `request` is not a barrier.
    pub(super) fn release(&mut self, request: Request, outcome: Result<Lsn, &Error>) {
        let Some(readers) = self.by_barrier.remove(&request) else { return };
        (self.expected, self.seen) = (readers.len() + self.new.len(), 0);
        readers
            .into_iter()
            .for_each(|reader| drop(reader.send(outcome.map_err(Error::for_reader))));
    }
}
