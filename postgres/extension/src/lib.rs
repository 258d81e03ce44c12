//! `pg_syncrep`: a syncrep policy inside stock PostgreSQL.
//!
//! PostgreSQL is made to believe that it has a synchronous standby, which never connects. So committing
//! backends queue as usual, and it releases none of them. This module releases them instead:
//!
//! - One background [`worker`] reads the settings, and publishes each version in shared memory.
//! - Each WAL [`sender`] checks its standby's replies, stores them beside its own `WalSnd`, and
//!   decides. So does the worker, after a reload.
//! - A decision copies each listed slot under that `WalSnd`'s spinlock, through the [`host`]. The
//!   protocol and the tally are [`syncrep::hosted`]'s, where loom checks them.
//! - Backends only read, in [`sql`].
//!
//! It also closes the three other ways out for a commit that is not confirmed. A wait cannot be
//! interrupted (`server/commit.rs`), what recovery has made visible is behind a [`gate`], and logical
//! [`decoding`] stays behind the policy.
//!
//! For a failover, the worker has its [`recorder`] put each policy into the WAL.
//!
//! Everything that touches PostgreSQL's memory or calls its functions is in [`server`].

mod decoding;
mod gate;
mod host;
mod recorder;
mod sender;
#[allow(unsafe_code)]
mod server;
mod settings;
mod sql;
mod worker;

pgrx::pg_module_magic!();

#[allow(unsafe_code)]
#[pgrx::pg_guard]
pub extern "C-unwind" fn _PG_init() {
    server::load(server::Hooks {
        run_worker: worker::run,
        awaits_command: sender::awaits_command,
        stream_starts: sender::stream_starts,
        look_for_events: sender::look_for_events,
        stream_ends: sender::stream_ends,
        logs_in: gate::logs_in,
        subscription_commits: gate::subscription_commits,
        runs_query: gate::runs_query,
        sends_decoded: decoding::sends_decoded,
        sends_row: decoding::sends_row,
        decodes_in_sql: decoding::decodes_in_sql,
    });
}
