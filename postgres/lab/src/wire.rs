//! One end of a PostgreSQL connection that says exactly what a test tells it to.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use syncrep::Positions;
use syncrep::sender::{StandbyMessage, Timestamp};

/// It panics if the other end falls silent, or cannot be written to.
#[derive(Debug)]
pub struct Wire(pub TcpStream);

impl Wire {
    pub fn new(socket: TcpStream) -> Self {
        // Only so that a hang is a failure.
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        socket.set_nodelay(true).unwrap();
        Self(socket)
    }

    /// Connects as `postgres`, unless `parameters` name another user. Also returns the answer.
    pub fn log_in(port: u16, parameters: &[(&str, &str)]) -> (Self, String) {
        let mut wire = Self::new(TcpStream::connect(("127.0.0.1", port)).unwrap());
        wire.start_up(&[&[("user", "postgres")], parameters].concat());
        let answer = wire.answer();
        (wire, answer)
    }

    pub fn start_up(&mut self, parameters: &[(&str, &str)]) {
        let pairs: String =
            parameters.iter().map(|(key, value)| format!("{key}\0{value}\0")).collect();
        self.send(b"", format!("\0\x03\0\0{pairs}\0").as_bytes());
    }

    pub fn send(&mut self, tag: &[u8], body: &[u8]) {
        self.try_send(tag, body).unwrap();
    }

    pub fn try_send(&mut self, tag: &[u8], body: &[u8]) -> io::Result<()> {
        self.0.write_all(&[tag, &(body.len() as u32 + 4).to_be_bytes(), body].concat())
    }

    pub fn read_body(&mut self) -> io::Result<Vec<u8>> {
        let mut length = [0; 4];
        self.0.read_exact(&mut length)?;
        let mut body = vec![0; u32::from_be_bytes(length) as usize - 4];
        self.0.read_exact(&mut body).map(|()| body)
    }

    /// `None` once the connection has been closed.
    pub fn read(&mut self) -> Option<(u8, Vec<u8>)> {
        let mut tag = [0];
        let message = self.0.read_exact(&mut tag).and_then(|()| self.read_body());
        let timed_out = matches!(&message, Err(error) if error.kind() == io::ErrorKind::WouldBlock);
        assert!(!timed_out, "the other end went silent");
        Some((tag[0], message.ok()?))
    }

    /// The bodies up to the next ReadyForQuery or CopyBothResponse, each after its tag.
    pub fn answer(&mut self) -> String {
        let mut text = String::new();
        while let Some((tag, body)) = self.read() {
            text += &format!("{}:{} ", tag as char, String::from_utf8_lossy(&body));
            if b"ZW".contains(&tag) {
                break;
            }
        }
        text
    }

    pub fn query(&mut self, command: &str) -> String {
        self.send(b"Q", format!("{command}\0").as_bytes());
        self.answer()
    }

    /// Reads the answer to a query that commits, and says whether it was a plain success. A commit
    /// whose wait was cancelled succeeds too, but with a warning.
    pub fn is_acknowledged(&mut self) -> bool {
        let mut is_plain = true;
        loop {
            match self.read() {
                Some((b'Z', _)) => return is_plain,
                Some((tag, _)) => is_plain &= !b"EN".contains(&tag),
                None => return false,
            }
        }
    }

    pub fn say(&mut self, message: StandbyMessage) {
        let mut payload = Vec::new();
        message.encode(&mut payload);
        self.send(b"d", &payload);
    }

    /// Replies as a standby, and waits until the other end has taken the reply in.
    pub fn reply_exactly(&mut self, positions: [u64; 3]) {
        self.reply(positions);
        while self.read().unwrap().1[0] != b'k' {}
    }

    /// The same, but a keepalive that itself asks for a reply is not taken for the answer. PostgreSQL's
    /// answer never does, and the relay's may.
    pub fn reply_to_postgres(&mut self, positions: [u64; 3]) {
        self.reply(positions);
        while !matches!(self.read().unwrap().1[..], [b'k', .., 0]) {}
    }

    fn reply(&mut self, [write, flush, apply]: [u64; 3]) {
        let positions = Positions::new(write.into(), flush.into(), apply.into());
        let time = Timestamp::from(std::time::SystemTime::now());
        self.say(StandbyMessage::Reply { positions, time, reply_requested: true });
    }
}
