//! What keeps every confirmed commit across a change of primary: terms, histories, the cluster
//! record, and the choice of the next primary.
//!
//! The library elects nobody. The host decides *when* to fail over, and brings one [`Store`] with
//! compare-and-swap. A failover then goes like this:
//!
//! 1. [`Failover::begin`] raises the term in the [`ClusterRecord`]. From then on the old primary
//!    cannot change its policy.
//! 2. Nodes are sent the [`Fence`]. Each one's [`Receiver`](crate::receiver::Receiver) promises the
//!    term, and only then gives a [`Report`] of its log.
//! 3. Once the nodes that are not fenced could not have confirmed a commit by themselves,
//!    [`Failover::decide`] makes a [`Choice`]: the log with the latest term, and of those the longest.
//! 4. The chosen node adds the term to its [`History`], and takes office as a
//!    [`Primary`](crate::primary::Primary).
//!
//! With the `tokio` feature, `driver::Node` does all of it. `docs/failover.md` has the rules, which
//! comments here cite by number, and why they are enough.

pub(crate) mod codec;
mod decision;
mod file_store;
mod history;
mod history_file;
mod node;
mod record;
mod store;

pub use self::codec::FormatError;
pub(crate) use self::decision::LogEnd;
pub use self::decision::{Choice, Failover, Fence, Refusal, Report};
pub use self::file_store::FileStore;
pub use self::history::{History, HistoryError, Term};
pub use self::node::NodeState;
pub(crate) use self::record::Entry;
pub use self::record::{ClusterRecord, Publishes, RecordError};
pub use self::store::Store;
