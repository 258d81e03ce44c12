//! What a primary says of its synchronous replication, with `pg_syncrep` or without.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use syncrep::{
    Kind, Level, Lsn, Policy, Positions, Snapshots, Standby, State, SyncState, SynchronousCommit,
};
use syncrep_postgres::Connection;
use syncrep_postgres::report::Warnings;
use syncrep_votes::is_left_to_module;
use syncrep_votes::{NameList, PolicyRecord};

use crate::session::query_json;
use crate::votes::Names;

/// The senders come in the order of their slots, by which `FIRST` breaks ties. The end of WAL is
/// read after them. The extension's views are trusted only if a superuser made them.
const STOCK: &str = "SELECT json_build_object(
    'is_standby', pg_is_in_recovery(),
    'may_see_details', pg_has_role('pg_read_all_stats', 'USAGE'),
    'synchronous_standby_names', current_setting('synchronous_standby_names'),
    'synchronous_commit', current_setting('synchronous_commit'),
    'is_synchronous_commit_ours', (SELECT source IN ('database', 'user', 'database user', 'client')
        FROM pg_settings WHERE name = 'synchronous_commit'),
    'defaults', (SELECT coalesce(json_agg(json_build_object('role', rolname, 'database', datname,
            'value', split_part(setting, '=', 2)) ORDER BY rolname, datname), '[]')
        FROM pg_db_role_setting LEFT JOIN pg_roles r ON r.oid = setrole
        LEFT JOIN pg_database d ON d.oid = setdatabase, unnest(setconfig) setting
        WHERE split_part(setting, '=', 1) = 'synchronous_commit'),
    'has_senders', current_setting('max_wal_senders') <> '0',
    'module_policy', (SELECT setting FROM pg_settings WHERE name = 'syncrep.policy'),
    'non_voting', (SELECT setting FROM pg_settings WHERE name = 'syncrep.non_voting'),
    'has_views', EXISTS (
        SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace JOIN pg_roles r ON r.oid = relowner
        WHERE nspname = 'syncrep' AND relname IN ('status', 'standbys', 'levels') AND rolsuper
        HAVING count(*) = 3),
    'logical_slots', (SELECT coalesce(json_agg(json_build_object(
            'name', slot_name, 'pid', active_pid,
            'awaits_standbys', coalesce(to_jsonb(s) -> 'failover' = 'true'
                AND current_setting('synchronized_standby_slots', true) <> '', false))
            ORDER BY slot_name), '[]')
        FROM pg_replication_slots s WHERE slot_type = 'logical'),
    'waiting', (SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'IPC' AND wait_event = 'SyncRep'),
    'record', (SELECT setting FROM pg_settings WHERE name = 'syncrep.policy_record'),
    'standbys', (SELECT coalesce(json_agg(json_build_object(
            'name', a.application_name, 'pid', w.pid, 'state', w.state,
            'kind', coalesce(s.slot_type, 'physical'), 'voting', true,
            'write', coalesce(w.write_lsn, '0/0'), 'flush', coalesce(w.flush_lsn, '0/0'),
            'apply', coalesce(w.replay_lsn, '0/0'),
            'priority', w.sync_priority, 'sync_state', w.sync_state) ORDER BY ordinality), '[]')
        FROM pg_stat_get_wal_senders() WITH ORDINALITY w JOIN pg_stat_activity a USING (pid)
        LEFT JOIN pg_replication_slots s ON s.active_pid = w.pid AND s.slot_type = 'logical'
            AND w.state <> 'startup'
        WHERE w.state IS NOT NULL),
    'wal_end', CASE WHEN pg_is_in_recovery() THEN '0/0' ELSE pg_current_wal_flush_lsn() END)";

const EXTENSION: &str = "SELECT json_build_object(
    'policy', policy, 'established', established, 'problem', problem,
    'confirmed', (SELECT json_object_agg(level, coalesce(confirmed_lsn, '0/0')) FROM syncrep.levels),
    'standbys', (SELECT coalesce(json_agg(json_build_object(
            'name', application_name, 'pid', pid, 'state', state, 'kind', kind, 'voting', voting,
            'write', coalesce(write_lsn, '0/0'), 'flush', coalesce(flush_lsn, '0/0'),
            'apply', coalesce(replay_lsn, '0/0'),
            'priority', sync_priority, 'sync_state', sync_state)), '[]') FROM syncrep.standbys),
    'wal_end', pg_current_wal_flush_lsn()) FROM syncrep.status";

#[derive(Deserialize)]
struct Stock {
    is_standby: bool,
    may_see_details: bool,
    synchronous_standby_names: String,
    synchronous_commit: String,
    /// Whether that value is set for our own role, database or connection.
    is_synchronous_commit_ours: bool,
    defaults: Vec<SessionDefault>,
    has_senders: bool,
    /// These three are `None` unless the module is loaded.
    record: Option<String>,
    module_policy: Option<String>,
    non_voting: Option<String>,
    has_views: bool,
    logical_slots: Vec<LogicalSlot>,
    waiting: u64,
    standbys: Vec<Sender>,
    wal_end: Lsn,
}

/// A `synchronous_commit` that `ALTER ROLE` or `ALTER DATABASE` has set.
#[derive(Deserialize)]
struct SessionDefault {
    role: Option<String>,
    database: Option<String>,
    value: String,
}

#[derive(Deserialize)]
struct LogicalSlot {
    name: String,
    pid: Option<i32>,
    /// Whether `synchronized_standby_slots` holds it back.
    awaits_standbys: bool,
}

#[derive(Deserialize)]
struct Extension {
    policy: Policy,
    established: bool,
    problem: Option<String>,
    confirmed: Positions,
    standbys: Vec<Sender>,
    wal_end: Lsn,
}

/// A row of `pg_stat_replication`.
#[derive(Deserialize, Serialize)]
pub struct Sender {
    pub name: String,
    pub pid: i32,
    pub kind: Kind,
    pub state: State,
    #[serde(flatten)]
    pub positions: Positions,
    pub voting: bool,
    pub priority: u32,
    pub sync_state: SyncState,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
pub enum DecidedBy {
    #[serde(rename = "postgresql")]
    Postgres,
    #[serde(rename = "pg_syncrep")]
    Extension,
}

#[derive(Serialize)]
pub struct Primary {
    pub decided_by: DecidedBy,
    pub policy: Policy,
    /// These two are known only from the extension's views.
    pub established: Option<bool>,
    pub confirmed: Option<Positions>,
    pub synchronous_commit: String,
    pub wal_end: Lsn,
    /// How many commits wait, at any level.
    pub waiting: u64,
    pub standbys: Vec<Sender>,
    /// Whether the module has a policy that commits do not wait for.
    #[serde(skip)]
    is_module_bypassed: bool,
    #[serde(skip)]
    has_senders: bool,
    /// The names that have streamed from it on this timeline, if the extension can tell.
    #[serde(skip)]
    pub past_standbys: Names,
    #[serde(skip)]
    setup_warnings: Vec<String>,
}

impl Primary {
    pub async fn ask(connection: &mut Connection) -> Result<Self> {
        let stock: Stock = query_json(connection, STOCK).await?;
        let server = connection.server();
        ensure!(!stock.is_standby, "{server} is a standby, and only a primary decides on commits");
        ensure!(stock.may_see_details, "this role cannot see the standbys: grant it pg_monitor");

        let own_rule: Policy = stock
            .synchronous_standby_names
            .parse()
            .context("cannot read synchronous_standby_names")?;
        let has_policy = stock.module_policy.as_ref().is_some_and(|it| !it.trim().is_empty());
        let is_left_to_module =
            (has_policy || !own_rule.is_empty()) && is_left_to_module(&own_rule);
        let mut primary = Self {
            decided_by: DecidedBy::Postgres,
            policy: own_rule,
            established: None,
            confirmed: None,
            synchronous_commit: stock.synchronous_commit,
            wal_end: stock.wal_end,
            waiting: stock.waiting,
            standbys: stock.standbys,
            is_module_bypassed: false,
            has_senders: stock.has_senders,
            past_standbys: stock
                .record
                .and_then(|it| PolicyRecord::decode(&it).ok())
                .map(|it| it.standbys)
                .unwrap_or_default(),
            setup_warnings: Vec::new(),
        };
        if stock.is_synchronous_commit_ours {
            primary.synchronous_commit = servers_synchronous_commit(connection).await.unwrap_or_else(|| {
                primary.warn("this role's own synchronous_commit hides the server's, which is taken to be on");
                "on".into()
            });
        }
        stock.defaults.iter().for_each(|default| primary.examine_default(default));
        match (stock.module_policy, is_left_to_module) {
            (Some(_), true) if stock.has_views => {
                primary.take_views(query_json(connection, EXTENSION).await?)
            }
            (Some(policy), true) => {
                primary.take_settings(&policy, &stock.non_voting.unwrap_or_default())?
            }
            (Some(_), false) => primary.is_module_bypassed = has_policy,
            (None, true) => {
                primary.warn("pg_syncrep is not in shared_preload_libraries, so commits wait")
            }
            (None, false) => {}
        }
        stock.logical_slots.iter().for_each(|slot| primary.examine(slot));
        Ok(primary)
    }

    fn examine_default(&mut self, SessionDefault { role, database, value }: &SessionDefault) {
        if level_of(value).is_none_or(|level| level == Level::Write) {
            let role = role.as_ref().map_or("every role".into(), |it| format!("the role {it:?}"));
            let database =
                database.as_ref().map(|it| format!(" in the database {it:?}")).unwrap_or_default();
            self.warn(&format!("synchronous_commit is {value:?} for {role}{database}, so no standby need flush those commits"));
        }
    }

    fn examine(&mut self, LogicalSlot { name, pid, awaits_standbys }: &LogicalSlot) {
        let is_named =
            |it: &Sender| self.policy.names().any(|name| name.eq_ignore_ascii_case(&it.name));
        let is_voter =
            self.standbys.iter().any(|it| Some(it.pid) == *pid && it.voting && is_named(it));
        let why = match (self.decided_by, awaits_standbys) {
            (DecidedBy::Extension, true) => {
                return self.warn(&format!(
                    "the slot {name:?} stalls if one standby is lost: pg_syncrep holds it without \
                     synchronized_standby_slots"
                ));
            }
            (DecidedBy::Extension, false) if is_voter => "its consumer has a vote",
            (DecidedBy::Postgres, false) if !self.waits_for_nobody() => {
                "only pg_syncrep holds every slot"
            }
            _ => return,
        };
        self.warn(&format!("the slot {name:?} decodes commits that are not confirmed: {why}"));
    }

    fn take_views(&mut self, views: Extension) {
        (self.decided_by, self.policy) = (DecidedBy::Extension, views.policy);
        (self.established, self.confirmed) = (Some(views.established), Some(views.confirmed));
        (self.standbys, self.wal_end) = (views.standbys, views.wal_end);
        self.setup_warnings.extend(views.problem);
    }

    /// To PostgreSQL the standbys are all `async`, so their roles are worked out here.
    fn take_settings(&mut self, policy: &str, non_voting: &str) -> Result<()> {
        (self.decided_by, self.policy) = (DecidedBy::Extension, policy.parse()?);
        let non_voting = NameList::from_setting(non_voting).map_err(anyhow::Error::msg)?;
        for standby in &mut self.standbys {
            standby.voting = !non_voting.contains(&standby.name);
        }
        let roles = self.policy.roles(&self.copies());
        for (standby, role) in self.standbys.iter_mut().zip(roles) {
            (standby.priority, standby.sync_state) = (role.priority(), role.sync_state());
        }
        self.warn(
            "this is worked out from the settings of pg_syncrep: for its own word, connect to a \
             database that has CREATE EXTENSION pg_syncrep",
        );
        Ok(())
    }

    fn warn(&mut self, warning: &str) {
        self.setup_warnings.push(warning.into());
    }

    /// With the placeholder, an empty `syncrep.policy` is different: commits then wait for ever.
    pub fn waits_for_nobody(&self) -> bool {
        self.policy.is_empty() && self.decided_by == DecidedBy::Postgres
    }

    /// Whether the server acknowledges commits without any policy, or without the module's.
    pub fn is_bypassed(&self) -> bool {
        self.is_module_bypassed
            || self.waits_for_nobody()
            || !self.has_senders
            || self.level().is_none()
    }

    /// What commits wait for, unless their session says otherwise.
    pub fn level(&self) -> Option<Level> {
        level_of(&self.synchronous_commit)
    }

    /// The standbys with one vote for each name. A position beyond the end of WAL proves nothing.
    pub fn copies(&self) -> Snapshots {
        let believed = |sender: &Sender| {
            if self.is_beyond_wal(sender) { Positions::default() } else { sender.positions }
        };
        self.standbys.iter().map(|sender| (self.standby(sender), believed(sender))).collect()
    }

    /// The standbys as this server counts them. PostgreSQL gives each connection a vote.
    pub fn voters(&self) -> Snapshots {
        let by_itself = |it: &Sender| (self.standby(it).identity(it.pid.to_string()), it.positions);
        match self.decided_by {
            DecidedBy::Postgres => self.standbys.iter().map(by_itself).collect(),
            DecidedBy::Extension => self.copies(),
        }
    }

    fn is_beyond_wal(&self, sender: &Sender) -> bool {
        sender.positions.get(Level::Flush) > self.wal_end
    }

    pub fn voting_names(&self) -> Names {
        let voting = self.standbys.iter().filter(|it| it.voting && it.state != State::Backup);
        voting
            .filter(|it| it.state != State::Startup)
            .map(|it| it.name.to_ascii_lowercase())
            .collect()
    }

    /// What PostgreSQL lets pass, in the server's set-up and among the standbys that `policy`
    /// lists.
    pub fn warnings(&self, policy: &Policy) -> Warnings {
        let one_each = |it: &Sender| (self.standby(it).identity(it.pid.to_string()), it.positions);
        let connections: Snapshots = self.standbys.iter().map(one_each).collect();
        let Warnings(mut warnings) = policy.lint_against(&connections).into_iter().collect();

        let mut by_name = BTreeMap::<_, usize>::new();
        for (sender, role) in self.standbys.iter().zip(policy.roles(&connections)) {
            let name = &sender.name;
            if role.sync_state() == SyncState::Async {
                continue;
            }
            *by_name.entry(name.to_ascii_lowercase()).or_default() += 1;
            if self.is_beyond_wal(sender) {
                warnings.push(format!("{name:?} reports WAL that this server never wrote"));
            } else if sender.kind == Kind::Logical {
                warnings.push(format!(
                    "{name:?} has a vote, but is a logical client: it cannot be promoted"
                ));
            } else if sender.positions.get(Level::Apply) == Lsn::ZERO {
                warnings.push(format!(
                    "{name:?} has a vote, but is an archiver: it cannot be promoted"
                ));
            }
        }
        for (name, count) in by_name.into_iter().filter(|&(_, count)| count > 1) {
            let consequence = match self.decided_by {
                DecidedBy::Postgres => "PostgreSQL gives each a vote, even if they are one copy",
                DecidedBy::Extension => "they share one vote, and either can cast it",
            };
            warnings.push(format!("{count} connections are called {name:?}: {consequence}"));
        }

        warnings.extend(self.setup_warnings.iter().cloned());
        if self.is_module_bypassed {
            warnings.push(
                "commits do not wait for syncrep.policy: synchronous_standby_names names other standbys".into(),
            );
        } else if self.waits_for_nobody() {
            warnings.push("commits wait for no standby: synchronous_standby_names is empty".into());
        }
        if !self.has_senders {
            warnings.push("commits wait for no standby: max_wal_senders is 0".into());
        }
        if self.level().is_none_or(|level| level == Level::Write) {
            let setting = &self.synchronous_commit;
            warnings.push(format!(
                "synchronous_commit is {setting}, so no standby need flush a commit"
            ));
        }
        Warnings(warnings)
    }

    /// PostgreSQL's own `*` matches a logical client, as the library's does only a physical one.
    fn standby(&self, sender: &Sender) -> Standby {
        let kind = match self.decided_by {
            DecidedBy::Postgres => Kind::Physical,
            DecidedBy::Extension => sender.kind,
        };
        Standby::new(&sender.name).kind(kind).state(sender.state).voting(sender.voting)
    }
}

fn level_of(synchronous_commit: &str) -> Option<Level> {
    synchronous_commit.parse().ok().and_then(SynchronousCommit::level)
}

/// No default of a role or database applies to a physical replication connection. Failing that, a superuser can
/// read the files' settings.
async fn servers_synchronous_commit(connection: &mut Connection) -> Option<String> {
    const IN_FILES: &str = "SELECT to_json(coalesce((SELECT setting FROM pg_file_settings
        WHERE name ILIKE 'synchronous_commit' ORDER BY seqno DESC LIMIT 1), 'on'))";
    let physical =
        connection.for_this_server().with("options", "-c jit=off").with("replication", "true");
    match Connection::connect(&physical).await {
        Ok(mut sender) => sender.show("synchronous_commit").await.ok(),
        Err(_) => query_json(connection, IN_FILES).await.ok(),
    }
}
