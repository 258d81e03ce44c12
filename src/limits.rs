//! The largest inputs that are accepted. Exceeding a limit gives a typed error that names the limit.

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

/// Disconnected standbys whose series an exporter keeps, for each log. Beyond this it drops the
/// series of the earliest to leave, and gives no error.
#[cfg(feature = "prometheus")]
pub const DEPARTED_STANDBYS: usize = 256;

/// Terms in a history.
#[cfg(feature = "failover")]
pub const HISTORY_TERMS: usize = 262_144;

/// Policies in a cluster record. Half of these, and half of [`ENCODED_BYTES`], are reserved for new
/// primaries, so that policy changes cannot leave a failover without room.
#[cfg(feature = "failover")]
pub const RECORD_POLICIES: usize = 1024;

/// Fallbacks of a cluster's policy.
#[cfg(feature = "failover")]
pub const FALLBACKS: usize = 8;

/// Bytes in a stored cluster record, in a node's stored state, and in one message between nodes.
#[cfg(feature = "failover")]
pub const ENCODED_BYTES: usize = 8 * 1024 * 1024;
