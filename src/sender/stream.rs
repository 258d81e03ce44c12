//! One stream's progress and timers: what has been sent, and which keepalive is owed.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::lag::Samples;
use super::{Config, Output};
use crate::activity::{Acknowledgement, Lag, Waiting};
use crate::level::{ByLevel, Level, Positions};
use crate::lsn::Lsn;
use crate::silence::SilenceTimer;

/// The time between pings during a shutdown. PostgreSQL sends one after every reply, which is
/// thousands a second.
const SHUTDOWN_PING_INTERVAL: Duration = Duration::from_millis(200);

/// The most that PostgreSQL sends at once, and so about how far behind its senders start to stream.
const CLOSE_BEHIND: u64 = 128 * 1024;

/// What the timers ask of a sender.
pub(super) enum Due {
    Keepalive {
        reply_requested: bool,
    },
    /// It may sleep until this deadline, or for good if there is none.
    Nothing {
        until: Option<Instant>,
    },
}

#[derive(Debug)]
pub(super) struct Stream {
    /// How far the host has dealt with the WAL, with or without output.
    pub(super) sent: Lsn,
    /// The furthest that the standby has been told of, by data or by a keepalive.
    told: Lsn,
    /// Where a bounded stream ends.
    pub(super) until: Option<Lsn>,
    /// The last range that the host was asked to send.
    pub(super) offered: Option<Range<Lsn>>,
    /// The last reply as it came, before it is limited to the end of the stream or of the WAL.
    pub(super) reported: Option<Positions>,
    samples: Samples,
    pub(super) lags: ByLevel<Option<Lag>>,
    pub(super) waiting: Waiting,
    #[cfg(feature = "failover")]
    pub(super) follower: Option<super::follower::Follower>,
    pub(super) silence: SilenceTimer,
    owes_answer: bool,
    next_shutdown_ping: Option<Instant>,
}

impl Stream {
    pub(super) fn new(from: Lsn, until: Option<Lsn>, config: &Config, now: Instant) -> Self {
        Self {
            sent: from,
            told: from,
            until,
            offered: None,
            reported: None,
            samples: Samples::default(),
            lags: ByLevel::default(),
            waiting: Waiting {
                last_reply: now,
                acknowledgements: ByLevel::from_fn(|_| Acknowledgement::UpToDate),
            },
            #[cfg(feature = "failover")]
            follower: None,
            silence: SilenceTimer::new(config.timeout, now),
            owes_answer: false,
            next_shutdown_ping: None,
        }
    }

    pub(super) fn sent_up_to(&mut self, lsn: Lsn) {
        self.skipped_up_to(lsn);
        self.told = self.told.max(lsn);
    }

    pub(super) fn skipped_up_to(&mut self, lsn: Lsn) {
        self.sent = self.sent.max(lsn);
    }

    /// `lsn`, or the end of a bounded stream if that comes first.
    pub(super) fn cap(&self, lsn: Lsn) -> Lsn {
        self.until.map_or(lsn, |until| lsn.min(until))
    }

    /// Whether catch-up is over. Under load the WAL grows before every poll, so `end` is never
    /// quite reached. It is then enough to have sent all that was offered, and to be close behind
    /// or no longer gaining.
    pub(super) fn has_caught_up(&self, end: Lsn) -> bool {
        let behind = end.get().saturating_sub(self.sent.get());
        let keeps_up = |offered: &Range<Lsn>| {
            let was_behind = offered.end.get() - offered.start.get();
            self.sent >= offered.end && (behind <= CLOSE_BEHIND || behind >= was_behind)
        };
        behind == 0 || self.offered.as_ref().is_some_and(keeps_up)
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
        // A level that stays at 0 is one that this kind of client does not report.
        let reported = Level::ALL.map(|level| positions.get(level)).into_iter();
        let slowest = reported.filter(|&lsn| lsn != Lsn::ZERO).min().unwrap_or_default();
        // An idle standby has no lag. Without this it would show its last one for ever.
        let is_idle = before == positions && slowest >= self.sent;
        self.lags = ByLevel::from_fn(|level| {
            let at = Some(positions.get(level)).filter(|&at| at != Lsn::ZERO && !is_idle)?;
            self.samples.lag(before.get(level), at, now).map(Lag::from).or(self.lags.get(level))
        });
        let acknowledgements = ByLevel::from_fn(|level| self.owed(level, before, positions));
        self.waiting = Waiting { last_reply: now, acknowledgements };
        self.samples.forget_before(slowest);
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
            Lsn::ZERO => reported.get(Level::Write) >= self.sent,
            flush => flush >= self.sent,
        }
    }

    pub(super) fn has_timed_out(&self, now: Instant) -> bool {
        self.silence.expires_at().is_some_and(|deadline| now >= deadline)
    }

    /// Says whether a keepalive is due, and if so takes it as sent.
    ///
    /// A sender gets its deadline only from here, so it cannot sleep past an announcement or a
    /// ping.
    pub(super) fn take_due(
        &mut self,
        config: &Config,
        now: Instant,
        output: Output,
        is_shutting_down: bool,
    ) -> Due {
        let ping = self.silence.take_ping(now);
        let shutdown_ping = is_shutting_down && self.next_shutdown_ping.is_none_or(|at| now >= at);
        let announce = self.sent > self.told && !self.is_acknowledged();
        // A standby could ask for replies without ever reading them, so answer only when output has
        // drained.
        let answer = self.owes_answer && output == Output::Ready;

        if ping || shutdown_ping || announce || answer {
            if shutdown_ping {
                self.next_shutdown_ping = Some(now + SHUTDOWN_PING_INTERVAL);
            }
            (self.told, self.owes_answer) = (self.sent, false);
            let reply_requested =
                ping || shutdown_ping || (announce && config.announcements_request_reply);
            return Due::Keepalive { reply_requested };
        }
        let shutdown_ping_at = self.next_shutdown_ping.filter(|_| is_shutting_down);
        let deadlines = [self.silence.ping_at(), self.silence.expires_at(), shutdown_ping_at];
        Due::Nothing { until: deadlines.into_iter().flatten().min() }
    }
}
