//! A coordinator, beside the models' own record of what standbys really acknowledged.
//!
//! The record uses std's primitives, which loom does not see: it adds no ordering between threads.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Poll, Wake, Waker};

use loom::thread::JoinHandle;
use syncrep_modelled::{
    Level, Lsn, PolicyVersion, Positions, SenderHandle, Standby, SyncRep, Unconfirmed, Wait,
};

/// Policies that need both `a` and `b`, one of each kind.
pub const BOTH: [&str; 3] = ["ANY 2 (a, b)", "FIRST 2 (a, b)", "ALL (ANY 1 (a, x), b)"];

#[derive(Clone)]
pub struct World {
    pub rep: SyncRep,
    acknowledged: Arc<Mutex<BTreeMap<String, u64>>>,
}

impl World {
    /// With an endless log, so that no policy is ever established and every scan is a full one.
    pub fn new(policy: &str) -> Self {
        Self::with_wal(policy, u64::MAX)
    }

    /// The first decision establishes the policy, and later replies go by the hints.
    pub fn hinted(policy: &str) -> Self {
        let world = Self::with_wal(policy, 0);
        world.rep.advance_wal_end(Lsn::new(1000));
        world
    }

    pub fn with_wal(policy: &str, wal_end: u64) -> Self {
        Self::around(SyncRep::new(policy.parse().unwrap(), Lsn::new(wal_end), 4).unwrap())
    }

    pub fn around(rep: SyncRep) -> Self {
        Self { rep, acknowledged: Arc::default() }
    }

    pub fn spawn<T: 'static>(&self, run: impl FnOnce(Self) -> T + 'static) -> JoinHandle<T> {
        let world = self.clone();
        loom::thread::spawn(move || run(world))
    }

    pub fn connect(&self, name: &str) -> Peer {
        Peer { handle: self.rep.register(Standby::new(name)).unwrap(), world: self.clone() }
    }

    pub fn connect_at(&self, name: &str, offset: u64) -> Peer {
        self.connect(name).replying(offset)
    }

    pub fn set_policy(&self, policy: &str) -> PolicyVersion {
        self.rep.set_policy(policy.parse().unwrap())
    }

    pub fn flushed(&self) -> u64 {
        self.rep.watermark(Level::Flush).get()
    }

    pub fn wait(&self, offset: u64) -> Wait {
        self.rep.wait(Lsn::new(offset), Level::Flush)
    }

    /// The most that all of `names` have acknowledged.
    pub fn held_by(&self, names: &[&str]) -> u64 {
        let acknowledged = self.acknowledged.lock().unwrap();
        names.iter().map(|&name| acknowledged.get(name).copied().unwrap_or(0)).min().unwrap()
    }

    pub fn assert_confirms_only_what_is_held_by(&self, names: &[&str]) {
        let (confirmed, held) = (self.flushed(), self.held_by(names));
        assert!(confirmed <= held, "{confirmed} is confirmed, but {names:?} hold only {held}");
    }
}

pub struct Peer {
    pub handle: SenderHandle,
    world: World,
}

impl Peer {
    /// Reports a flush alone: the levels are independent, and each multiplies the executions.
    pub fn replying(self, offset: u64) -> Self {
        self.reporting(Positions::new(Lsn::ZERO, Lsn::new(offset), Lsn::ZERO))
    }

    pub fn reporting(mut self, positions: Positions) -> Self {
        let mut acknowledged = self.world.acknowledged.lock().unwrap();
        let held = acknowledged.entry(self.handle.name().to_owned()).or_default();
        *held = positions.get(Level::Flush).get().max(*held);
        drop(acknowledged);
        self.handle.reply(positions).unwrap();
        self
    }

    /// Replies on a thread of its own. Keep what that returns: a disconnect decides again, and
    /// would make up for a decision that was lost.
    pub fn replying_meanwhile(self, offset: u64) -> JoinHandle<Self> {
        loom::thread::spawn(move || self.replying(offset))
    }
}

/// Counts wake-ups.
#[derive(Default)]
pub struct Latch(AtomicUsize);

impl Wake for Latch {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

impl Latch {
    pub fn new() -> Arc<Self> {
        Arc::default()
    }

    pub fn waker(self: &Arc<Self>) -> Waker {
        Arc::clone(self).into()
    }

    pub fn wakes(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

/// A wait that has been polled once, as by an executor.
pub struct Task<T> {
    pub wait: Wait<T>,
    pub latch: Arc<Latch>,
    pub polled: Poll<Result<T, Unconfirmed>>,
}

impl<T: Copy + PartialEq + std::fmt::Debug> Task<T> {
    pub fn new(mut wait: Wait<T>) -> Self {
        let latch = Latch::new();
        Self { polled: wait.poll_with(&latch.waker()), wait, latch }
    }

    /// The outcome, if the task has it or was woken for it. Call it once all threads are done.
    pub fn outcome(&mut self) -> Option<Result<(), Unconfirmed>> {
        let (wakes, now) = (self.latch.wakes(), self.wait.poll_with(&self.latch.waker()));
        let Poll::Ready(outcome) = now else {
            assert_eq!((wakes, self.polled), (0, Poll::Pending), "the wait is not over");
            return None;
        };
        if self.polled.is_pending() {
            assert_eq!(wakes, 1, "a wait that ends is woken once");
        } else {
            assert_eq!(self.polled, now, "a wait has one outcome");
        }
        assert_eq!(Arc::strong_count(&self.latch), 1, "the waker has leaked");
        Some(outcome.map(drop))
    }

    pub fn assert_succeeded(&mut self) {
        assert_eq!(self.outcome(), Some(Ok(())), "the wait is stranded");
    }
}
