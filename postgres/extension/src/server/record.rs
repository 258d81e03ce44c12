//! Carries the [`PolicyRecord`] through the WAL, into a file on every server.
//!
//! It travels in a no-op record. A server without the module replays that too, and logical decoding skips it.
//! A resource manager of our own would make the WAL unreadable without the module.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Write};

use pgrx::pg_sys::{self, RmgrIds::RM_XLOG_ID};
use pgrx::{PgLogLevel, PgSqlErrorCode, pg_guard};
use syncrep_votes::PolicyRecord;

use super::report;

/// Every process runs in the data directory. Base backups and `pg_rewind` copy the file.
const FILE: &str = "pg_syncrep.json";
const TEMPORARY: &str = "pg_syncrep.tmp";
const MAGIC: &[u8] = b"SYNCPOLI";

type Redo = unsafe extern "C-unwind" fn(*mut pg_sys::XLogReaderState);

thread_local!(static NEXT_REDO: Cell<Option<Redo>> = const { Cell::new(None) });

pub(super) fn install_hook() {
    // SAFETY: the table has an entry for each built-in resource manager, and recovery has not begun.
    unsafe {
        let table = (&raw mut pg_sys::RmgrTable).cast::<pg_sys::RmgrData>();
        NEXT_REDO.set((*table.add(RM_XLOG_ID as usize)).rm_redo.replace(redo));
    }
}

/// It has no guard, and nothing to drop, so that PostgreSQL's errors pass through unchanged.
unsafe extern "C-unwind" fn redo(reader: *mut pg_sys::XLogReaderState) {
    // SAFETY: PostgreSQL passes a reader that has decoded a record, and that is passed on unchanged.
    unsafe {
        replay((*reader).record);
        if let Some(next) = NEXT_REDO.get() {
            next(reader);
        }
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn replay(record: *mut pg_sys::DecodedXLogRecord) {
    // SAFETY: the record has that much data, which lasts until the next one is read.
    let data = unsafe {
        let kind = u32::from((*record).header.xl_info) & pg_sys::XLR_RMGR_INFO_MASK;
        if kind != pg_sys::XLOG_NOOP || (*record).main_data_len == 0 {
            return;
        }
        std::slice::from_raw_parts((*record).main_data.cast(), (*record).main_data_len as usize)
    };
    data.strip_prefix(MAGIC).into_iter().for_each(store);
}

/// Only the worker, on a primary. A sender could still be running after the shutdown checkpoint.
pub fn log_policy_record(record: &PolicyRecord) {
    let json = record.encode();
    let mut data = [MAGIC, json.as_bytes()].concat();
    // SAFETY: recovery is over, and the data outlives the insertion.
    unsafe {
        pg_sys::XLogBeginInsert();
        pg_sys::XLogRegisterData(data.as_mut_ptr().cast(), data.len() as _);
        // An idle server need not make a checkpoint, or switch segments, on account of it.
        pg_sys::XLogSetRecordFlags(pg_sys::XLOG_MARK_UNIMPORTANT as u8);
        pg_sys::XLogFlush(pg_sys::XLogInsert(RM_XLOG_ID as u8, pg_sys::XLOG_NOOP as u8));
    }
    store(json.as_bytes());
}

/// The last record that this server has logged or replayed, or else nothing.
pub fn stored_policy_record() -> String {
    fs::read_to_string(FILE).unwrap_or_default()
}

/// It is synced, since replay will not come back to a record before the last restart point.
fn store(json: &[u8]) {
    let replace = || -> io::Result<()> {
        let mut file = File::create(TEMPORARY)?;
        file.write_all(json)?;
        file.sync_all()?;
        fs::rename(TEMPORARY, FILE)?;
        File::open(".")?.sync_all()
    };
    // An error would stop replay. No record is better than an outdated one.
    if let Err(error) = replace() {
        let _ = fs::remove_file(FILE);
        let message = format!("pg_syncrep cannot write {FILE}: {error}");
        report(PgLogLevel::WARNING, PgSqlErrorCode::ERRCODE_IO_ERROR, message);
    }
}
