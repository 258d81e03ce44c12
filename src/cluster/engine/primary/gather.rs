//! Decides when the queued records become a batch. It only saves time: any moment would be safe.
//!
//! Say 64 committers each wait for their last commit. If the first to come back got a sync to
//! itself, the rest would miss it. They would split into groups that take turns, and each commit
//! would last two or three syncs. So a small batch is held:
//!
//! 1. while our own log is syncing, since it could not begin anyway;
//! 2. until the last batch is confirmed, if that usually follows soon. A standby that is far away
//!    has several batches on their way instead;
//! 3. while the committers of that batch keep coming back.
//!
//! A full message goes at once, so that the network and the disks work side by side.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::cluster::engine::outside::Outside;
use crate::cluster::leader::Size;
use crate::lsn::Lsn;

/// Standbys count as near if they confirm within this of our own sync, or within half a sync.
const NEAR: Duration = Duration::from_micros(200);
const CHATTY_CYCLE: Duration = Duration::from_micros(80);
const CHATTY_BYTES: usize = 4096;
/// Waiting for the next committer keeps a processor busy, so it is never for longer than this.
const MOST_PATIENCE: Duration = Duration::from_micros(100);
/// Bounds the wait even if the clock stands still, as in a simulation.
const MOST_IDLE_YIELDS: u64 = 256;
/// Batches beyond this many are merged into the last flight.
const MOST_FLIGHTS: usize = 64;

#[derive(Debug, Default)]
pub(super) struct Gather {
    /// The batches that are not confirmed, oldest first.
    flights: VecDeque<Flight>,
    /// How many commits have been under way at once, at most, since the last batch was taken.
    crowd: usize,
    last: Size,
    /// From taking a batch until it is synced here, and from then until it is confirmed.
    sync: Least,
    lag: Least,
    waiting: Option<Waiting>,
}

#[derive(Debug)]
struct Flight {
    end: Lsn,
    commits: usize,
    taken_at: Instant,
    synced_at: Option<Instant>,
}

/// For committers to come back.
#[derive(Debug)]
struct Waiting {
    since: Instant,
    /// How many there were when the last came, the time, and the count of yields.
    commits: usize,
    grew_at: Instant,
    yields: u64,
}

/// The least of the recent times. An average would include the time that tasks wait to be run.
#[derive(Debug, Default)]
struct Least {
    earlier: Option<Duration>,
    recent: Option<Duration>,
    samples: u8,
}

impl Least {
    fn add(&mut self, time: Duration) {
        self.samples = (self.samples + 1) % 16;
        if self.samples == 0 {
            self.earlier = self.recent.take();
        }
        self.recent = Some(self.recent.map_or(time, |least| least.min(time)));
    }

    fn get(&self) -> Duration {
        self.earlier.into_iter().chain(self.recent).min().unwrap_or_default()
    }
}

impl Gather {
    /// To be called before the committers that `confirmed` has released can have come back.
    pub(super) fn observe(&mut self, now: Instant, durable: Lsn, confirmed: Lsn, queued: Size) {
        let mut commits = queued.commits;
        for flight in &mut self.flights {
            commits += flight.commits;
            if flight.end <= durable && flight.synced_at.is_none() {
                flight.synced_at = Some(now);
                self.sync.add(now.saturating_duration_since(flight.taken_at));
            }
        }
        while let Some(flight) = self.flights.front().filter(|flight| flight.end <= confirmed) {
            self.lag.add(now.saturating_duration_since(flight.synced_at.unwrap_or(now)));
            self.flights.pop_front();
        }
        self.crowd = self.crowd.max(commits);
    }

    /// Whether batches have lately been so small and quick that system calls take most of their time.
    pub(super) fn is_chatty(&self) -> bool {
        // A clock that stands still shows nothing.
        self.last.bytes <= CHATTY_BYTES
            && (Duration::from_nanos(1)..CHATTY_CYCLE).contains(&self.cycle())
    }

    fn cycle(&self) -> Duration {
        self.sync.get() + self.lag.get()
    }

    pub(super) fn is_ready(&mut self, outside: &mut Outside, queued: Size) -> bool {
        if queued.bytes >= outside.config.send_bytes {
            return true;
        }
        let Some(last) = self.flights.back() else {
            return self.have_all_come(outside, queued.commits);
        };
        let Some(synced_at) = last.synced_at else { return false };
        let soon = NEAR.max(self.sync.get() / 2);
        self.lag.get() > soon || outside.has_passed(synced_at.checked_add(soon))
    }

    fn have_all_come(&mut self, outside: &mut Outside, commits: usize) -> bool {
        let (now, yields, cycle) = (outside.now, outside.yields, self.cycle());
        let waiting =
            self.waiting.get_or_insert(Waiting { since: now, commits, grew_at: now, yields });
        if commits > waiting.commits {
            *waiting = Waiting { since: waiting.since, commits, grew_at: now, yields };
        }
        let idle_yields = yields - waiting.yields;
        let has_stopped = idle_yields >= MOST_IDLE_YIELDS
            || (idle_yields > 0 && now >= waiting.grew_at + MOST_PATIENCE.min(cycle / 8));
        let is_ready =
            commits >= self.crowd || has_stopped || now > waiting.since + cycle.max(NEAR);
        outside.wants_yield = !is_ready;
        is_ready
    }

    pub(super) fn taken(&mut self, now: Instant, end: Lsn, size: Size) {
        let mut commits = size.commits;
        if self.flights.len() == MOST_FLIGHTS {
            commits += self.flights.pop_back().map_or(0, |flight| flight.commits);
        }
        self.flights.push_back(Flight { end, commits, taken_at: now, synced_at: None });
        (self.crowd, self.last, self.waiting) = (0, size, None);
    }
}
