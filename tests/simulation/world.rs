//! All that outlives a node's crash: the disks, the store, the oracle, and the seed's dice.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{DefaultHasher, Hash};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use fastrand::Rng;
use tokio::sync::mpsc;

use crate::disk::Disk;
use crate::oracle::Oracle;

pub const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];

#[derive(Clone)]
pub struct World(Arc<Mutex<State>>);

pub struct State {
    pub rng: Rng,
    pub odds: Odds,
    pub machines: Vec<Machine>,
    pub record: Option<Vec<u8>>,
    /// Swaps of the record that their callers have given up on, and that may still land.
    pub late_swaps: Vec<(Option<Vec<u8>>, Vec<u8>)>,
    /// Nodes that have just done something after which a fault would hurt most.
    pub struck: Vec<(usize, Strike)>,
    pub has_clients: bool,
    pub oracle: Oracle,
    pub counts: Counts,
    pub trace: DefaultHasher,
    pub now: Duration,
    pub is_printed: bool,
}

#[derive(Default)]
pub struct Machine {
    pub disk: Disk,
    pub is_cut_off_from_store: bool,
    /// While its process runs.
    pub orders: Option<mpsc::UnboundedSender<Order>>,
    pub is_leading: bool,
    pub applied: u64,
}

pub enum Order {
    TakeOver,
    SetPolicy(String),
}

#[derive(Clone, Copy, Debug)]
pub enum Strike {
    Crash,
    /// Cut it off, leave it running, and fail over.
    Depose,
}

/// How likely each fault is. Each seed has its own, and leaves some out altogether, since a run with
/// every fault at once gets nowhere.
#[derive(Debug, Default)]
pub struct Odds {
    pub has_slow_links: bool,
    pub slow_disk: f64,
    pub crash_at_a_write: f64,
    pub crash_after_an_answer: f64,
    pub failing_store: f64,
    pub backlog_of_clients: f64,
    pub stale_address: f64,
    pub strike_on_taking_office: f64,
    pub strike_on_first_confirmation: f64,
    pub strike_on_new_policy: f64,
}

impl Odds {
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
    pub fn new(mut rng: Rng, is_printed: bool) -> Self {
        let nodes = rng.choice([3, 4, 4, 5]).unwrap();
        let has_slow_links = rng.bool();
        let mut odds = |choices: [f64; 4]| rng.choice(choices).unwrap();
        let odds = Odds {
            has_slow_links,
            slow_disk: odds([0.0, 0.1, 0.5, 0.9]),
            crash_at_a_write: odds([0.0, 0.0, 0.02, 0.1]),
            crash_after_an_answer: odds([0.0, 0.0, 0.05, 0.4]),
            failing_store: odds([0.0, 0.0, 0.02, 0.2]),
            backlog_of_clients: odds([0.0, 0.1, 0.5, 1.0]),
            stale_address: odds([0.0, 0.3, 0.9, 0.9]),
            strike_on_taking_office: odds([0.0, 0.2, 0.5, 0.5]),
            strike_on_first_confirmation: odds([0.0, 0.2, 0.5, 0.9]),
            strike_on_new_policy: odds([0.0, 0.0, 0.3, 0.7]),
        };
        Self(Arc::new(Mutex::new(State {
            rng,
            odds,
            machines: (0..nodes).map(|_| Machine::default()).collect(),
            record: None,
            late_swaps: Vec::new(),
            struck: Vec::new(),
            has_clients: true,
            oracle: Oracle::default(),
            counts: Counts::default(),
            trace: DefaultHasher::new(),
            now: Duration::ZERO,
            is_printed,
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn chance(&self, odds: impl FnOnce(&Odds) -> f64) -> bool {
        let state = &mut *self.lock();
        state.rng.f64() < odds(&state.odds)
    }

    pub async fn sleep(&self, millis: std::ops::RangeInclusive<u64>) {
        let millis = self.lock().rng.u64(millis);
        if millis > 0 {
            tokio::time::sleep(Duration::from_millis(millis)).await;
        }
    }

    pub fn maybe_depose(&self, node: usize, odds: impl FnOnce(&Odds) -> f64) {
        if self.chance(odds) {
            self.lock().struck.push((node, Strike::Depose));
        }
    }

    pub fn note(&self, node: usize, event: fmt::Arguments<'_>) {
        self.lock().note(format_args!("{}: {event}", NAMES[node]));
    }
}

impl State {
    pub fn note(&mut self, event: fmt::Arguments<'_>) {
        let line = format!("{:>6} ms  {event}", self.now.as_millis());
        line.hash(&mut self.trace);
        if self.is_printed {
            println!("{line}");
        }
    }

    pub fn order(&mut self, node: usize, order: Order) {
        if let Some(orders) = &self.machines[node].orders {
            let _ = orders.send(order);
        }
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub enum Event {
    Failovers,
    FailoversThatFetched,
    FailoversRefused,
    FailoversThatFailedOtherwise,
    Acknowledgements,
    AcknowledgementsByDeposedPrimaries,
    PolicyChanges,
    TailsTruncated,
    Crashes,
    CrashesThatLostBytes,
    DisksLost,
}

#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Counts(BTreeMap<Event, u64>);

impl Counts {
    pub fn count(&mut self, event: Event) {
        *self.0.entry(event).or_default() += 1;
    }

    pub fn get(&self, event: Event) -> u64 {
        self.0.get(&event).copied().unwrap_or(0)
    }

    pub fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|(&event, count)| *self.0.entry(event).or_default() += count);
    }

    /// A simulation in which nothing happens would lose nothing either.
    pub fn assert_everything_happened(&self) {
        assert_eq!(self.0.len(), Event::DisksLost as usize + 1, "{self}");
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(event, count)| writeln!(f, "{count:>12} {event:?}"))
    }
}
