//! Asks one standby how much WAL it has, of which timeline, and what it knows of the policy.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use itertools::Itertools;
use serde::Deserialize;
use syncrep::failover::{History, Term};
use syncrep::{Lsn, Policy};
use syncrep_postgres::{ConnInfo, Connection};
use syncrep_votes::{PolicyRecord, is_left_to_module};

use super::identity::Identity;
use super::replay;
use super::upstream::{Upstream, Upstreams};
use crate::session::{self, query_json};

/// The startup process has these two wait events only once it has replayed all the WAL that it can find. A
/// receiver that is `waiting` has reached the end of a timeline, and gets nothing until replay has too.
const STATE: &str = "SELECT json_build_object(
    'is_in_recovery', pg_is_in_recovery(),
    'received', pg_last_wal_receive_lsn(),
    'replayed', coalesce(pg_last_wal_replay_lsn(), '0/0'),
    'may_see_details', pg_has_role('pg_read_all_stats', 'USAGE') AND pg_has_role('pg_read_all_settings', 'USAGE'),
    'may_read_files', has_function_privilege('pg_read_binary_file(text, bigint, bigint, boolean)', 'EXECUTE'),
    'may_stat_files', has_function_privilege('pg_stat_file(text)', 'EXECUTE'),
    'awaits_wal', EXISTS (SELECT FROM pg_stat_activity WHERE backend_type = 'startup'
        AND wait_event IN ('RecoveryRetrieveRetryInterval', 'RecoveryWalStream')),
    'sender', (SELECT json_build_array(sender_host, sender_port::text)
        FROM pg_stat_wal_receiver WHERE status <> 'waiting' AND sender_host IS NOT NULL),
    'has_recovery_target', EXISTS (SELECT FROM pg_settings
        WHERE name ~ '^recovery_target(_lsn|_name|_time|_xid)?$' AND setting <> ''),
    'is_replay_held_back', current_setting('recovery_min_apply_delay') <> '0'
        OR CASE WHEN pg_is_in_recovery() THEN pg_is_wal_replay_paused() ELSE false END,
    'reads_an_archive', current_setting('restore_command') <> '',
    'slots', array(SELECT slot_name FROM pg_replication_slots WHERE slot_type = 'physical' AND NOT temporary),
    'settings', (SELECT json_object_agg(name, setting) FROM pg_settings WHERE name IN
        ('primary_conninfo', 'synchronous_standby_names', 'syncrep.policy', 'syncrep.policy_record')))";

/// A base backup writes `PG_VERSION` anew, and `pg_rewind` does not. Both leave a label that names their source. A
/// backup that began long before its files were written here may have been stored meanwhile.
const ORIGIN: &str = "SELECT json_build_array(greatest(extract(epoch FROM now() - modification), 0)::bigint,
    CASE WHEN label IS NULL THEN 'Initdb'
        WHEN label ~ 'METHOD: pg_rewind' THEN 'Primary'
        WHEN label ~ 'FROM: primary.*LABEL: pg_basebackup' AND modification - interval '10 s'
            < substring(label, 'START TIME: ([-0-9]+ [:0-9]+)')::timestamp AT TIME ZONE current_setting('log_timezone')
        THEN 'Primary' ELSE 'Other' END)
    FROM pg_stat_file('PG_VERSION'), encode(pg_read_binary_file('backup_label.old', 0, 4096, true), 'escape') label";

#[derive(Deserialize)]
struct State {
    is_in_recovery: bool,
    received: Option<Lsn>,
    replayed: Lsn,
    may_see_details: bool,
    may_read_files: bool,
    may_stat_files: bool,
    awaits_wal: bool,
    sender: Option<(String, String)>,
    has_recovery_target: bool,
    is_replay_held_back: bool,
    reads_an_archive: bool,
    slots: Vec<String>,
    /// `primary_conninfo` may have a password in it.
    settings: BTreeMap<String, String>,
}

pub enum Answer {
    Unreachable(String),
    Primary,
    Standby(Box<Standby>),
}

pub struct Standby {
    /// The host and port that answered.
    pub address: String,
    pub identity: Identity,
    /// The name under which it streams, if its `primary_conninfo` has one.
    pub application_name: Option<String>,
    /// The address of the server that it is streaming from.
    pub streams_from: Option<String>,
    /// That address and those in its `primary_conninfo`, if they were asked.
    pub upstreams: Vec<(String, Upstream)>,
    pub log: Result<Log, &'static str>,
    pub replayed: Lsn,
    /// Whether its replay has reached the end of its WAL, so that `record` is the last in it.
    pub has_replayed_all: bool,
    /// `None` unless it has `pg_syncrep`, and has replayed a record.
    pub record: Option<PolicyRecord>,
    /// What its commits would wait for, if it has such a setting.
    pub own_policy: Option<Policy>,
    pub has_module: bool,
    /// Promoting it would end its replay at that target, and drop the WAL after it.
    pub has_recovery_target: bool,
    pub is_replay_held_back: bool,
    pub reads_an_archive: bool,
    /// The names of its physical replication slots.
    pub slots: Vec<String>,
    /// `None` unless this role may see it.
    pub origin: Option<Origin>,
}

/// When a data directory was made, and from what.
#[derive(Clone, Copy)]
pub struct Origin {
    pub age: Duration,
    pub source: Source,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
pub enum Source {
    Initdb,
    /// A running primary, all of whose WAL it then had.
    Primary,
    /// A standby, or a stored backup.
    Other,
}

/// The WAL on a standby's disk.
pub struct Log {
    pub history: History,
    pub end: Lsn,
}

impl Log {
    pub fn timeline(&self) -> u32 {
        // It came from a timeline's number.
        self.history.term().get() as u32
    }

    pub fn has_all_of(&self, other: &Self) -> bool {
        self.history.common_prefix(self.end, &other.history, other.end) == other.end
    }
}

pub async fn ask(conninfo: &ConnInfo, upstreams: Option<&Upstreams>) -> Answer {
    try_to_ask(conninfo, upstreams)
        .await
        .unwrap_or_else(|error| Answer::Unreachable(format!("{error:#}")))
}

async fn try_to_ask(conninfo: &ConnInfo, upstreams: Option<&Upstreams>) -> Result<Answer> {
    // Only a replication command tells the timeline of a standby that is not streaming.
    let mut server = session::connect(&conninfo.clone().with("replication", "database")).await?;

    // The state is read first, since what it shows to be true stays true of the later position. It is read again
    // afterwards, in case the standby has been promoted or has found a server meanwhile.
    let before: State = query_json(&mut server, STATE).await?;
    let mut asked = Vec::new();
    if let Some(upstreams) = upstreams.filter(|_| before.is_in_recovery) {
        let ask = async |login: ConnInfo| (login.server(), upstreams.ask(login).await);
        asked = join_all(before.upstreams(conninfo).map(ask)).await;
    }
    // This is the greater of what it has replayed and what it has received on that same timeline.
    let position = server.query("IDENTIFY_SYSTEM").await?;
    let (timeline, end): (u32, Lsn) =
        (position.parse(1, "timeline")?, position.parse(2, "position")?);
    let has_replayed_all = before.awaits_wal
        || (before.replayed == end && before.received.is_some_and(|received| received <= end))
        || (before.is_in_recovery
            && before.may_read_files
            && before.may_see_details
            && replay::is_at_end(&mut server, timeline, before.replayed).await?);
    let after: State = query_json(&mut server, STATE).await?;
    if !after.is_in_recovery {
        return Ok(Answer::Primary);
    }

    let log = match before.received {
        _ if !before.may_see_details => Err("this role cannot see enough: grant it pg_monitor"),
        None if !has_replayed_all && before.reads_an_archive && !before.may_read_files => Err(
            "it has restarted, and may be in its restore_command: to tell, this role needs pg_read_binary_file",
        ),
        None if !has_replayed_all => {
            Err("it has restarted, and has not yet replayed all of its own files")
        }
        Some(received) if received > end && !has_replayed_all => {
            Err("it has received WAL of a timeline that its replay has not reached")
        }
        _ => Ok(Log { history: history(&mut server, timeline).await?, end }),
    };
    let record = after.setting("syncrep.policy_record").map(PolicyRecord::decode).transpose();
    let sender = after.sender(conninfo).or(before.sender(conninfo));
    Ok(Answer::Standby(Box::new(Standby {
        address: server.server(),
        identity: Identity::of(&mut server).await?,
        application_name: after
            .primary_conninfo()
            .and_then(|it| it.get("application_name").map(String::from)),
        streams_from: sender.map(|sender| sender.server()),
        upstreams: asked,
        log,
        replayed: after.replayed,
        has_replayed_all,
        record: record.map_err(anyhow::Error::msg)?,
        own_policy: after.own_policy()?,
        has_module: after.settings.contains_key("syncrep.policy"),
        has_recovery_target: after.has_recovery_target,
        is_replay_held_back: after.is_replay_held_back,
        reads_an_archive: after.reads_an_archive,
        origin: if after.may_stat_files && after.may_read_files {
            let (seconds, source) = query_json(&mut server, ORIGIN).await?;
            Some(Origin { age: Duration::from_secs(seconds), source })
        } else {
            None
        },
        slots: after.slots,
    })))
}

impl State {
    fn setting(&self, name: &str) -> Option<&str> {
        self.settings.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    fn primary_conninfo(&self) -> Option<ConnInfo> {
        ConnInfo::parse(self.setting("primary_conninfo")?).ok()
    }

    /// `login`, at the server that it is streaming from.
    fn sender(&self, login: &ConnInfo) -> Option<ConnInfo> {
        let (host, port) = self.sender.as_ref()?;
        Some(login.clone().with("host", host).with("hostaddr", "").with("port", port))
    }

    /// `login`, at that server and at each that it would try.
    fn upstreams(&self, login: &ConnInfo) -> impl Iterator<Item = ConnInfo> {
        let configured = self.primary_conninfo().into_iter().flat_map(|it| it.hosts());
        let configured = configured.map(|host| login.clone().at(&host));
        self.sender(login).into_iter().chain(configured).unique_by(ConnInfo::server)
    }

    fn own_policy(&self) -> Result<Option<Policy>> {
        let parse = |name| self.setting(name).unwrap_or_default().parse::<Policy>().context(name);
        let own_rule = parse("synchronous_standby_names")?;
        if !is_left_to_module(&own_rule) {
            return Ok(Some(own_rule));
        }
        // With the placeholder and no policy, no commit is acknowledged at all.
        let policy = parse("syncrep.policy")?;
        let has_module = self.settings.contains_key("syncrep.policy");
        Ok((has_module && (own_rule.is_empty() || !policy.is_empty())).then_some(policy))
    }
}

async fn history(server: &mut Connection, timeline: u32) -> Result<History> {
    if timeline == 1 {
        return Ok(History::default());
    }
    let file = server.query(&format!("TIMELINE_HISTORY {timeline}")).await?;
    let content = file.bytes(1).context("it gave no history for its timeline")?;
    Ok(History::from_timeline_file(Term::new(timeline.into()), content)?)
}
