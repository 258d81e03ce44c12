//! What keeps every confirmed commit across a change of primary: terms, histories, the cluster
//! record, and the choice of the log that a new term starts from.
//!
//! The nodes run no consensus. The host brings one [`Store`] with compare-and-swap, and in a failover
//! the [engine](crate::engine) does this:
//!
//! 1. It raises the term in the [`ClusterRecord`]. From then on the old primary cannot change its
//!    policy.
//! 2. It *fences* the nodes. Each promises the term in its [`NodeState`], and only then reports its
//!    log.
//! 3. Once the nodes that are not fenced could not have confirmed a commit by themselves, the engine
//!    chooses the reported log that ends in the latest term; the longest wins a tie.
//! 4. It adds the term to that log's [`History`], and takes office.
//!
//! `docs/failover.md` has the rules, which comments here cite by number, and why they are enough.

pub(crate) mod codec;
mod decision;
mod file_store;
mod history;
mod history_file;
mod identity;
mod in_term;
mod ladder;
mod node;
mod record;
mod stamp;
mod store;

pub use self::codec::FormatError;
pub(crate) use self::decision::{Choice, Refusal, Report, Reports, Stance};
pub use self::file_store::FileStore;
pub(crate) use self::history::LogEnd;
pub use self::history::{History, HistoryError, Term};
pub(crate) use self::identity::{Id, Identity, Runs, next_revision};
pub(crate) use self::ladder::Ladder;
pub use self::node::NodeState;
pub(crate) use self::node::{Base, FormerEnd};
pub use self::record::{ClusterRecord, RecordError};
pub(crate) use self::record::{Entry, SWAP_ATTEMPTS, check_name};
pub(crate) use self::stamp::Stamp;
pub use self::store::Store;
