//! When commits arrive and are due, and the loop that keeps to that.
//!
//! The schedule is fixed beforehand, and nothing that is measured can move it. A benchmark that
//! started each commit only after the last had ended would count a stall once, and leave out all the
//! commits that should have been made meanwhile. That is known as coordinated omission.

use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

/// A sleep may run this much too long, so the rest of a wait is spent yielding.
const SLEEP_MARGIN: Duration = Duration::from_micros(500);

#[derive(Debug)]
pub struct Schedule {
    /// From the start, in ascending order.
    arrivals: Vec<Duration>,
    round_trip: Duration,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    /// The commit of this number is written.
    Arrival { number: usize, due: Instant },
    /// The standbys reply. If this is late, it covers every commit that is due by now.
    Replies(Range<usize>),
}

impl Schedule {
    /// Poisson arrivals for `length`. Even gaps could fall into step with the round trip.
    pub fn new(rate: f64, length: Duration, round_trip: Duration, rng: &mut fastrand::Rng) -> Self {
        let next =
            |&last: &Duration| Some(last + Duration::from_secs_f64(-(1.0 - rng.f64()).ln() / rate));
        let arrivals = std::iter::successors(Some(Duration::ZERO), next);
        Self { arrivals: arrivals.take_while(|&at| at <= length).collect(), round_trip }
    }

    pub fn commits(&self) -> usize {
        self.arrivals.len()
    }

    /// Calls `handle` with each event, as soon after its time as can be.
    pub fn play(&self, start: Instant, mut handle: impl FnMut(Event)) {
        let due = |arrival: Duration| start + arrival + self.round_trip;
        let (mut arrived, mut replied) = (0, 0);
        while replied < self.commits() {
            let next_reply = due(self.arrivals[replied]);
            let next_arrival = self.arrivals.get(arrived).map(|&arrival| start + arrival);
            match next_arrival.filter(|&at| at < next_reply || arrived == replied) {
                Some(at) => {
                    wait_until(at);
                    handle(Event::Arrival { number: arrived, due: due(self.arrivals[arrived]) });
                    arrived += 1;
                }
                None => {
                    let now = wait_until(next_reply);
                    let end = self.arrivals[..arrived].partition_point(|&it| due(it) <= now);
                    handle(Event::Replies(replied..end));
                    replied = end;
                }
            }
        }
    }
}

/// Returns the time.
fn wait_until(moment: Instant) -> Instant {
    loop {
        let now = Instant::now();
        match moment.checked_duration_since(now).map(|left| left.checked_sub(SLEEP_MARGIN)) {
            None => return now,
            Some(None) => thread::yield_now(),
            Some(Some(long)) => thread::sleep(long),
        }
    }
}
