//! The module's shared memory: the published settings, and an entry beside each `WalSnd`.
//!
//! PostgreSQL makes it anew after a crash, together with the `WalSnd` array. Other processes write
//! it at any time, so it is reached through raw pointers, and only under the lock that each field
//! names.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU64};
use std::time::Instant;

use pgrx::{pg_guard, pg_sys};
use syncrep::hosted::{Counters, SlotCopy};
use syncrep::{Kind, Lsn, PolicyVersion, Positions};

use super::accepted::accepted_settings;
use super::lock::{Locked, with_spinlock};
use super::queues::{Queues, WakeUps};
use super::text::{Name, Stored};
use crate::settings::{Enforcement, Settings};

const NAME: &std::ffi::CStr = c"pg_syncrep";

#[repr(C)]
struct Header {
    counters: Counters,
    flags: Flags,
    /// What the policies have confirmed. Under `SyncRepLock`.
    confirmed: Positions,
    confirmed_has_risen: pg_sys::ConditionVariable,
    /// This pointer is set once, when the memory is made.
    settings_lock: *mut pg_sys::LWLock,
    /// Under that lock.
    configured: Stored,
    /// One for each `WalSnd`, under that slot's spinlock.
    slots: [Slot; 0],
}

/// What any process reads with no lock. All zeros are what a new server has. Each is written and read with
/// SeqCst, which pairs every read with the last write.
struct Flags {
    /// Written under the lock of the settings.
    enforcement: AtomicU8,
    /// A copy of that watermark, which may be behind it.
    confirmed_flush: AtomicU64,
    /// At least the end of the WAL with which the server became the primary, or 0 until that is noted.
    inherited_wal: AtomicU64,
    is_gate_open: AtomicBool,
    has_given_up_waits: AtomicBool,
    worker: AtomicPtr<pg_sys::Latch>,
}

/// Only its sender writes it.
struct Slot {
    /// The `application_name` of the last client that had it, streaming or not.
    name: Name,
    entry: Option<Entry>,
}

/// What we know of a sender that is streaming.
#[derive(Clone, Copy)]
pub struct Entry {
    pub pid: i32,
    pub name: Name,
    pub kind: Kind,
    pub doubt: Option<Doubt>,
    /// Whether its latest replies were ignored.
    pub is_disbelieved: bool,
    pub copy: SlotCopy,
}

/// Why a client has no vote, whatever the settings say.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Doubt {
    OtherTimeline,
    BaseBackup,
    SkippedWal,
    OnTrial,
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

fn slots() -> usize {
    // SAFETY: this reads a global variable, which only a restart changes.
    unsafe { pg_sys::max_wal_senders as usize }
}

fn size() -> usize {
    size_of::<Header>() + slots() * size_of::<Slot>()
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
        pg_sys::ConditionVariableInit(&raw mut (*header).confirmed_has_risen);
        (*header).settings_lock = &raw mut (*pg_sys::GetNamedLWLockTranche(NAME.as_ptr())).lock;
        (*header).configured.set(&accepted_settings());
        let memory = SharedMemory(header);
        (0..slots())
            .for_each(|slot| memory.slot(slot).1.write(Slot { name: Name::new(""), entry: None }));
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

    fn flags(&self) -> &Flags {
        // SAFETY: as for the counters.
        unsafe { &(*self.0).flags }
    }

    pub fn settings(self) -> Settings {
        // SAFETY: it is read under its lock.
        unsafe {
            let _locked = Locked::new((*self.0).settings_lock);
            Settings { configured: (*self.0).configured.get(), enforcement: self.enforcement() }
        }
    }

    pub fn publish(self, settings: &Settings) -> PolicyVersion {
        // SAFETY: it is written under its lock.
        unsafe {
            let _locked = Locked::new((*self.0).settings_lock);
            (*self.0).configured.set(&settings.configured);
            self.flags().enforcement.store(settings.enforcement as u8, SeqCst);
            self.counters().next_policy_version()
        }
    }

    pub fn enforcement(self) -> Enforcement {
        Enforcement::ALL[usize::from(self.flags().enforcement.load(SeqCst))]
    }

    pub fn confirmed_flush(self) -> Lsn {
        Lsn::new(self.flags().confirmed_flush.load(SeqCst))
    }

    pub fn raise_confirmed_flush(self, flush: Lsn) {
        self.flags().confirmed_flush.fetch_max(flush.get(), SeqCst);
    }

    /// The first caller's `wal_end` stays.
    pub fn inherited_wal(self, wal_end: Lsn) -> Lsn {
        let first = self.flags().inherited_wal.compare_exchange(0, wal_end.get(), SeqCst, SeqCst);
        first.map_or_else(Lsn::new, |_| wal_end)
    }

    pub fn is_gate_open(self) -> bool {
        self.flags().is_gate_open.load(SeqCst)
    }

    pub fn open_gate(self) {
        self.flags().is_gate_open.store(true, SeqCst);
    }

    pub fn has_given_up_waits(self) -> bool {
        self.flags().has_given_up_waits.load(SeqCst)
    }

    pub(super) fn note_waits_given_up(self) {
        self.flags().has_given_up_waits.store(true, SeqCst);
    }

    /// # Safety
    ///
    /// `latch` must be in a `PGPROC`, or be null for no worker.
    pub(super) unsafe fn set_worker(self, latch: *mut pg_sys::Latch) {
        self.flags().worker.store(latch, SeqCst);
    }

    pub(super) fn has_worker(self) -> bool {
        !self.flags().worker.load(SeqCst).is_null()
    }

    pub fn wake_worker(self) {
        let latch = self.flags().worker.load(SeqCst);
        if !latch.is_null() {
            // SAFETY: it is in a `PGPROC`, which is never freed. For another owner it is a spurious wake-up.
            unsafe { pg_sys::SetLatch(latch) };
        }
    }

    /// Ends every wait, now and until [further notice](Queues::stop_letting_all_pass).
    pub fn let_all_pass(self) {
        let mut wake_ups = WakeUps::default();
        self.lock_queues().release(Positions::all(Lsn::MAX), &mut wake_ups);
        wake_ups.deliver();
    }

    pub fn slots(self) -> usize {
        slots()
    }

    fn slot(self, slot: usize) -> (*mut pg_sys::WalSnd, *mut Slot) {
        assert!(slot < slots());
        // SAFETY: both arrays have an element for each slot.
        unsafe {
            let walsnds = (&raw mut (*pg_sys::WalSndCtl).walsnds).cast::<pg_sys::WalSnd>();
            (walsnds.add(slot), (&raw mut (*self.0).slots).cast::<Slot>().add(slot))
        }
    }

    /// Runs `access` on the entry, if the sender that wrote it still has that `WalSnd`. It runs
    /// under the spinlock, so it must only copy a few fields.
    fn with_entry<T>(self, slot: usize, access: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        let (walsnd, ours) = self.slot(slot);
        // SAFETY: the spinlock gives us the only access to both.
        unsafe {
            with_spinlock(walsnd, || {
                (*ours).entry.as_mut().filter(|it| it.pid == (*walsnd).pid).map(access)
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

    pub fn set_doubt(self, slot: usize, doubt: Option<Doubt>) {
        self.with_entry(slot, |entry| entry.doubt = doubt);
    }

    pub fn set_entry(self, slot: usize, new: Option<Entry>) {
        let (walsnd, ours) = self.slot(slot);
        // SAFETY: it is written under the slot's spinlock.
        unsafe { with_spinlock(walsnd, || (*ours).entry = new) }
    }

    pub fn set_name(self, slot: usize, name: Name) {
        let (walsnd, ours) = self.slot(slot);
        // SAFETY: as above.
        unsafe { with_spinlock(walsnd, || (*ours).name = name) }
    }

    /// Whether a client of this name is being sent a base backup.
    pub fn is_backing_up(self, name: &str) -> bool {
        (0..slots()).map(|slot| self.slot(slot)).any(|(walsnd, ours)| {
            // SAFETY: these are read under the slot's spinlock.
            let (pid, state, its_name) =
                unsafe { with_spinlock(walsnd, || ((*walsnd).pid, (*walsnd).state, (*ours).name)) };
            pid != 0
                && state == pg_sys::WalSndState::WALSNDSTATE_BACKUP
                && its_name.as_str() == name
        })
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
