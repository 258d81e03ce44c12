//! PostgreSQL's memory, functions and hooks, behind safe interfaces. All the `unsafe` is here.
//!
//! A server process has one thread, which is what makes its global variables safe to read. Every
//! function that PostgreSQL calls has `#[pg_guard]`, which turns a panic into an error. Every call
//! into PostgreSQL goes through pgrx's guard, which turns an error into a panic, so that no
//! `longjmp` passes over a Rust frame.

mod accepted;
mod background;
mod commit;
mod guc;
mod lock;
mod memory;
mod postmaster_death;
mod process;
mod queues;
mod record;
mod reload;
mod session;
mod shutdown;
mod silence;
mod socket;
mod subscription;
mod text;
mod walsender;

use std::sync::OnceLock;

use pgrx::{PgLogLevel, PgSqlErrorCode, pg_sys};
use syncrep::Lsn;

pub use self::accepted::accepted_settings;
pub use self::background::{WorkerEvent, wait_for_event};
pub use self::memory::{Doubt, Entry, SharedMemory};
pub use self::postmaster_death::is_postmaster_alive;
pub use self::process::*;
pub use self::queues::WakeUps;
pub use self::record::{log_policy_record, stored_policy_record};
pub use self::session::{is_administrator, is_superuser};
pub use self::shutdown::is_ending_sessions;
pub use self::subscription::is_subscription_worker;
pub use self::text::Name;
pub use self::walsender::{OwnWalSnd, Reply};

/// Before these minor versions, commits waited for no standby just after the server had started.
const OLDEST_VERSIONS: [u32; 4] = [15_00_13, 16_00_09, 17_00_05, 18_00_00];

/// What the module does when PostgreSQL calls it.
pub struct Hooks {
    pub run_worker: fn(SharedMemory),
    pub awaits_command: fn(SharedMemory, OwnWalSnd),
    pub stream_starts: fn(SharedMemory, OwnWalSnd, &str),
    pub look_for_events: fn(),
    pub stream_ends: fn(SharedMemory, OwnWalSnd),
    pub logs_in: fn(SharedMemory),
    pub subscription_commits: fn(SharedMemory),
    pub runs_query: fn(SharedMemory, &dyn Fn() -> bool),
    pub sends_decoded: fn(SharedMemory, OwnWalSnd, Lsn, bool),
    pub sends_row: fn(SharedMemory, &str),
    pub decodes_in_sql: fn(SharedMemory),
}

/// The postmaster sets this, and every other process inherits it.
static HOOKS: OnceLock<Hooks> = OnceLock::new();

fn hooks() -> &'static Hooks {
    HOOKS.get().expect("no hook is installed before this is set")
}

/// Call it from `_PG_init`.
pub fn load(hooks: Hooks) {
    // SAFETY: this reads a global variable.
    if unsafe { !pg_sys::process_shared_preload_libraries_in_progress } {
        // `CREATE EXTENSION` must still work, or a dump could not be restored. The functions say
        // what is missing when they are called.
        return;
    }
    // SAFETY: as above.
    if unsafe { !pg_sys::IsPostmasterEnvironment || pg_sys::IsBinaryUpgrade } {
        // Single-user mode and `pg_upgrade` have no standbys and no worker, so any wait would be for ever.
        return;
    }
    // PostgreSQL has already refused a module that was built for another major version.
    let version: u32 = setting(c"server_version_num").parse().unwrap_or_default();
    if !OLDEST_VERSIONS
        .iter()
        .any(|&oldest| oldest / 10_000 == version / 10_000 && oldest <= version)
    {
        report(
            PgLogLevel::FATAL,
            PgSqlErrorCode::ERRCODE_FEATURE_NOT_SUPPORTED,
            "pg_syncrep needs PostgreSQL 15.13, 16.9, 17.5, 18.0, or a later minor version".into(),
        );
    }
    if version != pg_sys::PG_VERSION_NUM {
        let built_for = pg_sys::PG_VERSION.to_string_lossy();
        let message = format!("pg_syncrep was built for PostgreSQL {built_for}: install it again");
        report(PgLogLevel::WARNING, PgSqlErrorCode::ERRCODE_WARNING, message);
    }
    HOOKS.get_or_init(|| hooks);
    accepted::create(&guc::define());
    postmaster_death::create_pipe();
    commit::install_hooks();
    session::install_hooks();
    memory::install_hooks();
    record::install_hook();
    subscription::install_hook();
    background::register();
}
