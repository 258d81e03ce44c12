//! One connection's progress and timers: which message is owed, and when the peer is given up.

use std::collections::VecDeque;
use std::time::Instant;

use super::Config;
use crate::failover::LogEnd;
use crate::level::Positions;
use crate::lsn::Lsn;
use crate::sender::StandbyMessage;

/// A standby that is further behind than this many of the primary's writes reports less often.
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
    /// Whether the host has been at its disk since the last poll, and so has not been listening.
    pub(super) was_busy: bool,
    /// `None` until the first reply, before which no WAL may come.
    replied: Option<Positions>,
    heard_at: Instant,
    pinged: bool,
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
    pub(super) fn new(fetching: Option<LogEnd>, now: Instant) -> Self {
        Self {
            phase: Phase::OwesHello,
            fetching,
            confirmed: Lsn::ZERO,
            ends_ahead: VecDeque::new(),
            owes_answer: false,
            was_busy: false,
            replied: None,
            heard_at: now,
            pinged: false,
        }
    }

    pub(super) fn has_replied(&self) -> bool {
        self.replied.is_some()
    }

    /// Notes that the primary's WAL has ended at `wal_end`, and returns the last such end that a log
    /// of `log_end` has newly reached.
    pub(super) fn pass_published_ends(&mut self, wal_end: Lsn, log_end: Lsn) -> Option<Lsn> {
        // The log that a standby hands on may end anywhere.
        if self.fetching.is_none() && self.ends_ahead.back().is_none_or(|&last| last < wal_end) {
            self.ends_ahead.truncate(MOST_ENDS_AHEAD - 1);
            self.ends_ahead.push_back(wal_end);
        }
        let reached = self.ends_ahead.partition_point(|&end| end <= log_end);
        self.ends_ahead.drain(..reached).next_back()
    }

    pub(super) fn heard(&mut self, now: Instant) {
        (self.heard_at, self.pinged) = (now, false);
    }

    fn after_silence(&self, config: &Config, halves: u32) -> Option<Instant> {
        self.heard_at.checked_add((config.timeout? / 2).checked_mul(halves)?)
    }

    fn ping_at(&self, config: &Config) -> Option<Instant> {
        let may_ping = self.has_replied() && self.fetching.is_none() && !self.pinged;
        self.after_silence(config, 1).filter(|_| may_ping)
    }

    pub(super) fn gives_up_at(&self, config: &Config) -> Option<Instant> {
        self.after_silence(config, 2)
    }

    /// For a link that owes no reply now.
    pub(super) fn next_timer(&self, config: &Config) -> Option<Instant> {
        self.ping_at(config).or(self.gives_up_at(config))
    }

    /// Takes the reply that is owed as sent, if one is.
    pub(super) fn reply(
        &mut self,
        positions: Positions,
        config: &Config,
        now: Instant,
    ) -> Option<StandbyMessage> {
        let ping = self.ping_at(config).is_some_and(|at| now >= at);
        // A node that hands its log on waits for the first reply, and reads no other.
        let has_news =
            self.fetching.is_none() && (self.owes_answer || self.replied != Some(positions));
        if self.has_replied() && !has_news && !ping {
            return None;
        }
        (self.replied, self.owes_answer, self.pinged) =
            (Some(positions), false, self.pinged || ping);
        Some(StandbyMessage::Reply { positions, time: Default::default(), reply_requested: ping })
    }
}
