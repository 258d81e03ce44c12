//! One fault at a time, on a healthy cluster that runs by itself with the default timeouts.

use std::time::Duration;

use fastrand::Rng;
use syncrep::driver::Condition;
use tokio::time::{Instant, sleep};

use crate::counts::Event;
use crate::network::Path;
use crate::world::{Machine, NAMES, State, World};

const RESUMPTION: Duration = Duration::from_secs(2);
/// Every dial that the last fault has left unanswered has timed out after this.
const REST: Duration = Duration::from_secs(14);

pub async fn run(world: &World, rng: &mut Rng) {
    world.lock().has_clients = true;
    sleep(REST).await;
    // Here the status is on trial too: what it says is survived must be.
    let is_ready = |machine: &Machine| {
        let status = machine.status.as_ref().filter(|_| machine.is_leading());
        status
            .is_some_and(|it| it.condition() == Condition::Committing && it.survivable_losses() > 0)
    };
    let Some(primary) = world.lock().machines.iter().position(is_ready) else { return };
    if rng.bool() {
        flap(world, rng, primary).await;
    } else {
        lose(world, rng, primary).await;
    }
}

fn connect(state: &mut State, from: usize, to: usize, path: Path) {
    state.machines[from].to_peers[to].set(path);
    state.wake_all();
}

async fn flap(world: &World, rng: &mut Rng, primary: usize) {
    let nodes = world.lock().machines.len();
    let term = world.lock().oracle.latest_term();
    let node = (primary + rng.usize(1..nodes)) % nodes;
    world.lock().note(format_args!("{} begins to flap", NAMES[node]));
    for _ in 0..20 {
        for other in (0..nodes).filter(|&other| other != node) {
            for (from, to) in [(node, other), (other, node)] {
                let path = rng.choice([Path::Open, Path::Open, Path::Held]).unwrap();
                connect(&mut world.lock(), from, to, path);
            }
        }
        sleep(Duration::from_millis(rng.u64(50..2000))).await;
    }
    let mut state = world.lock();
    state.counts.count(Event::FlapsThatDeposedNobody);
    let goes_on = state.machines[primary].is_leading() && state.oracle.latest_term() == term;
    state.require(
        goes_on,
        format_args!("{} has flapped, and deposed a healthy primary", NAMES[node]),
    );
}

async fn lose(world: &World, rng: &mut Rng, primary: usize) {
    let (began, term) = (Instant::now(), world.lock().oracle.latest_term());
    {
        let state = &mut *world.lock();
        state.note(format_args!("{} is lost for good", NAMES[primary]));
        let path = rng.choice([Path::Held, Path::Severed]).unwrap();
        for other in 0..state.machines.len() {
            connect(state, primary, other, path);
            connect(state, other, primary, path);
        }
        state.machines[primary].to_store.set(path);
    }
    let has_resumed = || world.lock().last_acknowledged_term > term;
    while !has_resumed() && began.elapsed() <= RESUMPTION {
        sleep(Duration::from_millis(5)).await;
    }
    let (is_in_time, state) = (has_resumed(), &mut *world.lock());
    state.counts.count(Event::AutomaticFailoversTimed);
    state.counts.slowest_failover = state.counts.slowest_failover.max(began.elapsed());
    state.require(
        is_in_time,
        format_args!("a stall: no commit {RESUMPTION:?} after losing the primary"),
    );
}
