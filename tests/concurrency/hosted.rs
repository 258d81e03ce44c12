//! Decisions over a host's own slots, beside a coordinator that is told the same.

use std::collections::BTreeMap;

use fastrand::Rng;
use support::counting::allocations;
use support::host::{Memory, Process};
use support::reference::{Rule, random_name};
use support::*;
use syncrep::hosted::Decider;
use syncrep::{Kind, Level, Lsn, SenderHandle, Standby, State, SyncRep};

const SLOTS: usize = 6;

struct Twins {
    rep: SyncRep,
    memory: Memory,
    connections: BTreeMap<usize, (SenderHandle, Process)>,
}

impl Twins {
    fn step(&mut self, rng: &mut Rng) {
        let state = rng.choice([State::Catchup, State::Stopping, State::Streaming]).unwrap();
        let (slot, wal_end) = (rng.usize(..SLOTS), self.rep.wal_end().get());
        match (rng.u8(..100), self.connections.get_mut(&slot)) {
            (..3, _) => {
                let text = if rng.u8(..8) > 0 { Rule::random(rng).to_string() } else { "".into() };
                self.rep.set_policy(policy(&text));
                self.memory.set_policy(&text);
            }
            (..13, _) => {
                self.rep.advance_wal_end((wal_end + 5).into());
                self.memory.write_wal(wal_end + 5);
            }
            (_, None) => {
                let kind = if rng.bool() { Kind::Physical } else { Kind::Logical };
                let mut standby = Standby::new(random_name(rng)).kind(kind);
                if rng.u8(..3) == 0 {
                    standby = standby.identity(random_name(rng));
                }
                let handle = self.rep.register(standby.clone().state(state)).unwrap();
                let slot = handle.snapshot().slot();
                self.connections.insert(slot, (handle, self.memory.connect(slot, standby, state)));
            }
            (..17, Some(_)) => self.connections.remove(&slot).unwrap().1.disconnect(),
            (..22, Some((handle, process))) => {
                handle.set_state(state);
                process.set_state(state);
            }
            (..25, Some((handle, process))) => {
                let voting = rng.u8(..4) > 0;
                handle.set_voting(voting);
                process.set_voting(voting);
            }
            (_, Some((handle, process))) => {
                // Never all zeros, which a host's slot cannot tell from no reply.
                let [write, flush, apply] = [1, 0, 0].map(|least| match rng.u8(..20) {
                    0 => least,
                    _ => rng.u64(wal_end - 8..=wal_end + 1),
                });
                let reply = positions(write, flush, apply);
                assert_eq!(process.decider.reply(slot, reply), handle.reply(reply));
            }
        }
    }
}

#[test]
fn random_histories_go_as_in_a_coordinator() {
    let (mut rises, mut established) = (0, 0);
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let text = Rule::random(&mut rng).to_string();
        let rep = SyncRep::new(policy(&text), Lsn::new(20), SLOTS).unwrap();
        let mut twins =
            Twins { rep, memory: Memory::new(&text, 20, SLOTS), connections: BTreeMap::new() };
        let mut observer = Decider::new(twins.memory.clone());
        for step in 0..400 {
            let before = flushed(&twins.rep);
            twins.step(&mut rng);
            let (Twins { rep, memory, .. }, view) = (&twins, observer.view());
            for level in Level::ALL {
                assert_eq!(memory.watermark(level), rep.watermark(level).get(), "{seed} {step}");
            }
            assert_eq!((view.policy(), view.snapshots()), (&rep.policy(), &rep.snapshots()));
            assert_eq!(view.policy_version(), rep.status().policy_version());
            assert!(!view.is_established() || rep.is_established(), "{seed} {step}");
            rises += usize::from(flushed(rep) > before);
            established += usize::from(view.is_established());
        }
    }
    assert!(rises > 1000 && established > 1000, "too little happened: {rises}, {established}");
}

#[test]
fn a_policy_is_established_when_its_own_standbys_have_the_earlier_wal() {
    let memory = Memory::new("a", 100, 2);
    let is_established = || Decider::new(memory.clone()).view().is_established();
    let [_a, mut b] = [memory.connect_at(0, "a", 100), memory.connect_at(1, "b", 10)];
    assert!(is_established());
    memory.set_policy("b");
    b.reply(99);
    memory.write_wal(200);
    assert!(!is_established());
    b.reply(100);
    assert!(is_established());
}

#[test]
fn a_reply_in_steady_state_allocates_nothing() {
    for text in ["ANY 2 (a, b, c)", "FIRST 2 (*)", "ANY 2 (ALL (a, b), ANY 1 (b, c), d)"] {
        let memory = Memory::new(text, 1000, 5);
        let names = ["a", "b", "c", "d", "a"].into_iter().enumerate();
        let mut processes: Vec<_> =
            names.map(|(slot, name)| memory.connect_at(slot, name, 1)).collect();
        let mut round = |offset| processes.iter_mut().for_each(|process| process.reply(offset));
        round(2);
        let before = allocations();
        (3..=1000).for_each(round);
        assert_eq!((allocations() - before, memory.watermark(Level::Apply)), (0, 1000), "{text}");
    }
}
