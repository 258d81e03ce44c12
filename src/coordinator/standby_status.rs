//! What an operator sees of one connection.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::activity::{Acknowledgement, Activity, Feedback};
use crate::level::{ByLevel, Level};
use crate::lsn::Lsn;
use crate::policy::{Role, SyncState};
use crate::snapshot::{Label, SyncRepStandbyData};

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
    since_last_reply_micros: Option<u64>,
    current_lag_micros: ByLevel<Option<u64>>,
}

impl StandbyStatus {
    pub(super) fn new(
        (label, data): (Arc<Label>, SyncRepStandbyData),
        role: Role,
        activity: Activity,
        clock: impl Fn() -> Instant,
    ) -> Self {
        let micros_since = |moment| {
            u64::try_from(clock().saturating_duration_since(moment).as_micros()).unwrap_or(u64::MAX)
        };
        let current_lag = |level| match activity.waiting?.acknowledgements.get(level) {
            Acknowledgement::UpToDate => Some(0),
            Acknowledgement::DueSince(moment) => Some(micros_since(moment)),
            Acknowledgement::NotReported => None,
        };
        Self {
            since_last_reply_micros: activity.waiting.map(|it| micros_since(it.last_reply)),
            current_lag_micros: ByLevel::from_fn(current_lag),
            label,
            data,
            role,
            activity,
        }
    }
    /// The standby's name, exactly as it was registered.
    pub fn name(&self) -> &str {
        &self.label.name
    }

    /// The standby's [identity](crate::Standby::identity). Connections with equal identities share
    /// one vote.
    pub fn identity(&self) -> &str {
        &self.label.identity
    }

    /// Its connection id, state and positions.
    pub fn snapshot(&self) -> &SyncRepStandbyData {
        &self.data
    }

    /// 0 if the standby is [async](SyncState::Async). Otherwise, if the outermost group is a
    /// `FIRST`, the standby's rank in that group, from 1. Under any other policy, 1.
    pub fn priority(&self) -> u32 {
        self.role.priority
    }

    /// The part that it plays in releasing commits.
    pub fn sync_state(&self) -> SyncState {
        self.role.sync_state
    }

    /// How far the standby's [`Sender`](crate::sender::Sender) has sent or skipped, or zero if it
    /// has no `Sender`.
    pub fn sent(&self) -> Lsn {
        self.activity.sent
    }

    /// The age of the oldest WAL that the standby has not acknowledged at `level`, or zero if there
    /// is none. The lag keeps growing while the standby hangs. `None` if the standby does not
    /// report that level, or if no [`Sender`](crate::sender::Sender) is streaming to it.
    pub fn current_lag(&self, level: Level) -> Option<Duration> {
        self.current_lag_micros.get(level).map(Duration::from_micros)
    }

    /// The time since the standby's last reply, or since its stream began if it has not replied.
    /// `None` if no [`Sender`](crate::sender::Sender) is streaming to it.
    pub fn since_last_reply(&self) -> Option<Duration> {
        self.since_last_reply_micros.map(Duration::from_micros)
    }

    /// Its last hot standby feedback.
    pub fn feedback(&self) -> Feedback {
        self.activity.feedback
    }
}
