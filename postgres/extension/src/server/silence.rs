//! Keeps a session from answering once a wait has been given up.
//!
//! That wait's unconfirmed commit shows. Every other session has been told to end, but one that has just checked
//! for interrupts can still find that commit, and would send what it found. So from then on a session sends
//! nothing but the reason for its end.
//!
//! What is dropped may be the answer to a commit that was confirmed. An error in its place would say that the
//! commit had failed, so after that the connection closes in silence.

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::ptr;

use pgrx::pg_sys;

use super::socket::{self, SocketMethods};
use super::{SharedMemory, walsender};

const ERROR_RESPONSE: u8 = b'E';
const NOTICE_RESPONSE: u8 = b'N';
/// The field of either that gives the code `admin_shutdown`.
const ADMIN_SHUTDOWN: &[u8] = b"C57P01";

thread_local! {
    static WRAPPED: Cell<*const SocketMethods> = const { Cell::new(ptr::null()) };
    static HAS_DROPPED: Cell<bool> = const { Cell::new(false) };
}

/// Call it once the session has logged in.
pub(super) fn wrap_socket() {
    WRAPPED.set(socket::wrap(|theirs| SocketMethods { putmessage, ..theirs }));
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
            // A session that was waiting or streaming was not told to end. Unless it ends now, its client will
            // wait for ever for the message that we drop.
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
