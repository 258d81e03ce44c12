//! Wraps the functions through which a process writes to its client.
//!
//! Once a wait has been given up, its unconfirmed commit shows. Every other session has been told to end, but
//! one that has just checked for interrupts can still find that commit, and would send what it found. So from
//! then on a session sends nothing but the reason for its end.
//!
//! What is dropped may be the answer to a commit that was confirmed. An error in its place would say that the
//! commit had failed, so after that the connection closes in silence.

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::ptr;

use pgrx::pg_sys::ffi::pg_guard_ffi_boundary;
use pgrx::{pg_guard, pg_sys};

use super::{SharedMemory, walsender};

const ERROR_RESPONSE: u8 = b'E';
const NOTICE_RESPONSE: u8 = b'N';
/// The field of either that gives the code `admin_shutdown`.
const ADMIN_SHUTDOWN: &[u8] = b"C57P01";

/// `PQcommMethods`, from `libpq/libpq.h`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct SocketMethods {
    pub comm_reset: unsafe extern "C-unwind" fn(),
    pub flush: unsafe extern "C-unwind" fn() -> c_int,
    pub flush_if_writable: unsafe extern "C-unwind" fn() -> c_int,
    pub is_send_pending: unsafe extern "C-unwind" fn() -> bool,
    pub putmessage: unsafe extern "C-unwind" fn(c_char, *const c_char, usize) -> c_int,
    pub putmessage_noblock: unsafe extern "C-unwind" fn(c_char, *const c_char, usize),
}

type AuthenticationHook = Option<unsafe extern "C-unwind" fn(*mut pg_sys::Port, c_int)>;

// pgrx does not bind these.
unsafe extern "C" {
    static mut PqCommMethods: *const SocketMethods;
    static mut ClientAuthentication_hook: AuthenticationHook;
}

thread_local! {
    static NEXT_HOOK: Cell<AuthenticationHook> = const { Cell::new(None) };
    static WRAPPED: Cell<*const SocketMethods> = const { Cell::new(ptr::null()) };
    static HAS_DROPPED: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn install_hook() {
    // SAFETY: this is a global variable, and this is when modules set it.
    NEXT_HOOK.set(unsafe { ptr::replace(&raw mut ClientAuthentication_hook, Some(authenticated)) });
}

#[pg_guard]
unsafe extern "C-unwind" fn authenticated(port: *mut pg_sys::Port, status: c_int) {
    // SAFETY: `port` is this connection's, and `am_walsender` is a global variable.
    unsafe {
        if let Some(next) = NEXT_HOOK.get() {
            pg_guard_ffi_boundary(|| next(port, status));
        }
        if status == pg_sys::STATUS_OK as c_int {
            WRAPPED.set(wrap(|theirs| SocketMethods { putmessage, ..theirs }));
            if pg_sys::am_walsender {
                walsender::wrap_socket();
            }
        }
    }
}

/// Puts other methods in place, and returns the ones that they are to call.
pub(super) fn wrap(ours: impl FnOnce(SocketMethods) -> SocketMethods) -> *const SocketMethods {
    // SAFETY: the variable always points to methods. Ours are leaked, so they last as long as the process.
    unsafe { ptr::replace(&raw mut PqCommMethods, Box::leak(Box::new(ours(*PqCommMethods)))) }
}

/// It has no guard, and nothing to drop, since every row of every query comes through it.
unsafe extern "C-unwind" fn putmessage(tag: c_char, body: *const c_char, length: usize) -> c_int {
    // SAFETY: the body of an error or a notice has that length. The wrapped methods were saved before ours
    // could be called, and the arguments are passed on unchanged.
    unsafe {
        let is_farewell = || {
            [ERROR_RESPONSE, NOTICE_RESPONSE].contains(&(tag as u8))
                && std::slice::from_raw_parts(body.cast::<u8>(), length)
                    .split(|&byte| byte == 0)
                    .any(|field| field == ADMIN_SHUTDOWN)
        };
        if is_shut_out() && (HAS_DROPPED.get() || !is_farewell()) {
            // One that was waiting or streaming has not been told to end, and its client would wait for ever.
            if !HAS_DROPPED.replace(true) {
                libc::raise(libc::SIGTERM);
            }
            return 0;
        }
        ((*WRAPPED.get()).putmessage)(tag, body, length)
    }
}

/// A connection with no database sends only WAL and files. A stream sends WAL, or what the policy has confirmed.
fn is_shut_out() -> bool {
    SharedMemory::attached().is_some_and(SharedMemory::has_given_up_waits)
        // SAFETY: this reads a global variable.
        && unsafe { pg_sys::MyDatabaseId } != pg_sys::InvalidOid
        && !walsender::is_streaming()
}
