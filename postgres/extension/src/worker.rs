//! The one process that publishes the settings, and logs what becomes of the quorum.
//!
//! Every process reloads the configuration at a time of its own, and sees its settings change one
//! by one. If each sender went by its own copy, two policies could be in force at once.

use std::time::Duration;

use pgrx::{PgLogLevel, PgSqlErrorCode};
use syncrep::hosted::{Decider, View};
use syncrep::{Explanation, Level, Policy};

use crate::gate;
use crate::host::Postgres;
use crate::recorder::Recorder;
use crate::server::{self, SharedMemory, WorkerEvent};
use crate::settings::{Configured, Enforcement, Settings};

/// Nothing announces that PostgreSQL's other processes have reloaded, so we look again after this
/// long. Commits are released meanwhile: only `enforced` and `established` wait for it.
const TAKE_OVER_CHECK: Duration = Duration::from_millis(20);

pub fn run(memory: SharedMemory) {
    let mut decider = Decider::new(Postgres::new(memory));
    let (mut event, mut log) = (WorkerEvent::Reload, Log::default());
    let mut recorder = Recorder::new(memory);
    while event != WorkerEvent::Shutdown {
        let configured = server::accepted_settings();
        let settings = Settings { enforcement: enforcement(memory, &configured), configured };
        // Every reload makes a new version, which has to be established again. The settings may
        // look the same only because we missed a moment in which commits did not wait.
        if event == WorkerEvent::Reload || settings != memory.settings() {
            recorder.before_publishing(&settings);
            publish(memory, &settings);
            decider.changed();
            log.settings(&settings);
        }
        recorder.while_published(&settings);
        if settings.enforcement.releases_commits() && !server::is_in_recovery() {
            log.quorum(&decider.view());
        }
        let is_taking_over = settings.enforcement == Enforcement::TakingOver;
        event = server::wait_for_event(is_taking_over.then_some(TAKE_OVER_CHECK));
    }
}

fn enforcement(memory: SharedMemory, configured: &Configured) -> Enforcement {
    let has_policy = configured.policy.parse::<Policy>().is_ok_and(|policy| !policy.is_empty());
    let must_wait = has_policy || configured.had_standby_names;
    match Enforcement::of(&server::synchronous_standby_names(), must_wait) {
        Enforcement::Off => Enforcement::Off,
        _ if memory.slots() == 0 => Enforcement::NoSenders,
        Enforcement::Enforced if !memory.is_server_holding_commits() => Enforcement::TakingOver,
        Enforcement::Enforced if !server::do_commits_wait() => Enforcement::NotAskedFor,
        other => other,
    }
}

/// In this order, no commit passes while a policy is shown.
fn publish(memory: SharedMemory, settings: &Settings) {
    if settings.enforcement != Enforcement::Off {
        memory.lock_queues().stop_letting_all_pass();
    }
    // What could be read until now need not be hidden.
    gate::closed_until(memory);
    memory.publish(settings);
    if settings.enforcement == Enforcement::Off {
        memory.let_all_pass();
    }
    memory.announce_confirmation();
}

/// What was last logged.
#[derive(Default)]
struct Log {
    policy: Option<Policy>,
    has_quorum: Option<bool>,
}

impl Log {
    fn settings(&mut self, Settings { configured, enforcement }: &Settings) {
        if *enforcement == Enforcement::TakingOver {
            return;
        }
        let policy: Policy = configured.policy.parse().unwrap_or_default();
        if self.policy.as_ref() != Some(&policy) {
            server::log(format!("pg_syncrep policy is {:?}", policy.to_string()));
            policy.lint().iter().for_each(|lint| warn(&format!("syncrep.policy: {lint}")));
        }
        configured.lints().iter().for_each(|lint| warn(lint));
        enforcement.problem(&policy).into_iter().for_each(warn);
        self.policy = Some(policy);
    }

    fn quorum(&mut self, view: &View) {
        let why = view.policy().explain_quorum(view.snapshots(), Level::Flush);
        let has_quorum = why == Explanation::Met;
        match (self.has_quorum.replace(has_quorum), has_quorum) {
            (Some(true), false) => warn(&format!("pg_syncrep has lost its quorum: it {why}")),
            (None, false) => server::log(format!("pg_syncrep has no quorum yet: it {why}")),
            (None | Some(false), true) => server::log("pg_syncrep has its quorum".into()),
            (Some(_), _) => {}
        }
    }
}

fn warn(message: &str) {
    server::report(PgLogLevel::WARNING, PgSqlErrorCode::ERRCODE_WARNING, message.into());
}
