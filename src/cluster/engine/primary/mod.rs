//! The node as the primary of one term.
//!
//! # Invariants
//!
//! - WAL is published only up to a record's end. It is sent while it is being synced, and nothing is
//!   confirmed beyond what has been synced (rule 11).
//! - The term ends as soon as the node has promised a later one, whatever its disk is doing. No
//!   reply is counted after that. It also ends when the node finds damage that only a peer can repair.

mod admission;
mod fallback;
mod gather;
mod health;
mod margin;
mod membership;
mod presence;
mod pulse;
mod rounds;
mod standby;
mod tail;
mod upkeep;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use self::admission::Standbys;
use self::gather::Gather;
use self::membership::Membership;
use self::pulse::Pulse;
use self::rounds::Rounds;
use self::standby::Standby;
use self::tail::Tail;
use self::upkeep::Upkeep;
use super::action::Link;
use super::journal;
use super::local::Local;
use super::outside::{Deadline, Outside};
use crate::cluster::error::Error;
use crate::cluster::failover::ClusterRecord;
use crate::cluster::leader::{Batch, Demand, Leader, Size};
use crate::cluster::protocol::{Hello, Message, OpenPiece};
use crate::cluster::status::Overview;
use crate::coordinator::{DurableEnd, SyncRep};
use crate::level::Level;
use crate::lsn::Lsn;

/// How long room in the queue is kept for committers that have been woken, while the log is idle.
const INVITATIONS_LAST: Duration = Duration::from_millis(10);

/// Dropping it ends the term.
#[derive(Debug)]
pub(super) struct Primary {
    leader: Leader,
    standbys: Standbys,
    upkeep: Upkeep,
    membership: Membership,
    pulse: Pulse,
    rounds: Rounds,
    gather: Gather,
    batch: Batch,
    tail: Tail,
    /// The end of each batch that is not synced yet.
    unsynced: VecDeque<Lsn>,
    durable_end: DurableEnd,
    invitations_end: Option<Deadline>,
    /// How often the node had found damage when the term began.
    damages: u64,
}

impl Primary {
    /// The node's history must end in the term that it has promised, and be durable. It goes on with the
    /// policies of `record`, and does not expect the nodes that were `absent` from its failover.
    pub(super) fn new(
        outside: &Outside,
        local: &Local,
        record: &ClusterRecord,
        absent: &BTreeSet<String>,
    ) -> Self {
        let (state, config) = (local.state(), &outside.config);
        debug_assert!(state.history.term() == state.promised && local.disk.is_dependable());
        let succession = Some(state.history.clone().succession(Some(state.name.clone())));
        let rep = SyncRep::succeeding(
            succession,
            &state.cluster,
            record.policy().clone(),
            local.disk.durable(),
            config.slots,
        );
        let rep = rep.expect("the number of slots was checked");
        let expected =
            record.nodes().into_iter().filter(|it| !absent.contains(it) && !local.is_named(it));
        Self {
            durable_end: rep.overlap_syncs(),
            leader: Leader::new(rep, state.promised, config),
            standbys: Standbys::default(),
            upkeep: Upkeep::new(outside, local, record.ladder()),
            pulse: Pulse::new(outside, expected),
            rounds: Rounds::default(),
            membership: Membership::default(),
            gather: Gather::default(),
            batch: Batch::default(),
            tail: Tail::default(),
            unsynced: VecDeque::new(),
            invitations_end: None,
            damages: local.damages,
        }
    }

    pub(super) fn leader(&self) -> &Leader {
        &self.leader
    }

    pub(super) fn admit(&mut self, outside: &mut Outside, link: Link, hello: Box<Hello>) {
        self.standbys.apply(outside, link, hello);
    }

    pub(super) fn sent(&self) -> impl Iterator<Item = (Link, Lsn)> {
        self.standbys.streaming.iter().map(|standby| (standby.link, standby.sent))
    }

    pub(super) fn is_healthy(&self) -> bool {
        self.pulse.health.is_healthy
    }

    pub(super) fn overview(&mut self, outside: &Outside, local: &Local) -> Arc<Overview> {
        self.pulse.overview(outside, local, &self.leader.rep().0, &self.standbys.streaming)
    }

    fn standby(&mut self, name: &str) -> Option<&mut Standby> {
        self.standbys.streaming.iter_mut().find(|it| it.name == name)
    }

    /// Whether that standby would soon have all our WAL, if no more came.
    pub(super) fn is_close_behind(&self, outside: &Outside, name: &str) -> bool {
        let near =
            self.leader.rep().wal_end().get().saturating_sub(outside.config.queue_bytes as u64);
        let mut named =
            self.standbys.streaming.iter().filter(|it| it.name == name && it.is_probed());
        named.any(|it| it.has_caught_up() && !it.is_silent(outside) && it.flushed().get() >= near)
    }

    /// Whether this node and the other standbys could meet the policy, or a fallback, with `name` as the
    /// primary.
    pub(super) fn could_commit_under(&self, local: &Local, name: &str) -> bool {
        let others = self.pulse.voting().into_iter().filter(|other| other != name);
        let standbys = Vec::from_iter(others.chain([local.state().name.to_ascii_lowercase()]));
        self.upkeep.ladder().best_for(&standbys).is_some()
    }

    pub(super) fn is_paused(&self) -> bool {
        self.pulse.is_handing_over
    }

    /// Stops or resumes taking commits. Returns the end of those that it has taken.
    pub(super) fn set_paused(&mut self, is_paused: bool) -> Lsn {
        self.pulse.is_handing_over = is_paused;
        self.standbys.streaming.iter_mut().for_each(|standby| standby.is_spare = false);
        self.leader.queue().set_paused(is_paused)
    }

    /// Asks that standby to take over, if it has synced up to `end`. Returns whether it has.
    pub(super) fn invite(&mut self, outside: &mut Outside, name: &str, end: Lsn) -> bool {
        let Some(standby) = self.standby(name).filter(|it| it.flushed() >= end) else {
            return false;
        };
        standby.decline = None;
        outside.links.send(standby.link, &Message::Invite);
        true
    }

    pub(super) fn take_decline(&mut self, name: &str) -> Option<String> {
        self.standby(name)?.decline.take()
    }

    /// Returns whether the term goes on. The peers that are `seeding` have yet to be admitted.
    pub(super) fn advance<'a>(
        &mut self,
        outside: &mut Outside,
        local: &mut Local,
        seeding: impl Iterator<Item = &'a str>,
        waker: &Waker,
    ) -> bool {
        local.promise(outside, local.record_term);
        if local.check_undamaged(self.damages).is_err() {
            self.end(outside, local);
            return false;
        }
        let (rep, mut synced) = (&self.leader.rep().0, None);
        while self.unsynced.front().is_some_and(|&end| end <= local.disk.durable()) {
            synced = self.unsynced.pop_front();
        }
        let demand = self.leader.queue().poll_demand(
            rep.wal_end(),
            synced.unwrap_or(rep.durable_end()),
            waker,
        );
        if demand == Demand::Closed
            || local.is_overruled()
            || local.check_promise(self.leader.term()).is_err()
        {
            self.end(outside, local);
            return false;
        }
        if let Some(end) = synced {
            local.disk.note_record_end(end);
            self.durable_end.advance(end);
            // Under an empty policy, that sync has acknowledged commits. Note them now: the policy may
            // change below.
            local.note_confirmed(confirmed(rep));
        }
        self.standbys.each(outside, |standby, outside| standby.listen(outside, local));
        let is_on_roster =
            |local: &Local, name: &str, run| self.upkeep.is_on_roster(local, name, run);
        self.standbys.admit(outside, local, rep, is_on_roster);
        self.pulse.advance(outside, local, rep, &mut self.standbys, &mut self.upkeep, seeding);
        self.upkeep.advance(outside, local, &self.leader, &self.standbys, waker);
        self.membership.advance(
            outside,
            local,
            &self.leader,
            &self.standbys,
            &mut self.upkeep,
            waker,
        );

        let decided = (confirmed(rep), rep.is_established());
        local.note_confirmed(decided.0);
        self.rounds.advance(outside, local, &self.leader, &mut self.standbys.streaming);
        self.look_after_latecomers(outside, demand);
        let queued = self.write(outside, local, demand);
        let (rep, is_chatty) = (&self.leader.rep().0, self.gather.is_chatty());
        self.standbys
            .each(outside, |standby, outside| standby.speak(outside, local, &self.tail, is_chatty));
        // A standby that has just left catch-up counts with its earlier reply.
        outside.must_repeat |= decided != (confirmed(rep), rep.is_established());
        let sent = self.standbys.streaming.iter().map(|standby| standby.sent);
        self.tail.trim(
            rep.durable_end(),
            sent,
            outside.config.queue_bytes.saturating_sub(queued.bytes),
        );
        true
    }

    fn look_after_latecomers(&mut self, outside: &mut Outside, demand: Demand) {
        if demand != Demand::Latecomers {
            self.invitations_end = None;
            return;
        }
        let end = *self.invitations_end.get_or_insert_with(|| outside.after(INVITATIONS_LAST));
        if outside.has_passed(end) {
            self.leader.queue().withdraw_invitations();
            (self.invitations_end, outside.must_repeat) = (None, true);
        }
    }

    /// Takes a batch from the queue if it is time to. Returns what is left there.
    fn write(&mut self, outside: &mut Outside, local: &mut Local, demand: Demand) -> Size {
        let (rep, queued) = (
            &self.leader.rep().0,
            if let Demand::Records(size) = demand { size } else { Size::default() },
        );
        self.gather.observe(outside.now, rep.durable_end(), local.confirmed, queued);
        if queued.bytes == 0
            || local.is_machine_behind(outside)
            || !self.gather.is_ready(outside, queued)
            || local.check_promise(self.leader.term()).is_err()
        {
            return queued;
        }
        let Some(commits) = self.leader.queue().take(&mut self.batch) else { return queued };
        let (end, mut open) = (Lsn::new(self.batch.span.end), None);
        self.batch.drain(|mut wal| {
            while !wal.is_empty() {
                let start = local.disk.end();
                let bytes =
                    (end.get() - start.get()).min(outside.config.send_bytes as u64) as usize;
                wal = open.get_or_insert_with(|| OpenPiece::new(bytes)).fill(wal);
                if let Some(full) = open.take_if(|piece| piece.is_full()) {
                    let piece = full.close(local.state().version(), start, end, local.confirmed);
                    local.disk.append(piece.wal());
                    self.tail.push(piece);
                }
            }
        });
        self.unsynced.push_back(end);
        let bytes = (end.get() - rep.wal_end().get()) as usize;
        self.gather.taken(outside.now, end, Size { bytes, commits });
        rep.advance_wal_end(end);
        Size::default()
    }

    fn end(&mut self, outside: &mut Outside, local: &mut Local) {
        self.leader.step_down();
        journal::note(local, "this node is no longer the primary of term", self.leader.term());
        let why = || {
            let checked =
                local.check_promise(self.leader.term()).and(local.check_undamaged(self.damages));
            checked.err().unwrap_or(Error::NotPrimary)
        };
        self.standbys.hang_up_on_all(outside, why);
        self.upkeep.abandon(outside);
        local.disk.discard_unsynced();
        outside.must_repeat = true;
    }
}

/// Under an empty policy, all that we have synced is safe: no failover goes on without us.
fn confirmed(rep: &SyncRep) -> Lsn {
    if rep.is_policy_empty() { rep.durable_end() } else { rep.watermark(Level::Flush) }
}

impl Drop for Primary {
    fn drop(&mut self) {
        self.leader.step_down();
    }
}

#[cfg(test)]
mod tests;
