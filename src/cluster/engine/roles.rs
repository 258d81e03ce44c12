//! Everything that a node is doing, and the order in which each part gets its turn.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::task::{Poll, Waker};

use super::action::{Link, Request};
use super::caller::{self, Caller, Role};
use super::candidate::{self, Candidate, Goal};
use super::canvass::Canvass;
use super::follow::Follow;
use super::hand_on::HandOn;
use super::local::Local;
use super::outside::Outside;
use super::primary::Primary;
use super::scrub::Scrub;
use super::watch::{Alertness, Watch};
use crate::cluster::error::Error;
use crate::cluster::leader::Leader;
use crate::lsn::Lsn;

#[derive(Debug, Default)]
pub(super) struct Roles {
    watch: Watch,
    follow: Option<Follow>,
    /// Take-overs go one at a time.
    candidacies: VecDeque<(Request, Goal)>,
    candidate: Option<Candidate>,
    /// Of failovers that have succeeded, the fences that are still on their way.
    late_fences: Vec<Canvass>,
    primary: Option<Primary>,
    callers: Vec<Caller>,
    hand_ons: Vec<HandOn>,
    scrubs: Vec<Scrub>,
}

impl Roles {
    pub(super) fn leader(&self) -> Option<&Leader> {
        self.primary.as_ref().map(Primary::leader)
    }

    pub(super) fn follow(&mut self, outside: &mut Outside, request: Request) {
        if let Some(earlier) = self.follow.replace(Follow::new(request)) {
            earlier.abandon(outside);
            outside.finish(earlier.request, Err(Error::Replaced));
        }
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
        self.primary.take_if(|primary| !primary.advance(outside, local, waker));

        let is_leading = self.role() != Role::Standby;
        if let Some(follow) = &mut self.follow {
            if let Poll::Ready(why) = follow.advance(outside, local, is_leading) {
                outside.finish(follow.request, Err(why));
                self.follow = None;
            }
        }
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
        local.run_machine(outside, self.sent())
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
            let candidate::Outcome::Leads(policy, canvass) = outcome else { return None };
            debug_assert!(self.primary.is_none());
            self.late_fences.push(*canvass);
            Some(self.primary.insert(Primary::new(outside, local, policy)).leader().clone())
        });
        outside.finish(candidate.request, leader);
        (self.candidate, outside.must_repeat) = (None, true);
    }

    fn advance_callers(&mut self, outside: &mut Outside, local: &mut Local) {
        let role = self.role();
        self.callers.retain_mut(|caller| {
            let Poll::Ready(outcome) = caller.advance(outside, local, role) else { return true };
            match (outcome, &mut self.primary) {
                (Ok(caller::Outcome::Standby(hello)), Some(primary)) => {
                    primary.admit(outside, caller.link, hello)
                }
                (Ok(caller::Outcome::HandOn(hand_on)), _) => self.hand_ons.push(hand_on),
                (outcome, _) => outside.hang_up(caller.link, outcome.map(drop)),
            }
            false
        });
    }
}
