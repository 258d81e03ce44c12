//! The settings that a reload last accepted, in memory that outlives a crash.
//!
//! PostgreSQL makes its shared memory anew after a crash. Its own copy of our settings does survive, but
//! is the good half of any reload that had a bad one. So the postmaster maps this once, for itself and all
//! its children.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

use super::text::Stored;
use crate::settings::Configured;

/// All zeros are a valid one.
#[repr(C)]
struct Mapping {
    /// How often the postmaster has applied a reload that concerns us, and how many of those the worker has
    /// read. A worker misses SIGHUP while it is down, and until it has its handler.
    reloads: AtomicU64,
    reloads_read: AtomicU64,
    /// The other copy is written first, so that a kill leaves one of them whole.
    current: AtomicUsize,
    copies: [Stored; 2],
}

thread_local!(static MAPPING: Cell<*mut Mapping> = const { Cell::new(ptr::null_mut()) });

/// Only the postmaster, as it starts.
pub(super) fn create(initial: &Configured) {
    let (access, kind) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
    // SAFETY: it asks for new memory, which is zeroed and never unmapped.
    let mapping = unsafe { libc::mmap(ptr::null_mut(), size_of::<Mapping>(), access, kind, -1, 0) };
    assert!(mapping != libc::MAP_FAILED, "pg_syncrep: {}", std::io::Error::last_os_error());
    MAPPING.set(mapping.cast());
    store(initial, 0);
}

/// Only the worker, or the postmaster while it has no children.
pub fn accepted_settings() -> Configured {
    let mapping = MAPPING.get();
    // SAFETY: it was created at start-up, and nobody else uses the copies now.
    unsafe { (*mapping).copies[(*mapping).current.load(SeqCst)].get() }
}

/// As for [`accepted_settings`]. They were read after so many `reloads`.
pub(super) fn store(settings: &Configured, reloads: u64) {
    let mapping = MAPPING.get();
    // SAFETY: as above. SeqCst keeps the three writes in this order, for the worker that comes after a kill.
    unsafe {
        let other = 1 - (*mapping).current.load(SeqCst);
        (*mapping).copies[other].set(settings);
        (*mapping).current.store(other, SeqCst);
        (*mapping).reloads_read.store(reloads, SeqCst);
    }
}

/// Does nothing but in the postmaster, once that has started.
pub(super) fn count_reload() {
    // SAFETY: the first is a global variable, and the count is an atomic. SeqCst pairs with `reloads`: a worker
    // sees this, or gets the signal after it.
    unsafe {
        if !pgrx::pg_sys::IsUnderPostmaster && !MAPPING.get().is_null() {
            (*MAPPING.get()).reloads.fetch_add(1, SeqCst);
        }
    }
}

/// How many there have been, and whether the worker has read them all.
pub(super) fn reloads() -> (u64, bool) {
    // SAFETY: it was created at start-up, and these are atomics.
    let (reloads, read) = unsafe { (&(*MAPPING.get()).reloads, &(*MAPPING.get()).reloads_read) };
    let reloads = reloads.load(SeqCst);
    (reloads, reloads == read.load(SeqCst))
}
