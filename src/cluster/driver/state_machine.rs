//! What a replica needs of the host's state.

use std::io;

use tokio::io::{AsyncBufRead, AsyncWrite};

use crate::lsn::Lsn;

/// The host's replicated state. On every node, a [`Replica`](super::Replica) applies the log's records to
/// the machine. It uses the machine's *bases* (what Raft calls snapshots) to trim the log and to seed other
/// nodes.
///
/// A machine may live in memory, like the example below. The node then keeps a base beside the log, and at
/// start-up loads the base and replays the WAL after it. A machine with its own storage implements
/// [`durable`](Self::durable) too.
///
/// ```
#[doc = include_str!("../../../examples/snippets/counter.rs")]
/// ```
///
/// Calls run in their own tasks, so a slow call does not delay the node's heartbeats. A call that blocks
/// for long should use `spawn_blocking`. When the node stops, calls in progress are dropped, as if by a
/// crash. An error or a panic stops the node, except while writing a base for a peer.
pub trait StateMachine: Send + Sync + 'static {
    /// What [`Replica::execute`](super::Replica::execute) returns.
    type Output: Send + 'static;

    /// Applies a confirmed record, which ends at `end`. Each record is applied once, in log order.
    ///
    /// This must be deterministic: the result may depend only on the state and the record. Reject a bad
    /// record through the output, since an error would stop every node in turn.
    fn apply(
        &mut self,
        end: Lsn,
        record: &[u8],
    ) -> impl Future<Output = io::Result<Self::Output>> + Send;

    /// How far the machine's own storage is durable: the `end` of the last applied record that would
    /// survive a crash, the `position` of a loaded base, or zero. The default, `None`, is for a machine
    /// that lives in memory, and must be empty when it is given to its node.
    ///
    /// The node first calls this as it opens, and the machine's state must then be exactly at the returned
    /// position. Later calls come before the log is trimmed, which is a good time to flush. The node keeps
    /// the WAL after the returned position.
    fn durable(&mut self) -> impl Future<Output = io::Result<Option<Lsn>>> + Send {
        async { Ok(None) }
    }

    /// Begins a base: the whole state as it is now, in any format.
    ///
    /// The node keeps applying records while the future writes the base to `out`, so the future cannot
    /// borrow the machine: take a copy or a checkpoint first, as cheaply as you can. The future is dropped
    /// if the base is no longer needed, and fails if it stalls for ten [timeouts](super::Config::timeout).
    fn write_base(
        &self,
        out: impl AsyncWrite + Send + Unpin + 'static,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static;

    /// Replaces the whole state with a base, which has the records up to `position`.
    ///
    /// Loading need not be atomic. The node stores the whole base on its own disk first, passes on only
    /// bytes whose checksums match, and loads the base again after a crash. No read sees a half-loaded
    /// machine.
    fn load_base(
        &mut self,
        position: Lsn,
        base: impl AsyncBufRead + Send + Unpin,
    ) -> impl Future<Output = io::Result<()>> + Send;
}
