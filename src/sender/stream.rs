//! One stream's progress and timers: what has been sent, and which keepalive is owed.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::lag::History;
use super::{Config, Output};
use crate::activity::{Acknowledgement, Lag, Waiting};
use crate::level::{ByLevel, Level, Positions};
use crate::lsn::Lsn;

/// Between the pings of a shutdown. PostgreSQL sends one after every reply: thousands a second.
const SHUTDOWN_PING_INTERVAL: Duration = Duration::from_millis(200);

/// The most that PostgreSQL sends at once, and so about how far behind its senders start to stream.
const CLOSE_BEHIND: u64 = 128 * 1024;

#[derive(Debug)]
pub(super) struct Stream {
    pub(super) sent: Lsn,
    /// The furthest that the standby has been told of, by data or by a keepalive.
    told: Lsn,
    pub(super) until: Lsn,
    /// The last range that the host was asked to send.
    pub(super) offered: Option<Range<Lsn>>,
    /// The last reply, before any cap.
    pub(super) reported: Option<Positions>,
    history: History,
    pub(super) lags: ByLevel<Option<Lag>>,
    pub(super) waiting: Waiting,
    #[cfg(feature = "failover")]
    pub(super) follower: Option<super::follower::Follower>,
    heard_at: Instant,
    /// Whether the liveness ping has gone out since then. An announcement never sets this.
    pinged: bool,
    owes_answer: bool,
    next_shutdown_ping: Option<Instant>,
}

impl Stream {
    pub(super) fn new(from: Lsn, until: Lsn, now: Instant) -> Self {
        Self {
            sent: from,
            told: from,
            until,
            offered: None,
            reported: None,
            history: History::default(),
            lags: ByLevel::default(),
            waiting: Waiting {
                last_reply: now,
                acknowledgements: ByLevel::from_fn(|_| Acknowledgement::UpToDate),
            },
            #[cfg(feature = "failover")]
            follower: None,
            heard_at: now,
            pinged: false,
            owes_answer: false,
            next_shutdown_ping: None,
        }
    }

    pub(super) fn advance(&mut self, to: Lsn, with_output: bool) {
        self.sent = self.sent.max(to);
        if with_output {
            self.told = self.told.max(to);
        }
    }

    /// Whether it is as near to `end` as it will get. Under load the WAL grows before every poll, so
    /// it is enough to have sent all that was offered, and to be close behind or no longer gaining.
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
        self.history.record(end, now);
        let (has, before) = (self.reported, self.waiting.acknowledgements);
        self.waiting.acknowledgements = ByLevel::from_fn(|level| match before.get(level) {
            Acknowledgement::UpToDate if end > has.map_or(self.sent, |has| has.get(level)) => {
                Acknowledgement::DueSince(now)
            }
            unchanged => unchanged,
        });
    }

    pub(super) fn heard(&mut self, now: Instant) {
        (self.heard_at, self.pinged) = (now, false);
    }

    pub(super) fn replied(&mut self, positions: Positions, reply_requested: bool, now: Instant) {
        self.owes_answer |= reply_requested;
        let before = self.reported.replace(positions).unwrap_or_default();
        // A level that stays at 0 is one that this kind of client does not report.
        let reported = Level::ALL.map(|level| positions.get(level)).into_iter();
        let slowest = reported.filter(|&lsn| lsn != Lsn::ZERO).min().unwrap_or_default();
        // Otherwise an idle standby would show its last lag for ever.
        let is_idle = before == positions && slowest >= self.sent;
        self.lags = ByLevel::from_fn(|level| {
            let at = Some(positions.get(level)).filter(|&at| at != Lsn::ZERO && !is_idle)?;
            self.history.lag(before.get(level), at, now).map(Lag::from).or(self.lags.get(level))
        });
        let acknowledgements = ByLevel::from_fn(|level| self.owed(level, before, positions));
        self.waiting = Waiting { last_reply: now, acknowledgements };
        self.history.forget_before(slowest);
    }

    /// What the standby owes at `level`, now that its reply has gone from `before` to `at`.
    fn owed(&self, level: Level, before: Positions, at: Positions) -> Acknowledgement {
        match self.waiting.acknowledgements.get(level) {
            _ if at.get(level) == Lsn::ZERO && at != Positions::default() => {
                Acknowledgement::NotReported
            }
            // The history may have been thinned since, and would then give a later moment.
            due @ Acknowledgement::DueSince(_) if at.get(level) == before.get(level) => due,
            _ => (self.history.first_beyond(at.get(level)))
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

    fn after_silence(&self, config: &Config, halves: u32) -> Option<Instant> {
        self.heard_at.checked_add((config.timeout? / 2).checked_mul(halves)?)
    }

    pub(super) fn has_timed_out(&self, config: &Config, now: Instant) -> bool {
        self.after_silence(config, 2).is_some_and(|deadline| now >= deadline)
    }

    /// The only source of a sleep deadline, and it gives none while a keepalive is owed. It then
    /// takes that keepalive as sent, and says whether it must ask for a reply.
    pub(super) fn sleep_deadline(
        &mut self,
        config: &Config,
        now: Instant,
        output: Output,
        is_shutting_down: bool,
    ) -> Result<Option<Instant>, bool> {
        let ping_at = self.after_silence(config, 1).filter(|_| !self.pinged);
        let ping = ping_at.is_some_and(|at| now >= at);
        let shutdown_ping = is_shutting_down && self.next_shutdown_ping.is_none_or(|at| now >= at);
        let announce = self.sent > self.told && !self.is_acknowledged();
        // A standby could ask without end, so answers wait until it reads.
        let answer = self.owes_answer && output == Output::Ready;

        if ping || shutdown_ping || announce || answer {
            self.pinged |= ping;
            if shutdown_ping {
                self.next_shutdown_ping = Some(now + SHUTDOWN_PING_INTERVAL);
            }
            (self.told, self.owes_answer) = (self.sent, false);
            return Err(ping || shutdown_ping || (announce && config.announcements_request_reply));
        }
        let shutdown_ping_at = self.next_shutdown_ping.filter(|_| is_shutting_down);
        Ok([ping_at, self.after_silence(config, 2), shutdown_ping_at].into_iter().flatten().min())
    }
}
