//! What the tests and the benchmarks share.

#![allow(missing_debug_implementations, clippy::new_without_default)]

pub mod child;
pub mod counting;
pub mod host;
pub mod linearizable;
pub mod memory;
pub mod oracle;
pub mod overload;
pub mod reference;

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use syncrep as library;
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

/// For a future that never has to wait.
pub fn at_once<T>(future: impl Future<Output = T>) -> T {
    match std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => value,
        Poll::Pending => panic!("it has to wait"),
    }
}

/// Replaces the last four bytes of a stored value or a message with the checksum of the rest.
pub fn with_right_checksum(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.truncate(bytes.len() - 4);
    bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
    bytes
}

/// What the last release stored for a new cluster called "test".
pub fn record_of_version_1(policy: &str) -> Vec<u8> {
    let header = &include_bytes!("../data/formats/cluster-record-v1/record")[..20];
    let (revision, term, no_primary, entries) = (0_u64, 1_u64, 0_u8, 1_u32);
    let fields: [&[u8]; 9] = [
        header,
        &revision.to_be_bytes(),
        &term.to_be_bytes(),
        &[no_primary],
        &entries.to_be_bytes(),
        &(policy.len() as u32).to_be_bytes(),
        policy.as_bytes(),
        &[no_primary],
        &[0; 4],
    ];
    with_right_checksum(fields.concat())
}
