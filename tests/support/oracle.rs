//! Checks a coordinator against the exact policy while calls overlap.
//!
//! While a call is in flight, what it changes may have its old value or its new one. The *ceiling*
//! is the highest decision of the naive reference on any mix of those, at any time so far: no
//! one-at-a-time order confirms more. Whenever no call is in flight, the watermark must also have
//! reached the decision.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use syncrep::{Level, Lsn, Positions, SenderHandle, Standby, State, SyncRep};

use crate::reference::{Rule, Voter};

pub struct Oracle {
    rep: SyncRep,
    ceiling: AtomicU64,
    record: Mutex<Record>,
}

#[derive(Debug, Default)]
struct Record {
    /// Each of these two has a second value while a call that changes it is in flight.
    policies: Vec<Option<Rule>>,
    /// By connection: its name, and its vote, with 0 for none.
    votes: BTreeMap<u64, (&'static str, Vec<u64>)>,
    is_closed: bool,
    /// Kept for the end, since a standby's thread that panicked would strand the commits.
    faults: Vec<String>,
}

impl Record {
    fn possible_decisions(&self) -> Vec<u64> {
        let mut mixes = vec![Vec::new()];
        for (name, votes) in self.votes.values() {
            let with = |voters: &Vec<Voter>, &position: &u64| {
                let voter =
                    Voter { name: (*name).into(), identity: (*name).into(), slot: 0, position };
                voters.iter().cloned().chain((position > 0).then_some(voter)).collect()
            };
            mixes = mixes.iter().flat_map(|mix| votes.iter().map(|vote| with(mix, vote))).collect();
        }
        let decide = |rule: &Option<Rule>, voters| rule.as_ref()?.decide(voters);
        let decisions =
            self.policies.iter().flat_map(|rule| mixes.iter().map(|mix| decide(rule, mix)));
        decisions.map(Option::unwrap_or_default).collect()
    }
}

impl Oracle {
    pub fn new(rep: &SyncRep, policy: &str) -> Self {
        let record = Record { policies: vec![Rule::parse(policy)], ..Record::default() };
        Self { rep: rep.clone(), ceiling: AtomicU64::new(0), record: Mutex::new(record) }
    }

    pub fn ceiling(&self) -> Lsn {
        self.ceiling.load(SeqCst).into()
    }

    pub fn faults(&self) -> Vec<String> {
        self.record.lock().unwrap().faults.clone()
    }

    /// Only one thread may call this.
    pub fn set_policy(&self, text: &str) {
        self.watch(
            |record| record.policies.push(Rule::parse(text)),
            || _ = self.rep.set_policy(text.parse().unwrap()),
            |record| _ = record.policies.remove(0),
        );
    }

    pub fn close(&self) {
        self.watch(|record| record.is_closed = true, || self.rep.close(), |_| ());
    }

    fn watch(
        &self,
        begin: impl FnOnce(&mut Record),
        call: impl FnOnce(),
        end: impl FnOnce(&mut Record),
    ) {
        let mut record = self.record.lock().unwrap();
        begin(&mut record);
        self.ceiling.fetch_max(record.possible_decisions().into_iter().max().unwrap(), SeqCst);
        drop(record);

        call();

        let mut record = self.record.lock().unwrap();
        end(&mut record);
        let least = match record.possible_decisions()[..] {
            [only] if !record.is_closed => only,
            _ => 0,
        };
        for level in Level::ALL {
            let (actual, allowed) = (self.rep.watermark(level), least.into()..=self.ceiling());
            if !allowed.contains(&actual) && record.faults.len() < 3 {
                let Record { policies, votes, .. } = &*record;
                let fault =
                    format!("{level} is {actual}, not in {allowed:?}: {policies:?} {votes:?}");
                record.faults.push(fault);
            }
        }
    }
}

/// A connection whose calls the oracle sees. It starts in catch-up.
pub struct Watched<'a> {
    oracle: &'a Oracle,
    /// Taken by `drop`.
    handle: Option<SenderHandle>,
    connection: u64,
    state: State,
    position: u64,
}

impl<'a> Watched<'a> {
    pub fn connect(oracle: &'a Oracle, name: &'static str) -> Self {
        let handle = oracle.rep.register(Standby::new(name).state(State::Catchup)).unwrap();
        let connection = handle.snapshot().connection().get();
        oracle.record.lock().unwrap().votes.insert(connection, (name, vec![0]));
        Self { oracle, handle: Some(handle), connection, state: State::Catchup, position: 0 }
    }

    pub fn is_streaming(&self) -> bool {
        self.state == State::Streaming
    }

    pub fn reply(&mut self, position: u64) {
        self.position = position;
        self.watch(|handle| {
            handle.as_mut().unwrap().reply(Positions::all(position.into())).unwrap()
        });
    }

    pub fn set_state(&mut self, state: State) {
        self.state = state;
        self.watch(|handle| handle.as_mut().unwrap().set_state(state));
    }

    fn watch(&mut self, call: impl FnOnce(&mut Option<SenderHandle>)) {
        let (connection, vote) =
            (self.connection, if self.is_streaming() { self.position } else { 0 });
        self.oracle.watch(
            |record| record.votes.get_mut(&connection).unwrap().1.push(vote),
            || call(&mut self.handle),
            |record| _ = record.votes.get_mut(&connection).unwrap().1.remove(0),
        );
    }
}

impl Drop for Watched<'_> {
    fn drop(&mut self) {
        self.position = 0;
        self.watch(|handle| *handle = None);
        self.oracle.record.lock().unwrap().votes.remove(&self.connection);
    }
}
