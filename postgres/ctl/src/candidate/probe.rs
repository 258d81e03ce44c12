//! Asks one standby how much WAL it has, and of which timeline.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use syncrep::Lsn;
use syncrep::failover::{History, Term};
use syncrep_postgres::{ConnInfo, Connection};

use crate::primary::query_json;

/// The startup process waits for a retry only once it has replayed all the WAL that it can find. A
/// receiver that is `waiting` has reached the end of a timeline, and gets nothing until replay has
/// too.
const STATE: &str = "SELECT json_build_object(
    'is_in_recovery', pg_is_in_recovery(),
    'started_at', extract(epoch FROM pg_postmaster_start_time())::text,
    'received', pg_last_wal_receive_lsn(),
    'may_see_details', pg_has_role('pg_read_all_stats', 'USAGE'),
    'has_replayed_its_files', EXISTS (SELECT FROM pg_stat_activity
        WHERE backend_type = 'startup' AND wait_event = 'RecoveryRetrieveRetryInterval'),
    'upstream', (SELECT coalesce(sender_host || ' port ' || sender_port, 'a server that this role cannot see')
        FROM pg_stat_wal_receiver WHERE status IS DISTINCT FROM 'waiting'),
    'downstream', array(SELECT lower(application_name) FROM pg_stat_replication
        WHERE state IN ('catchup', 'streaming')),
    'has_recovery_target', EXISTS (SELECT FROM pg_settings
        WHERE name ~ '^recovery_target(_lsn|_name|_time|_xid)?$' AND setting <> ''),
    'is_replay_held_back', current_setting('recovery_min_apply_delay') <> '0'
        OR CASE WHEN pg_is_in_recovery() THEN pg_is_wal_replay_paused() ELSE false END,
    'reads_an_archive', current_setting('restore_command') <> '')";

#[derive(Deserialize)]
pub struct State {
    is_in_recovery: bool,
    /// To the microsecond, which tells two servers apart.
    pub started_at: String,
    received: Option<Lsn>,
    may_see_details: bool,
    has_replayed_its_files: bool,
    /// The host and port of the server that it is streaming from.
    pub upstream: Option<String>,
    /// The names of those that stream from it, in lower case.
    pub downstream: Vec<String>,
    /// Promoting it would end its replay at that target, and drop the WAL after it.
    pub has_recovery_target: bool,
    pub is_replay_held_back: bool,
    pub reads_an_archive: bool,
}

pub enum Answer {
    Unreachable(String),
    Primary,
    Standby(Standby),
}

pub struct Standby {
    /// The host and port that answered.
    pub address: String,
    pub system: String,
    pub state: State,
    pub log: Result<Log, &'static str>,
}

/// The WAL on a standby's disk.
pub struct Log {
    pub history: History,
    pub end: Lsn,
}

impl Log {
    pub fn timeline(&self) -> Term {
        self.history.term()
    }

    pub fn has_all_of(&self, other: &Self) -> bool {
        self.history.common_prefix(self.end, &other.history, other.end) == other.end
    }
}

pub async fn ask(conninfo: ConnInfo) -> Result<Answer> {
    // Only a replication command tells the timeline of a standby that is not streaming.
    let conninfo = conninfo.with("replication", "database");
    let mut server = Connection::connect(&conninfo).await?;
    ensure!(server.major_version() >= 15, "this needs PostgreSQL 15 or later");

    // The state is read first, since what it shows to be true stays true of the later position. It
    // is read again afterwards, in case the standby has been promoted or has found a server
    // meanwhile.
    let before: State = query_json(&mut server, STATE).await?;
    let identity = server.query("IDENTIFY_SYSTEM").await?;
    let after: State = query_json(&mut server, STATE).await?;
    if !after.is_in_recovery {
        return Ok(Answer::Primary);
    }

    // This is the greater of what it has replayed and what it has received on that same timeline.
    let (timeline, end): (u32, Lsn) =
        (identity.parse(1, "timeline")?, identity.parse(2, "position")?);
    let log = match (before.received, before.has_replayed_its_files) {
        (None, false) if !before.may_see_details => Err(
            "it has restarted, and this role cannot see how far it has got: grant it pg_monitor",
        ),
        (None, false) => Err("it has restarted, and has not yet replayed all of its own files"),
        (Some(received), false) if received > end => {
            Err("it has received WAL of a timeline that its replay has not reached")
        }
        _ => Ok(Log { history: history(&mut server, timeline).await?, end }),
    };
    Ok(Answer::Standby(Standby {
        address: server.server(),
        system: identity.parse(0, "system identifier")?,
        state: State { upstream: after.upstream.or(before.upstream), ..after },
        log,
    }))
}

async fn history(server: &mut Connection, timeline: u32) -> Result<History> {
    if timeline == 1 {
        return Ok(History::default());
    }
    let file = server.query(&format!("TIMELINE_HISTORY {timeline}")).await?;
    let content = file.bytes(1).context("it gave no history for its timeline")?;
    Ok(History::from_timeline_file(Term::new(timeline.into()), content)?)
}
