//! What an operator sees: `pg_stat_replication`, the quorum, the watermarks and the waits.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::fmt;
use std::time::{Duration, Instant};

use super::StandbyStatus;
use crate::decide::{Quorum, Shared, View};
use crate::level::{ByLevel, Level, Positions};
use crate::lsn::Lsn;
use crate::policy::Policy;
use crate::text::{Bytes, Inert, write_table};
use crate::wait::{Counter, WaitCounts};
use crate::walsnd::PolicyVersion;

/// A standby's current lag is displayed once it is this long.
const NOTABLE_LAG: Duration = Duration::from_secs(1);

/// The state of a coordinator. Its parts are read one after another, not atomically.
///
/// It displays as a table, with control characters in names escaped. Below the table are lines on
/// whatever is amiss: a missing quorum, absent members, unconfirmed WAL, and standbys that are over
/// a second behind.
///
/// ```
/// # use syncrep::{Level, Lsn, Positions, Quorum, Standby, SyncRep};
/// let rep = SyncRep::new("ANY 2 (a, b)".parse()?, Lsn::new(500), 4)?;
/// let mut a = rep.register(Standby::new("a"))?;
/// a.reply(Positions::all(Lsn::new(500)))?;
///
/// let status = rep.status();
/// assert_eq!(status.quorum(Level::Flush), Quorum::Unmet);
/// assert_eq!(Vec::from_iter(status.absent()), ["b"]);
/// println!("{status}");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Status {
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Option::is_none"))]
    name: Option<Box<str>>,
    policy: Policy,
    policy_version: PolicyVersion,
    established: bool,
    quorum: ByLevel<Quorum>,
    absent: Vec<String>,
    wal_end: Lsn,
    watermarks: Positions,
    unconfirmed_bytes: ByLevel<u64>,
    waits: ByLevel<WaitCounts>,
    standbys: Vec<StandbyStatus>,
}

impl Status {
    /// `clock` is read at most once, and only if a sender has given a time to compare it with.
    pub(super) fn of(shared: &Shared, clock: impl FnOnce() -> Instant) -> Self {
        let registry = shared.registry.lock();
        let policy_version = registry.installed().version;
        let view = View::of(&registry, &shared.slots);
        let activities = registry.activities(&shared.slots);
        drop(registry);

        let progress = &shared.queues.progress;
        let established = progress.get(Counter::Established) >= policy_version.get();
        let quorum = if progress.flags().is_closed {
            ByLevel::from_fn(|_| Quorum::Unmet)
        } else {
            view.quorum_of(&view.policy)
        };
        let waits = ByLevel::from_fn(|level| shared.queues.counts(level));
        let watermarks = progress.watermarks();
        // Read this last, so that no position above is beyond it.
        let wal_end = Lsn::new(progress.get(Counter::WalEnd));
        let unconfirmed = |level| wal_end.bytes_since(watermarks.get(level)).unwrap_or(0);

        let View { policy, snapshots, .. } = view;
        let present = snapshots.iter().map(|(name, _)| name).chain(shared.primary_name());
        let present: BTreeSet<_> = present.map(str::to_ascii_lowercase).collect();
        let absent = policy.names().filter(|name| !present.contains(&name.to_ascii_lowercase()));
        let (roles, now) = (policy.roles(&snapshots), LazyCell::new(clock));
        let rows = snapshots.0.into_iter().zip(roles).zip(activities);
        Self {
            name: shared.name.clone(),
            absent: absent.map(String::from).collect(),
            unconfirmed_bytes: ByLevel::from_fn(unconfirmed),
            standbys: rows
                .map(|((copy, role), activity)| StandbyStatus::new(copy, role, activity, || *now))
                .collect(),
            policy,
            policy_version,
            established,
            quorum,
            wal_end,
            watermarks,
            waits,
        }
    }

    /// What the coordinator was [named](crate::SyncRep::named).
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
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

    /// Whether enough standbys are there to confirm commits at `level`. It is unmet once the
    /// coordinator is closed.
    pub fn quorum(&self, level: Level) -> Quorum {
        self.quorum.get(level)
    }

    /// The names in the policy that match no connection, in the policy's order. With the `failover`
    /// feature, the primary's own name is not among them.
    pub fn absent(&self) -> impl ExactSizeIterator<Item = &str> {
        self.absent.iter().map(String::as_str)
    }

    /// How much WAL is beyond the watermark at `level`. An empty policy confirms nothing, so under
    /// one this figure only grows.
    pub fn unconfirmed_bytes(&self, level: Level) -> u64 {
        self.unconfirmed_bytes.get(level)
    }

    /// The end of the WAL.
    pub fn wal_end(&self) -> Lsn {
        self.wal_end
    }

    /// The highest confirmed position at each level.
    pub fn watermarks(&self) -> Positions {
        self.watermarks
    }

    /// The commits that wait at `level`, and how earlier waits ended.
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
            let mut row =
                vec![Inert(standby.name()).to_string(), standby.snapshot().state.to_string()];
            row.extend(Level::ALL.map(|level| standby.snapshot().positions.get(level).to_string()));
            row.extend([standby.priority().to_string(), standby.sync_state().to_string()]);
            row.extend(standby.current_lag(Level::Flush).map(|lag| format!("{lag:.1?}")));
            rows.push(row);
        }
        let mut summary = |title: &str, cell: &dyn Fn(Level) -> String| {
            let title = [title.to_owned(), String::new()];
            rows.push(title.into_iter().chain(Level::ALL.map(cell)).collect());
        };
        summary("(confirmed)", &|level| self.watermarks.get(level).to_string());
        summary("(waiting)", &|level| self.waits(level).waiting().to_string());
        write_table(f, &rows)?;
        self.write_problems(f)
    }
}

impl Status {
    fn write_problems(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut list = |title: &str, items: Vec<String>| {
            if items.is_empty() { Ok(()) } else { write!(f, "\n{title}: {}", items.join(", ")) }
        };
        // A host whose standbys apply nothing, and whose commits do not ask for that, has no problem there.
        let is_apply_unused = !self.standbys.is_empty()
            && self.waits(Level::Apply).waiting() == 0
            && self
                .standbys
                .iter()
                .all(|it| it.snapshot().positions.get(Level::Apply) == Lsn::ZERO);
        let levels = Level::ALL.into_iter().filter(|&it| it != Level::Apply || !is_apply_unused);
        let unmet = levels.clone().filter(|&level| self.quorum(level) == Quorum::Unmet);
        list("no quorum", unmet.map(|level| level.to_string()).collect())?;
        list("absent", self.absent().map(|name| format!("{name:?}")).collect())?;
        let unconfirmed = levels
            .filter(|&level| self.unconfirmed_bytes(level) > 0 && !self.policy.is_empty())
            .map(|level| format!("{} at {level}", Bytes(self.unconfirmed_bytes(level))));
        list("unconfirmed", unconfirmed.collect())?;

        for standby in &self.standbys {
            let lag = standby.current_lag(Level::Flush).or(standby.current_lag(Level::Write));
            if let (Some(lag), Some(silence)) = (lag, standby.since_last_reply()) {
                if lag >= NOTABLE_LAG {
                    let name = standby.name();
                    write!(
                        f,
                        "\n{name:?} is {lag:.1?} behind, and last replied {silence:.1?} ago"
                    )?;
                }
            }
        }
        Ok(())
    }
}
