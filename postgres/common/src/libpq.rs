//! libpq's calls, with its pointers owned. All the `unsafe` of this crate is here.
//!
//! libpq lets a connection move between threads, as long as only one uses it at a time.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ops::Deref;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};

use pq_sys::*;
use tokio::io::unix::AsyncFd;

use crate::error::Error;

/// # Safety
///
/// `pointer` must be null or a C string.
unsafe fn text(pointer: *const c_char) -> Option<String> {
    // SAFETY: the caller says so.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned())
}

fn c_string(text: &str) -> Result<CString, Error> {
    CString::new(text).map_err(|_| Error::Settings("there is a NUL character".into()))
}

/// The options that a connection string sets. The error is libpq's text, which may quote any of it.
pub(crate) fn parse(conninfo: &CStr) -> Result<Vec<(String, String)>, String> {
    let mut error = ptr::null_mut();
    // SAFETY: this gives either an array of options, or null and perhaps a message. Each is ours.
    unsafe {
        let options = PQconninfoParse(conninfo.as_ptr(), &mut error);
        let message = text(error).unwrap_or_else(|| "out of memory".into());
        PQfreemem(error.cast());
        take_options(options).ok_or(message)
    }
}

/// Copies the options that have values, and frees the array.
///
/// # Safety
///
/// `options` must be null, or an array from libpq that is ours to free.
unsafe fn take_options(options: *mut PQconninfoOption) -> Option<Vec<(String, String)>> {
    let (mut option, mut pairs) = (NonNull::new(options)?.as_ptr(), Vec::new());
    // SAFETY: such an array ends with a null keyword.
    unsafe {
        while let Some(keyword) = text((*option).keyword) {
            pairs.extend(text((*option).val).map(|value| (keyword, value)));
            option = option.add(1);
        }
        PQconninfoFree(options);
    }
    Some(pairs)
}

/// Gives `call` the two arrays in which libpq takes options. They last until it returns.
fn with_arrays<T>(
    pairs: &[(String, String)],
    call: impl FnOnce(*const *const c_char, *const *const c_char) -> T,
) -> Result<T, Error> {
    let column = |pick: fn(&(String, String)) -> &String| {
        pairs.iter().map(|pair| c_string(pick(pair))).collect::<Result<Vec<_>, _>>()
    };
    let (keywords, values) = (column(|pair| &pair.0)?, column(|pair| &pair.1)?);
    let pointers = |strings: &[CString]| -> Vec<_> {
        strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
    };
    Ok(call(pointers(&keywords).as_ptr(), pointers(&values).as_ptr()))
}

/// Whether a server answers, even if only to refuse. Blocks.
pub(crate) fn ping(pairs: &[(String, String)]) -> Result<bool, Error> {
    // SAFETY: both arrays end with null.
    let answer = with_arrays(pairs, |keys, values| unsafe { PQpingParams(keys, values, 0) })?;
    Ok(matches!(answer, PGPing::PQPING_OK | PGPing::PQPING_REJECT))
}

/// These options, with those from the environment and from a service file.
pub(crate) fn resolve(pairs: &[(String, String)]) -> Vec<(String, String)> {
    // libpq fills them in only for a connection. A bad value stops that before it dials.
    let pairs = [pairs, &[("gssencmode".into(), "none".into())]].concat();
    // SAFETY: both arrays end with null.
    let conn = with_arrays(&pairs, |keys, values| unsafe { PQconnectStartParams(keys, values, 0) });
    let conn = conn.ok().and_then(NonNull::new).map(Conn);
    // SAFETY: the connection is live, and gives an array that is ours.
    conn.and_then(|conn| unsafe { take_options(PQconninfo(conn.raw())) }).unwrap_or_default()
}

/// A connection that does not block once it has been made.
#[derive(Debug)]
pub(crate) struct Conn(NonNull<PGconn>);

// SAFETY: it is not `Sync`, so only its owner's thread uses it.
unsafe impl Send for Conn {}

/// What one result of a command was.
pub(crate) enum Reply {
    /// Its first row, if it had any.
    Row(Option<Vec<Option<Vec<u8>>>>),
    StreamStarted,
    /// The server has ended its side of a stream.
    StreamEnded,
    Failed(Error),
}

pub(crate) enum Received {
    Message(CopyData),
    Nothing,
    End,
}

impl Conn {
    /// Blocks. The error is libpq's text.
    pub(crate) fn connect(pairs: &[(String, String)]) -> Result<Result<Self, String>, Error> {
        // SAFETY: both arrays end with null.
        let conn =
            with_arrays(pairs, |keys, values| unsafe { PQconnectdbParams(keys, values, 0) })?;
        let Some(conn) = NonNull::new(conn).map(Self) else {
            return Ok(Err("out of memory".into()));
        };

        // libpq would print notices itself, and block if standard error were full.
        extern "C" fn ignore(_: *mut c_void, _: *const c_char) {}
        // SAFETY: the connection is live, and `ignore` uses neither of its arguments.
        let is_ready = unsafe {
            PQsetNoticeProcessor(conn.raw(), Some(ignore), ptr::null_mut());
            PQstatus(conn.raw()) == ConnStatusType::CONNECTION_OK
                && PQsetnonblocking(conn.raw(), 1) == 0
        };
        Ok(if is_ready { Ok(conn) } else { Err(conn.last_message()) })
    }

    /// Live until `self` is dropped.
    fn raw(&self) -> *mut PGconn {
        self.0.as_ptr()
    }

    fn last_message(&self) -> String {
        // SAFETY: the connection is live, and owns the string.
        unsafe { text(PQerrorMessage(self.raw())) }.unwrap_or_default()
    }

    fn check(&self, is_ok: bool) -> Result<(), Error> {
        if is_ok { Ok(()) } else { Err(Error::connection(&self.last_message())) }
    }

    /// A duplicate, since libpq closes its own as soon as it finds the connection broken.
    pub(crate) fn socket(&self) -> Result<AsyncFd<OwnedFd>, Error> {
        // SAFETY: the connection is live.
        let socket = unsafe { PQsocket(self.raw()) };
        self.check(socket >= 0)?;
        // SAFETY: it stays open until the next call on the connection.
        let socket = unsafe { BorrowedFd::borrow_raw(socket) };
        // SAFETY: an `OwnedFd` keeps one descriptor open for as long as it exists.
        let register = |own| Ok(unsafe { AsyncFd::register(own) }?);
        socket
            .try_clone_to_owned()
            .and_then(register)
            .map_err(|error| Error::connection(&error.to_string()))
    }

    /// Whether OpenSSL holds the rest of a record, of which the socket would give no sign.
    pub(crate) fn has_unread_record(&self) -> bool {
        // SAFETY: the connection is live. This gives its `SSL`, or null if it is not encrypted.
        unsafe {
            let ssl = PQsslStruct(self.raw(), c"OpenSSL".as_ptr());
            !ssl.is_null() && openssl_sys::SSL_pending(ssl.cast()) > 0
        }
    }

    /// The host, address and port that it is connected to.
    pub(crate) fn server(&self) -> [String; 3] {
        // SAFETY: the connection is live, and owns the strings.
        [PQhost, PQhostaddr, PQport].map(|get| unsafe { text(get(self.raw())) }.unwrap_or_default())
    }

    pub(crate) fn parameter(&self, name: &str) -> Option<String> {
        let name = CString::new(name).ok()?;
        // SAFETY: the connection is live, and owns the string.
        unsafe { text(PQparameterStatus(self.raw(), name.as_ptr())) }
    }

    pub(crate) fn version_number(&self) -> c_int {
        // SAFETY: the connection is live.
        unsafe { PQserverVersion(self.raw()) }
    }

    pub(crate) fn send_query(&mut self, command: &str) -> Result<(), Error> {
        let command = c_string(command)?;
        // SAFETY: the connection is live, and copies the command.
        self.check(unsafe { PQsendQuery(self.raw(), command.as_ptr()) } == 1)
    }

    pub(crate) fn send_copy_data(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let length = c_int::try_from(bytes.len()).unwrap_or(c_int::MAX);
        // SAFETY: the connection is live, and copies no more bytes than there are.
        self.check(unsafe { PQputCopyData(self.raw(), bytes.as_ptr().cast(), length) } == 1)
    }

    /// Returns whether all that was queued has gone.
    pub(crate) fn flush(&mut self) -> Result<bool, Error> {
        // SAFETY: the connection is live.
        let status = unsafe { PQflush(self.raw()) };
        self.check(status >= 0).map(|()| status == 0)
    }

    /// Moves what has arrived into libpq's buffer.
    pub(crate) fn read(&mut self) -> Result<(), Error> {
        // SAFETY: the connection is live.
        self.check(unsafe { PQconsumeInput(self.raw()) } == 1)
    }

    /// Whether [`Self::next_reply`] would block.
    pub(crate) fn is_busy(&mut self) -> bool {
        // SAFETY: the connection is live.
        unsafe { PQisBusy(self.raw()) != 0 }
    }

    /// `None` once the command is over.
    pub(crate) fn next_reply(&mut self) -> Option<Reply> {
        // SAFETY: the connection is live. The result is ours, all that is taken from it is copied,
        // and it is then freed. A cell is read only if there is a row, and for its own length.
        unsafe {
            let result = NonNull::new(PQgetResult(self.raw()))?.as_ptr();
            let field = |code: u8| text(PQresultErrorField(result, code.into()));
            let cell = |column| {
                let (start, length) =
                    (PQgetvalue(result, 0, column), PQgetlength(result, 0, column));
                let bytes = || std::slice::from_raw_parts(start.cast::<u8>(), length as usize);
                (PQgetisnull(result, 0, column) == 0).then(|| bytes().to_vec())
            };
            let reply = match PQresultStatus(result) {
                ExecStatusType::PGRES_COMMAND_OK | ExecStatusType::PGRES_TUPLES_OK => Reply::Row(
                    (PQntuples(result) > 0).then(|| (0..PQnfields(result)).map(cell).collect()),
                ),
                ExecStatusType::PGRES_COPY_BOTH => Reply::StreamStarted,
                ExecStatusType::PGRES_COPY_IN => Reply::StreamEnded,
                _ => Reply::Failed(match field(b'C').zip(field(b'M')) {
                    Some((sqlstate, message)) => Error::Server { sqlstate, message },
                    None => Error::connection(&self.last_message()),
                }),
            };
            PQclear(result);
            Some(reply)
        }
    }

    pub(crate) fn next_copy_data(&mut self) -> Result<Received, Error> {
        let mut start = ptr::null_mut();
        // SAFETY: the connection is live. A positive length comes with a buffer that is ours.
        let length = unsafe { PQgetCopyData(self.raw(), &mut start, 1) };
        self.check(length >= -1)?;
        Ok(match NonNull::new(start) {
            Some(start) => Received::Message(CopyData { start, length: length as usize }),
            None if length == 0 => Received::Nothing,
            None => Received::End,
        })
    }
}

impl Drop for Conn {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        unsafe { PQfinish(self.raw()) }
    }
}

/// The payload of one message in a stream.
#[derive(Debug)]
pub struct CopyData {
    start: NonNull<c_char>,
    length: usize,
}

// SAFETY: it is a buffer from `malloc` that nothing else refers to.
unsafe impl Send for CopyData {}

impl Deref for CopyData {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: libpq filled this many bytes, and they are ours until we are dropped.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().cast(), self.length) }
    }
}

impl Drop for CopyData {
    fn drop(&mut self) {
        // SAFETY: libpq allocated it for us to free, and this is its last use.
        unsafe { PQfreemem(self.start.as_ptr().cast()) }
    }
}
