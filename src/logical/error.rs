//! What can go wrong in logical replication.

use super::TableId;
use crate::lsn::Lsn;
use crate::replslot::SlotError;

/// A logical replication call failed. Reopening from the slot never skips a row.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LogicalError {
    /// A slot operation failed, there is a [gap](SlotError::Gap), or a spill file is damaged or
    /// cannot be written.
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
    /// A position is below an earlier one, or a commit with changes is at the same position as the
    /// previous record.
    #[error("{lsn} is out of order: expected {earliest} or later")]
    #[non_exhaustive]
    OutOfOrder {
        /// The position that was given.
        lsn: Lsn,
        /// The lowest position that would have been accepted.
        earliest: Lsn,
    },
    /// The publication is not known yet at this position.
    #[error("the publication is not known yet at {0}")]
    NotYetKnown(Lsn),
    /// The publication's versions at this position have been [trimmed](super::Publication::trim).
    #[error("the publication is no longer known at {0}")]
    Forgotten(Lsn),
    /// This table is not among [those to copy](super::Subscriber::tables_to_copy).
    #[error("table {} is not ready to be copied", .0.get())]
    NotReadyToCopy(TableId),
    /// An earlier call failed. Reopen the buffer or the subscriber from the slot.
    #[error("decoding failed earlier, and must start again from the slot")]
    Failed,
    /// The publication was rebuilt with additions or removals that differ from those the
    /// subscription has seen. Going on would skip this table's rows.
    #[error(
        "the publication differs from what the subscription saw of table {} at {lsn}: \
         replay each addition and removal at the position that it had",
        table.get()
    )]
    #[non_exhaustive]
    PublicationDiffers {
        /// The table.
        table: TableId,
        /// The position of an addition or removal on which the publication and the subscription disagree.
        lsn: Lsn,
    },
    /// The slot records a change at this position, but the host started feeding WAL beyond it.
    /// Going on would deliver only part of that change's transaction.
    #[error(
        "the change at {0} was left out: feed the WAL from the slot's restart position, \
         not from the consumer's"
    )]
    MissedChange(Lsn),
}
