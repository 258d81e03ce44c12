//! What a policy says of a name.

use syncrep::{Member, Policy};

/// In `synchronous_standby_names`, it says that commits must wait even if `pg_syncrep` has no policy. No standby
/// may have this name.
pub const PLACEHOLDER: &str = "pg_syncrep";

/// Whether a `synchronous_standby_names` is empty, or has only the extension's placeholder.
pub fn is_left_to_module(own_rule: &Policy) -> bool {
    own_rule
        .members()
        .all(|it| matches!(it, Member::Name(name) if name.eq_ignore_ascii_case(PLACEHOLDER)))
}

/// Whether a physical standby of this name would have a vote.
pub fn lists(policy: &Policy, name: &str) -> bool {
    has_wildcard(policy) || policy.names().any(|listed| listed.eq_ignore_ascii_case(name))
}

/// Whether the policy has `*`.
pub fn has_wildcard(policy: &Policy) -> bool {
    policy.members().any(|member| member == Member::Wildcard)
}
