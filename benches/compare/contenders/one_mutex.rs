//! What a Rust server would otherwise write: every position behind one mutex, and some way to wait.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;

use parking_lot::{Condvar, Mutex};
use tokio::sync::{oneshot, watch};

use super::{Awaiting, Blocking, Contender, Shape};

struct Quorum {
    surplus: usize,
    positions: Vec<[u64; 3]>,
    scratch: Vec<u64>,
    watermarks: [u64; 3],
}

impl Quorum {
    fn new(shape: Shape) -> Self {
        Self {
            surplus: shape.standbys - shape.needed,
            positions: vec![[0; 3]; shape.standbys],
            scratch: Vec::new(),
            watermarks: [0; 3],
        }
    }

    /// Returns whether the flush watermark rose.
    fn reply(&mut self, standby: usize, write: u64, flush: u64, apply: u64) -> bool {
        let before = self.flushed();
        let reply = [write, flush, apply];
        self.positions[standby] = reply;
        for (level, watermark) in self.watermarks.iter_mut().enumerate() {
            if reply[level] > *watermark {
                self.scratch.clear();
                self.scratch.extend(self.positions.iter().map(|positions| positions[level]));
                *watermark = (*watermark).max(*self.scratch.select_nth_unstable(self.surplus).1);
            }
        }
        self.flushed() > before
    }

    fn flushed(&self) -> u64 {
        self.watermarks[1]
    }
}

/// A binary heap of waiters with a tokio channel each, in the manner of Neon's `SeqWait`.
pub struct Heap(Mutex<(Quorum, BinaryHeap<Waiter>)>);

struct Waiter(u64, oneshot::Sender<()>);

impl Ord for Waiter {
    fn cmp(&self, other: &Self) -> Ordering {
        other.0.cmp(&self.0)
    }
}

impl PartialOrd for Waiter {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Waiter {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Eq for Waiter {}

impl Contender for Heap {
    const NAME: &str = "heap";
    type Sender = (usize, Vec<oneshot::Sender<()>>);

    fn new(shape: Shape) -> (Self, Vec<Self::Sender>) {
        let senders = (0..shape.standbys).map(|standby| (standby, Vec::new()));
        (Self(Mutex::new((Quorum::new(shape), BinaryHeap::new()))), senders.collect())
    }

    #[inline]
    fn report(&self, (standby, due): &mut Self::Sender, [write, flush, apply]: [u64; 3]) {
        {
            let (quorum, waiters) = &mut *self.0.lock();
            quorum.reply(*standby, write, flush, apply);
            while waiters.peek().is_some_and(|first| first.0 <= quorum.flushed()) {
                due.extend(waiters.pop().map(|waiter| waiter.1));
            }
        }
        due.drain(..).for_each(|channel| _ = channel.send(()));
    }

    fn flushed(&self) -> u64 {
        self.0.lock().0.flushed()
    }
}

impl Awaiting for Heap {
    fn wait(&self, lsn: u64) -> impl Future<Output = ()> + Send + Unpin {
        let (quorum, waiters) = &mut *self.0.lock();
        let mut receiver = (quorum.flushed() < lsn).then(|| {
            let (sender, receiver) = oneshot::channel();
            waiters.push(Waiter(lsn, sender));
            receiver
        });
        poll_fn(move |cx| match &mut receiver {
            Some(receiver) => Pin::new(receiver).poll(cx).map(Result::unwrap),
            None => Poll::Ready(()),
        })
    }
}

/// One tokio `watch` channel for the watermark.
pub struct Watch(Mutex<Quorum>, watch::Sender<u64>);

impl Contender for Watch {
    const NAME: &str = "tokio watch";
    type Sender = usize;

    fn new(shape: Shape) -> (Self, Vec<usize>) {
        (Self(Mutex::new(Quorum::new(shape)), watch::Sender::new(0)), (0..shape.standbys).collect())
    }

    #[inline]
    fn report(&self, standby: &mut usize, [write, flush, apply]: [u64; 3]) {
        let mut quorum = self.0.lock();
        if quorum.reply(*standby, write, flush, apply) {
            self.1.send_replace(quorum.flushed());
        }
    }

    fn flushed(&self) -> u64 {
        *self.1.borrow()
    }
}

impl Awaiting for Watch {
    fn wait(&self, lsn: u64) -> impl Future<Output = ()> + Send + Unpin {
        let mut receiver = self.1.subscribe();
        Box::pin(async move { drop(receiver.wait_for(|&flushed| flushed >= lsn).await.unwrap()) })
    }
}

pub struct MutexCondvar(Mutex<Quorum>, Condvar);

impl Contender for MutexCondvar {
    const NAME: &str = "mutex and condvar";
    type Sender = usize;

    fn new(shape: Shape) -> (Self, Vec<usize>) {
        (Self(Mutex::new(Quorum::new(shape)), Condvar::new()), (0..shape.standbys).collect())
    }

    #[inline]
    fn report(&self, standby: &mut usize, [write, flush, apply]: [u64; 3]) {
        let rose = self.0.lock().reply(*standby, write, flush, apply);
        if rose {
            self.1.notify_all();
        }
    }

    fn flushed(&self) -> u64 {
        self.0.lock().flushed()
    }
}

impl Blocking for MutexCondvar {
    #[inline]
    fn block(&self, lsn: u64) {
        self.1.wait_while(&mut self.0.lock(), |quorum| quorum.flushed() < lsn);
    }
}
