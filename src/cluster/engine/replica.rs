//! What a state machine adds to a node in every role: applying, trimming, and both ends of seeding.

use std::task::Poll;

use super::action::Link;
use super::applier::Condition;
use super::checkpointer::Arrival;
use super::local::Local;
use super::machine::Machine;
use super::outside::Outside;
use crate::cluster::error::Error;
use crate::cluster::failover::{Base, History, HistoryError, Term};
use crate::cluster::protocol::{Hello, Welcome};
use crate::lsn::Lsn;

/// Beyond this many terms, a history also loses some whose WAL is still kept.
const LONG_HISTORY: usize = 1024;

/// What a peer must be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Supply {
    /// From this position on.
    Wal(Lsn),
    Base,
}

impl Local {
    /// Gives the state machine a turn. `sent` says how far each peer has been sent WAL.
    pub(super) fn run_machine(
        &mut self,
        outside: &mut Outside,
        sent: impl Iterator<Item = (Link, Lsn)>,
    ) -> Result<(), Error> {
        let Self { machine: Some(machine), disk, confirmed, applied, .. } = self else {
            return Ok(());
        };
        // So a node replays its log at start-up, with no word from a primary.
        if disk.is_dependable() {
            *confirmed = disk.state().confirmed.min(disk.durable()).max(*confirmed);
        }
        if let Poll::Ready(damage) = machine.applier.advance(outside, disk, *confirmed, applied)? {
            self.lose_state(damage);
            outside.must_repeat = true;
            return Ok(());
        }
        machine.checkpointer.advance(outside, disk, machine.is_whole().then_some(*applied))?;
        if machine.is_whole() {
            let durably_applied = machine.checkpointer.durably_applied(disk);
            machine.trimmer.advance(outside, disk, *applied, durably_applied, sent);
        }
        Ok(())
    }

    pub(super) fn is_machine_whole(&self) -> bool {
        self.machine.as_ref().is_none_or(Machine::is_whole)
    }

    /// Fails if only a peer's base can bring the state machine back.
    pub(super) fn check_machine(&self) -> Result<(), Error> {
        match self.machine.as_ref().map(|machine| &machine.applier.condition) {
            Some(Condition::Lost(why)) => {
                Err(Error::StateLost { log_start: self.disk.start(), why: why.clone() })
            }
            _ => Ok(()),
        }
    }

    /// Whether the node should take no more WAL for now. Otherwise a state machine that is slow, or
    /// hangs, would let the log fill the disk.
    pub(super) fn is_machine_behind(&self, outside: &Outside) -> bool {
        let is_lost = |machine: &Machine| matches!(machine.applier.condition, Condition::Lost(_));
        self.machine.as_ref().filter(|it| !is_lost(it)).is_some_and(|machine| {
            let backlog = self.confirmed.get().saturating_sub(machine.applier.fed().get());
            backlog > outside.config.most_backlog(self.state().base.map_or(0, |base| base.bytes))
        })
    }

    pub(super) fn supply_for(&self, hello: &Hello) -> Result<Supply, Error> {
        let (history, start) = (&self.state().history, self.disk.start());
        let shared = |end: Lsn| hello.history.common_prefix(end, history, self.disk.end());
        let needed = shared(hello.flushed);
        match hello.applied.filter(|_| self.machine.is_some()) {
            Some(applied) if needed < start || shared(applied) < applied => {
                self.check_machine().map(|()| Supply::Base)
            }
            _ if needed < start => Err(Error::Trimmed { needed, start }),
            _ => Ok(Supply::Wal(needed)),
        }
    }

    /// Keeps the WAL from `position` on for the peer on `link`, which has had so much of a base.
    pub(super) fn hold(&mut self, outside: &Outside, link: Link, position: Lsn, base_bytes: u64) {
        if let Some(machine) = &mut self.machine {
            machine.trimmer.hold(outside, link, position, base_bytes);
        }
    }

    pub(super) fn poll_arrival(&mut self, outside: &mut Outside, arrival: &Arrival) -> Poll<()> {
        let machine = self.machine.as_mut().expect("only a node with one takes a base");
        machine.checkpointer.poll_arrival(outside, &self.disk, arrival)
    }

    /// Puts a durable `base` in the place of the log and of the state machine's state, together with
    /// the history that it was offered with (rule 15). That is one write of the node's state.
    pub(super) fn install(&mut self, outside: &mut Outside, base: Base, offer: &Welcome) {
        let (state, Base { position, .. }) = (self.state(), base);
        let confirmed = state.history.confirmed_in(state.confirmed, &offer.history, offer.wal_end);
        // Only a node that has lost its state takes such a base. It may have voted for what follows.
        if position
            < state.history.common_prefix(self.disk.durable(), &offer.history, offer.wal_end)
        {
            self.rebuild();
        }
        self.accept_marks(position, confirmed.max(position));
        self.disk.set_aside(|state| {
            (state.history, state.base) = (offer.history.clone(), Some(base));
            state.restart_at(position);
        });
        let machine = self.machine.as_mut().expect("only a node with one takes a base");
        machine.applier.start_over(position);
        machine.checkpointer.start_over(position);
        (self.applied, outside.must_repeat) = (position, true);
    }

    /// The history of a primary that begins `term` at `end` of a log with `history`. It leaves out
    /// what no peer can need, so that it never fills up.
    pub(super) fn next_history(
        &self,
        history: &History,
        term: Term,
        end: Lsn,
    ) -> Result<History, HistoryError> {
        // A node of version 1 reads only a history that starts at zero.
        let mut kept = match (self.state().identity, &self.machine) {
            (None, _) => history.clone(),
            (_, Some(_)) if history.iter().len() > LONG_HISTORY => {
                history.forget_before(self.applied.min(end))
            }
            _ => history.forget_before(self.disk.start().min(end)),
        };
        if kept.iter().len() > LONG_HISTORY {
            kept = kept.forget_empty_term(end);
        }
        kept.begin(term, end)
    }
}

#[cfg(test)]
mod tests;
