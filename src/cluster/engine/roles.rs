//! Everything that a node is doing, and the order in which each part gets its turn.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Poll, Waker};

use super::action::{Link, Request};
use super::autopilot::Autopilot;
use super::caller::{self, Caller, Role};
use super::candidate::{self, Candidate, Goal};
use super::canvass::Canvass;
use super::follow::Follow;
use super::hand_on::HandOn;
use super::hand_over::HandOver;
use super::journal;
use super::local::{Invitation, Local};
use super::outside::Outside;
use super::primary::Primary;
use super::scrub::Scrub;
use super::watch::{Alertness, Watch};
use crate::cluster::error::Error;
use crate::cluster::failover::Stance;
use crate::cluster::leader::Leader;
use crate::cluster::status::Overview;
use crate::limits;
use crate::lsn::Lsn;

/// Of the connections that have yet to say who they are: how many there may be, and how much they may
/// have sent in all. Beyond either, the oldest is closed, so that strangers cannot keep a peer out.
const MOST_NAMELESS: usize = 256;
const MOST_NAMELESS_BYTES: usize = 4 * limits::ENCODED_BYTES;

#[derive(Debug, Default)]
pub(super) struct Roles {
    watch: Watch,
    /// It makes follows and candidacies of its own, under its one request.
    autopilot: Option<Autopilot>,
    follow: Option<Follow>,
    /// Take-overs go one at a time.
    candidacies: VecDeque<(Request, Goal)>,
    candidate: Option<Candidate>,
    /// Of failovers that have succeeded, the fences that are still on their way.
    late_fences: Vec<Canvass>,
    primary: Option<Primary>,
    /// These too go one at a time.
    hand_overs: VecDeque<HandOver>,
    callers: Vec<Caller>,
    hand_ons: Vec<HandOn>,
    scrubs: Vec<Scrub>,
}

impl Roles {
    pub(super) fn leader(&self) -> Option<&Leader> {
        self.primary.as_ref().map(Primary::leader)
    }

    pub(super) fn overview(&mut self, outside: &Outside, local: &Local) -> Option<Arc<Overview>> {
        match &mut self.primary {
            Some(primary) => Some(primary.overview(outside, local)),
            None => local.contact.overview(outside),
        }
    }

    pub(super) fn trouble(&self) -> Option<String> {
        self.autopilot.as_ref()?.trouble()
    }

    pub(super) fn follow(&mut self, outside: &mut Outside, request: Request) {
        self.stop_following(outside);
        self.follow = Some(Follow::new(request));
    }

    pub(super) fn run(&mut self, outside: &mut Outside, request: Request) {
        self.stop_following(outside);
        self.autopilot = Some(Autopilot::new(request));
    }

    fn stop_following(&mut self, outside: &mut Outside) {
        let earlier = self.autopilot.as_ref().map(|it| it.request);
        if let Some(earlier) = earlier.or(self.follow.as_ref().map(|it| it.request)) {
            outside.finish(earlier, Err(Error::Replaced));
            self.cancel(outside, earlier);
        }
    }

    pub(super) fn hand_over(&mut self, request: Request, successor: &str) {
        self.hand_overs.push_back(HandOver::new(request, successor));
    }

    pub(super) fn stand(&mut self, request: Request, goal: Goal) {
        self.candidacies.push_back((request, goal));
    }

    pub(super) fn serve(&mut self, caller: Caller) {
        self.callers.push(caller);
    }

    pub(super) fn scrub(&mut self, request: Request, range: Range<Lsn>) {
        self.scrubs.push(Scrub::new(request, range));
    }

    pub(super) fn cancel(&mut self, outside: &mut Outside, request: Request) {
        let link = outside.forget(request);
        outside.links.broken(link, io::ErrorKind::Interrupted.into());
        self.autopilot.take_if(|it| it.request == request);
        if let Some(index) = self.hand_overs.iter().position(|it| it.request == request) {
            self.hand_overs.remove(index).inspect(|it| it.abandon(outside, self.primary.as_mut()));
        }
        self.follow.take_if(|it| it.request == request).inspect(|it| it.abandon(outside));
        self.candidate.take_if(|it| it.request == request).inspect(|it| it.abandon(outside));
        self.candidacies.retain(|&(waiting, _)| waiting != request);
        self.scrubs.retain(|it| (it.request == request).then(|| it.abandon(outside)).is_none());
    }

    fn role(&self) -> Role {
        match &self.candidate {
            _ if self.primary.is_some() => Role::Primary,
            Some(candidate) if candidate.has_raised_the_term() => Role::Candidate,
            _ => Role::Standby,
        }
    }

    /// Gives each part one turn. An error must stop the node.
    pub(super) fn advance(
        &mut self,
        outside: &mut Outside,
        local: &mut Local,
        waker: &Waker,
    ) -> Result<(), Error> {
        local.repair(outside);
        local.run_machine(outside, self.sent())?;
        self.advance_candidate(outside, local);
        self.late_fences.retain_mut(|canvass| {
            let goes_on = canvass.collect(outside, local).is_ok() && !canvass.is_over();
            if !goes_on {
                canvass.abandon(outside);
            }
            goes_on
        });
        self.advance_callers(outside, local);
        self.hand_ons.retain_mut(|hand_on| hand_on.advance(outside, local));
        let seeding = self.callers.iter().filter_map(Caller::seeding);
        self.primary.take_if(|primary| !primary.advance(outside, local, seeding, waker));
        self.advance_follow(outside, local);
        self.advance_autopilot(outside, local);
        let alertness = match &self.follow {
            _ if self.primary.is_some() => Alertness::Usual,
            Some(follow) => follow.alertness(local),
            None => Alertness::Idle,
        };
        self.watch.advance(outside, local, alertness);
        self.scrubs.retain_mut(|scrub| {
            let Poll::Ready(outcome) = scrub.advance(outside, local) else { return true };
            scrub.abandon(outside);
            outside.finish(scrub.request, outcome.map(|()| None));
            false
        });
        // More may have been confirmed just now.
        local.run_machine(outside, self.sent())?;
        self.advance_hand_over(outside, local);
        let readable = local.readable();
        local.barriers.advance(outside, readable);
        Ok(())
    }

    fn advance_follow(&mut self, outside: &mut Outside, local: &mut Local) {
        let is_leading = self.role() != Role::Standby;
        let Some(follow) = &mut self.follow else { return };
        let Poll::Ready(why) = follow.advance(outside, local, is_leading) else { return };
        match &mut self.autopilot {
            Some(autopilot) => autopilot.could_not_follow(outside, local, &why),
            None => outside.finish(follow.request, Err(why)),
        }
        self.follow = None;
    }

    fn advance_autopilot(&mut self, outside: &mut Outside, local: &mut Local) {
        let invitation = local.invitation.take_if(|it| matches!(it, Invitation::Received(_)));
        let Some(autopilot) = &mut self.autopilot else {
            if invitation.is_some() {
                decline(
                    outside,
                    local,
                    &Error::MayNotLead("it uses `follow`, and a hand-over needs `run`"),
                );
            }
            return;
        };
        autopilot.rehearsal.advance(outside, local, autopilot.request);
        let is_following = self.follow.as_ref().and_then(Follow::primary).is_some();
        if self.primary.is_some() || (is_following && local.contact.has_healthy_primary(outside)) {
            autopilot.is_well();
        }
        if self.follow.is_none() && autopilot.should_follow(outside, local) {
            (self.follow, outside.must_repeat) = (Some(Follow::new(autopilot.request)), true);
        }
        let is_busy =
            self.primary.is_some() || self.candidate.is_some() || !self.candidacies.is_empty();
        let goal = match invitation {
            Some(Invitation::Received(term)) => Goal::Succeed(term),
            _ if !is_busy && autopilot.should_take_over(outside, local) => Goal::Replace,
            _ => return,
        };
        self.candidacies.push_back((autopilot.request, goal));
        outside.must_repeat = true;
    }

    fn advance_hand_over(&mut self, outside: &mut Outside, local: &Local) {
        let Some(hand_over) = self.hand_overs.front_mut() else { return };
        let following = self.follow.as_ref().and_then(Follow::primary);
        if let Poll::Ready(outcome) =
            hand_over.advance(outside, local, self.primary.as_mut(), following)
        {
            hand_over.abandon(outside, self.primary.as_mut());
            outside.finish(hand_over.request, outcome.map(|()| None));
            self.hand_overs.pop_front();
            outside.must_repeat = true;
        }
    }

    /// How far each peer has been sent WAL.
    fn sent(&self) -> impl Iterator<Item = (Link, Lsn)> {
        self.primary.iter().flat_map(Primary::sent).chain(self.hand_ons.iter().map(HandOn::sent))
    }

    fn advance_candidate(&mut self, outside: &mut Outside, local: &mut Local) {
        if self.candidate.is_none() {
            let next = self.candidacies.pop_front();
            self.candidate =
                next.map(|(request, goal)| Candidate::new(outside, local, request, goal));
        }
        let Some(candidate) = &mut self.candidate else { return };
        let Poll::Ready(outcome) = candidate.advance(outside, local) else { return };
        candidate.abandon(outside);
        let leader = outcome.map(|outcome| {
            let candidate::Outcome::Leads(canvass, absent) = outcome else { return None };
            debug_assert!(self.primary.is_none());
            let primary =
                self.primary.insert(Primary::new(outside, local, canvass.record(), &absent));
            journal::note(local, "this node is the primary, under", canvass.record().policy());
            self.late_fences.push(*canvass);
            Some(primary.leader().clone())
        });
        match (candidate.goal, leader, &mut self.autopilot) {
            (Goal::Check | Goal::Lead, leader, _) => outside.finish(candidate.request, leader),
            (Goal::Replace, Err(why), Some(autopilot)) => {
                autopilot.could_not_take_over(outside, local, &why)
            }
            (Goal::Succeed(_), Err(why), _) => decline(outside, local, &why),
            _ => {}
        }
        (self.candidate, outside.must_repeat) = (None, true);
    }

    /// What this node says to one that polls it.
    fn stance(&self, outside: &Outside, local: &Local) -> Stance {
        let has_primary = match &self.primary {
            Some(primary) => primary.is_healthy(),
            None => {
                self.candidate.as_ref().is_some_and(|it| it.is_going_ahead(outside, local))
                    || local.contact.has_healthy_primary(outside)
            }
        };
        let stands = self.autopilot.is_some()
            && self.primary.is_none()
            && local.check_may_lead(outside).is_ok();
        let priority = if stands { outside.config.priority.into() } else { 0 };
        let is_handing_over = self.primary.as_ref().is_some_and(Primary::is_paused);
        Stance {
            has_primary,
            is_handing_over,
            is_stalled: local.is_disk_stalled(outside),
            priority,
        }
    }

    fn advance_callers(&mut self, outside: &mut Outside, local: &mut Local) {
        if self.callers.is_empty() {
            return;
        }
        let (role, stance) = (self.role(), self.stance(outside, local));
        self.callers.retain_mut(|caller| {
            let Poll::Ready(outcome) = caller.advance(outside, local, role, stance) else {
                return true;
            };
            match (outcome, &mut self.primary) {
                (Ok(caller::Outcome::Standby(hello)), Some(primary)) => {
                    primary.admit(outside, caller.link, hello)
                }
                (Ok(caller::Outcome::HandOn(hand_on)), _) => self.hand_ons.push(hand_on),
                (outcome, _) => outside.hang_up(caller.link, outcome.map(drop)),
            }
            false
        });
        self.limit_nameless_callers(outside);
    }

    fn limit_nameless_callers(&mut self, outside: &mut Outside) {
        let (mut count, mut bytes) = (0, 0);
        for index in (0..self.callers.len()).rev() {
            let link = self.callers[index].link;
            if self.callers[index].is_nameless() {
                (count, bytes) = (count + 1, bytes + outside.links.backlog(link));
                if count > MOST_NAMELESS || bytes > MOST_NAMELESS_BYTES {
                    let why = io::Error::other("too many connections have yet to say who they are");
                    outside.hang_up(self.callers.remove(index).link, Err(why.into()));
                }
            }
        }
    }
}

fn decline(outside: &mut Outside, local: &mut Local, why: &Error) {
    (local.invitation, outside.must_repeat) = (Some(Invitation::Declined(why.to_string())), true);
}
