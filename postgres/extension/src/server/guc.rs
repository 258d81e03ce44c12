//! The module's two settings, and their check hooks.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::atomic::Ordering;

use pgrx::guc::{GucContext, GucFlags, GucRegistry, GucSetting};
use pgrx::{PgLogLevel, PgSqlErrorCode, pg_guard, pg_sys};

use super::memory::RELOADS;
use super::{SharedMemory, in_database_encoding, report};
use crate::settings::{NonVoting, parse_policy};

pub static POLICY: Setting = Setting(GucSetting::<Option<CString>>::new(Some(c"")));
pub static NON_VOTING: Setting = Setting(GucSetting::<Option<CString>>::new(Some(c"")));

/// This process's own value. Only the worker's matters.
pub struct Setting(GucSetting<Option<CString>>);

impl Setting {
    pub fn get(&self) -> String {
        self.0.get().unwrap_or_default().to_string_lossy().into_owned()
    }

    fn define(&'static self, name: &'static CStr, about: &'static CStr, check: CheckHook) {
        let (context, flags) = (GucContext::Sighup, GucFlags::empty());
        // SAFETY: both check hooks have `#[pg_guard]`.
        unsafe {
            GucRegistry::define_string_guc_with_hooks(
                name,
                about,
                c"",
                &self.0,
                context,
                flags,
                Some(check),
                None,
                None,
            );
        }
    }
}

type CheckHook = unsafe extern "C-unwind" fn(
    *mut *mut c_char,
    *mut *mut c_void,
    pg_sys::GucSource::Type,
) -> bool;

pub(super) fn define() {
    POLICY.define(
        c"syncrep.policy",
        c"Which standbys must have a commit before it is acknowledged.",
        check_policy,
    );
    NON_VOTING.define(
        c"syncrep.non_voting",
        c"Names of standbys that confirm nothing, whatever the policy says.",
        check_non_voting,
    );
    // SAFETY: it copies the prefix. A misspelt setting is then an error, not a placeholder.
    unsafe { pg_sys::MarkGUCPrefixReserved(c"syncrep".as_ptr()) };
}

#[pg_guard]
unsafe extern "C-unwind" fn check_policy(
    value: *mut *mut c_char,
    _extra: *mut *mut c_void,
    _source: pg_sys::GucSource::Type,
) -> bool {
    // SAFETY: PostgreSQL passes the proposed value.
    unsafe { check(*value, |text| parse_policy(text).map(drop)).is_ok() }
}

#[pg_guard]
unsafe extern "C-unwind" fn check_non_voting(
    value: *mut *mut c_char,
    _extra: *mut *mut c_void,
    _source: pg_sys::GucSource::Type,
) -> bool {
    // SAFETY: PostgreSQL passes the proposed value, and the flag is a global variable.
    let (outcome, is_starting) = unsafe {
        let outcome = check(*value, |text| NonVoting::parse(text).map(drop));
        (outcome, pg_sys::process_shared_preload_libraries_in_progress)
    };
    if let (Err(why), true) = (&outcome, is_starting) {
        // PostgreSQL would warn and use the default, and so give those standbys a vote.
        let message = format!("invalid value for parameter \"syncrep.non_voting\": {why}");
        report(PgLogLevel::FATAL, PgSqlErrorCode::ERRCODE_INVALID_PARAMETER_VALUE, message);
    }
    outcome.is_ok()
}

/// # Safety
///
/// `value` must be null, or a C string.
unsafe fn check(
    value: *const c_char,
    parse: impl FnOnce(&str) -> Result<(), String>,
) -> Result<(), String> {
    count_reload();
    // SAFETY: the caller vouches for it.
    let value = if value.is_null() { c"" } else { unsafe { CStr::from_ptr(value) } };
    let text = value.to_str().map_err(|_| String::from("it is not UTF-8 text"));
    text.and_then(parse).inspect_err(|why| {
        HAS_REFUSED.set(true);
        let detail = CString::new(in_database_encoding(why.clone())).unwrap_or_default();
        // SAFETY: PostgreSQL reports the detail as soon as the hook has returned.
        unsafe { pg_sys::GUC_check_errdetail_string = pg_sys::pstrdup(detail.as_ptr()) };
    })
}

thread_local!(static HAS_REFUSED: Cell<bool> = const { Cell::new(false) });

/// Whether the worker's last reload had a bad value for either setting. PostgreSQL then applies the
/// other setting all the same.
pub fn has_refused_value() -> bool {
    HAS_REFUSED.get()
}

/// Only for the worker.
pub(super) fn reload() {
    HAS_REFUSED.set(false);
    // SAFETY: it is called from the worker's main loop, as any process does after SIGHUP.
    unsafe { pg_sys::ProcessConfigFile(pg_sys::GucContext::PGC_SIGHUP) };
}

fn count_reload() {
    // SAFETY: this reads a global variable.
    if unsafe { !pg_sys::IsUnderPostmaster } {
        RELOADS.set(RELOADS.get() + 1);
        if let Some(memory) = SharedMemory::attached() {
            // SeqCst pairs with `has_missed_reload`: a worker sees this, or gets the signal after
            // it.
            memory.postmaster_reloads().store(RELOADS.get(), Ordering::SeqCst);
        }
    }
}

pub(super) fn has_missed_reload(memory: SharedMemory) -> bool {
    memory.postmaster_reloads().load(Ordering::SeqCst) != RELOADS.get()
}
