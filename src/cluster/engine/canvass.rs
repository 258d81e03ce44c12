//! Asks all the other nodes at once what they hold: first in a poll, and then with a fence.
//!
//! The fence goes over the poll's connection, if that still stands. Only the links that have news are
//! looked at, and the verdict is worked out again only after a new report. So a record with thousands of
//! names that are out of reach costs O(names).

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::action::{Link, Request};
use super::local::{Local, refusal_in};
use super::outside::{Outside, no_answer_in};
use crate::cluster::error::Error;
use crate::cluster::failover::{Choice, ClusterRecord, Refusal, Report, Reports, Term};
use crate::cluster::protocol::{Fence, Message};
use crate::lsn::Lsn;
use crate::text::excerpt;

#[derive(Debug)]
pub(super) struct Canvass {
    request: Request,
    reports: Reports,
    /// `None` during the poll.
    fenced_for: Option<Term>,
    /// Each with the name that was dialled.
    links: BTreeMap<Link, String>,
    unanswered: BTreeSet<Link>,
    since: Instant,
    failures: Vec<Error>,
    verdict: Option<Result<Choice, Refusal>>,
}

impl Canvass {
    /// It has asked nobody yet.
    pub(super) fn new(
        outside: &Outside,
        local: &Local,
        request: Request,
        record: ClusterRecord,
    ) -> Self {
        Self {
            request,
            reports: Reports::new(record, &local.state().name),
            fenced_for: None,
            links: BTreeMap::new(),
            unanswered: BTreeSet::new(),
            since: outside.now,
            failures: Vec::new(),
            verdict: None,
        }
    }

    pub(super) fn record(&self) -> &ClusterRecord {
        self.reports.record()
    }

    pub(super) fn reports(&self) -> impl Iterator<Item = &Report> {
        self.reports.iter()
    }

    pub(super) fn poll_all(&mut self, outside: &mut Outside, local: &Local) {
        self.ask_all(outside, local, &Message::Poll(local.hello()));
        self.add_own(local);
    }

    /// A candidate whose state machine is lost cannot go on from its own log.
    pub(super) fn add_own(&mut self, local: &Local) {
        // A refusal should name the file.
        let damage = local.last_damage.clone().filter(|_| local.disk.has_set_aside());
        self.failures.extend(damage.map(|it| Error::Damaged(it).with_peer(&local.state().name)));
        match local.check_machine() {
            Ok(()) => self.add(local.report()),
            Err(why) => self.rule_out(local.report(), why.with_peer(&local.state().name)),
        }
    }

    /// `record` is the one in which we have raised the term. The poll's answers count no more.
    pub(super) fn fence_all(
        &mut self,
        outside: &mut Outside,
        local: &Local,
        record: ClusterRecord,
    ) {
        let fence = Fence {
            cluster: record.cluster().to_owned(),
            term: record.term(),
            identity: record.identity,
            seen: record.stamp(),
            candidate: Some(local.state().name.clone()),
        };
        let (links, fenced_for) = (std::mem::take(&mut self.links), Some(fence.term));
        *self = Self { links, fenced_for, ..Self::new(outside, local, self.request, record) };
        self.ask_all(outside, local, &Message::Fence(Box::new(fence)));
    }

    fn ask_all(&mut self, outside: &mut Outside, local: &Local, question: &Message<'_>) {
        let mut unlinked = self.record().nodes();
        self.links.values().for_each(|node| _ = unlinked.remove(node));
        for node in unlinked.into_iter().filter(|node| !local.is_named(node)) {
            self.links.insert(outside.dial(self.request, &node, local.state().version()), node);
        }
        self.links.keys().for_each(|&link| outside.links.send(link, question));
        (self.unanswered, self.since) = (self.links.keys().copied().collect(), outside.now);
    }

    fn add(&mut self, mut report: Report) {
        // In a poll the logs are still growing, so one node's mark may be beyond another's end.
        if self.fenced_for.is_none() {
            report.confirmed = Lsn::ZERO;
        }
        self.reports.add(report);
        self.verdict = None;
    }

    /// The log of `source` could not be fetched.
    pub(super) fn rule_out(&mut self, source: Report, why: Error) {
        self.add(Report { unreadable: Some(why.to_string()), ..source });
        self.failures.push(why);
    }

    /// Takes the answers that have come. Fails if a node has seen a later record than ours: the
    /// policies in ours may then not be all.
    pub(super) fn collect(
        &mut self,
        outside: &mut Outside,
        local: &mut Local,
    ) -> Result<(), Error> {
        let news = outside.links.news().iter().filter(|link| self.links.contains_key(link));
        for link in Vec::from_iter(news.copied()) {
            match self.hear(outside, local, link) {
                Err(Error::RecordWentBack) => {
                    return Err(Error::RecordWentBack.with_peer(&self.links[&link]));
                }
                Err(error) => self.close(outside, link, Some(error)),
                Ok(()) if self.fenced_for.is_some() && !self.unanswered.contains(&link) => {
                    self.close(outside, link, None)
                }
                Ok(()) => {}
            }
        }
        if !self.is_over() && outside.check_timeout(self.since).is_err() {
            self.give_up(outside, outside.config.timeout);
        }
        Ok(())
    }

    /// Stops waiting for the nodes that have not answered in this `time`.
    pub(super) fn give_up(&mut self, outside: &mut Outside, time: Duration) {
        for link in self.unanswered.clone() {
            self.close(outside, link, Some(no_answer_in(time).into()));
        }
    }

    fn hear(&mut self, outside: &mut Outside, local: &mut Local, link: Link) -> Result<(), Error> {
        while let Some(message) = outside.links.next_message(link)? {
            let report = match (message, self.fenced_for) {
                (Message::Polled(_), Some(_)) => continue,
                (Message::Polled(report), None) => *report,
                (Message::Report(report), Some(term)) if report.promised == term => *report,
                (other, _) => {
                    let refused = refusal_in(other)?;
                    return Err(local.heed(outside, refused));
                }
            };
            let node = &self.links[&link];
            if report.cluster != local.state().cluster {
                return Err(Error::OtherCluster(excerpt(&report.cluster)));
            }
            if !report.name.eq_ignore_ascii_case(node) {
                return Err(Error::WrongPeer {
                    known: node.clone(),
                    claimed: excerpt(&report.name),
                });
            }
            local.note_stamp(&report.seen);
            local.note_claim(report.promised);
            let unreadable = report.unreadable.clone().map(Error::PeerRefused);
            self.failures.extend(unreadable.map(|error| error.with_peer(node)));
            self.add(report);
            self.unanswered.remove(&link);
            break;
        }
        Ok(())
    }

    fn close(&mut self, outside: &mut Outside, link: Link, failure: Option<Error>) {
        outside.links.close(link, failure.as_ref());
        let node = self.links.remove(&link).unwrap_or_default();
        if self.unanswered.remove(&link) {
            self.failures.extend(failure.map(|error| error.with_peer(&node)));
        }
    }

    /// Whether every node has answered or failed.
    pub(super) fn is_over(&self) -> bool {
        self.unanswered.is_empty()
    }

    /// Returns `None` while there is no choice yet, and more answers may come.
    pub(super) fn choice(&mut self) -> Result<Option<&Choice>, Error> {
        match self.verdict.get_or_insert_with(|| self.reports.choose()) {
            Err(refusal) if self.unanswered.is_empty() => {
                let refusal = refusal.clone();
                Err(self.refuse(refusal))
            }
            _ => Ok(self.verdict.as_ref().and_then(|verdict| verdict.as_ref().ok())),
        }
    }

    pub(super) fn refuse(&mut self, refusal: Refusal) -> Error {
        let stalled = self.reports.iter().filter(|report| report.stance.is_stalled);
        self.failures.extend(stalled.map(|report| Error::DiskStalled.with_peer(&report.name)));
        let mut failures = std::mem::take(&mut self.failures);
        failures.sort_by_cached_key(Error::to_string);
        Error::Refused { reason: refusal.to_string(), failures }
    }

    pub(super) fn abandon(&self, outside: &mut Outside) {
        self.links.keys().for_each(|&link| outside.links.close(link, None));
    }
}
