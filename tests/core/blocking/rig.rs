//! A WAL in memory that can fail or hang, and a link that can be frozen.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use syncrep::blocking::{Config, Error, Wal, WalReceiver, WalServer};
use syncrep::sender::StandbyMessage;
use syncrep::{Lsn, Positions, State, Status};

use super::example;
use support::policy;

pub fn no_timeout() -> Config {
    Config::default().timeout(Duration::ZERO)
}

/// A value that threads can wait on.
#[derive(Default)]
pub struct Watched<T>(Mutex<T>, Condvar);

impl<T> Watched<T> {
    pub fn change<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        (change(&mut self.0.lock().unwrap()), self.1.notify_all()).0
    }

    pub fn until(&self, is_so: impl Fn(&T) -> bool) -> MutexGuard<'_, T> {
        self.1.wait_while(self.0.lock().unwrap(), |value| !is_so(value)).unwrap()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Read,
    Append,
    Sync,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Fails,
    Panics,
    /// Until the fault is taken away.
    Hangs,
}

#[derive(Default)]
pub struct Disk {
    pub bytes: Vec<u8>,
    pub start: u64,
    pub synced: usize,
    pub replay_paused_at: Option<Lsn>,
    pub calls: Vec<Call>,
    pub fault: Option<(Call, Fault)>,
}

#[derive(Clone, Default)]
pub struct MemoryWal(pub Arc<Watched<Disk>>);

impl MemoryWal {
    pub fn with(bytes: &[u8]) -> Self {
        let wal = Self::default();
        wal.0.change(|disk| disk.bytes = bytes.into());
        wal
    }

    pub fn set_fault(&self, fault: Option<(Call, Fault)>) {
        self.0.change(|disk| (disk.fault, disk.calls) = (fault, Vec::new()));
    }

    pub fn synced(&self) -> Vec<u8> {
        self.0.change(|disk| disk.bytes[..disk.synced].into())
    }

    pub fn until_called(&self, call: Call, times: usize) {
        drop(self.0.until(|disk| disk.calls.iter().filter(|&&it| it == call).count() >= times));
    }

    fn call(&self, call: Call) -> io::Result<()> {
        self.0.change(|disk| disk.calls.push(call));
        let fault = self.0.until(|disk| disk.fault != Some((call, Fault::Hangs))).fault;
        assert_ne!(fault, Some((call, Fault::Panics)));
        if fault == Some((call, Fault::Fails)) { Err(io::Error::other("bad disk")) } else { Ok(()) }
    }
}

impl Wal for MemoryWal {
    fn span(&self) -> io::Result<Range<Lsn>> {
        Ok(self.0.change(|disk| disk.start.into()..Lsn::new(disk.bytes.len() as u64)))
    }

    fn read(&self, start: Lsn, buffer: &mut [u8]) -> io::Result<()> {
        self.call(Call::Read)?;
        self.0.change(|disk| {
            let kept = disk.bytes[..disk.synced].get(start.get() as usize..);
            let kept = kept.filter(|_| start.get() >= disk.start).ok_or(io::ErrorKind::NotFound)?;
            io::Cursor::new(kept).read_exact(buffer)
        })
    }

    fn append(&self, bytes: &[u8]) -> io::Result<()> {
        self.call(Call::Append).map(|()| self.0.change(|disk| disk.bytes.extend(bytes)))
    }

    fn sync(&self) -> io::Result<()> {
        let end = self.0.change(|disk| disk.bytes.len());
        self.call(Call::Sync).map(|()| self.0.change(|disk| disk.synced = end))
    }

    fn apply(&self, synced: Lsn) -> io::Result<Lsn> {
        Ok(self.0.change(|disk| disk.replay_paused_at.map_or(synced, |at| synced.min(at))))
    }
}

pub struct Primary {
    pub server: WalServer<MemoryWal>,
    pub address: SocketAddr,
    pub wal: MemoryWal,
}

impl Primary {
    pub fn new(text: &str, config: Config) -> Self {
        Self::on(MemoryWal::with(b"start "), text, config)
    }

    pub fn on(wal: MemoryWal, text: &str, config: Config) -> Self {
        let (server, address) = example::primary(wal.clone(), policy(text), config).unwrap();
        Self { server, address, wal }
    }

    pub fn commit(&self, record: &[u8]) -> Lsn {
        example::commit(&self.server, record).unwrap()
    }

    pub fn commit_meanwhile(&self) -> JoinHandle<Result<Lsn, String>> {
        let server = self.server.clone();
        thread::spawn(move || example::commit(&server, b"record ").map_err(|why| why.to_string()))
    }

    /// Connects an empty standby, and waits until it has a vote.
    pub fn voter(&self, name: &str) -> Follower {
        let follower = Follower::new(name, MemoryWal::default(), self.address, no_timeout());
        self.until(|status| has_vote(status, name));
        follower
    }

    pub fn until(&self, is_so: impl Fn(&Status) -> bool) {
        while !is_so(&self.server.rep().status()) {
            thread::yield_now();
        }
    }
}

pub fn has_vote(status: &Status, name: &str) -> bool {
    status.standbys().iter().filter(|row| row.name() == name).any(|row| {
        row.snapshot().state() == State::Streaming
            && row.snapshot().positions() != Default::default()
    })
}

/// One connection of a standby.
pub struct Follower {
    pub wal: MemoryWal,
    socket: TcpStream,
    thread: JoinHandle<Result<(), Error>>,
}

impl Follower {
    pub fn new(name: &str, wal: MemoryWal, address: SocketAddr, config: Config) -> Self {
        let socket = TcpStream::connect(address).unwrap();
        let (mut receiver, own) = (WalReceiver::new(name, wal.clone(), config), socket.try_clone());
        Self { wal, socket, thread: thread::spawn(move || receiver.follow(own.unwrap())) }
    }

    pub fn close(self) -> MemoryWal {
        let _ = self.socket.shutdown(Shutdown::Both);
        self.thread.join().unwrap().unwrap_err();
        self.wal
    }

    /// Replies for the standby, which is stuck, without ever getting further.
    pub fn ping_until_closed(mut self) -> JoinHandle<()> {
        let mut frame = vec![0, 0, 0, 34];
        let positions = Positions::all(self.wal.span().unwrap().end);
        StandbyMessage::Reply { positions, time: Default::default(), reply_requested: false }
            .encode(&mut frame);
        thread::spawn(move || {
            while self.socket.write_all(&frame).is_ok() {
                thread::sleep(Duration::from_millis(20));
            }
        })
    }

    pub fn outcome(self) -> Result<(), String> {
        self.thread.join().unwrap().map_err(|why| why.to_string())
    }
}

/// Which directions carry nothing, not even a close.
#[derive(Clone, Copy, Default)]
pub struct Frozen {
    pub to_standby: bool,
    pub to_primary: bool,
}

/// Carries one connection to a primary.
pub struct Link {
    pub address: SocketAddr,
    frozen: Arc<Watched<Frozen>>,
}

impl Link {
    pub fn to(primary: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let link = Self { address: listener.local_addr().unwrap(), frozen: Arc::default() };
        let frozen = Arc::clone(&link.frozen);
        thread::spawn(move || {
            let (standby, primary) =
                (listener.accept().unwrap().0, TcpStream::connect(primary).unwrap());
            let carry =
                |mut from: &TcpStream, mut to: &TcpStream, is_frozen: fn(&Frozen) -> bool| {
                    let mut buffer = vec![0; 1 << 16];
                    loop {
                        let bytes = from.read(&mut buffer).unwrap_or(0);
                        drop(frozen.until(|frozen| !is_frozen(frozen)));
                        if bytes == 0 || to.write_all(&buffer[..bytes]).is_err() {
                            return to.shutdown(Shutdown::Both);
                        }
                    }
                };
            thread::scope(|scope| {
                scope.spawn(|| carry(&primary, &standby, |frozen| frozen.to_standby));
                scope.spawn(|| carry(&standby, &primary, |frozen| frozen.to_primary));
            });
        });
        link
    }

    pub fn freeze(&self, frozen: Frozen) {
        self.frozen.change(|it| *it = frozen);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.freeze(Frozen::default());
    }
}
