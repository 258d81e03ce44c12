//! `pg_syncrep`: a syncrep policy inside stock PostgreSQL.
//!
//! With `synchronous_standby_names` naming a standby that never connects, committing backends queue
//! as usual and PostgreSQL releases none of them. This module releases them instead:
//!
//! - One background [`worker`] reads the settings, and publishes each version in shared memory.
//! - Each WAL [`sender`] checks its standby's replies, stores them beside its own `WalSnd`, and
//!   decides. So does the worker, after a reload.
//! - A decision copies each listed slot under that `WalSnd`'s spinlock, through the [`host`]. The
//!   protocol and the tally are [`syncrep::hosted`]'s, where loom checks them.
//! - Backends only read, in [`sql`].
//!
//! Everything that touches PostgreSQL's memory or calls its functions is in [`server`].

mod host;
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
    });
}
