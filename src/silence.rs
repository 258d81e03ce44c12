//! The timer with which each end of a stream notices that the other has gone silent.

use std::time::{Duration, Instant};

/// After half of the timeout without a message, one ping becomes due. After all of it, the
/// connection ends. Without a timeout, neither happens.
#[derive(Debug)]
pub(crate) struct SilenceTimer {
    timeout: Option<Duration>,
    started_at: Instant,
    has_pinged: bool,
}

impl SilenceTimer {
    pub(crate) fn new(timeout: Option<Duration>, now: Instant) -> Self {
        Self { timeout, started_at: now, has_pinged: false }
    }

    pub(crate) fn restart(&mut self, now: Instant) {
        *self = Self::new(self.timeout, now);
    }

    /// When the ping is due, unless it has been sent.
    pub(crate) fn ping_at(&self) -> Option<Instant> {
        self.started_at.checked_add(self.timeout? / 2).filter(|_| !self.has_pinged)
    }

    /// Whether the ping is due. If so, the caller must send it.
    pub(crate) fn take_ping(&mut self, now: Instant) -> bool {
        let is_due = self.ping_at().is_some_and(|at| now >= at);
        self.has_pinged |= is_due;
        is_due
    }

    pub(crate) fn expires_at(&self) -> Option<Instant> {
        self.started_at.checked_add(self.timeout?)
    }
}
