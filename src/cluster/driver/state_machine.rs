//! What a replica needs of the host's state.

use std::io;

use tokio::io::{AsyncBufRead, AsyncWrite};

use crate::lsn::Lsn;

/// The state that a log's records build. A [`Replica`](super::Replica) applies them to it on every
/// node, and uses its *bases* to trim the log and to seed other nodes.
///
/// It may live in memory, as this one does. The node then keeps a base of it beside the log, and at
/// start-up loads that and replays the rest. One with a disk of its own implements
/// [`durable`](Self::durable) too.
///
/// ```
#[doc = include_str!("../../../examples/snippets/counter.rs")]
/// ```
///
/// Its calls run in tasks of their own, so one that is slow does not silence the node. One that
/// blocks for long should use `spawn_blocking`. They are dropped when the node stops, as in a crash.
/// An error or a panic stops the node, except in a base for a peer.
pub trait StateMachine: Send + Sync + 'static {
    /// What [`Replica::execute`](super::Replica::execute) returns.
    type Output: Send + 'static;

    /// Applies a confirmed record, which ends at `end`. Each comes once, in the order of the log.
    ///
    /// The result must depend on nothing but the state and the record. Turn a bad record down through
    /// the output: an error would stop every node in turn.
    fn apply(
        &mut self,
        end: Lsn,
        record: &[u8],
    ) -> impl Future<Output = io::Result<Self::Output>> + Send;

    /// The `end` of the last record that would survive a crash, or the `position` of a base, or zero.
    /// By default `None`, for a machine that lives in memory and is empty when it is given to its node.
    ///
    /// It is first asked as the node opens, and must then stand exactly there. After that it is asked
    /// before the log is trimmed, which is a good time to flush. The log is kept from there on.
    fn durable(&mut self) -> impl Future<Output = io::Result<Option<Lsn>>> + Send {
        async { Ok(None) }
    }

    /// Begins a base: the whole state as it is now, in any format.
    ///
    /// Records go on being applied while the future writes it to `out`. So that cannot borrow the
    /// machine: take a copy or a checkpoint first, as cheaply as you can. It is dropped if nobody needs
    /// the base any more, and counts as failed if it stalls for ten [timeouts](super::Config::timeout).
    fn write_base(
        &self,
        out: impl AsyncWrite + Send + Unpin + 'static,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static;

    /// Replaces the whole state with a base, which has the records up to `position`.
    ///
    /// It need not be atomic. The node has the whole base on its own disk by then, gives only bytes
    /// that it has checked, and loads it again after a crash. Nobody reads a machine that is half
    /// loaded.
    fn load_base(
        &mut self,
        position: Lsn,
        base: impl AsyncBufRead + Send + Unpin,
    ) -> impl Future<Output = io::Result<()>> + Send;
}
