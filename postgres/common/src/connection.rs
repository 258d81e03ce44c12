//! A libpq connection on tokio.

use std::os::fd::OwnedFd;
use std::str::FromStr;
use std::time::Duration;

use rustix::net::RecvFlags;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;

use crate::conninfo::ConnInfo;
use crate::error::{Error, one_line};
use crate::libpq::{self, Conn, CopyData, Received, Reply};

/// How long a server may take over a command, or over reading what we send.
const PATIENCE: Duration = Duration::from_secs(60);

/// A connection to a server. After any error but the [server's own](Error::Server), drop it.
#[derive(Debug)]
pub struct Connection {
    conn: Conn,
    socket: AsyncFd<OwnedFd>,
    info: ConnInfo,
}

/// The first row of an answer. With no row, every column is null.
#[derive(Debug, Default)]
pub struct Row(Vec<Option<Vec<u8>>>);

impl Row {
    /// `None` if it is null.
    pub fn bytes(&self, column: usize) -> Option<&[u8]> {
        self.0.get(column)?.as_deref()
    }

    /// `what` names the column in the error.
    pub fn parse<T: FromStr>(&self, column: usize, what: &'static str) -> Result<T, Error> {
        let text = self.bytes(column).map(String::from_utf8_lossy);
        text.and_then(|text| text.parse().ok()).ok_or(Error::Column(what))
    }
}

impl Connection {
    /// Tries each host in turn, as libpq does.
    pub async fn connect(info: &ConnInfo) -> Result<Self, Error> {
        let conn = on_own_thread(info, Conn::connect).await?.map_err(|message| {
            let server_was_tried = ["connection to server", "could not translate host name"];
            if server_was_tried.iter().any(|words| message.contains(words)) {
                Error::connection(&message)
            } else {
                Error::Settings(one_line(&message))
            }
        })?;
        let socket = conn.socket()?;
        Ok(Self { conn, socket, info: info.clone() })
    }

    /// Whether any of these hosts answers, even if only to refuse the login.
    pub async fn ping(info: &ConnInfo) -> bool {
        on_own_thread(info, libpq::ping).await.unwrap_or(false)
    }

    /// The settings with which another connection would reach this very server.
    pub fn for_this_server(&self) -> ConnInfo {
        self.info.clone().with_only(self.conn.server())
    }

    /// The host and port, for people to read.
    pub fn server(&self) -> String {
        self.for_this_server().server()
    }

    /// A setting that the server reports of its own accord, such as `server_version`.
    pub fn parameter(&self, name: &str) -> Option<String> {
        self.conn.parameter(name)
    }

    /// As in 15, or 18.
    pub fn major_version(&self) -> i32 {
        self.conn.version_number() / 10_000
    }

    /// Runs a command until it is over, or the server has started to stream.
    pub async fn query(&mut self, command: &str) -> Result<Row, Error> {
        self.conn.send_query(command)?;
        patiently(async {
            self.flush().await?;
            self.finish_command().await
        })
        .await
    }

    /// `setting` must need no quoting.
    pub async fn show(&mut self, setting: &str) -> Result<String, Error> {
        self.query(&format!("SHOW {setting}")).await?.parse(0, "setting")
    }

    /// The next message of a stream, or `None` once the server has ended it. Cancel safe.
    pub async fn receive(&mut self) -> Result<Option<CopyData>, Error> {
        loop {
            match self.conn.next_copy_data()? {
                Received::Message(message) => return Ok(Some(message)),
                Received::Nothing => self.read().await?,
                Received::End => return Ok(None),
            }
        }
    }

    /// Once a stream has ended, gives the error with which it did, if there was one.
    pub async fn end_of_stream(mut self) -> Result<(), Error> {
        patiently(self.finish_command()).await.map(drop)
    }

    /// Sends a message in a stream.
    pub async fn send(&mut self, payload: &[u8]) -> Result<(), Error> {
        self.conn.send_copy_data(payload)?;
        if self.conn.flush()? { Ok(()) } else { patiently(self.flush()).await }
    }

    async fn finish_command(&mut self) -> Result<Row, Error> {
        let mut outcome = Ok(Row::default());
        loop {
            while self.conn.is_busy() {
                // A server that ends the connection has usually said why.
                if let Err(closed) = self.read().await {
                    return outcome.and(Err(closed));
                }
            }
            match self.conn.next_reply() {
                Some(Reply::Row(Some(row))) => outcome = outcome.map(|_| Row(row)),
                Some(Reply::Row(None)) => {}
                Some(Reply::Failed(error)) => outcome = outcome.and(Err(error)),
                Some(Reply::StreamStarted | Reply::StreamEnded) | None => return outcome,
            }
        }
    }

    async fn flush(&mut self) -> Result<(), Error> {
        while !self.conn.flush()? {
            self.socket.writable().await.map_err(broken)?.clear_ready();
        }
        Ok(())
    }

    /// Waits until there may be more input, and has libpq take it. Cancel safe.
    async fn read(&mut self) -> Result<(), Error> {
        if !self.conn.has_unread_record() {
            // libpq does not say when it has emptied the socket, which tokio must know.
            let peek = |socket: &OwnedFd| Ok(rustix::net::recv(socket, &mut [0], RecvFlags::PEEK)?);
            self.socket.async_io(Interest::READABLE, peek).await.map_err(broken)?;
        }
        self.conn.read()
    }
}

/// Only libpq's blocking calls honour `connect_timeout` for each host, and name lookups block in any case. The
/// thread is not tokio's, so that a runtime need not wait for it to stop.
async fn on_own_thread<T: Send + 'static>(
    info: &ConnInfo,
    call: impl FnOnce(&[(String, String)]) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    // This keeps OpenSSL from freeing its state at exit, while a thread may still be connecting.
    openssl_sys::init();
    let (pairs, (done, outcome)) = (info.0.clone(), oneshot::channel());
    std::thread::Builder::new().spawn(move || _ = done.send(call(&pairs))).map_err(broken)?;
    outcome.await.map_err(broken)?
}

fn broken(error: impl ToString) -> Error {
    Error::connection(&error.to_string())
}

async fn patiently<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let timed_out = |_| Error::Connection(format!("the server did not answer in {PATIENCE:?}"));
    tokio::time::timeout(PATIENCE, work).await.map_err(timed_out)?
}
