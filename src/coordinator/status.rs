//! What an operator sees: `pg_stat_replication`, the watermarks and the waits.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::Shared;
use crate::activity::{Activity, Feedback};
use crate::level::{ByLevel, Level, Positions};
use crate::lsn::Lsn;
use crate::policy::{Policy, Role, SyncState};
use crate::snapshot::{Label, SyncRepStandbyData};
use crate::text::{Inert, write_table};
use crate::wait::{Mark, WaitCounts};
use crate::walsnd::PolicyVersion;

/// A coordinator at about one moment. It displays as a table, with names made harmless.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Status {
    policy: Policy,
    policy_version: PolicyVersion,
    established: bool,
    wal_end: Lsn,
    watermarks: Positions,
    waits: ByLevel<WaitCounts>,
    standbys: Vec<StandbyStatus>,
}

impl Status {
    pub(super) fn of(shared: &Shared) -> Self {
        let registry = shared.registry.lock();
        let installed = Arc::clone(registry.installed());
        let snapshots = registry.snapshots(&shared.slots);
        let activities = registry.activities(&shared.slots);
        drop(registry);

        let roles = installed.policy.roles(&snapshots);
        let standbys = snapshots.0.into_iter().zip(roles).zip(activities);
        Self {
            standbys: (standbys.map(|(((label, data), role), activity)| StandbyStatus {
                label,
                data,
                role,
                activity,
            }))
            .collect(),
            policy: installed.policy.clone(),
            policy_version: installed.version,
            established: shared.queue.marks.get(Mark::Established) >= installed.version.get(),
            waits: ByLevel::from_fn(|level| shared.queue.counts(level)),
            watermarks: shared.queue.marks.watermarks(),
            // Last, so that nothing above is beyond it.
            wal_end: shared.queue.marks.get(Mark::WalEnd).into(),
        }
    }

    /// The policy under which the priorities and sync states were worked out.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// That policy's version.
    pub fn policy_version(&self) -> PolicyVersion {
        self.policy_version
    }

    /// Whether that policy is [established](crate::SyncRep::wait_established).
    pub fn is_established(&self) -> bool {
        self.established
    }

    /// The end of the WAL.
    pub fn wal_end(&self) -> Lsn {
        self.wal_end
    }

    /// The highest confirmed position at each level.
    pub fn watermarks(&self) -> Positions {
        self.watermarks
    }

    /// The commits that wait at `level`, and how earlier ones ended.
    pub fn waits(&self, level: Level) -> WaitCounts {
        self.waits.get(level)
    }

    /// The connections, in the order of their WalSnd slots.
    pub fn standbys(&self) -> &[StandbyStatus] {
        &self.standbys
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let policy = self.policy.to_string();
        let policy = if policy.is_empty() { "(empty)" } else { &policy };
        writeln!(f, "policy {}; WAL ends at {}", Inert(policy), self.wal_end)?;

        let header =
            ["name", "state", "write", "flush", "apply", "priority", "sync_state", "flush_lag"];
        let mut rows = vec![header.map(String::from).to_vec()];
        for standby in &self.standbys {
            let mut row = vec![Inert(standby.name()).to_string(), standby.data.state.to_string()];
            row.extend(Level::ALL.map(|level| standby.data.positions.get(level).to_string()));
            row.extend([standby.priority().to_string(), standby.sync_state().to_string()]);
            row.extend(standby.lag(Level::Flush).map(|lag| format!("{lag:.1?}")));
            rows.push(row);
        }
        let mut summary = |title: &str, cell: &dyn Fn(Level) -> String| {
            let title = [title.to_owned(), String::new()];
            rows.push(title.into_iter().chain(Level::ALL.map(cell)).collect());
        };
        summary("(confirmed)", &|level| self.watermarks.get(level).to_string());
        summary("(waiting)", &|level| self.waits(level).waiting().to_string());
        write_table(f, &rows)
    }
}

/// One row of `pg_stat_replication`.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct StandbyStatus {
    #[cfg_attr(feature = "serde", serde(flatten))]
    label: Arc<Label>,
    #[cfg_attr(feature = "serde", serde(flatten))]
    data: SyncRepStandbyData,
    #[cfg_attr(feature = "serde", serde(flatten))]
    role: Role,
    #[cfg_attr(feature = "serde", serde(flatten))]
    activity: Activity,
}

impl StandbyStatus {
    /// The standby's name, exactly as it was registered.
    pub fn name(&self) -> &str {
        &self.label.name
    }

    /// Whose vote it casts.
    pub fn identity(&self) -> &str {
        &self.label.identity
    }

    /// Its connection id, state and positions.
    pub fn snapshot(&self) -> &SyncRepStandbyData {
        &self.data
    }

    /// 0 if it is [async](SyncState::Async). Otherwise its place, from 1, in an outermost `FIRST`
    /// group, and 1 under any other policy.
    pub fn priority(&self) -> u32 {
        self.role.priority
    }

    /// The part that it plays in releasing commits.
    pub fn sync_state(&self) -> SyncState {
        self.role.sync_state
    }

    /// How far its [`Sender`](crate::sender::Sender) has got, or zero without one.
    pub fn sent(&self) -> Lsn {
        self.activity.sent
    }

    /// How long recent WAL took to be acknowledged at `level`. `None` if the standby is idle or
    /// does not report that level, or without a [`Sender`](crate::sender::Sender).
    pub fn lag(&self, level: Level) -> Option<Duration> {
        self.activity.lag_micros.get(level).map(Duration::from)
    }

    /// Its last hot standby feedback.
    pub fn feedback(&self) -> Feedback {
        self.activity.feedback
    }
}
