//! The cluster record, and the one way in which it is changed.

use std::io;

use super::codec::{self, Field, Stored, fields};
use super::{FormatError, Store, Term};
use crate::limits;
use crate::policy::Policy;
use crate::text::excerpt;

/// A swap fails only because another succeeded, and failovers and policies are rare. So this many
/// failures in a row point to a broken store.
const SWAP_ATTEMPTS: usize = 100;

const ENTRIES_FOR_EVERY_PRIMARY: usize = 4;

/// What a cluster keeps in its [`Store`]: the term, and every policy that may have confirmed
/// something which a later one does not yet cover.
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
    /// Counts the writes, so that a swap which was long delayed cannot find its old value again.
    revision: u64,
    pub(crate) term: Term,
    /// The latest term in which a primary took office.
    pub(crate) term_in_office: Option<Term>,
    entries: Entries,
}

fields!(ClusterRecord { cluster, revision, term, term_in_office, entries });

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
    /// `None` for the policy that the record was made with.
    pub(crate) primary: Option<(String, Publishes)>,
}

fields!(Entry { policy, primary });

/// When a primary calls [`advance_wal_end`](crate::SyncRep::advance_wal_end), and so lets senders
/// have new WAL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Publishes {
    /// Only once that WAL is durable on its own disk, as PostgreSQL does. It then holds all that it
    /// has confirmed, so fencing it alone is enough for a failover. That lets it restart, or hand
    /// over, while standbys are down.
    AfterSync,
    /// While its own sync is under way. It may lose what standbys have confirmed, so a failover
    /// always needs enough of them.
    BeforeSync,
}

impl Field for Publishes {
    fn put(&self, out: &mut Vec<u8>) {
        (*self == Self::AfterSync).put(out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        Some(if bool::take(input)? { Self::AfterSync } else { Self::BeforeSync })
    }
}

impl ClusterRecord {
    /// Stores the record of a new cluster, which has no primary until its first failover.
    ///
    /// Do this once, as an operator's step, and not whenever a node finds no record: that would
    /// hide the loss of one. Nodes refuse peers whose `cluster` differs, so choose a name that no
    /// other cluster has had.
    ///
    /// The first failover needs every node that `policy` lists, and starts from the longest of
    /// their logs. So if nodes already hold WAL, list them all. A cluster that is to run without a
    /// policy empties it afterwards.
    ///
    /// # Errors
    ///
    /// If the store has a value already or fails, the name is too long, or the policy is empty or
    /// has `*`.
    pub async fn create(
        store: &impl Store,
        cluster: &str,
        policy: Policy,
    ) -> Result<Self, RecordError> {
        check_name(cluster)?;
        let mut record = Self {
            cluster: cluster.to_owned(),
            revision: 0,
            term: Term::FIRST,
            term_in_office: None,
            entries: Entries(Vec::new()),
        };
        record.start_over(policy)?;
        let is_created = store.compare_and_swap(None, &record.checked_bytes()?).await?;
        if is_created { Ok(record) } else { Err(RecordError::AlreadyExists) }
    }

    /// Reads the record.
    ///
    /// # Errors
    ///
    /// If there is none, it cannot be decoded, or the store fails.
    pub async fn load(store: &impl Store) -> Result<Self, RecordError> {
        Ok(Self::unseal(&store.load().await?.ok_or(RecordError::Missing)?)?)
    }

    /// Gives up the commits that only lost nodes had, so that a failover can go on without them.
    ///
    /// **This can lose acknowledged commits.** It raises the term, and replaces every policy with
    /// `policy`, which should list the nodes that are left. The next failover needs all of those,
    /// and starts from the best of their logs. Stop the others first, and wipe them before they
    /// return: nothing keeps a primary among them from confirming more.
    ///
    /// # Errors
    ///
    /// As for [`load`](Self::load), or if the policy is empty or has `*`.
    pub async fn accept_loss(store: &impl Store, policy: Policy) -> Result<Self, RecordError> {
        Self::update(store, |record| {
            record.raise_term()?;
            record.start_over(policy.clone())
        })
        .await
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

    /// The policy that was stored last.
    pub fn policy(&self) -> &Policy {
        &self.latest().policy
    }

    /// All that a failover must reckon with, oldest first. One that two primaries used comes twice.
    pub fn policies(&self) -> impl ExactSizeIterator<Item = &Policy> {
        self.entries().iter().map(|entry| &entry.policy)
    }

    pub(crate) fn entries(&self) -> &[Entry] {
        &self.entries.0
    }

    pub(crate) fn latest(&self) -> &Entry {
        &self.entries()[self.entries().len() - 1]
    }

    /// Checks that this record is that of `cluster`, and is not older than the `term` that a node
    /// has promised.
    pub(crate) fn check_source_of(&self, cluster: &str, term: Term) -> Result<(), RecordError> {
        if self.cluster == cluster && self.term >= term {
            return Ok(());
        }
        Err(RecordError::Mismatch {
            cluster: self.cluster.clone(),
            term: self.term,
            node_cluster: cluster.to_owned(),
            node_term: term,
        })
    }

    pub(super) fn raise_term(&mut self) -> Result<(), RecordError> {
        self.term = Term::new(self.term.get().checked_add(1).ok_or(RecordError::Full)?);
        Ok(())
    }

    fn start_over(&mut self, policy: Policy) -> Result<(), RecordError> {
        if policy.is_empty() {
            return Err(RecordError::NamesNobody);
        }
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
        let is_half_full =
            count > limits::RECORD_POLICIES / 2 || self.seal().len() > limits::ENCODED_BYTES / 2;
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

    /// Applies `change` to the latest record, and tries again if another write comes in between.
    ///
    /// It writes even if nothing changed. That defeats any earlier swap of ours that timed out, and
    /// might otherwise land after we have acted on what we read.
    pub(crate) async fn update(
        store: &impl Store,
        change: impl Fn(&mut Self) -> Result<(), RecordError>,
    ) -> Result<Self, RecordError> {
        for _ in 0..SWAP_ATTEMPTS {
            let old = store.load().await?.ok_or(RecordError::Missing)?;
            let mut record = Self::unseal(&old)?;
            change(&mut record)?;
            record.revision = record.revision.wrapping_add(1);
            if store.compare_and_swap(Some(&old), &record.checked_bytes()?).await? {
                return Ok(record);
            }
        }
        Err(io::Error::other(format!("{SWAP_ATTEMPTS} swaps in a row have failed")).into())
    }

    /// A record that could not be read back would stop every later failover.
    fn checked_bytes(&self) -> Result<Vec<u8>, RecordError> {
        let bytes = self.seal();
        Self::unseal(&bytes).map_err(|_| RecordError::Full)?;
        Ok(bytes)
    }
}

pub(super) fn check_name(name: &str) -> Result<(), RecordError> {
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
    /// The store's value is not a record that this release can read. It has been left as it is.
    #[error(transparent)]
    Format(#[from] FormatError),
    /// The store has no value.
    #[error("the store has no cluster record; a new cluster needs `ClusterRecord::create`, once")]
    Missing,
    /// The store has a value already.
    #[error("the store already has a cluster record")]
    AlreadyExists,
    /// A failover to this term has begun, so the primary's own is over.
    #[error("deposed: the cluster record has gone on to term {0}")]
    Deposed(Term),
    /// A primary has taken office in this term before.
    #[error("term {0} already has a primary")]
    TermTaken(Term),
    /// The record is another cluster's, or older than what the node has seen, as after the store
    /// was restored from a backup.
    #[error(
        "the record is of cluster {cluster:?} at term {term}, but this node is of cluster \
         {node_cluster:?} and has seen term {node_term}"
    )]
    #[non_exhaustive]
    Mismatch {
        /// The record's cluster.
        cluster: String,
        /// The record's term.
        term: Term,
        /// The node's cluster.
        node_cluster: String,
        /// The term that the node has promised.
        node_term: Term,
    },
    /// The policy has `*`.
    #[error(
        "a policy in the cluster record must name its nodes, since a failover has to fence them; it cannot have *"
    )]
    Wildcard,
    /// A record cannot start from an empty policy.
    #[error("the record's first policy cannot be empty, since it says which nodes may hold WAL")]
    NamesNobody,
    /// This name of a cluster or a node, shown cut short, is empty or too long.
    #[error("{0:?} cannot name a cluster or a node: use 1 to {limit} bytes", limit = limits::NAME_BYTES)]
    InvalidName(String),
    /// The record would pass a limit. Going back to a policy that the same primary has stored takes
    /// no room, and the record shrinks once that is established.
    #[error(
        "the cluster record has no room for this policy: it takes {} that are not established, \
         of {} bytes each as they print, and {} bytes in all",
        limits::RECORD_POLICIES / 2, limits::POLICY_BYTES, limits::ENCODED_BYTES / 2
    )]
    Full,
}
