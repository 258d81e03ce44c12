//! Keeps logical decoding behind the policy, on every slot.
//!
//! PostgreSQL decodes a commit as soon as it is flushed. A consumer would then have rows that a failover
//! takes away, and a position beyond the fork, from which it would skip the next primary's commits.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use pgrx::{PgLogLevel, PgSqlErrorCode};
use syncrep::{Kind, Level, Lsn, Policy, PolicyVersion};
use syncrep_votes::NameList;

use crate::server::{self, OwnWalSnd, SharedMemory};

/// How often a sender that waits shows its consumer that it is alive.
const TICK: Duration = Duration::from_secs(1);

/// A logical sender is about to send data, or a keepalive, that speaks of `position`.
pub fn sends_decoded(memory: SharedMemory, own: OwnWalSnd, position: Lsn, is_data: bool) {
    // A transaction's changes have their own positions, but are sent while its commit is being decoded. That
    // is the record after what has been sent.
    let needed = if is_data { position.max(Lsn::new(own.sent().get() + 1)) } else { position };
    if is_held(memory, needed) && !is_exempt(memory) {
        own.flush();
        hold(memory, needed, || is_exempt(memory), || own.ask_for_reply(Lsn::ZERO));
    }
}

/// A sender is about to answer `command` with a row. The snapshot of a new slot sees every commit in the WAL.
pub fn sends_row(memory: SharedMemory, command: &str) {
    let mut words = command.split_whitespace();
    if words.next() == Some("CREATE_REPLICATION_SLOT") && words.any(|word| word == "LOGICAL") {
        hold(memory, server::wal_end().unwrap_or_default(), || is_exempt(memory), || {});
    }
}

/// A function such as `pg_logical_slot_get_changes` is about to decode what has been flushed. The last record
/// of that may end beyond it.
pub fn decodes_in_sql(memory: SharedMemory) {
    if memory.enforcement().awaits_policy() {
        hold(memory, server::flush_wal().unwrap_or_default(), || false, || {});
    }
}

fn is_held(memory: SharedMemory, needed: Lsn) -> bool {
    memory.confirmed_flush() < needed
        && memory.enforcement().awaits_policy()
        && !server::is_in_recovery()
}

fn hold(memory: SharedMemory, needed: Lsn, may_go: impl Fn() -> bool, tick: impl Fn()) {
    let is_free = |confirmed: syncrep::Positions| {
        confirmed.get(Level::Flush) >= needed || !is_held(memory, needed) || may_go()
    };
    while !memory.wait_for_confirmation(Some(Instant::now() + TICK), is_free) {
        // A shutdown waits for each sender, and tells them in a way that only their own loop sees.
        if server::is_ending_sessions(memory) {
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

/// A consumer that the policy names would wait for its own vote. So would the sync of one of its tables, during
/// which it stops replying. Nothing says whose sync a sender is.
fn is_exempt(memory: SharedMemory) -> bool {
    thread_local!(static VOTERS: RefCell<Option<(PolicyVersion, Vec<String>)>> = const { RefCell::new(None) });
    let (version, own_name) = (memory.counters().policy_version(), server::application_name());
    VOTERS.with_borrow_mut(|voters| {
        voters.take_if(|(known, _)| *known != version);
        let (_, voters) = voters.get_or_insert_with(|| (version, named_voters(memory)));
        let is_voter = |name: &str| voters.iter().any(|voter| voter.eq_ignore_ascii_case(name));
        let is_sync = own_name.starts_with("pg_") && own_name.contains("_sync_");
        let mut streaming = (0..memory.slots()).filter_map(|slot| memory.entry(slot));
        is_voter(&own_name)
            || (is_sync
                && streaming.any(|it| it.kind == Kind::Logical && is_voter(it.name.as_str())))
    })
}

fn named_voters(memory: SharedMemory) -> Vec<String> {
    let configured = memory.settings().configured;
    let policy: Policy = configured.policy.parse().unwrap_or_default();
    let non_voting = NameList::from_setting(&configured.non_voting).unwrap_or_default();
    let voters = policy.names().filter(|&name| name != "*" && !non_voting.contains(name));
    voters.map(String::from).collect()
}
