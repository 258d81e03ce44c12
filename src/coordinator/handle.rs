//! A sender's handle to its WalSnd slot, where a reply enters the library.
//!
//! The handle is the slot's only writer, so it keeps its own copy of the contents and never has to
//! read them back. Each method changes that copy and passes it to `decide/reply.rs`.

use std::error::Error;
use std::fmt;
use std::sync::Arc;

use super::SyncRep;
use crate::activity::Activity;
use crate::decide::ConfigCache;
use crate::level::{Level, Positions};
use crate::lsn::Lsn;
use crate::snapshot::{Label, LastReply, SyncRepStandbyData};
use crate::standby::State;
use crate::walsnd::Evidence;

/// Owns one WalSnd slot, and frees the slot when dropped, even during a panic.
///
/// Every change through the handle, and dropping it, may raise watermarks and run wakers.
///
/// ```
/// # use syncrep::{Level, Lsn, Positions, Standby, SyncRep};
/// let rep = SyncRep::new("FIRST 1 (a, b)".parse()?, Lsn::new(300), 4)?;
/// let (mut a, mut b) = (rep.register(Standby::new("a"))?, rep.register(Standby::new("b"))?);
/// a.reply(Positions::all(Lsn::new(100)))?;
/// b.reply(Positions::all(Lsn::new(300)))?;
/// assert_eq!(rep.watermark(Level::Flush), Lsn::new(100));
/// assert!(b.reply(Positions::all(Lsn::new(301))).is_err(), "that WAL was never written");
///
/// drop(a); // b takes its place.
/// assert_eq!(rep.watermark(Level::Flush), Lsn::new(300));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "dropping the handle disconnects the standby"]
pub struct SenderHandle {
    rep: SyncRep,
    label: Arc<Label>,
    /// A copy of the slot's contents. It is always current, since only this handle writes the slot.
    data: SyncRepStandbyData,
    config: ConfigCache,
}

impl SenderHandle {
    pub(super) fn new(rep: SyncRep, label: Arc<Label>, data: SyncRepStandbyData) -> Self {
        Self {
            rep,
            label,
            data: SyncRepStandbyData { is_me: true, ..data },
            config: ConfigCache::default(),
        }
    }

    /// Records the standby's reply, even one lower than its last, and releases the commits that are
    /// now confirmed.
    ///
    /// When this returns, the watermarks reflect the reply. The call takes slot mutexes one at a
    /// time, each only to store or copy a slot, and no other lock. With `tracing`, it calls the
    /// host's subscriber if the reply is refused or changes which standbys are synchronous.
    ///
    /// # Errors
    ///
    /// If any position is beyond the [end of the WAL](SyncRep::advance_wal_end). Nothing has
    /// changed. That standby has diverged: end its connection, and keep it out until it is rebuilt.
    /// A [`Sender`](crate::sender::Sender) does both.
    #[inline]
    pub fn reply(&mut self, positions: Positions) -> Result<(), BeyondWalEnd> {
        let checked = BeyondWalEnd::check(positions, self.rep.wal_end());
        #[cfg(feature = "tracing")]
        let checked = checked.inspect_err(|error| self.log_refusal(error));
        checked?;
        let [write, flush, apply] = Level::ALL.map(|level| positions.get(level));
        self.store_reply(write, flush, apply);
        Ok(())
    }

    #[cfg(feature = "tracing")]
    #[cold]
    fn log_refusal(&self, error: &BeyondWalEnd) {
        let log = self.rep.name().map(tracing::field::debug);
        tracing::warn!(log, name = ?self.name(), %error, "reply refused");
    }

    /// Takes the positions one by one, so that they are passed in registers. Passing a
    /// [`Positions`] through memory costs as much as locking the slot.
    fn store_reply(&mut self, write: Lsn, flush: Lsn, apply: Lsn) {
        let positions = Positions::new(write, flush, apply);
        self.rep.shared.reply(&mut self.data, positions, &mut self.config);
    }

    /// Changes the sender's state. A reply made during catch-up counts once the state is `Streaming`.
    pub fn set_state(&mut self, state: State) {
        self.update(SyncRepStandbyData { state, ..self.data });
    }

    /// Gives the connection a vote, or takes it away.
    pub fn set_voting(&mut self, voting: bool) {
        self.update(SyncRepStandbyData { voting, ..self.data });
    }

    /// Resets the slot's positions, as if the standby had never replied.
    pub(crate) fn forget_replies(&mut self) {
        let positions = Positions::default();
        self.update(SyncRepStandbyData { positions, last_reply: LastReply::None, ..self.data });
    }

    fn update(&mut self, data: SyncRepStandbyData) {
        if data != self.data {
            self.rep.shared.update(&mut self.data, data, &mut self.config);
        }
    }

    pub(crate) fn set_activity(&self, activity: Activity) {
        self.rep.shared.slots.set_activity(self.data.slot, activity);
    }

    /// Has later connections of this identity refused, until the standby has gone back.
    pub(crate) fn remember_divergence(&self, evidence: Evidence) {
        let Label { name, identity } = &*self.label;
        let mut registry = self.rep.shared.registry.lock();
        let is_named = registry.installed().policy.names().any(|it| it.eq_ignore_ascii_case(name));
        registry.diverged.insert(identity, evidence, is_named);
    }

    /// The position to which this identity must go back, if it was found to have diverged.
    pub(crate) fn divergence(&self) -> Option<(Lsn, Evidence)> {
        self.rep.shared.registry.lock().diverged.get(&self.label.identity)
    }

    pub(crate) fn forget_divergence(&self) {
        self.rep.shared.registry.lock().diverged.remove(&self.label.identity);
    }

    pub(crate) fn rep(&self) -> &SyncRep {
        &self.rep
    }

    /// The standby's name.
    pub fn name(&self) -> &str {
        &self.label.name
    }

    /// A copy of this sender's own slot.
    #[inline]
    pub fn snapshot(&self) -> SyncRepStandbyData {
        self.data
    }
}

impl Drop for SenderHandle {
    fn drop(&mut self) {
        self.rep.shared.disconnect(self.data.slot);
    }
}

impl fmt::Debug for SenderHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SenderHandle")
            .field("name", &self.name())
            .field("slot", &self.data)
            .finish_non_exhaustive()
    }
}

/// A standby reported WAL that this server never wrote.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BeyondWalEnd {
    level: Level,
    reported: Lsn,
    wal_end: Lsn,
}

impl BeyondWalEnd {
    #[inline]
    pub(crate) fn check(reply: Positions, wal_end: Lsn) -> Result<(), Self> {
        match reply.level_beyond(&Positions::all(wal_end)) {
            Some(level) => Err(Self { level, reported: reply.get(level), wal_end }),
            None => Ok(()),
        }
    }

    /// The first level at which the reply is beyond the end of WAL.
    pub fn level(&self) -> Level {
        self.level
    }

    /// The position reported at that level.
    pub fn reported(&self) -> Lsn {
        self.reported
    }

    /// The end of the WAL when the reply came.
    pub fn wal_end(&self) -> Lsn {
        self.wal_end
    }
}

impl fmt::Display for BeyondWalEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the standby reports {} at {}, beyond the end of WAL at {}",
            self.level, self.reported, self.wal_end
        )
    }
}

impl Error for BeyondWalEnd {}
