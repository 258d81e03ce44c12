//! What a WAL sender does besides sending: it checks its standby's replies, and decides.
//!
//! PostgreSQL writes each reply into its `WalSnd` before anybody can check it, and leaves it there
//! from one stream to the next. So decisions read an [`Entry`] beside the `WalSnd`, under the same
//! spinlock, and only what is believed of each reply is copied there.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use pgrx::{PgLogLevel, PgSqlErrorCode};
use syncrep::hosted::{Decider, SlotCopy};
use syncrep::{Kind, Level, Lsn, Positions, State};
use syncrep_votes::{Log, NameList, PLACEHOLDER, Verdict, Vote, lists};

use crate::host::Postgres;
use crate::server::{self, Doubt, Entry, Name, OwnWalSnd, Reply, SharedMemory};
use crate::settings::Settings;

/// A standby reports its replay only when it has something else to say, so one that is on trial is asked. The
/// pause doubles from the first of these to the second.
const ASKING_PAUSES: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(250)];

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
    let name = server::application_name();
    refuse_placeholder(&name);
    memory.set_name(own.slot(), Name::new(&name));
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

    let (slot, from) =
        (own.replication_slot(), command.split([' ', ';']).find_map(|it| it.parse().ok()));
    let vote = Vote::new(false, from.unwrap_or(Lsn::MAX), slot.map(|it| it.0), Lsn::ZERO);
    let is_backup =
        slot.is_some_and(|(_, is_temporary)| is_temporary) || memory.is_backing_up(&name);

    let (state, last_reply) = (own.state(), own.last_reply());
    let copy = SlotCopy::new(memory.counters().next_connection(), state);
    let doubt = (!is_on_current_timeline).then_some(Doubt::OtherTimeline);
    let entry =
        Entry { pid: own.pid(), name: Name::new(&name), kind, doubt, is_disbelieved: false, copy };
    memory.set_entry(own.slot(), Some(entry));
    let mut stream = Stream {
        decider: Decider::new(Postgres::new(memory)),
        own,
        name,
        vote: (kind == Kind::Physical).then_some(vote),
        is_backup,
        counts_up_to: if is_on_current_timeline { Ok(Lsn::MAX) } else { Err(Doubt::OtherTimeline) },
        asking: None,
        has_flushed: false,
        state,
        last_reply,
        foreign: [None; 3],
    };
    stream.changed();
    STREAM.set(Some(stream));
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
    memory.wake_worker();
}

struct Stream {
    decider: Decider<Postgres>,
    own: OwnWalSnd,
    name: String,
    /// A logical client has none: its slot shows what it has been sent.
    vote: Option<Vote>,
    /// Whether it is the stream of a base backup, unless it replays. That copy is deleted if the backup fails.
    is_backup: bool,
    counts_up_to: Result<Lsn, Doubt>,
    /// While it is on trial: when it is next asked for a reply, and the pause before that.
    asking: Option<(Instant, Duration)>,
    /// Until then it is no part of a quorum.
    has_flushed: bool,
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
        let is_new = std::mem::replace(&mut self.last_reply, reply) != reply;
        if self.counts_up_to != Err(Doubt::OtherTimeline) {
            if is_new && !server::is_in_recovery() {
                self.take_reply(reply.positions);
            } else if self.counts_up_to != Ok(Lsn::MAX) {
                self.review(false);
            }
        }
        let state = self.own.state();
        if state != self.state {
            self.state = state;
            let (memory, slot) = (self.memory(), self.own.slot());
            if let Some(copy) = memory.copy(slot) {
                memory.set_copy(slot, copy.with_state(state));
            }
            self.changed();
        }
    }

    fn memory(&self) -> SharedMemory {
        self.decider.host().memory()
    }

    fn changed(&mut self) {
        self.decider.changed();
        self.memory().wake_worker();
    }

    fn take_reply(&mut self, reported: Positions) {
        let [write, flush, apply] = Level::ALL.map(|level| reported.get(level));
        let positions = Positions::new(write, flush, before_wal_switch(apply, flush));
        let is_foreign = |level| self.foreign[level as usize] == Some(positions.get(level));
        if Level::ALL.into_iter().any(is_foreign) {
            return;
        }
        let wal_end = server::wal_end().unwrap_or_default();
        let beyond = Level::ALL.map(|level| Some(positions.get(level)).filter(|&at| at > wal_end));
        if let Some(at) = beyond.into_iter().flatten().max() {
            return self
                .disbelieve(beyond, format!("it reports {at}, but the WAL ends at {wal_end}"));
        }
        if self.is_disbelieved() {
            self.set_foreign([None; 3]);
        }
        match &mut self.vote {
            Some(vote) => {
                vote.replied(positions);
                self.review(true);
            }
            None => self.count(positions),
        }
    }

    /// Counts as much of a physical client's last reply as is believed.
    fn review(&mut self, has_replied: bool) {
        let (memory, slot, now) = (self.memory(), self.own.slot(), Instant::now());
        let Some(vote) = &mut self.vote else { return };
        let log = Log {
            end: server::wal_end().unwrap_or_default(),
            sent: self.own.sent(),
            confirmed: memory.confirmed_flush(),
            unseen_floor: Lsn::ZERO,
            segment_bytes: server::segment_bytes(),
        };
        let counts_up_to = match vote.review(log, now) {
            _ if self.is_backup && vote.is_archiver() => Err(Doubt::BaseBackup),
            Verdict::CountsUpTo(cap) => Ok(cap),
            Verdict::OnTrial => Err(Doubt::OnTrial),
            Verdict::SkippedWal | Verdict::Excluded | Verdict::BelowFloor => Err(Doubt::SkippedWal),
        };
        // Were its slot to move past the gap, it would be believed once it had reconnected.
        if has_replied && counts_up_to == Err(Doubt::SkippedWal) && could_vote(memory, &self.name) {
            self.own.hold_slot_at(log.confirmed.max(vote.slot().unwrap_or_default()));
        }
        let (believed, is_being_tried) = (vote.positions(), vote.deadline().is_some());

        // The vote goes before the reply is stored, and comes back only after.
        let before = std::mem::replace(&mut self.counts_up_to, counts_up_to);
        let is_news = before.err() != counts_up_to.err();
        if is_news && counts_up_to.is_err() {
            memory.set_doubt(slot, counts_up_to.err());
            self.changed();
        }
        if has_replied || before != counts_up_to {
            let cap = counts_up_to.unwrap_or(Lsn::MAX);
            let [write, flush, apply] = Level::ALL.map(|level| believed.get(level).min(cap));
            self.count(Positions::new(write, flush, apply));
        }
        if is_news && counts_up_to.is_ok() {
            memory.set_doubt(slot, None);
            self.changed();
        }

        // Last, since it also sends the answer to the reply, which should find that reply counted.
        if is_being_tried && self.asking.is_none_or(|(due, _)| now >= due) {
            let pause = self.asking.map_or(ASKING_PAUSES[0], |it| ASKING_PAUSES[1].min(2 * it.1));
            self.asking = Some((now + pause, pause));
            self.own.ask_for_reply(self.own.sent());
            // Its timer counts whole milliseconds, by another clock.
            self.own.wake_after(pause + Duration::from_millis(1));
        }
    }

    fn count(&mut self, positions: Positions) {
        let (memory, slot) = (self.memory(), self.own.slot());
        let had_flushed =
            std::mem::replace(&mut self.has_flushed, positions.get(Level::Flush) > Lsn::ZERO);
        self.decider.reply(slot, positions).expect("the end of WAL only grows");
        if had_flushed != self.has_flushed {
            memory.wake_worker();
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
        self.memory().set_disbelieved(self.own.slot(), self.is_disbelieved());
    }
}

fn could_vote(memory: SharedMemory, name: &str) -> bool {
    let Settings { configured, enforcement } = memory.settings();
    let non_voting = NameList::from_setting(&configured.non_voting).unwrap_or_default();
    enforcement.releases_commits()
        && lists(&configured.policy.parse().unwrap_or_default(), name)
        && !non_voting.contains(name)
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
