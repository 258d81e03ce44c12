//! A host of the state machines, with a disk in memory and no network.

use std::task::{Context, Poll, Waker};
use std::time::Instant;

use syncrep::failover::{
    Choice, ClusterRecord, Failover, History, NodeState, Publishes, Report, Term,
};
use syncrep::primary::{Mandate, Primary};
use syncrep::protocol::{Hello, Message};
use syncrep::receiver::{self, Disconnect, Received, Receiver, Step, Task};
use syncrep::sender::{self, Output, Sender, SenderMessage};
use syncrep::{Lsn, SyncRep};

use crate::memory::MemoryStore;
use crate::support::policy;

/// For a future that never has to wait.
pub fn at_once<T>(future: impl Future<Output = T>) -> T {
    match std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => value,
        Poll::Pending => panic!("it has to wait"),
    }
}

pub fn history(terms: &[(u64, u64)]) -> History {
    let begin = |history: History, &(term, start): &(u64, u64)| {
        history.begin(Term::new(term), start.into()).unwrap()
    };
    terms.iter().fold(History::default(), begin)
}

/// Whole records.
pub fn wal(start: u64, data: &[u8]) -> Message<'_> {
    wal_until(start + data.len() as u64, start, data)
}

pub fn wal_until(wal_end: u64, start: u64, data: &[u8]) -> Message<'_> {
    Message::Sender(SenderMessage::Wal {
        start: start.into(),
        wal_end: wal_end.into(),
        time: Default::default(),
        data,
    })
}

pub fn new_store(text: &str) -> MemoryStore {
    let store = MemoryStore::default();
    at_once(ClusterRecord::create(&store, "test", policy(text))).unwrap();
    store
}

pub fn record_in(store: &MemoryStore) -> ClusterRecord {
    at_once(ClusterRecord::load(store)).unwrap()
}

pub struct Machine {
    pub receiver: Receiver,
    pub log: Vec<u8>,
    pub now: Instant,
    /// All that it has been told to do, since this was last taken.
    pub tasks: Vec<Task>,
    pub sent: Vec<Message<'static>>,
    pub disconnect: Option<Disconnect>,
    mandate: Option<Mandate>,
}

impl Machine {
    pub fn new(name: &str, store: &MemoryStore) -> Self {
        Self::open(NodeState::new(name, &record_in(store)).unwrap(), b"")
    }

    pub fn open(state: NodeState, log: &[u8]) -> Self {
        let receiver =
            Receiver::new(state, Lsn::new(log.len() as u64), receiver::Config::default());
        let (log, now, tasks, sent) = (log.to_vec(), Instant::now(), Vec::new(), Vec::new());
        let mut this = Self { receiver, log, now, tasks, sent, disconnect: None, mandate: None };
        this.work();
        this.tasks.clear();
        this
    }

    /// Returns the deadline.
    pub fn work(&mut self) -> Option<Instant> {
        loop {
            match self.receiver.poll(self.now, Output::Ready) {
                Step::Durably(task) => {
                    if let Task::Truncate(end) = task {
                        self.log.truncate(end.get() as usize);
                    }
                    self.tasks.push(task);
                    self.receiver.done();
                }
                Step::Send(message) => self.sent.push(message),
                Step::Lead(mandate) => self.mandate = Some(mandate),
                Step::Disconnect(why) => self.disconnect = Some(why),
                Step::Sleep(deadline) => return deadline,
            }
        }
    }

    pub fn receive(&mut self, message: Message<'_>) -> Result<(), Disconnect> {
        if let Received::Wal { start, data } = self.receiver.receive(message, self.now)? {
            assert_eq!(start.get(), self.log.len() as u64);
            self.log.extend(data);
        }
        Ok(())
    }

    pub fn report_to(&mut self, failover: &Failover) -> Report {
        self.receiver.fence(&failover.fence()).unwrap();
        self.work();
        self.receiver.report().unwrap()
    }

    pub fn hello(&mut self) -> Hello {
        self.receiver.connect(self.now).unwrap();
        self.greeting()
    }

    pub fn greeting(&mut self) -> Hello {
        self.work();
        match self.sent.pop() {
            Some(Message::Hello(hello) | Message::Fetch(hello)) => hello,
            other => panic!("{other:?}"),
        }
    }

    pub fn mandate(&mut self, choice: &Choice, store: &MemoryStore) -> Mandate {
        let policy = record_in(store).policy().clone();
        self.receiver.lead(choice, Lsn::new(self.log.len() as u64), policy, 8).unwrap();
        self.work();
        self.mandate.take().unwrap()
    }

    /// This node must have the best log of those that are fenced.
    pub fn take_over(
        &mut self,
        others: &mut [&mut Self],
        store: &MemoryStore,
        publishes: Publishes,
    ) -> Primary<MemoryStore> {
        let choice = self.choose(others, store);
        at_once(Primary::take_office(self.mandate(&choice, store), store.clone(), publishes))
            .unwrap()
    }

    pub fn choose(&mut self, others: &mut [&mut Self], store: &MemoryStore) -> Choice {
        let mut failover = at_once(Failover::begin(store)).unwrap();
        let reports: Vec<_> = others.iter_mut().map(|other| other.report_to(&failover)).collect();
        for report in reports.into_iter().chain([self.report_to(&failover)]) {
            assert!(failover.add(report));
        }
        failover.decide(|name| name == self.receiver.state().name()).unwrap()
    }

    pub fn write(&mut self, rep: &SyncRep, data: &[u8]) {
        self.log.extend(data);
        rep.advance_wal_end(Lsn::new(self.log.len() as u64));
    }

    /// Connects, and takes all of `log`. The sender has been given every reply.
    pub fn catch_up(&mut self, primary: &Primary<MemoryStore>, log: &[u8]) -> Sender {
        let welcomed = primary.office().welcome(&self.hello(), sender::Config::default(), self.now);
        let (mut sender, welcome) = welcomed.unwrap();
        self.receive(Message::Welcome(welcome)).unwrap();
        loop {
            self.work();
            for message in self.sent.drain(..) {
                let Message::Standby(reply) = message else { panic!("{message:?}") };
                sender.receive(reply, self.now).unwrap();
            }
            let sender::Step::Send(range) = sender.poll(self.now, Output::Ready, Waker::noop())
            else {
                return sender;
            };
            self.receive(wal(range.start.get(), &log[range.start.get() as usize..])).unwrap();
            sender.sent(range.end);
        }
    }
}

/// `a` leads term 2 and has written "one ", which the others all have.
pub fn cluster<const N: usize>(
    text: &str,
    publishes: Publishes,
) -> (MemoryStore, Primary<MemoryStore>, [Machine; N]) {
    let store = new_store(text);
    let mut machines =
        std::array::from_fn(|index| Machine::new(["a", "b", "c", "d", "e", "pg-1"][index], &store));
    let (a, others) = machines.split_first_mut().unwrap();
    let mut primary = a.take_over(&mut others.iter_mut().collect::<Vec<_>>(), &store, publishes);
    a.write(primary.rep(), b"one ");
    let senders: Vec<_> = others.iter_mut().map(|other| other.catch_up(&primary, &a.log)).collect();
    at_once(primary.maintain()).unwrap();
    drop(senders);
    machines.iter_mut().for_each(|machine| machine.tasks.clear());
    (store, primary, machines)
}
