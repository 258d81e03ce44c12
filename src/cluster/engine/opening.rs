//! Reads what a node has stored, and finds out what it must put right before it may say anything.
//!
//! Nothing here changes the log. So a host may give up at any point, and open the node again while
//! the last call is still under way. A late swap of the state finds another value, and fails.
//!
//! # A tail that may not be on the disk
//!
//! When a sync fails, Linux marks its pages as clean. They can be read, and a later sync succeeds
//! without writing them. So whatever lies beyond the stored mark of what is synced is written
//! again. It may have been voted for, so it is copied into the state first, where a crash in the
//! middle finds it.

use std::io;
use std::ops::Range;
use std::task::{Poll, ready};
use std::time::Instant;

use super::action::{Call, Stored, Task};
use super::disk::{Disk, MOST_UNSYNCED_BYTES};
use super::outside::Outside;
use crate::cluster::error::Error;
use crate::cluster::failover::{ClusterRecord, NodeState, RecordError, next_revision};
use crate::lsn::Lsn;

/// Each try that fails means that the swap of an earlier opening has landed meanwhile.
const TRIES: u32 = 8;

#[derive(Debug)]
pub(super) struct Opening {
    name: String,
    call: Call,
    since: Instant,
    step: Step,
    /// The state's bytes, as they were loaded.
    loaded: Option<Vec<u8>>,
    tries: u32,
}

/// What the call is for. Each position, and each range's end, is that of the log's last whole record.
#[derive(Clone, Debug)]
enum Step {
    LoadState,
    LoadRecord,
    FindEnd(NodeState),
    Sync(NodeState, Lsn),
    FindStart(NodeState, Lsn),
    ReadTail(NodeState, Range<Lsn>),
    StoreState(NodeState, Lsn),
}

impl Opening {
    pub(super) fn new(name: &str, outside: &mut Outside) -> Self {
        let (call, since) = (outside.call(Task::Load(Stored::State)), outside.now);
        Self { name: name.to_owned(), call, since, step: Step::LoadState, loaded: None, tries: 1 }
    }

    pub(super) fn advance(&mut self, outside: &mut Outside) -> Poll<Result<Disk, Error>> {
        let (step, task) = match self.step.clone() {
            Step::LoadState => {
                self.loaded = ready!(outside.answer(self.call)).map_err(Error::disk)?;
                match self.loaded.as_deref().map(NodeState::decode).transpose()? {
                    None => (Step::LoadRecord, Task::Load(Stored::Record)),
                    Some(state) if state.name.eq_ignore_ascii_case(&self.name) => find_end(state),
                    Some(state) => return Poll::Ready(Err(Error::OtherNode(state.name))),
                }
            }
            Step::LoadRecord => {
                let bytes: io::Result<Option<Vec<u8>>> =
                    ready!(outside.answer_in_time(self.call, self.since));
                let bytes = bytes.map_err(RecordError::Store)?.ok_or(RecordError::Missing)?;
                find_end(NodeState::new(&self.name, &ClusterRecord::decode(&bytes)?)?)
            }
            Step::FindEnd(mut state) => {
                let end = ready!(outside.answer(self.call)).map_err(Error::disk)?;
                if end < state.synced {
                    // It has lost WAL that it may have voted for.
                    state.rebuilding_since.get_or_insert(state.promised);
                    (state.synced, state.rewriting) = (end, None);
                }
                if end > state.synced && state.rewriting.is_none() {
                    (Step::Sync(state, end), Task::Sync)
                } else {
                    self.store(state, end)
                }
            }
            Step::Sync(state, end) => {
                ready!(outside.answer::<()>(self.call)).map_err(Error::disk)?;
                (Step::FindStart(state, end), Task::FindStart)
            }
            Step::FindStart(state, end) => {
                // WAL that the host has removed was confirmed, and so synced.
                let oldest: Lsn = ready!(outside.answer(self.call)).map_err(Error::disk)?;
                // A node stops at its first failed sync, so only the last can be in doubt.
                let last_sync = Lsn::new(end.get().saturating_sub(MOST_UNSYNCED_BYTES as u64));
                match state.synced.max(oldest).max(last_sync) {
                    start if start < end => {
                        let length = (end.get() - start.get()) as usize;
                        (Step::ReadTail(state, start..end), Task::Read(start, length))
                    }
                    _ => self.store(state, end),
                }
            }
            Step::ReadTail(mut state, range) => {
                let tail = whole_tail(&range, ready!(outside.answer(self.call)))?;
                state.rewriting = Some((range.start, tail.into()));
                self.store(state, range.end)
            }
            Step::StoreState(state, end) => {
                if ready!(outside.answer(self.call)).map_err(Error::disk)? {
                    let bytes = state.encode();
                    return Poll::Ready(Ok(Disk::new(state, bytes, end)));
                }
                self.tries += 1;
                if self.tries > TRIES {
                    let error = io::Error::other("something else keeps changing the node's state");
                    return Poll::Ready(Err(Error::disk(error)));
                }
                (Step::LoadState, Task::Load(Stored::State))
            }
        };
        (self.step, self.call, self.since) = (step, outside.call(task), outside.now);
        Poll::Pending
    }

    /// It writes even if nothing has changed, so that no swap from an earlier opening can succeed.
    fn store(&mut self, mut state: NodeState, end: Lsn) -> (Step, Task) {
        state.runs.begin_another();
        state.revision = next_revision(state.revision);
        let swap =
            Task::Swap { stored: Stored::State, old: self.loaded.take(), new: state.encode() };
        (Step::StoreState(state, end), swap)
    }
}

fn find_end(state: NodeState) -> (Step, Task) {
    (Step::FindEnd(state), Task::FindEnd(Lsn::ZERO))
}

/// Without all of the tail, the node would go on from WAL that may not be on its disk.
fn whole_tail(range: &Range<Lsn>, read: io::Result<Vec<u8>>) -> Result<Vec<u8>, Error> {
    let Range { start, end } = range;
    let error = match read {
        Ok(tail) if tail.len() as u64 == end.get() - start.get() => return Ok(tail),
        Ok(_) => io::ErrorKind::UnexpectedEof.into(),
        Err(error) => error,
    };
    let message = format!(
        "the log cannot be read from {start} to {end}: {error}. If that WAL was removed, `Log::start` must say so"
    );
    Err(Error::disk(io::Error::new(error.kind(), message)))
}

#[cfg(test)]
mod tests;
