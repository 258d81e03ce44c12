//! Who may stream and vote under a name.
//!
//! A failover takes one node's word for all that was voted for under its name. That would be wrong
//! if two nodes had the name, or if one had come back with an older disk. So:
//!
//! - A name has one connection. A second process that claims it is refused if the first still
//!   answers, and otherwise takes its place.
//! - A run of a node streams only once the record's *roster* has it under its name. A failover counts
//!   no disk but the one that has had that run.
//! - A disk that is not on the roster, or that lacks what the name has voted for in this term, gets
//!   in only while it is rebuilding.

use std::collections::BTreeMap;
use std::task::{Poll, ready};
use std::time::Instant;

use super::standby::Standby;
use crate::cluster::engine::action::Link;
use crate::cluster::engine::local::{Local, refusal_in};
use crate::cluster::engine::outside::{Deadline, Outside};
use crate::cluster::error::Error;
use crate::cluster::failover::Id;
use crate::cluster::protocol::Hello;
use crate::coordinator::SyncRep;
use crate::lsn::Lsn;

#[derive(Debug, Default)]
pub(super) struct Standbys {
    pub(super) streaming: Vec<Standby>,
    /// In the order in which they came.
    applicants: Vec<Applicant>,
    by_name: BTreeMap<String, Name>,
}

#[derive(Debug)]
struct Applicant {
    link: Link,
    name: String,
    hello: Box<Hello>,
    since: Instant,
    /// The probe that the holder of its name has been sent, and how long that has to answer.
    probe: Option<(u64, Deadline)>,
    awaits_roster: bool,
}

/// What is remembered of a name between its connections.
#[derive(Debug, Default)]
struct Name {
    voted: Lsn,
    /// A process that was found running beside the holder, and until when the name is kept from it.
    rival: Option<(Id, Deadline)>,
}

impl Standbys {
    pub(super) fn apply(&mut self, outside: &Outside, link: Link, hello: Box<Hello>) {
        let (name, since) = (hello.name.to_ascii_lowercase(), outside.now);
        self.applicants.push(Applicant {
            link,
            name,
            hello,
            since,
            probe: None,
            awaits_roster: false,
        });
    }

    /// The runs that the roster should have: those that stream, and those that wait only for that.
    pub(super) fn runs(&self) -> impl Iterator<Item = (&str, Id)> {
        let waiting = self.applicants.iter().filter(|it| it.awaits_roster);
        let streaming = self.streaming.iter().map(|it| (&*it.name, it.run));
        let all = streaming.chain(waiting.map(|it| (&*it.name, it.hello.runs.latest())));
        all.filter_map(|(name, run)| Some((name, run?)))
    }

    pub(super) fn await_roster(&self) -> bool {
        self.applicants.iter().any(|applicant| applicant.awaits_roster)
    }

    /// Calls `step` on each standby that streams, and hangs up on those for which it fails.
    pub(super) fn each(
        &mut self,
        outside: &mut Outside,
        mut step: impl FnMut(&mut Standby, &mut Outside) -> Result<(), Error>,
    ) {
        let mut index = 0;
        while let Some(standby) = self.streaming.get_mut(index) {
            match step(standby, outside) {
                Ok(()) => index += 1,
                Err(why) => self.hang_up(outside, index, why),
            }
        }
    }

    fn hang_up(&mut self, outside: &mut Outside, index: usize, why: Error) {
        let standby = self.streaming.remove(index);
        let name = self.by_name.entry(standby.name.clone()).or_default();
        name.voted = name.voted.max(standby.flushed());
        name.rival.iter_mut().for_each(|(_, until)| *until = outside.after_timeout());
        standby.hang_up(outside, why);
    }

    pub(super) fn hang_up_on_all(&mut self, outside: &mut Outside, why: impl Fn() -> Error) {
        self.each(outside, |_, _| Err(why()));
        self.applicants.drain(..).for_each(|applicant| outside.hang_up(applicant.link, Err(why())));
    }

    /// Welcomes or refuses the applicants that need wait no longer.
    pub(super) fn admit(
        &mut self,
        outside: &mut Outside,
        local: &mut Local,
        rep: &SyncRep,
        is_on_roster: impl Fn(&Local, &str, Id) -> bool,
    ) {
        for mut applicant in std::mem::take(&mut self.applicants) {
            let Poll::Ready(verdict) = self.examine(outside, local, &mut applicant, &is_on_roster)
            else {
                self.applicants.push(applicant);
                continue;
            };
            let Applicant { link, hello, .. } = applicant;
            match verdict.and_then(|()| Standby::welcome(outside, local, rep, link, &hello)) {
                Ok(standby) => self.streaming.push(standby),
                Err(why) => outside.hang_up(link, Err(why)),
            }
            outside.must_repeat = true;
        }
    }

    fn examine(
        &mut self,
        outside: &mut Outside,
        local: &mut Local,
        applicant: &mut Applicant,
        is_on_roster: impl Fn(&Local, &str, Id) -> bool,
    ) -> Poll<Result<(), Error>> {
        if let Some(message) = outside.links.next_message(applicant.link)? {
            let refused = refusal_in(message)?;
            return Poll::Ready(Err(local.heed(outside, refused)));
        }
        outside.check_timeout(applicant.since)?;
        let promised = applicant.hello.promised.max(applicant.hello.history.term());
        if promised > local.promised() {
            local.note_claim(promised);
            local.hear_of(outside, promised);
            return Poll::Ready(Err(Error::NotPrimary));
        }
        // A failover assumes that the primary's own name has cast no vote.
        if local.is_named(&applicant.name) {
            return Poll::Ready(Err(Error::NameInUse(applicant.name.clone())));
        }
        if self.applicants.iter().any(|earlier| earlier.name == applicant.name) {
            return Poll::Pending;
        }
        ready!(self.make_way(outside, applicant))?;

        let Applicant { name, hello, .. } = &*applicant;
        let is_other_disk = local.has_other_disk(name, &hello.runs);
        let Some(run) = hello.runs.latest() else {
            return Poll::Ready(if is_other_disk { Err(Error::NotUpgraded) } else { Ok(()) });
        };
        let voted = self.by_name.get(name).map_or(Lsn::ZERO, |name| name.voted);
        if !hello.is_rebuilding && (is_other_disk || hello.flushed < voted) {
            return Poll::Ready(Err(Error::MustRebuild(name.clone())));
        }
        applicant.awaits_roster = !is_on_roster(local, name, run);
        if applicant.awaits_roster { Poll::Pending } else { Poll::Ready(Ok(())) }
    }

    /// Is ready once the applicant's name has no other connection, or fails if the current holder keeps the
    /// name.
    fn make_way(
        &mut self,
        outside: &mut Outside,
        applicant: &mut Applicant,
    ) -> Poll<Result<(), Error>> {
        let (name, run) = (&applicant.name, applicant.hello.runs.latest());
        let index = self.streaming.iter().position(|holder| holder.name == *name);
        let rival =
            self.by_name.get(name).and_then(|name| name.rival).filter(|it| Some(it.0) == run);
        if rival
            .is_some_and(|(_, until)| index.is_some() || until.is_none_or(|it| outside.now < it))
        {
            return Poll::Ready(Err(Error::NameInUse(name.clone())));
        }
        let Some(index) = index else { return Poll::Ready(Ok(())) };
        let holder = &mut self.streaming[index];
        // The same process has given up its old connection. And version 1 has no probes.
        if let Some(run) = run.filter(|&run| holder.run.is_some_and(|other| other != run)) {
            let (probe, deadline) = *(applicant.probe).get_or_insert_with(|| {
                (holder.probe(outside), outside.after(outside.config.moment()))
            });
            if holder.has_echoed(probe) {
                // Hang up on the holder too, so that its host learns of the clash. The name is reserved
                // until it reconnects.
                self.by_name.entry(name.clone()).or_default().rival = Some((run, None));
                self.hang_up(outside, index, Error::NameInUse(name.clone()));
                return Poll::Ready(Err(Error::NameInUse(name.clone())));
            }
            if !outside.has_passed(deadline) {
                return Poll::Pending;
            }
        }
        self.hang_up(outside, index, Error::Replaced);
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests;
