//! How a WAL sender comes to call us. PostgreSQL has no hook for replies, so we wrap two of the
//! functions through which a sender uses its socket:
//!
//! - `is_send_pending`. Each loop that reads replies (`WalSndLoop`, `WalSndWaitForWal` and
//!   `ProcessPendingWrites`) calls it before it sleeps, and so does the end of catch-up. A logical
//!   sender that has more WAL to decode may take one more record first.
//! - `putmessage`. `CopyBothResponse` starts a stream, and `ReadyForQuery` follows the login, and
//!   the end of a stream, whether that was orderly or an error.

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::ptr;

use pgrx::pg_sys::ffi::pg_guard_ffi_boundary;
use pgrx::{pg_guard, pg_sys};
use syncrep::{Kind, Positions, State};

use super::{SharedMemory, hooks, owned};

const COPY_BOTH_RESPONSE: u8 = b'W';
const READY_FOR_QUERY: u8 = b'Z';

/// `PQcommMethods`, from `libpq/libpq.h`.
#[derive(Clone, Copy)]
#[repr(C)]
struct SocketMethods {
    comm_reset: unsafe extern "C-unwind" fn(),
    flush: unsafe extern "C-unwind" fn() -> c_int,
    flush_if_writable: unsafe extern "C-unwind" fn() -> c_int,
    is_send_pending: unsafe extern "C-unwind" fn() -> bool,
    putmessage: unsafe extern "C-unwind" fn(c_char, *const c_char, usize) -> c_int,
    putmessage_noblock: unsafe extern "C-unwind" fn(c_char, *const c_char, usize),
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
}

pub(super) fn install_hook() {
    // SAFETY: this is a global variable, and this is when modules set it.
    NEXT_HOOK.set(unsafe { ptr::replace(&raw mut ClientAuthentication_hook, Some(authenticated)) });
}

#[pg_guard]
unsafe extern "C-unwind" fn authenticated(port: *mut pg_sys::Port, status: c_int) {
    // SAFETY: `port` is this connection's. The methods are leaked, so they last as long as the
    // process.
    unsafe {
        if let Some(next) = NEXT_HOOK.get() {
            pg_guard_ffi_boundary(|| next(port, status));
        }
        if status == pg_sys::STATUS_OK as c_int && pg_sys::am_walsender {
            WRAPPED.set(PqCommMethods);
            let ours = SocketMethods { is_send_pending, putmessage, ..*PqCommMethods };
            PqCommMethods = Box::leak(Box::new(ours));
            // This runs before the sender gives up its `WalSnd`.
            pg_sys::before_shmem_exit(Some(exiting), pg_sys::Datum::null());
        }
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn is_send_pending() -> bool {
    (hooks().look_for_events)();
    // SAFETY: the wrapped methods were saved before ours were installed.
    unsafe { pg_guard_ffi_boundary(|| ((*WRAPPED.get()).is_send_pending)()) }
}

#[pg_guard]
unsafe extern "C-unwind" fn putmessage(tag: c_char, body: *const c_char, length: usize) -> c_int {
    match (tag as u8, SharedMemory::attached().zip(OwnWalSnd::get())) {
        (COPY_BOTH_RESPONSE, Some((memory, own))) => {
            // SAFETY: it is null, or the command that is running.
            (hooks().stream_starts)(memory, own, &unsafe { owned(pg_sys::debug_query_string) });
        }
        (READY_FOR_QUERY, Some((memory, own))) => (hooks().awaits_command)(memory, own),
        _ => {}
    }
    // SAFETY: as in `is_send_pending`, and the arguments are passed on unchanged.
    unsafe { pg_guard_ffi_boundary(|| ((*WRAPPED.get()).putmessage)(tag, body, length)) }
}

#[pg_guard]
unsafe extern "C-unwind" fn exiting(_code: c_int, _argument: pg_sys::Datum) {
    if let Some((memory, own)) = SharedMemory::attached().zip(OwnWalSnd::get()) {
        (hooks().stream_ends)(memory, own);
    }
}

/// This process's `WalSnd`. Nobody else writes the fields that are read here, so they need no lock.
#[derive(Clone, Copy)]
pub struct OwnWalSnd(*const pg_sys::WalSnd);

/// The time tells a reply from one with the same positions in an earlier stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Reply {
    pub positions: Positions,
    time: pg_sys::TimestampTz,
}

impl OwnWalSnd {
    fn get() -> Option<Self> {
        // SAFETY: this reads a global variable.
        Some(Self(unsafe { pg_sys::MyWalSnd })).filter(|own| !own.0.is_null())
    }

    pub fn slot(self) -> usize {
        // SAFETY: it is an element of that array.
        unsafe { self.0.offset_from_unsigned((&raw const (*pg_sys::WalSndCtl).walsnds).cast()) }
    }

    pub fn pid(self) -> i32 {
        // SAFETY: this reads a global variable.
        unsafe { pg_sys::MyProcPid }
    }

    /// The kind of the stream. A connection to a database may ask for either.
    pub fn kind(self) -> Kind {
        // SAFETY: we have acquired the replication slot, and its database never changes.
        let has_logical_slot = unsafe {
            let slot = pg_sys::MyReplicationSlot;
            !slot.is_null() && (*slot).data.database != pg_sys::InvalidOid
        };
        if has_logical_slot { Kind::Logical } else { Kind::Physical }
    }

    pub fn state(self) -> State {
        // SAFETY: only this process writes it.
        match unsafe { (*self.0).state } {
            pg_sys::WalSndState::WALSNDSTATE_BACKUP => State::Backup,
            pg_sys::WalSndState::WALSNDSTATE_CATCHUP => State::Catchup,
            pg_sys::WalSndState::WALSNDSTATE_STREAMING => State::Streaming,
            pg_sys::WalSndState::WALSNDSTATE_STOPPING => State::Stopping,
            _ => State::Startup,
        }
    }

    pub fn last_reply(self) -> Reply {
        // SAFETY: only this process writes them.
        let (write, flush, apply, time) =
            unsafe { ((*self.0).write, (*self.0).flush, (*self.0).apply, (*self.0).replyTime) };
        Reply { positions: Positions::new(write.into(), flush.into(), apply.into()), time }
    }
}
