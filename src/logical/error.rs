//! What can go wrong in logical replication.

use std::error::Error;
use std::fmt;

use super::TableId;
use crate::lsn::Lsn;
use crate::replslot::SlotError;

/// Logical replication cannot go on as it is. Starting again from the slot loses nothing.
#[derive(Debug)]
#[non_exhaustive]
pub enum LogicalError {
    /// The slot refused, there is a [gap](SlotError::Gap), or a spill file is damaged or cannot be
    /// written.
    Slot(SlotError),
    /// The slot is a physical one.
    PhysicalSlot,
    /// The slot has no subscription.
    NotSubscribed,
    /// The slot has a subscription already.
    AlreadySubscribed,
    /// A position is behind one that came earlier.
    #[non_exhaustive]
    OutOfOrder {
        /// The position that was given.
        lsn: Lsn,
        /// The earliest that could have been.
        earliest: Lsn,
    },
    /// The publication is not known yet at this position.
    NotYetKnown(Lsn),
    /// The publication's versions at this position have been let go.
    Forgotten(Lsn),
    /// This table is not among [those to copy](super::Subscriber::tables_to_copy).
    NotReadyToCopy(TableId),
    /// An earlier call failed. Open it again from the slot.
    Failed,
    /// The publication was rebuilt with another history than the subscription has seen. Going on
    /// would skip this table's rows.
    #[non_exhaustive]
    PublicationDiffers {
        /// The table.
        table: TableId,
        /// Where it was added or removed, by one account and not by the other.
        lsn: Lsn,
    },
    /// The slot knows of a change at this position, and the host has fed the WAL from after it.
    /// Going on would deliver its transaction in part.
    MissedChange(Lsn),
}

impl From<SlotError> for LogicalError {
    fn from(error: SlotError) -> Self {
        Self::Slot(error)
    }
}

impl fmt::Display for LogicalError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Slot(error) => error.fmt(f),
            Self::PhysicalSlot => write!(f, "a physical replication slot cannot be decoded from"),
            Self::NotSubscribed => write!(f, "the replication slot has no subscription"),
            Self::AlreadySubscribed => write!(f, "the replication slot has a subscription already"),
            Self::OutOfOrder { lsn, earliest } => {
                write!(f, "{lsn} is out of order: expected {earliest} or later")
            }
            Self::NotYetKnown(lsn) => write!(f, "the publication is not known yet at {lsn}"),
            Self::Forgotten(lsn) => write!(f, "the publication is no longer known at {lsn}"),
            Self::NotReadyToCopy(table) => write!(f, "table {} is not ready to be copied", table.0),
            Self::PublicationDiffers { table, lsn } => write!(
                f,
                "the publication differs from what the subscription saw of table {} at {lsn}: \
                 replay each addition and removal at the position that it had",
                table.0
            ),
            Self::MissedChange(lsn) => write!(
                f,
                "the change at {lsn} was left out: feed the WAL from the slot's restart position, \
 not from the consumer's"
            ),
            Self::Failed => {
                write!(f, "decoding failed earlier, and must start again from the slot")
            }
        }
    }
}

impl Error for LogicalError {}
