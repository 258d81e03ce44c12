//! What to report upstream, and when. It has no I/O and no clock.

use std::time::{Duration, Instant};

use syncrep::{Level, Lsn, Positions};

/// The soonest that an unchanged report is repeated. A primary that is shutting down pings again
/// after every reply, so answering at once would be thousands of round trips a second.
const SHORTEST_REPEAT: Duration = Duration::from_millis(100);
const LONGEST_REPEAT: Duration = Duration::from_secs(1);

/// What may be reported upstream: at each level, the watermark or our own synced position,
/// whichever is lower. The primary acknowledges commits on this alone.
///
/// The primary also copies our flush into its slot, backwards too. So until the flush is back at
/// `slot_position`, we say that nothing is known, at any level.
pub fn truthful(watermarks: Positions, synced: Lsn, slot_position: Lsn) -> Positions {
    let [write, flush, apply] = Level::ALL.map(|level| watermarks.get(level).min(synced));
    if flush < slot_position || flush == Lsn::ZERO {
        return Positions::default();
    }
    Positions::new(write, flush, apply)
}

pub struct Pacer {
    reported: Positions,
    reported_at: Instant,
    repeat_after: Duration,
    has_caught_up: bool,
    /// When the current run of pings, each straight after our answer, began.
    pinged_since: Option<Instant>,
    is_pinged: bool,
}

impl Pacer {
    pub fn new(now: Instant) -> Self {
        Self {
            reported: Positions::default(),
            reported_at: now,
            repeat_after: Duration::ZERO,
            has_caught_up: false,
            pinged_since: None,
            is_pinged: false,
        }
    }

    pub fn next_repeat(&self) -> Instant {
        self.reported_at + self.repeat_after
    }

    /// Whether to send `positions` now. If so, they are taken as sent.
    pub fn is_due(&mut self, positions: Positions, now: Instant) -> bool {
        if positions == self.reported && now < self.next_repeat() {
            return false;
        }
        if !std::mem::take(&mut self.is_pinged) || positions != self.reported {
            self.pinged_since = None;
        }
        (self.reported, self.reported_at) = (positions, now);
        self.repeat_after = (self.repeat_after * 2).clamp(SHORTEST_REPEAT, LONGEST_REPEAT);
        true
    }

    /// The primary ignores reports until it has sent all its WAL, so they are soon repeated.
    pub fn caught_up(&mut self) {
        if !std::mem::replace(&mut self.has_caught_up, true) {
            self.repeat_after = SHORTEST_REPEAT;
        }
    }

    /// Notes a ping at `position`. Returns for how long the primary has kept pinging for a position
    /// that we cannot confirm, as it does while it shuts down.
    pub fn pinged(&mut self, position: Lsn, now: Instant) -> Duration {
        (self.is_pinged, self.repeat_after) = (true, SHORTEST_REPEAT);
        if self.reported.get(Level::Flush) >= position {
            self.pinged_since = None;
        }
        now - *self.pinged_since.get_or_insert(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn positions(offsets: [u64; 3]) -> Positions {
        Positions::new(offsets[0].into(), offsets[1].into(), offsets[2].into())
    }

    #[test]
    fn every_level_is_capped_at_what_is_synced() {
        let report = |marks| truthful(positions(marks), Lsn::new(50), Lsn::new(20));
        assert_eq!(report([90, 80, 70]), positions([50; 3]));
        assert_eq!(report([90, 20, 0]), positions([50, 20, 0]));
        assert_eq!(report([90, 19, 19]), positions([0; 3]));
    }

    #[test]
    fn a_ping_after_every_answer_gets_ten_answers_a_second() {
        let start = Instant::now();
        let (mut pacer, mut answers, mut pestered) = (Pacer::new(start), 0, Duration::ZERO);
        for now in (0..1000).map(|millis| start + Duration::from_millis(millis)) {
            if pacer.is_due(positions([5; 3]), now) {
                answers += 1;
                pestered = pacer.pinged(Lsn::new(9), now);
            }
        }
        assert_eq!((answers, pestered), (10, Duration::from_millis(900)));
        assert!(pacer.is_due(positions([6; 3]), start + pestered), "news is never held back");
        assert_eq!(pacer.pinged(Lsn::new(9), start + pestered), Duration::ZERO);
    }
}
