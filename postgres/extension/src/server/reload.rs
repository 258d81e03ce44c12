//! The worker's reload. It takes both settings from one reading of the files, or neither.

use std::ffi::{CStr, c_int};
use std::ptr;

use pgrx::pg_sys;

use super::{accepted, guc, owned};
use crate::settings::Configured;

pub(super) fn reload() {
    let (reloads, _) = accepted::reloads();
    // SAFETY: it is called from the worker's main loop, as any process does after SIGHUP. The time is a global
    // variable, which stays as it is if the reload is abandoned.
    let is_applied = unsafe {
        let before = pg_sys::PgReloadTime;
        pg_sys::ProcessConfigFile(pg_sys::GucContext::PGC_SIGHUP);
        before != pg_sys::PgReloadTime
    };
    let lines = read_files().filter(|_| is_applied).ok_or_else(|| String::from("it has an error"));
    let settings = lines
        .and_then(|lines| {
            Configured::from_lines(
                lines.into_iter().chain(guc::given_as_arguments()),
                guc::has_standby_names(),
            )
        })
        .unwrap_or_else(|why| accepted::accepted_settings().held_back(&why));
    accepted::store(&settings, reloads);
}

/// Each name and its value, in order. `None` if a file cannot be read.
fn read_files() -> Option<Vec<(String, Vec<u8>)>> {
    let (mut head, mut tail) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: these are the two calls of PostgreSQL's own reload, which at this level raise no error. They
    // allocate in a context of our own, which goes once the list has been copied.
    unsafe {
        pgrx::PgMemoryContexts::new("pg_syncrep reload").switch_to(|_| {
            let mut parse = |file, must_exist| {
                let level = pg_sys::DEBUG2 as c_int;
                pg_sys::ParseConfigFile(
                    file,
                    must_exist,
                    ptr::null(),
                    0,
                    0,
                    level,
                    &mut head,
                    &mut tail,
                )
            };
            let is_read = parse(pg_sys::ConfigFileName, true)
                && parse(c"postgresql.auto.conf".as_ptr(), false);
            let lines = std::iter::successors(head.as_ref(), |line| line.next.as_ref());
            let copy = |line: &pg_sys::ConfigVariable| {
                (owned(line.name), CStr::from_ptr(line.value).to_bytes().to_vec())
            };
            is_read.then(|| lines.filter(|line| !line.ignore).map(copy).collect())
        })
    }
}
