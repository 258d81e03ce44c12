//! A planned change of primary, as the old one drives it.
//!
//! Once the successor is close behind, the primary pauses its queue. When every record that got in is
//! confirmed, applied on the primary and synced on the successor, the primary invites the successor, which
//! takes over as in any failover. So no commit is left in doubt: those that lined up during the pause are
//! in no log.

use std::task::Poll;
use std::time::Instant;

use super::action::Request;
use super::local::Local;
use super::outside::{Deadline, Outside};
use super::primary::Primary;
use crate::cluster::error::Error;
use crate::cluster::failover::Term;
use crate::lsn::Lsn;
use crate::text::excerpt;

#[derive(Debug)]
pub(super) struct HandOver {
    pub(super) request: Request,
    /// In ASCII lower case.
    successor: String,
    since: Option<Instant>,
    stage: Stage,
}

#[derive(Clone, Copy, Debug)]
enum Stage {
    CatchingUp,
    /// In these two the queue of this term is paused, at most until the deadline.
    Draining(Term, Deadline, Lsn),
    Invited(Term, Deadline),
}

impl HandOver {
    pub(super) fn new(request: Request, successor: &str) -> Self {
        let successor = successor.to_ascii_lowercase();
        Self { request, successor, since: None, stage: Stage::CatchingUp }
    }

    /// `following` is the primary from which this node streams.
    pub(super) fn advance(
        &mut self,
        outside: &mut Outside,
        local: &Local,
        primary: Option<&mut Primary>,
        following: Option<&str>,
    ) -> Poll<Result<(), Error>> {
        let (name, since) = (&*self.successor, *self.since.get_or_insert(outside.now));
        let failed =
            |why: &str| Poll::Ready(Err(Error::HandOver(format!("{:?} {why}", excerpt(name)))));
        let record = local.record.as_ref().map(|known| &known.record);
        let is_ours =
            |primary: &&mut Primary| self.term().is_none_or(|it| it == primary.leader().term());
        match (self.stage, primary.filter(is_ours)) {
            (Stage::CatchingUp, Some(_)) if local.is_named(name) => return Poll::Ready(Ok(())),
            (Stage::CatchingUp, Some(_)) if record.is_some_and(|it| !it.nodes().contains(name)) => {
                return failed("is in none of the cluster's policies");
            }
            (Stage::CatchingUp, Some(primary)) => {
                let obstacle = if !primary.is_close_behind(outside, name) {
                    "is not connected, or has not caught up"
                } else if record.is_some_and(|it| !it.lets_lead(name)) {
                    "is not in the policy in force"
                } else if !primary.could_commit_under(local, name) {
                    "could not commit with the other nodes that answer"
                } else {
                    let (term, deadline) =
                        (primary.leader().term(), outside.after(outside.config.silence()));
                    (self.stage, outside.must_repeat) =
                        (Stage::Draining(term, deadline, primary.set_paused(true)), true);
                    return Poll::Pending;
                };
                if outside.check_timeout(since).is_err() {
                    return failed(obstacle);
                }
            }
            (Stage::CatchingUp | Stage::Draining(..), None) => {
                return Poll::Ready(Err(Error::NotPrimary));
            }
            (Stage::Draining(_, deadline, _), Some(_)) if outside.has_passed(deadline) => {
                return failed(
                    "was not invited, since the last commits were not confirmed in time",
                );
            }
            (Stage::Draining(term, _, end), Some(primary)) => {
                let done = if local.machine.is_some() { local.applied } else { local.confirmed };
                if done >= end && primary.invite(outside, name, end) {
                    let deadline = outside.after(outside.config.silence());
                    (self.stage, outside.must_repeat) = (Stage::Invited(term, deadline), true);
                }
            }
            (Stage::Invited(_, deadline), Some(primary)) => match primary.take_decline(name) {
                Some(why) => return failed(&format!("declined: {why:?}")),
                None if outside.has_passed(deadline) => {
                    return failed("has not taken over in time");
                }
                None => {}
            },
            (Stage::Invited(..), None) => match following {
                Some(primary) if primary == name => return Poll::Ready(Ok(())),
                Some(_) => return failed("was overtaken by another failover"),
                None if outside.check_timeout(since).is_err() => {
                    return failed("does not lead yet");
                }
                None => {}
            },
        }
        Poll::Pending
    }

    fn term(&self) -> Option<Term> {
        match self.stage {
            Stage::CatchingUp => None,
            Stage::Draining(term, ..) | Stage::Invited(term, _) => Some(term),
        }
    }

    /// Resumes commits, if the term has not ended.
    pub(super) fn abandon(&self, outside: &mut Outside, primary: Option<&mut Primary>) {
        if let Some(primary) = primary.filter(|it| Some(it.leader().term()) == self.term()) {
            primary.set_paused(false);
            outside.must_repeat = true;
        }
    }
}

#[cfg(test)]
mod tests;
