//! PostgreSQL's queues of committing backends, which it exports no function to release.
//!
//! There is one for each level: a circular list through `PGPROC.syncRepLinks`, in the order of
//! `waitLSN`. A backend joins it under `SyncRepLock`, unless `WalSndCtl->lsn` has reached its
//! commit. It then sleeps until its `syncRepState` says that it is done, which it reads without the
//! lock.

use std::mem::offset_of;
use std::ptr;
use std::sync::atomic::{AtomicI32, Ordering};

use pgrx::pg_sys::{self, PGPROC};
use syncrep::{Level, Lsn, Positions};

use super::lock::Locked;

/// Both have a `prev` and a `next`, which are null while the backend is in no queue.
#[cfg(feature = "pg15")]
type Link = pg_sys::SHM_QUEUE;
#[cfg(not(feature = "pg15"))]
type Link = pg_sys::dlist_node;

/// `SyncRepLock` is a macro for this index. The install script checks it against the headers.
const SYNC_REP_LOCK: usize = 32;

const _: () = assert!(
    pg_sys::SYNC_REP_WAIT_WRITE == Level::Write as u32
        && pg_sys::SYNC_REP_WAIT_FLUSH == Level::Flush as u32
        && pg_sys::SYNC_REP_WAIT_APPLY == Level::Apply as u32
);

/// Holds `SyncRepLock`.
pub struct Queues {
    confirmed: *mut Positions,
    _locked: Locked,
}

#[derive(Clone, Copy)]
pub struct Waiters {
    pub count: usize,
    pub oldest: Option<Lsn>,
}

impl Queues {
    /// # Safety
    ///
    /// `confirmed` must be in shared memory, and be touched only through this type.
    pub(super) unsafe fn lock(confirmed: *mut Positions) -> Self {
        // SAFETY: PostgreSQL's own locks are at the start of this array.
        let _locked =
            unsafe { Locked::new(&raw mut (*pg_sys::MainLWLockArray.add(SYNC_REP_LOCK)).lock) };
        Self { confirmed, _locked }
    }

    /// Our own watermarks. They rise even while PostgreSQL does not wait for the policy.
    pub fn confirmed(&self) -> Positions {
        // SAFETY: we hold the lock.
        unsafe { *self.confirmed }
    }

    /// Raises our own watermarks, and says whether any rose.
    pub fn confirm(&mut self, decision: Positions) -> bool {
        let before = self.confirmed();
        let [write, flush, apply] =
            Level::ALL.map(|level| before.get(level).max(decision.get(level)));
        // SAFETY: we hold the lock.
        unsafe { *self.confirmed = Positions::new(write, flush, apply) };
        self.confirmed() != before
    }

    /// Whether the checkpointer has told the backends to wait.
    pub fn do_backends_queue(&self) -> bool {
        // SAFETY: we hold the lock.
        let status = unsafe { (*pg_sys::WalSndCtl).sync_standbys_status };
        u32::from(status) & pg_sys::SYNC_STANDBY_DEFINED != 0
    }

    /// Raises PostgreSQL's watermarks, and ends the waits that they have reached.
    pub fn release(&mut self, decision: Positions, wake_ups: &mut WakeUps) {
        for level in Level::ALL {
            // SAFETY: we hold the lock, so the links of the queued backends are ours to change.
            unsafe {
                let watermark = &raw mut (*pg_sys::WalSndCtl).lsn[level as usize];
                *watermark = decision.get(level).get().max(*watermark);
                while let Some(backend) = self.backends(level).next()
                    && (*backend).waitLSN <= *watermark
                {
                    let link = &raw mut (*backend).syncRepLinks;
                    (*(*link).prev).next = (*link).next;
                    (*(*link).next).prev = (*link).prev;
                    *link = Link { prev: ptr::null_mut(), next: ptr::null_mut() };
                    // Release pairs with the read barrier in `SyncRepWaitForLSN`: a backend that
                    // sees this state must also see that it is out of the queue.
                    AtomicI32::from_ptr(&raw mut (*backend).syncRepState)
                        .store(pg_sys::SYNC_REP_WAIT_COMPLETE as i32, Ordering::Release);
                    wake_ups.0.push(&raw mut (*backend).procLatch);
                }
            }
        }
    }

    /// Undoes a [release](Self::release) of every position that there can be.
    pub fn stop_letting_all_pass(&mut self) {
        for level in Level::ALL {
            // SAFETY: we hold the lock.
            let watermark = unsafe { &mut (*pg_sys::WalSndCtl).lsn[level as usize] };
            if *watermark == Lsn::MAX.get() {
                *watermark = 0;
            }
        }
    }

    pub fn waiters(&self, level: Level) -> Waiters {
        // SAFETY: a queued backend changes its `waitLSN` only once it has left, which needs the
        // lock.
        let oldest = self.backends(level).next().map(|it| Lsn::new(unsafe { (*it).waitLSN }));
        Waiters { count: self.backends(level).count(), oldest }
    }

    fn backends(&self, level: Level) -> impl Iterator<Item = *mut PGPROC> {
        // SAFETY: this only takes an address. A queue's head is one link.
        let head =
            unsafe { &raw mut (*pg_sys::WalSndCtl).SyncRepQueue[level as usize] }.cast::<Link>();
        // SAFETY: we hold the lock, so each link leads to another, and at last back to the head.
        let next = move |&link: &*mut Link| Some(unsafe { (*link).next }).filter(|&it| it != head);
        let backend =
            |link: *mut Link| link.wrapping_byte_sub(offset_of!(PGPROC, syncRepLinks)).cast();
        std::iter::successors(next(&head), next).map(backend)
    }
}

/// The latches of backends that have been released. Reused, it stops allocating.
#[derive(Default)]
pub struct WakeUps(Vec<*mut pg_sys::Latch>);

impl WakeUps {
    pub fn deliver(&mut self) {
        for latch in self.0.drain(..) {
            // SAFETY: a `PGPROC` is never freed. If its backend has moved on, or another has taken
            // its place, that is a spurious wake-up, which every user of a latch allows for.
            unsafe { pg_sys::SetLatch(latch) };
        }
    }
}
