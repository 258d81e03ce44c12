//! The host's state machine, as the engine sees it, and how far it is trusted when the node opens.

use super::applier::{Applier, Condition};
use super::checkpointer::Checkpointer;
use super::disk::Disk;
use super::recent::Recent;
use super::trimmer::Trimmer;
use crate::cluster::failover::{NodeState, Term};
use crate::lsn::Lsn;

/// Where a state machine stands before its node opens.
#[derive(Clone, Copy, Debug)]
pub(super) struct Unopened {
    /// What it has made durable by itself. `None` if it lives in memory.
    pub(super) persisted: Option<Lsn>,
}

impl Unopened {
    /// Where it will go on from.
    pub(super) fn position(self, state: &NodeState) -> Lsn {
        state.base.map(|base| base.position).or(self.persisted).unwrap_or(Lsn::ZERO)
    }
}

#[derive(Debug)]
pub(super) struct Machine {
    pub(super) applier: Applier,
    pub(super) checkpointer: Checkpointer,
    pub(super) trimmer: Trimmer,
    /// What was known to be confirmed when the node opened.
    replay_end: Lsn,
}

impl Machine {
    /// Also returns what it has applied, which is zero if it is lost.
    pub(super) fn open(unopened: Unopened, disk: &mut Disk) -> (Self, Lsn) {
        let (state, position) = (disk.state(), unopened.position(disk.state()));
        let former_end = state.former_end.map_or(Lsn::ZERO, |former| former.log.flushed);
        let (condition, applied) = if position < disk.start() {
            let why = format!("it is at {position}, and the log starts at {}", disk.start());
            (Condition::Lost(why), Lsn::ZERO)
        } else if position > disk.end().max(state.confirmed).max(former_end) {
            // Taking its word would spread another log's state to the whole cluster.
            let why = format!("it is at {position}, and the log ends at {}", disk.end());
            (Condition::Lost(why), Lsn::ZERO)
        } else {
            (if state.base.is_some() { Condition::Unloaded } else { Condition::Whole }, position)
        };
        if position > disk.held_end().max(disk.end()) {
            disk.urgently().forget_its_votes();
        }
        if applied > disk.held_end().max(disk.end()) {
            disk.set_aside(|state| state.restart_at(applied));
        }
        // The mark is stored late. Without a history, nothing says which log the machine applied.
        if disk.state().history.term() > Term::FIRST {
            disk.in_time().confirmed = disk.state().confirmed.max(applied);
        }
        disk.recent = Recent::wanted();
        let machine = Self {
            applier: Applier::new(condition, applied, unopened.persisted.is_none(), disk),
            checkpointer: Checkpointer::new(unopened.persisted, disk),
            trimmer: Trimmer::default(),
            replay_end: disk.state().confirmed,
        };
        (machine, applied)
    }

    pub(super) fn is_whole(&self) -> bool {
        self.applier.condition == Condition::Whole
    }

    /// Whether it has a state that no history vouches for, as when only the node's own was lost.
    fn is_of_unknown_log(&self, state: &NodeState) -> bool {
        state.history.term() == Term::FIRST && self.applier.fed() > Lsn::ZERO
    }

    /// What a peer must have of our history, to go on with WAL alone.
    pub(super) fn claim(&self, state: &NodeState, applied: Lsn) -> Lsn {
        let is_lost = matches!(self.applier.condition, Condition::Lost(_));
        if is_lost || self.is_of_unknown_log(state) { Lsn::MAX } else { applied }
    }

    pub(super) fn is_ready(&self, disk: &Disk) -> bool {
        let end = self.replay_end.min(disk.state().confirmed).min(disk.end());
        self.is_whole() && self.applier.fed() >= end && !self.is_of_unknown_log(disk.state())
    }
}
