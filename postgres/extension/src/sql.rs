//! The functions behind the `syncrep` schema. Their SQL types are in `pg_syncrep--1.0.sql`.

use std::time::{Duration, Instant};

use pgrx::PgSqlErrorCode::{self, *};
use pgrx::datetime::Interval;
use pgrx::iter::{SetOfIterator, TableIterator};
use pgrx::{PgLogLevel, name, pg_extern};
use syncrep::hosted::{Decider, View};
use syncrep::{Explanation, Level, Lsn, SyncRepStandbyData, SyncState};

use crate::gate;
use crate::host::Postgres;
use crate::server::{self, Doubt, Entry, SharedMemory, in_database_encoding};
use crate::settings::{Enforcement, parse_policy};

/// pgrx has no `pg_lsn`, which is passed as these 64 bits.
type PgLsn = i64;

/// As in `pg_stat_replication`, 0 is shown as NULL.
fn to_sql(lsn: Lsn) -> Option<PgLsn> {
    (lsn != Lsn::ZERO).then_some(lsn.get() as PgLsn)
}

fn fail(code: PgSqlErrorCode, message: impl Into<String>) -> ! {
    server::report(PgLogLevel::ERROR, code, message.into());
    unreachable!("an error does not return")
}

fn memory() -> SharedMemory {
    SharedMemory::attached().unwrap_or_else(|| {
        fail(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "pg_syncrep is not running: add it to shared_preload_libraries, and restart the server",
        )
    })
}

fn look() -> (View, Enforcement) {
    let mut decider = Decider::new(Postgres::new(memory()));
    let view = decider.view();
    // The worker may not yet have seen a reload that PostgreSQL's own processes have acted on.
    match decider.host().enforcement() {
        Enforcement::Enforced if !memory().is_server_holding_commits() => {
            (view, Enforcement::TakingOver)
        }
        enforcement => (view, enforcement),
    }
}

/// What else is known of a snapshot's standby, unless it has left since.
fn entry_of(standby: &SyncRepStandbyData) -> Option<Entry> {
    memory().entry(standby.slot()).filter(|entry| entry.copy.connection() == standby.connection())
}

#[pg_extern]
#[allow(clippy::type_complexity)]
fn status() -> TableIterator<
    'static,
    (
        name!(policy, String),
        name!(policy_version, i64),
        name!(enforced, bool),
        name!(established, bool),
        name!(problem, Option<String>),
    ),
> {
    let (view, enforcement) = look();
    let is_enforced = enforcement == Enforcement::Enforced;
    TableIterator::once((
        in_database_encoding(view.policy().to_string()),
        view.policy_version().get() as i64,
        is_enforced,
        // Otherwise PostgreSQL may be acknowledging commits that the policy's standbys lack.
        is_enforced && view.is_established(),
        (memory().settings().configured.notice())
            .or_else(|| enforcement.problem(view.policy()).map(String::from))
            .or_else(|| gate::closed_until(memory()).map(gate::why_closed))
            .map(in_database_encoding),
    ))
}

#[pg_extern]
#[allow(clippy::type_complexity)]
fn standbys() -> TableIterator<
    'static,
    (
        name!(pid, i32),
        name!(application_name, String),
        name!(kind, Option<String>),
        name!(state, Option<String>),
        name!(write_lsn, Option<PgLsn>),
        name!(flush_lsn, Option<PgLsn>),
        name!(replay_lsn, Option<PgLsn>),
        name!(voting, Option<bool>),
        name!(sync_priority, Option<i32>),
        name!(sync_state, Option<String>),
    ),
> {
    let ((view, _), may_see) = (look(), server::may_read_all_stats());
    let roles = view.policy().roles(view.snapshots());
    let rows = view.snapshots().iter().zip(roles).filter_map(|((name, standby), role)| {
        let at = |level| to_sql(standby.positions().get(level)).filter(|_| may_see);
        Some((
            entry_of(standby)?.pid,
            name.to_owned(),
            may_see.then(|| standby.kind().to_string()),
            may_see.then(|| standby.state().to_string()),
            at(Level::Write),
            at(Level::Flush),
            at(Level::Apply),
            may_see.then_some(standby.is_voting()),
            may_see.then_some(role.priority() as i32),
            may_see.then(|| role.sync_state().to_string()),
        ))
    });
    TableIterator::new(rows.collect::<Vec<_>>())
}

#[pg_extern]
#[allow(clippy::type_complexity)]
fn levels() -> TableIterator<
    'static,
    (
        name!(level, String),
        name!(confirmed_lsn, Option<PgLsn>),
        name!(has_quorum, Option<bool>),
        name!(waiting, Option<i64>),
        name!(why_waiting, Option<String>),
    ),
> {
    if !server::may_read_all_stats() {
        return TableIterator::new(Level::ALL.map(|it| (it.to_string(), None, None, None, None)));
    }
    let queues = memory().lock_queues();
    let (confirmed, waiters) = (queues.confirmed(), Level::ALL.map(|it| queues.waiters(it)));
    drop(queues);
    let (view, enforcement) = look();

    TableIterator::new(Level::ALL.map(|level| {
        let explain = |lsn| view.policy().explain(view.snapshots(), lsn, level);
        let quorum = view.policy().explain_quorum(view.snapshots(), level);
        let waiters = waiters[level as usize];
        let why = match waiters.oldest.map_or(quorum.clone(), explain) {
            _ if server::is_in_recovery() => None,
            Explanation::Met if enforcement.releases_commits() => None,
            why @ Explanation::Unmet(_) if enforcement.releases_commits() => Some(why.to_string()),
            _ => enforcement.problem(view.policy()).map(String::from),
        };
        (
            level.to_string(),
            to_sql(confirmed.get(level)),
            Some(quorum == Explanation::Met),
            Some(waiters.count as i64),
            why.map(in_database_encoding),
        )
    }))
}

/// The text is taken as bytes, since the database's encoding need not be UTF-8.
#[pg_extern]
fn lint(policy: Option<&[u8]>) -> SetOfIterator<'static, String> {
    let (view, enforcement) = look();
    let mut warnings = Vec::new();
    let policy = match policy {
        Some(text) => parse_policy(&String::from_utf8_lossy(text)).unwrap_or_else(|error| {
            fail(ERRCODE_INVALID_PARAMETER_VALUE, format!("bad policy: {error}"))
        }),
        None => view.policy().clone(),
    };
    // A policy that is proposed would be enforced.
    let problem = enforcement
        .problem(&policy)
        .filter(|_| enforcement != Enforcement::Off || policy.is_empty());
    warnings.extend(problem.map(String::from));
    warnings.extend(memory().settings().configured.lints());
    if !server::may_read_all_stats() {
        warnings.extend(policy.lint().iter().map(ToString::to_string));
        return SetOfIterator::new(warnings.into_iter().map(in_database_encoding));
    }

    warnings.extend(policy.lint_against(view.snapshots()).iter().map(ToString::to_string));
    for ((name, standby), role) in view.snapshots().iter().zip(policy.roles(view.snapshots())) {
        let entry = entry_of(standby);
        if entry.is_some_and(|entry| entry.is_disbelieved) {
            warnings.push(format!(
                "{name:?} reports WAL of another history or timeline, so its replies are ignored"
            ));
        } else if let Some(doubt) = entry.and_then(|entry| entry.doubt) {
            warnings.push(format!("{name:?} has no vote: {}", why_no_vote(doubt)));
        } else if role.sync_state() != SyncState::Async
            && standby.positions().get(Level::Apply) == Lsn::ZERO
        {
            warnings.push(format!(
                "{name:?} votes but replays nothing, like an archiver: it cannot be promoted, and \
                 syncrep.non_voting would take its vote away"
            ));
        }
    }
    SetOfIterator::new(warnings.into_iter().map(in_database_encoding))
}

fn why_no_vote(doubt: Doubt) -> &'static str {
    match doubt {
        Doubt::OtherTimeline => "it does not stream the primary's timeline",
        Doubt::BaseBackup => "it is the stream of a base backup",
        Doubt::SkippedWal => {
            "it replays nothing, and started after both its slot's position and the last confirmed one"
        }
        Doubt::OnTrial => "it has not yet replayed any WAL from this server",
    }
}

/// Whether a policy confirmed `lsn` in time. By default that covers every commit so far.
///
/// This goes by our own watermarks, since PostgreSQL's may have been raised by its own rule.
#[pg_extern]
fn wait(timeout: Option<Interval>, level: Option<&str>, lsn: Option<PgLsn>) -> bool {
    let memory = memory();
    let is_named = |it: &Level| level.is_some_and(|name| it.to_string().eq_ignore_ascii_case(name));
    let Some(level) = Level::ALL.into_iter().find(is_named) else {
        fail(ERRCODE_INVALID_PARAMETER_VALUE, "the level must be 'write', 'flush' or 'apply'")
    };
    let Some(timeout) = timeout.map(|it| it.as_micros()).filter(|&micros| micros >= 0) else {
        fail(ERRCODE_INVALID_PARAMETER_VALUE, "the timeout must be neither negative nor NULL")
    };
    if lsn.is_none() && server::has_uncommitted_writes() {
        let message =
            "this transaction has written, and cannot be confirmed until it has committed";
        fail(ERRCODE_ACTIVE_SQL_TRANSACTION, message);
    }
    // Replay stops at the end of a record, which the flushed WAL need not reach by itself.
    let Some(wal_end) = (if lsn.is_none() { server::flush_wal() } else { server::wal_end() })
    else {
        fail(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "a standby confirms no commits")
    };
    let lsn = lsn.map_or(wal_end, |lsn| Lsn::new(lsn as u64));

    let timeout = Duration::from_micros(timeout.try_into().unwrap_or(u64::MAX));
    memory.wait_for_confirmation(Instant::now().checked_add(timeout), |confirmed| {
        confirmed.get(level) >= lsn
    })
}
