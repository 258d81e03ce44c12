//! How a session comes to call us: when it logs in, runs a query, or decodes WAL through a function.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;

use pgrx::pg_guard;
use pgrx::pg_sys::ffi::pg_guard_ffi_boundary;
use pgrx::pg_sys::{self, List, SubXactEvent, XactEvent};

use super::walsender::{self, has_logical_slot, is_streaming};
use super::{SharedMemory, hooks, silence};

type AuthenticationHook = Option<unsafe extern "C-unwind" fn(*mut pg_sys::Port, c_int)>;

// pgrx does not bind this.
unsafe extern "C" {
    static mut ClientAuthentication_hook: AuthenticationHook;
}

thread_local! {
    static NEXT_AUTHENTICATION_HOOK: Cell<AuthenticationHook> = const { Cell::new(None) };
    static NEXT_PERMISSIONS_HOOK: Cell<pg_sys::ExecutorCheckPerms_hook_type> = const { Cell::new(None) };
    static NEXT_ACCESS_HOOK: Cell<pg_sys::object_access_hook_type> = const { Cell::new(None) };
    /// Set while a function waits to decode. An error leaves it set, so that the clean-up does not wait again.
    static IS_HOLDING: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn install_hooks() {
    // SAFETY: this is when modules set hooks, and every process inherits them.
    unsafe {
        pg_sys::RegisterXactCallback(Some(on_transaction), ptr::null_mut());
        pg_sys::RegisterSubXactCallback(Some(on_subtransaction), ptr::null_mut());
        pg_sys::CacheRegisterRelcacheCallback(Some(on_invalidation), pg_sys::Datum::null());
        NEXT_ACCESS_HOOK.set(ptr::replace(&raw mut pg_sys::object_access_hook, Some(on_access)));
        let hook = &raw mut pg_sys::ExecutorCheckPerms_hook;
        NEXT_PERMISSIONS_HOOK.set(ptr::replace(hook, Some(on_permissions)));
        let hook = &raw mut ClientAuthentication_hook;
        NEXT_AUTHENTICATION_HOOK.set(ptr::replace(hook, Some(on_authentication)));
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn on_authentication(port: *mut pg_sys::Port, status: c_int) {
    // SAFETY: `port` is this connection's, and `am_walsender` is a global variable.
    unsafe {
        if let Some(next) = NEXT_AUTHENTICATION_HOOK.get() {
            pg_guard_ffi_boundary(|| next(port, status));
        }
        if status == pg_sys::STATUS_OK as c_int {
            silence::wrap_socket();
            if pg_sys::am_walsender {
                walsender::wrap_socket();
            }
        }
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn on_transaction(event: XactEvent::Type, _argument: *mut c_void) {
    // SAFETY: these are global variables.
    let is_logging_in = unsafe {
        pg_sys::Mode == pg_sys::ProcessingMode::InitProcessing
            && !pg_sys::MyProcPort.is_null()
            && !pg_sys::am_walsender
    };
    match (event, SharedMemory::attached()) {
        // Unlike the hook for authentication, this comes once the database's grants can be read.
        (XactEvent::XACT_EVENT_PRE_COMMIT, Some(memory)) if is_logging_in => {
            (hooks().logs_in)(memory)
        }
        _ => IS_HOLDING.set(false),
    }
}

unsafe extern "C-unwind" fn on_subtransaction(
    event: SubXactEvent::Type,
    _own: pg_sys::SubTransactionId,
    _parent: pg_sys::SubTransactionId,
    _argument: *mut c_void,
) {
    if event == SubXactEvent::SUBXACT_EVENT_ABORT_SUB {
        IS_HOLDING.set(false);
    }
}

/// The functions that decode have no hook. But each empties the caches once it has its slot and knows how far
/// it will read. It does so again as it cleans up after an error, and must not then wait once more.
#[pg_guard]
unsafe extern "C-unwind" fn on_invalidation(_argument: pg_sys::Datum, relation: pg_sys::Oid) {
    if relation == pg_sys::InvalidOid && has_logical_slot() && !is_streaming() {
        if !IS_HOLDING.replace(true) {
            SharedMemory::attached().into_iter().for_each(hooks().decodes_in_sql);
        }
        IS_HOLDING.set(false);
    }
}

unsafe extern "C-unwind" fn on_access(
    access: pg_sys::ObjectAccessType::Type,
    class: pg_sys::Oid,
    object: pg_sys::Oid,
    part: c_int,
    argument: *mut c_void,
) {
    use pg_sys::{F_LO_EXPORT, F_LO_GET_OID, F_LO_GET_OID_INT8_INT4, F_LO_OPEN};
    use pg_sys::{F_PG_XACT_STATUS, F_TXID_STATUS};
    // These show what has been committed, with no table.
    let of_large_objects = [F_LO_OPEN, F_LO_EXPORT, F_LO_GET_OID.into(), F_LO_GET_OID_INT8_INT4];
    let shows_commits = [F_PG_XACT_STATUS, F_TXID_STATUS]
        .iter()
        .chain(&of_large_objects)
        .any(|&it| it == u32::from(object));
    // SAFETY: as in `on_permissions`.
    unsafe {
        if access == pg_sys::ObjectAccessType::OAT_FUNCTION_EXECUTE && shows_commits {
            before_function();
        }
        if let Some(next) = NEXT_ACCESS_HOOK.get() {
            next(access, class, object, part, argument);
        }
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn before_function() {
    SharedMemory::attached().inspect(|&memory| (hooks().runs_query)(memory, &|| true));
}

/// Every query and every `COPY` comes here, after it has taken its snapshot.
unsafe extern "C-unwind" fn on_permissions(
    tables: *mut List,
    #[cfg(not(feature = "pg15"))] permissions: *mut List,
    should_report: bool,
) -> bool {
    // SAFETY: the arguments are passed on unchanged, and an error passes over nothing that must be dropped.
    unsafe {
        before_query(tables);
        let Some(next) = NEXT_PERMISSIONS_HOOK.get() else { return true };
        next(
            tables,
            #[cfg(not(feature = "pg15"))]
            permissions,
            should_report,
        )
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn before_query(tables: *mut List) {
    let uses_a_table = || {
        // SAFETY: it is null, or a list of the query's range table entries.
        let entry = |index| unsafe {
            &*(*(*tables).elements.add(index)).ptr_value.cast::<pg_sys::RangeTblEntry>()
        };
        // SAFETY: as above.
        let count = unsafe { tables.as_ref() }.map_or(0, |list| list.length as usize);
        (0..count).map(entry).any(|entry| {
            entry.rtekind == pg_sys::RTEKind::RTE_RELATION
                && entry.relkind as u8 != pg_sys::RELKIND_VIEW
                && u32::from(entry.relid) >= pg_sys::FirstNormalObjectId
        })
    };
    SharedMemory::attached().inspect(|&memory| (hooks().runs_query)(memory, &uses_a_table));
}

/// These two are only for a process that is in a transaction.
pub fn is_superuser() -> bool {
    // SAFETY: it looks the role up in the catalogue.
    unsafe { pg_sys::superuser() }
}

/// Whether the role may replicate, monitor, or read files as `pg_rewind` does.
pub fn is_administrator() -> bool {
    let (read_file, execute) =
        (pg_sys::F_PG_READ_BINARY_FILE_TEXT.into(), pg_sys::ACL_EXECUTE as _);
    // SAFETY: as above.
    unsafe {
        let role = pg_sys::GetUserId();
        #[cfg(feature = "pg15")]
        let may_read = pg_sys::pg_proc_aclcheck(read_file, role, execute);
        #[cfg(not(feature = "pg15"))]
        let may_read =
            pg_sys::object_aclcheck(pg_sys::ProcedureRelationId, read_file, role, execute);
        may_read == pg_sys::AclResult::ACLCHECK_OK
            || pg_sys::has_rolreplication(role)
            || super::may_read_all_stats()
    }
}
