//! Threads that keep a coordinator as busy as they can, beside one committer with ordinary needs.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use syncrep::{Level, Lsn, Positions, Standby, SyncRep, Wait};

#[derive(Clone, Copy, Debug)]
pub enum Load {
    /// Each thread keeps this many waits that are never confirmed, and drops the oldest.
    Abandon(usize),
    /// Each thread keeps this many commits pending, and blocks on the oldest.
    Pipeline(usize),
}

pub struct Overload {
    pub rep: SyncRep,
    wal_end: AtomicU64,
    /// How many waits the busy threads have started, counted in thousands.
    busy_waits: AtomicU64,
}

/// From just before the reply that confirmed an ordinary commit, until its thread ran.
pub struct WakeUp {
    pub time: Duration,
    /// How many waits the busy threads started meanwhile.
    pub busy_waits: u64,
}

/// A moment, by the clock and by the busy threads' count of waits.
type Moment = (Instant, u64);

impl Overload {
    pub fn new() -> Self {
        let rep = SyncRep::new("a".parse().unwrap(), Lsn::ZERO, 10).unwrap();
        Self { rep, wal_end: AtomicU64::new(0), busy_waits: AtomicU64::new(0) }
    }

    /// Runs until `is_done`, which each busy thread asks after every thousand waits, with the number
    /// that they have all started and the number of ordinary commits.
    pub fn run(
        &self,
        load: Load,
        threads: usize,
        is_done: impl Fn(u64, u64) -> bool + Sync,
    ) -> Vec<WakeUp> {
        let (commits, load_ended) = (AtomicU64::new(0), AtomicBool::new(false));
        let all_ended = AtomicBool::new(false);
        let is_done = |busy_waits| is_done(busy_waits, commits.load(Relaxed));
        let (replies, waits) = thread::scope(|scope| {
            let standby = scope.spawn(|| self.reply_until(&all_ended));
            let committer = scope.spawn(|| {
                let mut waits = Vec::new();
                while !load_ended.load(Relaxed) {
                    let (mut wait, started) = (self.commit(), self.now());
                    waits.push((wait.block().unwrap().lsn(), started..self.now()));
                    commits.fetch_add(1, Relaxed);
                }
                waits
            });
            let busy: Vec<_> =
                (0..threads).map(|_| scope.spawn(|| self.busy(load, is_done))).collect();
            busy.into_iter().for_each(|thread| thread.join().unwrap());
            load_ended.store(true, Relaxed);
            let waits = committer.join().unwrap();
            all_ended.store(true, Relaxed);
            (standby.join().unwrap(), waits)
        });
        let wake_ups = waits.into_iter().map(|(lsn, waited)| {
            let (_, replied) = replies[replies.partition_point(|&(at, _)| at < lsn)];
            let (from, to) = (replied.max(waited.start), waited.end);
            WakeUp { time: to.0 - from.0, busy_waits: to.1.saturating_sub(from.1) }
        });
        wake_ups.collect()
    }

    fn now(&self) -> Moment {
        (Instant::now(), self.busy_waits.load(Relaxed))
    }

    fn commit(&self) -> Wait {
        let lsn = Lsn::new(self.wal_end.fetch_add(1, Relaxed) + 1);
        self.rep.advance_wal_end(lsn);
        self.rep.wait(lsn, Level::Flush)
    }

    fn reply_until(&self, all_ended: &AtomicBool) -> Vec<(Lsn, Moment)> {
        let (mut standby, mut replies) =
            (self.rep.register(Standby::new("a")).unwrap(), Vec::new());
        while !all_ended.load(Relaxed) {
            let sent = self.rep.wal_end();
            // The round trip.
            thread::sleep(Duration::from_millis(1));
            let before = self.now();
            standby.reply(Positions::all(sent)).unwrap();
            // Afterwards, so that waiting for the allocator is not taken for the library's time.
            replies.push((sent, before));
        }
        replies
    }

    fn busy(&self, load: Load, is_done: impl Fn(u64) -> bool) {
        let mut pending = VecDeque::new();
        while !is_done(self.busy_waits.fetch_add(1000, Relaxed)) {
            for _ in 0..1000 {
                let (mut wait, depth) = match load {
                    Load::Abandon(depth) => (self.rep.wait(Lsn::MAX, Level::Flush), depth),
                    Load::Pipeline(depth) => (self.commit(), depth),
                };
                let _ = wait.poll_with(Waker::noop());
                pending.push_back(wait);
                if pending.len() > depth {
                    let mut oldest = pending.pop_front().unwrap();
                    assert!(matches!(load, Load::Abandon(_)) || oldest.block().is_ok());
                }
            }
        }
        if let Load::Pipeline(_) = load {
            assert!(pending.into_iter().all(|mut wait| wait.block().is_ok()));
        }
    }
}
