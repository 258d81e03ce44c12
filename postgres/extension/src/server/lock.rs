//! PostgreSQL's locks, released when a guard is dropped.

use pgrx::pg_sys;

/// Holds an `LWLock` exclusively. Ours are only ever taken last, and held for a few instructions.
pub struct Locked(*mut pg_sys::LWLock);

impl Locked {
    /// # Safety
    ///
    /// `lock` must be an initialised lock in shared memory.
    pub unsafe fn new(lock: *mut pg_sys::LWLock) -> Self {
        // SAFETY: the caller vouches for the lock.
        unsafe { pg_sys::LWLockAcquire(lock, pg_sys::LWLockMode::LW_EXCLUSIVE) };
        Self(lock)
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        // SAFETY: we hold the lock. If we are unwinding from an error, PostgreSQL has already reset
        // `InterruptHoldoffCount`, which releasing would lower again. It then releases the lock
        // itself.
        unsafe {
            if pg_sys::InterruptHoldoffCount > 0 {
                pg_sys::LWLockRelease(self.0);
            }
        }
    }
}

/// Runs `access` under the spinlock of `walsnd`.
///
/// # Safety
///
/// `walsnd` must be in the `WalSnd` array. `access` must only copy a few fields: a spinlock that is
/// held for long, or left held by a panic, takes the server down.
pub unsafe fn with_spinlock<T>(walsnd: *mut pg_sys::WalSnd, access: impl FnOnce() -> T) -> T {
    // SAFETY: the caller vouches for the slot, whose spinlock PostgreSQL has initialised.
    unsafe {
        pg_sys::SpinLockAcquire(&raw mut (*walsnd).mutex);
        let result = access();
        pg_sys::SpinLockRelease(&raw mut (*walsnd).mutex);
        result
    }
}
