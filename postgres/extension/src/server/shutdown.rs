//! Tells a shutdown's SIGTERM, which ends a commit's wait, from any other, which does not.
//!
//! The signal's sender does not tell: two that are pending at once become one, and a WAL sender that runs SQL
//! sends the shutdown's to itself. Nor does the lock file alone, which says `stopping` while a smart shutdown
//! lets sessions go on. But our worker is stopped at the same moment as the sessions, in either kind of shutdown.
//!
//! So a SIGTERM is the shutdown's if the file says `stopping` and there is no worker. A session that still
//! finds one gets another signal from it: the worker looks at the file after it has said that it is gone.

use std::ffi::c_int;

use pgrx::{pg_guard, pg_sys};

use super::{SharedMemory, is_shutting_down};

/// Makes this process the worker, until it exits for whatever reason.
pub(super) fn become_worker(memory: SharedMemory) {
    // SAFETY: the process is attached to shared memory, and its latch is the one in its `PGPROC`.
    unsafe {
        pg_sys::before_shmem_exit(Some(on_worker_exit), pg_sys::Datum::null());
        memory.set_worker(pg_sys::MyLatch);
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn on_worker_exit(_code: c_int, _argument: pg_sys::Datum) {
    // SAFETY: it may be null.
    SharedMemory::attached().inspect(|memory| unsafe { memory.set_worker(std::ptr::null_mut()) });
    if is_shutting_down() {
        sessions().for_each(Session::terminate);
    }
}

/// For a process that has had a SIGTERM. A signal handler may call this.
pub(super) fn is_ending_sessions(memory: SharedMemory) -> bool {
    memory.has_given_up_waits() || (is_shutting_down() && !memory.has_worker())
}

/// After this, no other session can read a commit whose wait is given up. A signal handler may call it.
pub(super) fn shut_readers_out(memory: SharedMemory) {
    // This stops new queries. One that is running may be waiting for our locks, and have had no signal yet.
    memory.note_waits_given_up();
    sessions().filter(|it| !it.is_waiting).for_each(Session::terminate);
}

struct Session {
    pid: c_int,
    /// For the confirmation of its own commit.
    is_waiting: bool,
}

impl Session {
    fn terminate(self) {
        // SAFETY: it only sends a signal.
        unsafe { libc::kill(self.pid, libc::SIGTERM) };
    }
}

/// The other processes that can run SQL. A logical stream cannot, and is left to send the rest of the WAL.
fn sessions() -> impl Iterator<Item = Session> {
    // SAFETY: the first so many `PGPROC`s are those of backends, workers and WAL senders, and are never freed.
    // Their fields are read without a lock, so a process may be just coming or going, as in `pg_terminate_backend`.
    unsafe {
        (0..pg_sys::MaxBackends as usize).filter_map(|index| {
            let other = (*pg_sys::ProcGlobal).allProcs.add(index);
            // PostgreSQL 15 leaves `pid` set after the process has gone, when the number may be a stranger's.
            let pid = (&raw const (*other).procLatch.owner_pid).read_volatile();
            let database = (&raw const (*other).databaseId).read_volatile();
            let flags = u32::from((&raw const (*other).statusFlags).read_volatile());
            let state = (&raw const (*other).syncRepState).read_volatile();
            let runs_sql =
                database != pg_sys::InvalidOid && flags & pg_sys::PROC_IN_LOGICAL_DECODING == 0;
            let is_waiting = state == pg_sys::SYNC_REP_WAITING as c_int;
            (pid > 0 && pid != pg_sys::MyProcPid && runs_sql).then_some(Session { pid, is_waiting })
        })
    }
}
