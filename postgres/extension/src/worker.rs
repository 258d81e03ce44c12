//! The one process that publishes the settings.
//!
//! Every process reloads the configuration at a time of its own, and sees its settings change one by
//! one. If each sender went by its own copy, two policies could be in force at once.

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
    loop {
        let settings = configured(memory);
        let is_new = settings != memory.settings();
        let version = is_new.then(|| memory.publish(&settings));
        // Even if nothing is new: an earlier worker may have been stopped before it had decided.
        decider.changed();

        let timeout = (settings.enforcement == Enforcement::TakingOver).then_some(TAKE_OVER_CHECK);
        if timeout.is_none() {
            let policy: Policy = settings.policy.parse().unwrap_or_default();
            if let Some(version) = version {
                server::log(format!("pg_syncrep policy {version} is {:?}", policy.to_string()));
                policy.lint().iter().for_each(|lint| warn(&format!("syncrep.policy: {lint}")));
            }
            settings.enforcement.problem(&policy).into_iter().for_each(warn);
        }
        if server::wait_for_reload(timeout) == WorkerEvent::Shutdown {
            return;
        }
    }
}

fn configured(memory: SharedMemory) -> Settings {
    let has_server_reloaded = memory.lock_queues().do_backends_queue() && !memory.has_own_voters();
    Settings {
        policy: server::POLICY.get(),
        non_voting: server::NON_VOTING.get(),
        enforcement: Enforcement::of(&server::synchronous_standby_names(), has_server_reloaded),
    }
}

fn warn(message: &str) {
    server::report(PgLogLevel::WARNING, PgSqlErrorCode::ERRCODE_WARNING, message.into());
}
