//! Seeded random inputs against a naive reading of the release rules.

use std::collections::BTreeMap;

use fastrand::Rng;
use support::reference::{Rule, Voter, random_name};
use support::*;
use syncrep::{
    Level, Lsn, Policy, Positions, SenderHandle, Snapshots, Standby, State, SyncRep, Unconfirmed,
    Wait,
};

const SLOTS: usize = 8;

struct Connection {
    handle: SenderHandle,
    name: String,
    identity: String,
    state: State,
    voting: bool,
    positions: Positions,
}

struct Commit {
    wait: Wait,
    wakes: Wakes,
    expected: Option<Result<(), Unconfirmed>>,
}

/// A coordinator, and beside it what the rules say that it should hold.
struct Trial {
    rep: SyncRep,
    rule: Option<Rule>,
    connections: BTreeMap<usize, Connection>,
    commits: Vec<Commit>,
    wal_end: u64,
    watermarks: [u64; 3],
    inherited: u64,
    established: bool,
    closed: bool,
}

impl Trial {
    fn step(&mut self, rng: &mut Rng) {
        use State::{Backup, Catchup, Startup, Stopping, Streaming};
        let state = rng.choice([Startup, Backup, Catchup, Stopping, Streaming, Streaming]).unwrap();
        let slot = rng.usize(..SLOTS);
        match (rng.u16(..1000), self.connections.get_mut(&slot)) {
            (0, _) => {
                self.rep.close();
                self.closed = true;
            }
            (..30, _) => {
                self.rule = (rng.u8(..8) > 0).then(|| Rule::random(rng));
                self.rep.set_policy(
                    self.rule.as_ref().map_or(Policy::empty(), |rule| policy(&rule.to_string())),
                );
                (self.inherited, self.established) = (self.wal_end, false);
            }
            (..130, _) => {
                self.wal_end += rng.u64(..10);
                self.rep.advance_wal_end(self.wal_end.into());
            }
            (..250, _) => {
                let wait =
                    self.rep.wait(rng.u64(self.recent()).into(), rng.choice(Level::ALL).unwrap());
                let mut commit = Commit { wait, wakes: Wakes::default(), expected: None };
                if commit.wait.poll_with(&commit.wakes.waker()).is_ready() {
                    commit.wakes.waker().wake();
                }
                self.commits.push(commit);
            }
            (..270, _) if !self.commits.is_empty() => {
                let index = rng.usize(..self.commits.len());
                assert_eq!(
                    self.commits[index].wait.canceller().cancel(),
                    Err(Unconfirmed::Cancelled)
                );
                self.commits[index].expected = Some(Err(Unconfirmed::Cancelled));
            }
            (_, None) => self.connect(rng, if rng.clone().bool() { state } else { Streaming }),
            (..310, Some(_)) => drop(self.connections.remove(&slot)),
            (..350, Some(connection)) => {
                connection.state = state;
                connection.handle.set_state(state);
            }
            (..370, Some(connection)) => {
                connection.voting = rng.u8(..4) > 0;
                connection.handle.set_voting(connection.voting);
            }
            (_, Some(connection)) => {
                let recent = self.wal_end.saturating_sub(15)..=self.wal_end + 1;
                let [write, flush, apply] =
                    [(); 3].map(|()| if rng.u8(..20) == 0 { 0 } else { rng.u64(recent.clone()) });
                let reply = positions(write, flush, apply);
                let accepted = connection.handle.reply(reply).is_ok();
                assert_eq!(accepted, write.max(flush).max(apply) <= self.wal_end);
                connection.positions = if accepted { reply } else { connection.positions };
            }
        }
    }

    fn recent(&self) -> std::ops::RangeInclusive<u64> {
        self.wal_end.saturating_sub(10)..=self.wal_end + 5
    }

    fn connect(&mut self, rng: &mut Rng, state: State) {
        let name = random_name(rng);
        let (mut standby, mut identity) = (Standby::new(&name).state(state), name.to_lowercase());
        if rng.u8(..3) == 0 {
            identity = random_name(rng);
            standby = standby.identity(&identity);
        }
        let slot = (0..).find(|slot| !self.connections.contains_key(slot)).unwrap();
        let handle = self.rep.register(standby).unwrap();
        let connection =
            Connection { handle, name, identity, state, voting: true, positions: at(0) };
        self.connections.insert(slot, connection);
    }

    fn decide(&self, level: Level) -> Option<u64> {
        let voters: Vec<_> = (self.connections.iter())
            .filter(|(_, c)| c.voting && matches!(c.state, State::Streaming | State::Stopping))
            .filter(|(_, c)| c.positions.get(Level::Flush) != Lsn::ZERO)
            .map(|(&slot, c)| Voter {
                name: c.name.clone(),
                identity: c.identity.clone(),
                slot,
                position: c.positions.get(level).get(),
            })
            .collect();
        self.rule.as_ref()?.decide(&voters)
    }

    /// Returns how many waits were confirmed.
    fn check(&mut self, context: &dyn std::fmt::Debug) -> usize {
        let pure = self.rep.policy().decide(&self.rep.snapshots());
        for level in Level::ALL {
            let decision = self.decide(level);
            assert_eq!(pure.map(|positions| positions.get(level).get()), decision, "{context:?}");
            let decision = decision.filter(|_| !self.closed);
            let watermark = &mut self.watermarks[level as usize];
            *watermark = decision.unwrap_or(0).max(*watermark);
            assert_eq!(self.rep.watermark(level).get(), *watermark, "{context:?}");
            self.established |= level == Level::Flush && decision >= Some(self.inherited);
        }
        assert_eq!(self.rep.is_established(), self.established, "{context:?}");

        let mut confirmed = 0;
        self.commits.retain_mut(|Commit { wait, wakes, expected }| {
            let reached = wait.lsn().get() <= self.watermarks[wait.level() as usize];
            let expected = expected
                .or(reached.then_some(Ok(())))
                .or(self.closed.then_some(Err(Unconfirmed::Closed)))
                .or(self.rule.is_none().then_some(Err(Unconfirmed::NotRequired)));
            assert_eq!(wakes.count(), usize::from(expected.is_some()), "{context:?}");
            assert!(expected.is_none() || peek(wait) == expected, "{context:?}");
            confirmed += usize::from(expected == Some(Ok(())));
            expected.is_none()
        });
        let status = self.rep.status();
        let waiting: u64 = Level::ALL.map(|level| status.waits(level).waiting()).iter().sum();
        assert_eq!(waiting, self.commits.len() as u64, "{context:?}");
        confirmed
    }
}

#[test]
fn random_histories_follow_the_rules() {
    let mut confirmed = 0;
    for seed in 0..150 {
        let mut rng = Rng::with_seed(seed);
        let rule = Rule::random(&mut rng);
        let mut trial = Trial {
            rep: SyncRep::new(policy(&rule.to_string()), Lsn::new(20), SLOTS).unwrap(),
            rule: Some(rule),
            connections: BTreeMap::new(),
            commits: Vec::new(),
            wal_end: 20,
            watermarks: [0; 3],
            inherited: 20,
            established: false,
            closed: false,
        };
        for step in 0..400 {
            trial.step(&mut rng);
            confirmed += trial.check(&(seed, step, trial.rep.policy()));
        }
    }
    assert!(confirmed > 1000, "the histories confirm too little to prove much: {confirmed}");
}

#[test]
fn whatever_parses_prints_back() {
    const PIECES: &[&str] = &[
        "a", "B", "any", "FIRST", "all", "ANY 1 (", "ALL(", "2", "(", ")", ")", ",", ",", " ",
        "\"", "\"\"", "*", "é", "$", "-", "\n", "\u{a0}",
    ];
    let mut rng = Rng::with_seed(1);
    let mut parsed = 0;
    for _ in 0..30_000 {
        let soup: String = (0..rng.usize(..7)).map(|_| *rng.choice(PIECES).unwrap()).collect();
        let named = Rule::Any(1, vec![Rule::Name(soup.clone())]).to_string();
        assert_eq!(policy(&named), policy(&format!("ANY 1 ({})", Policy::quote(&soup))));
        for text in [soup, named, Rule::random(&mut rng).to_string()] {
            match text.parse::<Policy>() {
                Ok(original) => {
                    assert_eq!(policy(&original.to_string()), original);
                    parsed += 1;
                }
                Err(error) => assert!(text.is_char_boundary(error.offset()), "{text:?}"),
            }
        }
    }
    assert!(parsed > 61_000);
}

/// Either way, since a vote below the decision is surplus, and one above it is only as good.
#[test]
fn a_surplus_vote_changes_nothing() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..2000 {
        let mut offsets: Vec<u64> = (0..rng.usize(1..40)).map(|_| rng.u64(2..50)).collect();
        let count = rng.usize(1..=offsets.len());
        let decide = |method: &str, offsets: &[u64]| {
            let standbys =
                (0..).zip(offsets).map(|(n, &lsn)| (Standby::new(format!("s{n}")), at(lsn)));
            let decision =
                policy(&format!("{method} {count} (*)")).decide(&Snapshots::from_iter(standbys));
            decision.unwrap().get(Level::Flush).get()
        };
        let (any, first) = (decide("ANY", &offsets), decide("FIRST", &offsets));

        offsets.push(rng.u64(1..=any));
        assert_eq!((decide("ANY", &offsets), decide("FIRST", &offsets)), (any, first));
        for offset in offsets.iter_mut().filter(|offset| **offset != any) {
            *offset = if *offset < any { rng.u64(1..any) } else { rng.u64(any..99) };
        }
        assert_eq!(decide("ANY", &offsets), any);
    }
}
