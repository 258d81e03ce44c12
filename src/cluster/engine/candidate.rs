//! A failover to this node.
//!
//! 1. **Pre-vote.** Read the record, try our own disk, and poll the nodes. None of that deposes anybody,
//!    and a failover that could not succeed ends here. A log that is damaged is first mended, from
//!    whichever nodes can lend. If no operator has asked for the failover, the [election] has a say too.
//! 2. **Raise** the term in the record, and promise it.
//! 3. **Fence** all nodes at once, until enough have reported their logs.
//! 4. **Fetch** the chosen log, unless it is ours. If that fails, choose again without it.
//! 5. **Begin** the term after the last whole record, and store our policy in the record.
//!
//! From step 2 on, a failure leaves the cluster without a primary until the next attempt, which has
//! a higher term. No confirmed commit is lost.

use std::collections::BTreeSet;
use std::task::{Poll, ready};
use std::time::Instant;

use super::action::Request;
use super::canvass::Canvass;
use super::disk::Progress;
use super::election;
use super::loan::Borrower;
use super::local::Local;
use super::outside::{Deadline, Outside, no_answer_in};
use super::record::{Load, Update};
use super::upstream::Upstream;
use crate::cluster::error::Error;
use crate::cluster::failover::codec::Version;
use crate::cluster::failover::{ClusterRecord, Entry, RecordError, Report, Term};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Goal {
    /// Only the first step.
    Check,
    Lead,
    /// Only if the cluster has lost its primary.
    Replace,
    /// Only from the primary of this term, which has invited us and waits only a short while.
    Succeed(Term),
}

#[derive(Debug)]
pub(super) struct Candidate {
    pub(super) request: Request,
    pub(super) goal: Goal,
    /// When it began, or last began to poll.
    since: Instant,
    absent: BTreeSet<String>,
    phase: Phase,
    phase_began: Instant,
    /// `None` until the record has been read.
    canvass: Option<Canvass>,
    /// What the disk had done when we began.
    disk_before: Progress,
    /// `None` until it has been raised.
    term: Option<Term>,
    /// How often the node had found damage when we began. More would make our own report untrue.
    damages: u64,
}

#[derive(Debug)]
enum Phase {
    Loading(Load),
    Mending(Vec<Borrower>),
    Polling,
    /// Until then, a better node may go first.
    Deferring(Deadline),
    Raising(Update),
    /// Our own log is reported like the others, once the disk has settled.
    Reporting,
    /// Holds the standbys' deadline to answer, set once the old primary's report alone allows a choice.
    Fencing(Option<Deadline>),
    Fetching(Box<Upstream>, Report),
    Fetched,
    /// Our disk takes the place of another on the roster, before it says that it is rebuilt.
    Enrolling(Update),
    Beginning,
    TakingOffice(Update),
}

pub(super) enum Outcome {
    CouldLead,
    /// The canvass goes on, since the nodes that have yet to answer should hear of the term too. It
    /// comes with the nodes that are known to be away.
    Leads(Box<Canvass>, BTreeSet<String>),
}

impl Candidate {
    pub(super) fn new(
        outside: &mut Outside,
        local: &mut Local,
        request: Request,
        goal: Goal,
    ) -> Self {
        let (phase, disk_before) =
            (Phase::Loading(Load::begin(outside, local)), local.disk.exercise(outside.now));
        Self {
            request,
            goal,
            since: outside.now,
            absent: BTreeSet::new(),
            phase,
            phase_began: outside.now,
            canvass: None,
            disk_before,
            term: None,
            damages: local.damages,
        }
    }

    pub(super) fn has_raised_the_term(&self) -> bool {
        self.term.is_some()
    }

    /// Whether other nodes should leave the failover to it. A step that hangs must not hold them up.
    pub(super) fn is_going_ahead(&self, outside: &Outside, local: &Local) -> bool {
        let age = outside.now.duration_since(self.phase_began);
        match self.phase {
            Phase::Raising(_) => age < outside.config.presence(),
            Phase::Fetching(..) => !local.is_disk_stalled(outside),
            _ => self.has_raised_the_term() && age < outside.config.hang(),
        }
    }

    /// Fails if there is no longer a reason to depose anybody.
    fn check_goal(&self, outside: &mut Outside, local: &Local) -> Result<(), Error> {
        outside.config.check_priority()?;
        let silence = outside.config.silence();
        match self.goal {
            _ if self.term.is_some() || matches!(self.phase, Phase::Raising(_)) => Ok(()),
            Goal::Check | Goal::Lead => Ok(()),
            Goal::Replace if local.contact.healthy_at > Some(self.since) => {
                Err(Error::HasPrimary(local.state().name.clone()))
            }
            Goal::Succeed(term) if term < local.known_term() => Err(RecordError::Overtaken.into()),
            Goal::Succeed(_) if outside.has_passed(self.since.checked_add(silence)) => {
                Err(no_answer_in(silence).into())
            }
            Goal::Replace | Goal::Succeed(_) => local.check_may_lead(outside),
        }
    }

    pub(super) fn advance(
        &mut self,
        outside: &mut Outside,
        local: &mut Local,
    ) -> Poll<Result<Outcome, Error>> {
        loop {
            match ready!(self.step(outside, local)) {
                Ok(None) => (self.phase_began, outside.must_repeat) = (outside.now, true),
                Ok(Some(outcome)) => return Poll::Ready(Ok(outcome)),
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
    }

    /// Is ready with `None` when it has gone on to the next phase.
    fn step(
        &mut self,
        outside: &mut Outside,
        local: &mut Local,
    ) -> Poll<Result<Option<Outcome>, Error>> {
        self.term.map_or(Ok(()), |term| local.check_promise(term))?;
        local.check_undamaged(self.damages)?;
        self.check_goal(outside, local)?;
        if local.disk.busy_since().is_some_and(|since| outside.check_timeout(since).is_err()) {
            return Poll::Ready(Err(Error::DiskStalled));
        }
        let Some(canvass) = &mut self.canvass else {
            if let Phase::Loading(load) = &self.phase {
                ready!(load.poll(outside, local))?;
                self.phase = Phase::Mending(self.dial_lenders(outside, local));
            }
            if let Phase::Mending(borrowers) = &mut self.phase {
                ready!(mend(borrowers, outside, local));
            }
            return Poll::Ready(self.begin_poll(outside, local).map(|()| None));
        };
        canvass.collect(outside, local)?;
        self.phase = match &mut self.phase {
            Phase::Loading(load) => {
                ready!(load.poll(outside, local))?;
                Phase::Polling
            }
            Phase::Mending(_) => Phase::Polling,
            // A node has seen a later record: either ours is stale, or the store has been rolled back.
            Phase::Polling
                if local
                    .record
                    .as_ref()
                    .is_some_and(|it| !it.record.stamp().follows(&local.state().seen)) =>
            {
                Phase::Loading(Load::begin(outside, local))
            }
            Phase::Polling => {
                let verdict = match self.goal {
                    Goal::Replace => {
                        Some(ready!(election::judge(outside, local, canvass, self.since))?)
                    }
                    Goal::Succeed(_) => ready!(is_still_invited(canvass)).map(|()| None)?,
                    Goal::Check | Goal::Lead => None,
                };
                ready!(poll_is_favourable(canvass, local))?;
                if !local.disk.has_answered_since(self.disk_before) {
                    return Poll::Pending;
                }
                if self.goal == Goal::Check {
                    return Poll::Ready(Ok(Some(Outcome::CouldLead)));
                }
                let election::Verdict { delay, absent } = verdict.unwrap_or_default();
                self.absent = absent;
                Phase::Deferring(outside.after(delay))
            }
            Phase::Deferring(deadline) if !outside.has_passed(*deadline) => return Poll::Pending,
            Phase::Deferring(_) => Phase::Raising(Update::new(outside, false)),
            Phase::Raising(update) => {
                let promised = local.promised().max(local.claimed_term);
                let record = ready!(update.poll(outside, local, |record| {
                    // So two nodes that have noticed together do not depose each other. Nor is a primary
                    // deposed that has just fallen back to a policy for which our poll is not enough.
                    if self.goal != Goal::Lead {
                        record.check_unchanged_since(canvass.record())?;
                    }
                    record.raise_term_beyond(promised)
                }))?;
                self.term = Some(record.term());
                local.promise(outside, record.term());
                canvass.fence_all(outside, local, record);
                Phase::Reporting
            }
            Phase::Reporting | Phase::Fetched | Phase::Beginning if !local.disk.is_settled() => {
                return Poll::Pending;
            }
            Phase::Reporting => {
                canvass.add_own(local);
                Phase::Fencing(None)
            }
            Phase::Fencing(grace) => {
                let is_over = canvass.is_over();
                let Some(choice) = canvass.choice()? else { return Poll::Pending };
                if !choice.has_enough_standbys && !is_over {
                    let grace = *grace.get_or_insert_with(|| outside.after(outside.config.grace()));
                    if !outside.has_passed(grace) {
                        return Poll::Pending;
                    }
                }
                let source = choice.source.clone();
                if local.is_named(&source.name) {
                    Phase::Fetched
                } else {
                    let fetch = Upstream::dial(
                        outside,
                        local,
                        self.request,
                        &source.name,
                        Some(source.log),
                    );
                    Phase::Fetching(Box::new(fetch), source)
                }
            }
            Phase::Fetching(fetch, source) => match ready!(fetch.advance(outside, local)) {
                Ok(()) => Phase::Fetched,
                Err(error) => {
                    canvass.rule_out(source.clone(), error);
                    Phase::Reporting
                }
            },
            Phase::Fetched if local.has_other_disk(&local.state().name, &local.state().runs) => {
                Phase::Enrolling(Update::new(outside, false))
            }
            Phase::Enrolling(update) => {
                let (name, runs) = (local.state().name.clone(), local.state().runs.clone());
                ready!(update.poll(outside, local, |record| {
                    record.enrol(&name, &runs);
                    record.check_term(canvass.record().term())
                }))?;
                Phase::Fetched
            }
            Phase::Fetched => {
                ready!(begin_term(local))?;
                Phase::Beginning
            }
            Phase::Beginning => Phase::TakingOffice(Update::new(outside, false)),
            Phase::TakingOffice(update) => {
                let (name, policy) =
                    (local.state().name.clone(), canvass.record().policy().clone());
                ready!(update.poll(outside, local, |record| {
                    take_office(
                        record,
                        canvass.record().term(),
                        Entry::new(policy.clone(), &name),
                    )?;
                    // Enrolled nodes can vote without another write. A name already enrolled for another
                    // disk is left alone.
                    for Report { name, runs, .. } in canvass.reports() {
                        if !record.has_other_disk(name, runs) {
                            record.enrol(name, runs);
                        }
                    }
                    Ok(())
                }))?;
                return Poll::Ready(Ok(self.canvass.take().map(|canvass| {
                    Outcome::Leads(canvass.into(), std::mem::take(&mut self.absent))
                })));
            }
        };
        Poll::Ready(Ok(None))
    }

    fn dial_lenders(&self, outside: &mut Outside, local: &Local) -> Vec<Borrower> {
        let version = local.state().version();
        let known =
            local.record.iter().filter(|_| local.disk.may_be_mended() && version > Version::One);
        let peers =
            known.flat_map(|known| known.record.nodes()).filter(|node| !local.is_named(node));
        peers.map(|peer| Borrower::new(outside.dial(self.request, &peer, version))).collect()
    }

    fn begin_poll(&mut self, outside: &mut Outside, local: &Local) -> Result<(), Error> {
        let record =
            ClusterRecord::clone(&local.record.as_ref().ok_or(RecordError::Missing)?.record);
        // Only the record that has just been read will do, since the node may have been added a moment ago.
        if !matches!(self.goal, Goal::Check | Goal::Lead) && !record.lets_lead(&local.state().name)
        {
            return Err(Error::MayNotLead("the latest policy does not list it"));
        }
        // A record that could not take the term, or our policy, would fail us after the fence.
        let entry = Entry::new(record.policy().clone(), &local.state().name);
        record
            .changed(|it| it.raise_term_beyond(local.promised()).and_then(|()| it.add(entry)))?
            .encode()?;

        let canvass = self.canvass.insert(Canvass::new(outside, local, self.request, record));
        self.phase = Phase::Polling;
        if self.goal == Goal::Replace {
            self.since = outside.now;
        }
        if canvass.record().identity.is_some() {
            canvass.poll_all(outside, local);
        } else if self.goal != Goal::Lead {
            return Err(Error::NotUpgraded);
        }
        Ok(())
    }

    pub(super) fn abandon(&self, outside: &mut Outside) {
        self.canvass.iter().for_each(|canvass| canvass.abandon(outside));
        match &self.phase {
            Phase::Loading(load) => load.abandon(outside),
            Phase::Mending(borrowers) => {
                borrowers.iter().for_each(|it| outside.links.close(it.link, None))
            }
            Phase::Raising(update) | Phase::Enrolling(update) | Phase::TakingOffice(update) => {
                update.abandon(outside)
            }
            Phase::Fetching(fetch, _) => drop(fetch.close(outside, Ok(()))),
            _ => {}
        }
    }
}

/// Is ready once the log is mended, or none of the peers that answer has what it lacks.
fn mend(borrowers: &mut Vec<Borrower>, outside: &mut Outside, local: &mut Local) -> Poll<()> {
    let mut is_busy = local.mender.as_ref().is_none_or(|mender| mender.wanted().is_none());
    borrowers.retain_mut(|borrower| match borrower.poll(outside, local) {
        Poll::Ready(Err(why)) => {
            outside.links.close(borrower.link, Some(&why));
            false
        }
        outcome => {
            is_busy |= outcome.is_pending();
            true
        }
    });
    if is_busy && local.disk.may_be_mended() {
        return Poll::Pending;
    }
    borrowers.drain(..).for_each(|borrower| outside.links.close(borrower.link, None));
    // An operator has given up on whoever else might lend. A state machine may then have more than
    // the log.
    if local.is_overruled() && local.disk.may_be_mended() {
        local.disk.stop_mending();
        outside.must_repeat = true;
        return Poll::Pending;
    }
    Poll::Ready(())
}

/// An invitation may have been on its way for so long that the primary has given up.
fn is_still_invited(canvass: &Canvass) -> Poll<Result<(), Error>> {
    match canvass.reports().any(|report| report.stance.is_handing_over) {
        true => Poll::Ready(Ok(())),
        false if canvass.is_over() => {
            Poll::Ready(Err(Error::MayNotLead("it is no longer invited")))
        }
        false => Poll::Pending,
    }
}

/// Nodes of version 1 cannot be polled, so there only our own history is looked at.
fn poll_is_favourable(canvass: &mut Canvass, local: &Local) -> Poll<Result<(), Error>> {
    let source = match canvass.record().identity {
        None => local.report(),
        Some(_) => ready!(canvass.choice()?.map_or(Poll::Pending, Poll::Ready)).source.clone(),
    };
    if let Some(history) = &source.history {
        local.next_history(history, Term::new(u64::MAX), source.log.flushed)?;
    }
    Poll::Ready(Ok(()))
}

/// A stream can break off in the middle of a record, so the term starts after the last whole one.
fn begin_term(local: &mut Local) -> Poll<Result<(), Error>> {
    local.disk.find_end();
    let Some(end) = local.disk.found_end() else { return Poll::Pending };
    let (state, durable) = (local.state(), local.disk.durable());
    // After an accepted loss, the best log may lack what the host has applied.
    if durable < local.applying() {
        return Poll::Ready(Err(Error::WouldCutConfirmed {
            start: durable,
            confirmed: local.applying(),
        }));
    }
    // Terms start between records, so no part of a record reaches back into an earlier term.
    if !(local.applied.max(state.synced)..=durable).contains(&end)
        || state.history.last_term(end) != state.history.last_term(durable)
    {
        return Poll::Ready(Err(Error::NotARecordEnd(end)));
    }
    let (history, confirmed) =
        (local.next_history(&state.history, state.promised, end)?, state.confirmed.min(end));
    local.accept_history(end, history, confirmed, true);
    local.disk.note_record_end(end);
    Poll::Ready(Ok(()))
}

fn take_office(record: &mut ClusterRecord, term: Term, entry: Entry) -> Result<(), RecordError> {
    record.check_term(term)?;
    record.term_in_office = Some(term);
    record.add(entry)
}

#[cfg(test)]
mod tests;
