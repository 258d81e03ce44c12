//! The sender's state machine, on a virtual clock.

mod asking;
mod consumers;
mod divergence;
mod machine;
mod slow_links;

use std::time::{Duration, Instant};

use support::*;
use syncrep::sender::{Config, Disconnect, Output, Sender, StandbyMessage, Step, Timestamp};
use syncrep::{Feedback, Kind, Level, Lsn, Positions, Standby, State, SyncRep};

/// A sender with a timeout of 1,000 ms. Times are in milliseconds from its start.
struct Rig {
    rep: SyncRep,
    sender: Sender,
    epoch: Instant,
    wakes: Wakes,
}

fn config() -> Config {
    Config::default().timeout(Duration::from_secs(1))
}

fn with_wal(text: &str, wal_end: u64) -> SyncRep {
    SyncRep::new(policy(text), Lsn::new(wal_end), 8).unwrap()
}

fn keepalive(position: u64, reply_requested: bool) -> Step {
    Step::Keepalive { position: position.into(), reply_requested }
}

fn send(from: u64, to: u64) -> Step {
    Step::Send(from.into()..to.into())
}

impl Rig {
    /// The WAL ends at 100, and the stream starts at `from`.
    fn new(from: u64, config: Config) -> Self {
        Self::on(&SyncRep::new(policy("a"), Lsn::new(100), 4).unwrap(), "a", from, config)
    }

    fn on(rep: &SyncRep, name: &str, from: u64, config: Config) -> Self {
        Self::try_on(rep, Standby::new(name), from, config).unwrap()
    }

    fn consumer(rep: &SyncRep, name: &str, from: u64) -> Self {
        Self::try_on(rep, Standby::new(name).kind(Kind::Logical), from, config()).unwrap()
    }

    fn try_on(rep: &SyncRep, who: Standby, from: u64, config: Config) -> Result<Self, Disconnect> {
        let (mut sender, epoch) = (Sender::new(rep, who, config).unwrap(), Instant::now());
        sender.start(from.into(), epoch)?;
        Ok(Self { rep: rep.clone(), sender, epoch, wakes: Wakes::default() })
    }

    /// Sends all that is offered, and returns the keepalives on the way.
    fn drain(&mut self, millis: u64) -> Vec<Step> {
        let mut keepalives = Vec::new();
        loop {
            let wakes = self.wakes.count();
            match self.poll(millis) {
                Step::Send(range) => self.sender.sent(range.end),
                Step::Sleep(_) if self.wakes.count() > wakes => {}
                Step::Sleep(_) => return keepalives,
                step @ Step::Keepalive { .. } => keepalives.push(step),
                step => panic!("{step:?}"),
            }
        }
    }

    fn sent(&self) -> u64 {
        let status = self.rep.status();
        let name = self.sender.handle().name();
        status.standbys().iter().find(|row| row.name() == name).unwrap().sent().get()
    }

    fn time(&self, millis: u64) -> Instant {
        self.epoch + Duration::from_millis(millis)
    }

    fn poll(&mut self, millis: u64) -> Step {
        self.poll_when(millis, Output::Ready)
    }

    fn poll_when(&mut self, millis: u64, output: Output) -> Step {
        self.sender.poll(self.time(millis), output, &self.wakes.waker())
    }

    #[track_caller]
    fn sleeps(&mut self, millis: u64, until: u64) {
        assert_eq!(self.poll(millis), Step::Sleep(Some(self.time(until))));
    }

    /// Returns whether the reply was accepted.
    fn reply(&mut self, millis: u64, positions: Positions, reply_requested: bool) -> bool {
        let reply =
            StandbyMessage::Reply { positions, time: Timestamp::default(), reply_requested };
        self.sender.receive(reply, self.time(millis)).is_ok()
    }

    fn state(&self) -> State {
        self.sender.handle().snapshot().state()
    }
}
