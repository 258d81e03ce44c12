//! The functions through which a process writes to its client, and how to wrap them.

use std::ffi::{c_char, c_int};
use std::ptr;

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

// pgrx does not bind this.
unsafe extern "C" {
    static mut PqCommMethods: *const SocketMethods;
}

/// Puts other methods in place, and returns the ones that they are to call.
pub(super) fn wrap(ours: impl FnOnce(SocketMethods) -> SocketMethods) -> *const SocketMethods {
    // SAFETY: the variable always points to methods. Ours are leaked, so they last as long as the process.
    unsafe { ptr::replace(&raw mut PqCommMethods, Box::leak(Box::new(ours(*PqCommMethods)))) }
}
