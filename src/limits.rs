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
