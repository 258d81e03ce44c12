//! What can go wrong in logical replication.

use super::TableId;
use crate::lsn::Lsn;
use crate::replslot::SlotError;

/// Logical replication cannot go on as it is. Starting again from the slot loses nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LogicalError {
    /// The slot refused, there is a [gap](SlotError::Gap), or a spill file is damaged or cannot be
    /// written.
    #[error("{0}")]
    Slot(#[from] SlotError),
    /// The slot is a physical one.
    #[error("a physical replication slot cannot be decoded from")]
    PhysicalSlot,
    /// The slot has no subscription.
    #[error("the replication slot has no subscription")]
    NotSubscribed,
    /// The slot has a subscription already.
    #[error("the replication slot has a subscription already")]
    AlreadySubscribed,
    /// A position is behind one that came earlier, or a commit is not beyond it.
    #[error("{lsn} is out of order: expected {earliest} or later")]
    #[non_exhaustive]
    OutOfOrder {
        /// The position that was given.
        lsn: Lsn,
        /// The earliest that could have been.
        earliest: Lsn,
    },
    /// The publication is not known yet at this position.
    #[error("the publication is not known yet at {0}")]
    NotYetKnown(Lsn),
    /// The publication's versions at this position have been let go.
    #[error("the publication is no longer known at {0}")]
    Forgotten(Lsn),
    /// This table is not among [those to copy](super::Subscriber::tables_to_copy).
    #[error("table {} is not ready to be copied", .0.get())]
    NotReadyToCopy(TableId),
    /// An earlier call failed. Open it again from the slot.
    #[error("decoding failed earlier, and must start again from the slot")]
    Failed,
    /// The publication was rebuilt with another history than the subscription has seen. Going on
    /// would skip this table's rows.
    #[error(
        "the publication differs from what the subscription saw of table {} at {lsn}: \
         replay each addition and removal at the position that it had",
        table.get()
    )]
    #[non_exhaustive]
    PublicationDiffers {
        /// The table.
        table: TableId,
        /// Where it was added or removed, by one account and not by the other.
        lsn: Lsn,
    },
    /// The slot knows of a change at this position, and the host has fed the WAL from after it.
    /// Going on would deliver its transaction in part.
    #[error(
        "the change at {0} was left out: feed the WAL from the slot's restart position, \
         not from the consumer's"
    )]
    MissedChange(Lsn),
}
