//! The module's shared memory: the published settings, and an entry beside each `WalSnd`.
//!
//! PostgreSQL makes it anew after a crash, together with the `WalSnd` array. Other processes write
//! it at any time, so it is reached through raw pointers, and only under the lock that each field
//! names.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use pgrx::{pg_guard, pg_sys};
use syncrep::hosted::{Counters, SlotCopy};
use syncrep::{Kind, PolicyVersion, Positions, limits};

use super::lock::{Locked, with_spinlock};
use super::queues::Queues;
use crate::settings::{Enforcement, Settings};

const NAME: &std::ffi::CStr = c"pg_syncrep";

#[repr(C)]
struct Header {
    counters: Counters,
    /// See `guc.rs`.
    postmaster_reloads: AtomicU64,
    /// What the policies have confirmed. Under `SyncRepLock`.
    confirmed: Positions,
    confirmed_has_risen: pg_sys::ConditionVariable,
    /// The lock for the four fields that follow. This pointer is set once, when the memory is made.
    settings_lock: *mut pg_sys::LWLock,
    enforcement: Enforcement,
    are_outdated: bool,
    policy: Text<{ limits::POLICY_BYTES }>,
    non_voting: Text<{ limits::POLICY_BYTES }>,
    /// One for each `WalSnd`, under that slot's spinlock.
    entries: [Option<Entry>; 0],
}

/// What we know of a sender that is streaming. Only that sender writes it.
#[derive(Clone, Copy)]
pub struct Entry {
    pub pid: i32,
    pub name: Name,
    pub kind: Kind,
    pub is_on_current_timeline: bool,
    /// Whether its latest replies were ignored.
    pub is_disbelieved: bool,
    pub copy: SlotCopy,
}

/// PostgreSQL cuts an `application_name` to 63 bytes, and may then write each of them as `\xNN`.
pub type Name = Text<{ 4 * pg_sys::NAMEDATALEN as usize }>;

/// A string that shared memory can hold. All zeros make an empty one.
#[derive(Clone, Copy)]
pub struct Text<const CAPACITY: usize> {
    length: usize,
    bytes: [u8; CAPACITY],
}

impl<const CAPACITY: usize> Text<CAPACITY> {
    pub fn new(text: &str) -> Self {
        let mut new = Self { length: 0, bytes: [0; CAPACITY] };
        new.set(text);
        new
    }

    fn set(&mut self, text: &str) {
        self.bytes[..text.len()].copy_from_slice(text.as_bytes());
        self.length = text.len();
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.bytes[..self.length]).unwrap_or_default()
    }
}

#[derive(Clone, Copy)]
pub struct SharedMemory(*mut Header);

// Each process inherits these from the postmaster.
thread_local! {
    static ATTACHED: Cell<Option<SharedMemory>> = const { Cell::new(None) };
    static NEXT_REQUEST_HOOK: Cell<pg_sys::shmem_request_hook_type> = const { Cell::new(None) };
    static NEXT_STARTUP_HOOK: Cell<pg_sys::shmem_startup_hook_type> = const { Cell::new(None) };
}

pub(super) fn install_hooks() {
    // SAFETY: these are global variables, and this is when modules set them.
    unsafe {
        NEXT_REQUEST_HOOK.set(ptr::replace(&raw mut pg_sys::shmem_request_hook, Some(request)));
        NEXT_STARTUP_HOOK.set(ptr::replace(&raw mut pg_sys::shmem_startup_hook, Some(create)));
    }
}

// A background worker ignores SIGHUP until it has a handler, so it can miss a reload just after it
// is forked. The postmaster therefore counts the times that it reads our settings, both in its own
// memory and in shared memory. A worker that has inherited a lower count has missed one.
thread_local!(pub(super) static RELOADS: Cell<u64> = const { Cell::new(0) });

fn slots() -> usize {
    // SAFETY: this reads a global variable, which only a restart changes.
    unsafe { pg_sys::max_wal_senders as usize }
}

fn size() -> usize {
    size_of::<Header>() + slots() * size_of::<Option<Entry>>()
}

#[pg_guard]
unsafe extern "C-unwind" fn request() {
    // SAFETY: this is the hook in which these calls are allowed.
    unsafe {
        if let Some(next) = NEXT_REQUEST_HOOK.get() {
            pg_sys::ffi::pg_guard_ffi_boundary(|| next());
        }
        pg_sys::RequestAddinShmemSpace(size());
        pg_sys::RequestNamedLWLockTranche(NAME.as_ptr(), 1);
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn create() {
    // SAFETY: on Unix only the postmaster runs this, on new memory and with no children yet. The
    // allocation has the size that was requested, and is aligned to a cache line.
    unsafe {
        if let Some(next) = NEXT_STARTUP_HOOK.get() {
            pg_sys::ffi::pg_guard_ffi_boundary(|| next());
        }
        let header = pg_sys::ShmemInitStruct(NAME.as_ptr(), size(), &mut false).cast::<Header>();
        header.write_bytes(0, 1);
        (&raw mut (*header).counters).write(Counters::new());
        (*header).postmaster_reloads = AtomicU64::new(RELOADS.get());
        pg_sys::ConditionVariableInit(&raw mut (*header).confirmed_has_risen);
        (*header).settings_lock = &raw mut (*pg_sys::GetNamedLWLockTranche(NAME.as_ptr())).lock;
        (&raw mut (*header).enforcement).write(Enforcement::Starting);
        let memory = SharedMemory(header);
        (0..slots()).for_each(|slot| memory.slot(slot).1.write(None));
        ATTACHED.set(Some(memory));
    }
}

impl SharedMemory {
    /// `None` unless the module was preloaded.
    pub fn attached() -> Option<Self> {
        ATTACHED.get()
    }

    pub fn counters(&self) -> &Counters {
        // SAFETY: the memory outlives every process that uses it, and this field is all atomics.
        unsafe { &(*self.0).counters }
    }

    pub(super) fn postmaster_reloads(&self) -> &AtomicU64 {
        // SAFETY: as for the counters.
        unsafe { &(*self.0).postmaster_reloads }
    }

    pub fn settings(self) -> Settings {
        // SAFETY: these fields are read under their lock.
        unsafe {
            let _locked = Locked::new((*self.0).settings_lock);
            Settings {
                policy: (*self.0).policy.as_str().into(),
                non_voting: (*self.0).non_voting.as_str().into(),
                enforcement: (*self.0).enforcement,
                are_outdated: (*self.0).are_outdated,
            }
        }
    }

    /// The check hooks have refused any text that would not fit.
    pub fn publish(self, settings: &Settings) -> PolicyVersion {
        // SAFETY: these fields are written under their lock.
        unsafe {
            let _locked = Locked::new((*self.0).settings_lock);
            (*self.0).policy.set(&settings.policy);
            (*self.0).non_voting.set(&settings.non_voting);
            (*self.0).enforcement = settings.enforcement;
            (*self.0).are_outdated = settings.are_outdated;
            self.counters().next_policy_version()
        }
    }

    pub fn slots(self) -> usize {
        slots()
    }

    fn slot(self, slot: usize) -> (*mut pg_sys::WalSnd, *mut Option<Entry>) {
        assert!(slot < slots());
        // SAFETY: both arrays have an element for each slot.
        unsafe {
            let walsnds = (&raw mut (*pg_sys::WalSndCtl).walsnds).cast::<pg_sys::WalSnd>();
            (walsnds.add(slot), (&raw mut (*self.0).entries).cast::<Option<Entry>>().add(slot))
        }
    }

    /// Runs `access` on the entry, if the sender that wrote it still has that `WalSnd`. It runs
    /// under the spinlock, so it must only copy a few fields.
    fn with_entry<T>(self, slot: usize, access: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        let (walsnd, entry) = self.slot(slot);
        // SAFETY: the spinlock gives us the only access to both.
        unsafe {
            with_spinlock(walsnd, || {
                (*entry).as_mut().filter(|it| it.pid == (*walsnd).pid).map(access)
            })
        }
    }

    pub fn entry(self, slot: usize) -> Option<Entry> {
        self.with_entry(slot, |entry| *entry)
    }

    /// The part of the entry that a decision reads.
    pub fn copy(self, slot: usize) -> Option<SlotCopy> {
        self.with_entry(slot, |entry| entry.copy)
    }

    pub fn set_copy(self, slot: usize, copy: SlotCopy) {
        self.with_entry(slot, |entry| entry.copy = copy);
    }

    pub fn set_disbelieved(self, slot: usize, is_disbelieved: bool) {
        self.with_entry(slot, |entry| entry.is_disbelieved = is_disbelieved);
    }

    pub fn set_entry(self, slot: usize, new: Option<Entry>) {
        let (walsnd, entry) = self.slot(slot);
        // SAFETY: it is written under the slot's spinlock.
        unsafe { with_spinlock(walsnd, || *entry = new) }
    }

    /// Whether PostgreSQL's own processes are making commits wait, and releasing none: the
    /// checkpointer has told backends to queue, and no streaming sender takes itself for
    /// synchronous.
    pub fn is_server_holding_commits(self) -> bool {
        let has_priority = |slot| {
            let walsnd = self.slot(slot).0;
            // SAFETY: it is read under the slot's spinlock.
            self.with_entry(slot, |_| unsafe { (*walsnd).sync_standby_priority } != 0) == Some(true)
        };
        let do_backends_queue = self.lock_queues().do_backends_queue();
        do_backends_queue && !(0..slots()).any(has_priority)
    }

    pub fn lock_queues(self) -> Queues {
        // SAFETY: nothing else touches this field.
        unsafe { Queues::lock(&raw mut (*self.0).confirmed) }
    }

    /// Wakes the sessions in [`wait_for_confirmation`](Self::wait_for_confirmation).
    pub fn announce_confirmation(self) {
        // SAFETY: it was initialised, and has a lock of its own.
        unsafe { pg_sys::ConditionVariableBroadcast(&raw mut (*self.0).confirmed_has_risen) }
    }

    /// Whether `is_enough` came true in time. Cancelling the query raises the usual error.
    pub fn wait_for_confirmation(
        self,
        deadline: Option<Instant>,
        is_enough: impl Fn(Positions) -> bool,
    ) -> bool {
        // SAFETY: as above. We join its sleepers before the first look, so no rise can be missed.
        // If an error ends the wait, aborting the transaction takes us off that list.
        unsafe {
            let has_risen = &raw mut (*self.0).confirmed_has_risen;
            pg_sys::ConditionVariablePrepareToSleep(has_risen);
            let outcome = loop {
                let left = deadline.map(|it| it.saturating_duration_since(Instant::now()));
                let confirmed = self.lock_queues().confirmed();
                if is_enough(confirmed) || left.is_some_and(|left| left.is_zero()) {
                    break is_enough(confirmed);
                }
                let millis = left.map_or(u128::MAX, |left| left.as_millis() + 1);
                let millis = i32::try_from(millis).unwrap_or(i32::MAX).into();
                pg_sys::ConditionVariableTimedSleep(has_risen, millis, pg_sys::PG_WAIT_EXTENSION);
            };
            pg_sys::ConditionVariableCancelSleep();
            outcome
        }
    }
}
