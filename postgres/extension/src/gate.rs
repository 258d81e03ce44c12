//! Keeps readers from what recovery has made visible, until the policy has confirmed it.
//!
//! While a commit waits, its backend hides it. After a crash, a restart or a promotion there is no such
//! backend, and every commit in the WAL shows. A failover could still take the last of them away.

use pgrx::PgLogLevel;
use pgrx::PgSqlErrorCode::{ERRCODE_ADMIN_SHUTDOWN, ERRCODE_CANNOT_CONNECT_NOW};
use syncrep::Lsn;

use crate::server::{self, SharedMemory};

/// The end of the WAL that readers wait for, while they do. Once the gate is open it stays so.
pub fn closed_until(memory: SharedMemory) -> Option<Lsn> {
    if memory.is_gate_open() {
        return None;
    }
    let inherited = memory.inherited_wal(server::wal_end()?);
    if memory.enforcement().awaits_policy() && memory.confirmed_flush() < inherited {
        return Some(inherited);
    }
    memory.open_gate();
    None
}

pub fn why_closed(inherited: Lsn) -> String {
    format!(
        "the server is not yet accepting reads: syncrep.policy has not confirmed the WAL up to \
         {inherited}, with which it became the primary"
    )
}

/// Those who can end the wait get in: standbys, `pg_rewind`, a failover manager and its monitors.
pub fn logs_in(memory: SharedMemory) {
    if let Some(inherited) = closed_until(memory).filter(|_| !server::is_administrator()) {
        server::report(PgLogLevel::FATAL, ERRCODE_CANNOT_CONNECT_NOW, why_closed(inherited));
    }
}

/// Ends a subscription's worker while the gate is closed, or it would report the unconfirmed WAL to its publisher
/// as safe. PostgreSQL starts another worker a little later. A mere `ERROR` could disable the subscription.
pub fn subscription_commits(memory: SharedMemory) {
    if let Some(inherited) = closed_until(memory) {
        server::report(PgLogLevel::FATAL, ERRCODE_CANNOT_CONNECT_NOW, why_closed(inherited));
    }
}

/// Checks each query of an administrator, or of a session that has lived through a promotion. Applications too
/// connect as superusers, so a superuser reads tables only with `synchronous_commit` at `local` or `off`.
pub fn runs_query(memory: SharedMemory, uses_a_table: &dyn Fn() -> bool) {
    // Once a wait has been given up, its unconfirmed commit shows. And a session that outlives the postmaster
    // keeps a new one from starting.
    if memory.has_given_up_waits() || !server::is_postmaster_alive() {
        let message = "terminating connection, since the server is shutting down";
        server::report(PgLogLevel::FATAL, ERRCODE_ADMIN_SHUTDOWN, message.into());
    }
    let Some(inherited) = closed_until(memory) else { return };
    // A subscription's worker comes here for the queries of triggers. `subscription_commits` deals with it.
    let is_exempt = server::is_subscription_worker()
        || (server::is_superuser() && !server::do_commits_wait())
        || (server::is_administrator() && !uses_a_table());
    if !is_exempt {
        server::report(PgLogLevel::ERROR, ERRCODE_CANNOT_CONNECT_NOW, why_closed(inherited));
    }
}
