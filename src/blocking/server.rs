//! The primary's end: its committers, its standbys' connections, and its shutdown.

use std::collections::BTreeMap;
use std::fmt;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::connection::Connection;
use super::frames::{self, Input, Message};
use super::group_commit::GroupCommit;
use super::{Config, Error, Wal};
use crate::coordinator::SyncRep;
use crate::lsn::Lsn;
use crate::sender::{self, Sender};
use crate::standby::Standby;

/// Room for a hello with the longest name.
const INPUT_BYTES: usize = 8 * 1024;

/// Appends to a [`Wal`] with group commit, and streams it to standbys. Cheap to clone.
pub struct WalServer<W>(Arc<Shared<W>>);

struct Shared<W> {
    rep: SyncRep,
    wal: Arc<W>,
    config: Config,
    group_commit: GroupCommit,
    connections: Mutex<Connections>,
    /// Notified when a connection has been removed.
    removed: Condvar,
}

#[derive(Default)]
struct Connections {
    /// The keys are in ASCII lower case, as a policy matches names.
    by_name: BTreeMap<String, Arc<Connection>>,
    is_shutting_down: bool,
    appends_under_way: usize,
}

impl Connections {
    /// A standby must not be told that it has all the WAL while more may be published.
    fn stop_if_wal_is_complete(&self) {
        if self.is_shutting_down && self.appends_under_way == 0 {
            self.by_name.values().for_each(|connection| connection.stop());
        }
    }
}

impl<W: Wal> WalServer<W> {
    /// Syncs `wal`, and makes a server for it. `rep` must have been created with the position at
    /// which `wal` ends.
    ///
    /// # Errors
    ///
    /// If `rep` and `wal` do not end at the same position, or the WAL fails.
    pub fn new(rep: &SyncRep, wal: W, config: Config) -> Result<Self, Error> {
        let end = wal.span().map_err(Error::Wal)?.end;
        if end != rep.wal_end() {
            return Err(Error::WrongEnd { wal: end, published: rep.wal_end() });
        }
        // The last process may have died between a write and its sync.
        wal.sync().map_err(Error::Wal)?;
        Ok(Self(Arc::new(Shared {
            rep: rep.clone(),
            wal: Arc::new(wal),
            config,
            group_commit: GroupCommit::new(end),
            connections: Mutex::default(),
            removed: Condvar::new(),
        })))
    }

    /// The server's coordinator, to [wait](SyncRep::wait) on.
    pub fn rep(&self) -> &SyncRep {
        &self.0.rep
    }

    /// Appends `record`, and returns its end once it is durable here and on its way to the
    /// standbys. Threads that call this concurrently share a sync.
    ///
    /// A host that has a WAL writer of its own calls [`SyncRep::advance_wal_end`] instead.
    ///
    /// # Errors
    ///
    /// If the server is shutting down, the WAL fails, or something else has published WAL. A WAL
    /// failure or a second publisher also closes the coordinator. After an error, the record may
    /// still be in the WAL.
    pub fn append(&self, record: &[u8]) -> Result<Lsn, Error> {
        let Shared { rep, wal, group_commit, connections, .. } = &*self.0;
        match &mut *connections.lock() {
            Connections { is_shutting_down: true, .. } => return Err(Error::Closed),
            Connections { appends_under_way, .. } => *appends_under_way += 1,
        }
        // After a failure the WAL is never complete, so the count stays up.
        let end = group_commit.append(rep, &**wal, record)?;
        let mut connections = connections.lock();
        connections.appends_under_way -= 1;
        connections.stop_if_wal_is_complete();
        Ok(end)
    }

    /// Streams to the [standby](super::WalReceiver) that has connected on `socket`, until the
    /// connection ends. Call this on one thread for each standby. It spawns a second thread, which
    /// writes to the socket.
    ///
    /// Any earlier connection with the same standby name is ended, since that one may be half-open.
    ///
    /// # Errors
    ///
    /// Whenever the connection ends, except at a shutdown in which the standby has flushed all the
    /// WAL. No such error affects the server.
    pub fn serve(&self, socket: TcpStream) -> Result<(), Error> {
        frames::prepare(&socket, &self.0.config, self.0.config.timeout)?;
        let mut input = Input::new(INPUT_BYTES);
        let (name, sender) = self.welcome(&socket, &mut input).inspect_err(|why| {
            let _ = Message::Refused(&why.to_string()).send(&socket, &mut Vec::new());
        })?;
        let connection = Arc::new(Connection::new(socket, sender));

        let mut connections = self.0.connections.lock();
        let rival = connections.by_name.insert(name.clone(), Arc::clone(&connection));
        connections.stop_if_wal_is_complete();
        drop(connections);
        rival.inspect(|rival| rival.end(Err(Error::Replaced)));

        let outcome = connection.run(input, Arc::clone(&self.0.wal));
        let by_name = &mut self.0.connections.lock().by_name;
        if by_name.get(&name).is_some_and(|listed| Arc::ptr_eq(listed, &connection)) {
            by_name.remove(&name);
            self.0.removed.notify_all();
        }
        outcome
    }

    /// Reads the standby's hello. Returns its name in lower case, and a sender that has started.
    fn welcome(&self, socket: &TcpStream, input: &mut Input) -> Result<(String, Sender), Error> {
        let Shared { rep, config, connections, .. } = &*self.0;
        let Message::Hello { name, end, tail } = input.receive(socket)? else {
            return Err(frames::unexpected());
        };
        if rep.is_closed() {
            return Err(Error::Closed);
        }
        // The sender refuses a standby that is beyond this, and remembers it.
        let wal_end = rep.wal_end();
        if end <= wal_end && !self.ends_in(end, tail).map_err(Error::Wal)? {
            return Err(Error::OtherHistory(end));
        }

        // This comes first, since the earlier connection may have the last WalSnd slot.
        let key = name.to_ascii_lowercase();
        let earlier = connections.lock().by_name.get(&key).filter(|_| end <= wal_end).cloned();
        earlier.inspect(|earlier| earlier.end(Err(Error::Replaced)));
        let config = sender::Config::default().timeout(config.timeout.unwrap_or_default());
        let mut sender = Sender::new(rep, Standby::new(name), config).map_err(Error::Register)?;
        sender.start(end, Instant::now()).map_err(Error::Sender)?;
        // Our WAL reached `end` only after the hello arrived, so the standby's bytes there cannot
        // be ours.
        if end > wal_end {
            return Err(Error::OtherHistory(end));
        }
        Ok((key, sender))
    }

    /// Whether our WAL has `tail` before `end`, as far as that is still kept.
    fn ends_in(&self, end: Lsn, tail: &[u8]) -> std::io::Result<bool> {
        let kept = end.bytes_since(self.0.wal.span()?.start).unwrap_or(0);
        let mut ours = vec![0; kept.min(tail.len() as u64) as usize];
        if !ours.is_empty() {
            self.0.wal.read(Lsn::new(end.get() - ours.len() as u64), &mut ours)?;
        }
        Ok(tail.ends_with(&ours))
    }

    /// Refuses further appends, and gives the standbys up to `timeout` to flush all the WAL. Then
    /// closes the coordinator, and ends the connections that are left.
    pub fn shut_down(&self, timeout: Duration) {
        let mut connections = self.0.connections.lock();
        connections.is_shutting_down = true;
        connections.stop_if_wal_is_complete();
        let is_busy = |connections: &mut Connections| !connections.by_name.is_empty();
        self.0.removed.wait_while_for(&mut connections, is_busy, timeout);
        let left = Vec::from_iter(connections.by_name.values().cloned());
        drop(connections);

        self.0.rep.close();
        left.iter().for_each(|connection| connection.end(Err(Error::Closed)));
    }
}

impl<W> Clone for WalServer<W> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<W> fmt::Debug for WalServer<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WalServer").field("rep", &self.0.rep).finish_non_exhaustive()
    }
}
