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
//!
//! # Damage
//!
//! A log that reports damage, or is shorter than that mark, makes the node rebuild (rule 12). If
//! its end can still be found, the damage is then dealt with as if a read had met it.

use std::io;
use std::ops::Range;
use std::task::{Poll, ready};
use std::time::Instant;

use super::action::{Call, Stored, Task};
use super::disk::{Disk, MOST_UNSYNCED_BYTES};
use super::machine::Unopened;
use super::outside::Outside;
use crate::cluster::damage::Damage;
use crate::cluster::error::Error;
use crate::cluster::failover::{ClusterRecord, NodeState, RecordError, Term, next_revision};
use crate::lsn::Lsn;

/// Each try that fails means that the swap of an earlier opening has landed meanwhile.
const TRIES: u32 = 8;

#[derive(Debug)]
pub(super) struct Opening {
    name: String,
    pub(super) machine: Option<Unopened>,
    /// Where the log starts, once that is known.
    start: Lsn,
    /// What the node must repair, or report, once it has opened.
    damage: Option<Damage>,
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
    FindStart(NodeState),
    FindEnd(NodeState),
    FindEndBeyondDamage(NodeState, Damage),
    Sync(NodeState, Lsn),
    ReadTail(NodeState, Range<Lsn>),
    StoreState(NodeState, Lsn),
}

impl Opening {
    pub(super) fn new(name: &str, machine: Option<Unopened>, outside: &mut Outside) -> Self {
        Self {
            name: name.to_owned(),
            machine,
            start: Lsn::ZERO,
            damage: None,
            call: outside.call(Task::Load(Stored::State)),
            since: outside.now,
            step: Step::LoadState,
            loaded: None,
            tries: 1,
        }
    }

    pub(super) fn advance(&mut self, outside: &mut Outside) -> Poll<Result<Disk, Error>> {
        let (step, task) = match self.step.clone() {
            Step::LoadState => {
                self.loaded = ready!(outside.answer(self.call)).map_err(Error::disk)?;
                match self.loaded.as_deref().map(NodeState::decode).transpose()? {
                    None => (Step::LoadRecord, Task::Load(Stored::Record)),
                    Some(state) if state.name.eq_ignore_ascii_case(&self.name) => {
                        (Step::FindStart(state), Task::FindStart)
                    }
                    Some(state) => return Poll::Ready(Err(Error::OtherNode(state.name))),
                }
            }
            Step::LoadRecord => {
                let bytes: io::Result<Option<Vec<u8>>> =
                    ready!(outside.answer_in_time(self.call, self.since));
                let bytes = bytes.map_err(RecordError::Store)?.ok_or(RecordError::Missing)?;
                let state = NodeState::new(&self.name, &ClusterRecord::decode(&bytes)?)?;
                (Step::FindStart(state), Task::FindStart)
            }
            // Version 1 has no way to ask for a base.
            Step::FindStart(state) if self.machine.is_some() && state.identity.is_none() => {
                return Poll::Ready(Err(Error::NotUpgraded));
            }
            Step::FindStart(state) => {
                self.start = ready!(outside.answer(self.call)).map_err(Error::disk)?;
                match state.cut {
                    Some(cut) if cut.is_total => {
                        self.start = cut.end;
                        self.store(state, cut.end)
                    }
                    _ => (Step::FindEnd(state), Task::FindEnd(Lsn::ZERO)),
                }
            }
            Step::FindEnd(mut state) => match (ready!(self.answer(outside))?, state.cut) {
                (found, Some(cut)) => {
                    self.damage = found.clone().err();
                    let end = found.unwrap_or_else(|damage| damage.intact_end()).min(cut.end);
                    state.cut_at(end, cut.held_end);
                    self.store(state, end)
                }
                (Ok(end), None) => self.go_on(state, end)?,
                (Err(damage), None) => match state.rewriting.clone() {
                    // The state has a copy of all that is damaged.
                    Some((start, _)) if start <= damage.intact_end() => self.store(state, start),
                    _ => {
                        let known = state.synced.max(self.applied(&state));
                        (Step::FindEndBeyondDamage(state, damage), Task::FindEnd(known))
                    }
                },
            },
            Step::FindEndBeyondDamage(mut state, damage) => {
                let (applied, end) = (self.applied(&state), ready!(self.answer(outside))?.ok());
                match end.filter(|&end| end >= state.synced.max(applied)) {
                    // The state machine has all that the log had there.
                    Some(end) if damage.intact_end() < applied => {
                        self.start = applied;
                        self.go_on(state, end)?
                    }
                    Some(end) => {
                        state.note_damage(end, true);
                        self.damage = Some(damage);
                        self.go_on(state, end)?
                    }
                    None => {
                        let intact_end = self.damage.insert(damage).intact_end();
                        self.store_damaged(state, intact_end, None)
                    }
                }
            }
            Step::Sync(state, end) => {
                ready!(outside.answer::<()>(self.call)).map_err(Error::disk)?;
                // A node stops at its first failed sync, so only the last can be in doubt.
                let last_sync = Lsn::new(end.get().saturating_sub(MOST_UNSYNCED_BYTES as u64));
                // WAL that has been removed was confirmed, and so synced.
                match state.synced.max(self.start).max(last_sync) {
                    start if start < end => {
                        let length = (end.get() - start.get()) as usize;
                        (Step::ReadTail(state, start..end), Task::Read(start, length))
                    }
                    _ => self.store(state, end),
                }
            }
            Step::ReadTail(mut state, range) => {
                let read = ready!(outside.answer(self.call));
                if let Some((_, damage)) = outside.damage.pop() {
                    self.store_damaged(state, damage.intact_end(), Some(range.end))
                } else {
                    let tail = whole_tail(&range, read)?;
                    state.rewriting = Some((range.start, tail.into()));
                    self.store(state, range.end)
                }
            }
            Step::StoreState(state, end) => {
                if ready!(outside.answer(self.call)).map_err(Error::disk)? {
                    let bytes = state.encode();
                    outside.damage.extend(self.damage.take().map(|damage| (Lsn::MAX, damage)));
                    return Poll::Ready(Ok(Disk::new(state, bytes, self.start.min(end)..end)));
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

    /// The end of the log, or else its damage.
    fn answer(&self, outside: &mut Outside) -> Poll<Result<Result<Lsn, Damage>, Error>> {
        outside.answer(self.call).map(|answer| match answer {
            Ok(end) => Ok(Ok(end)),
            Err(error) => Damage::of(&error).cloned().map(Err).ok_or(Error::disk(error)),
        })
    }

    fn applied(&self, state: &NodeState) -> Lsn {
        self.machine.map_or(Lsn::ZERO, |machine| machine.position(state))
    }

    /// For a log that reports no damage up to `end`.
    fn go_on(&mut self, state: NodeState, end: Lsn) -> Result<(Step, Task), Error> {
        Ok(if state.seen.term == Term::FIRST && self.applied(&state) > end {
            // Its first primary would seed it with nothing.
            return Err(Error::Config(
                "the cluster is new, but the state machine has applied records",
            ));
        } else if end < state.synced {
            self.store_damaged(state, end, None)
        } else if end > state.synced && state.rewriting.is_none() {
            (Step::Sync(state, end), Task::Sync)
        } else {
            self.store(state, end)
        })
    }

    /// The log has lost WAL that it may have voted for. It had reached `end`, if that is known.
    fn store_damaged(
        &mut self,
        mut state: NodeState,
        intact_end: Lsn,
        end: Option<Lsn>,
    ) -> (Step, Task) {
        state.note_damage(end.unwrap_or(state.synced).max(intact_end), end.is_some());
        state.cut_at(intact_end, intact_end);
        self.store(state, intact_end)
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
