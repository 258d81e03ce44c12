//! Adds, replaces and removes nodes.
//!
//! Each is a change of policy, which is safe at any moment (rules 8 to 10). To avoid stopping commits, the
//! change is made only once standbys that have caught up can meet the new policy. The caller is answered
//! only once the record has no older policy, so that no failover needs an old node.

use std::task::Waker;

use futures_channel::oneshot;

use super::admission::Standbys;
use super::upkeep::Upkeep;
use crate::cluster::engine::local::{KnownRecord, Local};
use crate::cluster::engine::outside::{Deadline, Outside};
use crate::cluster::error::Error;
use crate::cluster::leader::{Leader, MemberChange};
use crate::walsnd::PolicyVersion;

#[derive(Debug, Default)]
pub(super) struct Membership {
    requests: Vec<(Stage, oneshot::Sender<Result<(), Error>>)>,
    /// Editing a policy is too slow to do for each commit.
    next_look: Option<Deadline>,
}

#[derive(Debug)]
enum Stage {
    Waiting(MemberChange),
    Storing(oneshot::Receiver<Result<PolicyVersion, Error>>),
    Settling,
    Done,
}

impl Membership {
    pub(super) fn advance(
        &mut self,
        outside: &mut Outside,
        local: &Local,
        leader: &Leader,
        standbys: &Standbys,
        upkeep: &mut Upkeep,
        waker: &Waker,
    ) {
        for (change, answer) in leader.member_changes().take(waker) {
            self.requests.push((Stage::Waiting(change), answer));
            self.next_look = None;
        }
        if self.requests.is_empty() || self.next_look.is_some_and(|it| !outside.has_passed(it)) {
            return;
        }
        self.next_look = Some(outside.after(outside.config.moment() / 10));
        outside.must_repeat = true;
        for (stage, answer) in std::mem::take(&mut self.requests) {
            if answer.is_canceled() {
                continue;
            }
            match stage.next(local, standbys, upkeep) {
                Ok(Stage::Done) => drop(answer.send(Ok(()))),
                Ok(stage) => self.requests.push((stage, answer)),
                Err(error) => drop(answer.send(Err(error))),
            }
        }
    }
}

impl Stage {
    fn next(
        mut self,
        local: &Local,
        standbys: &Standbys,
        upkeep: &mut Upkeep,
    ) -> Result<Self, Error> {
        Ok(match &mut self {
            // It is being asked again, and a failover may still need the node.
            Self::Waiting(MemberChange::Remove(name)) if is_on_its_way_out(name, local, upkeep) => {
                Self::Settling
            }
            // While another write is under way, the policy in force may be about to change.
            Self::Waiting(change) if upkeep.is_idle() => {
                let new = change.applied_to(upkeep.ladder(), &local.state().name)?;
                let caught_up = standbys.streaming.iter().filter(|it| it.has_caught_up());
                let names = Vec::from_iter(caught_up.map(|standby| standby.name.clone()));
                let is_there = |name: &str| {
                    local.is_named(name) || names.iter().any(|it| it.eq_ignore_ascii_case(name))
                };
                if !(change.newcomer().is_none_or(is_there)
                    && new.preferred().could_be_satisfied_by(&names))
                {
                    self
                } else if new == *upkeep.ladder() {
                    Self::Settling
                } else {
                    Self::Storing(upkeep.request(new))
                }
            }
            Self::Storing(stored) => match stored.try_recv().map_err(|_| Error::NotPrimary)? {
                Some(outcome) => outcome.map(|_| Self::Settling)?,
                None => self,
            },
            Self::Settling if upkeep.has_one_policy(local) => Self::Done,
            Self::Waiting(_) | Self::Settling | Self::Done => self,
        })
    }
}

fn is_on_its_way_out(name: &str, local: &Local, upkeep: &Upkeep) -> bool {
    let is_in_record =
        |known: &KnownRecord| known.record.nodes().contains(&name.to_ascii_lowercase());
    !upkeep.ladder().preferred().lists(name)
        && !local.is_named(name)
        && local.record.as_ref().is_some_and(is_in_record)
}

#[cfg(test)]
mod tests;
