//! Which log the next term starts from, and whether that can be known yet.
//!
//! A failover fences nodes until those that are left could not satisfy any policy in the record. It
//! then chooses the log with the latest last term, and of those the longest.
//!
//! That log has every confirmed commit:
//!
//! 1. The commit is on a set of nodes that satisfies a policy in the record. The unfenced nodes
//!    satisfy none, so one of that set is fenced.
//! 2. That node voted, so it had reached the start of the term that confirmed the commit. Its last
//!    term is therefore that one, or later.
//! 3. A log with the same last term that is no shorter has the commit too.
//! 4. So has a log with a later last term, since that term's primary was chosen in this same way.
//!
//! The old primary can confirm nothing more, since fenced nodes no longer reply to it.
//!
//! The best log may be of no use: it cannot be read, or it lacks what another node knows was
//! confirmed, because some disk has lost WAL. It is then *passed over*, and its node counts as not
//! fenced. The argument holds for the nodes that are left.
//!
//! A node that has found damage does not count as fenced either (rule 12), with one exception. If it
//! knows where its log ended before, the argument holds for that log, though it cannot be read.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;

use super::codec::{fields, versioned};
use super::{ClusterRecord, Entry, FormerEnd, History, LogEnd, NodeState, Runs, Stamp, Term};
use crate::lsn::Lsn;
use crate::policy::Policy;
use crate::text::Inert;

/// What a node holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Report {
    pub(crate) cluster: String,
    pub(crate) promised: Term,
    pub(crate) name: String,
    pub(crate) log: LogEnd,
    pub(crate) is_rebuilding: bool,
    pub(crate) runs: Runs,
    pub(crate) seen: Stamp,
    pub(crate) history: Option<History>,
    /// `confirmed`, `losses` and `former_end` are as in the node's [`NodeState`].
    pub(crate) confirmed: Lsn,
    pub(crate) losses: u64,
    pub(crate) former_end: Option<FormerEnd>,
    /// Why it could not read the WAL that the asker lacks.
    pub(crate) unreadable: Option<String>,
    /// Whether that read has yet to finish, or the asker would need a base.
    pub(crate) is_slow: bool,
    pub(crate) stance: Stance,
}

/// What a node that is polled says of an automatic failover. Safety never rests on this.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Stance {
    /// It is a healthy primary, is taking over, or has just heard from such a node.
    pub(crate) has_primary: bool,
    /// It is the primary, and waits for its successor.
    pub(crate) is_handing_over: bool,
    /// Its disk is slow to answer, so it may be unable to promise or to vote.
    pub(crate) is_stalled: bool,
    /// Zero if it would not take over by itself.
    pub(crate) priority: u64,
}

fields!(Stance { has_primary, is_handing_over, is_stalled, priority });

versioned!(Report { cluster, promised, name, log, is_rebuilding } and {
    runs, seen, history, confirmed, losses, unreadable, is_slow, former_end, stance
});

impl Report {
    pub(crate) fn of(state: &NodeState, flushed: Lsn) -> Self {
        Self {
            cluster: state.cluster.clone(),
            promised: state.promised,
            name: state.name.clone(),
            log: LogEnd::of(&state.history, flushed),
            is_rebuilding: state.is_rebuilding(),
            runs: state.runs.clone(),
            seen: state.seen.clone(),
            history: Some(state.history.clone()),
            confirmed: state.confirmed,
            losses: state.losses,
            former_end: state.former_end,
            unreadable: None,
            is_slow: false,
            stance: Stance::default(),
        }
    }

    /// What its log lacks of that of `other`, up to `end`. Version 1 cannot tell.
    fn lacks_of(&self, other: &Self, end: Lsn) -> Option<Range<Lsn>> {
        let (ours, theirs) = self.history.as_ref().zip(other.history.as_ref())?;
        Some(theirs.confirmed_in(end, ours, self.log.flushed)..end).filter(|it| !it.is_empty())
    }
}

/// The log that a new term must start from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Choice {
    /// The report of the node to fetch it from, which may be the candidate itself.
    pub(crate) source: Report,
    /// If false, the choice relies on an old primary's report alone, and its log may have undetected
    /// damage.
    pub(crate) has_enough_standbys: bool,
}

/// The reports that a candidate has collected, its own among them.
#[derive(Debug)]
pub(crate) struct Reports {
    /// As it was when the term was raised. No primary can have added a policy since.
    record: ClusterRecord,
    /// Every name here is in ASCII lower case.
    candidate: String,
    by_name: BTreeMap<String, Report>,
}

impl Reports {
    pub(crate) fn new(record: ClusterRecord, candidate: &str) -> Self {
        Self { record, candidate: candidate.to_ascii_lowercase(), by_name: BTreeMap::new() }
    }

    pub(crate) fn record(&self) -> &ClusterRecord {
        &self.record
    }

    /// It replaces any earlier report of that node.
    pub(crate) fn add(&mut self, report: Report) {
        self.by_name.insert(report.name.to_ascii_lowercase(), report);
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Report> {
        self.by_name.values()
    }

    pub(crate) fn choose(&self) -> Result<Choice, Refusal> {
        let is_readable = |report: &Report| report.unreadable.is_none();
        let is_prompt = |report: &Report| is_readable(report) && !report.is_slow;
        let is_binding = |report: &Report| report.losses >= self.record.stamp().losses;
        // A read that hangs would hold the failover up for a whole timeout.
        (self.choose_among(is_prompt, |_| true).ok().filter(|choice| choice.has_enough_standbys))
            .map_or_else(|| self.choose_among(is_readable, |_| true), Ok)
            // Even after an operator has accepted a loss, give up confirmed WAL only if no log has it all.
            .or_else(|_| self.choose_among(is_readable, is_binding))
    }

    /// The best log that `is_usable` and has all the WAL that is confirmed in any report that `counts`.
    fn choose_among(
        &self,
        is_usable: impl Fn(&Report) -> bool,
        counts: impl Fn(&Report) -> bool,
    ) -> Result<Choice, Refusal> {
        let old_primary = self.record.latest().primary();
        let mut ranked = Vec::from_iter(&self.by_name);
        // Among equal logs, one that needs no fetch. And the old primary is the likeliest to be ill.
        ranked.sort_by_key(|&(name, report)| {
            (Reverse(report.log), *name != self.candidate, Some(name) == old_primary.as_ref())
        });
        let marks = self.by_name.values().filter(|report| counts(report));
        let lacks = |report: &Report| {
            let missing = |other: &Report| report.lacks_of(other, other.confirmed);
            let other =
                marks.clone().filter(|it| missing(it).is_some()).max_by_key(|it| it.confirmed)?;
            Some(Refusal::ConfirmedWalMissing {
                node: other.name.clone(),
                missing: missing(other)?,
            })
        };
        let mut usable = ranked.iter().map(|&(_, report)| report).filter(|it| is_usable(it));
        let Some(source) = usable.clone().find(|report| lacks(report).is_none()) else {
            return Err(usable.next().and_then(lacks).unwrap_or(Refusal::NoUsableLog));
        };

        let has_reported = |name: &str| {
            self.by_name
                .get(name)
                .is_some_and(|report| report.log <= source.log || is_usable(report))
        };
        let is_fenced = |name: &str| {
            self.by_name
                .get(name)
                .is_some_and(|report| report.log <= source.log && self.vouches(report, source))
        };
        self.check(source, &has_reported, &is_fenced)?;
        let mut entries = self.record.entries().iter();
        let has_enough_standbys =
            entries.all(|entry| still_needed(entry, &has_reported, &is_fenced).is_none());
        Ok(Choice { source: source.clone(), has_enough_standbys })
    }

    /// Whether the node, or else `source`, has all that was voted for under its name.
    fn vouches(&self, report: &Report, source: &Report) -> bool {
        let is_covered = report.former_end.is_some_and(|it| it.is_exact && it.log <= source.log);
        (!report.is_rebuilding || is_covered)
            && !self.record.has_other_disk(&report.name, &report.runs)
    }

    /// Refuses if the nodes that are not fenced could have confirmed a commit by themselves, under
    /// any policy in the record (rules 2 and 3).
    fn check(
        &self,
        source: &Report,
        has_reported: &dyn Fn(&str) -> bool,
        is_fenced: &dyn Fn(&str) -> bool,
    ) -> Result<(), Refusal> {
        let (mut nodes, mut policies) = (BTreeSet::new(), Vec::new());
        for entry in self.record.uncovered(is_fenced) {
            if let Some(needed) = still_needed(entry, has_reported, is_fenced) {
                nodes.extend(needed);
                if !policies.contains(&entry.policy) {
                    policies.push(entry.policy.clone());
                }
            }
        }
        if policies.is_empty() {
            return Ok(());
        }
        let reports = nodes.iter().filter_map(|name| self.by_name.get(name));
        let rebuilding = reports.filter(|report| !self.vouches(report, source));
        let lost = rebuilding.clone().filter_map(|report| Some((report.former_end?.log, report)));
        let missing = lost.filter(|(log, _)| *log > source.log).max_by_key(|(log, _)| *log);
        Err(Refusal::Unfenced {
            missing: missing.and_then(|(log, report)| source.lacks_of(report, log.flushed)),
            rebuilding: rebuilding.map(|report| report.name.to_ascii_lowercase()).collect(),
            nodes: nodes.into_iter().collect(),
            policies,
        })
    }
}

impl ClusterRecord {
    /// The entries after the last one whose primary is fenced. A fenced primary has all that it and its
    /// predecessors confirmed.
    fn uncovered(&self, is_fenced: &dyn Fn(&str) -> bool) -> &[Entry] {
        let covers = |entry: &Entry| entry.syncing_primary().is_some_and(|name| is_fenced(&name));
        &self.entries()[self.entries().iter().rposition(covers).map_or(0, |last| last + 1)..]
    }

    /// Whether a failover could go on, if it fenced just these nodes and none was rebuilding.
    pub(crate) fn could_fail_over_with(&self, nodes: &[String]) -> bool {
        let is_fenced = &|name: &str| nodes.iter().any(|node| node == name);
        let mut uncovered = self.uncovered(is_fenced).iter();
        uncovered.all(|entry| still_needed(entry, is_fenced, is_fenced).is_none())
    }
}

/// The nodes that may alone hold a commit which was confirmed under `entry`, if any may.
fn still_needed(
    entry: &Entry,
    has_reported: &dyn Fn(&str) -> bool,
    is_fenced: &dyn Fn(&str) -> bool,
) -> Option<Vec<String>> {
    // Without a policy, the host may have acknowledged what only the primary has.
    if entry.policy.is_empty() {
        return entry.primary().filter(|name| !is_fenced(name)).map(|name| vec![name]);
    }
    let mut unfenced = Vec::from_iter(entry.standbys());
    // Any of the nodes that the record began with may be the only one with some of their WAL. They
    // are all rebuilding, having had no primary to catch up with.
    if entry.primary().is_none() {
        unfenced.retain(|name| !has_reported(name));
        return (!unfenced.is_empty()).then_some(unfenced);
    }
    unfenced.retain(|name| !is_fenced(name));
    if !entry.policy.could_be_satisfied_by(&unfenced) {
        return None;
    }
    unfenced.extend(entry.syncing_primary());
    Some(unfenced)
}

/// No node is certain to hold every confirmed commit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// Too few nodes are fenced.
    Unfenced {
        /// Those that are still needed. Some of them may be enough.
        nodes: Vec<String>,
        /// Those among them that have reported, but are
        /// [rebuilding](super::NodeState::is_rebuilding), or whose name another node has taken.
        rebuilding: Vec<String>,
        /// The policies under which they could have confirmed a commit by themselves.
        policies: Vec<Policy>,
        /// WAL that one of them has lost to damage, and that no node which answered has.
        missing: Option<Range<Lsn>>,
    },
    /// None of the logs that can be read has all that the nodes know was confirmed.
    ConfirmedWalMissing {
        /// A node whose confirmed WAL the best of those logs lacks.
        node: String,
        /// That WAL.
        missing: Range<Lsn>,
    },
    /// No node that answered has a log that a new term could start from.
    NoUsableLog,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (nodes, rebuilding, policies, missing) = match self {
            Self::Unfenced { nodes, rebuilding, policies, missing } => {
                (nodes, rebuilding, policies, missing)
            }
            Self::ConfirmedWalMissing { node, missing: Range { start, end } } => {
                return write!(
                    f,
                    "no log that can be read has the WAL from {start} to {end}, which {node:?} knows \
                     was confirmed"
                );
            }
            Self::NoUsableLog => {
                return write!(f, "no node has a log that a new term could start from");
            }
        };
        write!(f, "more of {nodes:?} must be fenced: they alone may hold commits made")?;
        for (index, policy) in policies.iter().enumerate() {
            let or = if index == 0 { "" } else { " or" };
            if policy.is_empty() {
                write!(f, "{or} without a policy")?;
            } else {
                write!(f, "{or} under {}", Inert(&policy.to_string()))?;
            }
        }
        if !rebuilding.is_empty() {
            write!(
                f,
                "; {rebuilding:?} answered, but have not caught up since they were new or damaged"
            )?;
        }
        if let Some(Range { start, end }) = missing {
            write!(f, "; the WAL from {start} to {end} is gone from every node that answered")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
