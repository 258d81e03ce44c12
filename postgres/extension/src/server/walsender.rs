//! How a WAL sender comes to call us. PostgreSQL has no hook for replies, so we wrap three of the
//! functions through which a sender uses its socket:
//!
//! - `is_send_pending`. Each loop that reads replies (`WalSndLoop`, `WalSndWaitForWal` and
//!   `ProcessPendingWrites`) calls it before it sleeps, and so does the end of catch-up. A logical
//!   sender that has more WAL to decode may take one more record first.
//! - `putmessage`. `CopyBothResponse` starts a stream, and `ReadyForQuery` follows the login, and
//!   the end of a stream, whether that was orderly or an error.
//! - `putmessage_noblock`. All of a stream goes through it.

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::ptr;
use std::time::{Duration, SystemTime};

use pgrx::pg_sys::ffi::pg_guard_ffi_boundary;
use pgrx::{pg_guard, pg_sys};
use syncrep::sender::{SenderMessage, Timestamp};
use syncrep::{Kind, Lsn, Positions, State};

use super::socket::{self, SocketMethods};
use super::{SharedMemory, hooks, owned};

const COPY_BOTH_RESPONSE: u8 = b'W';
const COPY_DATA: u8 = b'd';
const COPY_DONE: u8 = b'c';
const DATA_ROW: u8 = b'D';
const READY_FOR_QUERY: u8 = b'Z';

// pgrx does not bind these.
unsafe extern "C" {
    fn RegisterTimeout(id: c_int, handler: extern "C" fn()) -> c_int;
    fn enable_timeout_after(id: c_int, millis: c_int);
}

thread_local! {
    static WRAPPED: Cell<*const SocketMethods> = const { Cell::new(ptr::null()) };
    /// Whether a stream's messages may be sent.
    static IS_STREAMING: Cell<bool> = const { Cell::new(false) };
    static TIMEOUT: Cell<Option<c_int>> = const { Cell::new(None) };
}

/// Call it once the sender has logged in.
pub(super) fn wrap_socket() {
    WRAPPED.set(socket::wrap(|theirs| SocketMethods {
        is_send_pending,
        putmessage,
        putmessage_noblock,
        ..theirs
    }));
    // SAFETY: the process is attached to shared memory. This runs before it gives up its `WalSnd`.
    unsafe { pg_sys::before_shmem_exit(Some(exiting), pg_sys::Datum::null()) };
}

#[pg_guard]
unsafe extern "C-unwind" fn is_send_pending() -> bool {
    (hooks().look_for_events)();
    // SAFETY: the wrapped methods were saved before ours were installed.
    unsafe { pg_guard_ffi_boundary(|| ((*WRAPPED.get()).is_send_pending)()) }
}

#[pg_guard]
unsafe extern "C-unwind" fn putmessage(tag: c_char, body: *const c_char, length: usize) -> c_int {
    // SAFETY: it is null, or the command that is running.
    let command = || unsafe { owned(pg_sys::debug_query_string) };
    match (tag as u8, SharedMemory::attached().zip(OwnWalSnd::get())) {
        (COPY_BOTH_RESPONSE, Some((memory, own))) => {
            (hooks().stream_starts)(memory, own, &command());
            IS_STREAMING.set(true);
        }
        (DATA_ROW, Some((memory, _))) => (hooks().sends_row)(memory, &command()),
        (READY_FOR_QUERY, Some((memory, own))) => {
            IS_STREAMING.set(false);
            (hooks().awaits_command)(memory, own);
        }
        _ => {}
    }
    // SAFETY: as in `is_send_pending`, and the arguments are passed on unchanged.
    unsafe { pg_guard_ffi_boundary(|| ((*WRAPPED.get()).putmessage)(tag, body, length)) }
}

#[pg_guard]
unsafe extern "C-unwind" fn putmessage_noblock(tag: c_char, body: *const c_char, length: usize) {
    if let (COPY_DATA, Some((memory, own))) =
        (tag as u8, SharedMemory::attached().zip(OwnWalSnd::get()))
        && has_logical_slot()
    {
        // SAFETY: the body has that length.
        let message = unsafe { std::slice::from_raw_parts(body.cast::<u8>(), length) };
        // Data and keepalives both have a position after their tag.
        if let Some(position) = message.get(1..).and_then(<[u8]>::first_chunk) {
            let position = Lsn::new(u64::from_be_bytes(*position));
            (hooks().sends_decoded)(memory, own, position, message[0] == b'w');
        }
    }
    // SAFETY: as in `putmessage`.
    unsafe { pg_guard_ffi_boundary(|| ((*WRAPPED.get()).putmessage_noblock)(tag, body, length)) };
    // That call has gone on to `putmessage`, where this message must still count as the stream's.
    if tag as u8 == COPY_DONE {
        IS_STREAMING.set(false);
    }
}

pub(super) fn is_streaming() -> bool {
    IS_STREAMING.get()
}

fn replication_slot() -> Option<pg_sys::ReplicationSlotPersistentData> {
    // SAFETY: we have acquired the slot, so the fields that we use change only in this process.
    unsafe { Some(pg_sys::MyReplicationSlot).filter(|it| !it.is_null()).map(|it| (*it).data) }
}

pub(super) fn has_logical_slot() -> bool {
    replication_slot().is_some_and(|slot| slot.database != pg_sys::InvalidOid)
}

#[pg_guard]
unsafe extern "C-unwind" fn exiting(_code: c_int, _argument: pg_sys::Datum) {
    IS_STREAMING.set(false);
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
        if has_logical_slot() { Kind::Logical } else { Kind::Physical }
    }

    /// The restart position of its replication slot, and whether that is temporary.
    pub fn replication_slot(self) -> Option<(Lsn, bool)> {
        let temporary = pg_sys::ReplicationSlotPersistency::RS_TEMPORARY;
        replication_slot().map(|slot| (slot.restart_lsn.into(), slot.persistency == temporary))
    }

    /// Takes its physical slot back to `restart`, from where PostgreSQL has moved it for the last reply.
    pub fn hold_slot_at(self, restart: Lsn) {
        // SAFETY: we have acquired the slot, and others read this field under its spinlock.
        unsafe {
            let slot = pg_sys::MyReplicationSlot;
            if slot.is_null() || (*slot).data.restart_lsn <= restart.get() {
                return;
            }
            pg_sys::SpinLockAcquire(&raw mut (*slot).mutex);
            (*slot).data.restart_lsn = restart.get();
            pg_sys::SpinLockRelease(&raw mut (*slot).mutex);
            pg_sys::ReplicationSlotMarkDirty();
            pg_sys::ReplicationSlotsComputeRequiredLSN();
        }
    }

    /// How far it has sent the WAL, or decoded it.
    pub fn sent(self) -> Lsn {
        // SAFETY: only this process writes it.
        Lsn::new(unsafe { (*self.0).sentPtr })
    }

    /// Sends a keepalive, between two of the sender's own messages.
    pub fn ask_for_reply(self, position: Lsn) {
        let (mut message, time) = (Vec::new(), Timestamp::from(SystemTime::now()));
        SenderMessage::Keepalive { position, time, reply_requested: true }.encode(&mut message);
        if is_streaming() {
            let (tag, body, length) = (COPY_DATA as c_char, message.as_ptr().cast(), message.len());
            // SAFETY: as in `putmessage`, and the body has that length.
            unsafe {
                pg_guard_ffi_boundary(|| ((*WRAPPED.get()).putmessage_noblock)(tag, body, length))
            }
            self.flush();
        }
    }

    /// Sends what the socket takes. If the client has gone, the next check for interrupts ends the process.
    pub fn flush(self) {
        // SAFETY: as in `is_send_pending`.
        unsafe { pg_guard_ffi_boundary(|| ((*WRAPPED.get()).flush_if_writable)()) };
    }

    /// Has the sender go round its loop after this long.
    pub fn wake_after(self, time: Duration) {
        /// PostgreSQL sets the latch for every timeout.
        extern "C" fn do_nothing() {}
        // SAFETY: any id beyond PostgreSQL's own asks for a free one. The handler is called in a signal.
        unsafe {
            pg_guard_ffi_boundary(|| {
                let id = TIMEOUT.get().unwrap_or_else(|| RegisterTimeout(c_int::MAX, do_nothing));
                TIMEOUT.set(Some(id));
                enable_timeout_after(id, time.as_millis() as c_int);
            });
        }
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
