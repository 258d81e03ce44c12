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

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::codec::fields;
use super::{ClusterRecord, Entry, Publishes, RecordError, Store, Term};
use crate::lsn::Lsn;
use crate::policy::Policy;
use crate::text::Inert;

/// One attempt to choose the primary of a new term. See the [module](super).
///
/// Once it has begun, the old primary is as good as deposed. So if it is refused or given up, begin
/// another, until one succeeds.
///
/// ```
/// # use std::time::Instant;
/// # use syncrep::{Lsn, receiver::*, sender::Output};
/// # use syncrep::failover::*;
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let directory = tempfile::tempdir()?;
/// # let store = FileStore::new(directory.path().join("cluster"));
/// let record = ClusterRecord::create(&store, "orders", "ANY 1 (a, b)".parse()?).await?;
/// let mut failover = Failover::begin(&store).await?;
///
/// for (name, end) in [("a", 100), ("b", 300)] {
///     assert!(failover.check().is_err(), "a cluster's first failover needs every node");
///     // This happens on that node, which is sent the fence and sends back its report.
///     let mut node = Receiver::new(NodeState::new(name, &record)?, Lsn::new(end), Config::default());
///     node.fence(&failover.fence())?;
///     while let Step::Durably(_task) = node.poll(Instant::now(), Output::Ready) {
///         node.done(); // after doing the task
///     }
///     failover.add(node.report().unwrap());
/// }
/// let choice = failover.decide(|name| name == "a")?;
/// assert_eq!((choice.leader(), choice.source()), ("a", Some("b")));
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Failover {
    /// As it was when the term was raised. No primary can have added a policy since.
    record: ClusterRecord,
    /// By name, in ASCII lower case.
    reports: BTreeMap<String, Report>,
}

/// Asks a node to promise a term, and then to [report](Report). Only a [`Failover`] makes one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fence {
    pub(crate) cluster: String,
    pub(crate) term: Term,
}

fields!(Fence { cluster, term });

impl Fence {
    /// The term to promise.
    pub fn term(&self) -> Term {
        self.term
    }
}

/// What a node holds, now that it has durably promised a term.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    pub(crate) fence: Fence,
    pub(crate) name: String,
    pub(crate) log: LogEnd,
    pub(crate) is_rebuilding: bool,
}

fields!(Report { fence, name, log, is_rebuilding });

impl Report {
    /// The node's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The latest term in its history that starts at or before its flushed end.
    pub fn last_term(&self) -> Term {
        self.log.last_term
    }

    /// The end of its durable WAL.
    pub fn flushed(&self) -> Lsn {
        self.log.flushed
    }
}

/// Where a log ends, and in which term. Two logs that agree on this are equal. The term is compared
/// first, so term 3 at 100 beats term 2 at 900.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LogEnd {
    pub(crate) last_term: Term,
    pub(crate) flushed: Lsn,
}

fields!(LogEnd { last_term, flushed });

/// The primary of a term, and the log that it must start from. Only a [`Failover`] makes one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    pub(crate) fence: Fence,
    leader: String,
    source: Option<String>,
    pub(crate) log: LogEnd,
}

fields!(Choice { fence, leader, source, log });

impl Choice {
    /// The new term.
    pub fn term(&self) -> Term {
        self.fence.term
    }

    /// The node that is to [lead](crate::receiver::Receiver::lead).
    pub fn leader(&self) -> &str {
        &self.leader
    }

    /// The node from which the leader must first [fetch](crate::receiver::Receiver::fetch) the log,
    /// unless it has that log itself.
    pub fn source(&self) -> Option<&str> {
        self.source.as_deref()
    }
}

impl Failover {
    /// Raises the record's term.
    ///
    /// # Errors
    ///
    /// If the record cannot be read or written.
    pub async fn begin(store: &impl Store) -> Result<Self, RecordError> {
        let record = ClusterRecord::update(store, ClusterRecord::raise_term).await?;
        Ok(Self { record, reports: BTreeMap::new() })
    }

    /// The record, with the new term.
    pub fn record(&self) -> &ClusterRecord {
        &self.record
    }

    /// What to send to each of the [nodes](Self::nodes).
    pub fn fence(&self) -> Fence {
        Fence { cluster: self.record.cluster().to_owned(), term: self.record.term() }
    }

    /// The nodes that the record's policies list, and their primaries, in ASCII lower case.
    /// Others may be fenced too, and may lead.
    pub fn nodes(&self) -> BTreeSet<String> {
        let entries = self.record.entries().iter();
        entries.flat_map(|entry| standbys(entry).into_iter().chain(primary(entry))).collect()
    }

    /// Counts a node as fenced. Returns `false`, and does not, if `report` answers another fence.
    pub fn add(&mut self, report: Report) -> bool {
        let is_ours = report.fence == self.fence();
        if is_ours {
            self.reports.insert(report.name.to_ascii_lowercase(), report);
        }
        is_ours
    }

    /// Whether enough nodes are fenced to [decide](Self::decide).
    ///
    /// The old primary may be enough by itself. Give the others a moment to answer even so: if its
    /// log was damaged without its knowing, theirs are the better ones.
    ///
    /// # Errors
    ///
    /// If the others could have confirmed a commit by themselves, under any policy in the record.
    pub fn check(&self) -> Result<(), Refusal> {
        self.check_trusting(Trust::Primaries)
    }

    /// Whether it could decide without taking a primary's word for what its standbys have.
    #[cfg(feature = "tokio")]
    pub(crate) fn has_enough_standbys(&self) -> bool {
        self.check_trusting(Trust::StandbysOnly).is_ok()
    }

    fn check_trusting(&self, trust: Trust) -> Result<(), Refusal> {
        let (mut nodes, mut policies) = (BTreeSet::new(), Vec::new());
        for entry in self.uncovered_entries(trust) {
            if let Some(needed) = self.still_needed(entry) {
                nodes.extend(needed);
                if !policies.contains(&entry.policy) {
                    policies.push(entry.policy.clone());
                }
            }
        }
        if policies.is_empty() {
            return Ok(());
        }
        let rebuilding =
            nodes.iter().filter(|&name| self.reports.contains_key(name)).cloned().collect();
        Err(Refusal::Unfenced { nodes: nodes.into_iter().collect(), rebuilding, policies })
    }

    /// The entries that standbys must vouch for. A fenced primary that syncs before it publishes
    /// has all that it confirmed, and began with all that was confirmed before. So its entry and
    /// the earlier ones are left out.
    fn uncovered_entries(&self, trust: Trust) -> &[Entry] {
        let covers = |entry| syncing_primary(entry).is_some_and(|name| self.is_fenced(&name));
        let entries = self.record.entries();
        let last = entries.iter().rposition(covers).filter(|_| trust == Trust::Primaries);
        &entries[last.map_or(0, |last| last + 1)..]
    }

    fn is_fenced(&self, name: &str) -> bool {
        self.reports.get(name).is_some_and(|report| !report.is_rebuilding)
    }

    /// The nodes that may alone hold a commit which was confirmed under `entry`, if any may.
    fn still_needed(&self, entry: &Entry) -> Option<Vec<String>> {
        // Without a policy, the host may have acknowledged what only the primary has.
        if entry.policy.is_empty() {
            return primary(entry).filter(|name| !self.is_fenced(name)).map(|name| vec![name]);
        }
        let mut unfenced: Vec<_> = standbys(entry).into_iter().collect();
        if entry.primary.is_some() {
            unfenced.retain(|name| !self.is_fenced(name));
        } else {
            // Before the first primary every node is rebuilding, having had none to catch up with.
            unfenced.retain(|name| !self.reports.contains_key(name));
        }
        // Any of the nodes that the record began with may be the only one with some of their WAL.
        let needs_all = entry.primary.is_none() && !unfenced.is_empty();
        if !needs_all && !entry.policy.could_be_satisfied_by(&unfenced) {
            return None;
        }
        unfenced.extend(syncing_primary(entry));
        Some(unfenced)
    }

    /// Chooses the best log, and of the nodes that `may_lead` the one that is nearest to having it.
    ///
    /// It takes `self`, since two choices in one term could each overrule the other's commits.
    ///
    /// # Errors
    ///
    /// As for [`check`](Self::check), or if no fenced node may lead.
    pub fn decide(self, may_lead: impl Fn(&str) -> bool) -> Result<Choice, Refusal> {
        self.check()?;
        let mut ranked: Vec<_> = self.reports.values().collect();
        ranked.sort_by_key(|report| std::cmp::Reverse(report.log));
        let leader = ranked.iter().find(|report| may_lead(&report.name));
        let (leader, best) = leader.zip(ranked.first()).ok_or(Refusal::NobodyMayLead)?;
        let source = (best.log != leader.log).then(|| best.name.clone());
        Ok(Choice { fence: self.fence(), leader: leader.name.clone(), source, log: best.log })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Trust {
    Primaries,
    #[cfg(feature = "tokio")]
    StandbysOnly,
}

fn syncing_primary(entry: &Entry) -> Option<String> {
    primary(entry).filter(|_| matches!(entry.primary, Some((_, Publishes::AfterSync))))
}

fn primary(entry: &Entry) -> Option<String> {
    entry.primary.as_ref().map(|(name, _)| name.to_ascii_lowercase())
}

/// A policy may list every node, so that it suits any primary. The primary itself never votes.
fn standbys(entry: &Entry) -> BTreeSet<String> {
    let mut names = entry.policy.closed_membership().expect("the record has no wildcard");
    if let Some(primary) = primary(entry) {
        names.remove(&primary);
    }
    names
}

/// No node is certain to hold every confirmed commit.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refusal {
    /// Too few nodes are fenced.
    #[non_exhaustive]
    Unfenced {
        /// Those that are still needed. Some of them may be enough.
        nodes: Vec<String>,
        /// Those among them that have reported, but are
        /// [rebuilding](super::NodeState::is_rebuilding).
        rebuilding: Vec<String>,
        /// The policies under which they could have confirmed a commit by themselves.
        policies: Vec<Policy>,
    },
    /// None of the fenced nodes may lead.
    NobodyMayLead,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Unfenced { nodes, rebuilding, policies } = self else {
            return write!(f, "none of the fenced nodes may lead");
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
            write!(f, "; {rebuilding:?} answered, but have not caught up since they were new")?;
        }
        Ok(())
    }
}

impl std::error::Error for Refusal {}
