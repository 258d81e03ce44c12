//! A connection that another node has made, until it is clear what becomes of it.
//!
//! Polls, fences and requests to borrow are answered here. A standby is passed to the primary, and
//! a fetch to a [`HandOn`]. If either needs a base first, it gets that here.

use std::task::Poll;
use std::time::Instant;

use super::action::Link;
use super::base_sender::BaseSender;
use super::hand_on::HandOn;
use super::loan::Lender;
use super::local::{FencedBy, Local, refusal_in};
use super::outside::Outside;
use super::reader::Read;
use super::replica::Supply;
use crate::cluster::error::Error;
use crate::cluster::failover::{Report, Stance, Term};
use crate::cluster::protocol::{Fence, Hello, Message};
use crate::limits;
use crate::lsn::Lsn;
use crate::text::excerpt;

/// What the node is doing, as far as a caller cares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Standby,
    /// It has raised the term, and has yet to take office.
    Candidate,
    Primary,
}

#[derive(Debug)]
pub(super) struct Caller {
    pub(super) link: Link,
    /// Who the host says that it is.
    peer: Option<String>,
    asked: Option<Asked>,
    /// Whether we could give a candidate that has polled us the WAL that it lacks.
    trial: Option<Trial>,
    base: Option<BaseSender>,
    /// The name of the peer that the base is for.
    seeded: String,
    /// Ours, for a candidate that polls us.
    stance: Stance,
    /// When it was accepted, until it has said who it is.
    nameless_since: Option<Instant>,
    has_lent: bool,
}

#[derive(Debug)]
enum Asked {
    Hello(Box<Hello>),
    Fetch(Box<Hello>),
    Fence {
        fence: Box<Fence>,
        has_asked_the_store: bool,
    },
    /// The promise is made, and the report waits for it to be durable.
    Report(Term),
    Borrow(Lender),
}

#[derive(Debug)]
enum Trial {
    Reading(Read),
    NeedsBase,
    Over(Result<(), String>),
}

pub(super) enum Outcome {
    Answered,
    Standby(Box<Hello>),
    HandOn(HandOn),
}

impl Caller {
    pub(super) fn new(link: Link, peer: Option<&str>, now: Instant) -> Self {
        Self {
            link,
            peer: peer.map(String::from),
            asked: None,
            trial: None,
            base: None,
            seeded: String::new(),
            stance: Stance::default(),
            nameless_since: peer.is_none().then_some(now),
            has_lent: false,
        }
    }

    /// Whether neither the host nor a whole message has said who it is.
    pub(super) fn is_nameless(&self) -> bool {
        self.nameless_since.is_some()
    }

    /// Its name, while it is being sent a base.
    pub(super) fn seeding(&self) -> Option<&str> {
        self.base.as_ref().map(|_| &*self.seeded)
    }

    pub(super) fn advance(
        &mut self,
        outside: &mut Outside,
        local: &mut Local,
        role: Role,
        stance: Stance,
    ) -> Poll<Result<Outcome, Error>> {
        self.stance = stance;
        let outcome = self.exchange(outside, local, role);
        if let (Poll::Ready(_), Some(Trial::Reading(read))) = (&outcome, &self.trial) {
            read.abandon(outside);
        }
        self.base.take_if(|_| outcome.is_ready()).inspect(|base| base.abandon(outside));
        if let (Poll::Ready(_), Some(Asked::Borrow(lender))) = (&outcome, &self.asked) {
            lender.abandon(outside);
        }
        // A candidate that has polled us or borrowed need not go on.
        let may_leave = (self.trial.is_some() || self.has_lent) && self.asked.is_none();
        outcome.map(|outcome| match outcome {
            Err(Error::Connection(_)) if may_leave => Ok(Outcome::Answered),
            outcome => outcome,
        })
    }

    fn exchange(
        &mut self,
        outside: &mut Outside,
        local: &mut Local,
        role: Role,
    ) -> Poll<Result<Outcome, Error>> {
        loop {
            self.finish_trial(outside, local);
            if let Some(outcome) = self.answer(outside, local, role)? {
                return Poll::Ready(Ok(outcome));
            }
            let is_free =
                self.asked.is_none() && self.base.as_ref().is_none_or(BaseSender::is_complete);
            let asked = match outside.links.next_message(self.link)? {
                None => break,
                Some(Message::Hello(hello)) if is_free => Asked::Hello(self.checked(local, hello)?),
                Some(Message::Fetch(hello)) if is_free => Asked::Fetch(self.checked(local, hello)?),
                Some(Message::Borrow(start, hello)) if is_free => {
                    Asked::Borrow(Lender::new(outside, start, self.checked(local, hello)?))
                }
                Some(Message::Poll(hello)) if is_free && self.trial.is_none() => {
                    let hello = self.checked(local, hello)?;
                    self.nameless_since = None;
                    self.begin_trial(outside, local, &hello);
                    continue;
                }
                Some(Message::Fence(fence)) if is_free => {
                    local.check_peer(&fence.cluster, fence.identity, &fence.seen)?;
                    fence.candidate.iter().try_for_each(|name| self.check_name(name))?;
                    Asked::Fence { fence, has_asked_the_store: false }
                }
                Some(other) => {
                    let refused = refusal_in(other)?;
                    return Poll::Ready(Err(local.heed(outside, refused)));
                }
            };
            (self.asked, self.base, self.nameless_since) = (Some(asked), None, None);
        }
        // A byte now and then must not keep a stranger's connection open.
        self.nameless_since.map_or(Ok(()), |since| outside.check_timeout(since))?;
        if let Some(base) = &mut self.base {
            base.advance(outside, local)?;
            return Poll::Pending;
        }
        match (outside.check_timeout(outside.links.heard_at(self.link)), &self.asked) {
            (Ok(()), _) => Poll::Pending,
            (Err(_), Some(Asked::Report(_) | Asked::Fetch(_))) => {
                Poll::Ready(Err(Error::DiskStalled))
            }
            (Err(error), _) => Poll::Ready(Err(error.into())),
        }
    }

    fn checked(&self, local: &Local, hello: Box<Hello>) -> Result<Box<Hello>, Error> {
        local.check_peer(&hello.cluster, hello.identity, &hello.seen)?;
        self.check_name(&hello.name).map(|()| hello)
    }

    fn check_name(&self, claimed: &str) -> Result<(), Error> {
        match &self.peer {
            Some(known) if !known.eq_ignore_ascii_case(claimed) => {
                Err(Error::WrongPeer { known: known.clone(), claimed: excerpt(claimed) })
            }
            _ if claimed.len() > limits::NAME_BYTES => Err(Error::Unexpected),
            _ => Ok(()),
        }
    }

    /// Returns `None` while the answer has to wait.
    fn answer(
        &mut self,
        outside: &mut Outside,
        local: &mut Local,
        role: Role,
    ) -> Result<Option<Outcome>, Error> {
        let may_report = local.disk.is_dependable() && role != Role::Primary;
        match &mut self.asked {
            None => Ok(None),
            Some(Asked::Borrow(lender)) => {
                if lender.poll(outside, local, self.link)?.is_ready() {
                    (self.asked, self.has_lent) = (None, true);
                }
                Ok(None)
            }
            Some(Asked::Hello(hello)) => match role {
                Role::Standby => Err(Error::NotPrimary),
                Role::Candidate => Ok(None),
                // It will be refused.
                Role::Primary if hello.promised > local.promised() => {
                    Ok(Some(Outcome::Standby(hello.clone())))
                }
                Role::Primary => {
                    let hello = hello.clone();
                    Ok(self.supply(outside, local, &hello)?.then_some(Outcome::Standby(hello)))
                }
            },
            Some(Asked::Fetch(hello)) => {
                local.check_promise(hello.promised)?;
                if hello.promised != local.promised() || role == Role::Primary {
                    return Err(Error::LogChanged);
                }
                let hello = hello.clone();
                let is_ready = may_report && self.supply(outside, local, &hello)?;
                Ok(is_ready
                    .then(|| Outcome::HandOn(HandOn::begin(outside, local, self.link, &hello))))
            }
            Some(Asked::Fence { fence, has_asked_the_store }) => {
                local.check_promise(fence.term)?;
                // The next term is promised at once, so that a failover does not wait for the store.
                if fence.term.get() - 1 > local.known_term().get() {
                    if !std::mem::replace(has_asked_the_store, true) {
                        local.hear_of(outside, fence.term);
                    }
                    return local.rumour.map(|_| None).ok_or(Error::UnknownTerm(fence.term));
                }
                if role == Role::Primary && fence.term == local.state().history.term() {
                    return Err(Error::Unexpected);
                }
                let term = fence.term;
                local.promise(outside, term);
                local.note_stamp(&fence.seen);
                if let Some(candidate) = fence.candidate.take() {
                    local.contact.hear(&candidate, outside.now, true);
                    local.fenced_by = Some(FencedBy { term, candidate, has_been_dialled: false });
                }
                (self.asked, outside.must_repeat) = (Some(Asked::Report(term)), true);
                Ok(None)
            }
            Some(Asked::Report(term)) => {
                local.check_promise(*term)?;
                Ok(may_report.then(|| {
                    outside.links.send(self.link, &Message::Report(self.report(local)));
                    Outcome::Answered
                }))
            }
        }
    }

    /// Returns whether the peer can go on with WAL alone. If not, its base is begun.
    fn supply(
        &mut self,
        outside: &Outside,
        local: &mut Local,
        hello: &Hello,
    ) -> Result<bool, Error> {
        let Supply::Wal(start) = local.supply_for(hello)? else {
            (self.asked, self.base) = (None, Some(BaseSender::new(outside, local, self.link)));
            self.seeded.clone_from(&hello.name);
            return Ok(false);
        };
        local.hold(outside, self.link, start, 0);
        Ok(true)
    }

    /// Reads the first byte that the candidate lacks, since that may be trimmed, or unreadable.
    fn begin_trial(&mut self, outside: &mut Outside, local: &Local, hello: &Hello) {
        match local.supply_for(hello) {
            Ok(Supply::Wal(start)) if start < local.disk.durable() => {
                let byte = start..Lsn::new(start.get() + 1);
                self.trial =
                    Some(Trial::Reading(Read::new(outside, byte, local.disk.generation())));
            }
            Ok(Supply::Wal(_)) => self.end_trial(outside, local, Trial::Over(Ok(()))),
            Ok(Supply::Base) => self.end_trial(outside, local, Trial::NeedsBase),
            Err(error) => self.end_trial(outside, local, Trial::Over(Err(error.to_string()))),
        }
    }

    fn finish_trial(&mut self, outside: &mut Outside, local: &Local) {
        let Some(Trial::Reading(read)) = &mut self.trial else { return };
        let Poll::Ready(outcome) = read.poll(outside, &local.disk) else { return };
        read.abandon(outside);
        let trial = match outcome {
            Err(Error::Trimmed { .. }) if local.machine.is_some() => Trial::NeedsBase,
            // The read has found damage, and our report now leaves that WAL out.
            Err(Error::LogChanged) if local.disk.has_set_aside() => Trial::Over(Ok(())),
            outcome => Trial::Over(outcome.map(drop).map_err(|error| error.to_string())),
        };
        self.end_trial(outside, local, trial);
    }

    fn end_trial(&mut self, outside: &mut Outside, local: &Local, outcome: Trial) {
        self.trial = Some(outcome);
        outside.links.send(self.link, &Message::Polled(self.report(local)));
    }

    fn report(&self, local: &Local) -> Box<Report> {
        let report = Report { stance: self.stance, ..local.report() };
        Box::new(match &self.trial {
            Some(Trial::Reading(_) | Trial::NeedsBase) => Report { is_slow: true, ..report },
            Some(Trial::Over(Err(why))) => Report { unreadable: Some(why.clone()), ..report },
            Some(Trial::Over(Ok(()))) | None => report,
        })
    }
}

#[cfg(test)]
mod tests;
