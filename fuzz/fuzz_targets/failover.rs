//! Whatever the bytes, reading them does not panic, and what is accepted is written back alike.
//!
//! The input is given a right checksum, or the fuzzer would never get past that.

#![no_main]

use syncrep::failover::{History, NodeState, Term};
use syncrep::protocol::Message;

fn checksummed(parts: &[&[u8]]) -> Vec<u8> {
    let mut bytes = parts.concat();
    bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
    bytes
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let frame = checksummed(&[&(input.len() as u32 + 1).to_be_bytes(), &[1], input]);
    if let Ok(Some((message, _))) = Message::decode(&frame) {
        let mut encoded = Vec::new();
        message.encode(&mut encoded).unwrap();
        assert_eq!(Message::decode(&encoded), Ok(Some((message, encoded.len()))));
    }
    let stored = checksummed(&[b"SYNCNODE\0\0\0\x01", input]);
    if let Ok(state) = NodeState::decode(&stored) {
        assert_eq!(state.encode(), stored);
    }
    let timeline = Term::new(u32::MAX.into());
    if let Ok(history) = History::from_timeline_file(timeline, input) {
        let (_, content) = history.to_timeline_file().unwrap();
        assert_eq!(History::from_timeline_file(timeline, content.as_bytes()), Ok(history));
    }
});
