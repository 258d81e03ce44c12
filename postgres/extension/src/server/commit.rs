//! Keeps a commit's wait from being interrupted.
//!
//! `SyncRepWaitForLSN` gives up on a pending cancel or termination, and the commit then shows. Only the
//! handlers of SIGINT and SIGTERM make those pending, for timeouts too. So from just before a commit until
//! it has ended, ours stand in for them, and note the signal for later.
//!
//! A [`shutdown`]'s SIGTERM does get through, or one without a quorum would never end. PostgreSQL then tells
//! the client nothing more. Its commit does show, so every other session is ended first. The postmaster's
//! death also ends a wait, and [`postmaster_death`] ends the other sessions before it can.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{mem, ptr};

use libc::{SIGINT, SIGTERM};
use pgrx::pg_guard;
use pgrx::pg_sys::{self, XactEvent};

use super::{
    SharedMemory, do_commits_wait, has_uncommitted_writes, is_shutting_down, postmaster_death,
    set_own_latch, shutdown,
};
use crate::settings::Enforcement;

// Relaxed: a handler runs on the process's one thread.
static WAS_CANCELLED: AtomicBool = AtomicBool::new(false);
static WAS_TERMINATED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// While ours stand in: the handlers of SIGINT and SIGTERM.
    static REPLACED: Cell<Option<[libc::sigaction; 2]>> = const { Cell::new(None) };
    static NEXT_UTILITY_HOOK: Cell<pg_sys::ProcessUtility_hook_type> = const { Cell::new(None) };
}

pub(super) fn install_hooks() {
    // SAFETY: this is when modules set hooks. Callbacks run in the reverse order, so ours comes after those
    // of later modules, which may block and should stay interruptible.
    unsafe {
        pg_sys::RegisterXactCallback(Some(on_transaction), ptr::null_mut());
        NEXT_UTILITY_HOOK.set(ptr::replace(&raw mut pg_sys::ProcessUtility_hook, Some(on_utility)));
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn on_transaction(event: XactEvent::Type, _argument: *mut c_void) {
    match event {
        XactEvent::XACT_EVENT_PRE_COMMIT if do_commits_wait() && has_uncommitted_writes() => {
            defer_signals()
        }
        XactEvent::XACT_EVENT_PRE_PREPARE if do_commits_wait() => defer_signals(),
        XactEvent::XACT_EVENT_COMMIT
        | XactEvent::XACT_EVENT_PREPARE
        | XactEvent::XACT_EVENT_ABORT => deliver_signals(),
        _ => {}
    }
}

/// It has no guard, and nothing to drop, so that the errors of every utility command pass through unchanged.
#[allow(clippy::too_many_arguments, reason = "it is PostgreSQL's signature")]
unsafe extern "C-unwind" fn on_utility(
    statement: *mut pg_sys::PlannedStmt,
    text: *const c_char,
    is_read_only: bool,
    context: pg_sys::ProcessUtilityContext::Type,
    parameters: pg_sys::ParamListInfo,
    environment: *mut pg_sys::QueryEnvironment,
    destination: *mut pg_sys::DestReceiver,
    completion: *mut pg_sys::QueryCompletion,
) {
    unsafe extern "C-unwind" {
        fn standard_ProcessUtility(
            _: *mut pg_sys::PlannedStmt,
            _: *const c_char,
            _: bool,
            _: pg_sys::ProcessUtilityContext::Type,
            _: pg_sys::ParamListInfo,
            _: *mut pg_sys::QueryEnvironment,
            _: *mut pg_sys::DestReceiver,
            _: *mut pg_sys::QueryCompletion,
        );
    }
    // SAFETY: PostgreSQL passes a utility statement, and the arguments are passed on unchanged.
    unsafe {
        if context == pg_sys::ProcessUtilityContext::PROCESS_UTILITY_TOPLEVEL {
            before_utility((*statement).utilityStmt);
        }
        let next = NEXT_UTILITY_HOOK.get().unwrap_or(standard_ProcessUtility);
        next(
            statement,
            text,
            is_read_only,
            context,
            parameters,
            environment,
            destination,
            completion,
        );
    }
}

/// These two wait inside the command. The transaction that runs it ends right after, unless that is a
/// block, in which they are refused.
#[pg_guard]
unsafe extern "C-unwind" fn before_utility(node: *mut pg_sys::Node) {
    use pg_sys::TransactionStmtKind::{TRANS_STMT_COMMIT_PREPARED, TRANS_STMT_ROLLBACK_PREPARED};
    // SAFETY: a node has the type that its tag says.
    let kind = unsafe {
        ((*node).type_ == pg_sys::NodeTag::T_TransactionStmt && !pg_sys::IsTransactionBlock())
            .then(|| (*node.cast::<pg_sys::TransactionStmt>()).kind)
    };
    if matches!(kind, Some(TRANS_STMT_COMMIT_PREPARED | TRANS_STMT_ROLLBACK_PREPARED))
        && do_commits_wait()
    {
        defer_signals();
    }
}

pub(super) fn defer_signals() {
    let stands_aside =
        SharedMemory::attached().is_none_or(|it| it.enforcement() == Enforcement::OwnRule);
    if stands_aside || REPLACED.get().is_some() {
        return;
    }
    // SAFETY: all zeros are an action with an empty mask, and the handler has a handler's signature. The
    // flags of interrupts are global variables, which no handler but ours now writes.
    unsafe {
        let mut ours: libc::sigaction = mem::zeroed();
        ours.sa_sigaction = on_signal as *const () as usize;
        ours.sa_flags = libc::SA_RESTART;
        REPLACED.set(Some([SIGINT, SIGTERM].map(|signal| {
            let mut replaced = mem::zeroed();
            libc::sigaction(signal, &ours, &mut replaced);
            replaced
        })));
        postmaster_death::hide();

        // A signal that came just before can still abort the transaction, unless interrupts are held off.
        pg_sys::check_for_interrupts!();
        if ptr::replace(&raw mut pg_sys::QueryCancelPending, 0) != 0 {
            on_signal(SIGINT);
        }
        if ptr::replace(&raw mut pg_sys::ProcDiePending, 0) != 0 {
            on_signal(SIGTERM);
        }
        // A session drops its temporary tables as it exits, when it may have had the shutdown's one SIGTERM.
        if pg_sys::proc_exit_inprogress && is_shutting_down() {
            pg_sys::synchronous_commit =
                pg_sys::SyncCommitLevel::SYNCHRONOUS_COMMIT_LOCAL_FLUSH as c_int;
        }
    }
}

/// It makes only calls that are allowed in a signal handler.
extern "C" fn on_signal(signal: c_int) {
    if signal == SIGINT {
        return WAS_CANCELLED.store(true, Relaxed);
    }
    WAS_TERMINATED.store(true, Relaxed);
    let Some(memory) = SharedMemory::attached() else { return };
    // SAFETY: the code that was interrupted may be about to read `errno`, so it is put back. The last three
    // lines of the branch are PostgreSQL's own handler.
    unsafe {
        let errno = *libc::__errno_location();
        // Only once, or sessions that are about to wait could signal each other for ever.
        let has_given_up = (&raw const pg_sys::ProcDiePending).read_volatile() != 0;
        if !has_given_up && shutdown::is_ending_sessions(memory) {
            shutdown::shut_readers_out(memory);
            (&raw mut pg_sys::ProcDiePending).write_volatile(1);
            (&raw mut pg_sys::InterruptPending).write_volatile(1);
            set_own_latch();
        }
        *libc::__errno_location() = errno;
    }
}

pub(super) fn deliver_signals() {
    let Some(replaced) = REPLACED.take() else { return };
    postmaster_death::reveal();
    // SAFETY: these are the actions that were in place. Their handlers only set flags, so nothing jumps out of
    // this function.
    unsafe {
        for (signal, action) in [SIGINT, SIGTERM].into_iter().zip(&replaced) {
            libc::sigaction(signal, action, ptr::null_mut());
        }
        if WAS_TERMINATED.swap(false, Relaxed) {
            libc::raise(SIGTERM);
        }
        // A procedure goes on after its commit, and can be cancelled there. Any other command has succeeded,
        // and an error would say that it had not.
        if WAS_CANCELLED.swap(false, Relaxed) && !pg_sys::ActivePortal.is_null() {
            libc::raise(SIGINT);
        }
    }
}
