//! Turns a standby's positions into how long ago the sender first had that WAL.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::lsn::Lsn;

const MOST_SAMPLES: usize = 512;

/// Thinning leaves no gap in time that is longer than 1/8 of its age, so a lag is never too low by
/// more than 1/8. The gaps grow geometrically: ten years take under 480 samples.
const GAPS_PER_AGE: u32 = 8;
const SHORTEST_GAP: Duration = Duration::from_micros(100);

/// Ends of the WAL, each with the time at which the sender first saw it, oldest first.
#[derive(Debug, Default)]
pub(super) struct Samples(VecDeque<(Lsn, Instant)>);

impl Samples {
    pub(super) fn record(&mut self, wal_end: Lsn, now: Instant) {
        if self.0.len() >= MOST_SAMPLES {
            self.thin(now);
        }
        self.0.push_back((wal_end, now));
    }

    /// Keeps the first sample and the last, and between them as few as the gaps allow.
    fn thin(&mut self, now: Instant) {
        let (samples, mut kept) = (&mut self.0, 1);
        for index in 1..samples.len() {
            let is_needed = samples.get(index + 1).is_none_or(|&(_, next)| {
                let longest =
                    (now.saturating_duration_since(next) / GAPS_PER_AGE).max(SHORTEST_GAP);
                next.saturating_duration_since(samples[kept - 1].1) > longest
            });
            if is_needed {
                samples[kept] = samples[index];
                kept += 1;
            }
        }
        samples.truncate(kept);
    }

    /// When the sender first had WAL beyond `lsn`, if it has had any.
    pub(super) fn first_beyond(&self, lsn: Lsn) -> Option<Instant> {
        self.0.get(self.0.partition_point(|&(sample, _)| sample <= lsn)).map(|&(_, time)| time)
    }

    /// No reply can bring the samples up to `lsn` back into use.
    pub(super) fn forget_up_to(&mut self, lsn: Lsn) {
        self.0.drain(..self.0.partition_point(|&(sample, _)| sample <= lsn));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stuck_standby_costs_bounded_memory_and_keeps_its_lag() {
        let (mut samples, start) = (Samples::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        (1..100_000).for_each(|n| samples.record(Lsn::new(n + 1), at(n)));
        assert!(samples.0.len() <= MOST_SAMPLES);
        let stuck = Lsn::new(1);
        assert_eq!(samples.first_beyond(stuck), Some(at(1)));
    }

    /// Gaps just over half of the longest are the worst case: no two of them can be joined.
    #[test]
    fn ten_years_of_the_worst_spacing_can_be_thinned() {
        let mut age = Duration::from_secs(10 * 366 * 86_400);
        let (mut samples, now) = (Samples::default(), Instant::now() + age);
        while let Some(younger) = age.checked_sub((age / GAPS_PER_AGE).max(SHORTEST_GAP) * 51 / 100)
        {
            samples.0.push_back((Lsn::ZERO, now - age));
            age = younger;
        }
        samples.thin(now);
        assert!(samples.0.len() < 480, "{}", samples.0.len());
    }
}
