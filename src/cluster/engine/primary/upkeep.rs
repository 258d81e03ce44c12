//! Keeps the cluster record in step with the primary. Commits never wait for it.
//!
//! One write is under way at a time, and only in our own term (rule 9). Each write also brings the rest of
//! the record up to date.

use std::collections::{BTreeSet, VecDeque};
use std::task::{Poll, Waker};

use futures_channel::oneshot;

use super::admission::Standbys;
use crate::cluster::engine::journal;
use crate::cluster::engine::local::{KnownRecord, Local};
use crate::cluster::engine::outside::{Deadline, Outside};
use crate::cluster::engine::record::{Update, warn};
use crate::cluster::error::Error;
use crate::cluster::failover::{ClusterRecord, Entry, Id, Ladder, RecordError};
use crate::cluster::leader::{Leader, PolicyRequest};
use crate::policy::Policy;
use crate::walsnd::PolicyVersion;

#[derive(Debug)]
pub(super) struct Upkeep {
    /// The policy in force is one of these.
    ladder: Ladder,
    requests: VecDeque<Change>,
    writing: Option<(Update, Option<Change>)>,
    /// Whether a swap of ours may yet land. The next write defeats or corrects it.
    is_in_doubt: bool,
    /// The names whose runs that swap, or the one under way, would change.
    names_in_doubt: BTreeSet<String>,
    retry_at: Deadline,
    /// The other nodes that the record names.
    peers: BTreeSet<String>,
}

#[derive(Debug)]
struct Change {
    ladder: Ladder,
    policy: Policy,
    /// `None` for a fallback or a return, which nobody has asked for.
    answer: Option<oneshot::Sender<Result<PolicyVersion, Error>>>,
}

impl Change {
    fn asked((ladder, answer): PolicyRequest) -> Self {
        Self { policy: ladder.preferred().clone(), ladder, answer: Some(answer) }
    }
}

impl Upkeep {
    pub(super) fn new(outside: &Outside, local: &Local, ladder: Ladder) -> Self {
        Self {
            ladder,
            requests: VecDeque::new(),
            writing: None,
            is_in_doubt: false,
            names_in_doubt: BTreeSet::new(),
            retry_at: Some(outside.now),
            peers: peers(local),
        }
    }

    pub(super) fn is_on_roster(&self, local: &Local, name: &str, run: Id) -> bool {
        !self.names_in_doubt.contains(name)
            && local
                .record
                .as_ref()
                .is_some_and(|known| known.record.roster.get(name) == Some(&run))
    }

    pub(super) fn ladder(&self) -> &Ladder {
        &self.ladder
    }

    pub(super) fn is_idle(&self) -> bool {
        self.requests.is_empty() && self.writing.is_none()
    }

    /// Whether the record has the policy in force alone, and no swap of ours could add another.
    pub(super) fn has_one_policy(&self, local: &Local) -> bool {
        let has_one =
            |known: &KnownRecord| known.record.entries().len() == 1 && !known.has_gone_back;
        self.is_idle() && !self.is_in_doubt && local.record.as_ref().is_some_and(has_one)
    }

    /// As [`Leader::set_policy`] does.
    pub(super) fn request(
        &mut self,
        ladder: Ladder,
    ) -> oneshot::Receiver<Result<PolicyVersion, Error>> {
        let (answer, answered) = oneshot::channel();
        self.requests.push_back(Change::asked((ladder, answer)));
        answered
    }

    /// Puts another policy of the ladder in force, like any change of policy (rules 8 to 10). So the
    /// store decides between this and a failover: whichever swaps first wins.
    pub(super) fn shift_to(&mut self, policy: Policy) {
        self.requests.push_back(Change { ladder: self.ladder.clone(), policy, answer: None });
    }

    pub(super) fn advance(
        &mut self,
        outside: &mut Outside,
        local: &mut Local,
        leader: &Leader,
        standbys: &Standbys,
        waker: &Waker,
    ) {
        self.requests.extend(leader.policies().take(waker).into_iter().map(Change::asked));
        if self.writing.is_none() {
            let request = self.requests.pop_front();
            let is_old = local.record.as_ref().is_none_or(|known| known.record.identity.is_none());
            // A record of version 1 has no place for fallbacks.
            if is_old && request.as_ref().is_some_and(|it| !it.ladder.fallbacks().is_empty()) {
                request.and_then(|it| it.answer).map(|answer| answer.send(Err(Error::NotUpgraded)));
                outside.must_repeat = true;
                return;
            }
            if request.is_some()
                || (self.is_untidy(local, leader, standbys) && outside.has_passed(self.retry_at))
            {
                self.writing = Some((Update::new(outside, true), request));
            }
        }
        let Some((mut update, request)) = self.writing.take() else { return };
        let (me, my_run) = (local.state().name.clone(), local.state().runs.latest());
        let outcome = update.poll(outside, local, |record| {
            record.check_term(leader.term())?;
            let in_force = || Entry::new(leader.rep().policy(), &me);
            match &request {
                Some(change) => record.add_if_room(Entry::new(change.policy.clone(), &me))?,
                // Older policies go only once ours is established (rule 10).
                None if leader.rep().is_established() => record.keep_only(in_force())?,
                None => record.add(in_force())?,
            }
            record.set_ladder(request.as_ref().map_or(&self.ladder, |change| &change.ladder));
            if self.may_migrate(standbys) {
                record.migrate();
            }
            self.enrol(record, standbys.runs().chain(my_run.map(|run| (&*me, run))));
            Ok(())
        });
        let Poll::Ready(outcome) = outcome else {
            self.writing = Some((update, request));
            return;
        };

        outside.must_repeat = true;
        if let Err(error) = &outcome {
            self.is_in_doubt |= matches!(error, RecordError::Store(_));
            self.retry_at = outside.after(outside.config.moment());
        } else {
            (self.is_in_doubt, self.names_in_doubt, self.peers) =
                (false, BTreeSet::new(), peers(local));
        }
        match (request, outcome) {
            // A policy is in the record before it is in force (rule 8).
            (Some(Change { ladder, policy, answer }), Ok(_)) => {
                let is_preferred = policy == *ladder.preferred();
                let what = if is_preferred { "the policy is" } else { "the policy falls back to" };
                journal::note(local, what, &policy);
                self.ladder = ladder;
                let version = leader.rep().0.set_policy(policy);
                answer.map(|answer| answer.send(Ok(version)));
            }
            (Some(Change { answer: Some(answer), .. }), Err(error)) => {
                drop(answer.send(Err(error.into())))
            }
            (_, Err(error)) => warn(local, &error),
            (None, Ok(_)) => {}
        }
    }

    fn is_untidy(&self, local: &Local, leader: &Leader, standbys: &Standbys) -> bool {
        let Some(known) = &local.record else { return false };
        self.is_in_doubt
            || known.has_gone_back
            || standbys.await_roster()
            || (known.record.entries().len() > 1 && leader.rep().is_established())
            || (known.record.identity.is_none() && self.may_migrate(standbys))
    }

    /// Whether every node that might need to read the record can read version 2.
    fn may_migrate(&self, standbys: &Standbys) -> bool {
        let is_streaming = |peer: &String| standbys.streaming.iter().any(|it| it.name == *peer);
        standbys.streaming.iter().all(|it| it.speaks_latest_version)
            && self.peers.iter().all(is_streaming)
    }

    /// Puts `runs` on the roster, and takes off the other names that no policy lists.
    fn enrol<'a>(&mut self, record: &mut ClusterRecord, runs: impl Iterator<Item = (&'a str, Id)>) {
        let (before, listed) = (record.roster.clone(), record.nodes());
        record.roster.retain(|name, _| listed.contains(name));
        for (name, run) in runs.map(|(name, run)| (name.to_ascii_lowercase(), run)) {
            if before.get(&name) != Some(&run) {
                self.names_in_doubt.insert(name.clone());
            }
            record.roster.insert(name, run);
        }
    }

    pub(super) fn abandon(&self, outside: &mut Outside) {
        self.writing.iter().for_each(|(update, _)| update.abandon(outside));
    }
}

fn peers(local: &Local) -> BTreeSet<String> {
    let nodes = local.record.iter().flat_map(|known| known.record.nodes());
    nodes.filter(|node| !local.is_named(node)).collect()
}

#[cfg(test)]
mod tests;
