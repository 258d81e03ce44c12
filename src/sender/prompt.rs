//! When to ask a standby for a reply that it owes.
//!
//! Some clients reply only when they are asked, and any reply can be lost with its connection. A
//! commit would then wait for the ping, which is half a timeout away. So a sender asks, within
//! these bounds:
//!
//! - At most one request is outstanding, so requests do not pile up for a standby that is frozen.
//! - An answer that shows no progress doubles the time until the next request, so a standby whose
//!   replay is paused is asked once a second.

use std::time::{Duration, Instant};

/// How long a standby that was sent WAL gets to reply unasked. Most do, and asking each time would
/// double the messages.
pub(super) const GRACE: Duration = Duration::from_millis(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Prompt {
    /// Since when a reply has been wanted, and none has come.
    wanted_since: Option<Instant>,
    is_unanswered: bool,
    backoff: Duration,
}

impl Prompt {
    /// When to ask for a reply that is wanted `now`, or `None` if it has been asked for.
    pub(super) fn due(&mut self, grace: Duration, now: Instant) -> Option<Instant> {
        let since = *self.wanted_since.get_or_insert(now);
        (!self.is_unanswered).then(|| since + grace.max(self.backoff))
    }

    pub(super) fn asked(&mut self) {
        self.is_unanswered = true;
    }

    pub(super) fn replied(&mut self) {
        if std::mem::take(&mut self.is_unanswered) {
            self.backoff = (2 * self.backoff.max(GRACE)).min(LONGEST_BACKOFF);
        }
        self.wanted_since = None;
    }

    /// Either end has got further, so a request is worth making soon.
    pub(super) fn reset_backoff(&mut self) {
        self.backoff = Duration::ZERO;
    }
}
