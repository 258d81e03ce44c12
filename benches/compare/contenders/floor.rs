//! The least that the machine can do: one standby, one waiter, one atomic.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::thread::{self, Thread};

use super::{Blocking, Contender, Shape};

pub struct BareUnpark {
    flushed: AtomicU64,
    waiter: OnceLock<Thread>,
}

impl Contender for BareUnpark {
    const NAME: &str = "floor";
    type Sender = ();

    fn new(_: Shape) -> (Self, Vec<()>) {
        (Self { flushed: AtomicU64::new(0), waiter: OnceLock::new() }, vec![()])
    }

    fn report(&self, (): &mut (), [_, lsn, _]: [u64; 3]) {
        self.flushed.store(lsn, Release);
        // Pairs with the fence in `block`, for the waiter's very first wait.
        fence(SeqCst);
        self.waiter.get().inspect(|waiter| waiter.unpark());
    }

    #[inline]
    fn flushed(&self) -> u64 {
        self.flushed.load(Acquire)
    }
}

impl Blocking for BareUnpark {
    #[inline]
    fn block(&self, lsn: u64) {
        while self.flushed() < lsn {
            self.waiter.get_or_init(thread::current);
            fence(SeqCst);
            if self.flushed.load(Relaxed) < lsn {
                thread::park();
            }
        }
    }
}
