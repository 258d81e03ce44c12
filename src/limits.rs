//! The largest inputs that are accepted. Going past one is a typed error that names it.

/// Bytes in the text of a policy.
pub const POLICY_BYTES: usize = 256 * 1024;

/// Members of a policy, names and inner groups together.
pub const POLICY_MEMBERS: usize = 4096;

/// Levels of groups in a policy, the outermost included.
pub const POLICY_DEPTH: usize = 8;

/// The `n` of `ANY n` and `FIRST n`.
pub const POLICY_COUNT: usize = i32::MAX as usize;

/// WalSnd slots in a coordinator.
pub const WALSND_SLOTS: usize = 16_384;

/// Bytes in a standby's name, and in its identity.
pub const NAME_BYTES: usize = 1024;

/// Standbys that have left, for which an exporter keeps series in each log. Past this it forgets
/// those that left first, and gives no error.
#[cfg(feature = "prometheus")]
pub const DEPARTED_STANDBYS: usize = 256;

/// Terms in a history.
#[cfg(feature = "failover")]
pub const HISTORY_TERMS: usize = 262_144;

/// Policies in a cluster record. Half of them, and of its bytes, are kept for new primaries.
#[cfg(feature = "failover")]
pub const RECORD_POLICIES: usize = 1024;

/// Fallbacks of a cluster's policy.
#[cfg(feature = "failover")]
pub const FALLBACKS: usize = 8;

/// Bytes in a stored cluster record, in a node's stored state, and in one message between nodes.
#[cfg(feature = "failover")]
pub const ENCODED_BYTES: usize = 8 * 1024 * 1024;
