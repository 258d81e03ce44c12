//! Whether a client's positions can be believed.
//!
//! A position says how much WAL a client has, but not whose. These clients would confirm commits
//! that they lack:
//!
//! - A fresh `pg_receivewal` reports all the WAL before its start as flushed. So a client that
//!   reports no apply position votes only if it has skipped nothing that is still unconfirmed.
//! - After a change of timeline, `pg_receivewal` goes on reporting its flush on the old one, which
//!   may be beyond the fork. We can tell, because its write position is then below its flush.
//! - A standby that has run as a primary has WAL of its own at our positions. It flushes ours on
//!   top of that, and only its replay notices, which then ends the connection. So a standby is *on
//!   trial*, without a vote, until it has replayed some of what we sent. A trial also ends after a
//!   time in which replay would have failed, or a standby whose replay is paused would never vote.

use std::time::{Duration, Instant};

use syncrep::{Level, Lsn, Positions};

/// How long a trial lasts once the standby has acknowledged WAL beyond its replay.
const TRIAL_ONCE_ACKNOWLEDGED: Duration = Duration::from_secs(1);
/// How long it lasts once such WAL has been sent, whatever the standby says.
const TRIAL_ONCE_SENT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Vote {
    is_excluded: bool,
    /// Where its stream began.
    from: Lsn,
    /// The restart position of its slot when the stream began.
    slot: Option<Lsn>,
    /// Whether it is known to have the WAL before `from`, or that WAL no longer needs a vote.
    has_earlier_wal: bool,
    replay: Replay,
    /// An archiver's flush position that is of another timeline, until it reports a new one.
    stale_flush: Option<Lsn>,
    pub reported: Option<Positions>,
}

#[derive(Clone, Copy, Debug)]
enum Replay {
    NotReported,
    OnTrial {
        /// Its first apply position.
        at: Lsn,
        /// Whether our WAL has ended exactly there, so that it had nothing to replay. Other WAL is
        /// most unlikely to end at the same byte, unless that is the end of a segment.
        was_level: bool,
        ends: Option<Instant>,
    },
    Proven,
}

/// What the server's log looks like just now.
#[derive(Clone, Copy, Debug)]
pub struct Log {
    pub end: Lsn,
    pub sent: Lsn,
    pub confirmed: Lsn,
    pub unseen_floor: Lsn,
    pub segment_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Its positions count as far as this.
    CountsUpTo(Lsn),
    Excluded,
    SkippedWal,
    OnTrial,
    BelowFloor,
}

impl Vote {
    /// `slot` is the restart position of its slot, if it has one. `has_up_to` is how far its
    /// earlier streams on this connection have taken it, with no gap.
    pub fn new(is_excluded: bool, from: Lsn, slot: Option<Lsn>, has_up_to: Lsn) -> Self {
        let has_earlier_wal = from <= has_up_to.max(slot.unwrap_or_default());

        Self {
            is_excluded,
            from,
            slot,
            has_earlier_wal,
            stale_flush: None,
            replay: Replay::NotReported,
            reported: None,
        }
    }

    pub fn replied(&mut self, positions: Positions) {
        self.reported = Some(positions);
        self.replay = match (self.replay, positions.get(Level::Apply)) {
            (Replay::NotReported, at) if at != Lsn::ZERO => {
                Replay::OnTrial { at, was_level: false, ends: None }
            }
            (Replay::OnTrial { at, .. }, applied) if applied > at => Replay::Proven,
            (unchanged, _) => unchanged,
        };
        let flush = positions.get(Level::Flush);
        let is_stale = flush > positions.get(Level::Write) || self.stale_flush == Some(flush);
        self.stale_flush = (self.is_archiver() && is_stale).then_some(flush);
    }

    /// Its last reply, less a flush that is not of this timeline.
    pub fn positions(&self) -> Positions {
        let [write, flush, apply] =
            Level::ALL.map(|level| self.reported.unwrap_or_default().get(level));
        Positions::new(
            write,
            if self.stale_flush.is_some() { flush.min(self.from) } else { flush },
            apply,
        )
    }

    /// Whether it has replied, and applies nothing.
    pub fn is_archiver(&self) -> bool {
        self.reported.is_some() && matches!(self.replay, Replay::NotReported)
    }

    /// The furthest that it says it has.
    pub fn claimed(&self) -> Lsn {
        Level::ALL.map(|level| self.positions().get(level)).into_iter().fold(self.from, Lsn::max)
    }

    /// When the verdict may change by itself.
    pub fn deadline(&self) -> Option<Instant> {
        if let Replay::OnTrial { ends, .. } = self.replay { ends } else { None }
    }

    pub fn review(&mut self, log: Log, now: Instant) -> Verdict {
        self.has_earlier_wal |= self.from <= log.confirmed;
        let claimed = self.claimed();
        if let Replay::OnTrial { at, was_level, ends } = &mut self.replay {
            // Any two servers that have switched segments end alike. That is harmless where the WAL
            // is confirmed already, or the standby's slot shows that it has had ours.
            let could_be_chance = at.get().is_multiple_of(log.segment_bytes)
                && *at > log.confirmed.max(self.slot.unwrap_or_default());
            *was_level |= *at == log.end && !could_be_chance;
            if log.sent > *at {
                let left = if claimed > *at { TRIAL_ONCE_ACKNOWLEDGED } else { TRIAL_ONCE_SENT };
                *ends = Some(ends.map_or(now + left, |ends| ends.min(now + left)));
            }
            if ends.is_some_and(|ends| now >= ends) {
                self.replay = Replay::Proven;
            }
        }
        let flushed = self.positions().get(Level::Flush);
        match self.believed_up_to() {
            _ if self.is_excluded => Verdict::Excluded,
            Err(doubt) => doubt,
            Ok(_) if flushed < log.unseen_floor => Verdict::BelowFloor,
            Ok(cap) => Verdict::CountsUpTo(cap),
        }
    }

    /// How far its positions are taken for our own WAL, vote or no vote.
    pub fn believed_up_to(&self) -> Result<Lsn, Verdict> {
        match self.replay {
            Replay::NotReported if !self.has_earlier_wal => Err(Verdict::SkippedWal),
            Replay::NotReported | Replay::Proven => Ok(Lsn::MAX),
            Replay::OnTrial { at, was_level: true, .. } => Ok(at),
            Replay::OnTrial { .. } => Err(Verdict::OnTrial),
        }
    }

    pub fn start(&self) -> Lsn {
        self.from
    }

    /// The restart position of its slot when the stream began.
    pub fn slot(&self) -> Option<Lsn> {
        self.slot
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A standby whose replay stands at 100. Times are in milliseconds.
    struct Trial(Vote, Instant);

    impl Trial {
        fn new() -> Self {
            let mut trial = Self(Vote::new(false, Lsn::ZERO, None, Lsn::ZERO), Instant::now());
            trial.reply(100, 100);
            trial
        }

        fn reply(&mut self, flush: u64, apply: u64) {
            self.0.replied(Positions::new(flush.into(), flush.into(), apply.into()));
        }

        fn verdict(&mut self, millis: u64, end: u64) -> Verdict {
            let log = Log {
                end: end.into(),
                sent: end.into(),
                confirmed: Lsn::ZERO,
                unseen_floor: Lsn::ZERO,
                segment_bytes: 1 << 20,
            };
            self.0.review(log, self.1 + Duration::from_millis(millis))
        }
    }

    const ALL: Verdict = Verdict::CountsUpTo(Lsn::MAX);

    #[test]
    fn flushing_is_not_enough_and_replaying_is() {
        let mut trial = Trial::new();
        trial.reply(200, 100);
        assert_eq!(trial.verdict(0, 200), Verdict::OnTrial);
        trial.reply(200, 108);
        assert_eq!(trial.verdict(1, 200), ALL);
    }

    #[test]
    fn a_paused_standby_passes_a_second_after_it_has_acknowledged_more() {
        let mut trial = Trial::new();
        assert_eq!([trial.verdict(0, 200), trial.verdict(5000, 200)], [Verdict::OnTrial; 2]);
        trial.reply(200, 100);
        assert_eq!(
            [5000, 5999, 6000].map(|at| trial.verdict(at, 200)),
            [Verdict::OnTrial, Verdict::OnTrial, ALL]
        );
    }

    #[test]
    fn one_that_is_level_counts_that_far_and_one_that_is_ahead_not_at_all() {
        let mut trial = Trial::new();
        assert_eq!([trial.verdict(0, 50), trial.verdict(99_000, 50)], [Verdict::OnTrial; 2]);
        assert_eq!(trial.verdict(99_000, 100), Verdict::CountsUpTo(Lsn::new(100)));
        trial.reply(200, 100);
        assert_eq!(trial.verdict(99_001, 200), Verdict::CountsUpTo(Lsn::new(100)));
    }
}
