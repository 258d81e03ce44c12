//! A primary, with commits and standbys that do exactly what a test tells them to.

use std::cell::{Cell, RefCell};

use pg_syncrep_lab::{configuration, lab, primary};
use postgres::{Client, NoTls, SimpleQueryMessage};
use rustix::process::{Pid, kill_process};
use syncrep::{Lsn, Policy};
use syncrep_lab::{Lab, Server, Signal, Wire, conninfo};
use syncrep_votes::PolicyRecord;

use crate::until;

/// Scripted standbys answer no keepalive, and nothing but the test should commit.
const QUIET: &str = "wal_sender_timeout = 0\nautovacuum = off\nfsync = off\nwal_keep_size = 64MB";

pub struct Rig {
    admin: RefCell<Client>,
    pub primary: Server,
    pub lab: Lab,
    /// A test that stops the worker, or has none, clears this.
    pub has_worker: Cell<bool>,
}

impl Rig {
    pub fn new(policy: &str) -> Self {
        let rig = Self::with(&configuration(policy));
        rig.until_in_force(policy);
        rig
    }

    pub fn with(lines: &str) -> Self {
        let lab = lab().unwrap();
        let primary = primary(&lab, "primary", 1, &format!("{QUIET}\n{lines}")).unwrap();
        Self { admin: admin_of(&primary).into(), primary, lab, has_worker: true.into() }
    }

    /// After a restart, or once `primary` is another server.
    pub fn reconnect(&self) {
        self.admin.replace(admin_of(&self.primary));
    }

    /// Rows are lines, with `|` between their columns and nothing for NULL. No commit waits.
    pub fn try_sql(&self, sql: &str) -> Result<String, String> {
        let messages = self.admin.borrow_mut().simple_query(sql).map_err(|error| {
            error.as_db_error().map_or_else(|| error.to_string(), ToString::to_string)
        })?;
        let rows = messages.iter().filter_map(|message| {
            let SimpleQueryMessage::Row(row) = message else { return None };
            Some(Vec::from_iter((0..row.len()).map(|it| row.get(it).unwrap_or(""))).join("|"))
        });
        Ok(Vec::from_iter(rows).join("\n"))
    }

    #[track_caller]
    pub fn sql(&self, sql: &str) -> String {
        self.try_sql(sql).unwrap()
    }

    #[track_caller]
    pub fn assert_fails(&self, sql: &str, cause: &str) {
        let error = self.try_sql(sql).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }

    #[track_caller]
    pub fn until_sql(&self, sql: &str, expected: &str) {
        let waited = syncrep_lab::until(sql, || (self.sql(sql) == expected).then_some(()));
        assert!(waited.is_ok(), "{sql} gives {:?}, not {expected:?}", self.sql(sql));
    }

    #[track_caller]
    pub fn until_logged(&self, text: &str) {
        until(text, || self.primary.process.log().contains(text));
    }

    /// Stores these settings, and then reloads once.
    pub fn try_set(&self, settings: &[(&str, &str)]) -> Result<String, String> {
        for (name, value) in settings {
            self.try_sql(&format!("ALTER SYSTEM SET {name} = '{}'", value.replace('\'', "''")))?;
        }
        self.try_sql("SELECT pg_reload_conf()")
    }

    pub fn set(&self, name: &str, value: &str) {
        self.try_set(&[(name, value)]).unwrap();
    }

    pub fn set_policy(&self, policy: &str) {
        self.set("syncrep.policy", policy);
        self.until_in_force(policy);
    }

    pub fn until_in_force(&self, policy: &str) {
        let policy = policy.parse::<Policy>().unwrap();
        self.until_sql("SELECT policy, enforced FROM syncrep.status", &format!("{policy}|t"));
    }

    pub fn wal_end(&self) -> u64 {
        self.sql("SELECT pg_current_wal_flush_lsn()").parse::<Lsn>().unwrap().get()
    }

    /// Returns the new end of WAL.
    pub fn write_wal(&self, bytes: usize) -> u64 {
        self.sql(&format!("SELECT pg_logical_emit_message(true, 'x', repeat('x', {bytes}))"));
        self.wal_end()
    }

    pub fn waiting(&self) -> usize {
        self.sql("SELECT sum(waiting) FROM syncrep.levels").parse().unwrap()
    }

    pub fn why_waiting(&self) -> String {
        self.sql("SELECT why_waiting FROM syncrep.levels WHERE level = 'flush'")
    }

    /// A session whose commit is in PostgreSQL's queue.
    pub fn commit(&self) -> Wire {
        self.commit_with("on")
    }

    pub fn commit_with(&self, synchronous_commit: &str) -> Wire {
        self.begin(
            synchronous_commit,
            "SELECT pg_logical_emit_message(true, 'x', repeat('x', 300))",
        )
    }

    /// A session that has sent `sql`, which has come to wait in that queue.
    pub fn begin(&self, synchronous_commit: &str, sql: &str) -> Wire {
        let before = self.waiting();
        let settings = [("synchronous_commit", synchronous_commit), ("application_name", "commit")];
        let (mut client, _) = Wire::log_in(self.primary.port, &settings);
        client.send(b"Q", format!("{sql}\0").as_bytes());
        until("the commit waits", || self.waiting() > before);
        client
    }

    pub fn replication_client(&self, name: &str) -> (Wire, String) {
        Wire::log_in(self.primary.port, &[("replication", "true"), ("application_name", name)])
    }

    /// A scripted client that is streaming, and has not replied.
    pub fn newcomer(&self, name: &str, from: u64) -> Wire {
        let (mut client, _) = self.replication_client(name);
        self.stream(&mut client, &Lsn::new(from).to_string());
        client
    }

    /// A scripted standby that is past its trial, and has reported no position.
    pub fn standby(&self, name: &str) -> Wire {
        let mut standby = self.newcomer(name, self.wal_end());
        pass_trial(&mut standby);
        standby
    }

    /// Readers get in once the policy has been met, which this standby must do alone.
    pub fn let_readers_in(&self, name: &str) {
        self.disconnect(self.standby_at(name, self.wal_end()));
    }

    pub fn standby_at(&self, name: &str, offset: u64) -> Wire {
        let mut standby = self.standby(name);
        standby.reply_to_postgres([offset; 3]);
        standby
    }

    pub fn stream(&self, standby: &mut Wire, from: &str) {
        let answer = standby.query(&format!("START_REPLICATION {from}"));
        assert!(answer.starts_with("W:"), "{answer}");
        let pid = self.pid_of(standby);
        self.until_sql(
            &format!("SELECT state FROM syncrep.standbys WHERE pid = {pid}"),
            "streaming",
        );
        self.until_recorded();
    }

    pub fn policy_record(&self) -> PolicyRecord {
        PolicyRecord::decode(&self.sql("SHOW syncrep.policy_record")).unwrap()
    }

    /// Waits until the worker has logged who streams, after which it writes no more WAL.
    fn until_recorded(&self) {
        let all = "SELECT lower(application_name) FROM syncrep.standbys";
        let voting = format!("{all} WHERE kind = 'physical' AND voting");
        until("the standbys are on record", || {
            if !self.has_worker.get() || self.sql("SELECT pg_is_in_recovery()") == "t" {
                return true;
            }
            let record = PolicyRecord::decode(&self.sql("SHOW syncrep.policy_record"));
            let (all, voting) = (self.sql(all), self.sql(&voting));
            record.is_ok_and(|PolicyRecord { voters, .. }| {
                voting.lines().all(|name| voters.contains(name))
                    && voters.iter().all(|name| all.split('\n').any(|it| it == name))
            })
        });
    }

    pub fn pid_of(&self, client: &Wire) -> String {
        let port = client.0.local_addr().unwrap().port();
        self.sql(&format!("SELECT pid FROM pg_stat_activity WHERE client_port = {port}"))
    }

    /// It is in no view, since it connects to no database. It logs the policy whenever that
    /// changes.
    pub fn worker(&self) -> String {
        self.until_logged("pg_syncrep policy");
        let log = self.primary.process.log();
        let line = log.lines().rfind(|line| line.contains("pg_syncrep policy")).unwrap();
        line.split(['[', ']']).nth(1).unwrap().into()
    }

    /// Waits until the sender has given up its `WalSnd`.
    pub fn disconnect(&self, standby: Wire) {
        let pid = self.pid_of(&standby);
        drop(standby);
        self.until_sql(&format!("SELECT 1 FROM pg_stat_get_wal_senders() WHERE pid = {pid}"), "");
        self.until_recorded();
    }

    /// A real standby, from a new base backup.
    pub fn real_standby(&self, name: &str, settings: &[&str]) -> Server {
        self.lab.copy(&self.primary, name).unwrap();
        self.lab.follow(name, self.primary.port, settings).unwrap()
    }

    /// Kills a backend, and waits until the server has recovered.
    pub fn crash(&self) {
        let restarts = || self.primary.process.log().matches("reinitializing").count();
        let before = restarts();
        signal(&self.sql("SELECT pg_backend_pid()"), Signal::KILL);
        until("the server restarts", || restarts() > before);
        self.reconnect();
    }

    pub fn restart(&mut self) {
        self.primary.process.stop(Signal::INT).unwrap();
        self.primary = self.lab.start(&self.primary.name, self.primary.port, &[]).unwrap();
        self.reconnect();
    }

    pub fn begin_smart_shutdown(&mut self) {
        self.primary.process.signal(Signal::TERM).unwrap();
        let lock_file = self.lab.path(&self.primary.name).join("postmaster.pid");
        until("it begins", || std::fs::read_to_string(&lock_file).unwrap().contains("stopping"));
    }

    pub fn until_voting(&self, names: &str) {
        let voters = "SELECT string_agg(application_name, ' ' ORDER BY application_name) \
                      FROM syncrep.standbys WHERE sync_state IN ('quorum', 'sync')";
        self.until_sql(voters, names);
    }
}

/// Its replay moves, and it flushes nothing.
pub fn pass_trial(standby: &mut Wire) {
    [1, 2, 0].into_iter().for_each(|apply| standby.reply_to_postgres([0, 0, apply]));
}

fn admin_of(server: &Server) -> Client {
    let settings = conninfo(server.port, "admin") + " options='-c synchronous_commit=local'";
    syncrep_lab::until("the server lets us in", || Client::connect(&settings, NoTls).ok()).unwrap()
}

/// For a process of one of this test's own servers.
pub fn signal(pid: &str, signal: Signal) {
    kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), signal).unwrap();
}

/// Signals then stay pending, until `CONT`.
pub fn freeze(pid: &str) {
    signal(pid, Signal::STOP);
    until("it has stopped", || status(pid).contains("State:\tT"));
}

/// Waits until the process has taken every signal that it has been sent, and has gone back to sleep.
pub fn until_signals_are_taken(pid: &str) {
    until("the signals are taken", || {
        let status = status(pid);
        status.is_empty()
            || (status.contains("ShdPnd:\t0000000000000000") && status.contains("State:\tS"))
    });
}

/// Empty once the process has gone.
fn status(pid: &str) -> String {
    std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default()
}
