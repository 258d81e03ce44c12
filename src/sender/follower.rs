//! What a stream adds when it began from the standby's history: it tells the standby what is
//! confirmed.

use std::task::Waker;
use std::time::Instant;

use super::{Config, Step};
use crate::coordinator::{SyncRep, Wait};
use crate::level::Level;
use crate::lsn::Lsn;

#[derive(Debug)]
pub(super) struct Follower {
    /// The flush watermark as of the last output.
    told: Lsn,
    told_at: Instant,
    /// A wait for the watermark to pass `told`. It is only started once the stream has gone quiet,
    /// so that a busy sender is not woken by every commit.
    rise: Option<Wait<()>>,
}

impl Follower {
    pub(super) fn new(now: Instant) -> Self {
        Self { told: Lsn::ZERO, told_at: now, rise: None }
    }

    pub(super) fn told(&self) -> Lsn {
        self.told
    }

    /// Takes the current watermark, for the host to send with the output of `step`.
    pub(super) fn announce_with(&mut self, step: Step, rep: &SyncRep, now: Instant) -> Step {
        (self.told, self.told_at, self.rise) = (rep.watermark(Level::Flush), now, None);
        step
    }

    /// Decides whether a sender with no WAL to send sleeps until `deadline`, or sends a keepalive
    /// to say that more is confirmed.
    pub(super) fn sleep_or_announce(
        &mut self,
        rep: &SyncRep,
        config: &Config,
        sent: Lsn,
        deadline: Option<Instant>,
        now: Instant,
        waker: &Waker,
    ) -> Step {
        let due = self.told_at.checked_add(config.confirmation_delay);
        let Some(due) = due.filter(|_| self.told < sent) else { return Step::Sleep(deadline) };
        if now < due {
            return Step::Sleep(Some(deadline.map_or(due, |deadline| deadline.min(due))));
        }
        while rep.watermark(Level::Flush) <= self.told {
            let next = Lsn::new(self.told.get() + 1);
            let rise = self.rise.get_or_insert_with(|| rep.watch(next, Level::Flush));
            if rise.poll_with(waker).is_pending() || rep.is_closed() {
                return Step::Sleep(deadline);
            }
            self.rise = None;
        }
        self.announce_with(Step::Keepalive { position: sent, reply_requested: false }, rep, now)
    }
}
