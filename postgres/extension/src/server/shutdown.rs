//! Tells a shutdown's SIGTERM, which ends a commit's wait, from any other, which does not.
//!
//! The signal's sender does not tell: two that are pending at once become one, and a WAL sender that runs SQL
//! sends the shutdown's to itself. Nor does the lock file alone, which says `stopping` while a smart shutdown
//! lets sessions go on. But our worker is stopped at the same moment as the sessions, in either kind of shutdown.
//!
//! So a SIGTERM is the shutdown's if the file says `stopping` and there is no worker. A session that handles the
//! signal before the worker has exited goes on waiting. The worker clears its entry as it exits, and then, if
//! the file says `stopping`, signals every session again.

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
    // SAFETY: `set_worker` accepts null.
    SharedMemory::attached().inspect(|memory| unsafe { memory.set_worker(std::ptr::null_mut()) });
    if is_shutting_down() {
        sessions().for_each(Session::terminate);
    }
}

/// Whether a shutdown has stopped waiting for sessions to leave. A signal handler may call this.
pub fn is_ending_sessions(memory: SharedMemory) -> bool {
    memory.has_given_up_waits() || (is_shutting_down() && !memory.has_worker())
}

/// After this, no other session can read a commit whose wait is given up. A signal handler may call it.
pub(super) fn shut_readers_out(memory: SharedMemory) {
    // This stops new queries, and the answers of those that are running.
    memory.note_waits_given_up();
    // A running query may be waiting for our locks, and have had no signal yet. A commit reads nothing more.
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

/// The other processes that can run SQL. A sender that is streaming cannot, and is left to send the rest of the WAL.
fn sessions() -> impl Iterator<Item = Session> {
    // SAFETY: the first so many `PGPROC`s are those of backends, workers and WAL senders, and are never freed.
    // Their fields are read without a lock, so a process may be just coming or going, as in `pg_terminate_backend`.
    unsafe {
        (0..pg_sys::MaxBackends as usize).filter_map(|index| {
            let other = (*pg_sys::ProcGlobal).allProcs.add(index);
            // The latch's owner is cleared at exit. In PostgreSQL 15 `pid` is not, and may come to be a stranger's.
            let pid = (&raw const (*other).procLatch.owner_pid).read_volatile();
            let database = (&raw const (*other).databaseId).read_volatile();
            let state = (&raw const (*other).syncRepState).read_volatile();
            let is_waiting = state == pg_sys::SYNC_REP_WAITING as c_int;
            let is_other = pid > 0 && pid != pg_sys::MyProcPid;
            (is_other && database != pg_sys::InvalidOid && !is_streaming(pid))
                .then_some(Session { pid, is_waiting })
        })
    }
}

fn is_streaming(pid: c_int) -> bool {
    use pg_sys::WalSndState::{WALSNDSTATE_BACKUP, WALSNDSTATE_STARTUP};
    // SAFETY: there are so many `WalSnd`s. A signal handler must take no spinlock, so they too are read without.
    unsafe {
        let senders = (&raw const (*pg_sys::WalSndCtl).walsnds).cast::<pg_sys::WalSnd>();
        (0..pg_sys::max_wal_senders as usize).map(|slot| senders.add(slot)).any(|sender| {
            // A sender keeps the state of a backup after that has ended.
            (&raw const (*sender).pid).read_volatile() == pid
                && ![WALSNDSTATE_STARTUP, WALSNDSTATE_BACKUP]
                    .contains(&(&raw const (*sender).state).read_volatile())
        })
    }
}
