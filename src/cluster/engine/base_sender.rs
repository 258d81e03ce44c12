//! Sends a base to a peer that cannot go on from our log, straight from the state machine.
//!
//! One chunk is asked for at a time, and only when the last has been handed to the network. So a
//! base of any size takes little memory. The peer says hello again once it has installed it.
//!
//! While the log grows, the sender works only a third of the time, which leaves the processor, the disk and
//! the network to commits for the other two thirds.

use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use super::action::{Call, Link, MachineTask};
use super::local::Local;
use super::outside::{Deadline, Outside};
use crate::cluster::error::Error;
use crate::cluster::failover::{Id, Term};
use crate::cluster::protocol::{Message, Welcome};
use crate::lsn::Lsn;

/// It works at least this long between two pauses, so that a small base has none.
const TURN: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub(super) struct BaseSender {
    link: Link,
    id: u64,
    term: Term,
    generation: u64,
    phase: Phase,
    position: Lsn,
    sent: u64,
    moved_at: Instant,
    spoke_at: Instant,
    /// When the last pause ended, and the end of the log at that time.
    turn: (Instant, Lsn),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// Our own state machine may still be loading.
    Waiting,
    Beginning(Call),
    Pausing(Deadline),
    Reading(Call),
    Writing,
    Sent,
}

impl BaseSender {
    pub(super) fn new(outside: &Outside, local: &Local, link: Link) -> Self {
        Self {
            link,
            id: Id::random().get(),
            term: local.promised(),
            generation: local.disk.generation(),
            phase: Phase::Waiting,
            position: local.applied,
            sent: 0,
            moved_at: outside.now,
            spoke_at: outside.now,
            turn: (outside.now, local.disk.end()),
        }
    }

    pub(super) fn is_complete(&self) -> bool {
        self.phase == Phase::Sent
    }

    pub(super) fn advance(
        &mut self,
        outside: &mut Outside,
        local: &mut Local,
    ) -> Result<(), Error> {
        local.check_promise(self.term)?;
        if self.generation != local.disk.generation() {
            return Err(Error::LogChanged);
        }
        // The peer has been too slow for its WAL to be held, so this base would be of no use.
        if self.phase != Phase::Waiting && self.position < local.disk.start() {
            return Err(Error::Trimmed { needed: self.position, start: local.disk.start() });
        }
        while let Poll::Ready(phase) = self.step(outside, local)? {
            (self.phase, self.moved_at) = (phase, outside.now);
            local.hold(outside, self.link, self.position, self.sent);
        }
        let next_word = self.moved_at.max(self.spoke_at).checked_add(outside.config.timeout / 4);
        if outside.links.is_drained(self.link) && outside.has_passed(next_word) {
            outside.links.send(self.link, &Message::Chunk(self.sent, &[]));
            self.spoke_at = outside.now;
        }
        Ok(outside.check_base_timeout(self.moved_at)?)
    }

    fn step(&mut self, outside: &mut Outside, local: &Local) -> Poll<Result<Phase, Error>> {
        Poll::Ready(Ok(match self.phase {
            Phase::Waiting if local.is_machine_whole() => {
                self.position = local.applied;
                Phase::Beginning(outside.call(MachineTask::BeginStream(self.id)))
            }
            Phase::Waiting => {
                local.check_machine()?;
                return Poll::Pending;
            }
            Phase::Beginning(call) => {
                self.position = ready!(outside.answer(call)).map_err(Error::Base)?;
                // The history must reach the base's position (rule 15). After damage it may not.
                if self.position > local.disk.durable() {
                    return Poll::Ready(Err(Error::LogChanged));
                }
                let welcome = Welcome::of(local.state(), self.position, local.disk.end());
                outside.links.send(self.link, &Message::Base(welcome));
                Phase::Writing
            }
            Phase::Writing if outside.links.is_drained(self.link) => {
                let (began, log_end) = self.turn;
                let worked = outside.now.saturating_duration_since(began);
                if worked >= TURN && log_end != local.disk.end() {
                    Phase::Pausing(outside.after(2 * worked.min(outside.config.moment())))
                } else {
                    Phase::Reading(outside.call(MachineTask::ReadStream(self.id)))
                }
            }
            Phase::Pausing(end) if outside.has_passed(end) => {
                self.turn = (outside.now, local.disk.end());
                Phase::Writing
            }
            Phase::Reading(call) => {
                let chunk: Vec<u8> = ready!(outside.answer(call)).map_err(Error::Base)?;
                if chunk.is_empty() {
                    outside.links.send(self.link, &Message::BaseEnd(self.sent));
                    outside.tell(MachineTask::EndStream(self.id));
                    return Poll::Ready(Ok(Phase::Sent));
                }
                outside.links.send(self.link, &Message::Chunk(self.sent, &chunk));
                self.sent += chunk.len() as u64;
                Phase::Writing
            }
            Phase::Writing | Phase::Pausing(_) | Phase::Sent => return Poll::Pending,
        }))
    }

    pub(super) fn abandon(&self, outside: &mut Outside) {
        if let Phase::Beginning(call) | Phase::Reading(call) = self.phase {
            outside.abandon(call);
        }
        if !matches!(self.phase, Phase::Waiting | Phase::Sent) {
            outside.tell(MachineTask::EndStream(self.id));
        }
    }
}
