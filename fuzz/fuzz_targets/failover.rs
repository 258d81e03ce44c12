//! Whatever the bytes, reading them does not panic, and what is accepted is written back alike.
//!
//! The input is given a right checksum, or the fuzzer would never get past that.

#![no_main]

use std::task::Waker;
use std::time::Instant;

use syncrep::driver::Config;
use syncrep::engine::{Action, Answer, Engine, Event, Task};
use syncrep::failover::{History, NodeState, Term};

const STATE: &[u8] = include_bytes!("../../tests/data/formats/node-state-v2/state");

fn checksummed(parts: &[&[u8]]) -> Vec<u8> {
    let mut bytes = parts.concat();
    bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
    bytes
}

/// Gives a standby `frame`, as the first that a peer sends.
fn serve(frame: &[u8]) {
    let now = Instant::now();
    let mut engine = Engine::new("b", Config::default(), now).unwrap();
    let (_, link) = engine.serve(None, now);
    engine.handle(Event::Received(link, frame), now);
    loop {
        let (call, task) = match engine.poll(now, Waker::noop()) {
            Action::Call(call, task) => (call, task),
            Action::Sleep(_) => return,
            Action::Stopped(why) => panic!("a peer has stopped the node: {why}"),
            _ => continue,
        };
        let answer = match task {
            Task::Load(_) => Answer::Value(Some(STATE.into())),
            Task::Swap { .. } => Answer::Swapped(true),
            Task::FindStart => Answer::Position(0.into()),
            Task::FindEnd(_) => Answer::Position(4.into()),
            Task::Read(_, length) => Answer::Bytes(vec![0; length]),
            _ => Answer::Done,
        };
        engine.handle(Event::Answered(call, Ok(answer)), now);
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    for version in [1, 2] {
        serve(&checksummed(&[&(input.len() as u32 + 1).to_be_bytes(), &[version], input]));
        if let Ok(state) = NodeState::decode(&checksummed(&[b"SYNCNODE\0\0\0", &[version], input]))
        {
            assert_eq!(NodeState::decode(&state.encode()), Ok(state));
        }
    }
    let timeline = Term::new(u32::MAX.into());
    if let Ok(history) = History::from_timeline_file(timeline, input) {
        let (_, content) = history.to_timeline_file().unwrap();
        assert_eq!(History::from_timeline_file(timeline, content.as_bytes()), Ok(history));
    }
});
