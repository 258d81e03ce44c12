//! Judges time, on the simulated clock.
//!
//! Faults go on meanwhile. So each verdict is given afterwards, and only if the parts that it
//! depends on have been healthy throughout. The counts show how often that was.

use std::sync::{Arc, Weak};
use std::time::Duration;

use syncrep::driver::Leader;
use tokio::time::{Instant, sleep};

use crate::counts::Event;
use crate::world::{NAMES, Process, Stack, State};

const RESUMPTION: Duration = Duration::from_millis(500);

/// One node's time as the primary.
#[derive(Clone)]
pub struct Office {
    pub process: Process,
    pub leader: Leader,
    /// When its host asked it to take over.
    began: Instant,
    waiters: Arc<()>,
}

impl Office {
    pub fn new(process: Process, leader: Leader, began: Instant) -> Self {
        Self { process, leader, began, waiters: Arc::new(()) }
    }

    /// A commit holds this for as long as it waits.
    pub fn waiter(&self) -> Weak<()> {
        Arc::downgrade(&self.waiters)
    }

    /// To be called as the take-over returns.
    pub fn judge(&self, first_commit: impl Future<Output = bool> + Send + 'static) {
        // A node may need a base first, or find damage.
        let is_timed = |state: &State| state.pace.is_realistic() && state.stack == Stack::OwnLog;
        // A node that runs by itself does not say when it began, and has drills of its own.
        if self.process.world.lock().is_automatic {
            tokio::spawn(self.clone().ends_once_the_record_has_moved_on());
            return;
        }
        if is_timed(&self.process.world.lock()) {
            tokio::spawn(self.clone().commits_resume(first_commit));
        }
        tokio::spawn(self.clone().ends_once_the_record_has_moved_on());
        tokio::spawn(self.clone().ends_those_that_it_can_fence());
    }

    async fn commits_resume(self, first_commit: impl Future<Output = bool>) {
        let (start, policy) = (Instant::now(), self.leader.rep().policy());
        let is_acknowledged = tokio::time::timeout(RESUMPTION, first_commit).await == Ok(true);
        let Ok(mut state) = self.process.lock() else { return };
        let is_unchanged = state.term == self.leader.term() && self.leader.rep().policy() == policy;
        if is_unchanged && self.has_had_a_quorum(&state) {
            state.counts.count(Event::ResumptionsTimed);
            state.counts.slowest_resumption = state.counts.slowest_resumption.max(start.elapsed());
            let term = self.leader.term();
            state.require(
                is_acknowledged,
                format_args!("a stall: term {term} has no commit after {RESUMPTION:?}"),
            );
        }
    }

    fn has_had_a_quorum(&self, state: &State) -> bool {
        let (primary, policy) = (self.process.node, self.leader.rep().policy().to_string());
        let is_healthy = |node: usize| {
            self.has_reached(state, node)
                && state.machines[node].hung_calls.is_healthy_since(self.began)
        };
        let voters = (0..state.machines.len()).filter(|&node| node != primary && is_healthy(node));
        let voters = Vec::from_iter(voters.map(|node| NAMES[node]));
        let rep = support::coordinator(&policy);
        let _senders = Vec::from_iter(voters.iter().map(|name| support::connect_at(&rep, name, 1)));
        // Under `FIRST`, a standby that falls ill keeps its seat until its timeout.
        let is_seat_blocked = policy.contains("FIRST")
            && self.leader.rep().snapshots().iter().any(|(name, _)| !voters.contains(&name));
        // It needs the store before a new disk may vote.
        is_healthy(primary)
            && state.machines[primary].to_store.is_healthy_since(self.began)
            && (policy.is_empty() || support::flushed(&rep) == 1)
            && !is_seat_blocked
    }

    /// Whether both nodes have been running, and the network between them has worked.
    fn has_reached(&self, state: &State, node: usize) -> bool {
        [(self.process.node, node), (node, self.process.node)].into_iter().all(|(from, to)| {
            let machine = &state.machines[from];
            machine.process.is_healthy_since(self.began)
                && machine.to_peers[to].is_healthy_since(self.began)
        })
    }

    async fn ends_once_the_record_has_moved_on(self) {
        let world = &self.process.world;
        world.until(|state| state.term > self.leader.term()).await;
        let (since, timeout) = (Instant::now(), world.lock().pace.timeout);
        sleep(timeout).await;
        let mut state = world.lock();
        if state.machines[self.process.node].to_store.is_healthy_since(since) {
            self.require_ended(&mut state, since);
        }
    }

    async fn ends_those_that_it_can_fence(self) {
        let (world, policy) = (&self.process.world, self.leader.rep().policy());
        let timeout = world.lock().pace.timeout;
        sleep(timeout).await;
        let state = &mut *world.lock();
        // A slow link can take longer than a short timeout to carry a fence.
        if !state.pace.is_realistic() {
            return;
        }
        for earlier in state
            .offices
            .clone()
            .iter()
            .rev()
            .filter(|it| it.leader.term() < self.leader.term())
            .take(3)
        {
            let node = earlier.process.node;
            if policy.names().any(|name| name == NAMES[node]) && self.has_reached(state, node) {
                earlier.require_ended(state, self.began);
            }
        }
    }

    fn require_ended(&self, state: &mut State, since: Instant) {
        if !self.process.is_alive(state) {
            return;
        }
        state.counts.count(Event::DeposalsTimed);
        if !state.machines[self.process.node].hung_calls.is_healthy_since(since) {
            state.counts.count(Event::DeposalsTimedWithAHungDisk);
        }
        let (term, waiters) = (self.leader.term(), Arc::weak_count(&self.waiters));
        let has_ended = waiters == 0 && self.leader.rep().is_closed();
        state.require(
            has_ended,
            format_args!("a stall: term {term} is deposed, and goes on with {waiters} waiters"),
        );
    }
}
