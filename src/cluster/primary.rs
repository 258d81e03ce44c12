//! A primary in office: a coordinator whose policies are in the cluster record before they are in
//! force.

use std::time::Instant;

use crate::coordinator::SyncRep;
use crate::failover::{ClusterRecord, Entry, Fence, History, Publishes, RecordError, Store, Term};
use crate::policy::Policy;
use crate::protocol::{Hello, Welcome};
use crate::sender::{self, Sender};
use crate::standby::Standby;
use crate::walsnd::{PolicyVersion, RegisterError};

/// The right to take office in a term. A [`Receiver`](crate::receiver::Receiver) gives it once the
/// node's history, with that term, is durable. Dropping it ends the term.
#[derive(Debug)]
#[must_use = "dropping it ends the term"]
pub struct Mandate {
    pub(crate) office: Office,
}

/// The primary's side of new connections. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Office {
    pub(crate) rep: SyncRep,
    pub(crate) fence: Fence,
    pub(crate) name: String,
}

/// Keeps the cluster record in step with a primary's policy. Dropping it closes the coordinator.
///
/// Its futures may be dropped at any point. The record then has more policies than it needs, at
/// worst.
///
/// ```
/// # use syncrep::primary::Primary;
/// # use std::time::Instant;
/// # use syncrep::{Lsn, receiver::*, sender::Output};
/// # use syncrep::failover::*;
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let directory = tempfile::tempdir()?;
/// # let store = FileStore::new(directory.path().join("cluster"));
/// # let record = ClusterRecord::create(&store, "orders", "a".parse()?).await?;
/// # let mut receiver = Receiver::new(NodeState::new("a", &record)?, Lsn::ZERO, Config::default());
/// # let mut failover = Failover::begin(&store).await?;
/// # receiver.fence(&failover.fence())?;
/// # while let Step::Durably(_) = receiver.poll(Instant::now(), Output::Ready) { receiver.done() }
/// # failover.add(receiver.report().unwrap());
/// # let choice = failover.decide(|_| true)?;
/// // A failover has chosen this node.
/// receiver.lead(&choice, Lsn::ZERO, "ANY 1 (a, b)".parse()?, 8)?;
/// let mandate = loop {
///     match receiver.poll(Instant::now(), Output::Ready) {
///         Step::Lead(mandate) => break mandate,
///         _task => receiver.done(), // after doing it
///     }
/// };
/// let mut primary = Primary::take_office(mandate, store.clone(), Publishes::AfterSync).await?;
///
/// primary.set_policy("ANY 1 (a, b, c)".parse()?).await?;
/// assert_eq!(*ClusterRecord::load(&store).await?.policy(), primary.rep().policy());
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Primary<S> {
    mandate: Mandate,
    store: S,
    publishes: Publishes,
}

impl Drop for Mandate {
    fn drop(&mut self) {
        self.office.rep.close();
    }
}

impl<S: Store> Primary<S> {
    /// Stores the primary's first policy, and only then gives access to its coordinator.
    ///
    /// # Errors
    ///
    /// If another failover has begun, the policy has `*`, or the store fails. The term is then
    /// over, and it takes another failover to get a primary.
    pub async fn take_office(
        mandate: Mandate,
        store: S,
        publishes: Publishes,
    ) -> Result<Self, RecordError> {
        let primary = Self { mandate, store, publishes };
        let entry = primary.entry(primary.rep().policy());
        let take = |record: &mut ClusterRecord| match record.term_in_office.replace(record.term) {
            Some(taken) if taken == record.term => Err(RecordError::TermTaken(taken)),
            _ => record.add(entry.clone()),
        };
        primary.update(take).await?;
        Ok(primary)
    }

    /// The coordinator, for commits and the status.
    pub fn rep(&self) -> &SyncRep {
        self.office().rep()
    }

    /// What standbys connect to.
    pub fn office(&self) -> &Office {
        &self.mandate.office
    }

    /// Stores `policy`, and then puts it in force. That goes for relaxing one too.
    ///
    /// # Errors
    ///
    /// If the primary is deposed, the policy has `*`, or the store fails. The old policy stays in
    /// force. But if the write landed, and no [`maintain`](Self::maintain) follows, the next
    /// primary finds the new one as the [latest](ClusterRecord::policy).
    pub async fn set_policy(&mut self, policy: Policy) -> Result<PolicyVersion, RecordError> {
        let entry = self.entry(policy.clone());
        self.update(|record| record.add_if_room(entry.clone())).await?;
        Ok(self.rep().set_stored_policy(policy))
    }

    /// Checks that the record still has this term, and removes the other policies from it if the
    /// current one is [established](SyncRep::wait_established).
    ///
    /// Call it when that wait ends, since each policy in the record makes a failover need more
    /// nodes. Call it now and then besides: a deposed primary that no fenced node can reach finds
    /// out no other way, and keeps its standbys from the new one.
    ///
    /// # Errors
    ///
    /// If the primary is deposed, or the store fails. Commits do not depend on the store.
    pub async fn maintain(&mut self) -> Result<(), RecordError> {
        let record = ClusterRecord::load(&self.store).await?;
        self.check_term(&record)?;
        let entry = self.entry(self.rep().policy());
        if self.rep().is_established() && record.entries() != std::slice::from_ref(&entry) {
            self.update(|record| record.keep_only(entry.clone())).await?;
        } else if *record.latest() != entry {
            // A change that was given up has landed. The next primary should not start from it.
            self.update(|record| record.add(entry.clone())).await?;
        }
        Ok(())
    }

    fn entry(&self, policy: Policy) -> Entry {
        Entry { policy, primary: Some((self.office().name.clone(), self.publishes)) }
    }

    async fn update(
        &self,
        change: impl Fn(&mut ClusterRecord) -> Result<(), RecordError>,
    ) -> Result<(), RecordError> {
        let in_our_term =
            |record: &mut ClusterRecord| self.check_term(record).and_then(|()| change(record));
        ClusterRecord::update(&self.store, in_our_term).await.map(drop)
    }

    /// Refuses to go on once the term has been raised (rule 9 in docs/failover.md). That failover
    /// has read the record, and would never learn of a policy that we added now.
    fn check_term(&self, record: &ClusterRecord) -> Result<(), RecordError> {
        let Fence { cluster, term } = &self.office().fence;
        record.check_source_of(cluster, *term)?;
        if record.term() > *term {
            self.rep().close();
            return Err(RecordError::Deposed(record.term()));
        }
        Ok(())
    }
}

impl Office {
    /// The coordinator, for commits and the status.
    pub fn rep(&self) -> &SyncRep {
        &self.rep
    }

    /// The primary's term.
    pub fn term(&self) -> Term {
        self.fence.term
    }

    /// Starts a sender for the standby that said `hello`. Send it the `Welcome` first.
    ///
    /// # Errors
    ///
    /// If it belongs to another cluster, has the primary's own name, or finds no WalSnd slot; or as
    /// for [`Sender::start_from_history`], which may find that this primary is deposed.
    pub fn welcome(
        &self,
        hello: &Hello,
        config: sender::Config,
        now: Instant,
    ) -> Result<(Sender, Welcome), Unwelcome> {
        let Fence { cluster, term } = self.fence.clone();
        if hello.cluster != cluster {
            return Err(Unwelcome::OtherCluster(crate::text::excerpt(&hello.cluster)));
        }
        // A failover assumes that the primary's own name has cast no vote.
        if hello.name.eq_ignore_ascii_case(&self.name) {
            return Err(Unwelcome::SameName(self.name.clone()));
        }
        let mut sender = Sender::new(&self.rep, Standby::new(&hello.name), config)?;
        let start =
            sender.start_from_history(&hello.history, hello.flushed, hello.promised, now)?;
        let history = self.rep.history().map_or_else(History::default, History::clone);
        Ok((sender, Welcome { cluster, term, history, start, wal_end: self.rep.wal_end() }))
    }
}

/// Why a standby may not follow.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unwelcome {
    /// It belongs to the cluster of this name, shown cut short.
    #[error("the standby belongs to another cluster, {0:?}")]
    OtherCluster(String),
    /// It has the primary's own name.
    #[error("the standby is called {0:?}, as the primary is")]
    SameName(String),
    /// It cannot be given a WalSnd slot.
    #[error(transparent)]
    Register(#[from] RegisterError),
    /// Its history or its promise forbids it.
    #[error(transparent)]
    Sender(#[from] sender::Disconnect),
}
