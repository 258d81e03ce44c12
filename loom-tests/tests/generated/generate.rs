//! Makes a program from a seed. It knows which calls are possible, and nothing of any race.

use fastrand::Rng;
use syncrep_modelled::State;

use crate::program::{Call, Peer, Program, WaitId};
use crate::serial::Serial;

const POLICIES: [&str; 12] = [
    "ANY 1 (a, b)",
    "ANY 2 (a, b)",
    "ANY 2 (a, b, c)",
    "ANY 2 (*)",
    "FIRST 1 (a, b, c)",
    "FIRST 1 (c, b, a)",
    "FIRST 2 (a, b, c)",
    "FIRST 1 (*)",
    "ALL (a, b)",
    "ALL (ANY 1 (a, c), b)",
    "FIRST 1 (ALL (a, b), c)",
    "ANY 1 (FIRST 1 (a, b), ALL (b, c))",
];

/// Where the WAL ends when the threads start, unless it is empty. A reply beyond needs new WAL.
const WAL_END: u64 = 100;

/// How often each kind of call is drawn. Even weights would seldom put related calls together.
#[derive(Clone, Copy)]
struct Mix {
    higher_reply: u32,
    lower_reply: u32,
    candidacy: u32,
    policy: u32,
    empty_policy: u32,
    wal: u32,
    wait: u32,
    cancel: u32,
    close: u32,
}

const REPLIES: Mix = Mix {
    higher_reply: 6,
    lower_reply: 0,
    candidacy: 0,
    policy: 0,
    empty_policy: 0,
    wal: 0,
    wait: 0,
    cancel: 0,
    close: 0,
};

const MIXES: [Mix; 5] = [
    Mix { lower_reply: 1, candidacy: 2, ..REPLIES },
    Mix { lower_reply: 2, candidacy: 4, ..REPLIES },
    Mix { lower_reply: 1, candidacy: 1, policy: 5, wal: 2, wait: 1, ..REPLIES },
    Mix { policy: 3, empty_policy: 3, wait: 4, cancel: 3, close: 1, ..REPLIES },
    Mix { lower_reply: 1, candidacy: 2, wal: 1, wait: 4, cancel: 3, close: 2, ..REPLIES },
];

pub fn program(seed: u64) -> Program {
    let mut rng = Rng::with_seed(seed);
    let mix = rng.choice(MIXES).unwrap();
    let mut peers = vec![Peer::A, Peer::B, Peer::C];
    peers.extend([Peer::SecondA, Peer::AliasOfA, Peer::Z].get(rng.usize(..8)));
    rng.shuffle(&mut peers);
    let mut program = scene(&mut rng, &peers, mix);

    let lengths = match rng.u8(..8) {
        0 => vec![1, rng.usize(1..=2)],
        1..7 => vec![1, 3],
        _ => vec![1, 1, 1],
    };
    // Each thread has a connection of its own, and the last has all that are left.
    rng.shuffle(&mut peers);
    for (thread, &length) in lengths.iter().enumerate() {
        let own =
            if thread + 1 == lengths.len() { &peers[thread..] } else { &peers[thread..=thread] };
        let mut state = Serial::new(&program);
        let calls: Vec<_> = (0..length)
            .map(|index| {
                let new_wait = (10 * (thread + 1) + index) as WaitId;
                let mut draws =
                    std::iter::repeat_with(|| draw(&mut rng, mix, &state, own, new_wait));
                let call = draws.find_map(|call| call).unwrap();
                state.call(call);
                call
            })
            .collect();
        program = program.thread(calls);
    }
    if rng.u8(..4) == 0 { program.clocked() } else { program }
}

/// The state in which the threads start.
fn scene(rng: &mut Rng, peers: &[Peer], mix: Mix) -> Program {
    let is_policy_empty = mix.empty_policy > 0 && rng.u8(..5) == 0;
    let policy = if is_policy_empty { "" } else { rng.choice(POLICIES).unwrap() };
    // The less WAL the policy inherits, the sooner it is established.
    let inherited_wal = rng.choice([0, 0, 10, 10, 10, 30, WAL_END]).unwrap();
    let mut calls = vec![Call::AdvanceWal(WAL_END)];
    for &peer in peers {
        let reply = Call::Reply(peer, positions(rng, |rng| rng.choice([10, 10, 10, 50]).unwrap()));
        let connect = Call::Connect(peer);
        calls.extend(match rng.u8(..12) {
            0 => vec![],
            1 | 2 => vec![connect],
            3 => vec![connect, Call::SetState(peer, State::Catchup), reply],
            4 => vec![connect, Call::SetVoting(peer, false), reply],
            _ => vec![connect, reply],
        });
    }
    for id in 0..if mix.wait > 0 { rng.u8(..=2) } else { 0 } {
        calls.push(wait(rng, id));
    }
    Program::new(policy, inherited_wal).setup(calls)
}

/// Mostly a flush alone, since each level that moves multiplies the executions.
fn positions(rng: &mut Rng, mut position: impl FnMut(&mut Rng) -> u64) -> [u64; 3] {
    match rng.u8(..10) {
        0 | 1 => [position(rng); 3],
        2 => [position(rng), position(rng), 0],
        _ => [0, position(rng), 0],
    }
}

fn wait(rng: &mut Rng, id: WaitId) -> Call {
    match rng.choice([None, Some(20), Some(21), Some(50), Some(WAL_END)]).unwrap() {
        Some(lsn) => Call::Wait(id, lsn),
        None => Call::WaitEstablished(id),
    }
}

/// A call that a thread with the connections `own` could make in `state`, if the draw gives one.
fn draw(rng: &mut Rng, mix: Mix, state: &Serial, own: &[Peer], new_wait: WaitId) -> Option<Call> {
    let peer = *rng.choice(own)?;
    let connection = state.connections.get(&peer);
    let last_reply = connection.and_then(|c| c.reply).unwrap_or_default();

    let mut lot = rng.u32(..32);
    let mut is_drawn = |weight: u32| lot.checked_sub(weight).inspect(|&rest| lot = rest).is_none();
    Some(if is_drawn(mix.higher_reply) {
        let Some(_) = connection else { return Some(Call::Connect(peer)) };
        let beyond_wal = if mix.wal > 0 { 2 * WAL_END } else { WAL_END };
        let steps = [20, 50, WAL_END, beyond_wal].into_iter().filter(|&lsn| lsn > last_reply[1]);
        let steps: Vec<_> = steps.collect();
        steps.first()?;
        let reply = positions(rng, |rng| *rng.choice(&steps).unwrap());
        Call::Reply(peer, [0, 1, 2].map(|level| reply[level].max(last_reply[level])))
    } else if is_drawn(mix.lower_reply) {
        connection?;
        let cap = rng.choice([0, 5])?;
        Call::Reply(peer, last_reply.map(|lsn| lsn.min(cap)))
    } else if is_drawn(mix.candidacy) {
        match (connection, rng.u8(..3)) {
            (None, _) => Call::Connect(peer),
            (Some(c), _) if c.state == State::Catchup => Call::SetState(peer, State::Streaming),
            (Some(c), _) if !c.voting => Call::SetVoting(peer, true),
            (Some(_), 0) => Call::SetState(peer, rng.choice([State::Catchup, State::Stopping])?),
            (Some(_), 1) => Call::SetVoting(peer, false),
            (Some(_), _) => Call::Disconnect(peer),
        }
    } else if is_drawn(mix.policy) {
        Call::SetPolicy(rng.choice(POLICIES)?)
    } else if is_drawn(mix.empty_policy) {
        Call::SetPolicy("")
    } else if is_drawn(mix.wal) {
        Call::AdvanceWal(state.wal_end + WAL_END)
    } else if is_drawn(mix.wait) {
        wait(rng, new_wait)
    } else if is_drawn(mix.cancel) {
        Call::Cancel(rng.choice(state.waits().collect::<Vec<_>>())?)
    } else {
        is_drawn(mix.close).then_some(Call::Close)?
    })
}
