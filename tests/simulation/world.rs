//! All that outlives a node's crash: the disks, the store, the oracle, and the seed's dice.

use std::fmt;
use std::future::poll_fn;
use std::hash::{DefaultHasher, Hash};
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use support::memory::MemoryStore;
use syncrep::driver::{ClusterStatus, Leader};
use syncrep::failover::{NodeState, Term};
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::counts::{Counts, Event};
use crate::deadlines::Office;
use crate::disk::{Call, Disk};
use crate::files::Files;
use crate::network::{Path, Stream};
use crate::oracle::Oracle;

pub const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];

#[derive(Clone)]
pub struct World(Arc<Mutex<State>>);

pub struct State {
    pub rng: Rng,
    pub odds: Odds,
    pub pace: Pace,
    pub stack: Stack,
    /// Whether the nodes run by themselves.
    pub is_automatic: bool,
    pub harm: Harm,
    pub machines: Vec<Machine>,
    pub record: MemoryStore,
    /// The record's term.
    pub term: Term,
    /// Swaps of the record that their callers have given up on, and that may still land.
    pub late_swaps: Vec<(Option<Vec<u8>>, Vec<u8>)>,
    /// Primaries that have just done something after which a failover would hurt most.
    pub to_depose: Vec<usize>,
    pub has_clients: bool,
    pub last_acknowledged_term: Term,
    pub offices: Vec<Office>,
    pub oracle: Oracle,
    pub counts: Counts,
    pub trace: DefaultHasher,
    start: Instant,
    is_printed: bool,
    /// All that wait for a fault to begin or to end.
    waiting: Vec<Waker>,
}

/// What each machine runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stack {
    /// A `Node`, on a log that is simulated as a whole.
    OwnLog,
    /// The rest are on the real `FileLog`.
    FileLog,
    ReplicaInMemory,
    ReplicaOnDisk,
}

/// Whose data is damaged or lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    /// Whole disks, one at a time.
    Disks,
    /// Damage can lie unnoticed for good. So only if it is all on one machine is a copy sure to be
    /// left.
    One(usize),
    /// The cluster may then refuse to go on, but must still lose nothing silently.
    All,
}

#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// Faults and clients come at multiples of this.
    pub tick: Duration,
    pub timeout: Duration,
    pub most_latency_millis: u64,
}

impl Pace {
    /// With the default timeout, a node that waits one out shows up as a stall. With a short one,
    /// many more of them expire.
    pub fn is_realistic(self) -> bool {
        self.timeout > Duration::from_secs(1)
    }
}

#[derive(Default)]
pub struct Machine {
    /// It uses one of these two.
    pub disk: Disk,
    pub files: Files,
    /// A [`Process`] is dead once this has moved on.
    pub crashes: u64,
    /// Whether the last crash left its peers' connections half open.
    pub has_lost_power: bool,
    /// While its node is open.
    pub orders: Option<mpsc::UnboundedSender<Order>>,
    pub leader: Option<Leader>,
    pub applied: u64,
    pub status: Option<ClusterStatus>,
    /// Its node is not open, or its host has let it down.
    pub process: Fault<bool>,
    pub hung_calls: Fault<&'static [Call]>,
    pub to_store: Fault<Path>,
    pub to_peers: [Fault<Path>; NAMES.len()],
}

impl Machine {
    pub fn is_leading(&self) -> bool {
        self.leader.as_ref().is_some_and(|leader| !leader.rep().is_closed())
    }
}

pub enum Order {
    Serve(usize, Stream),
    TakeOver,
    HandOver(usize),
    /// With its fallbacks.
    SetPolicy(Vec<String>),
    ChangeMembers,
    ShutDown,
}

/// The condition of one part, which is healthy at its default, and when it last was not.
#[derive(Default)]
pub struct Fault<T> {
    condition: T,
    last_seen: Option<Instant>,
}

impl<T: Copy + Default + PartialEq> Fault<T> {
    pub fn get(&self) -> T {
        self.condition
    }

    pub fn set(&mut self, condition: T) {
        if std::mem::replace(&mut self.condition, condition) != T::default() {
            self.strike();
        }
    }

    /// For a fault that is over at once.
    pub fn strike(&mut self) {
        self.last_seen = Some(Instant::now());
    }

    pub fn is_healthy_since(&self, since: Instant) -> bool {
        self.condition == T::default() && self.last_seen < Some(since)
    }
}

/// How likely each fault is. Each seed has its own, and leaves some out altogether, since a run with
/// every fault at once gets nowhere.
#[derive(Debug, Default)]
pub struct Odds {
    pub has_slow_links: bool,
    pub slow_disk: f64,
    pub failing_disk: f64,
    pub crash_at_a_write: f64,
    pub crash_after_an_answer: f64,
    pub failing_store: f64,
    pub dropped_future: f64,
    pub backlog_of_clients: f64,
    pub stale_address: f64,
    pub strike_on_taking_office: f64,
    pub strike_on_first_confirmation: f64,
    pub strike_on_new_policy: f64,
    /// Of a crash. It happens only while every node is whole.
    pub lost_disk: f64,
}

impl Odds {
    pub fn random(rng: &mut Rng) -> Self {
        let has_slow_links = rng.bool();
        let mut odds = |choices: [f64; 4]| rng.choice(choices).unwrap();
        Self {
            has_slow_links,
            slow_disk: odds([0.0, 0.1, 0.5, 0.9]),
            failing_disk: odds([0.0, 0.0, 0.002, 0.02]),
            crash_at_a_write: odds([0.0, 0.0, 0.005, 0.03]),
            crash_after_an_answer: odds([0.0, 0.0, 0.05, 0.4]),
            failing_store: odds([0.0, 0.0, 0.02, 0.2]),
            dropped_future: odds([0.0, 0.0, 0.05, 0.3]),
            backlog_of_clients: odds([0.0, 0.1, 0.5, 1.0]),
            stale_address: odds([0.0, 0.3, 0.9, 0.9]),
            strike_on_taking_office: odds([0.0, 0.2, 0.5, 0.5]),
            strike_on_first_confirmation: odds([0.0, 0.2, 0.5, 0.9]),
            strike_on_new_policy: odds([0.0, 0.0, 0.3, 0.7]),
            lost_disk: odds([0.0, 0.0, 0.0, 0.5]),
        }
    }

    pub fn of_a_duel() -> Self {
        Self {
            has_slow_links: true,
            backlog_of_clients: 1.0,
            strike_on_taking_office: 0.6,
            strike_on_first_confirmation: 1.0,
            ..Self::default()
        }
    }
}

impl World {
    pub fn new(
        rng: Rng,
        nodes: usize,
        odds: Odds,
        pace: Pace,
        stack: Stack,
        is_printed: bool,
    ) -> Self {
        Self(Arc::new(Mutex::new(State {
            rng,
            odds,
            pace,
            stack,
            is_automatic: false,
            harm: Harm::Disks,
            machines: (0..nodes).map(|_| Machine::default()).collect(),
            record: MemoryStore::default(),
            term: Term::FIRST,
            late_swaps: Vec::new(),
            to_depose: Vec::new(),
            has_clients: true,
            last_acknowledged_term: Term::FIRST,
            offices: Vec::new(),
            oracle: Oracle::default(),
            counts: Counts::default(),
            trace: DefaultHasher::new(),
            start: Instant::now(),
            is_printed,
            waiting: Vec::new(),
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn chance(&self, odds: impl FnOnce(&Odds) -> f64) -> bool {
        self.lock().chance(odds)
    }

    pub fn count(&self, event: Event) {
        self.lock().counts.count(event);
    }

    pub async fn sleep_millis(&self, millis: RangeInclusive<u64>) {
        let millis = self.lock().rng.u64(millis);
        if millis > 0 {
            tokio::time::sleep(Duration::from_millis(millis)).await;
        }
    }

    pub async fn sleep_ticks(&self, ticks: RangeInclusive<u64>) {
        let tick = self.lock().pace.tick.as_millis() as u64;
        self.sleep_millis(ticks.start() * tick..=ticks.end() * tick).await;
    }

    /// `holds` is looked at again whenever [something has changed](State::wake_all).
    pub async fn until(&self, holds: impl Fn(&State) -> bool) {
        poll_fn(|cx| {
            let mut state = self.lock();
            if holds(&state) { Poll::Ready(()) } else { state.wait(cx.waker()) }
        })
        .await;
    }
}

impl State {
    pub fn chance(&mut self, odds: impl FnOnce(&Odds) -> f64) -> bool {
        self.rng.f64() < odds(&self.odds)
    }

    pub fn note(&mut self, event: fmt::Arguments<'_>) {
        let line = format!("{:>6} ms  {event}", self.start.elapsed().as_millis());
        line.hash(&mut self.trace);
        if self.is_printed {
            println!("{line}");
        }
    }

    pub fn require(&mut self, holds: bool, failure: fmt::Arguments<'_>) {
        if !holds {
            self.oracle.violation.get_or_insert(failure.to_string());
        }
    }

    pub fn wait<T>(&mut self, waker: &Waker) -> Poll<T> {
        if !self.waiting.iter().any(|other| other.will_wake(waker)) {
            self.waiting.push(waker.clone());
        }
        Poll::Pending
    }

    pub fn wake_all(&mut self) {
        self.waiting.drain(..).for_each(Waker::wake);
    }

    pub fn order(&mut self, node: usize, order: Order) {
        if let Some(orders) = &self.machines[node].orders {
            let _ = orders.send(order);
        }
    }

    pub fn may_harm(&self, node: usize) -> bool {
        let is_whole = |machine: &Machine| {
            let state = machine.disk.state.value();
            (machine.files.is_whole && !machine.files.has_lost_ledger)
                || state.as_ref().is_some_and(|it| !NodeState::decode(it).unwrap().is_rebuilding())
        };
        let are_others_whole =
            (0..).zip(&self.machines).all(|(other, it)| other == node || is_whole(it));
        match self.harm {
            Harm::Disks => are_others_whole && is_whole(&self.machines[node]),
            Harm::One(victim) => are_others_whole && node == victim,
            Harm::All => true,
        }
    }

    /// From now on, nothing that the machine's process does has any effect.
    pub fn crash(&mut self, node: usize) {
        let loses_disk = self.chance(|odds| odds.lost_disk) && self.may_harm(node);
        let machine = &mut self.machines[node];
        (machine.orders, machine.leader, machine.applied) = (None, None, 0);
        (machine.crashes, machine.has_lost_power) = (machine.crashes + 1, self.rng.u8(..4) > 0);
        machine.process.set(true);
        self.counts.count(Event::Crashes);
        if self.stack != Stack::OwnLog {
            machine.files.crash(machine.has_lost_power.then_some(&mut self.rng));
        }
        let how = if loses_disk {
            machine.disk = Disk::default();
            // A ledger's own disk may be lost alone, or outlive the log's.
            match if self.stack == Stack::ReplicaOnDisk { self.rng.u8(..3) } else { 0 } {
                0 => machine.files = Files::default(),
                1 => {
                    (machine.files.flushed, machine.files.has_lost_ledger) =
                        (Default::default(), true)
                }
                _ => machine.files.wipe_log(),
            }
            self.counts.count(Event::DisksLost);
            "loses its disk"
        } else if machine.has_lost_power {
            if machine.disk.lose_power(&mut self.rng) {
                self.counts.count(Event::CrashesThatLostBytes);
            }
            "loses power"
        } else {
            "is killed"
        };
        self.note(format_args!("{}: {how}", NAMES[node]));
        self.wake_all();
    }
}

/// One run of a node's program, from a boot to a crash.
#[derive(Clone)]
pub struct Process {
    pub world: World,
    pub node: usize,
    crashes: u64,
}

impl Process {
    pub fn boot(world: &World, node: usize) -> Self {
        Self { world: world.clone(), node, crashes: world.lock().machines[node].crashes }
    }

    pub fn is_alive(&self, state: &State) -> bool {
        state.machines[self.node].crashes == self.crashes
    }

    /// The world, unless the process is dead.
    pub fn lock(&self) -> std::io::Result<MutexGuard<'_, State>> {
        Some(self.world.lock())
            .filter(|state| self.is_alive(state))
            .ok_or(std::io::ErrorKind::BrokenPipe.into())
    }

    pub fn note(&self, event: fmt::Arguments<'_>) {
        if let Ok(mut state) = self.lock() {
            state.note(format_args!("{}: {event}", NAMES[self.node]));
        }
    }

    pub fn maybe_crash(&self, odds: impl FnOnce(&Odds) -> f64) {
        if let Ok(mut state) = self.lock() {
            if state.chance(odds) {
                state.crash(self.node);
            }
        }
    }

    pub fn maybe_be_deposed(&self, odds: impl FnOnce(&Odds) -> f64) {
        if self.world.chance(odds) {
            self.world.lock().to_depose.push(self.node);
        }
    }
}
