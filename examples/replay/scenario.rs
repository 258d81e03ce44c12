//! Plays a scenario through the public API. tests/data/README.md describes the format.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Wake, Waker};

use serde::{Deserialize, Serialize};
use syncrep::{
    Confirmed, Level, Lsn, Policy, Positions, SenderHandle, Standby, State, SyncRep, Unconfirmed,
    Wait,
};

#[derive(Deserialize)]
pub struct Scenario {
    pub name: String,
    pub steps: Vec<Step>,
}

#[derive(Deserialize)]
pub struct Step {
    #[serde(flatten)]
    op: Op,
    refused: Option<bool>,
    outcomes: Option<BTreeMap<String, String>>,
    settled: Option<Vec<u64>>,
    standbys: Option<Vec<Row>>,
}

#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
enum Op {
    Config {
        value: String,
    },
    Connect {
        id: u64,
        name: String,
        identity: Option<String>,
        voting: Option<bool>,
        state: Option<String>,
    },
    Disconnect {
        id: u64,
    },
    Reply {
        id: u64,
        write: u64,
        flush: u64,
        apply: u64,
    },
    State {
        id: u64,
        state: String,
    },
    WalEnd {
        lsn: u64,
    },
    Wait {
        id: u64,
        mode: String,
        lsn: u64,
    },
    Cancel {
        id: u64,
    },
    Close,
}

/// What followed a step.
#[derive(Serialize)]
pub struct Observed {
    pub refused: bool,
    pub outcomes: BTreeMap<u64, &'static str>,
    pub standbys: Vec<Row>,
}

#[derive(Debug, PartialEq, Deserialize, Serialize)]
pub struct Row {
    pub id: u64,
    pub priority: u32,
    pub sync_state: String,
}

impl Scenario {
    /// Fails if a step makes no sense, as a reply from a standby that is not connected does.
    pub fn play(&self) -> Result<Vec<Observed>, String> {
        let bounded = self.steps.iter().any(|step| matches!(step.op, Op::WalEnd { .. }));
        let wal_end = if bounded { Lsn::ZERO } else { Lsn::MAX };
        let mut player = Player {
            rep: SyncRep::new(Policy::empty(), wal_end, 1024).map_err(|e| e.to_string())?,
            senders: BTreeMap::new(),
            waits: BTreeMap::new(),
            outcomes: BTreeMap::new(),
        };
        let steps = (1..).zip(&self.steps).map(|(number, step)| {
            let refused = player.apply(&step.op).map_err(|e| format!("step {number}: {e}"))?;
            Ok(player.observe(refused))
        });
        steps.collect()
    }

    /// Where `observed` is not what the scenario expects.
    pub fn differences(&self, observed: &[Observed]) -> Vec<String> {
        let mut differences = Vec::new();
        for (number, (step, seen)) in (1..).zip(self.steps.iter().zip(observed)) {
            let settled: Vec<u64> = seen.outcomes.keys().copied().collect();
            let outcomes = seen.outcomes.iter().map(|(id, how)| (id.to_string(), how.to_string()));
            let found = [
                differ("refused", &step.refused, &seen.refused),
                differ("outcomes", &step.outcomes, &outcomes.collect()),
                differ("settled", &step.settled, &settled),
                differ("standbys", &step.standbys, &seen.standbys),
            ];
            let found = found.into_iter().flatten();
            differences.extend(found.map(|what| format!("{:?}, step {number}: {what}", self.name)));
        }
        differences
    }
}

fn differ<T: PartialEq + Serialize>(field: &str, expected: &Option<T>, got: &T) -> Option<String> {
    let expected = expected.as_ref().filter(|&expected| expected != got)?;
    let (expected, got) = (serde_json::json!(expected), serde_json::json!(got));
    Some(format!("{field} should be {expected}, but is {got}"))
}

struct Player {
    rep: SyncRep,
    senders: BTreeMap<u64, SenderHandle>,
    waits: BTreeMap<u64, (Wait, Arc<Latch>)>,
    outcomes: BTreeMap<u64, &'static str>,
}

/// A wait is polled only when this is set, so a lost wake-up shows as a difference.
struct Latch(AtomicBool);

impl Wake for Latch {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::SeqCst);
    }
}

impl Player {
    /// Returns whether the library refused.
    fn apply(&mut self, op: &Op) -> Result<bool, String> {
        match op {
            Op::Config { value } => {
                return Ok(value.parse().map(|policy| self.rep.set_policy(policy)).is_err());
            }
            Op::Connect { id, name, identity, voting, state } => {
                if self.senders.contains_key(id) {
                    return Err(format!("standby {id} is already connected"));
                }
                let mut standby = Standby::new(name)
                    .voting(voting.unwrap_or(true))
                    .state(state.as_deref().map_or(Ok(State::Streaming), parse_state)?);
                if let Some(identity) = identity {
                    standby = standby.identity(identity);
                }
                let sender = self.rep.register(standby);
                return Ok(sender.map(|sender| self.senders.insert(*id, sender)).is_err());
            }
            &Op::Reply { id, write, flush, apply } => {
                let positions = Positions::new(write.into(), flush.into(), apply.into());
                return Ok(self.sender(id)?.reply(positions).is_err());
            }
            Op::Disconnect { id } => {
                self.sender(*id)?;
                self.senders.remove(id);
            }
            Op::State { id, state } => self.sender(*id)?.set_state(parse_state(state)?),
            &Op::WalEnd { lsn } => self.rep.advance_wal_end(lsn.into()),
            Op::Wait { id, mode, lsn } => {
                let wait = self.rep.wait(Lsn::new(*lsn), named(&Level::ALL, mode)?);
                let latch = Arc::new(Latch(AtomicBool::new(true)));
                if self.waits.insert(*id, (wait, latch)).is_some() {
                    return Err(format!("wait {id} has already started"));
                }
            }
            Op::Cancel { id } => {
                let (wait, _) = self.waits.get_mut(id).ok_or(format!("no wait {id}"))?;
                self.outcomes.insert(*id, outcome_name(wait.cancel()));
            }
            Op::Close => self.rep.close(),
        }
        Ok(false)
    }

    fn sender(&mut self, id: u64) -> Result<&mut SenderHandle, String> {
        self.senders.get_mut(&id).ok_or_else(|| format!("standby {id} is not connected"))
    }

    fn observe(&mut self, refused: bool) -> Observed {
        for (&id, (wait, latch)) in &mut self.waits {
            if !latch.0.swap(false, Ordering::SeqCst) {
                continue;
            }
            if let Poll::Ready(outcome) = wait.poll_with(&Waker::from(Arc::clone(latch))) {
                self.outcomes.insert(id, outcome_name(outcome));
            }
        }
        // Only now, since reading the status would deliver a wake-up that a step had lost.
        let status = self.rep.status();
        let rows: BTreeMap<_, _> =
            status.standbys().iter().map(|row| (row.snapshot().connection(), row)).collect();
        let standbys = self.senders.iter().map(|(&id, sender)| {
            let row = rows[&sender.snapshot().connection()];
            Row { id, priority: row.priority(), sync_state: row.sync_state().to_string() }
        });
        Observed { refused, outcomes: self.outcomes.clone(), standbys: standbys.collect() }
    }
}

fn parse_state(name: &str) -> Result<State, String> {
    use State::{Backup, Catchup, Startup, Stopping, Streaming};
    named(&[Startup, Backup, Catchup, Streaming, Stopping], name)
}

fn named<T: Copy + ToString>(choices: &[T], name: &str) -> Result<T, String> {
    let names: Vec<String> = choices.iter().map(T::to_string).collect();
    let index = names.iter().position(|choice| choice == name);
    index.map(|index| choices[index]).ok_or_else(|| format!("{name:?} is not one of {names:?}"))
}

fn outcome_name(outcome: Result<Confirmed, Unconfirmed>) -> &'static str {
    match outcome {
        Ok(_) => "confirmed",
        Err(Unconfirmed::NotRequired) => "not_required",
        Err(Unconfirmed::Closed) => "closed",
        Err(Unconfirmed::Cancelled) => "cancelled",
        Err(_) => "unconfirmed",
    }
}
