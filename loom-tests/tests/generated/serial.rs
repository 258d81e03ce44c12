//! What the rules give when a program's calls are made one at a time, in every order.

use std::collections::BTreeMap;

use syncrep_modelled::{State, Unconfirmed};

use crate::program::{Answer, Call, CallId, Outcome, Peer, Program, WaitId};
use crate::reference::{Rule, Voter};

const FLUSH: usize = 1;

#[derive(Clone, Debug)]
pub struct Connection {
    pub slot: usize,
    pub state: State,
    pub voting: bool,
    pub reply: Option<[u64; 3]>,
}

#[derive(Clone, Copy, Debug)]
enum Goal {
    Flushed(u64),
    Established(u64),
}

/// A coordinator as docs/rules.md describes it.
#[derive(Clone, Debug)]
pub struct Serial {
    rule: Option<Rule>,
    version: u64,
    inherited_wal: u64,
    established_version: u64,
    waits: BTreeMap<WaitId, (Goal, Outcome)>,
    pub connections: BTreeMap<Peer, Connection>,
    pub wal_end: u64,
    pub watermarks: [u64; 3],
    pub is_closed: bool,
}

impl Serial {
    /// The state after the program's setup.
    pub fn new(program: &Program) -> Self {
        let mut serial = Self {
            rule: Rule::parse(program.policy),
            version: 1,
            inherited_wal: program.wal_end,
            established_version: 0,
            waits: BTreeMap::new(),
            connections: BTreeMap::new(),
            wal_end: program.wal_end,
            watermarks: [0; 3],
            is_closed: false,
        };
        program.setup.iter().for_each(|&call| _ = serial.call(call));
        serial
    }

    pub fn call(&mut self, call: Call) -> Answer {
        let answer = self.change(call);
        if !self.is_closed {
            let decision = self.decision();
            self.watermarks = [0, 1, 2].map(|level| decision[level].max(self.watermarks[level]));
            if self.has_inherited_wal() {
                self.established_version = self.version;
            }
        }
        for (goal, outcome) in self.waits.values_mut() {
            let is_reached = match *goal {
                Goal::Flushed(lsn) => self.watermarks[FLUSH] >= lsn,
                Goal::Established(version) => self.established_version >= version,
            };
            *outcome = (outcome.or(is_reached.then_some(Ok(()))))
                .or(self.is_closed.then_some(Err(Unconfirmed::Closed)))
                .or(self.rule.is_none().then_some(Err(Unconfirmed::NotRequired)));
        }
        answer
    }

    fn change(&mut self, call: Call) -> Answer {
        match call {
            Call::Connect(peer) => {
                let is_free = |&slot: &usize| self.connections.values().all(|c| c.slot != slot);
                let slot = (0..).find(is_free).unwrap();
                let new = Connection { slot, state: State::Streaming, voting: true, reply: None };
                self.connections.insert(peer, new);
                return Answer::Slot(slot);
            }
            Call::Disconnect(peer) => _ = self.connections.remove(&peer),
            Call::Reply(_, reply) if reply.iter().any(|&lsn| lsn > self.wal_end) => {
                return Answer::Refused;
            }
            Call::Reply(peer, reply) => self.connection(peer).reply = Some(reply),
            Call::SetState(peer, state) => self.connection(peer).state = state,
            Call::SetVoting(peer, voting) => self.connection(peer).voting = voting,
            Call::SetPolicy(text) => {
                (self.rule, self.inherited_wal) = (Rule::parse(text), self.wal_end);
                self.version += 1;
                return Answer::Version(self.version);
            }
            Call::AdvanceWal(to) => self.wal_end = self.wal_end.max(to),
            Call::Wait(id, lsn) => _ = self.waits.insert(id, (Goal::Flushed(lsn), None)),
            Call::WaitEstablished(id) => {
                self.waits.insert(id, (Goal::Established(self.version), None));
            }
            Call::Cancel(id) => {
                self.waits.get_mut(&id).unwrap().1.get_or_insert(Err(Unconfirmed::Cancelled));
            }
            Call::Close => self.is_closed = true,
        }
        Answer::Nothing
    }

    fn connection(&mut self, peer: Peer) -> &mut Connection {
        self.connections.get_mut(&peer).expect("the program uses a peer that is not connected")
    }

    /// The decision at `level`, among the streaming voters whose flush is at least `least_flush`.
    fn decide(&self, level: usize, least_flush: u64) -> Option<u64> {
        let voters: Vec<_> = (self.connections.iter())
            .filter(|(_, c)| c.voting && matches!(c.state, State::Streaming | State::Stopping))
            .filter_map(|(peer, c)| {
                let position = c.reply.filter(|reply| reply[FLUSH] >= least_flush)?[level];
                let (name, identity) = (peer.name().into(), peer.identity().into());
                Some(Voter { name, identity, slot: c.slot, position })
            })
            .collect();
        self.rule.as_ref()?.decide(&voters)
    }

    /// The decision on the state as it is now, with 0 for none.
    pub fn decision(&self) -> [u64; 3] {
        [0, 1, 2].map(|level| self.decide(level, 1).unwrap_or(0))
    }

    /// Whether the standbys, as they are now, establish the policy.
    pub fn has_inherited_wal(&self) -> bool {
        let least_flush = self.inherited_wal.min(1);
        self.decide(FLUSH, least_flush) >= Some(self.inherited_wal)
    }

    pub fn is_established(&self) -> bool {
        self.established_version == self.version
    }

    pub fn outcome(&self, id: WaitId) -> Outcome {
        self.waits[&id].1
    }

    pub fn waits(&self) -> impl Iterator<Item = WaitId> {
        self.waits.keys().copied()
    }
}

/// One call of an order, and the state that it leaves.
#[derive(Clone, Debug)]
pub struct Step {
    pub call: CallId,
    pub answer: Answer,
    pub state: Serial,
}

pub type Order = Vec<Step>;

/// Every order of the threads' calls that keeps each thread's own.
pub fn orders(program: &Program) -> Vec<Order> {
    let start = Serial::new(program);
    let mut orders = vec![Order::new()];
    for _ in program.threads.iter().flatten() {
        let extend = |order: &Order, thread: usize| {
            let index = order.iter().filter(|step| step.call.0 == thread).count();
            let mut state = order.last().map_or(&start, |step| &step.state).clone();
            let answer = state.call(*program.threads[thread].get(index)?);
            Some([&order[..], &[Step { call: (thread, index), answer, state }]].concat())
        };
        let extensions = |order| (0..program.threads.len()).filter_map(move |t| extend(order, t));
        orders = orders.iter().flat_map(extensions).collect();
    }
    orders
}
