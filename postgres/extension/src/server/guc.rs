//! The module's settings, and its hold on `synchronous_standby_names`.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr;

use pgrx::guc::{GucContext, GucFlags, GucRegistry, GucSetting};
use pgrx::{PgLogLevel, PgSqlErrorCode, pg_guard, pg_sys};

use super::{SharedMemory, accepted, in_database_encoding, owned, report};
use crate::settings::{self, Configured, NON_VOTING, POLICY};

type Setting = GucSetting<Option<CString>>;

/// This process's own values. They matter only as the server starts.
static VALUES: [Setting; 2] = [Setting::new(Some(c"")), Setting::new(Some(c""))];

/// Only its show hook matters.
static RECORD: Setting = Setting::new(Some(c""));

/// What the configuration says of `synchronous_standby_names`, and so what `SHOW` does.
static mut CONFIGURED_NAMES: *mut c_char = ptr::null_mut();

thread_local!(static ASSIGN_NAMES: Cell<pg_sys::GucStringAssignHook> = const { Cell::new(None) });

/// A value that is bad or misspelt stops the server. PostgreSQL would warn and go on without it, and so with no
/// policy, or with a vote for every client.
pub(super) fn define() -> Configured {
    let given = variables().map(|it| {
        // SAFETY: PostgreSQL keeps each setting that no module has defined yet as a string.
        unsafe { (owned((*it).name), (*it).flags & pg_sys::GUC_CUSTOM_PLACEHOLDER as i32 != 0, it) }
    });
    let lines = given.filter(|it| it.1).map(|(name, _, it)| (name, value_of(it)));
    let initial = Configured::from_lines(lines, has_standby_names()).unwrap_or_else(|why| {
        report(PgLogLevel::FATAL, PgSqlErrorCode::ERRCODE_INVALID_PARAMETER_VALUE, why);
        unreachable!("the server exits")
    });

    let define = |name, about, value, check: pg_sys::GucStringCheckHook, show| {
        let context = if check.is_some() { GucContext::Sighup } else { GucContext::Internal };
        let flags = GucFlags::empty();
        // SAFETY: all the hooks that are passed below have `#[pg_guard]`.
        unsafe {
            GucRegistry::define_string_guc_with_hooks(
                name, about, c"", value, context, flags, check, None, show,
            );
        }
    };
    let about = c"Which standbys must have a commit before it is acknowledged.";
    define(c"syncrep.policy", about, &VALUES[0], Some(check_policy), Some(show_policy));
    let about = c"Names of standbys that confirm nothing, whatever the policy says.";
    define(c"syncrep.non_voting", about, &VALUES[1], Some(check_non_voting), Some(show_non_voting));
    let about = c"Who may confirm commits, as last logged or replayed.";
    define(c"syncrep.policy_record", about, &RECORD, None, Some(show_record));
    // SAFETY: it copies the prefix. A misspelt name is then an error in `ALTER SYSTEM`.
    unsafe { pg_sys::MarkGUCPrefixReserved(c"syncrep".as_ptr()) };
    make_commits_queue();
    initial
}

pub(super) fn has_standby_names() -> bool {
    !super::synchronous_standby_names().is_empty()
}

/// Commits queue only while the variable behind `synchronous_standby_names` is not empty. So we give the setting
/// a variable of ours, and keep PostgreSQL's own from ever being empty. While there is no policy, the worker lets
/// all commits pass.
fn make_commits_queue() {
    let setting = variable("synchronous_standby_names").cast::<pg_sys::config_string>();
    // SAFETY: it is a string setting. PostgreSQL reaches its value only through this pointer, but in `syncrep.c`.
    unsafe {
        CONFIGURED_NAMES = pg_sys::SyncRepStandbyNames;
        (*setting).variable = &raw mut CONFIGURED_NAMES;
        ASSIGN_NAMES.set((*setting).assign_hook.replace(assign_names));
        pass_on(CONFIGURED_NAMES);
    }
}

unsafe extern "C-unwind" fn assign_names(value: *const c_char, parsed: *mut c_void) {
    accepted::count_reload();
    // SAFETY: the arguments are passed on unchanged. PostgreSQL keeps the value until it assigns the next.
    unsafe {
        ASSIGN_NAMES.get().inspect(|assign| assign(value, parsed));
        pass_on(value);
    }
}

/// An empty value has no parsed form, so no standby can match the name that stands in for it.
///
/// # Safety
///
/// `names` must be null, or a C string that lasts until the next call.
unsafe fn pass_on(names: *const c_char) {
    // SAFETY: the caller vouches for it, and PostgreSQL only reads the variable.
    unsafe {
        let is_empty = names.is_null() || *names == 0;
        pg_sys::SyncRepStandbyNames =
            if is_empty { c"pg_syncrep".as_ptr() } else { names }.cast_mut();
    }
}

fn variables() -> impl Iterator<Item = *mut pg_sys::config_generic> {
    // SAFETY: it gives an array of that many settings. From 16 that is a copy, which is ours to free.
    let all = unsafe {
        #[cfg(feature = "pg15")]
        let (all, count) = (pg_sys::get_guc_variables(), pg_sys::GetNumConfigOptions());
        #[cfg(not(feature = "pg15"))]
        let (all, count) = {
            let mut count = 0;
            (pg_sys::get_guc_variables(&mut count), count)
        };
        let copy = std::slice::from_raw_parts(all, count as usize).to_vec();
        #[cfg(not(feature = "pg15"))]
        pg_sys::pfree(all.cast());
        copy
    };
    all.into_iter()
}

fn variable(name: &str) -> *mut pg_sys::config_generic {
    // SAFETY: each setting has a name.
    variables().find(|&it| unsafe { owned((*it).name) } == name).expect("the setting exists")
}

fn value_of(string_setting: *mut pg_sys::config_generic) -> Vec<u8> {
    // SAFETY: both callers pass a string setting, whose value is null or a C string.
    unsafe {
        let value = *(*string_setting.cast::<pg_sys::config_string>()).variable;
        if value.is_null() { Vec::new() } else { CStr::from_ptr(value).to_bytes().to_vec() }
    }
}

/// Those of our settings that are on the server's command line, which overrules the files.
pub(super) fn given_as_arguments() -> impl Iterator<Item = (String, Vec<u8>)> {
    [POLICY, NON_VOTING].into_iter().filter_map(|name| {
        let setting = variable(name);
        // SAFETY: this reads a field of a setting.
        let is_argument = unsafe { (*setting).source } > pg_sys::GucSource::PGC_S_FILE;
        is_argument.then(|| (name.into(), value_of(setting)))
    })
}

#[pg_guard]
unsafe extern "C-unwind" fn check_policy(
    value: *mut *mut c_char,
    _extra: *mut *mut c_void,
    _source: pg_sys::GucSource::Type,
) -> bool {
    // SAFETY: PostgreSQL passes the proposed value.
    unsafe { check(POLICY, *value) }
}

#[pg_guard]
unsafe extern "C-unwind" fn check_non_voting(
    value: *mut *mut c_char,
    _extra: *mut *mut c_void,
    _source: pg_sys::GucSource::Type,
) -> bool {
    // SAFETY: PostgreSQL passes the proposed value.
    unsafe { check(NON_VOTING, *value) }
}

/// # Safety
///
/// `value` must be null, or a C string.
unsafe fn check(name: &str, value: *const c_char) -> bool {
    accepted::count_reload();
    // SAFETY: the caller vouches for it.
    let value = if value.is_null() { c"" } else { unsafe { CStr::from_ptr(value) } };
    let outcome = settings::check(name, value.to_bytes()).inspect_err(|why| {
        let detail = CString::new(in_database_encoding(why.clone())).unwrap_or_default();
        // SAFETY: PostgreSQL reports the detail as soon as the hook has returned.
        unsafe { pg_sys::GUC_check_errdetail_string = pg_sys::pstrdup(detail.as_ptr()) };
    });
    outcome.is_ok()
}

#[pg_guard]
unsafe extern "C-unwind" fn show_policy() -> *const c_char {
    show(in_force().policy)
}

#[pg_guard]
unsafe extern "C-unwind" fn show_non_voting() -> *const c_char {
    show(in_force().non_voting)
}

#[pg_guard]
unsafe extern "C-unwind" fn show_record() -> *const c_char {
    show(super::stored_policy_record())
}

/// Not this process's own values, which may be those of a reload that was held back.
fn in_force() -> Configured {
    SharedMemory::attached().map(|memory| memory.settings().configured).unwrap_or_default()
}

/// PostgreSQL copies it at once.
fn show(text: String) -> *const c_char {
    thread_local!(static SHOWN: RefCell<CString> = RefCell::default());
    SHOWN.set(CString::new(in_database_encoding(text)).unwrap_or_default());
    SHOWN.with_borrow(|shown| shown.as_ptr())
}
