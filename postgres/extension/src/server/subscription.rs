//! How the worker of a subscription comes to call us, when this server is the subscriber.
//!
//! PostgreSQL calls no hook when such a worker connects, or before it commits or rolls back a prepared
//! transaction. So we find the worker at its first commit, and wrap the function with which it receives the
//! publisher's messages. There we see the end of a prepared transaction before it is applied.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use pgrx::pg_guard;
use pgrx::pg_sys::ffi::pg_guard_ffi_boundary;
use pgrx::pg_sys::{self, XactEvent};

use super::{SharedMemory, commit, do_commits_wait, hooks};

const XLOG_DATA: u8 = b'w';
/// Its tag, two positions and a time. The logical message follows.
const XLOG_DATA_HEADER: usize = 25;
const COMMIT_PREPARED: u8 = b'K';
const ROLLBACK_PREPARED: u8 = b'r';

thread_local! {
    static WRAPPED: Cell<pg_sys::walrcv_receive_fn> = const { Cell::new(None) };
}

pub(super) fn install_hook() {
    // SAFETY: this is when modules set hooks, and every process inherits them.
    unsafe { pg_sys::RegisterXactCallback(Some(on_transaction), ptr::null_mut()) };
}

pub fn is_subscription_worker() -> bool {
    // SAFETY: it only reads a global variable.
    unsafe { pg_sys::IsLogicalWorker() }
}

/// A worker reads its subscription in a transaction. By then it has loaded the functions of a receiver, and has
/// not yet connected. A parallel apply worker never loads them. It gets all its work from a worker that has.
#[pg_guard]
unsafe extern "C-unwind" fn on_transaction(event: XactEvent::Type, _argument: *mut c_void) {
    // SAFETY: these are global variables. Our copy of the functions is leaked, so it lasts as long as the process.
    unsafe {
        let theirs = pg_sys::WalReceiverFunctions;
        if event != XactEvent::XACT_EVENT_PRE_COMMIT
            || theirs.is_null()
            || !is_subscription_worker()
        {
            return;
        }
        if WRAPPED.get().is_none() {
            WRAPPED.set((*theirs).walrcv_receive);
            let ours =
                pg_sys::WalReceiverFunctionsType { walrcv_receive: Some(receive), ..*theirs };
            pg_sys::WalReceiverFunctions = Box::leak(Box::new(ours));
        }
        // While it logs in, its `synchronous_commit` is still the server's.
        if pg_sys::Mode != pg_sys::ProcessingMode::InitProcessing && do_commits_wait() {
            SharedMemory::attached().into_iter().for_each(hooks().subscription_commits);
        }
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn receive(
    connection: *mut pg_sys::WalReceiverConn,
    buffer: *mut *mut c_char,
    socket: *mut pg_sys::pgsocket,
) -> c_int {
    // A worker skips the rollback of what it never prepared, and then no transaction ends.
    commit::deliver_signals();
    let wrapped = WRAPPED.get().expect("it was saved before ours was installed");
    // SAFETY: the arguments are passed on unchanged. A positive result is the length of the message in `buffer`.
    unsafe {
        let length = pg_guard_ffi_boundary(|| wrapped(connection, buffer, socket));
        let byte = |index| (*buffer).cast::<u8>().add(index).read();
        // Inside a transaction, the message could be a row of a table's first copy, with any bytes. We do not
        // test `synchronous_commit`, since the worker may reread that setting as it applies this message.
        if !pg_sys::IsTransactionState()
            && length > XLOG_DATA_HEADER as c_int
            && byte(0) == XLOG_DATA
            && [COMMIT_PREPARED, ROLLBACK_PREPARED].contains(&byte(XLOG_DATA_HEADER))
        {
            commit::defer_signals();
        }
        length
    }
}
