//! Shorthand shared by the tests.

#![allow(dead_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Poll, Wake, Waker};

use syncrep::{
    Level, Lsn, Policy, Positions, SenderHandle, Snapshots, Standby, SyncRep, Unconfirmed, Wait,
};

pub fn policy(text: &str) -> Policy {
    text.parse().unwrap_or_else(|error| panic!("{text:?}: {error}"))
}

pub fn at(offset: u64) -> Positions {
    Positions::all(Lsn::new(offset))
}

pub fn positions(write: u64, flush: u64, apply: u64) -> Positions {
    Positions::new(write.into(), flush.into(), apply.into())
}

/// A coordinator whose log is endless.
pub fn coordinator(text: &str) -> SyncRep {
    SyncRep::new(policy(text), Lsn::MAX, 16).unwrap()
}

pub fn connect(rep: &SyncRep, name: &str) -> SenderHandle {
    rep.register(Standby::new(name)).unwrap()
}

pub fn connect_at(rep: &SyncRep, name: &str, offset: u64) -> SenderHandle {
    let mut sender = connect(rep, name);
    sender.reply(at(offset)).unwrap();
    sender
}

pub fn snapshots(standbys: &[(&str, u64)]) -> Snapshots {
    standbys.iter().map(|&(name, offset)| (Standby::new(name), at(offset))).collect()
}

pub fn flush_wait(rep: &SyncRep, offset: u64) -> Wait {
    rep.wait(Lsn::new(offset), Level::Flush)
}

pub fn flushed(rep: &SyncRep) -> u64 {
    rep.watermark(Level::Flush).get()
}

/// How a wait has ended, if it has.
pub fn peek<T: Copy>(wait: &mut Wait<T>) -> Option<Result<(), Unconfirmed>> {
    match wait.poll_with(Waker::noop()) {
        Poll::Ready(outcome) => Some(outcome.map(drop)),
        Poll::Pending => None,
    }
}

/// A waker that runs `action`.
pub fn waker(action: impl Fn() + Send + Sync + 'static) -> Waker {
    struct Action<F>(F);
    impl<F: Fn()> Wake for Action<F> {
        fn wake(self: Arc<Self>) {
            (self.0)();
        }
    }
    Arc::new(Action(action)).into()
}

/// Counts wake-ups.
#[derive(Clone, Default)]
pub struct Wakes(Arc<AtomicUsize>);

impl Wakes {
    pub fn waker(&self) -> Waker {
        let count = Arc::clone(&self.0);
        waker(move || _ = count.fetch_add(1, Ordering::SeqCst))
    }

    /// Polls `wait`, which must be pending, with a counting waker.
    pub fn watch<T: Copy>(&self, mut wait: Wait<T>) -> Wait<T> {
        assert!(wait.poll_with(&self.waker()).is_pending());
        wait
    }

    pub fn count(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }
}
