//! One run: a second or two of faults, and then a calm in which the cluster must recover.

use std::hash::Hasher;
use std::time::Duration;

use fastrand::Rng;
use syncrep::driver::Config;
use syncrep::failover::{ClusterRecord, NodeState, Store};
use turmoil::Sim;

use crate::disk::{Disk, swap};
use crate::host;
use crate::world::{Counts, Event, NAMES, Odds, Order, State, Strike, World};

const TIMEOUT: Duration = Duration::from_millis(60);
/// Each tick is a millisecond.
const STORM_TICKS: u64 = 1500;
/// For each stage of the recovery. Fetching a long log a few bytes at a time takes most of it.
const PATIENCE_TICKS: u64 = 20_000;

#[derive(serde::Serialize, serde::Deserialize)]
pub struct Run {
    pub counts: Counts,
    pub digest: u64,
}

struct Scenario<'a> {
    sim: Sim<'a>,
    world: World,
    rng: Rng,
    nodes: usize,
    /// For each node that is down, the tick at which it starts again.
    restarts: Vec<Option<u64>>,
    tick: u64,
    /// A lost disk and an empty policy together can lose a commit, so a seed has at most one of them.
    may_lose_disks: bool,
    may_degrade: bool,
    /// Two primaries depose each other in turn, each before its standbys have its whole tail. That is
    /// what the floor is for, and other faults make it too rare.
    is_duel: bool,
    last_deposed: usize,
}

pub fn run(seed: u64, is_printed: bool) -> Result<Run, String> {
    let mut scenario = Scenario::new(seed, is_printed);
    scenario.storm()?;
    scenario.calm()?;
    let state = scenario.world.lock();
    Ok(Run { counts: state.counts.clone(), digest: state.trace.finish() })
}

/// For calls that never have to wait.
fn at_once<T>(future: impl Future<Output = T>) -> T {
    let mut context = std::task::Context::from_waker(std::task::Waker::noop());
    match std::pin::pin!(future).poll(&mut context) {
        std::task::Poll::Ready(value) => value,
        std::task::Poll::Pending => unreachable!(),
    }
}

/// The store, with no network in between.
impl Store for World {
    async fn load(&self) -> std::io::Result<Option<Vec<u8>>> {
        Ok(self.lock().record.clone())
    }

    async fn compare_and_swap(&self, old: Option<&[u8]>, new: &[u8]) -> std::io::Result<bool> {
        Ok(swap(&mut self.lock().record, old, new))
    }
}

impl Scenario<'_> {
    fn new(seed: u64, is_printed: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let is_duel = rng.u8(..5) == 0;
        let world = World::new(rng.fork(), is_printed);
        if is_duel {
            world.lock().odds = Odds::of_a_duel();
        }
        let nodes = world.lock().machines.len();
        let mut sim = turmoil::Builder::new()
            .rng_seed(seed)
            .enable_random_order()
            // Turmoil panics when more connections than this await an accept, as after a long delay.
            .tcp_capacity(4096)
            .max_message_latency(Duration::from_millis(rng.choice([1, 4, 12]).unwrap()))
            .build();
        let config = Config::default()
            .timeout(TIMEOUT)
            .send_bytes(rng.choice([10, 30, 100, 4096]).unwrap())
            .queue_bytes(rng.choice([1, 4096]).unwrap())
            .confirmation_delay(Duration::from_millis(rng.choice([0, 5]).unwrap()));
        for (index, name) in NAMES[..nodes].iter().enumerate() {
            let (world, config) = (world.clone(), config.clone());
            sim.host(*name, move || host::run(world.clone(), index, config.clone()));
        }
        let extra_fault = rng.u8(..4);
        let (may_lose_disks, may_degrade) = (extra_fault == 0, extra_fault == 1);
        let restarts = vec![None; nodes];
        let mut this = Self {
            sim,
            world,
            rng,
            nodes,
            restarts,
            tick: 0,
            may_lose_disks,
            may_degrade,
            is_duel,
            last_deposed: 0,
        };
        let policy = this.random_policy();
        at_once(ClusterRecord::create(&this.world, "simulated", policy.parse().unwrap())).unwrap();
        let odds = format!("{:?}", this.world.lock().odds);
        this.world.lock().note(format_args!("{nodes} nodes under {policy}, {config:?}, {odds}"));
        this
    }

    /// Each can be satisfied whichever node leads.
    fn random_policy(&mut self) -> String {
        let mut names = NAMES[..self.nodes].to_vec();
        self.rng.shuffle(&mut names);
        let listed = &names[..self.rng.usize(2..=self.nodes).max(self.rng.usize(2..=self.nodes))];
        let (count, (left, right)) = (self.rng.usize(1..listed.len()), names.split_at(2));
        let [listed, left, right] = [listed, left, right].map(|names| names.join(", "));
        match self.rng.u8(..8) {
            0 | 1 => format!("FIRST {count} ({listed})"),
            2 if self.nodes > 3 => format!("ALL (ANY 1 ({left}), FIRST 1 ({right}))"),
            3 => format!("ANY 1 (ALL ({left}), ALL ({right}))"),
            4 => format!("FIRST 1 (ANY 2 ({left}), ANY 1 ({right}))"),
            _ => format!("ANY {count} ({listed})"),
        }
    }

    fn step(&mut self) -> Result<(), String> {
        self.tick += 1;
        self.world.lock().now = self.sim.elapsed();
        for (restart, name) in self.restarts.iter_mut().zip(NAMES) {
            if restart.take_if(|at| *at <= self.tick).is_some() {
                self.sim.bounce(name);
            }
        }
        self.sim.step().map_err(|error| format!("a node stopped: {error}"))?;
        let struck = std::mem::take(&mut self.world.lock().struck);
        for (node, strike) in struck {
            match strike {
                Strike::Crash => self.crash(node),
                Strike::Depose => self.depose(node),
            }
        }
        self.world.lock().oracle.violation.take().map_or(Ok(()), Err)
    }

    fn storm(&mut self) -> Result<(), String> {
        // The mean ticks between events of each kind.
        let mut pace = |choices: [u32; 3]| self.rng.choice(choices).unwrap();
        let (mut failovers, policies) = (pace([20, 40, 80]), pace([15, 40, u32::MAX]));
        let (mut partitions, mut crashes) = (pace([20, 50, 200]), pace([40, 150, u32::MAX]));
        if self.is_duel {
            (failovers, partitions, crashes) = (200, 400, u32::MAX);
        }
        for _ in 0..STORM_TICKS {
            self.step()?;
            let node = self.rng.usize(..self.nodes);
            if self.rng.u32(..failovers) == 0 {
                self.fail_over(node);
            }
            if self.rng.u32(..policies) == 0 {
                self.change_policy();
            }
            if self.rng.u32(..partitions) == 0 {
                self.upset_network(node);
            }
            if self.rng.u32(..crashes) == 0 {
                self.crash(node);
            }
            if self.rng.u32(..20) == 0 {
                self.land_a_late_swap();
            }
        }
        Ok(())
    }

    fn fail_over(&mut self, node: usize) {
        let rival = (self.rng.u8(..5) == 0).then(|| self.rng.usize(..self.nodes));
        for node in [node].into_iter().chain(rival) {
            self.world.note(node, format_args!("is told to take over"));
            self.world.lock().order(node, Order::TakeOver);
        }
    }

    /// Every node that takes itself for the primary tries, deposed or not.
    fn change_policy(&mut self) {
        for node in 0..self.nodes {
            let degrades = self.may_degrade && self.rng.u8(..4) == 0;
            let policy = if degrades { String::new() } else { self.random_policy() };
            self.world.lock().order(node, Order::SetPolicy(policy));
        }
    }

    fn upset_network(&mut self, node: usize) {
        let other = self.other_than(node);
        let (name, other_name) = (NAMES[node], NAMES[other]);
        let upset = match self.rng.u8(..8) {
            0 => return self.split(node, other),
            1 => (self.sim.partition(name, other_name), "cannot reach").1,
            2 => (self.sim.partition_oneway(name, other_name), "cannot send to").1,
            3 | 4 => (self.sim.hold(name, other_name), "is held up from").1,
            _ => return self.heal(),
        };
        self.world.note(node, format_args!("{upset} {other_name}"));
    }

    fn other_than(&mut self, node: usize) -> usize {
        (node + self.rng.usize(1..self.nodes)) % self.nodes
    }

    /// Cuts `node`, and some others with it, off from `outside` and the rest.
    fn split(&mut self, node: usize, outside: usize) {
        self.heal();
        let is_inside: Vec<_> = (0..self.nodes)
            .map(|n| n == node || n != outside && !self.is_duel && self.rng.u8(..4) == 0)
            .collect();
        let (inside, rest): (Vec<_>, Vec<_>) = (0..self.nodes).partition(|&n| is_inside[n]);
        let (loses_store, is_delay) = (self.rng.u8(..3) > 0, self.rng.bool());
        for &near in &inside {
            self.world.lock().machines[near].is_cut_off_from_store = loses_store;
            for &far in &rest {
                let cut = if is_delay { Sim::hold } else { Sim::partition };
                cut(&self.sim, NAMES[near], NAMES[far]);
            }
        }
        let inside: Vec<_> = inside.iter().map(|&n| NAMES[n]).collect();
        let store = if loses_store { " and the store" } else { "" };
        self.world.lock().note(format_args!("{inside:?} are cut off from the others{store}"));
    }

    fn depose(&mut self, node: usize) {
        let rival = Some(std::mem::replace(&mut self.last_deposed, node));
        let successor = rival
            .filter(|&rival| self.is_duel && rival != node)
            .unwrap_or_else(|| self.other_than(node));
        self.split(node, successor);
        if !self.is_duel && self.rng.u8(..3) == 0 {
            // The standbys can then reach both primaries.
            self.heal();
            self.sim.partition(NAMES[node], NAMES[successor]);
            self.world.lock().machines[node].is_cut_off_from_store = true;
            self.world.note(node, format_args!("cannot reach {} or the store", NAMES[successor]));
        }
        self.fail_over(successor);
    }

    fn heal(&mut self) {
        for (index, near) in NAMES[..self.nodes].iter().enumerate() {
            self.world.lock().machines[index].is_cut_off_from_store = false;
            for far in &NAMES[..index] {
                self.sim.release(*near, *far);
                self.sim.repair(*near, *far);
            }
        }
        self.world.lock().note(format_args!("the network heals"));
    }

    fn crash(&mut self, node: usize) {
        self.sim.crash(NAMES[node]);
        self.restarts[node] = Some(self.tick + self.rng.choice([1, 1, 10, 50]).unwrap());
        let state = &mut *self.world.lock();
        let is_whole = |disk: &Disk| {
            disk.state.as_ref().is_some_and(|s| !NodeState::decode(s).unwrap().is_rebuilding())
        };
        let may_lose_disk =
            self.may_lose_disks && state.machines.iter().all(|machine| is_whole(&machine.disk));
        let machine = &mut state.machines[node];
        (machine.orders, machine.is_leading, machine.applied) = (None, false, 0);
        state.counts.count(Event::Crashes);
        let how = match self.rng.u8(..4) {
            0 => "is killed",
            1 | 2 if may_lose_disk => {
                machine.disk = Disk::default();
                state.counts.count(Event::DisksLost);
                "loses its disk"
            }
            _ => {
                if machine.disk.lose_power(&mut self.rng) {
                    state.counts.count(Event::CrashesThatLostBytes);
                }
                "loses power"
            }
        };
        state.note(format_args!("{}: {how}", NAMES[node]));
    }

    fn land_a_late_swap(&mut self) {
        let state = &mut *self.world.lock();
        if !state.late_swaps.is_empty() {
            let (old, new) = state.late_swaps.swap_remove(self.rng.usize(..state.late_swaps.len()));
            if swap(&mut state.record, old.as_deref(), &new) {
                state.note(format_args!("a swap that was given up lands"));
            }
        }
    }

    fn calm(&mut self) -> Result<(), String> {
        {
            let mut state = self.world.lock();
            state.odds = Odds::default();
            state.note(format_args!("the faults stop"));
        }
        self.heal();
        // Long enough for nodes to restart, failovers to end, and deposed primaries to find out.
        (0..10 * TIMEOUT.as_millis()).try_for_each(|_| self.step())?;

        if self.world.lock().machines.iter().all(|machine| !machine.is_leading) {
            let node = self.rng.usize(..self.nodes);
            self.world.lock().order(node, Order::TakeOver);
        }
        self.until("no node takes over", |state| {
            state.machines.iter().any(|machine| machine.is_leading)
        })?;
        let policy = self.random_policy();
        if self.may_degrade {
            (0..self.nodes)
                .for_each(|node| self.world.lock().order(node, Order::SetPolicy(policy.clone())));
        }
        let goal = self.world.lock().counts.get(Event::Acknowledgements) + 10;
        self.until("commits do not resume", |state| {
            state.counts.get(Event::Acknowledgements) >= goal
        })?;

        self.world.lock().has_clients = false;
        self.until("the logs do not converge", |state| {
            let log = &state.machines[0].disk.log;
            state
                .machines
                .iter()
                .all(|machine| machine.applied == log.len() as u64 && machine.disk.log == *log)
        })?;
        let world = self.world.clone();
        let is_pruned = || at_once(ClusterRecord::load(&world)).unwrap().policies().len() == 1;
        (0..PATIENCE_TICKS).take_while(|_| !is_pruned()).try_for_each(|_| self.step())?;
        if !is_pruned() {
            return Err("after the faults stop, the record is not pruned".into());
        }
        let state = &mut *self.world.lock();
        state.oracle.check_final_log(&state.machines[0].disk.log);
        state.oracle.violation.take().map_or(Ok(()), Err)
    }

    fn until(&mut self, failure: &str, is_done: impl Fn(&State) -> bool) -> Result<(), String> {
        for _ in 0..PATIENCE_TICKS {
            if is_done(&self.world.lock()) {
                return Ok(());
            }
            self.step()?;
        }
        Err(format!("after the faults stop, {failure}"))
    }
}
