//! The handles that a host holds: the coordinator, its senders and waits, its status and its feeds.

mod durable_end;
mod established;
mod feed;
mod handle;
mod horizon;
mod quorum;
mod standby_status;
mod standing;
mod status;
mod wait;

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

pub use self::durable_end::DurableEnd;
pub use self::feed::{Feed, Horizon};
pub use self::handle::{BeyondWalEnd, SenderHandle};
pub use self::standby_status::StandbyStatus;
pub(crate) use self::standing::{Standing, StandingWatch};
pub use self::status::Status;
pub use self::wait::{Canceller, Wait};
use crate::activity::Feedback;
use crate::decide::{Shared, Succession};
use crate::level::Level;
use crate::limits;
use crate::lsn::Lsn;
use crate::policy::{Explanation, Policy};
use crate::snapshot::Snapshots;
use crate::standby::Standby;
use crate::sync::{OrderedArc, assert_visible_to_loom, ordered};
use crate::wait::{Confirmed, Counter, WaitCounts, WaitKind};
use crate::walsnd::{PolicyVersion, RegisterError};

/// Decides when the commits of one log may be acknowledged.
///
/// A cheap handle, to be cloned into every thread or task. It has no thread, timer or I/O of its
/// own. When the last clone and the last [`SenderHandle`] are gone, it [closes](Self::close).
///
/// Any call that can end a wait may run wakers before it returns, though never under one of the
/// coordinator's locks. Do not make such a call while holding a lock that a waker takes.
///
/// ```
/// # use syncrep::{Level, Lsn, Positions, Standby, SyncRep};
/// let rep = SyncRep::new("ANY 2 (a, b, c)".parse()?, Lsn::ZERO, 10)?;
/// let (mut a, mut b) = (rep.register(Standby::new("a"))?, rep.register(Standby::new("b"))?);
///
/// rep.advance_wal_end(Lsn::new(300));
/// a.reply(Positions::all(Lsn::new(300)))?;
/// b.reply(Positions::all(Lsn::new(200)))?;
/// assert_eq!(rep.watermark(Level::Flush), Lsn::new(200));
///
/// // A new policy decides at once, from the positions that were already reported.
/// rep.set_policy("ANY 1 (a, b, c)".parse()?);
/// assert_eq!(rep.watermark(Level::Flush), Lsn::new(300));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct SyncRep {
    shared: Arc<Shared>,
    /// Dropped after `shared`, so that the last reference to [`Shared`] is always an `OrderedArc`.
    owner: OrderedArc<CloseOnDrop>,
}

/// Closes the coordinator when the last [`SyncRep`] is dropped. Feeds hold only [`Shared`], since a
/// feed that kept the coordinator open would wait for ever.
struct CloseOnDrop(OrderedArc<Shared>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl SyncRep {
    /// A coordinator for a log that now ends at `wal_end`, with room for `slots` connections.
    ///
    /// Nothing is confirmed yet, not even the WAL that is already there.
    ///
    /// # Errors
    ///
    /// If `slots` is above [`limits::WALSND_SLOTS`].
    pub fn new(policy: Policy, wal_end: Lsn, slots: usize) -> Result<Self, TooManySlots> {
        Self::named("", policy, wal_end, slots)
    }

    /// Like [`new`](Self::new), for a server with many logs. Each of its log events and metrics
    /// has `name` in a field called `log`. An empty name is the same as none.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new).
    pub fn named(
        name: &str,
        policy: Policy,
        wal_end: Lsn,
        slots: usize,
    ) -> Result<Self, TooManySlots> {
        Self::succeeding(None, name, policy, wal_end, slots)
    }

    pub(crate) fn succeeding(
        succession: Option<Succession>,
        name: &str,
        policy: Policy,
        wal_end: Lsn,
        slots: usize,
    ) -> Result<Self, TooManySlots> {
        assert_visible_to_loom();
        if slots > limits::WALSND_SLOTS {
            return Err(TooManySlots(slots));
        }
        let shared = Shared::new(name, policy, wal_end, slots, succession);
        let owner = Arc::new(CloseOnDrop(ordered(Arc::clone(&shared))));
        Ok(Self { shared, owner: ordered(owner) })
    }

    pub(crate) fn succession(&self) -> Option<&Succession> {
        self.shared.succession.as_deref()
    }

    /// A reference that does not keep the coordinator open.
    fn for_feed(&self) -> OrderedArc<Shared> {
        self.owner.0.clone()
    }

    /// The coordinator's [name](Self::named), for log events.
    #[cfg(feature = "tracing")]
    pub(crate) fn name(&self) -> Option<&str> {
        self.shared.name.as_deref()
    }

    /// Gives a standby's connection the lowest free WalSnd slot, until the handle is dropped.
    ///
    /// # Errors
    ///
    /// If no slot is free, or the name or identity is too long.
    pub fn register(&self, standby: Standby) -> Result<SenderHandle, RegisterError> {
        let shared = &*self.shared;
        let mut registry = shared.registry.lock();
        let (label, data) = registry.insert(&shared.slots, standby)?;
        // A new connection has reported no flush, so there is nothing to decide yet.
        if registry.lists(data.slot) {
            shared.config.replace(registry.config());
        }
        Ok(SenderHandle::new(self.clone(), label, data))
    }

    /// Says that `standby` has been rebuilt, so that [senders](crate::sender::Sender) no longer
    /// refuse it as [diverged](crate::sender::Disconnect::Diverged). Returns whether it was marked
    /// as diverged. Only the standby's [identity](Standby::identity) is used.
    pub fn readmit(&self, standby: &Standby) -> bool {
        self.shared.registry.lock().diverged.remove(&standby.identity)
    }

    /// Publishes the end of the WAL. A lower value than before is ignored.
    ///
    /// That WAL must be synced, unless syncs [overlap](Self::overlap_syncs).
    ///
    /// Call this *before* sending those bytes: a reply beyond the end is [refused](BeyondWalEnd).
    /// The call is lock-free. It runs the wakers of [feeds](Self::subscribe_wal_end) that follow
    /// the end of WAL, and does no work for waiting commits.
    #[inline]
    pub fn advance_wal_end(&self, wal_end: Lsn) {
        let queues = &self.shared.queues;
        queues.release(queues.progress.raise_wal_end(wal_end.get()));
    }

    /// The end of the WAL, as last [published](Self::advance_wal_end).
    #[inline]
    pub fn wal_end(&self) -> Lsn {
        self.shared.queues.progress.get(Counter::WalEnd).into()
    }

    /// Starts to wait until `lsn` is confirmed at `level`. Lock-free, and it runs no waker.
    ///
    /// `lsn` is the *end* of the commit's record. Waits may start in any order, and several may
    /// share a position.
    #[inline]
    pub fn wait(&self, lsn: Lsn, level: Level) -> Wait {
        Wait::new(&self.shared.queues, WaitKind::Commit(level), lsn.get(), Confirmed { lsn, level })
    }

    /// The highest position that is confirmed at `level`. Wait-free.
    ///
    /// It starts at zero and never goes back, whatever happens to standbys and policies.
    #[inline]
    pub fn watermark(&self, level: Level) -> Lsn {
        self.shared.queues.progress.get(Counter::Watermark(level)).into()
    }

    /// Whether `lsn` is at or below the [watermark](Self::watermark). Wait-free.
    #[inline]
    #[must_use]
    pub fn is_confirmed(&self, lsn: Lsn, level: Level) -> bool {
        lsn <= self.watermark(level)
    }

    pub(crate) fn waits(&self, level: Level) -> WaitCounts {
        self.shared.queues.counts(level)
    }

    /// The policy in force. Lock-free.
    pub fn policy(&self) -> Policy {
        self.shared.config.load().voters.policy().clone()
    }

    /// Replaces the policy, and decides again from the positions already reported.
    ///
    /// Once this returns, the old policy confirms no WAL written afterwards. An empty policy ends
    /// every wait as [not required](crate::Unconfirmed::NotRequired).
    pub fn set_policy(&self, policy: Policy) -> PolicyVersion {
        self.shared.set_policy(policy)
    }

    /// A snapshot of every connection, each taken under its slot's mutex.
    pub fn snapshots(&self) -> Snapshots {
        self.shared.registry.lock().snapshots(&self.shared.slots)
    }

    /// Why a commit at `lsn` is waiting, or why it is not.
    pub fn explain(&self, lsn: Lsn, level: Level) -> Explanation {
        self.shared.explain(lsn, level)
    }

    /// The connections as `pg_stat_replication` lists them, with the quorum, the watermarks and the
    /// waits. This reads the clock, to say how long each standby has been silent, and may run the
    /// wakers of waits that are due.
    pub fn status(&self) -> Status {
        Status::of(&self.shared, Instant::now)
    }

    /// Like [`status`](Self::status), for a host that runs its [senders](crate::sender::Sender) by
    /// a clock of its own.
    pub fn status_at(&self, now: Instant) -> Status {
        Status::of(&self.shared, || now)
    }

    /// The oldest hot standby feedback among the current [senders](crate::sender::Sender).
    pub fn oldest_feedback(&self) -> Feedback {
        let activities = self.shared.registry.lock().activities(&self.shared.slots);
        activities
            .iter()
            .map(|activity| activity.feedback)
            .fold(Feedback::default(), Feedback::oldest)
    }

    /// Shuts down: every wait that is not confirmed, now or later, ends as
    /// [closed](crate::Unconfirmed::Closed). Other calls still work, but confirm nothing.
    ///
    /// A concurrent call may be ordered before `close`, and so raise a watermark just after `close`
    /// has returned. A reply that begins after that return is never counted.
    pub fn close(&self) {
        self.shared.close();
    }

    pub(crate) fn is_policy_empty(&self) -> bool {
        self.shared.queues.progress.flags().is_policy_empty
    }

    /// Returns once it is closed.
    pub(crate) async fn closed(&self) {
        // No watermark gets this far, and few other waits share this level's queue. The wait also
        // ends when the policy becomes or ceases to be empty.
        let kind = WaitKind::Watch(Counter::Watermark(Level::Apply));
        while !self.is_closed() {
            let _ = Wait::new(&self.shared.queues, kind, u64::MAX, ()).await;
        }
    }

    /// Whether it has been [closed](Self::close).
    pub fn is_closed(&self) -> bool {
        self.shared.queues.progress.flags().is_closed
    }
}

impl fmt::Debug for SyncRep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SyncRep")
            .field("name", &self.shared.name)
            .field("policy", &self.policy())
            .field("wal_end", &self.wal_end())
            .field("watermarks", &self.shared.queues.progress.watermarks())
            .field("closed", &self.is_closed())
            .finish_non_exhaustive()
    }
}

/// A coordinator was asked for more than [`limits::WALSND_SLOTS`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TooManySlots(usize);

impl fmt::Display for TooManySlots {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (asked, limit) = (self.0, limits::WALSND_SLOTS);
        write!(f, "{asked} WalSnd slots were asked for; the limit is {limit}")
    }
}

impl Error for TooManySlots {}
