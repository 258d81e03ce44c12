//! Runs the engines of a small cluster on one modelled thread.

use std::collections::BTreeMap;
use std::io;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use loom::thread;
use syncrep_modelled::driver::{Config, Leader};
use syncrep_modelled::engine::{Action, Answer, Engine, Event, Link, Stored, Task};
use syncrep_modelled::failover::{ClusterRecord, Store};

use crate::explore::Bound;

const NAMES: [&str; 2] = ["a", "b"];

/// Unoptimised, an engine does not fit on the stack that loom gives its first thread.
pub fn explore(case: &str, bound: Bound, model: impl Fn() + Copy + Send + Sync + 'static) {
    crate::explore::explore(case, bound, move || {
        thread::Builder::new().stack_size(1 << 15).spawn(model).unwrap().join().unwrap();
    });
}

/// Unlike loom's own, it never wakes for no reason, which could hide a lost wake-up.
#[derive(Default)]
struct Signal(loom::sync::Mutex<bool>, loom::sync::Condvar);

impl Signal {
    fn wait(&self) {
        let mut is_set = self.0.lock().unwrap();
        while !std::mem::take(&mut *is_set) {
            is_set = self.1.wait(is_set).unwrap();
        }
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let (mut future, signal) = (pin!(future), Arc::new(Signal::default()));
    let waker = Waker::from(Arc::clone(&signal));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => signal.wait(),
        }
    }
}

#[derive(Default)]
struct Value(Mutex<Option<Vec<u8>>>);

impl Store for Value {
    async fn load(&self) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.lock().unwrap().clone())
    }

    async fn compare_and_swap(&self, old: Option<&[u8]>, new: &[u8]) -> io::Result<bool> {
        let mut value = self.0.lock().unwrap();
        Ok((value.as_deref() == old).then(|| *value = Some(new.to_vec())).is_some())
    }
}

/// Its clock moves only for a batch that is being held, so no other timer makes up for a lost wake-up.
pub struct Host {
    pub nodes: Vec<Node>,
    pub now: Instant,
    signal: Arc<Signal>,
    record: Value,
    /// For each end of a link, the other.
    far_ends: BTreeMap<(usize, Link), (usize, Link)>,
}

pub struct Node {
    pub engine: Engine,
    pub log: Vec<u8>,
    /// How far it had confirmed its log when it was last dialled.
    pub confirmed_when_dialled: u64,
}

impl Host {
    /// The first node leads, and one record fills its queue.
    pub fn leading(nodes: usize) -> (Self, Leader) {
        let (now, record) = (Instant::now(), Value::default());
        let policy = format!("ANY 1 ({})", NAMES[..nodes].join(", ")).parse().unwrap();
        block_on(ClusterRecord::create(&record, "test", policy)).unwrap();
        let node = |name: &&str| {
            let config = Config::default().slots(1).queue_bytes(1);
            Node {
                engine: Engine::new(name, config, now).unwrap(),
                log: Vec::new(),
                confirmed_when_dialled: 0,
            }
        };
        let (nodes, far_ends) = (NAMES[..nodes].iter().map(node).collect(), BTreeMap::new());
        let mut host = Self { nodes, now, signal: Arc::default(), record, far_ends };
        host.run_until(|_| true);
        host.nodes[0].engine.take_over();
        host.run_until(|host| host.nodes[0].engine.leader().is_some());
        host.nodes[1..].iter_mut().for_each(|node| _ = node.engine.run());
        host.run_until(|_| true);
        let leader = host.nodes[0].engine.leader().unwrap().clone();
        (host, leader)
    }

    /// `is_done` is asked whenever all the engines sleep.
    pub fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        loop {
            let sleeps: Option<Vec<_>> =
                (0..self.nodes.len()).map(|node| self.step(node)).collect();
            match sleeps.map(|dues| dues.into_iter().flatten().min()) {
                None => {}
                Some(_) if is_done(self) => return,
                Some(Some(due)) if due < self.now + Duration::from_millis(1) => self.now = due,
                Some(_) => self.signal.wait(),
            }
        }
    }

    /// Carries out one action of a node. If that is to sleep, it returns until when.
    pub fn step(&mut self, node: usize) -> Option<Option<Instant>> {
        match self.nodes[node].engine.poll(self.now, &Waker::from(Arc::clone(&self.signal))) {
            Action::Call(call, task) => {
                let answer = self.perform(node, task);
                self.tell(node, Event::Answered(call, Ok(answer)));
            }
            Action::Dial { link, .. } => {
                let peer = &mut self.nodes[1 - node];
                peer.confirmed_when_dialled = peer.engine.confirmed().get();
                let far_end = (1 - node, peer.engine.serve(None, self.now).1);
                self.far_ends.extend([((node, link), far_end), (far_end, (node, link))]);
                self.tell(node, Event::Connected(link));
            }
            Action::Send(link, bytes) => {
                self.carry(node, link, &bytes);
                self.tell(node, Event::Sent(link));
            }
            Action::Close(link, bytes) => {
                self.carry(node, link, &bytes);
                self.carry(node, link, &[]);
            }
            Action::Sleep(due) => return Some(due),
            Action::Stopped(_) => return Some(None),
            _ => {}
        }
        None
    }

    fn tell(&mut self, node: usize, event: Event<'_>) {
        self.nodes[node].engine.handle(event, self.now);
    }

    fn carry(&mut self, node: usize, link: Link, bytes: &[u8]) {
        let (peer, link) = self.far_ends[&(node, link)];
        self.tell(peer, Event::Received(link, bytes));
    }

    fn perform(&mut self, node: usize, task: Task) -> Answer {
        let (log, mut record) = (&mut self.nodes[node].log, self.record.0.lock().unwrap());
        match task {
            Task::Load(Stored::Record) => return Answer::Value(record.clone()),
            Task::Load(Stored::State) => return Answer::Value(None),
            Task::Swap { stored: Stored::State, .. } => return Answer::Swapped(true),
            Task::Swap { old, new, .. } => {
                return Answer::Swapped((*record == old).then(|| *record = Some(new)).is_some());
            }
            Task::FindStart => return Answer::Position(0.into()),
            Task::FindEnd(_) => return Answer::Position((log.len() as u64).into()),
            Task::Append(_, data) => log.extend(&*data),
            Task::Truncate(end) => log.truncate(end.get() as usize),
            _ => {}
        }
        Answer::Done
    }
}
