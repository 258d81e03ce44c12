//! Hides the postmaster's death from a committing process until that process has shut readers out.
//!
//! That death ends a commit's wait, and no hook runs between the wait and the commit showing. But PostgreSQL
//! believes it only after reading end-of-file from a pipe that the postmaster held open. So during a commit it
//! is given another pipe to read, which stays open. The kernel also sends each orphan SIGPWR, a moment later.
//! Our handler of that shuts readers out, and then puts the real pipe back.

use std::ffi::c_int;
use std::sync::Once;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use pgrx::{PgLogLevel, PgSqlErrorCode, pg_sys};

use super::{SharedMemory, report, set_own_latch, shutdown};

unsafe extern "C" {
    /// The first is the end that children read.
    static mut postmaster_alive_fds: [c_int; 2];
    static mut postmaster_possibly_dead: c_int;
    fn PostmasterIsAliveInternal() -> bool;
}

// Relaxed: a handler runs on the process's one thread.
static REAL_PIPE: AtomicI32 = AtomicI32::new(-1);
static OPEN_PIPE: AtomicI32 = AtomicI32::new(-1);

pub fn is_postmaster_alive() -> bool {
    // SAFETY: this is `PostmasterIsAlive`. A signal handler sets the flag.
    unsafe {
        (&raw const postmaster_possibly_dead).read_volatile() == 0 || PostmasterIsAliveInternal()
    }
}

/// Every process inherits both ends, and nothing is ever written.
pub(super) fn create_pipe() {
    let mut ends = [-1; 2];
    // SAFETY: there is room for two descriptors.
    if unsafe { libc::pipe2(ends.as_mut_ptr(), libc::O_NONBLOCK | libc::O_CLOEXEC) } != 0 {
        let message =
            format!("pg_syncrep cannot create a pipe: {}", std::io::Error::last_os_error());
        report(PgLogLevel::FATAL, PgSqlErrorCode::ERRCODE_SYSTEM_ERROR, message);
    }
    OPEN_PIPE.store(ends[0], Relaxed);
}

pub(super) fn hide() {
    static SET_UP: Once = Once::new();
    // SAFETY: all zeros are an action with an empty mask, and the handler has a handler's signature. The
    // variables are this process's own.
    unsafe {
        SET_UP.call_once(|| {
            REAL_PIPE.store(watched().read_volatile(), Relaxed);
            let mut ours: libc::sigaction = std::mem::zeroed();
            ours.sa_sigaction = on_signal as *const () as usize;
            ours.sa_flags = libc::SA_RESTART;
            libc::sigaction(libc::SIGPWR, &ours, std::ptr::null_mut());
        });
        watched().write_volatile(OPEN_PIPE.load(Relaxed));
        // The signal may have come already.
        if (&raw const postmaster_possibly_dead).read_volatile() != 0 {
            on_signal(libc::SIGPWR);
        }
    }
}

/// Call it only after [`hide`], which is what finds the real pipe.
pub(super) fn reveal() {
    // SAFETY: the variable is this process's own.
    unsafe { watched().write_volatile(REAL_PIPE.load(Relaxed)) };
}

fn watched() -> *mut c_int {
    (&raw mut postmaster_alive_fds).cast()
}

/// It makes only calls that are allowed in a signal handler.
extern "C" fn on_signal(_signal: c_int) {
    // SAFETY: the variables are this process's own. The code that was interrupted may be about to read
    // `errno`, so it is put back.
    unsafe {
        let errno = *libc::__errno_location();
        let is_hidden = watched().read_volatile() == OPEN_PIPE.load(Relaxed);
        // Anybody may send this signal. The kernel sends it once we have a new parent.
        if is_hidden && libc::getppid() != pg_sys::PostmasterPid {
            SharedMemory::attached().into_iter().for_each(shutdown::shut_readers_out);
            reveal();
            // A wait that began while the pipe was hidden may be watching the other one.
            set_own_latch();
        }
        // This is all that PostgreSQL's own handler does.
        (&raw mut postmaster_possibly_dead).write_volatile(1);
        *libc::__errno_location() = errno;
    }
}
