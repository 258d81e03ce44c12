//! One run: a storm of faults, and then a calm in which the cluster must recover.

use std::hash::Hasher;
use std::time::Duration;

use fastrand::Rng;
use support::{at_once, record_of_version_1};
use syncrep::driver::Config;
use syncrep::failover::ClusterRecord;

use crate::counts::{Counts, Event};
use crate::disk::Call;
use crate::network::Path;
use crate::world::{Harm, Machine, NAMES, Odds, Order, Pace, Stack, State, World};
use crate::{drills, host};

const STORM_TICKS: u64 = 1500;

pub struct Run {
    pub counts: Counts,
    pub digest: u64,
}

struct Scenario {
    world: World,
    rng: Rng,
    nodes: usize,
    pace: Pace,
    /// A lost disk and an empty policy together can lose a commit, so a seed has at most one of them.
    may_degrade: bool,
    /// Two primaries depose each other in turn, each before its standbys have its whole tail. That is
    /// what the floor is for, and other faults make it too rare.
    is_duel: bool,
    is_automatic: bool,
    last_deposed: usize,
}

pub async fn run(seed: u64, is_printed: bool) -> Result<Run, String> {
    let mut scenario = Scenario::new(seed, is_printed);
    let outcome = async {
        scenario.storm().await?;
        scenario.calm().await?;
        scenario.drill().await?;
        scenario.world.lock().oracle.history.check()
    };
    let outcome = outcome.await;
    let mut state = scenario.world.lock();
    // They refer back to the world.
    state.offices.clear();
    outcome.map(|()| Run { counts: state.counts.clone(), digest: state.trace.finish() })
}

impl Scenario {
    fn new(seed: u64, is_printed: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        // Every third seed runs on files.
        let stacks =
            [Stack::FileLog, Stack::ReplicaInMemory, Stack::ReplicaInMemory, Stack::ReplicaOnDisk];
        let stack = if seed % 3 == 2 { rng.choice(stacks).unwrap() } else { Stack::OwnLog };
        let kind = rng.u8(..5);
        let (is_duel, is_realistic) = (kind == 0, kind >= 3);
        let mut odds = if is_duel { Odds::of_a_duel() } else { Odds::random(&mut rng) };
        // A standby that is far behind on a slow link may rightly take longer than we allow.
        odds.has_slow_links &= !is_realistic;
        let (may_degrade, is_automatic) =
            (odds.lost_disk == 0.0 && rng.u8(..3) == 0, seed % 2 == 1);
        let (tick, timeout) = match (is_realistic, is_automatic) {
            (true, _) => (50, 10_000),
            // A poll must fit into the failover timeout, even on a slow link.
            (false, true) => (8, 400),
            (false, false) => (1, 60),
        };
        let [tick, timeout] = [tick, timeout].map(Duration::from_millis);
        let pace = Pace { tick, timeout, most_latency_millis: rng.choice([1, 4, 12]).unwrap() };
        let mut config = Config::default()
            .timeout(timeout)
            .send_bytes(if is_realistic { 4096 } else { rng.choice([10, 30, 100, 4096]).unwrap() })
            .queue_bytes(if is_realistic { 4096 } else { rng.choice([1, 4096]).unwrap() })
            .confirmation_delay(Duration::from_millis(rng.choice([0, 5]).unwrap()));
        let is_replica = matches!(stack, Stack::ReplicaInMemory | Stack::ReplicaOnDisk);
        if is_replica {
            config = config.retained_bytes(rng.choice([0, 100, 400, 1500]).unwrap());
        }
        let setting = format!("{stack:?}, {pace:?}, {config:?}, {odds:?}");

        let is_pair = is_automatic && may_degrade && rng.bool();
        let nodes = if is_pair { 2 } else { rng.choice([3, 4, 4, 5]).unwrap() };
        let world = World::new(rng.fork(), nodes, odds, pace, stack, is_printed);
        world.lock().is_automatic = is_automatic;
        if stack != Stack::OwnLog {
            let victim = Harm::One(rng.usize(..nodes));
            let harm = rng.choice([Harm::Disks, victim, victim, Harm::All]).unwrap();
            world.lock().harm = if may_degrade && harm == victim { Harm::Disks } else { harm };
        }
        let mut this = Self {
            world: world.clone(),
            rng,
            nodes,
            pace,
            may_degrade,
            is_duel,
            is_automatic,
            last_deposed: 0,
        };
        let is_upgrading = !is_realistic && !is_replica && !is_automatic && this.rng.u8(..4) == 0;
        let policy = this.random_policies();
        let mut state = world.lock();
        if is_upgrading {
            state.swap_record(None, &record_of_version_1(&policy[0]));
        } else {
            let mut parsed = policy.iter().map(|text| text.parse().unwrap());
            let preferred = parsed.next().unwrap();
            at_once(ClusterRecord::create_with_fallbacks(&state.record, "test", preferred, parsed))
                .unwrap();
        }
        let harm = state.harm;
        state.note(format_args!(
            "{nodes} nodes under {policy:?}, upgrading: {is_upgrading}, harm to {harm:?}, {setting}"
        ));
        let witness = this.rng.usize(..2 * nodes);
        for (node, name) in NAMES[..nodes].iter().enumerate() {
            let priority = if is_automatic && node == witness { 0 } else { this.rng.u32(1..=2) };
            state.note(format_args!("{name} has priority {priority}"));
            tokio::spawn(host::run(world.clone(), node, config.clone().priority(priority)));
        }
        this
    }

    /// A policy, and perhaps fallbacks.
    fn random_policies(&mut self) -> Vec<String> {
        let mut policies = vec![self.random_policy()];
        if self.is_automatic && self.rng.bool() {
            policies.push(format!("ANY 1 ({})", NAMES[..self.nodes].join(", ")));
        }
        if self.is_automatic && self.may_degrade && self.rng.u8(..4) > 0 {
            policies.push(String::new());
        }
        policies
    }

    /// Each can be satisfied whichever node leads.
    fn random_policy(&mut self) -> String {
        let mut names = NAMES[..self.nodes].to_vec();
        self.rng.shuffle(&mut names);
        let listed = &names[..self.rng.usize(2..=self.nodes).max(self.rng.usize(2..=self.nodes))];
        let (count, (left, right)) = (self.rng.usize(1..listed.len()), names.split_at(2));
        let [listed, left, right] = [listed, left, right].map(|names| names.join(", "));
        match self.rng.u8(..8) {
            _ if self.nodes == 2 => format!("ANY 1 ({listed})"),
            0 | 1 => format!("FIRST {count} ({listed})"),
            2 if self.nodes > 3 => format!("ALL (ANY 1 ({left}), FIRST 1 ({right}))"),
            3 => format!("ANY 1 (ALL ({left}), ALL ({right}))"),
            4 => format!("FIRST 1 (ANY 2 ({left}), ANY 1 ({right}))"),
            _ => format!("ANY {count} ({listed})"),
        }
    }

    async fn step(&mut self) -> Result<(), String> {
        tokio::time::sleep(self.pace.tick).await;
        for node in 0..self.nodes {
            let mut state = self.world.lock();
            if state.machines[node].files.has_lost_power() {
                state.crash(node);
            }
        }
        let to_depose = std::mem::take(&mut self.world.lock().to_depose);
        to_depose.into_iter().for_each(|node| self.depose(node));
        self.world.lock().oracle.violation.take().map_or(Ok(()), Err)
    }

    async fn storm(&mut self) -> Result<(), String> {
        const NEVER: u32 = u32::MAX;
        // The mean ticks between events of each kind.
        let mut pace = |choices: [u32; 3]| self.rng.choice(choices).unwrap();
        let (mut failovers, policies) = (pace([20, 40, 80]), pace([15, 40, NEVER]));
        let (mut partitions, mut crashes) = (pace([20, 50, 200]), pace([40, 150, NEVER]));
        let (mut hangs, mut shutdowns) = (pace([40, 150, NEVER]), pace([100, NEVER, NEVER]));
        let (members, harms, dooms) =
            (pace([60, NEVER, NEVER]), pace([15, 40, 150]), pace([60, 200, NEVER]));
        let is_on_files = self.world.lock().stack != Stack::OwnLog;
        if self.is_duel {
            (failovers, partitions, crashes, hangs, shutdowns) = (200, 400, NEVER, NEVER, NEVER);
        }
        for _ in 0..STORM_TICKS {
            self.step().await?;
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
            if self.rng.u32(..hangs) == 0 {
                self.upset_disk(node);
            }
            if self.rng.u32(..crashes) == 0 {
                self.world.lock().crash(node);
            }
            if self.rng.u32(..shutdowns) == 0 {
                self.world.lock().order(node, Order::ShutDown);
            }
            if is_on_files {
                self.upset_files(node, [members, harms, dooms]);
            }
            if self.rng.u32(..20) == 0 {
                self.land_a_late_swap();
            }
        }
        Ok(())
    }

    /// Each number is the mean ticks between events of its kind.
    fn upset_files(&mut self, node: usize, [members, harms, dooms]: [u32; 3]) {
        let state = &mut *self.world.lock();
        if self.rng.u32(..members) == 0 {
            (0..self.nodes).for_each(|node| state.order(node, Order::ChangeMembers));
        }
        let victim = if let Harm::One(victim) = state.harm { victim } else { node };
        if self.rng.u32(..harms) == 0 && state.harm != Harm::Disks && state.may_harm(victim) {
            state.harm_a_file(victim);
        }
        if self.rng.u32(..dooms) == 0 {
            state.doom_disk(node);
        } else if self.rng.u32(..40) == 0 {
            state.machines[node].files.heal();
        }
    }

    /// Changes how healthy something is, and says so.
    fn upset(&self, what: std::fmt::Arguments<'_>, change: impl FnOnce(&mut [Machine])) {
        let mut state = self.world.lock();
        change(&mut state.machines);
        state.note(what);
        state.wake_all();
    }

    fn fail_over(&mut self, node: usize) {
        if self.is_automatic {
            return (0..self.nodes)
                .for_each(|other| self.world.lock().order(other, Order::HandOver(node)));
        }
        let rival = (self.rng.u8(..5) == 0).then(|| self.rng.usize(..self.nodes));
        for node in [node].into_iter().chain(rival) {
            self.world.lock().note(format_args!("{}: is told to take over", NAMES[node]));
            self.world.lock().order(node, Order::TakeOver);
        }
    }

    /// Every node that takes itself for the primary tries, deposed or not.
    fn change_policy(&mut self) {
        for node in 0..self.nodes {
            let degrades = self.may_degrade && self.rng.u8(..4) == 0;
            let policy = if degrades { vec![String::new()] } else { self.random_policies() };
            self.world.lock().order(node, Order::SetPolicy(policy));
        }
    }

    fn broken_path(&mut self) -> Path {
        self.rng.choice([Path::Held, Path::Severed]).unwrap()
    }

    fn upset_network(&mut self, node: usize) {
        let (other, path) = (self.other_than(node), self.broken_path());
        let (name, other_name) = (NAMES[node], NAMES[other]);
        match self.rng.u8(..10) {
            0 => self.split(node, other),
            1 | 2 => self.upset(format_args!("{name} and {other_name} are {path:?}"), |machines| {
                machines[node].to_peers[other].set(path);
                machines[other].to_peers[node].set(path);
            }),
            3 => self.upset(format_args!("{name} to {other_name} is {path:?}"), |machines| {
                machines[node].to_peers[other].set(path);
            }),
            4 => self.upset(format_args!("{name} to the store is {path:?}"), |machines| {
                machines[node].to_store.set(path);
            }),
            _ => self.heal(),
        }
    }

    /// One disk hangs at a time, and the primary's more often than others.
    fn upset_disk(&mut self, node: usize) {
        use Call::{Read, Swap, Sync, Write};
        const KINDS: [&[Call]; 8] =
            [&[], &[], &[], &[Write], &[Sync], &[Read], &[Swap], &[Write, Sync, Read, Swap]];
        let leader = self.world.lock().machines.iter().position(Machine::is_leading);
        let (node, calls) =
            (leader.filter(|_| self.rng.bool()).unwrap_or(node), self.rng.choice(KINDS).unwrap());
        self.upset(
            format_args!("the disk calls that hang are {calls:?} of {}", NAMES[node]),
            |machines| {
                machines.iter_mut().for_each(|machine| machine.hung_calls.set(&[]));
                machines[node].hung_calls.set(calls);
            },
        );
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
        let path = self.broken_path();
        let to_store = if self.rng.u8(..3) > 0 { self.broken_path() } else { Path::Open };
        let names = Vec::from_iter(inside.iter().map(|&n| NAMES[n]));
        self.upset(
            format_args!("{names:?} are {path:?} from the others, and {to_store:?} to the store"),
            |machines| {
                for &near in &inside {
                    machines[near].to_store.set(to_store);
                    for &far in &rest {
                        machines[near].to_peers[far].set(path);
                        machines[far].to_peers[near].set(path);
                    }
                }
            },
        );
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
            let (name, other_name) = (NAMES[node], NAMES[successor]);
            self.upset(format_args!("{name} cannot reach {other_name} or the store"), |machines| {
                machines[successor].to_peers[node].set(Path::Severed);
                machines[node].to_store.set(Path::Severed);
            });
        }
        if !self.is_automatic {
            self.fail_over(successor);
        }
    }

    fn heal(&mut self) {
        self.upset(format_args!("the network heals"), |machines| {
            for Machine { to_store, to_peers, .. } in machines {
                to_peers.iter_mut().chain([to_store]).for_each(|path| path.set(Path::Open));
            }
        });
    }

    fn land_a_late_swap(&mut self) {
        let state = &mut *self.world.lock();
        if !state.late_swaps.is_empty() {
            let (old, new) = state.late_swaps.swap_remove(self.rng.usize(..state.late_swaps.len()));
            if state.swap_record(old.as_deref(), &new) {
                state.note(format_args!("a swap that was on its way lands"));
            }
        }
    }

    async fn calm(&mut self) -> Result<(), String> {
        self.world.lock().odds = Odds::default();
        self.step().await?;
        self.heal();
        self.upset(format_args!("the faults stop"), |machines| {
            machines.iter_mut().for_each(|machine| machine.hung_calls.set(&[]));
            machines.iter_mut().for_each(|machine| machine.files.heal());
        });
        // Long enough for nodes to restart, failovers to end, and deposed primaries to find out.
        for _ in 0..600 {
            self.step().await?;
        }

        if self.world.lock().stack != Stack::OwnLog {
            return self.recover_on_files().await;
        }
        let has_primary = |state: &State| state.machines.iter().any(Machine::is_leading);
        if !has_primary(&self.world.lock()) && !self.is_automatic {
            let node = self.rng.usize(..self.nodes);
            self.world.lock().order(node, Order::TakeOver);
        }
        self.until("no node takes over", has_primary).await?;
        let policy = self.random_policies();
        if self.may_degrade {
            (0..self.nodes)
                .for_each(|node| self.world.lock().order(node, Order::SetPolicy(policy.clone())));
        }
        let acknowledgements = |state: &State| state.counts.get(Event::Acknowledgements);
        let goal = acknowledgements(&self.world.lock()) + 10;
        self.until("commits do not resume", |state| acknowledgements(state) >= goal).await?;

        self.world.lock().has_clients = false;
        self.until("the logs do not converge", |state| {
            let log = &state.machines[0].disk.log;
            state
                .machines
                .iter()
                .all(|machine| machine.applied == log.len() as u64 && machine.disk.log == *log)
        })
        .await?;
        self.until("the record is not pruned", |state| state.record().policies().len() == 1)
            .await?;
        let state = &mut *self.world.lock();
        state.oracle.check_final_log(&state.machines[0].disk.log);
        state.oracle.violation.take().map_or(Ok(()), Err)
    }

    async fn drill(&mut self) -> Result<(), String> {
        if self.is_automatic && self.pace.is_realistic() && self.world.lock().harm == Harm::Disks {
            drills::run(&self.world, &mut self.rng).await;
        }
        self.step().await
    }

    /// Damage that is found late can end a term, so this goes on asking for a primary.
    async fn recover_on_files(&mut self) -> Result<(), String> {
        let acknowledgements = |state: &State| state.counts.get(Event::Acknowledgements);
        let (goal, mut has_policy) = (acknowledgements(&self.world.lock()) + 10, false);
        let is_hopeless = self.world.lock().harm == Harm::All;
        let patience = self.patience_ticks();
        for tick in 0..if is_hopeless { patience.min(2500) } else { patience } {
            self.step().await?;
            let (policy, node) = (self.random_policies(), self.rng.usize(..self.nodes));
            let state = &mut *self.world.lock();
            state.has_clients = acknowledgements(state) < goal;
            let leader = state.machines.iter().position(Machine::is_leading);
            let Some(leader) = leader else {
                if tick % 500 == 0 && !self.is_automatic {
                    state.order(node, Order::TakeOver);
                }
                has_policy = false;
                continue;
            };
            if !std::mem::replace(&mut has_policy, true) {
                state.order(leader, Order::SetPolicy(policy));
            }
            let end = state.machines[leader].leader.as_ref().unwrap().rep().wal_end().get();
            if !state.has_clients
                && state.machines.iter().all(|it| it.applied == end && it.files.is_whole)
            {
                let promised = state.oracle.acknowledged_bytes() as u64;
                state.require(
                    end >= promised,
                    format_args!("data loss: the log ends at {end}, before {promised}"),
                );
                return state.oracle.violation.take().map_or(Ok(()), Err);
            }
        }
        self.world.count(Event::ClustersThatRefusedToGoOn);
        let is_refused = is_hopeless && !self.world.lock().machines.iter().any(Machine::is_leading);
        if is_refused {
            Ok(())
        } else {
            Err("a stall: after the faults stop, the ledgers do not converge".into())
        }
    }

    /// How long each stage of the recovery may take. At a realistic pace it is 30 s, so a node that waits
    /// 100 s for a stuck base fails the run. At other paces, a long log may come a few bytes at a time.
    fn patience_ticks(&self) -> u64 {
        if self.pace.is_realistic() { 600 } else { 20_000 }
    }

    async fn until(
        &mut self,
        failure: &str,
        is_done: impl Fn(&State) -> bool,
    ) -> Result<(), String> {
        for _ in 0..self.patience_ticks() {
            if is_done(&self.world.lock()) {
                return Ok(());
            }
            self.step().await?;
        }
        Err(format!("a stall: after the faults stop, {failure}"))
    }
}
