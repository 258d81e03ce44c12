//! One stream's progress and timers: what has been sent, and which keepalive is owed.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::lag::Samples;
use super::prompt::{GRACE, Prompt};
use super::{Config, Disconnect, Output};
use crate::activity::{Acknowledgement, Waiting};
use crate::level::{ByLevel, Level, Positions};
use crate::lsn::Lsn;
use crate::silence::SilenceTimer;
use crate::standby::Kind;

/// The time between pings during a shutdown. PostgreSQL sends one after every reply, which is
/// thousands a second.
const SHUTDOWN_PING_INTERVAL: Duration = Duration::from_millis(200);

/// The most that PostgreSQL sends in one message, and so about how far behind its senders are when
/// they leave catch-up.
const CLOSE_BEHIND: u64 = 128 * 1024;

/// What the timers ask of a sender.
pub(super) enum Due {
    Keepalive {
        position: Lsn,
        reply_requested: bool,
    },
    /// It may sleep until this deadline, or for good if there is none.
    Nothing {
        until: Option<Instant>,
    },
}

/// What [`Stream::take_due`] needs to know of the sender.
#[derive(Clone, Copy)]
pub(super) struct Situation {
    pub(super) output: Output,
    /// All that may be sent has been, and the output is ready.
    pub(super) is_drained: bool,
    pub(super) is_shutting_down: bool,
    /// See [`Stream::wants_reply`].
    pub(super) wants_reply: bool,
}

/// How much the standby had when the stream began.
///
/// A logical stream begins where decoding does, which may be well before that. The consumer stores
/// the position in each keepalive, so a lower one would bring it the same commits again.
#[derive(Clone, Copy, Debug)]
pub(super) enum Resumed {
    At(Lsn),
    /// The host did not say, so this is the end of WAL then. No keepalive goes out until the stream
    /// has got there, has delivered something, or has a reply.
    AtMost(Lsn),
}

impl Resumed {
    fn known(self) -> Option<Lsn> {
        match self {
            Self::At(lsn) => Some(lsn),
            Self::AtMost(_) => None,
        }
    }
}

/// A standby that has to cut its log back, and to show that in its first reply.
#[derive(Debug)]
pub(super) struct Truncation {
    pub(super) to: Lsn,
    pub(super) otherwise: Disconnect,
}

#[derive(Debug)]
pub(super) struct Stream {
    kind: Kind,
    resumed: Resumed,
    /// No WAL is offered while there is one.
    pub(super) truncation: Option<Truncation>,
    /// For a standby that had diverged, the fork to which it seems to have gone back.
    pub(super) suspected_beyond: Option<Lsn>,
    /// How far the host has dealt with the WAL, with or without output.
    pub(super) sent: Lsn,
    /// The furthest that the standby has been told of, by data or by a keepalive.
    told: Lsn,
    has_sent_wal: bool,
    /// Whether the host has dealt with any WAL since the last poll.
    has_moved: bool,
    /// Where a bounded stream ends.
    pub(super) until: Option<Lsn>,
    /// The range that the host is working through, perhaps a message at a time.
    offered: Option<Range<Lsn>>,
    /// The last reply as it came, before it is limited to the end of the stream or of the WAL.
    pub(super) reported: Option<Positions>,
    samples: Samples,
    pub(super) waiting: Waiting,
    pub(super) began_with_truncation: bool,
    pub(super) silence: SilenceTimer,
    prompt: Prompt,
    owes_answer: bool,
    next_shutdown_ping: Option<Instant>,
}

impl Stream {
    pub(super) fn new(
        kind: Kind,
        from: Lsn,
        resumed: Resumed,
        config: &Config,
        now: Instant,
    ) -> Self {
        Self {
            kind,
            resumed,
            truncation: None,
            suspected_beyond: None,
            sent: from,
            told: resumed.known().unwrap_or(from),
            has_sent_wal: false,
            has_moved: false,
            until: None,
            offered: None,
            reported: None,
            samples: Samples::default(),
            waiting: Waiting {
                last_reply: now,
                acknowledgements: ByLevel::from_fn(|_| Acknowledgement::UpToDate),
            },
            began_with_truncation: false,
            silence: SilenceTimer::new(config.timeout, now),
            prompt: Prompt::default(),
            owes_answer: false,
            next_shutdown_ping: None,
        }
    }

    pub(super) fn sent_up_to(&mut self, lsn: Lsn) {
        self.skipped_up_to(lsn);
        (self.told, self.has_sent_wal) = (self.told.max(lsn), true);
        // A decoder delivers only what the consumer lacks.
        self.learn_resumed(lsn);
    }

    pub(super) fn skipped_up_to(&mut self, lsn: Lsn) {
        self.sent = self.sent.max(lsn);
        self.prompt.reset_backoff();
        self.has_moved = true;
    }

    fn learn_resumed(&mut self, lsn: Lsn) {
        if self.kind == Kind::Logical && lsn > self.resumed.known().unwrap_or_default() {
            self.resumed = Resumed::At(lsn);
        }
    }

    pub(super) fn can_be_asked(&self) -> bool {
        self.position_to_tell().is_some()
    }

    /// The fork, if a standby that had diverged reports WAL beyond it that we have not sent.
    pub(super) fn fork_if_never_sent(&self, reply: Positions) -> Option<Lsn> {
        let is_beyond = |end| reply.level_beyond(&Positions::all(end)).is_some();
        self.suspected_beyond.filter(|&fork| is_beyond(fork.max(self.sent)))
    }

    pub(super) fn offer(&mut self, unsent: &Range<Lsn>) {
        if self.offered.as_ref().is_none_or(|offered| self.sent >= offered.end) {
            self.offered = Some(unsent.clone());
        }
    }

    /// The position for a keepalive, or `None` if the standby might be beyond it.
    fn position_to_tell(&self) -> Option<Lsn> {
        match self.resumed {
            Resumed::At(resumed) => Some(self.sent.max(resumed)),
            Resumed::AtMost(bound) => (self.sent >= bound).then_some(self.sent),
        }
    }

    /// The least that the standby says it has, by starting where it did.
    pub(super) fn claimed(&self) -> Lsn {
        self.position_to_tell().unwrap_or(self.sent)
    }

    /// The WAL that is still to be offered, if it may be sent up to `sendable`.
    pub(super) fn unsent(&self, sendable: Lsn) -> Range<Lsn> {
        self.sent..if self.truncation.is_some() { self.sent } else { self.cap(sendable) }
    }

    /// `lsn`, or the end of a bounded stream if that comes first.
    pub(super) fn cap(&self, lsn: Lsn) -> Lsn {
        self.until.map_or(lsn, |until| lsn.min(until))
    }

    /// Whether catch-up is over. Under load the WAL grows before every poll, so `end` is never
    /// quite reached. It is then enough to have sent all that was offered, and to be close behind.
    ///
    /// A stream that is no longer gaining may never get close. It leaves catch-up only if it `is_needed`
    /// for a quorum: otherwise it could displace, under `FIRST`, a standby that is in step.
    pub(super) fn has_caught_up(&self, end: Lsn, is_needed: impl FnOnce() -> bool) -> bool {
        let behind = end.get().saturating_sub(self.sent.get());
        let keeps_up = |offered: &Range<Lsn>| {
            let was_behind = offered.end.get() - offered.start.get();
            self.sent >= offered.end
                && (behind <= CLOSE_BEHIND || (behind >= was_behind && is_needed()))
        };
        self.truncation.is_none() && (behind == 0 || self.offered.as_ref().is_some_and(keeps_up))
    }

    /// There is now WAL to send up to `end`.
    pub(super) fn wal_grew(&mut self, end: Lsn, now: Instant) {
        self.samples.record(end, now);
        let (has, before) = (self.reported, self.waiting.acknowledgements);
        self.waiting.acknowledgements = ByLevel::from_fn(|level| match before.get(level) {
            Acknowledgement::UpToDate if end > has.map_or(self.sent, |has| has.get(level)) => {
                Acknowledgement::DueSince(now)
            }
            unchanged => unchanged,
        });
    }

    pub(super) fn replied(&mut self, positions: Positions, reply_requested: bool, now: Instant) {
        self.owes_answer |= reply_requested;
        let before = self.reported.replace(positions).unwrap_or_default();
        self.learn_resumed(positions.get(Level::Flush));
        self.prompt.replied();
        if positions.level_beyond(&before).is_some() {
            self.prompt.reset_backoff();
        }
        // A level that stays at 0 is one that this kind of client does not report.
        let reported = Level::ALL.map(|level| positions.get(level)).into_iter();
        let slowest = reported.filter(|&lsn| lsn != Lsn::ZERO).min().unwrap_or_default();
        let acknowledgements = ByLevel::from_fn(|level| self.owed(level, before, positions));
        self.waiting = Waiting { last_reply: now, acknowledgements };
        self.samples.forget_up_to(slowest);
    }

    /// Since when the standby has had WAL to acknowledge at `level`, now that its reply has gone
    /// from `before` to `at`.
    fn owed(&self, level: Level, before: Positions, at: Positions) -> Acknowledgement {
        match self.waiting.acknowledgements.get(level) {
            _ if at.get(level) == Lsn::ZERO && at != Positions::default() => {
                Acknowledgement::NotReported
            }
            // Keep the moment that we have. The samples may have been thinned since, and would give
            // a later one.
            due @ Acknowledgement::DueSince(_) if at.get(level) == before.get(level) => due,
            _ => (self.samples.first_beyond(at.get(level)))
                .map_or(Acknowledgement::UpToDate, Acknowledgement::DueSince),
        }
    }

    /// Whether the standby has all that was sent: flushed, or written if it reports no flush.
    pub(super) fn is_acknowledged(&self) -> bool {
        let reported = self.reported.unwrap_or_default();
        match reported.get(Level::Flush) {
            // This consumer has been sent nothing.
            _ if self.position_to_tell().is_none() => true,
            Lsn::ZERO => reported.get(Level::Write) >= self.sent,
            flush => flush >= self.sent,
        }
    }

    /// Whether to ask for a reply: one could tell us more, and a commit, a replication slot or the
    /// stream itself may be waiting for it.
    pub(super) fn wants_reply(
        &self,
        has_caught_up: bool,
        has_vote: impl FnOnce() -> bool,
        is_awaited: impl Fn(Level) -> bool,
    ) -> bool {
        // One that was told to truncate knows that it owes a reply.
        (self.truncation.is_some() && !self.began_with_truncation)
            || (has_caught_up
                && self.owes_reply(is_awaited)
                && (self.kind == Kind::Logical || has_vote()))
    }

    /// Whether a reply could tell us more. A write or apply position that stays at 0 is taken for
    /// one that this kind of client does not report, unless a commit `is_awaited` at that level.
    fn owes_reply(&self, is_awaited: impl Fn(Level) -> bool) -> bool {
        let trails = |reported: Positions, level| match reported.get(level) {
            Lsn::ZERO if level != Level::Flush => self.sent > Lsn::ZERO && is_awaited(level),
            at => at < self.sent,
        };
        self.reported.is_none_or(|reported| Level::ALL.iter().any(|&level| trails(reported, level)))
    }

    pub(super) fn has_timed_out(&mut self, now: Instant) -> bool {
        // A consumer that cannot be pinged yet is not to blame for its silence, as long as decoding
        // goes on.
        if std::mem::take(&mut self.has_moved) && self.position_to_tell().is_none() {
            self.silence.restart(now);
        }
        self.silence.expires_at().is_some_and(|deadline| now >= deadline)
    }

    /// Says whether a keepalive is due, and if so takes it as sent.
    ///
    /// A sender gets its deadline only from here, so it cannot sleep past an announcement, a
    /// request for a reply, or a ping.
    pub(super) fn take_due(&mut self, now: Instant, situation: Situation) -> Due {
        let Situation { output, is_drained, is_shutting_down, wants_reply } = situation;
        let Some(position) = self.position_to_tell() else {
            return Due::Nothing { until: self.silence.expires_at() };
        };
        let ping = self.silence.take_ping(now);
        let shutdown_ping = is_shutting_down && self.next_shutdown_ping.is_none_or(|at| now >= at);
        let announce = self.sent > self.told && !self.is_acknowledged();
        // A standby could ask for replies without ever reading them, so answer only when output has
        // drained.
        let answer = self.owes_answer && output == Output::Ready;

        // Only a physical standby that has been sent WAL can be expected to reply by itself.
        let may_reply_unasked = self.kind == Kind::Physical && self.has_sent_wal && !announce;
        let grace = if is_drained && !may_reply_unasked { Duration::ZERO } else { GRACE };
        let ask_at = wants_reply.then(|| self.prompt.due(grace, now)).flatten();
        let ask = ask_at.is_some_and(|at| now >= at);

        if ping || shutdown_ping || announce || answer || ask {
            if shutdown_ping {
                self.next_shutdown_ping = Some(now + SHUTDOWN_PING_INTERVAL);
            }
            (self.told, self.owes_answer) = (position, false);
            let reply_requested = ping || shutdown_ping || ask;
            if reply_requested {
                self.prompt.asked();
            }
            return Due::Keepalive { position, reply_requested };
        }
        let shutdown_ping_at = self.next_shutdown_ping.filter(|_| is_shutting_down);
        let deadlines =
            [self.silence.ping_at(), self.silence.expires_at(), shutdown_ping_at, ask_at];
        Due::Nothing { until: deadlines.into_iter().flatten().min() }
    }
}
