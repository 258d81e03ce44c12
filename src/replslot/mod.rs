//! Replication slots: named positions that keep WAL for a consumer, across restarts.
//!
//! They are unrelated to WalSnd slots. The methods that touch the disk block until it has synced.
//!
//! ```
//! use syncrep::Lsn;
//! use syncrep::replslot::{NewSlot, SlotStore};
//!
//! # let directory = tempfile::tempdir()?;
//! let store = SlotStore::open(&directory, Lsn::ZERO)?;
//! let lease = store.create(NewSlot::physical("standby_a", Lsn::new(100)), "10.0.0.7")?;
//!
//! lease.advance(Lsn::new(300), Lsn::new(300))?;
//! assert_eq!(store.trim(Lsn::new(500)), Lsn::new(100));
//! lease.sync()?;
//! assert_eq!(store.trim(Lsn::new(500)), Lsn::new(300));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#[cfg(feature = "logical")]
mod decoding;
mod disk;
mod error;
mod lease;
mod store;
mod token;

use std::sync::Arc;

pub use self::error::SlotError;
pub use self::lease::Lease;
pub use self::store::SlotStore;
pub use self::token::FencingToken;
use crate::activity::Feedback;
use crate::lsn::Lsn;
use crate::standby::Kind;
use crate::text::excerpt;

/// Something in memory that follows the log, and so must be cut back with it.
pub(crate) trait Rewind: Send + Sync {
    fn rewind(&self, fork: Lsn);
}

/// What is stored of a slot.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Record {
    kind: Kind,
    lost: bool,
    restart: Lsn,
    /// Where the first change starts that decoding is known to need. It is not before `restart`.
    needed_change: Option<Lsn>,
    confirmed: Lsn,
    feedback: Feedback,
    /// Where the log was cut back to, until the consumer has shown that it has nothing beyond.
    fork: Option<Lsn>,
    /// The last fencing token that was given out.
    token: u64,
    /// Empty unless the slot has a subscription. It is here so that it is stored in one step with
    /// the positions.
    attachment: Arc<[u8]>,
    /// Where the log was cut back to, until the subscription has dropped the copies that depend on
    /// later WAL.
    attachment_fork: Option<Lsn>,
}

impl Record {
    fn advance(&mut self, restart: Lsn, confirmed: Lsn) {
        self.confirmed = self.confirmed.max(confirmed);
        self.restart = self.restart.max(restart.min(self.confirmed));
        self.needed_change = self.needed_change.filter(|&change| change >= self.restart);
    }

    /// The WAL beyond `fork` is gone, and other WAL will take its positions.
    fn rewind(&mut self, fork: Lsn) {
        if self.kind == Kind::Physical {
            (self.restart, self.confirmed) = (self.restart.min(fork), self.confirmed.min(fork));
        }
        // A standby can cut its log back, but a consumer cannot take back the rows that it has.
        self.lost |= self.confirmed > fork;
        self.needed_change = self.needed_change.filter(|&change| change < fork);
        let earliest = |earlier: Option<Lsn>| Some(earlier.map_or(fork, |it| it.min(fork)));
        self.fork = earliest(self.fork);
        self.attachment_fork =
            earliest(self.attachment_fork).filter(|_| !self.attachment.is_empty());
    }
}

/// The parameters for [creating](SlotStore::create) a slot.
#[derive(Clone, Debug)]
#[must_use]
pub struct NewSlot {
    name: String,
    temporary: bool,
    record: Record,
}

impl NewSlot {
    /// A persistent slot that keeps the WAL from `restart`.
    ///
    /// As in PostgreSQL, a name is 1 to 63 lower-case letters, digits and underscores.
    pub fn physical(name: impl Into<String>, restart: Lsn) -> Self {
        Self::new(name.into(), Kind::Physical, restart, restart)
    }

    /// A persistent slot that decodes from `restart`, and delivers the commits after `confirmed`.
    pub fn logical(name: impl Into<String>, restart: Lsn, confirmed: Lsn) -> Self {
        Self::new(name.into(), Kind::Logical, restart.min(confirmed), confirmed)
    }

    fn new(name: String, kind: Kind, restart: Lsn, confirmed: Lsn) -> Self {
        let attachment = Arc::from([]);
        let record = Record {
            kind,
            lost: false,
            restart,
            needed_change: None,
            feedback: Feedback::default(),
            confirmed,
            fork: None,
            token: 0,
            attachment,
            attachment_fork: None,
        };
        Self { name, temporary: false, record }
    }

    /// Checks a name against the rule for slot names. A valid name needs no quoting in SQL or in a path.
    ///
    /// # Errors
    ///
    /// [`SlotError::InvalidName`], as [creating](SlotStore::create) such a slot would give.
    pub fn check_name(name: &str) -> Result<(), SlotError> {
        let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
        let is_valid = (1..=63).contains(&name.len()) && name.bytes().all(is_allowed);
        if is_valid { Ok(()) } else { Err(SlotError::InvalidName(excerpt(name))) }
    }

    /// With `true`, the slot is never written to disk, and is deleted when its lease is dropped.
    pub fn temporary(mut self, temporary: bool) -> Self {
        self.temporary = temporary;
        self
    }
}

/// A replication slot at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct SlotInfo {
    name: String,
    kind: Kind,
    temporary: bool,
    lost: bool,
    restart: Lsn,
    confirmed: Lsn,
    feedback: Feedback,
    holder: Option<String>,
}

impl SlotInfo {
    /// The slot's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What its consumer streams.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Whether the slot is deleted when its lease is dropped.
    pub fn is_temporary(&self) -> bool {
        self.temporary
    }

    /// Whether WAL that the slot needs has been removed, given up under the [cap](SlotStore::set_cap), or
    /// [cut away](SlotStore::rewind). A lost slot can only be deleted.
    pub fn is_lost(&self) -> bool {
        self.lost
    }

    /// The oldest position that the slot's consumer needs. This value may not be on disk yet.
    pub fn restart(&self) -> Lsn {
        self.restart
    }

    /// How far the slot's consumer has acknowledged. This value may not be on disk yet.
    pub fn confirmed(&self) -> Lsn {
        self.confirmed
    }

    /// The hot standby feedback that it [keeps](Lease::set_feedback).
    pub fn feedback(&self) -> Feedback {
        self.feedback
    }

    /// The name that the lease's holder gave, or `None` if the slot is not leased.
    pub fn holder(&self) -> Option<&str> {
        self.holder.as_deref()
    }
}
