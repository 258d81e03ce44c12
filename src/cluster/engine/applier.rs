//! Keeps the host's state machine in step with the confirmed log: loads its base, and feeds it WAL.
//!
//! # Invariants
//!
//! - It is fed only confirmed bytes, in order, and has one call at a time.
//! - A base is loaded only once the stored state names it. So after a crash in the middle, it is
//!   loaded again, and a machine that is half loaded is never used.

use std::io::{self, ErrorKind};
use std::task::{Poll, ready};
use std::time::Instant;

use super::action::{Call, MachineTask};
use super::disk::Disk;
use super::outside::Outside;
use super::reader::Read;
use crate::cluster::damage::Damage;
use crate::cluster::error::Error;
use crate::cluster::failover::Base;
use crate::cluster::shared_bytes::SharedBytes;
use crate::lsn::Lsn;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Condition {
    /// It holds the log up to what is applied.
    Whole,
    /// It will, once it has loaded the base that the node's state names.
    Unloaded,
    /// Only a base from a peer can bring it back. This says why.
    Lost(String),
}

#[derive(Debug)]
pub(super) struct Applier {
    pub(super) condition: Condition,
    /// It has been given the WAL up to here, which may be inside a record.
    fed: Lsn,
    /// Of the log that those bytes came from.
    generation: u64,
    /// Whether the machine is still empty, and the log had all that it needs when the node opened.
    may_replay_from_zero: bool,
    step: Option<Step>,
}

#[derive(Debug)]
enum Step {
    Loading(Call, Base),
    Reading(Read),
    /// Up to this position, since then.
    Applying(Call, Lsn, Instant),
}

impl Applier {
    pub(super) fn new(condition: Condition, applied: Lsn, is_empty: bool, disk: &Disk) -> Self {
        let may_replay_from_zero =
            is_empty && disk.start() == Lsn::ZERO && disk.state().cut.is_none();
        Self {
            condition,
            fed: applied,
            generation: disk.generation(),
            may_replay_from_zero,
            step: None,
        }
    }

    /// How far the call that is under way may take the machine.
    pub(super) fn applying(&self) -> Option<Lsn> {
        match (&self.step, &self.condition) {
            (Some(Step::Applying(_, end, _)), Condition::Whole) => Some(*end),
            _ => None,
        }
    }

    pub(super) fn applying_since(&self) -> Option<Instant> {
        if let Some(Step::Applying(.., since)) = self.step { Some(since) } else { None }
    }

    /// Replays the whole log in place of a damaged base, if possible. Returns whether it will.
    pub(super) fn replay_from_zero(&mut self) -> bool {
        let may = std::mem::take(&mut self.may_replay_from_zero);
        if may {
            (self.condition, self.fed) = (Condition::Whole, Lsn::ZERO);
        }
        may
    }

    pub(super) fn fed(&self) -> Lsn {
        self.fed
    }

    /// The node's state now names a base from a peer.
    pub(super) fn start_over(&mut self, position: Lsn) {
        (self.condition, self.fed, self.may_replay_from_zero) =
            (Condition::Unloaded, position, false);
    }

    /// Is ready only with a failure: damage to the base, or an error that must stop the node.
    pub(super) fn advance(
        &mut self,
        outside: &mut Outside,
        disk: &mut Disk,
        confirmed: Lsn,
        applied: &mut Lsn,
    ) -> Poll<Result<Damage, Error>> {
        loop {
            self.step = match (&mut self.step, &self.condition) {
                (None, _) => Some(ready!(self.begin(outside, disk, confirmed, *applied))),
                (Some(Step::Loading(call, base)), _) => {
                    let (outcome, base) = (ready!(outside.answer::<()>(*call)), *base);
                    self.step = None;
                    match outcome {
                        _ if disk.state().base != Some(base) => {}
                        Ok(()) => self.condition = Condition::Whole,
                        Err(error) => {
                            return Poll::Ready(
                                Damage::of(&error).cloned().ok_or(Error::machine(error)),
                            );
                        }
                    }
                    None
                }
                (Some(Step::Reading(read)), _) => match ready!(read.poll(outside, disk)) {
                    Ok(wal) => Some(self.feed(outside, wal.into())),
                    Err(Error::Read(error)) if error.kind() == ErrorKind::TimedOut => None,
                    Err(Error::LogChanged) => {
                        read.abandon(outside);
                        None
                    }
                    Err(error) => return Poll::Ready(Err(Error::disk(io::Error::other(error)))),
                },
                (Some(Step::Applying(call, end, _)), condition) => {
                    let record_end = ready!(outside.answer(*call)).map_err(Error::machine)?;
                    if *condition == Condition::Whole {
                        (*applied, self.fed) = (record_end, *end);
                    }
                    None
                }
            };
        }
    }

    fn begin(
        &mut self,
        outside: &mut Outside,
        disk: &mut Disk,
        confirmed: Lsn,
        applied: Lsn,
    ) -> Poll<Step> {
        // After an accepted loss, a record that was only begun may have given way to another.
        if std::mem::replace(&mut self.generation, disk.generation()) != disk.generation() {
            self.fed = applied;
        }
        match (&self.condition, disk.state().base) {
            (Condition::Unloaded, Some(base)) if disk.stored().base == Some(base) => {
                let Base { id, position, bytes } = base;
                let check_first = self.may_replay_from_zero;
                let call = outside.call(MachineTask::Load { id, position, bytes, check_first });
                Poll::Ready(Step::Loading(call, base))
            }
            (Condition::Whole, _) if self.fed < confirmed => {
                let unfed = self.fed..confirmed;
                Poll::Ready(match disk.recent.take(unfed.clone()) {
                    Some(wal) => self.feed(outside, wal),
                    None => Step::Reading(Read::new(outside, unfed, self.generation)),
                })
            }
            _ => Poll::Pending,
        }
    }

    fn feed(&self, outside: &mut Outside, wal: SharedBytes) -> Step {
        let end = Lsn::new(self.fed.get() + wal.len() as u64);
        Step::Applying(outside.call(MachineTask::Apply(self.fed, wal)), end, outside.now)
    }
}
