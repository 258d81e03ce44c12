//! A primary and standbys that say exactly what a test tells them to.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, mpsc};
use std::time::SystemTime;

use syncrep::sender::{SenderMessage, StandbyMessage, Timestamp};
use syncrep::{Level, Lsn, Positions};

use syncrep_lab::{Lab, Server, Signal, Wire, conninfo, free_port};

pub const SEGMENT: u64 = 1 << 20;
/// Where the scripted log, and the slot on it, start.
pub const START: u64 = 5 * SEGMENT;

pub fn wal(range: std::ops::Range<u64>) -> Vec<u8> {
    range.map(|offset| (offset % 251) as u8 + 1).collect()
}

pub struct Peer {
    wire: Wire,
    has_reported_apply: bool,
}

impl Deref for Peer {
    type Target = Wire;

    fn deref(&self) -> &Wire {
        &self.wire
    }
}

impl DerefMut for Peer {
    fn deref_mut(&mut self) -> &mut Wire {
        &mut self.wire
    }
}

impl Peer {
    pub fn new(socket: TcpStream) -> Self {
        Self { wire: Wire::new(socket), has_reported_apply: false }
    }

    pub fn connect(relay: &Server) -> Self {
        Self::new(TcpStream::connect(("127.0.0.1", relay.port)).unwrap())
    }

    pub fn log_in(&mut self, name: &str) {
        self.start_up(&[("user", "u"), ("replication", "true"), ("application_name", name)]);
    }

    pub fn client(relay: &Server, name: &str) -> Self {
        let mut peer = Self::connect(relay);
        peer.log_in(name);
        assert!(peer.answer().contains("integer_datetimes"));
        peer
    }

    /// `slot` is empty, or `SLOT name`.
    pub fn standby(relay: &Server, name: &str, slot: &str, from: u64) -> Self {
        let mut peer = Self::client(relay, name);
        let answer = peer.query(&format!("START_REPLICATION {slot} {}", Lsn::new(from)));
        assert!(answer.starts_with("W:"), "{answer}");
        peer
    }

    /// Replies as a standby whose replay has just moved, and so is beyond suspicion.
    pub fn reply(&mut self, positions: [u64; 3]) {
        if positions[2] != 0 && !std::mem::replace(&mut self.has_reported_apply, true) {
            self.reply_exactly([0, 0, positions[2] - 1]);
        }
        self.reply_exactly(positions);
    }

    /// Reads WAL up to `end`, which must be the scripted log's, in chunks that split no page.
    pub fn receive_wal(&mut self, mut from: u64, end: u64) {
        while from < end {
            if let Ok(SenderMessage::Wal { start, data, wal_end, .. }) =
                SenderMessage::decode(&self.read().unwrap().1)
            {
                let to = from + data.len() as u64;
                assert!(start.get() == from && data == wal(from..to));
                assert!(
                    data.len() <= 128 * 1024 && (to == wal_end.get() || to.is_multiple_of(8192))
                );
                from = to;
            }
        }
    }

    /// Of the next message that is not a keepalive. One of those may come at any time.
    pub fn tag_after_keepalives(&mut self) -> u8 {
        let is_keepalive = |(tag, body): &(u8, Vec<u8>)| *tag == b'd' && body[0] == b'k';
        std::iter::from_fn(|| self.read()).find(|it| !is_keepalive(it)).unwrap().0
    }

    fn tell(&mut self, message: SenderMessage<'_>) {
        let mut payload = Vec::new();
        message.encode(&mut payload);
        self.send(b"d", &payload);
    }

    pub fn send_bytes(&mut self, start: u64, data: &[u8]) {
        let wal_end = Lsn::new(start + data.len() as u64);
        self.tell(SenderMessage::Wal {
            start: start.into(),
            wal_end,
            time: Timestamp::default(),
            data,
        });
    }

    pub fn send_wal(&mut self, from: u64, end: u64) {
        for start in (from..end).step_by(100_000) {
            self.send_bytes(start, &wal(start..end.min(start + 100_000)));
        }
    }

    pub fn ping(&mut self, position: u64) {
        let (position, time) = (position.into(), Timestamp::default());
        self.tell(SenderMessage::Keepalive { position, time, reply_requested: true });
    }

    pub fn next_message(&mut self) -> Option<StandbyMessage> {
        let (_, payload) = self.read().filter(|&(tag, _)| tag == b'd')?;
        Some(StandbyMessage::decode(&payload).unwrap())
    }

    pub fn next_report(&mut self) -> Option<[u64; 3]> {
        loop {
            if let StandbyMessage::Reply { positions, .. } = self.next_message()? {
                return Some(Level::ALL.map(|level| positions.get(level).get()));
            }
        }
    }

    /// Reads reports until one is `expected` twice running. None may be beyond it.
    #[track_caller]
    pub fn settles_at(&mut self, expected: [u64; 3]) {
        assert_ne!(expected, [0; 3], "every stream starts there: use `reports_nothing`");
        let mut repeats = 0;
        for _ in 0..300 {
            let report = self.next_report().unwrap();
            assert!(
                report.iter().zip(expected).all(|(&got, most)| got <= most),
                "{report:?} passes {expected:?}"
            );
            repeats = if report == expected { repeats + 1 } else { 0 };
            if repeats == 2 {
                return;
            }
            self.ping(0);
        }
        panic!("{expected:?} was never reported");
    }

    /// Every report is three zeros, up to the second one that the relay made after this call.
    #[track_caller]
    pub fn reports_nothing(&mut self) {
        let (called, mut later) = (Timestamp::from(SystemTime::now()), 0);
        while later < 2 {
            if let StandbyMessage::Reply { positions, time, .. } = self.next_message().unwrap() {
                assert_eq!(positions, Positions::default());
                later += usize::from(time > called);
                self.ping(0);
            }
        }
    }
}

/// What the scripted primary says of itself.
#[derive(Clone, Copy)]
pub struct Log {
    pub system: u64,
    pub version: &'static str,
    pub synchronous_commit: &'static str,
    pub is_standby: bool,
    /// Whether its WAL is other than what [`wal`] gives, when it is asked without a slot.
    pub has_other_wal: bool,
    pub timeline: u32,
    /// Where timeline 2 branches off.
    pub switch: u64,
    /// 0 if there is none.
    pub slot: u64,
    pub end: u64,
}

pub const SWITCH: u64 = START + 100;
pub const LOG: Log = Log {
    system: 7,
    version: "15.0",
    synchronous_commit: "on",
    is_standby: false,
    has_other_wal: false,
    timeline: 1,
    switch: SWITCH,
    slot: START,
    end: 1 << 32,
};

/// Answers every connection's commands, and hands on those that start to stream.
struct Upstream {
    port: u16,
    log: Arc<Mutex<Option<Log>>>,
    streams: mpsc::Receiver<(Peer, u64)>,
}

impl Upstream {
    fn new(log: Log) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (port, log) = (listener.local_addr().unwrap().port(), Arc::new(Mutex::new(Some(log))));
        let ((started, streams), shared) = (mpsc::channel(), Arc::downgrade(&log));
        std::thread::spawn(move || {
            while let (Ok((socket, _)), Some(log)) = (listener.accept(), shared.upgrade()) {
                let (log, started) = (*log.lock().unwrap(), started.clone());
                std::thread::spawn(move || serve(socket, log?).map(|stream| started.send(stream)));
            }
        });
        Self { port, log, streams }
    }

    /// `None` if the relay exits instead.
    fn next_stream(&self, relay: &mut Server) -> Option<(Peer, u64)> {
        let next = || match self.streams.try_recv() {
            Ok(stream) => Some(Some(stream)),
            Err(_) => relay.process.child.try_wait().unwrap().map(|_| None),
        };
        syncrep_lab::until("the relay streams or exits", next).unwrap()
    }

    fn start_relay(&self, lab: &Lab, options: &[&str]) -> Server {
        let upstream = conninfo(self.port, "relay") + " sslmode=disable";
        lab.relay(&upstream, free_port().unwrap(), options).unwrap()
    }
}

/// A relay below a scripted primary.
pub struct Rig {
    pub relay: Server,
    pub primary: Peer,
    upstream: Upstream,
    pub lab: Lab,
}

impl Rig {
    pub fn new(options: &[&str]) -> Self {
        Self::with(crate::lab(), LOG, options)
    }

    pub fn with(lab: Lab, log: Log, options: &[&str]) -> Self {
        let upstream = Upstream::new(log);
        let mut relay = upstream.start_relay(&lab, options);
        let (primary, _) = upstream.next_stream(&mut relay).unwrap();
        Self { relay, primary, upstream, lab }
    }

    /// Changes what new connections are told. With `None`, they are closed.
    pub fn set_log(&self, log: Option<Log>) {
        *self.upstream.log.lock().unwrap() = log;
    }

    /// Kills the relay if it runs, and starts another.
    pub fn restart_under(&mut self, log: Option<Log>, options: &[&str]) {
        self.relay.process.stop(Signal::KILL).unwrap();
        self.set_log(log);
        self.relay = self.upstream.start_relay(&self.lab, options);
    }

    /// The same. Returns where the new one asks to stream from, if it does.
    pub fn restart(&mut self, log: Log, options: &[&str]) -> Option<u64> {
        self.restart_under(Some(log), options);
        self.accept(log)
    }

    pub fn accept(&mut self, log: Log) -> Option<u64> {
        self.set_log(Some(log));
        let (primary, from) = self.upstream.next_stream(&mut self.relay)?;
        self.primary = primary;
        Some(from)
    }

    /// Ends the stream as a crash would, and comes back as `log`.
    pub fn reconnect(&mut self, log: Log) -> Option<u64> {
        self.set_log(Some(log));
        self.primary.0.shutdown(std::net::Shutdown::Both).unwrap();
        self.accept(log)
    }

    pub fn standby(&self, name: &str) -> Peer {
        Peer::standby(&self.relay, name, "", START)
    }

    /// Sends WAL, and waits until the relay has it.
    pub fn write(&mut self, from: u64, end: u64) {
        self.primary.send_wal(from, end);
        self.until_it_has(end);
    }

    pub fn until_it_has(&self, end: u64) {
        let mut client = Peer::client(&self.relay, "test");
        crate::until("the relay has the WAL", || {
            client.query("IDENTIFY_SYSTEM").contains(&Lsn::new(end).to_string())
        });
    }

    /// Waits until this many standbys have been heard to say that they have written `write`.
    pub fn until_heard(&self, standbys: usize, write: u64) {
        crate::until("the relay has the replies", || {
            let (report, write) =
                (crate::status(&self.lab, &self.relay), Lsn::new(write).to_string());
            let rows = report["standbys"].as_array().unwrap();
            rows.iter().filter(|row| row["write"] == write).count() == standbys
        });
    }

    pub fn segments(&self) -> Vec<u64> {
        let names = std::fs::read_dir(self.lab.path("wal"))
            .unwrap()
            .map(|entry| entry.unwrap().file_name());
        let mut numbers: Vec<_> = names
            .filter_map(|name| u64::from_str_radix(name.to_str()?.get(16..)?, 16).ok())
            .collect();
        numbers.sort_unstable();
        numbers
    }
}

/// Answers one connection's commands. Returns it, and where from, if it starts to stream.
fn serve(socket: TcpStream, mut log: Log) -> Option<(Peer, u64)> {
    let mut peer = Peer::new(socket);
    peer.read_body().ok()?;
    let mut answer = Vec::new();
    let add = |answer: &mut Vec<u8>, tag: u8, body: &[u8]| {
        answer.extend([&[tag], &(body.len() as u32 + 4).to_be_bytes()[..], body].concat());
    };
    add(&mut answer, b'R', &[0; 4]);
    let is_standby = if log.is_standby { "on" } else { "off" };
    for (name, value) in [
        ("server_version", log.version),
        ("in_hot_standby", is_standby),
        ("application_name", "relay"),
    ] {
        add(&mut answer, b'S', format!("{name}\0{value}\0").as_bytes());
    }
    loop {
        add(&mut answer, b'Z', b"I");
        peer.0.write_all(&std::mem::take(&mut answer)).ok()?;
        let (b'Q', command) = peer.read()? else { return None };
        let command = String::from_utf8(command).unwrap();
        let columns = match command.trim_end_matches('\0').split(' ').collect::<Vec<_>>()[..] {
            ["IDENTIFY_SYSTEM"] => {
                vec![
                    log.system.to_string(),
                    log.timeline.to_string(),
                    Lsn::new(log.end).to_string(),
                ]
            }
            ["SHOW", "wal_segment_size"] => vec!["1MB".into()],
            ["SHOW", "synchronous_standby_names"] => vec!["relay".into()],
            ["SHOW", "synchronous_commit"] => vec![log.synchronous_commit.into()],
            ["SHOW", _] => vec!["8192".into()],
            ["READ_REPLICATION_SLOT", _] if log.slot == 0 => vec![],
            ["READ_REPLICATION_SLOT", _] => vec!["physical".into(), Lsn::new(log.slot).to_string()],
            ["CREATE_REPLICATION_SLOT", ..] => {
                log.slot = START;
                vec![]
            }
            ["TIMELINE_HISTORY", "2"] => {
                vec![String::new(), format!("1\t{}\tpromoted\n", Lsn::new(log.switch))]
            }
            ["START_REPLICATION", "SLOT", _, from, ..] => {
                peer.send(b"W", &[0; 3]);
                return Some((peer, from.parse::<Lsn>().unwrap().get()));
            }
            ["START_REPLICATION", from, ..] => {
                let from = from.parse::<Lsn>().unwrap().get();
                let shifted = from + u64::from(log.has_other_wal);
                peer.send(b"W", &[0; 3]);
                peer.send_bytes(from, &wal(shifted..shifted + 8192));
                return None;
            }
            _ => panic!("unexpected {command}"),
        };
        let count = [0, columns.len() as u8];
        // A name of one letter, and then no table, no type, and the format of text.
        let descriptions = columns.iter().flat_map(|_| [&b"c\0"[..], &[0; 18]].concat());
        let cells = columns
            .iter()
            .flat_map(|cell| [&(cell.len() as u32).to_be_bytes(), cell.as_bytes()].concat());
        add(&mut answer, b'T', &Vec::from_iter(count.into_iter().chain(descriptions)));
        add(&mut answer, b'D', &Vec::from_iter(count.into_iter().chain(cells)));
        add(&mut answer, b'C', b"DONE\0");
    }
}
