//! One connection's progress and timers: which message is owed, and when the peer is given up.

use std::collections::VecDeque;
use std::time::Instant;

use super::Config;
use crate::failover::LogEnd;
use crate::level::Positions;
use crate::lsn::Lsn;
use crate::sender::StandbyMessage;
use crate::silence::SilenceTimer;

/// How many of the primary's published ends are remembered. A standby that is further behind than
/// that reports its flush in larger steps.
const MOST_ENDS_AHEAD: usize = 1024;

#[derive(Debug)]
pub(super) struct Link {
    pub(super) phase: Phase,
    /// The log that a new primary is fetching. `None` for a standby that follows one.
    pub(super) fetching: Option<LogEnd>,
    /// The primary's flush watermark. It may be beyond our log.
    pub(super) confirmed: Lsn,
    /// Ends of WAL that the primary has published and our log has yet to reach, in rising order.
    ends_ahead: VecDeque<Lsn>,
    pub(super) owes_answer: bool,
    /// Whether the host has done a disk task since the last poll. It was not listening meanwhile,
    /// so the silence timer starts again.
    pub(super) was_busy: bool,
    /// `None` until the first reply, before which no WAL may come.
    replied: Option<Positions>,
    pub(super) silence: SilenceTimer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    OwesHello,
    AwaitsWelcome,
    Streaming {
        /// The end of the peer's log at the welcome.
        inherited: Lsn,
    },
}

impl Link {
    pub(super) fn new(fetching: Option<LogEnd>, config: &Config, now: Instant) -> Self {
        Self {
            phase: Phase::OwesHello,
            fetching,
            confirmed: Lsn::ZERO,
            ends_ahead: VecDeque::new(),
            owes_answer: false,
            was_busy: false,
            replied: None,
            silence: SilenceTimer::new(config.timeout, now),
        }
    }

    pub(super) fn has_replied(&self) -> bool {
        self.replied.is_some()
    }

    /// Notes that the primary's WAL has ended at `wal_end`, and returns the last such end that a
    /// log of `log_end` has newly reached.
    pub(super) fn pass_published_ends(&mut self, wal_end: Lsn, log_end: Lsn) -> Option<Lsn> {
        // Only a primary's ends are ends of records. A log that is fetched from a standby may end
        // anywhere.
        if self.fetching.is_none() && self.ends_ahead.back().is_none_or(|&last| last < wal_end) {
            self.ends_ahead.truncate(MOST_ENDS_AHEAD - 1);
            self.ends_ahead.push_back(wal_end);
        }
        let reached = self.ends_ahead.partition_point(|&end| end <= log_end);
        self.ends_ahead.drain(..reached).next_back()
    }

    fn may_ping(&self) -> bool {
        self.has_replied() && self.fetching.is_none()
    }

    /// The next deadline of a link that owes no reply now.
    pub(super) fn next_timer(&self) -> Option<Instant> {
        self.silence.ping_at().filter(|_| self.may_ping()).or(self.silence.expires_at())
    }

    /// The reply that is due, if there is one. It is then taken as sent.
    pub(super) fn reply(&mut self, positions: Positions, now: Instant) -> Option<StandbyMessage> {
        let ping = self.may_ping() && self.silence.take_ping(now);
        // A node that hands its log on waits for the first reply, and reads no other.
        let has_news =
            self.fetching.is_none() && (self.owes_answer || self.replied != Some(positions));
        if self.has_replied() && !has_news && !ping {
            return None;
        }
        (self.replied, self.owes_answer) = (Some(positions), false);
        Some(StandbyMessage::Reply { positions, time: Default::default(), reply_requested: ping })
    }
}
