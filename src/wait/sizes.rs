//! The sizes that the queue is tuned with. Under loom they are tiny, so that a model with a few
//! waits reaches what would otherwise take hundreds.

const fn size(real: usize, modelled: usize) -> usize {
    if crate::sync::IS_MODELLED { modelled } else { real }
}

/// Waits in one allocation. More would allocate less often, but one long wait would keep more
/// alive.
pub(super) const SEGMENT_CELLS: usize = size(16, 2);

/// Waits that one pass deals with, and so the most wakers in a batch.
pub(super) const PASS_STEPS: usize = size(128, 2);

/// After every this many cancellations, or timeouts, in a shard, the thread that gave up drains the
/// shard to free them.
pub(super) const ABANDONS_BETWEEN_DRAINS: u64 = size(32, 1) as u64;

/// A thread that starts this many waits while their counter stands still gets a shard of its own.
pub(super) const BULK_WAITS: usize = size(16, 4);

/// The most shards in a queue. Beyond that, busy threads share.
pub(super) const SHARDS: usize = size(32, 4);
