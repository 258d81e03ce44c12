//! A host for the unit tests: whole clusters of engines on one thread, with no runtime and no clock.
//!
//! Every call and message is answered at once, unless a test says otherwise. A record ends with a
//! space.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

mod machine;

pub(super) use self::machine::Machine;
use super::{Action, Answer, Call, Engine, Event, Link, MachineTask, Request, Stored, Task};
pub(super) use crate::cluster::config::Config;
use crate::cluster::damage::Damage;
pub(super) use crate::cluster::error::Error;
pub(super) use crate::cluster::failover::Ladder;
use crate::cluster::failover::codec::Version;
pub(super) use crate::cluster::failover::{ClusterRecord, NodeState, RecordError, Term};
use crate::cluster::leader::Leader;
pub(super) use crate::cluster::protocol::Message;
use crate::cluster::protocol::{Fence, Hello, frame_length};
pub(super) use crate::cluster::status::{ClusterStatus, Condition, NodeRole};
pub(super) use crate::lsn::Lsn;
use crate::sender::{SenderMessage, StandbyMessage};
use crate::{Level, Policy, Unconfirmed};

pub(super) const TIMEOUT: Duration = Duration::from_secs(10);
/// The default failover timeout.
pub(super) const SILENCE: Duration = Duration::from_secs(1);
pub(super) const MOMENT: Duration = Duration::from_millis(300);
/// How long a node waits before it follows again.
const TICK: Duration = Duration::from_millis(50);

pub(super) type Outcome = Result<Option<Leader>, Error>;

pub(super) struct Cluster {
    pub(super) now: Instant,
    pub(super) record: Vec<u8>,
    pub(super) config: Config,
    /// Whether the nodes run by themselves, and do not only follow.
    pub(super) is_automatic: bool,
    /// Nothing passes from the first of each pair to the second.
    pub(super) cuts: Vec<(&'static str, &'static str)>,
    nodes: BTreeMap<String, Node>,
    /// In pairs: the other end of number `n` is `n ^ 1`.
    ends: Vec<End>,
}

#[derive(Default)]
pub(super) struct Node {
    pub(super) engine: Option<Engine>,
    pub(super) log: Vec<u8>,
    /// The host says that it has removed the WAL before this.
    pub(super) log_start: Lsn,
    /// The byte of the log that is damaged, if one is.
    pub(super) damaged: Option<usize>,
    /// Whether that is found only by reading it.
    pub(super) is_damage_latent: bool,
    pub(super) can_mend: bool,
    pub(super) machine: Option<Machine>,
    pub(super) state: Option<Vec<u8>>,
    /// What it has done, in order, as [`describe`] words it.
    pub(super) trace: Vec<String>,
    /// The calls that wait, and those that fail, by how their descriptions begin.
    pub(super) hangs: &'static [&'static str],
    pub(super) fails: &'static [&'static str],
    pub(super) held: Vec<(Call, Task)>,
    /// Nothing passes between it and its peers, and no dial is answered.
    pub(super) is_cut_off: bool,
    /// Whether the test takes the calls that are made to it.
    is_played: bool,
    following: Option<Request>,
    /// Why each request to follow has ended.
    pub(super) unfollowed: Vec<Error>,
    finished: BTreeMap<Request, Outcome>,
    passed: BTreeMap<Request, Lsn>,
    pub(super) stopped: Option<Error>,
}

#[derive(Default)]
struct End {
    node: String,
    /// `None` if the test holds this end, or it has been closed.
    link: Option<Link>,
    inbox: Vec<u8>,
    wants_input: bool,
    is_closed: bool,
}

/// An end of a connection that the test holds.
#[derive(Clone, Copy)]
pub(super) struct Peer(usize);

pub(super) fn poll_once<T>(future: impl Future<Output = T>) -> Poll<T> {
    pin!(future).poll(&mut Context::from_waker(Waker::noop()))
}

pub(super) fn wal(start: u64, data: &[u8], wal_end: u64) -> Message<'_> {
    let (start, wal_end) = (start.into(), wal_end.into());
    Message::Sender(SenderMessage::Wal { start, wal_end, time: Default::default(), data })
}

fn describe(task: &Task) -> String {
    match task {
        Task::FindStart => "find start".into(),
        Task::FindEnd(_) => "find end".into(),
        Task::Append(start, data) => {
            format!("append {}..{}", start.get(), start.get() + data.len() as u64)
        }
        Task::Truncate(end) => format!("truncate {}", end.get()),
        Task::Sync => "sync".into(),
        Task::Read(start, length) => {
            format!("read {}..{}", start.get(), start.get() + *length as u64)
        }
        Task::Mend(start, data) => {
            format!("mend {}..{}", start.get(), start.get() + data.len() as u64)
        }
        Task::Machine(task) => machine::describe(task),
        Task::Load(Stored::State) => "load state".into(),
        Task::Load(Stored::Record) => "record load".into(),
        Task::Swap { stored: Stored::Record, .. } => "record swap".into(),
        Task::Swap { new, .. } => {
            let NodeState { promised, history, synced, .. } = NodeState::decode(new).unwrap();
            format!("store promise {promised}, history {}, synced {}", history.term(), synced.get())
        }
    }
}

fn describe_message(message: &Message<'_>) -> String {
    match message {
        Message::Standby(StandbyMessage::Reply { positions, reply_requested, .. }) => {
            let [write, flush] =
                [Level::Write, Level::Flush].map(|level| positions.get(level).get());
            format!("send {} {write}/{flush}", if *reply_requested { "ping" } else { "reply" })
        }
        Message::Sender(SenderMessage::Wal { start, data, .. }) => {
            format!("send wal {}..{}", start.get(), start.get() + data.len() as u64)
        }
        other => format!("send {}", format!("{other:?}").split('(').next().unwrap().to_lowercase()),
    }
}

/// Without the heartbeats.
fn messages(mut bytes: &[u8]) -> Vec<Message<'_>> {
    let next = || {
        let frame;
        (frame, bytes) = bytes.split_at(frame_length(bytes).unwrap()?);
        Some(Message::decode(frame).unwrap().1)
    };
    let is_routine = |it: &Message<'_>| {
        matches!(it, Message::Heartbeat(_) | Message::Overview(_) | Message::Echo(0, _))
    };
    std::iter::from_fn(next).filter(|message| !is_routine(message)).collect()
}

impl Cluster {
    /// The nodes are open, and none has led.
    pub(super) fn new(policy: &str, names: &[&str]) -> Self {
        Self::with_record(&ClusterRecord::new("test", policy.parse().unwrap()).unwrap(), names)
    }

    pub(super) fn with_record(record: &ClusterRecord, names: &[&str]) -> Self {
        let record = record.encode().unwrap();
        let mut cluster = Self {
            now: Instant::now(),
            record,
            config: Config::default(),
            is_automatic: false,
            cuts: Vec::new(),
            nodes: BTreeMap::new(),
            ends: Vec::new(),
        };
        names.iter().for_each(|name| cluster.open(name));
        cluster
    }

    /// Of a, b and c, a leads term 2. All three have "one ", and have stored that it is confirmed.
    pub(super) fn led(policy: &str) -> (Self, Leader) {
        let mut cluster = Self::new(policy, &["a", "b", "c"]);
        let leader = cluster.take_over("a").unwrap();
        cluster.pass(MOMENT);
        assert_eq!(cluster.commit(&leader, b"one "), Poll::Ready(Ok(())));
        cluster.pass(TIMEOUT / 5);
        cluster
            .nodes
            .values_mut()
            .for_each(|node| (node.trace, node.unfollowed) = Default::default());
        (cluster, leader)
    }

    /// Nodes of these priorities that have run by themselves for a while, under a policy and its fallbacks.
    pub(super) fn automatic(policies: &[&str], nodes: &[(&str, u32)]) -> Self {
        let mut policies = policies.iter().map(|text| text.parse::<Policy>().unwrap());
        let ladder = Ladder::new(policies.next().unwrap(), policies).unwrap();
        let mut record = ClusterRecord::new("test", ladder.preferred().clone()).unwrap();
        record.set_ladder(&ladder);
        let mut cluster = Self { is_automatic: true, ..Self::with_record(&record, &[]) };
        for &(name, priority) in nodes {
            cluster.config = Config::default().priority(priority);
            cluster.open(name);
        }
        cluster.config = Config::default();
        cluster.pass(3 * SILENCE);
        cluster
    }

    /// Like [`led`](Self::led), with nodes that run by themselves. The first of `names` leads.
    pub(super) fn automatic_under(policies: &[&str], names: &[&str]) -> (Self, Leader) {
        let nodes = Vec::from_iter(names.iter().map(|&name| (name, 1)));
        let mut cluster = Self::automatic(policies, &nodes);
        let leader = cluster.leader(names[0]).unwrap();
        assert_eq!(cluster.commit(&leader, b"one "), Poll::Ready(Ok(())));
        cluster.pass(SILENCE);
        (cluster, leader)
    }

    pub(super) fn leader(&mut self, name: &str) -> Option<Leader> {
        self.node(name).engine.as_ref()?.leader().cloned()
    }

    /// The nodes that take themselves for the primary.
    pub(super) fn leaders(&mut self) -> Vec<String> {
        let names = Vec::from_iter(self.nodes.keys().cloned());
        names.into_iter().filter(|name| self.leader(name).is_some()).collect()
    }

    /// Whether a commit on that node may be acknowledged at once.
    pub(super) fn can_commit(&mut self, name: &str) -> bool {
        let Some(leader) = self.leader(name) else { return false };
        matches!(
            self.commit(&leader, b"more "),
            Poll::Ready(Ok(()) | Err(Unconfirmed::NotRequired))
        )
    }

    /// Nothing passes between `name` and any of `others`.
    pub(super) fn part(&mut self, name: &'static str, others: &[&'static str]) {
        self.cuts.extend(others.iter().flat_map(|&other| [(name, other), (other, name)]));
    }

    pub(super) fn status(&mut self, name: &str) -> ClusterStatus {
        let now = self.now;
        self.engine(name).status(now).unwrap()
    }

    pub(super) fn read_barrier(&mut self, name: &str) -> Request {
        let now = self.now;
        self.engine(name).read_barrier(now)
    }

    /// The position of a read barrier, if it has been passed.
    pub(super) fn passed(&mut self, name: &str, request: Request) -> Option<u64> {
        self.settle();
        self.node(name).passed.get(&request).map(|position| position.get())
    }

    /// Like [`led`](Self::led), with a state machine in memory on each, and 40 bytes retained.
    pub(super) fn of_replicas(policy: &str) -> (Self, Leader) {
        let mut cluster = Self::new(policy, &[]);
        cluster.config = Config::default().retained_bytes(40).send_bytes(16);
        ["a", "b", "c"].iter().for_each(|name| cluster.open_replica(name, Machine::default()));
        let leader = cluster.take_over("a").unwrap();
        cluster.pass(MOMENT);
        cluster.commit_many(&leader, 1);
        (cluster, leader)
    }

    pub(super) fn open_replica(&mut self, name: &str, machine: Machine) {
        self.node(name).machine = Some(machine);
        self.open(name);
    }

    /// Commits records of four bytes that differ, and lets every node hear and store that.
    pub(super) fn commit_many(&mut self, leader: &Leader, count: usize) {
        for _ in 0..count {
            let record = format!("{:03} ", leader.rep().wal_end().get() / 4 % 1000);
            assert_eq!(self.commit(leader, record.as_bytes()), Poll::Ready(Ok(())));
        }
        self.pass(TIMEOUT / 5);
    }

    pub(super) fn machine(&mut self, name: &str) -> &mut Machine {
        self.node(name).machine.as_mut().unwrap()
    }

    /// Whether the node's state machine has just what [`commit_many`](Self::commit_many) gave `leader`.
    pub(super) fn has_applied_all(&mut self, name: &str, leader: &Leader) -> bool {
        let all =
            (0..leader.rep().wal_end().get() / 4).map(|number| format!("{:03} ", number % 1000));
        self.engine(name).is_machine_ready()
            && self.machine(name).applied == String::from_iter(all).as_bytes()
    }

    pub(super) fn node(&mut self, name: &str) -> &mut Node {
        self.nodes.entry(name.into()).or_default()
    }

    pub(super) fn engine(&mut self, name: &str) -> &mut Engine {
        self.node(name).engine.as_mut().unwrap()
    }

    pub(super) fn state(&mut self, name: &str) -> NodeState {
        NodeState::decode(self.node(name).state.as_ref().unwrap()).unwrap()
    }

    pub(super) fn record(&self) -> ClusterRecord {
        ClusterRecord::decode(&self.record).unwrap()
    }

    pub(super) fn change_record(
        &mut self,
        change: impl FnOnce(&mut ClusterRecord) -> Result<(), RecordError>,
    ) {
        self.record = self.record().changed(change).unwrap().encode().unwrap();
    }

    /// Whether one of these nodes comes to commit within `time`.
    pub(super) fn commits_within(&mut self, time: Duration, names: &[&str]) -> bool {
        let end = self.now + time;
        while self.now <= end && !names.iter().any(|name| self.can_commit(name)) {
            self.pass(SILENCE / 10);
        }
        self.now <= end
    }

    /// What the node has done since this was last asked, of all that begins with one of `kinds`.
    pub(super) fn trace(&mut self, name: &str, kinds: &[&str]) -> Vec<String> {
        let is_wanted = |step: &String| kinds.iter().any(|kind| step.starts_with(kind));
        self.node(name).trace.drain(..).filter(is_wanted).collect()
    }

    /// Why the node last stopped following, without the peer's name.
    pub(super) fn unfollowed(&mut self, name: &str) -> Option<Error> {
        let why = self.node(name).unfollowed.pop()?;
        Some(if let Error::Peer { error, .. } = why { *error } else { why })
    }

    /// A machine called "b2" runs a node called "b", and nobody dials it.
    pub(super) fn open(&mut self, name: &str) {
        self.crash(name);
        let (own_name, config, now) = (name.trim_end_matches('2'), self.config.clone(), self.now);
        let engine = match &mut self.node(name).machine {
            Some(machine) => {
                Engine::with_machine(own_name, machine.restart(), config, now).unwrap()
            }
            None => Engine::new(own_name, config, now).unwrap(),
        };
        (self.node(name).engine, self.node(name).stopped) = (Some(engine), None);
        self.settle();
    }

    pub(super) fn crash(&mut self, name: &str) {
        let node = self.node(name);
        (node.engine, node.following, node.held, node.finished, node.passed) = Default::default();
        for end in self.ends.iter_mut().filter(|end| end.node == name) {
            (end.link, end.is_closed) = (None, true);
        }
    }

    pub(super) fn wipe(&mut self, name: &str) {
        let node = self.node(name);
        (node.log, node.log_start, node.damaged, node.state) = Default::default();
        node.machine.iter_mut().for_each(|machine| *machine = Machine::default());
        self.open(name);
    }

    /// The outcome of a request, once all that can happen without time passing has.
    pub(super) fn outcome(&mut self, name: &str, request: Request) -> Option<Outcome> {
        self.settle();
        self.node(name).finished.remove(&request)
    }

    pub(super) fn take_over(&mut self, name: &str) -> Result<Leader, Error> {
        let request = self.engine(name).take_over();
        for _ in 0..1000 {
            match self.outcome(name, request) {
                Some(outcome) => return outcome.map(Option::unwrap),
                None => self.pass(TICK),
            }
        }
        panic!("the take-over does not end");
    }

    pub(super) fn commit(
        &mut self,
        leader: &Leader,
        record: &[u8],
    ) -> Poll<Result<(), Unconfirmed>> {
        self.drive(leader.commit(record)).map_ok(drop)
    }

    pub(super) fn set_policy(&mut self, leader: &Leader, policy: &str) -> Poll<Result<(), Error>> {
        self.drive(leader.set_policy(policy.parse().unwrap())).map_ok(drop)
    }

    pub(super) fn drive<T>(&mut self, future: impl Future<Output = T>) -> Poll<T> {
        let mut future = pin!(future);
        let outcome = poll_once(future.as_mut());
        self.settle();
        if outcome.is_ready() { outcome } else { poll_once(future) }
    }

    /// From now on the test answers in this node's place. Returns the next call that is made to it.
    pub(super) fn play(&mut self, name: &str) -> Peer {
        self.crash(name);
        self.node(name).is_played = true;
        self.pass(2 * TICK);
        Peer(self.ends.iter().position(|end| end.node == name && !end.is_closed).unwrap())
    }

    /// Dials the node, and says `message`.
    pub(super) fn call(&mut self, name: &str, message: &Message<'_>) -> Peer {
        let peer = self.connect(End::default(), name);
        self.say(peer, message);
        peer
    }

    pub(super) fn say(&mut self, peer: Peer, message: &Message<'_>) {
        message.encode(Version::LATEST, &mut self.ends[peer.0 ^ 1].inbox);
        self.settle();
    }

    pub(super) fn heard(&mut self, peer: Peer) -> Vec<Message<'static>> {
        self.settle();
        messages(std::mem::take(&mut self.ends[peer.0].inbox).leak())
    }

    /// The reason with which the node has hung up, if it has.
    pub(super) fn refusal(&mut self, peer: Peer) -> Option<String> {
        let Some(Message::Refused(refused)) = self.heard(peer).pop() else { return None };
        Some(refused.reason)
    }

    pub(super) fn hello(&mut self, name: &str) -> Box<Hello> {
        self.engine(name).local.as_ref().unwrap().hello()
    }

    /// Raises the record's term as `candidate` would, and gives its fence.
    pub(super) fn fence(&mut self, candidate: &str) -> Box<Fence> {
        self.change_record(|record| record.raise_term_beyond(Term::FIRST));
        let (record, candidate) = (self.record(), Some(candidate.to_owned()));
        let (term, identity, seen) = (record.term(), record.identity, record.stamp());
        Box::new(Fence { cluster: "test".into(), term, identity, seen, candidate })
    }

    /// Lets time pass. Meanwhile each node follows the primary, as a host would have it.
    pub(super) fn pass(&mut self, time: Duration) {
        for _ in 0..time.as_millis() / TICK.as_millis() {
            for node in self.nodes.values_mut() {
                if let (Some(engine), None) = (&mut node.engine, node.following) {
                    node.following =
                        Some(if self.is_automatic { engine.run() } else { engine.follow() });
                }
            }
            self.settle();
            self.now += TICK;
        }
        self.settle();
    }

    /// Ends every hang and failure of the node.
    pub(super) fn heal(&mut self, name: &str) {
        let node = self.node(name);
        (node.hangs, node.fails, node.is_cut_off) = Default::default();
        self.settle();
    }

    pub(super) fn settle(&mut self) {
        let names = Vec::from_iter(self.nodes.keys().cloned());
        while names.iter().filter(|name| self.run(name)).count() > 0 {}
    }

    /// Returns whether the node has done anything.
    fn run(&mut self, name: &str) -> bool {
        let (now, mut actions) = (self.now, 0);
        while self.node(name).engine.is_some() {
            assert!(actions < 100_000, "{name} never sleeps");
            self.answer_calls(name);
            self.deliver(name);
            match self.engine(name).poll(now, Waker::noop()) {
                Action::Sleep(_) => break,
                action => self.carry_out(name, action),
            }
            actions += 1;
        }
        actions > 0
    }

    fn is_cut(&self, from: &str, to: &str) -> bool {
        self.cuts.contains(&(from, to))
    }

    fn deliver(&mut self, name: &str) {
        for index in 0..self.ends.len() {
            let other = &self.ends[index ^ 1];
            let is_cut_off = |name: &str| self.nodes.get(name).is_some_and(|node| node.is_cut_off);
            let is_cut =
                is_cut_off(name) || is_cut_off(&other.node) || self.is_cut(&other.node, name);
            let (is_open, has_ended) = (!is_cut, other.is_closed);
            let end = &mut self.ends[index];
            let has_news = end.node == name
                && is_open
                && end.wants_input
                && (has_ended || !end.inbox.is_empty());
            if let Some(link) = end.link.filter(|_| has_news) {
                end.wants_input = false;
                let (bytes, now) = (std::mem::take(&mut end.inbox), self.now);
                self.engine(name).handle(Event::Received(link, &bytes), now);
            }
        }
    }

    fn answer_calls(&mut self, name: &str) {
        let node = self.nodes.get_mut(name).unwrap();
        for (call, task) in std::mem::take(&mut node.held) {
            let is_among =
                |kinds: &[&str]| kinds.iter().any(|kind| describe(&task).starts_with(kind));
            let answer = if is_among(node.hangs) {
                node.held.push((call, task));
                continue;
            } else if is_among(node.fails) {
                Err(io::Error::other("on purpose"))
            } else {
                node.perform(task, &mut self.record)
            };
            node.engine.as_mut().unwrap().handle(Event::Answered(call, answer), self.now);
        }
    }

    fn carry_out(&mut self, name: &str, action: Action) {
        let (now, node) = (self.now, self.nodes.get_mut(name).unwrap());
        let end_of =
            |link| self.ends.iter().position(|end| end.node == name && end.link == Some(link));
        match action {
            Action::Call(call, task) => {
                node.trace.push(describe(&task));
                node.held.push((call, task));
            }
            Action::Abandon(call) => {
                let task = node.held.iter().find(|(held, _)| *held == call).map(|(_, task)| task);
                assert!(!matches!(task, Some(Task::Append(..) | Task::Truncate(_))));
                assert!(!matches!(
                    task,
                    Some(Task::Machine(MachineTask::Trim(_) | MachineTask::Restart(_)))
                ));
                node.held.retain(|(held, _)| *held != call);
            }
            Action::Dial { link, node: peer, .. } => {
                node.trace.push(format!("dial {peer}"));
                if node.is_cut_off
                    || self.node(&peer).is_cut_off
                    || self.is_cut(name, &peer)
                    || self.is_cut(&peer, name)
                {
                    return;
                }
                let event = if self.node(&peer).engine.is_some() || self.node(&peer).is_played {
                    self.connect(
                        End { node: name.into(), link: Some(link), ..End::default() },
                        &peer,
                    );
                    Event::Connected(link)
                } else {
                    Event::Broken(link, ErrorKind::ConnectionRefused.into())
                };
                self.engine(name).handle(event, now);
            }
            Action::Receive(link) => {
                end_of(link).into_iter().for_each(|end| self.ends[end].wants_input = true)
            }
            Action::Send(link, ref bytes) | Action::Close(link, ref bytes) => {
                let Some(end) = end_of(link) else { return };
                node.trace.extend(messages(bytes).iter().map(describe_message));
                self.ends[end ^ 1].inbox.extend(&**bytes);
                if matches!(action, Action::Close(..)) {
                    (self.ends[end].link, self.ends[end].is_closed) = (None, true);
                }
                self.engine(name).handle(Event::Sent(link), now);
            }
            Action::Finished(request, outcome) if node.following == Some(request) => {
                node.following = None;
                node.unfollowed.extend(outcome.err());
            }
            Action::Finished(request, outcome) => drop(node.finished.insert(request, outcome)),
            Action::Stopped(why) => (node.engine, node.stopped) = (None, Some(why)),
            Action::Readable(request, position) => drop(node.passed.insert(request, position)),
            Action::Opened | Action::Yield | Action::Sleep(_) => {}
        }
    }

    fn connect(&mut self, caller: End, name: &str) -> Peer {
        let now = self.now;
        let link = self.node(name).engine.as_mut().map(|engine| engine.serve(None, now).1);
        self.ends.extend([caller, End { node: name.into(), link, ..End::default() }]);
        Peer(self.ends.len() - 2)
    }
}

impl Node {
    fn end_of_records(&self, end: usize) -> Lsn {
        let end = self.log[..end].iter().rposition(|&byte| byte == b' ').map_or(0, |last| last + 1);
        Lsn::new(end as u64).max(self.log_start.min(Lsn::new(self.log.len() as u64)))
    }

    fn check_intact(&self, range: std::ops::Range<usize>) -> io::Result<()> {
        let damaged =
            self.damaged.filter(|it| range.contains(it) && *it as u64 >= self.log_start.get());
        damaged
            .map_or(Ok(()), |at| Err(Damage::new(self.end_of_records(at), "a flipped bit").into()))
    }

    fn perform(&mut self, task: Task, record: &mut Vec<u8>) -> io::Result<Answer> {
        match task {
            Task::FindStart => return Ok(Answer::Position(self.log_start)),
            Task::FindEnd(known) => {
                self.check_intact(
                    known.get() as usize..if self.is_damage_latent { 0 } else { usize::MAX },
                )?;
                return Ok(Answer::Position(self.end_of_records(self.log.len())));
            }
            Task::Append(start, data) => {
                assert_eq!(start.get(), self.log.len() as u64);
                self.log.extend(&*data);
            }
            Task::Truncate(end) => {
                self.check_intact(end.get().saturating_sub(1) as usize..end.get() as usize)?;
                drop(self.log.split_off(end.get() as usize));
                self.damaged.take_if(|at| *at >= self.log.len());
            }
            Task::Sync => {}
            Task::Mend(..) if !self.can_mend => return Err(ErrorKind::Unsupported.into()),
            Task::Mend(start, data) => {
                let range = start.get() as usize..start.get() as usize + data.len();
                assert_eq!(self.log[range.clone()], *data);
                self.damaged.take_if(|at| range.contains(at));
            }
            Task::Read(start, length) => {
                assert!(start >= self.log_start);
                let range = start.get() as usize..start.get() as usize + length;
                return self
                    .check_intact(range.clone())
                    .map(|()| Answer::Bytes(self.log[range].into()));
            }
            Task::Load(Stored::State) => return Ok(Answer::Value(self.state.clone())),
            Task::Load(Stored::Record) => return Ok(Answer::Value(Some(record.clone()))),
            Task::Swap { stored: Stored::State, old, new } => {
                return Ok(Answer::Swapped(
                    (self.state == old).then(|| self.state = Some(new)).is_some(),
                ));
            }
            Task::Swap { old, new, .. } => {
                return Ok(Answer::Swapped(
                    (Some(&*record) == old.as_ref()).then(|| *record = new).is_some(),
                ));
            }
            Task::Machine(MachineTask::Trim(position)) => {
                self.log_start = self.end_of_records(position.get() as usize);
            }
            Task::Machine(MachineTask::Restart(start)) => {
                (self.log, self.log_start, self.damaged) =
                    (vec![b'?'; start.get() as usize], start, None);
            }
            Task::Machine(task) => return self.machine.as_mut().unwrap().perform(task),
        }
        Ok(Answer::Done)
    }
}
