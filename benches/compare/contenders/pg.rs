//! PostgreSQL 18's algorithm: one global lock, a scan of every slot under its spinlock, an
//! allocation, three sorts, waiters in a list ordered from the tail, wake-ups under the lock.

use std::future::poll_fn;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Poll, Waker};
use std::thread::{self, Thread};

use parking_lot::Mutex;

use super::{Awaiting, Blocking, Contender, Shape};

const FLUSH: usize = 1;

pub struct Pg {
    needed: usize,
    slots: Box<[WalSnd]>,
    queues: Mutex<[Queue; 3]>,
    /// Written under the lock. A woken waiter reads it without, as a backend reads its own state.
    watermarks: [AtomicU64; 3],
}

#[derive(Default)]
struct WalSnd {
    spinlock: AtomicBool,
    listed: AtomicBool,
    positions: [AtomicU64; 3],
}

impl WalSnd {
    #[inline]
    fn locked<R>(&self, access: impl FnOnce(&Self) -> R) -> R {
        while self.spinlock.swap(true, Acquire) {
            std::hint::spin_loop();
        }
        let result = access(self);
        self.spinlock.store(false, Release);
        result
    }
}

enum Latch {
    Thread(Thread),
    Task(Waker),
}

/// A circular list through an array that is reused, as PGPROCs are. Node 0 is its head.
struct Queue {
    nodes: Vec<Node>,
    free: Vec<usize>,
}

#[derive(Default)]
struct Node {
    lsn: u64,
    previous: usize,
    next: usize,
    latch: Option<Latch>,
}

impl Queue {
    fn insert(&mut self, lsn: u64, latch: Latch) {
        let mut previous = self.nodes[0].previous;
        while self.nodes[previous].lsn > lsn {
            previous = self.nodes[previous].previous;
        }
        let next = self.nodes[previous].next;
        let index = self.free.pop().unwrap_or_else(|| {
            self.nodes.push(Node::default());
            self.nodes.len() - 1
        });
        self.nodes[index] = Node { lsn, previous, next, latch: Some(latch) };
        (self.nodes[previous].next, self.nodes[next].previous) = (index, index);
    }

    fn wake(&mut self, up_to: u64) {
        let mut first = self.nodes[0].next;
        while first != 0 && self.nodes[first].lsn <= up_to {
            match self.nodes[first].latch.take() {
                Some(Latch::Thread(thread)) => thread.unpark(),
                Some(Latch::Task(waker)) => waker.wake(),
                None => {}
            }
            self.free.push(first);
            first = self.nodes[first].next;
        }
        (self.nodes[0].next, self.nodes[first].previous) = (first, 0);
    }
}

impl Pg {
    /// Returns whether there is anything to wait for.
    #[inline]
    fn enqueue(&self, lsn: u64, latch: impl FnOnce() -> Latch) -> bool {
        let mut queues = self.queues.lock();
        let pending = self.flushed() < lsn;
        if pending {
            queues[FLUSH].insert(lsn, latch());
        }
        pending
    }
}

impl Contender for Pg {
    const NAME: &str = "pg";
    type Sender = usize;

    fn new(shape: Shape) -> (Self, Vec<usize>) {
        let slot = |n| WalSnd { listed: AtomicBool::new(n < shape.standbys), ..WalSnd::default() };
        let queue = |()| Queue { nodes: vec![Node::default()], free: Vec::new() };
        let pg = Self {
            needed: shape.needed,
            slots: (0..shape.slots).map(slot).collect(),
            queues: Mutex::new([(); 3].map(queue)),
            watermarks: Default::default(),
        };
        (pg, (0..shape.standbys).collect())
    }

    #[inline]
    fn report(&self, slot: &mut usize, [write, flush, apply]: [u64; 3]) {
        self.process_reply(*slot, write, flush, apply);
    }

    #[inline]
    fn flushed(&self) -> u64 {
        self.watermarks[FLUSH].load(Acquire)
    }
}

impl Pg {
    fn process_reply(&self, slot: usize, write: u64, flush: u64, apply: u64) {
        self.slots[slot].locked(|slot| {
            slot.positions
                .iter()
                .zip([write, flush, apply])
                .for_each(|(p, to)| p.store(to, Relaxed));
        });

        let mut queues = self.queues.lock();
        let mut candidates = Vec::with_capacity(self.slots.len());
        for slot in &self.slots {
            let (listed, positions) = slot.locked(|slot| {
                (slot.listed.load(Relaxed), slot.positions.each_ref().map(|p| p.load(Relaxed)))
            });
            if listed && positions[FLUSH] != 0 {
                candidates.push(positions);
            }
        }
        let Some(surplus) = candidates.len().checked_sub(self.needed) else { return };
        for (level, watermark) in self.watermarks.iter().enumerate() {
            candidates.sort_unstable_by_key(|positions| positions[level]);
            let decision = candidates[surplus][level];
            if decision > watermark.load(Relaxed) {
                watermark.store(decision, Release);
                queues[level].wake(decision);
            }
        }
    }
}

impl Blocking for Pg {
    #[inline]
    fn block(&self, lsn: u64) {
        if self.enqueue(lsn, || Latch::Thread(thread::current())) {
            while self.flushed() < lsn {
                thread::park();
            }
        }
    }
}

/// It cannot be cancelled or change its waker, which spares it work that the others do.
impl Awaiting for Pg {
    fn wait(&self, lsn: u64) -> impl Future<Output = ()> + Send + Unpin {
        let mut queued = false;
        poll_fn(move |cx| {
            queued = queued || self.enqueue(lsn, || Latch::Task(cx.waker().clone()));
            if self.flushed() < lsn { Poll::Pending } else { Poll::Ready(()) }
        })
    }
}
