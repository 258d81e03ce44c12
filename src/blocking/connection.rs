//! Runs one standby's [`Sender`] on two threads: one reads the socket, and one writes to it.
//!
//! The sender is behind a mutex that is never held across I/O. So a reply is counted by the thread
//! that read it, and the connection can be ended, and its WalSnd slot freed, while the other thread
//! is stuck on a full socket or a disk that hangs.

use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Instant, SystemTime};

use parking_lot::Mutex;

use super::frames::{self, Input, Message};
use super::{Error, Wal};
use crate::lsn::Lsn;
use crate::sender::{Disconnect, Output, Sender, SenderMessage, Step};

/// The most WAL in one message.
pub(super) const SEND_BYTES: usize = 128 * 1024;

#[derive(Debug)]
pub(super) struct Connection {
    socket: TcpStream,
    /// `None` once the connection has ended.
    sender: Mutex<Option<Sender>>,
    /// The first reason that either thread, or the server, had to end it.
    outcome: Mutex<Option<Result<(), Error>>>,
    latch: Arc<Latch>,
}

/// What the writing thread sleeps on.
#[derive(Debug, Default)]
struct Latch {
    /// The writing thread sets this before its first poll, so no earlier wake-up is lost.
    thread: Mutex<Option<Thread>>,
    must_stop: OnceLock<()>,
}

impl Wake for Latch {
    fn wake(self: Arc<Self>) {
        self.set();
    }
}

impl Latch {
    fn set(&self) {
        self.thread.lock().iter().for_each(Thread::unpark);
    }
}

/// Ends the connection when one of its threads returns or panics.
struct EndOnExit<'a>(&'a Connection);

impl Drop for EndOnExit<'_> {
    fn drop(&mut self) {
        self.0.end(Err(Error::Closed));
    }
}

impl Connection {
    pub(super) fn new(socket: TcpStream, sender: Sender) -> Self {
        let (sender, outcome) = (Mutex::new(Some(sender)), Mutex::new(None));
        Self { socket, sender, outcome, latch: Arc::default() }
    }

    /// Reads on this thread until the connection ends. It does not wait for the writing thread,
    /// which may be stuck in `wal`.
    pub(super) fn run(self: &Arc<Self>, input: Input, wal: Arc<impl Wal>) -> Result<(), Error> {
        let (_guard, connection) = (EndOnExit(self), Arc::clone(self));
        let write = move || {
            let _guard = EndOnExit(&connection);
            connection.finish(connection.write(&*wal));
        };
        thread::Builder::new()
            .name("syncrep-sender".into())
            .spawn(write)
            .map_err(Error::Connection)?;
        self.end(self.read(input));
        self.outcome.lock().take().unwrap_or(Ok(()))
    }

    /// Has the sender end the connection once the standby has all the WAL.
    pub(super) fn stop(&self) {
        let _ = self.latch.must_stop.set(());
        self.latch.set();
    }

    /// Ends the connection now. The standby has lost its vote and its WalSnd slot on return.
    pub(super) fn end(&self, outcome: Result<(), Error>) {
        self.release(outcome);
        let _ = self.socket.shutdown(Shutdown::Both);
        self.latch.set();
    }

    /// Frees the WalSnd slot. Returns whether this call was the first to end the connection.
    fn release(&self, outcome: Result<(), Error>) -> bool {
        self.outcome.lock().get_or_insert(outcome);
        // Dropped under the mutex, so that a second caller also waits until the slot is free.
        self.sender.lock().take().map(drop).is_some()
    }

    /// Like [`end`](Self::end), but tells the standby why. Only the writing thread may call this.
    fn finish(&self, outcome: Result<(), Error>) {
        let why = outcome.as_ref().err().map(Error::to_string);
        // After a failed write, the standby would take the reason for the rest of that frame.
        let is_writable = !matches!(outcome, Err(Error::Connection(_)));
        if self.release(outcome) && is_writable {
            let last = why.as_deref().map_or(Message::Done, Message::Refused);
            let _ = last.send(&self.socket, &mut Vec::new());
        }
    }

    fn with_sender<T>(&self, call: impl FnOnce(&mut Sender) -> T) -> Result<T, Error> {
        self.sender.lock().as_mut().map(call).ok_or(Error::Closed)
    }

    fn read(&self, mut input: Input) -> Result<(), Error> {
        loop {
            let Message::Standby(message) = input.receive(&self.socket)? else {
                return Err(frames::unexpected());
            };
            // If the sender refuses the reply, or has gone, the writing thread says why and closes
            // the socket.
            let _ = self.with_sender(|sender| sender.receive(message, Instant::now()));
            self.latch.set();
        }
    }

    fn write(&self, wal: &impl Wal) -> Result<(), Error> {
        *self.latch.thread.lock() = Some(thread::current());
        let waker = Waker::from(Arc::clone(&self.latch));
        let (mut data, mut scratch) = (Vec::new(), Vec::new());
        loop {
            let step = self.with_sender(|sender| {
                if self.latch.must_stop.get().is_some() {
                    sender.stop();
                }
                sender.poll(Instant::now(), Output::Ready, &waker)
            })?;
            let time = SystemTime::now().into();
            let message = match step {
                Step::Send(unsent) => {
                    let (start, wal_end) = (unsent.start, unsent.end);
                    let bytes = (wal_end.get() - start.get()).min(SEND_BYTES as u64);
                    data.resize(bytes as usize, 0);
                    wal.read(start, &mut data).map_err(Error::Wal)?;
                    self.with_sender(|sender| sender.sent(Lsn::new(start.get() + bytes)))?;
                    SenderMessage::Wal { start, wal_end, time, data: &data }
                }
                Step::Keepalive { position, reply_requested } => {
                    SenderMessage::Keepalive { position, time, reply_requested }
                }
                Step::Sleep(deadline) => {
                    let left = deadline.map(|at| at.saturating_duration_since(Instant::now()));
                    left.map_or_else(thread::park, thread::park_timeout);
                    continue;
                }
                // A sender also stops when a failure has closed the coordinator.
                Step::EndOfStream | Step::Disconnect(Disconnect::Stopped) => {
                    return self.latch.must_stop.get().copied().ok_or(Error::Closed);
                }
                Step::Disconnect(why) => return Err(Error::Sender(why)),
            };
            Message::Sender(message).send(&self.socket, &mut scratch)?;
        }
    }
}
