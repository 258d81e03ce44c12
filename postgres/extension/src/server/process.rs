//! What this process knows of the server, and its messages.

use std::ffi::{CStr, c_char};

use pgrx::pg_sys::panic::ErrorReport;
use pgrx::{PgLogLevel, PgSqlErrorCode, pg_sys};
use syncrep::Lsn;

/// # Safety
///
/// `text` must be null, or a C string.
pub(super) unsafe fn owned(text: *const c_char) -> String {
    // SAFETY: the caller vouches for it.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    text.map(|text| text.to_string_lossy().into_owned()).unwrap_or_default()
}

pub(super) fn setting(name: &CStr) -> String {
    // SAFETY: it returns null or a string, which is copied before any setting can change.
    unsafe { owned(pg_sys::GetConfigOption(name.as_ptr(), true, false)) }
}

pub fn application_name() -> String {
    setting(c"application_name")
}

pub fn synchronous_standby_names() -> String {
    setting(c"synchronous_standby_names")
}

pub fn is_in_recovery() -> bool {
    // SAFETY: any process that is attached to shared memory may ask.
    unsafe { pg_sys::RecoveryInProgress() }
}

/// What the primary has flushed, which is all that it ever sends. `None` on a standby.
pub fn wal_end() -> Option<Lsn> {
    // SAFETY: recovery is over, and the timeline may be left out.
    (!is_in_recovery()).then(|| Lsn::new(unsafe { pg_sys::GetFlushRecPtr(std::ptr::null_mut()) }))
}

/// The timeline that the primary writes. `None` on a standby.
pub fn timeline() -> Option<u32> {
    // SAFETY: recovery is over.
    (!is_in_recovery()).then(|| unsafe { pg_sys::GetWALInsertionTimeLine() })
}

pub fn segment_bytes() -> u64 {
    // SAFETY: this reads a global variable.
    unsafe { pg_sys::wal_segment_size as u64 }
}

/// Flushes all the WAL there is, and returns its end, which is the end of a record. `None` on a
/// standby.
pub fn flush_wal() -> Option<Lsn> {
    /// The sizes of the header of a segment's first page, and of any other page.
    const HEADERS: [u64; 2] = [40, 24];
    if is_in_recovery() {
        return None;
    }
    // SAFETY: recovery is over.
    let next_record = unsafe { pg_sys::GetXLogInsertRecPtr() };
    // If the last record filled its page, the next will start after a header that is not written
    // yet.
    let mut headers = HEADERS.into_iter().zip([segment_bytes(), pg_sys::XLOG_BLCKSZ.into()]);
    let header = headers.find(|(header, unit)| next_record % unit == *header);
    let end = next_record - header.map_or(0, |(header, _)| header);
    // SAFETY: as above, and this much WAL has been reserved.
    unsafe { pg_sys::XLogFlush(end) };
    Some(Lsn::new(end))
}

/// Whether this process's `synchronous_commit` asks for standbys.
pub fn do_commits_wait() -> bool {
    let local = pg_sys::SyncCommitLevel::SYNCHRONOUS_COMMIT_LOCAL_FLUSH as i32;
    // SAFETY: this reads a global variable.
    unsafe { pg_sys::synchronous_commit > local }
}

/// The postmaster says so in its lock file before it signals anybody. A signal handler may call this.
pub(super) fn is_shutting_down() -> bool {
    const STATUS_LINE: usize = 7;
    let mut text = [0; 4096];
    // SAFETY: every process runs in the data directory, and the buffer has that size. If the file cannot be
    // opened, the other two calls fail too.
    let length = unsafe {
        let file = libc::open(c"postmaster.pid".as_ptr(), libc::O_RDONLY);
        let length = libc::read(file, text.as_mut_ptr().cast(), text.len());
        libc::close(file);
        length
    };
    let mut lines = text[..length.max(0) as usize].split(|&byte| byte == b'\n');
    lines.nth(STATUS_LINE) == Some(b"stopping")
}

/// A signal handler may call this.
pub(super) fn set_own_latch() {
    // pgrx's binding is a Rust wrapper, which a signal must not enter.
    unsafe extern "C-unwind" {
        fn SetLatch(latch: *mut pg_sys::Latch);
    }
    // SAFETY: a process always has a latch.
    unsafe { SetLatch(pg_sys::MyLatch) }
}

pub fn has_uncommitted_writes() -> bool {
    // SAFETY: it only reads a global variable.
    unsafe { pg_sys::GetTopTransactionIdIfAny() != pg_sys::InvalidTransactionId }
}

/// The test that `pg_stat_replication` makes. Only for a function that is called from SQL.
pub fn may_read_all_stats() -> bool {
    // SAFETY: it looks the roles up in the catalogue, or raises an error.
    unsafe { pg_sys::has_privs_of_role(pg_sys::GetUserId(), pg_sys::ROLE_PG_READ_ALL_STATS.into()) }
}

/// A policy's names need not exist in this database's encoding, so there they are escaped.
pub fn in_database_encoding(text: String) -> String {
    // SAFETY: it only reads a global variable, which has a value even without a database.
    let encoding = unsafe { pg_sys::GetDatabaseEncoding() } as pg_sys::pg_enc::Type;
    if [pg_sys::pg_enc::PG_UTF8, pg_sys::pg_enc::PG_SQL_ASCII].contains(&encoding) {
        return text;
    }
    let escaped =
        |c: char| if c.is_ascii() { c.to_string() } else { c.escape_unicode().to_string() };
    text.chars().map(escaped).collect()
}

/// At `ERROR` this unwinds, and at `FATAL` the process exits.
pub fn report(level: PgLogLevel, code: PgSqlErrorCode, message: String) {
    let report = ErrorReport::new(code, in_database_encoding(message), "pg_syncrep");
    if level as u32 >= pg_sys::PGERROR {
        return report.report(level);
    }
    // Logging a message ends with a check for a cancellation, and pgrx does not guard against the
    // error that this would raise. So the cancellation is held off until PostgreSQL next checks.
    // SAFETY: this is what `HOLD_INTERRUPTS` and `RESUME_INTERRUPTS` do.
    unsafe {
        pg_sys::InterruptHoldoffCount += 1;
        report.report(level);
        pg_sys::InterruptHoldoffCount -= 1;
    }
}

/// Never to the client, which may be in the middle of a stream.
pub fn log(message: String) {
    report(PgLogLevel::LOG_SERVER_ONLY, PgSqlErrorCode::ERRCODE_SUCCESSFUL_COMPLETION, message);
}
