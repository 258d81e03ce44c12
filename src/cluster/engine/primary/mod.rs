//! The node as the primary of one term.
//!
//! # Invariants
//!
//! - WAL is published, and so sent, only once it is durable here and only up to a record's end.
//! - The term ends as soon as the node has promised a later one, whatever its disk is doing. No
//!   reply is counted after that.

mod admission;
mod standby;
mod upkeep;

use std::task::Waker;
use std::time::Duration;

use self::admission::Standbys;
use self::upkeep::Upkeep;
use super::action::Link;
use super::local::Local;
use super::outside::{Deadline, Outside, Yielding};
use crate::cluster::error::Error;
use crate::cluster::leader::{Demand, Leader};
use crate::cluster::protocol::Hello;
use crate::coordinator::SyncRep;
use crate::level::Level;
use crate::lsn::Lsn;
use crate::policy::Policy;

/// How long room in the queue is kept for committers that have been woken, while the log is idle.
const INVITATIONS_LAST: Duration = Duration::from_millis(10);

/// Dropping it ends the term.
#[derive(Debug)]
pub(super) struct Primary {
    leader: Leader,
    standbys: Standbys,
    upkeep: Upkeep,
    /// The end of the batch that is being written.
    writing: Option<Lsn>,
    invitations_end: Option<Deadline>,
}

impl Primary {
    /// The node's history must end in the term that it has promised, and be durable.
    pub(super) fn new(outside: &Outside, local: &Local, policy: Policy) -> Self {
        let (state, config) = (local.state(), &outside.config);
        debug_assert!(state.history.term() == state.promised && local.disk.is_dependable());
        let succession = Some(state.history.clone().succession(Some(state.name.clone())));
        let rep = SyncRep::succeeding(
            succession,
            &state.cluster,
            policy,
            local.disk.durable(),
            config.slots,
        );
        let rep = rep.expect("the number of slots was checked");
        Self {
            leader: Leader::new(rep, state.promised, config.queue_bytes),
            standbys: Standbys::default(),
            upkeep: Upkeep::new(outside, local),
            writing: None,
            invitations_end: None,
        }
    }

    pub(super) fn leader(&self) -> &Leader {
        &self.leader
    }

    pub(super) fn admit(&mut self, outside: &mut Outside, link: Link, hello: Box<Hello>) {
        self.standbys.apply(outside, link, hello);
    }

    /// Returns whether the term goes on.
    pub(super) fn advance(
        &mut self,
        outside: &mut Outside,
        local: &mut Local,
        waker: &Waker,
    ) -> bool {
        local.promise(outside, local.record_term);
        let demand = self.leader.queue().poll_demand(waker);
        if demand == Demand::Closed
            || local.is_overruled()
            || local.check_promise(self.leader.term()).is_err()
        {
            self.end(outside, local);
            return false;
        }
        let rep = &self.leader.rep().0;
        if let Some(end) = self.writing.take_if(|end| *end <= local.disk.durable()) {
            local.disk.note_record_end(end);
            rep.advance_wal_end(end);
        }
        self.standbys.each(outside, |standby, outside| standby.listen(outside, local));
        let is_on_roster =
            |local: &Local, name: &str, run| self.upkeep.is_on_roster(local, name, run);
        self.standbys.admit(outside, local, rep, is_on_roster);
        self.upkeep.advance(outside, local, &self.leader, &self.standbys, waker);

        let (wal_end, decided) = (rep.wal_end(), (confirmed(rep), rep.is_established()));
        local.note_confirmed(decided.0);
        self.standbys.each(outside, |standby, outside| standby.speak(outside, local, wal_end));
        // A standby that has just left catch-up counts with its earlier reply.
        outside.must_repeat |= decided != (confirmed(rep), rep.is_established());
        self.write(outside, local, demand);
        true
    }

    fn write(&mut self, outside: &mut Outside, local: &mut Local, demand: Demand) {
        if self.writing.is_some() || demand != Demand::Latecomers {
            self.invitations_end = None;
        } else {
            let end = *self.invitations_end.get_or_insert_with(|| outside.after(INVITATIONS_LAST));
            if outside.has_passed(end) {
                self.leader.queue().withdraw_invitations();
                (self.invitations_end, outside.must_repeat) = (None, true);
            }
        }
        if self.writing.is_some() || demand != Demand::Records {
            return;
        }
        // The first of the committers that one reply has released wakes us. Without a pause, each
        // would get a batch of its own, with a write to every standby.
        if outside.yielding != Yielding::Done {
            outside.yielding = Yielding::Wanted;
        } else if local.check_promise(self.leader.term()).is_ok() {
            local.disk.append(self.leader.queue().take_records());
            (self.writing, outside.must_repeat) = (Some(local.disk.end()), true);
        }
    }

    fn end(&mut self, outside: &mut Outside, local: &mut Local) {
        self.leader.step_down();
        let why = || local.check_promise(self.leader.term()).err().unwrap_or(Error::NotPrimary);
        self.standbys.hang_up_on_all(outside, why);
        self.upkeep.abandon(outside);
        local.disk.discard_unsynced();
        outside.must_repeat = true;
    }
}

/// Under an empty policy, all that we have synced is safe: no failover goes on without us.
fn confirmed(rep: &SyncRep) -> Lsn {
    if rep.is_policy_empty() { rep.wal_end() } else { rep.watermark(Level::Flush) }
}

impl Drop for Primary {
    fn drop(&mut self) {
        self.leader.step_down();
    }
}

#[cfg(test)]
mod tests;
