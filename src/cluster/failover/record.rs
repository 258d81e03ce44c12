//! The cluster record, and the changes that may be made to it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::codec::{self, Field, Stored, Version, fields, versioned};
use super::stamp::Lineage;
use super::{FormatError, Id, Identity, Ladder, Runs, Stamp, Store, Term, next_revision};
use crate::policy::Policy;
use crate::text::excerpt;
use crate::{limits, stored};

/// A swap fails only because another succeeded, and failovers and policies are rare. So this many
/// failures in a row point to a broken store.
pub(crate) const SWAP_ATTEMPTS: usize = 100;

const ENTRIES_FOR_EVERY_PRIMARY: usize = 4;

/// What a cluster keeps in its [`Store`]: the term, the latest policy, and each older policy whose commits
/// are not yet known to be on the standbys of a later policy.
///
/// ```
/// # use syncrep::failover::*;
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let directory = tempfile::tempdir()?;
/// let store = FileStore::new(directory.path().join("cluster"));
/// ClusterRecord::create(&store, "orders", "ANY 1 (a, b, c)".parse()?).await?;
///
/// let record = ClusterRecord::load(&store).await?;
/// assert_eq!((record.term(), record.primary()), (Term::FIRST, None));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterRecord {
    cluster: String,
    revision: u64,
    term: Term,
    /// The latest term in which a primary took office.
    pub(crate) term_in_office: Option<Term>,
    entries: Entries,
    /// Without one, the record is written as version 1, which lacks this and the rest.
    pub(crate) identity: Option<Identity>,
    losses: u64,
    lineage: Lineage,
    /// For each name in ASCII lower case, the run that was last let in to vote under it.
    pub(crate) roster: BTreeMap<String, Id>,
    /// `None` if the policy has no fallbacks. Otherwise the latest entry has one of these.
    ladder: Option<Ladder>,
}

versioned!(ClusterRecord { cluster, revision, term, term_in_office, entries } and {
    identity, losses, lineage, roster, ladder
});

impl Stored for ClusterRecord {
    const MAGIC: &[u8; 8] = b"SYNCCLUS";
    const WHAT: &str = "cluster record";
}

/// Oldest first, and never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Entries(Vec<Entry>);

impl Field for Entries {
    fn put(&self, out: &mut Vec<u8>) {
        codec::put_list(&self.0, out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        let entries: Vec<Entry> = codec::take_list(input, limits::RECORD_POLICIES)?;
        let name_their_nodes =
            entries.iter().all(|entry| entry.policy.closed_membership().is_some());
        (!entries.is_empty() && name_their_nodes).then_some(Self(entries))
    }
}

/// A policy, and the primary that used it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) policy: Policy,
    /// Its name, and whether it synced all that it confirmed. `None` for the policy that the record
    /// was made with.
    pub(super) primary: Option<(String, bool)>,
}

fields!(Entry { policy, primary });

impl Entry {
    pub(crate) fn new(policy: Policy, primary: &str) -> Self {
        Self { policy, primary: Some((primary.to_owned(), true)) }
    }

    /// In ASCII lower case, as are the other names here.
    pub(super) fn primary(&self) -> Option<String> {
        self.primary.as_ref().map(|(name, _)| name.to_ascii_lowercase())
    }

    /// Such a primary holds all that it confirmed, and began with all that was confirmed before.
    pub(super) fn syncing_primary(&self) -> Option<String> {
        self.primary().filter(|_| matches!(self.primary, Some((_, true))))
    }

    /// A policy may list every node, so that it suits any primary. The primary itself never votes.
    pub(super) fn standbys(&self) -> BTreeSet<String> {
        let mut names = self.policy.closed_membership().expect("the record has no wildcard");
        self.primary().map(|primary| names.remove(&primary));
        names
    }
}

impl ClusterRecord {
    /// Stores the record of a new cluster, which has no primary until its first failover.
    ///
    /// Call this once, as an operator's step. Do not call it whenever a node finds no record: that would
    /// hide a lost record. Each call gives the cluster a new random identity, so the nodes of an earlier
    /// cluster refuse the record even if the name is the same.
    ///
    /// The first failover needs every node that `policy` lists, and starts from the longest of their logs.
    /// So if nodes already hold WAL, list them all. To run without synchronous standbys, set an empty
    /// policy after that failover.
    ///
    /// # Errors
    ///
    /// If the store has a value already, fails, or ignores the condition of a swap. Also if the name is too
    /// long, or the policy is empty or has `*`.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the record may be created all the same.
    pub async fn create(
        store: &impl Store,
        cluster: &str,
        policy: Policy,
    ) -> Result<Self, RecordError> {
        Self::create_with_fallbacks(store, cluster, policy, []).await
    }

    /// Like [`create`](Self::create), for a cluster that prefers weaker durability to an outage.
    ///
    /// While too few standbys answer to meet `policy`, the primary puts in force the first of `fallbacks`
    /// that they can meet. The primary goes back to `policy` once enough standbys have caught up. With an
    /// [empty](Policy::empty) fallback the primary commits alone, which lets two nodes survive the loss of
    /// either.
    ///
    /// # Errors
    ///
    /// As for [`create`](Self::create). Also if there are more than [`limits::FALLBACKS`] fallbacks, a
    /// fallback has `*`, or a fallback follows an empty policy.
    ///
    /// # Cancel safety
    ///
    /// As for [`create`](Self::create).
    pub async fn create_with_fallbacks(
        store: &impl Store,
        cluster: &str,
        policy: Policy,
        fallbacks: impl IntoIterator<Item = Policy>,
    ) -> Result<Self, RecordError> {
        let mut record = Self::new(cluster, policy.clone())?;
        record.set_ladder(&Ladder::new(policy, fallbacks).map_err(RecordError::Fallbacks)?);
        if !store.compare_and_swap(None, &record.encode()?).await? {
            return Err(RecordError::AlreadyExists);
        }
        // There is a value now, so a store that honours the condition refuses this.
        if store.compare_and_swap(None, &record.changed(|_| Ok(()))?.encode()?).await? {
            return Err(RecordError::IgnoresConditions);
        }
        Ok(record)
    }

    pub(crate) fn new(cluster: &str, policy: Policy) -> Result<Self, RecordError> {
        check_name(cluster)?;
        let mut record = Self {
            cluster: cluster.to_owned(),
            revision: 0,
            term: Term::FIRST,
            term_in_office: None,
            entries: Entries(Vec::new()),
            identity: Some(Identity::random(false)),
            losses: 0,
            lineage: Lineage::default(),
            roster: BTreeMap::new(),
            ladder: None,
        };
        record.start_over(policy).map(|()| record)
    }

    /// Reads the record.
    ///
    /// # Errors
    ///
    /// If there is none, it cannot be decoded, or the store fails.
    ///
    /// # Cancel safety
    ///
    /// It changes nothing.
    pub async fn load(store: &impl Store) -> Result<Self, RecordError> {
        Self::decode(&store.load().await?.ok_or(RecordError::Missing)?)
    }

    /// Gives up the commits that only lost nodes had, so that a failover can go on without them. Also call
    /// it after restoring the record from a backup.
    ///
    /// **This can lose acknowledged commits.** It raises the term, and replaces every policy and fallback
    /// with `policy`, which should list the nodes that are left. The next failover needs every listed node.
    /// It starts from a log that has all the WAL which any of them knows was confirmed or, failing that,
    /// from the best log. Stop the unlisted nodes first, and wipe them before they return: otherwise a
    /// primary among them could go on confirming commits.
    ///
    /// It writes the record in the latest format version, which nodes of earlier releases cannot read.
    ///
    /// # Errors
    ///
    /// As for [`load`](Self::load), or if the policy is empty or has `*`.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the change may still be made.
    pub async fn accept_loss(store: &impl Store, policy: Policy) -> Result<Self, RecordError> {
        for _ in 0..SWAP_ATTEMPTS {
            let old = store.load().await?.ok_or(RecordError::Missing)?;
            let record =
                Self::decode(&old)?.changed(|record| record.give_up_on_the_rest(policy.clone()))?;
            if store.compare_and_swap(Some(&old), &record.encode()?).await? {
                return Ok(record);
            }
        }
        Err(RecordError::too_many_swaps())
    }

    /// The cluster's name.
    pub fn cluster(&self) -> &str {
        &self.cluster
    }

    /// The term of the latest failover that was begun.
    pub fn term(&self) -> Term {
        self.term
    }

    /// The node that last took office. It may be dead, or deposed by a failover that is under way.
    pub fn primary(&self) -> Option<&str> {
        self.latest().primary.as_ref().map(|(name, _)| name.as_str())
    }

    /// The policy that was stored last. It may be a fallback.
    pub fn policy(&self) -> &Policy {
        &self.latest().policy
    }

    /// The policy that the cluster was given, and returns to after a fallback.
    pub fn preferred_policy(&self) -> &Policy {
        self.ladder.as_ref().map_or(self.policy(), Ladder::preferred)
    }

    /// The policies that may stand in for the preferred policy, in order.
    pub fn fallbacks(&self) -> &[Policy] {
        self.ladder.as_ref().map_or(&[], Ladder::fallbacks)
    }

    pub(crate) fn ladder(&self) -> Ladder {
        self.ladder.clone().unwrap_or_else(|| Ladder::of(self.policy().clone()))
    }

    pub(crate) fn set_ladder(&mut self, ladder: &Ladder) {
        self.ladder = (!ladder.fallbacks().is_empty()).then(|| ladder.clone());
    }

    /// Whether the latest policy lists the node, or it is the last primary. Any other node may be far
    /// behind, or on its way out of the cluster.
    pub(crate) fn lets_lead(&self, name: &str) -> bool {
        self.policy().lists(name) || self.primary().is_some_and(|it| it.eq_ignore_ascii_case(name))
    }

    /// Refuses a failover that was judged by `seen`, once another has begun or the policies have changed.
    pub(crate) fn check_unchanged_since(&self, seen: &Self) -> Result<(), RecordError> {
        let is_unchanged = (self.term, self.term_in_office, &self.entries)
            == (seen.term, seen.term_in_office, &seen.entries);
        if is_unchanged { Ok(()) } else { Err(RecordError::Overtaken) }
    }

    /// Every policy that a failover must take into account, oldest first. A policy that two primaries used
    /// appears twice.
    pub fn policies(&self) -> impl ExactSizeIterator<Item = &Policy> {
        self.entries().iter().map(|entry| &entry.policy)
    }

    pub(crate) fn entries(&self) -> &[Entry] {
        &self.entries.0
    }

    pub(crate) fn latest(&self) -> &Entry {
        &self.entries()[self.entries().len() - 1]
    }

    /// The nodes that its policies and fallbacks list, and their primaries, in ASCII lower case.
    pub(crate) fn nodes(&self) -> BTreeSet<String> {
        let nodes_of = |entry: &Entry| entry.standbys().into_iter().chain(entry.primary());
        let listed = self.ladder.iter().flat_map(Ladder::names);
        self.entries().iter().flat_map(nodes_of).chain(listed).collect()
    }

    /// Whether a disk other than the one with these `runs` may have voted under `name`.
    pub(crate) fn has_other_disk(&self, name: &str, runs: &Runs) -> bool {
        self.roster.get(&name.to_ascii_lowercase()).is_some_and(|&listed| !runs.include(listed))
    }

    /// Lets the latest of `runs` vote under `name`.
    pub(crate) fn enrol(&mut self, name: &str, runs: &Runs) {
        self.roster.extend(runs.latest().map(|run| (name.to_ascii_lowercase(), run)));
    }

    pub(crate) fn stamp(&self) -> Stamp {
        let Self { losses, term, revision, .. } = *self;
        Stamp { losses, term, revision, lineage: self.lineage.clone() }
    }

    /// Refuses the primary of `term` once a later one has been raised (rule 9). That failover has
    /// read the record, and would never learn of what was written now.
    pub(crate) fn check_term(&self, term: Term) -> Result<(), RecordError> {
        if self.term == term { Ok(()) } else { Err(RecordError::Deposed(self.term)) }
    }

    /// Gives it an identity, which only nodes that read version 2 can work with.
    pub(crate) fn migrate(&mut self) {
        self.identity.get_or_insert_with(|| Identity::random(true));
    }

    /// Sets the term to `max(term, promised) + 1`. A node may have promised a term that the record never
    /// had.
    pub(crate) fn raise_term_beyond(&mut self, promised: Term) -> Result<(), RecordError> {
        let next = self.term.max(promised).get().checked_add(1);
        self.term = Term::new(next.ok_or(RecordError::LastTerm)?);
        Ok(())
    }

    /// Accepts the loss of every node that `policy` does not list.
    pub(crate) fn give_up_on_the_rest(&mut self, policy: Policy) -> Result<(), RecordError> {
        self.raise_term_beyond(self.term)?;
        self.migrate();
        // A backup does not know of the losses that were accepted after it, so a count would not do.
        self.losses = self.losses.saturating_add(1).max(stored::micros_since_1970());
        self.roster.clear();
        self.start_over(policy)
    }

    fn start_over(&mut self, policy: Policy) -> Result<(), RecordError> {
        if policy.is_empty() {
            return Err(RecordError::NamesNobody);
        }
        self.ladder = None;
        self.keep_only(Entry { policy, primary: None })
    }

    /// Like [`add`](Self::add), but keeps half of the room for the primaries of later terms, each
    /// of which must add an entry before it can remove any. A primary may always have a few, so
    /// that it can get out of a policy that cannot be met.
    pub(crate) fn add_if_room(&mut self, entry: Entry) -> Result<(), RecordError> {
        let before = self.entries().len();
        let its_own = self.entries().iter().filter(|other| other.primary == entry.primary).count();
        self.add(entry)?;
        let count = self.entries().len();
        let is_half_full = count > limits::RECORD_POLICIES / 2
            || self.seal(Version::LATEST).len() > limits::ENCODED_BYTES / 2;
        if count > before && is_half_full && its_own >= ENTRIES_FOR_EVERY_PRIMARY {
            Err(RecordError::Full)
        } else {
            Ok(())
        }
    }

    /// Makes `entry` the latest.
    pub(crate) fn add(&mut self, entry: Entry) -> Result<(), RecordError> {
        if entry.policy.closed_membership().is_none() {
            return Err(RecordError::Wildcard);
        }
        self.entries.0.retain(|earlier| *earlier != entry);
        self.entries.0.push(entry);
        Ok(())
    }

    pub(crate) fn keep_only(&mut self, entry: Entry) -> Result<(), RecordError> {
        self.entries.0.clear();
        self.add(entry)
    }

    /// The record to swap in for this one.
    ///
    /// It differs even if `change` does nothing. That defeats any earlier swap of ours that timed
    /// out, and might otherwise land after we have acted on what we read.
    pub(crate) fn changed(
        &self,
        change: impl FnOnce(&mut Self) -> Result<(), RecordError>,
    ) -> Result<Self, RecordError> {
        let mut record = self.clone();
        change(&mut record)?;
        record.revision = next_revision(self.revision);
        if record.identity.is_none() {
            record.roster.clear();
        } else if record.term != self.term {
            record.lineage = self.stamp().lineage_after(record.revision);
        }
        Ok(record)
    }

    /// Refuses a record that could not be read back, which would stop every later failover.
    pub(crate) fn encode(&self) -> Result<Vec<u8>, RecordError> {
        let bytes = self.seal(if self.identity.is_some() { Version::Two } else { Version::One });
        Self::unseal(&bytes).map_err(|_| RecordError::Full)?;
        Ok(bytes)
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, RecordError> {
        Ok(Self::unseal(bytes)?)
    }
}

pub(crate) fn check_name(name: &str) -> Result<(), RecordError> {
    let is_valid = (1..=limits::NAME_BYTES).contains(&name.len());
    if is_valid { Ok(()) } else { Err(RecordError::InvalidName(excerpt(name))) }
}

/// The cluster record cannot be read or changed. No policy has been put in force.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RecordError {
    /// The store failed. A write may still have taken effect, which is safe.
    #[error("the store of the cluster record failed: {0}")]
    Store(#[from] io::Error),
    /// The store's value is not a record that this release can read. The value was left unchanged.
    #[error(transparent)]
    Format(#[from] FormatError),
    /// The store has no value.
    #[error(
        "the store has no cluster record: is it the right one? Only a new cluster needs `ClusterRecord::create`"
    )]
    Missing,
    /// The store has a value already.
    #[error("the store already has a cluster record")]
    AlreadyExists,
    /// A failover to this term has begun, so the primary's term is over.
    #[error("deposed: the cluster record has gone on to term {0}")]
    Deposed(Term),
    /// Another failover has begun, or the primary has changed its policy, since this failover's pre-vote.
    #[error("the cluster record has changed since the nodes were polled")]
    Overtaken,
    /// The store accepted a swap whose expected value did not match. With such a store, two primaries could
    /// both believe that they lead. Delete the value that it now holds, and use another store.
    #[error("the store ignores the condition of a swap, so it cannot hold a cluster record")]
    IgnoresConditions,
    /// A list of fallbacks is refused, for this reason.
    #[error("the fallbacks are refused: {0}")]
    Fallbacks(&'static str),
    /// The record is another cluster's, or has been rolled back, as after the store was restored from a
    /// backup.
    #[error(
        "the record is of cluster {cluster:?} at term {term}, but this node {}",
        mismatch(node_cluster, *node_term, *is_same_cluster)
    )]
    #[non_exhaustive]
    Mismatch {
        /// The record's cluster.
        cluster: String,
        /// The record's term.
        term: Term,
        /// The node's cluster.
        node_cluster: String,
        /// The latest term that the node has seen.
        node_term: Term,
        /// Whether the record is of the node's cluster. Two different clusters may have the same name.
        is_same_cluster: bool,
    },
    /// The policy has `*`.
    #[error(
        "a policy in the cluster record must name its nodes, since a failover has to fence them; it cannot have *"
    )]
    Wildcard,
    /// A record cannot start from an empty policy.
    #[error("the record's first policy cannot be empty, since it says which nodes may hold WAL")]
    NamesNobody,
    /// This cluster or node name (shortened if long) is empty or too long.
    #[error("{0:?} cannot name a cluster or a node: use 1 to {limit} bytes", limit = limits::NAME_BYTES)]
    InvalidName(String),
    /// The record is full: a primary may fill it to 512 policies or 4 MiB. It shrinks to one policy once
    /// the policy in force is established. Meanwhile the primary can still go back to a policy that it has
    /// already stored, which takes no more room.
    #[error(
        "the cluster record is full ({} policies, {} MiB in all): wait until the current policy is established",
        limits::RECORD_POLICIES / 2, (limits::ENCODED_BYTES / 2) >> 20
    )]
    Full,
    /// The term is `u64::MAX`, so the record or a node's state has been tampered with.
    #[error("the term cannot be raised any further")]
    LastTerm,
}

impl RecordError {
    pub(crate) fn too_many_swaps() -> Self {
        io::Error::other(format!("{SWAP_ATTEMPTS} swaps in a row have failed")).into()
    }
}

fn mismatch(cluster: &str, term: Term, is_same_cluster: bool) -> String {
    if is_same_cluster {
        format!("has seen a later revision of it, at term {term}: was it restored from a backup?")
    } else {
        format!("is of another cluster, which was created as {cluster:?}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(primary: &str, policy: &str) -> Entry {
        Entry::new(policy.parse().unwrap(), primary)
    }

    #[test]
    fn no_two_writes_are_alike() {
        let record = ClusterRecord::new("test", "a".parse().unwrap()).unwrap();
        let [one, other] = [(); 2].map(|()| record.changed(|_| Ok(())).unwrap());
        assert!(one != other && one.revision > record.revision);
    }

    #[test]
    fn a_record_that_refuses_a_new_policy_takes_an_old_one_and_a_new_primary() {
        let mut record = ClusterRecord::new("test", "a".parse().unwrap()).unwrap();
        let names = (0..limits::RECORD_POLICIES / 2).map(|number| format!("s{number}"));
        record.entries = Entries(names.map(|name| entry("a", &name)).collect());
        assert!(matches!(record.clone().add_if_room(entry("a", "c")), Err(RecordError::Full)));
        record.add_if_room(entry("a", "s0")).unwrap();
        for policy in ["a", "c", "d", "e", "a"] {
            record.add_if_room(entry("b", policy)).unwrap();
        }
        assert!(matches!(record.add_if_room(entry("b", "f")), Err(RecordError::Full)));
    }
}
