//! Asks one standby how much WAL it has, and of which timeline.

use anyhow::{Context, Result, ensure};
use syncrep::Lsn;
use syncrep::failover::{History, Term};
use syncrep_postgres::{ConnInfo, Connection};

/// The startup process waits for a retry only once it has replayed all the WAL that it can find.
const STATE: &str = "SELECT pg_is_in_recovery()::text, pg_postmaster_start_time(),
    pg_last_wal_receive_lsn(),
    EXISTS (SELECT FROM pg_stat_activity
            WHERE backend_type = 'startup' AND wait_event = 'RecoveryRetrieveRetryInterval')::text,
    (SELECT coalesce(sender_host || ' port ' || sender_port, 'a server that this role cannot see')
     FROM pg_stat_wal_receiver)";

pub enum Answer {
    Unreachable(String),
    Primary,
    Standby(Standby),
}

pub struct Standby {
    /// The host and port that answered, and those of the server that it is streaming from.
    pub address: String,
    pub upstream: Option<String>,
    pub system: String,
    /// To the microsecond, which tells two servers apart.
    pub started_at: String,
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
    server.query("SET search_path = pg_catalog, pg_temp").await?;

    // The state is read first, since what it shows to be true stays true of the later position. It
    // is read again afterwards, in case the standby has been promoted or has found a server meanwhile.
    let before = server.query(STATE).await?;
    let identity = server.query("IDENTIFY_SYSTEM").await?;
    let after = server.query(STATE).await?;
    if !after.parse::<bool>(0, "recovery state")? {
        return Ok(Answer::Primary);
    }

    // This is the greater of what it has replayed and what it has received on that same timeline.
    let (timeline, end): (u32, Lsn) =
        (identity.parse(1, "timeline")?, identity.parse(2, "position")?);
    let log = match (before.parse(2, "position").ok(), before.parse(3, "wait event")?) {
        (None::<Lsn>, false) => {
            Err("it has restarted, and has not yet replayed all of its own files")
        }
        (Some(received), false) if received > end => {
            Err("it has received WAL of a timeline that its replay has not reached")
        }
        _ => Ok(Log { history: history(&mut server, timeline).await?, end }),
    };
    Ok(Answer::Standby(Standby {
        address: server.server(),
        upstream: [&after, &before].iter().find_map(|state| state.parse(4, "upstream").ok()),
        system: identity.parse(0, "system identifier")?,
        started_at: before.parse(1, "start time")?,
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
