//! The background worker's process: how it starts, and what it sleeps on.

use std::ffi::c_int;
use std::time::Duration;

use pgrx::bgworkers::{BackgroundWorkerBuilder, BgWorkerStartTime};
use pgrx::{pg_guard, pg_sys};

use super::{SharedMemory, accepted, hooks, reload, shutdown};

// pgrx's own handler for SIGHUP reloads inside the signal handler, and its bindings of these two
// are Rust wrappers, which a signal must not enter.
unsafe extern "C-unwind" {
    fn SignalHandlerForConfigReload(signal: c_int);
    fn SignalHandlerForShutdownRequest(signal: c_int);
}

#[derive(PartialEq, Eq)]
pub enum WorkerEvent {
    Reload,
    /// The time is up, or a sender has had a change.
    Other,
    Shutdown,
}

pub(super) fn register() {
    BackgroundWorkerBuilder::new("pg_syncrep")
        .set_library("pg_syncrep")
        .set_function("pg_syncrep_worker")
        .enable_shmem_access(None)
        // On a standby too, so that the policy is in force from the moment of a promotion.
        .set_start_time(BgWorkerStartTime::PostmasterStart)
        .set_restart_time(Some(Duration::from_secs(1)))
        .load();
}

#[unsafe(no_mangle)]
#[pg_guard]
pub extern "C-unwind" fn pg_syncrep_worker(_argument: pg_sys::Datum) {
    #[cfg(not(feature = "pg18"))]
    use pg_sys::pqsignal;
    #[cfg(feature = "pg18")]
    use pg_sys::pqsignal_be as pqsignal;

    let memory = SharedMemory::attached().expect("the worker is registered only when preloading");
    // SAFETY: this is how every background worker starts, with PostgreSQL's own handlers.
    unsafe {
        pqsignal(pg_sys::SIGHUP as c_int, Some(SignalHandlerForConfigReload));
        pqsignal(pg_sys::SIGTERM as c_int, Some(SignalHandlerForShutdownRequest));
        pg_sys::BackgroundWorkerUnblockSignals();
    }
    shutdown::become_worker(memory);
    // Otherwise the files are not read, since they may have been edited for some later reload.
    if let (_, false) = accepted::reloads() {
        reload::reload();
    }
    (hooks().run_worker)(memory);
    // SAFETY: nothing of ours is left to drop. With 0, the postmaster would never start another.
    unsafe { pg_sys::proc_exit(1) };
}

/// Sleeps until the worker's latch is set, or `timeout` has passed.
pub fn wait_for_event(timeout: Option<Duration>) -> WorkerEvent {
    let events = pg_sys::WL_LATCH_SET | pg_sys::WL_EXIT_ON_PM_DEATH;
    let (events, millis) = match timeout {
        Some(timeout) => (events | pg_sys::WL_TIMEOUT, timeout.as_millis() as i64),
        None => (events, -1),
    };
    // SAFETY: the flags are written by signal handlers, so they are read as volatile. The handlers
    // then set the latch, which is reset before anything is looked at.
    unsafe {
        pg_sys::WaitLatch(pg_sys::MyLatch, events as c_int, millis, pg_sys::PG_WAIT_EXTENSION);
        pg_sys::ResetLatch(pg_sys::MyLatch);
        if (&raw const pg_sys::ShutdownRequestPending).read_volatile() != 0 {
            WorkerEvent::Shutdown
        } else if (&raw const pg_sys::ConfigReloadPending).read_volatile() != 0 {
            (&raw mut pg_sys::ConfigReloadPending).write_volatile(0);
            reload::reload();
            WorkerEvent::Reload
        } else {
            WorkerEvent::Other
        }
    }
}
