//! Whether enough standbys are there to confirm commits.

use super::View;
use crate::level::ByLevel;
use crate::lsn::Lsn;
use crate::policy::Policy;

/// Whether enough standbys are voting to satisfy a policy. How far behind they are does not matter.
///
/// A standby that hangs keeps its vote until its connection ends, as it does at a
/// [sender's timeout](crate::sender::Config::timeout). If the log was empty when the current policy
/// was set, a standby whose last reply was all zeros counts too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "snake_case"))]
pub enum Quorum {
    /// Commits will be confirmed as the standbys reply.
    Met,
    /// Commits wait, until a standby arrives or the policy changes.
    Unmet,
    /// The policy is empty.
    NotRequired,
}

impl View {
    /// The quorum at each level. A level whose decision is 0 has none, as when the voters are
    /// archivers, which never apply.
    pub(crate) fn quorum_of(&self, policy: &Policy) -> ByLevel<Quorum> {
        let mut snapshots = self.snapshots.clone();
        for (_, snapshot) in &mut snapshots.0 {
            if self.inherited_wal == Lsn::ZERO && snapshot.reports_empty_log() {
                *snapshot = snapshot.with_one_byte();
            }
        }
        let decision = policy.decide(&snapshots).unwrap_or_default();
        ByLevel::from_fn(|level| match decision.get(level) {
            _ if policy.is_empty() => Quorum::NotRequired,
            Lsn::ZERO => Quorum::Unmet,
            _ => Quorum::Met,
        })
    }
}
