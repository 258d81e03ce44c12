//! What a WAL sender does besides sending: it checks its standby's replies, and decides.
//!
//! PostgreSQL writes each reply into its `WalSnd` before anybody can check it, and leaves it there
//! from one stream to the next. So decisions read an [`Entry`] beside the `WalSnd`, under the same
//! spinlock, and only the replies that pass [`Stream::take_reply`] are copied there.

use std::cell::RefCell;

use pgrx::{PgLogLevel, PgSqlErrorCode};
use syncrep::hosted::{Decider, SlotCopy};
use syncrep::{Kind, Level, Lsn, Positions, State};

use crate::host::Postgres;
use crate::server::{self, Entry, Name, OwnWalSnd, Reply, SharedMemory};
use crate::settings::PLACEHOLDER;

thread_local!(static STREAM: RefCell<Option<Stream>> = const { RefCell::new(None) });

/// Ends the connection of a client that could satisfy PostgreSQL all by itself.
fn refuse_placeholder(application_name: &str) {
    if application_name.eq_ignore_ascii_case(PLACEHOLDER) {
        server::report(
            PgLogLevel::FATAL,
            PgSqlErrorCode::ERRCODE_RESERVED_NAME,
            format!(
                "the application_name \"{PLACEHOLDER}\" is reserved: a standby of that name would \
                 confirm commits whatever syncrep.policy says"
            ),
        );
    }
}

/// The client has logged in, or its last command is over.
pub fn awaits_command(memory: SharedMemory, own: OwnWalSnd) {
    stream_ends(memory, own);
    refuse_placeholder(&server::application_name());
}

/// The sender is about to answer `command`, a `START_REPLICATION`, with a stream.
pub fn stream_starts(memory: SharedMemory, own: OwnWalSnd, command: &str) {
    // A reload can have changed the name since the last command.
    let name = server::application_name();
    refuse_placeholder(&name);

    // A standby on an earlier timeline may have WAL beyond the fork, at positions that now hold
    // other commits. PostgreSQL ends a cascading stream at a promotion, and the standby starts
    // another.
    let kind = own.kind();
    let is_on_current_timeline =
        kind == Kind::Logical || server::timeline().is_some_and(|it| asks_for(command, it));

    let (state, last_reply) = (own.state(), own.last_reply());
    let copy = SlotCopy::new(memory.counters().next_connection(), state);
    let entry = Entry {
        pid: own.pid(),
        name: Name::new(&name),
        kind,
        is_on_current_timeline,
        is_disbelieved: false,
        copy,
    };
    memory.set_entry(own.slot(), Some(entry));
    let mut decider = Decider::new(Postgres::new(memory));
    decider.changed();
    STREAM.set(Some(Stream {
        decider,
        own,
        name,
        is_on_current_timeline,
        state,
        last_reply,
        foreign: [None; 3],
    }));
}

/// Whether a physical `START_REPLICATION` asks for the `current` timeline, as it does by default.
fn asks_for(command: &str, current: u32) -> bool {
    match command.rsplit_once("TIMELINE") {
        Some((_, number)) => number.trim().trim_end_matches(';').trim().parse() == Ok(current),
        None => command.contains("START_REPLICATION"),
    }
}

/// The sender has read whatever its standby had sent, and may be about to sleep.
pub fn look_for_events() {
    STREAM.with(|stream| {
        // It is borrowed already if the process is exiting from inside this very call.
        if let Ok(Some(stream)) = stream.try_borrow_mut().as_deref_mut() {
            stream.look_for_events();
        }
    });
}

/// Takes the sender's standby out of the decisions, if it was streaming.
pub fn stream_ends(memory: SharedMemory, own: OwnWalSnd) {
    if memory.copy(own.slot()).is_none() {
        return;
    }
    // A client's last reply often arrives together with its goodbye.
    look_for_events();
    STREAM.with(|stream| stream.try_borrow_mut().map(|mut stream| *stream = None).ok());
    memory.set_entry(own.slot(), None);
    Decider::new(Postgres::new(memory)).changed();
}

struct Stream {
    decider: Decider<Postgres>,
    own: OwnWalSnd,
    name: String,
    is_on_current_timeline: bool,
    /// These two are what our `WalSnd` held when we last looked.
    state: State,
    last_reply: Reply,
    /// For each level, a position that the standby reported and that cannot be of our WAL. It does
    /// not become true when our WAL grows past it.
    foreign: [Option<Lsn>; 3],
}

impl Stream {
    /// A reply is handled before a change of state, since it was made in the earlier state.
    fn look_for_events(&mut self) {
        let reply = self.own.last_reply();
        if reply != self.last_reply {
            self.last_reply = reply;
            if self.is_on_current_timeline && !server::is_in_recovery() {
                self.take_reply(reply.positions);
            }
        }
        let state = self.own.state();
        if state != self.state {
            self.state = state;
            let (memory, slot) = (self.decider.host().memory(), self.own.slot());
            if let Some(copy) = memory.copy(slot) {
                memory.set_copy(slot, copy.with_state(state));
            }
            self.decider.changed();
        }
    }

    fn take_reply(&mut self, reported: Positions) {
        let [write, flush, apply] = Level::ALL.map(|level| reported.get(level));
        let positions = Positions::new(write, flush, before_wal_switch(apply, flush));
        let is_foreign = |level| self.foreign[level as usize] == Some(positions.get(level));
        if Level::ALL.into_iter().any(is_foreign) {
            return;
        }
        // After a change of timeline, `pg_receivewal` goes on reporting its flush on the old one,
        // which may be beyond the fork. Its write gives that away, by being lower.
        if apply == Lsn::ZERO && flush > write && self.own.kind() == Kind::Physical {
            let why = format!("its flush, at {flush}, may be of an earlier timeline");
            return self.disbelieve([None, Some(flush), None], why);
        }
        match self.decider.reply(self.own.slot(), positions) {
            Ok(()) if self.is_disbelieved() => self.set_foreign([None; 3]),
            Ok(()) => {}
            Err(error) => {
                let if_beyond =
                    |level| Some(positions.get(level)).filter(|&at| at > error.wal_end());
                self.disbelieve(Level::ALL.map(if_beyond), error.to_string());
            }
        }
    }

    fn is_disbelieved(&self) -> bool {
        self.foreign != [None; 3]
    }

    fn disbelieve(&mut self, foreign: [Option<Lsn>; 3], why: String) {
        if !self.is_disbelieved() {
            server::log(format!("pg_syncrep is ignoring the replies of {:?}: {why}", self.name));
        }
        self.set_foreign(foreign);
    }

    fn set_foreign(&mut self, foreign: [Option<Lsn>; 3]) {
        self.foreign = foreign;
        self.decider.host().memory().set_disbelieved(self.own.slot(), self.is_disbelieved());
    }
}

/// Replaying a WAL switch takes a standby to the end of the segment at once, perhaps before the
/// primary has flushed the padding. That is no sign of another history, so it counts as its flush.
fn before_wal_switch(apply: Lsn, flush: Lsn) -> Lsn {
    if apply.get() == flush.get().checked_next_multiple_of(server::segment_bytes()).unwrap_or(0) {
        flush.min(apply)
    } else {
        apply
    }
}
