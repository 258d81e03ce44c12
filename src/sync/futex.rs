//! Linux's futex with a bit for each sleeper, so that one system call wakes a chosen set of
//! threads.
//!
//! A sleeper reads the word, checks that its wait is still pending, and asks the kernel to sleep if
//! the word is unchanged. The waking thread ends the wait, adds one to the word, and calls the
//! kernel. So a wake-up between the check and the sleep makes the kernel return at once, and none
//! is lost.

#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

/// The word is a count of wake-ups.
#[derive(Debug)]
pub(crate) struct Futex(AtomicU32);

impl Futex {
    #[inline]
    pub(crate) fn new() -> Option<Self> {
        Some(Self(AtomicU32::new(0)))
    }

    /// Read this, then check that there is reason to sleep, and then pass it to [`Self::sleep`].
    pub(crate) fn wakes(&self) -> u32 {
        // Acquire pairs with `wake`: a thread that sees a wake-up also sees the outcome behind it.
        self.0.load(Ordering::Acquire)
    }

    /// Sleeps until one of `bits` is woken, unless the count is no longer `wakes`. It may return
    /// early.
    pub(crate) fn sleep(&self, wakes: u32, bits: u32, timeout: Option<Duration>) {
        let deadline = timeout.map(deadline_after);
        self.call(libc::FUTEX_WAIT_BITSET, wakes, deadline.as_ref(), bits);
    }

    pub(crate) fn wake(&self, bits: u32) {
        // Release pairs with `wakes`.
        self.0.fetch_add(1, Ordering::Release);
        self.call(libc::FUTEX_WAKE_BITSET, i32::MAX as u32, None, bits);
    }

    /// The errors are a changed word, a signal and the deadline, and callers check for all anyway.
    fn call(&self, operation: i32, value: u32, deadline: Option<&libc::timespec>, bits: u32) {
        let (operation, unused) = (operation | libc::FUTEX_PRIVATE_FLAG, ptr::null::<u32>());
        let deadline = deadline.map_or(ptr::null(), ptr::from_ref);
        // SAFETY: these two operations only read the word and the deadline, which outlive the call.
        unsafe {
            libc::syscall(
                libc::SYS_futex,
                self.0.as_ptr(),
                operation,
                value,
                deadline,
                unused,
                bits,
            );
        }
    }
}

/// The kernel takes a time on the monotonic clock, which an `Instant` does not give away.
fn deadline_after(timeout: Duration) -> libc::timespec {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it only writes to `now`. It cannot fail for this clock.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    let deadline = Duration::new(now.tv_sec as u64, now.tv_nsec as u32).saturating_add(timeout);
    let seconds = deadline.as_secs().try_into().unwrap_or(libc::time_t::MAX);
    libc::timespec { tv_sec: seconds, tv_nsec: deadline.subsec_nanos().into() }
}
