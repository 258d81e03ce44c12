//! Keeps logical decoding behind the policy, on every slot.
//!
//! PostgreSQL decodes a commit as soon as it is flushed. A consumer would then have rows that a failover
//! takes away, and a position beyond the fork, from which it would skip the next primary's commits.

use std::cell::Cell;
use std::time::{Duration, Instant};

use pgrx::{PgLogLevel, PgSqlErrorCode};
use syncrep::{Level, Lsn, Policy, PolicyVersion};

use crate::server::{self, OwnWalSnd, SharedMemory};
use crate::settings::NonVoting;

/// How often a sender that waits shows its consumer that it is alive.
const TICK: Duration = Duration::from_secs(1);

/// A logical sender is about to send data, or a keepalive, that speaks of `position`.
pub fn sends_decoded(memory: SharedMemory, own: OwnWalSnd, position: Lsn, is_data: bool) {
    // A transaction's changes have their own positions, but are sent while its commit is being decoded. That
    // is the record after what has been sent.
    let needed = if is_data { position.max(Lsn::new(own.sent().get() + 1)) } else { position };
    if is_held(memory, needed) && !is_voter(memory) {
        own.flush();
        hold(memory, needed, || is_voter(memory), || own.ask_for_reply(Lsn::ZERO));
    }
}

/// A sender is about to answer `command` with a row. The snapshot of a new slot sees every commit in the WAL.
pub fn sends_row(memory: SharedMemory, command: &str) {
    let mut words = command.split_whitespace();
    if words.next() == Some("CREATE_REPLICATION_SLOT") && words.any(|word| word == "LOGICAL") {
        hold(memory, server::wal_end().unwrap_or_default(), || is_voter(memory), || {});
    }
}

/// A function such as `pg_logical_slot_get_changes` is about to decode what has been flushed.
pub fn decodes_in_sql(memory: SharedMemory) {
    hold(memory, server::wal_end().unwrap_or_default(), || false, || {});
}

fn is_held(memory: SharedMemory, needed: Lsn) -> bool {
    memory.confirmed_flush() < needed
        && memory.enforcement().awaits_policy()
        && !server::is_in_recovery()
}

fn hold(memory: SharedMemory, needed: Lsn, is_exempt: impl Fn() -> bool, tick: impl Fn()) {
    let is_free = |confirmed: syncrep::Positions| {
        confirmed.get(Level::Flush) >= needed || !is_held(memory, needed) || is_exempt()
    };
    while !memory.wait_for_confirmation(Some(Instant::now() + TICK), is_free) {
        // A shutdown waits for each sender, and tells them in a way that only their own loop sees.
        if server::is_shutting_down() {
            let message = "terminating logical decoding, since the server is shutting down \
                           with WAL that syncrep.policy has not confirmed";
            server::report(
                PgLogLevel::FATAL,
                PgSqlErrorCode::ERRCODE_ADMIN_SHUTDOWN,
                message.into(),
            );
        }
        tick();
    }
}

/// A consumer that the policy names would otherwise wait for its own vote.
fn is_voter(memory: SharedMemory) -> bool {
    thread_local!(static KNOWN: Cell<Option<(PolicyVersion, bool)>> = const { Cell::new(None) });
    let version = memory.counters().policy_version();
    let is_voter = KNOWN.get().filter(|known| known.0 == version).map(|known| known.1);
    is_voter.unwrap_or_else(|| {
        let (name, settings) = (server::application_name(), memory.settings().configured);
        let policy: Policy = settings.policy.parse().unwrap_or_default();
        let is_voter = policy.names().any(|it| it != "*" && it.eq_ignore_ascii_case(&name))
            && NonVoting::parse(&settings.non_voting).is_ok_and(|list| !list.contains(&name));
        KNOWN.set(Some((version, is_voter)));
        is_voter
    })
}
