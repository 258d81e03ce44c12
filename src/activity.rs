//! What a sender reports about itself, beside the positions that decisions use.

use std::num::NonZeroU64;
use std::time::Instant;

use crate::level::ByLevel;
use crate::lsn::Lsn;

/// Hot standby feedback: the oldest transactions whose rows a standby still needs.
///
/// Each is a full transaction id, with its epoch in the high 32 bits, so lower is older.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Feedback {
    xmin: Option<NonZeroU64>,
    catalog_xmin: Option<NonZeroU64>,
}

impl Feedback {
    /// Ids whose low 32 bits are below 3 name no real transaction, and are taken as `None`.
    pub fn new(xmin: Option<u64>, catalog_xmin: Option<u64>) -> Self {
        let real = |id: Option<u64>| NonZeroU64::new(id.filter(|&id| id as u32 >= 3)?);
        Self { xmin: real(xmin), catalog_xmin: real(catalog_xmin) }
    }

    /// The oldest transaction whose rows the standby's queries need.
    pub fn xmin(&self) -> Option<u64> {
        self.xmin.map(u64::from)
    }

    /// The oldest transaction whose catalog rows the standby's logical replication slots need.
    pub fn catalog_xmin(&self) -> Option<u64> {
        self.catalog_xmin.map(u64::from)
    }

    /// Combines two standbys' feedback: the older `xmin`, and the older `catalog_xmin`.
    #[must_use]
    pub fn oldest(self, other: Self) -> Self {
        let older = |a: Option<NonZeroU64>, b| a.into_iter().chain(b).min();
        Self {
            xmin: older(self.xmin, other.xmin),
            catalog_xmin: older(self.catalog_xmin, other.catalog_xmin),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub(crate) struct Activity {
    pub(crate) sent: Lsn,
    pub(crate) feedback: Feedback,
    /// `None` outside a stream.
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(crate) waiting: Option<Waiting>,
}

/// Since when a sender has been waiting to hear from its standby. These are moments rather than
/// durations, so that what the status shows keeps growing while the sender sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Waiting {
    /// The standby's last reply, or else the start of the stream.
    pub(crate) last_reply: Instant,
    pub(crate) acknowledgements: ByLevel<Acknowledgement>,
}

/// Whether a standby has WAL to acknowledge at one level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Acknowledgement {
    UpToDate,
    /// When the sender first had the oldest WAL that the standby has yet to acknowledge.
    DueSince(Instant),
    /// This kind of client does not report the level.
    NotReported,
}
