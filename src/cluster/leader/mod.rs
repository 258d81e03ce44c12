//! The primary, as committers see it. Nothing here needs a runtime.

mod lanes;
mod member_change;
mod observer;
mod queue;

use std::future::poll_fn;
use std::sync::Arc;

use futures_channel::oneshot;

pub(super) use self::lanes::Batch;
pub(super) use self::member_change::MemberChange;
pub use self::observer::Observer;
pub(super) use self::queue::{Demand, Queue, Size};
use super::config::Config;
use super::error::Error;
use super::failover::{Ladder, RecordError, Term};
use super::mailbox::Mailbox;
use crate::coordinator::SyncRep;
use crate::level::Level;
use crate::lsn::Lsn;
use crate::policy::Policy;
use crate::wait::{Confirmed, Unconfirmed};
use crate::walsnd::PolicyVersion;

/// Commits to a primary, during one term. A cheap handle, to be cloned into every task or thread.
///
/// As soon as the term ends, every unconfirmed commit fails, even if the disk hangs. A commit that fails as
/// [closed](Unconfirmed::Closed) may or may not be in the next primary's log. A commit that fails as
/// [not appended](Unconfirmed::NotAppended) is in no log.
///
/// ```
/// # use std::time::Duration;
/// # use syncrep::{Level, Unconfirmed, driver::Leader};
/// /// A commit with a deadline.
/// async fn commit_within(leader: &Leader, record: &[u8], time: Duration) -> Result<(), Unconfirmed> {
///     let deadline = tokio::time::Instant::now() + time;
///     let submitted = tokio::time::timeout_at(deadline, leader.submit(record)).await;
///     let submitted = submitted.unwrap_or(Err(Unconfirmed::NotAppended))?;
///     let confirmed = tokio::time::timeout_at(deadline, submitted.confirm(Level::Flush)).await;
///     confirmed.unwrap_or(Err(Unconfirmed::TimedOut)).map(drop)
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Leader(Arc<Inner>);

pub(super) type PolicyRequest = (Ladder, oneshot::Sender<Result<PolicyVersion, Error>>);

type MemberRequest = (MemberChange, oneshot::Sender<Result<(), Error>>);

#[derive(Debug)]
struct Inner {
    rep: Observer,
    term: Term,
    queue: Queue,
    policies: Mailbox<PolicyRequest>,
    member_changes: Mailbox<MemberRequest>,
}

impl Leader {
    pub(super) fn new(rep: SyncRep, term: Term, config: &Config) -> Self {
        let queue = Queue::new(rep.wal_end(), config);
        let (policies, member_changes) = (Mailbox::new(), Mailbox::new());
        Self(Arc::new(Inner { rep: Observer(rep), term, queue, policies, member_changes }))
    }

    /// Appends a whole record, and waits until the policy's standbys have flushed it. Only `Ok`
    /// means that it is replicated. It waits for as long as there is no quorum. For a deadline or
    /// another level, use [`submit`](Self::submit).
    ///
    /// # Errors
    ///
    /// As for [`submit`](Self::submit) and [`Submitted::confirm`].
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the record is either not in the log, or there whole.
    pub async fn commit(&self, record: &[u8]) -> Result<Confirmed, Unconfirmed> {
        let end = self.push(&[record]).await?;
        self.rep().wait(end, Level::Flush).await
    }

    /// Like [`commit`](Self::commit), for many records with one wait. The records are contiguous in the
    /// log, and the confirmation is for the end of the last record.
    ///
    /// # Errors
    ///
    /// As for [`commit`](Self::commit). After any error but [`Unconfirmed::NotAppended`], the next primary
    /// may have any prefix of the records, from none to all.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, either all the records were queued, or none.
    pub async fn commit_batch(
        &self,
        records: &[impl AsRef<[u8]>],
    ) -> Result<Confirmed, Unconfirmed> {
        // The host's `as_ref` need not give the same twice, and must not run under our locks.
        let records = Vec::from_iter(records.iter().map(AsRef::as_ref));
        let end = self.push(&records).await?;
        self.rep().wait(end, Level::Flush).await
    }

    /// Queues a whole record for the log. While the [queue](super::driver::Config::queue_bytes) is full,
    /// callers wait in line (back-pressure).
    ///
    /// # Errors
    ///
    /// [`Unconfirmed::NotAppended`] if the term has ended, or the record has 4 GiB or more and the log
    /// is [length-prefixed](super::driver::Log::IS_LENGTH_PREFIXED).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the record was not queued.
    pub async fn submit(&self, record: &[u8]) -> Result<Submitted, Unconfirmed> {
        let lsn = self.push(&[record]).await?;
        Ok(Submitted { leader: self.clone(), lsn })
    }

    /// Queues the records, and returns the end of the last.
    pub(crate) async fn push(&self, records: &[&[u8]]) -> Result<Lsn, Unconfirmed> {
        let mut turn = self.0.queue.turn();
        poll_fn(|cx| turn.poll_push(records, cx.waker())).await.ok_or(Unconfirmed::NotAppended)
    }

    /// Stores `policy` in the cluster record, and then puts it in force. Older policies are removed from
    /// the record automatically once `policy` is established. This also clears any fallbacks.
    ///
    /// This does not check that `policy` can be met. A policy that cannot be met stops commits, and blocks
    /// any failover that cannot reach this node. So check it first with [`Observer::subscribe_quorum_of`].
    ///
    /// # Errors
    ///
    /// If the term has ended, the policy has `*`, or the store fails. The old policy then stays in
    /// force, though a failover that follows at once may start from the new one.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the change may still be made, but never after a change that is requested
    /// later.
    pub async fn set_policy(&self, policy: Policy) -> Result<PolicyVersion, Error> {
        self.set_policy_with_fallbacks(policy, []).await
    }

    /// Like [`set_policy`](Self::set_policy), with
    /// [fallbacks](super::failover::ClusterRecord::create_with_fallbacks).
    ///
    /// # Errors
    ///
    /// As for [`set_policy`](Self::set_policy). Also if the fallbacks are refused, or the cluster is
    /// [still being upgraded](Error::NotUpgraded).
    ///
    /// # Cancel safety
    ///
    /// As for [`set_policy`](Self::set_policy).
    pub async fn set_policy_with_fallbacks(
        &self,
        policy: Policy,
        fallbacks: impl IntoIterator<Item = Policy>,
    ) -> Result<PolicyVersion, Error> {
        let ladder = Ladder::new(policy, fallbacks).map_err(RecordError::Fallbacks)?;
        let (answer, answered) = oneshot::channel();
        self.0.policies.post((ladder, answer)).map_err(|_| Error::NotPrimary)?;
        answered.await.map_err(|_| Error::NotPrimary)?
    }

    /// Adds the node called `name` to the policy, and to each fallback that lists all the other nodes. The
    /// `n` of `ANY n` or `FIRST n` does not change. Open the new node on an empty directory and have it
    /// follow, before or after this call.
    ///
    /// The policy changes only once the node has caught up, so commits never wait for its seeding. The call
    /// returns once a failover can count on the node. It is idempotent: if the node is already listed, it
    /// only waits.
    ///
    /// # Errors
    ///
    /// If the policy is empty or has inner groups, the term ends, or the store fails. In those last two
    /// cases the change may have been made, so retry.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped while it waits for the node, nothing is changed. After that, the change
    /// may still be made.
    pub async fn add_node(&self, name: &str) -> Result<(), Error> {
        self.change_members(MemberChange::Add { name: name.to_owned(), beside: None }).await
    }

    /// Like [`add_node`](Self::add_node), for a policy with inner groups: the node joins each group that
    /// lists `beside`, in the fallbacks too.
    ///
    /// # Errors
    ///
    /// As for [`add_node`](Self::add_node), or if the policy does not list `beside`.
    ///
    /// # Cancel safety
    ///
    /// As for [`add_node`](Self::add_node).
    pub async fn add_node_beside(&self, name: &str, beside: &str) -> Result<(), Error> {
        let (name, beside) = (name.to_owned(), Some(beside.to_owned()));
        self.change_members(MemberChange::Add { name, beside }).await
    }

    /// Replaces `old` with `new` in the policy, once `new` has caught up. `old` may be dead already; when
    /// the call returns, no failover needs it. To replace only a node's disk, pass its name twice.
    ///
    /// # Errors
    ///
    /// If `old` is this node, or the policy lists both or neither. Also as for
    /// [`add_node`](Self::add_node).
    ///
    /// # Cancel safety
    ///
    /// As for [`add_node`](Self::add_node).
    pub async fn replace_node(&self, old: &str, new: &str) -> Result<(), Error> {
        self.change_members(MemberChange::Replace { old: old.to_owned(), new: new.to_owned() })
            .await
    }

    /// Removes a node from the policy and its fallbacks, once the other standbys can meet the new policy.
    /// The `n` of `ANY n` or `FIRST n` does not change. When the call returns, no failover needs the node,
    /// so it may be switched off.
    ///
    /// # Errors
    ///
    /// If `name` is this node or has been removed already, or too few standbys would be left to meet the
    /// policy. Also as for [`add_node`](Self::add_node).
    ///
    /// # Cancel safety
    ///
    /// As for [`add_node`](Self::add_node).
    pub async fn remove_node(&self, name: &str) -> Result<(), Error> {
        self.change_members(MemberChange::Remove(name.to_owned())).await
    }

    async fn change_members(&self, change: MemberChange) -> Result<(), Error> {
        let (answer, answered) = oneshot::channel();
        self.0.member_changes.post((change, answer)).map_err(|_| Error::NotPrimary)?;
        answered.await.map_err(|_| Error::NotPrimary)?
    }

    /// The term that this handle, and all its confirmations, belong to.
    pub fn term(&self) -> Term {
        self.0.term
    }

    /// A read-only view of this term's coordinator: status, waits and feeds.
    pub fn rep(&self) -> &Observer {
        &self.0.rep
    }

    /// Ends the term now. The cluster has no primary until some node takes over.
    pub fn step_down(&self) {
        self.0.queue.close();
        self.0.policies.close();
        self.0.member_changes.close();
        self.0.rep.0.close();
    }

    /// Waits until the term has ended.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn ended(&self) {
        self.0.rep.0.closed().await;
    }

    pub(super) fn queue(&self) -> &Queue {
        &self.0.queue
    }

    pub(super) fn policies(&self) -> &Mailbox<PolicyRequest> {
        &self.0.policies
    }

    pub(super) fn member_changes(&self) -> &Mailbox<MemberRequest> {
        &self.0.member_changes
    }
}

/// A record that has a position in one term's log. Only that term can confirm it.
#[derive(Clone, Debug)]
pub struct Submitted {
    leader: Leader,
    lsn: Lsn,
}

impl Submitted {
    /// The position of the record's end.
    pub fn lsn(&self) -> Lsn {
        self.lsn
    }

    /// The term in which the record was appended.
    pub fn term(&self) -> Term {
        self.leader.term()
    }

    /// Waits until the record is confirmed at `level`.
    ///
    /// # Errors
    ///
    /// [`Unconfirmed::Closed`] if its term ends first. [`Unconfirmed::NotRequired`] if the policy is empty:
    /// the record is then durable on this node, and no failover can proceed without this node. A host that
    /// uses an empty policy on purpose may acknowledge the commit.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn confirm(&self, level: Level) -> Result<Confirmed, Unconfirmed> {
        self.leader.rep().wait(self.lsn, level).await
    }
}
