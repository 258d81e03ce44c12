//! A host whose shared memory is an `Arc`. The loom models use it too, so whoever includes this file
//! names the library, and supplies its mutex and its atomic.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::library::hosted::{Counters, Decider, Host, SlotCopy};
use super::library::{ConnectionId, Level, Lsn, Policy, Positions, Standby, State};
use super::{AtomicU64, Mutex};

struct Shared {
    counters: Counters,
    policy: Mutex<Policy>,
    slots: Vec<Mutex<Option<(Standby, SlotCopy)>>>,
    wal_end: AtomicU64,
    /// Always the standard library's, so that to loom it orders nothing.
    watermarks: std::sync::Mutex<[u64; 3]>,
}

#[derive(Clone)]
pub struct Memory(Arc<Shared>);

impl Memory {
    pub fn new(policy: &str, wal_end: u64, slots: usize) -> Self {
        Self(Arc::new(Shared {
            counters: Counters::new(),
            policy: Mutex::new(policy.parse().unwrap()),
            slots: (0..slots).map(|_| Mutex::new(None)).collect(),
            wal_end: AtomicU64::new(wal_end),
            watermarks: Default::default(),
        }))
    }

    pub fn write_wal(&self, end: u64) {
        self.0.wal_end.store(end, Ordering::Release);
    }

    pub fn watermark(&self, level: Level) -> u64 {
        self.0.watermarks.lock().unwrap()[level as usize]
    }

    pub fn set_policy(&self, text: &str) {
        let mut policy = self.0.policy.lock().unwrap();
        *policy = text.parse().unwrap();
        self.0.counters.next_policy_version();
        drop(policy);
        Decider::new(self.clone()).changed();
    }

    pub fn connect(&self, slot: usize, standby: Standby, state: State) -> Process {
        let copy = SlotCopy::new(self.0.counters.next_connection(), state);
        self.fill(slot, standby, copy)
    }

    pub fn connect_at(&self, slot: usize, name: &str, offset: u64) -> Process {
        let mut process = self.connect(slot, Standby::new(name), State::Streaming);
        process.decider.reply(slot, Positions::all(offset.into())).unwrap();
        process
    }

    /// Like `connect_at`, but the first reply is stored before `changed` is called for the connection.
    pub fn connect_and_reply_at_once(&self, slot: usize, name: &str, offset: u64) {
        let copy = SlotCopy::new(self.0.counters.next_connection(), State::Streaming);
        *self.0.slots[slot].lock().unwrap() = Some((Standby::new(name), copy));
        let mut decider = Decider::new(self.clone());
        decider.reply(slot, Positions::all(offset.into())).unwrap();
        decider.changed();
    }

    fn fill(&self, slot: usize, standby: Standby, copy: SlotCopy) -> Process {
        let mut process = Process { decider: Decider::new(self.clone()), slot };
        process.change(|contents| *contents = Some((standby, copy)));
        process
    }
}

impl Host for Memory {
    fn counters(&self) -> &Counters {
        &self.0.counters
    }

    fn policy(&self) -> Policy {
        self.0.policy.lock().unwrap().clone()
    }

    fn slots(&self) -> usize {
        self.0.slots.len()
    }

    fn standby(&self, slot: usize) -> Option<(ConnectionId, Standby)> {
        let (standby, copy) = self.0.slots[slot].lock().unwrap().clone()?;
        Some((copy.connection(), standby))
    }

    fn copy(&self, slot: usize) -> Option<SlotCopy> {
        self.0.slots[slot].lock().unwrap().as_ref().map(|(_, copy)| *copy)
    }

    fn store(&self, slot: usize, contents: SlotCopy) {
        self.0.slots[slot].lock().unwrap().as_mut().unwrap().1 = contents;
    }

    fn wal_end(&self) -> Lsn {
        self.0.wal_end.load(Ordering::Acquire).into()
    }

    fn release(&self, decision: Positions) {
        for (watermark, level) in self.0.watermarks.lock().unwrap().iter_mut().zip(Level::ALL) {
            *watermark = decision.get(level).get().max(*watermark);
        }
    }
}

/// The process that serves one standby.
pub struct Process {
    pub decider: Decider<Memory>,
    pub slot: usize,
}

impl Process {
    pub fn reply(&mut self, offset: u64) {
        self.decider.reply(self.slot, Positions::all(offset.into())).unwrap();
    }

    pub fn set_state(&mut self, state: State) {
        self.change(|contents| contents.iter_mut().for_each(|it| it.1 = it.1.with_state(state)));
    }

    pub fn set_voting(&mut self, voting: bool) {
        self.change(|contents| {
            contents.iter_mut().for_each(|it| it.0 = it.0.clone().voting(voting))
        });
    }

    pub fn disconnect(mut self) {
        self.change(|contents| *contents = None);
    }

    fn change(&mut self, change: impl FnOnce(&mut Option<(Standby, SlotCopy)>)) {
        change(&mut self.decider.host().0.slots[self.slot].lock().unwrap());
        self.decider.changed();
    }
}
