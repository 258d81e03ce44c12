//! The one process that publishes the settings.
//!
//! Every process reloads the configuration at a time of its own, and sees its settings change one
//! by one. If each sender went by its own copy, two policies could be in force at once.

use std::time::Duration;

use pgrx::{PgLogLevel, PgSqlErrorCode};
use syncrep::Policy;
use syncrep::hosted::Decider;

use crate::host::Postgres;
use crate::server::{self, SharedMemory, WorkerEvent};
use crate::settings::{Enforcement, Settings};

/// Nothing announces that PostgreSQL's other processes have reloaded, so we look again after this
/// long. Commits are released meanwhile: only `enforced` and `established` wait for it.
const TAKE_OVER_CHECK: Duration = Duration::from_millis(20);

pub fn run(memory: SharedMemory) {
    let mut decider = Decider::new(Postgres::new(memory));
    let (mut event, mut logged) = (WorkerEvent::Reload, None);
    while event != WorkerEvent::Shutdown {
        let published = memory.settings();
        let settings = configured(memory, &published);
        // Every reload makes a new version, which has to be established again. The settings may
        // look the same only because we missed a moment in which commits did not wait.
        if event == WorkerEvent::Reload || settings != published {
            memory.publish(&settings);
            decider.changed();
        }

        let is_taking_over = settings.enforcement == Enforcement::TakingOver;
        if !is_taking_over {
            let policy: Policy = settings.policy.parse().unwrap_or_default();
            if logged.as_ref() != Some(&policy) {
                server::log(format!("pg_syncrep policy is {:?}", policy.to_string()));
                policy.lint().iter().for_each(|lint| warn(&format!("syncrep.policy: {lint}")));
            }
            settings
                .enforcement
                .problem(&policy)
                .into_iter()
                .chain(settings.notice())
                .for_each(warn);
            logged = Some(policy);
        }
        event = server::wait_for_reload(is_taking_over.then_some(TAKE_OVER_CHECK));
    }
}

fn configured(memory: SharedMemory, published: &Settings) -> Settings {
    let names = server::synchronous_standby_names();
    let enforcement = Enforcement::of(&names, memory.is_server_holding_commits());
    if server::has_refused_value() {
        return Settings { enforcement, are_outdated: true, ..published.clone() };
    }
    let (policy, non_voting) = (server::POLICY.get(), server::NON_VOTING.get());
    Settings { policy, non_voting, enforcement, are_outdated: false }
}

fn warn(message: &str) {
    server::report(PgLogLevel::WARNING, PgSqlErrorCode::ERRCODE_WARNING, message.into());
}
