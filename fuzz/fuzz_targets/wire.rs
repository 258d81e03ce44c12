//! Whatever the bytes, decoding does not panic, and what it accepts encodes back to itself.

#![no_main]

use syncrep::sender::{SenderMessage, StandbyMessage};

libfuzzer_sys::fuzz_target!(|payload: &[u8]| {
    let mut encoded = Vec::new();
    if let Ok(message) = SenderMessage::decode(payload) {
        message.encode(&mut encoded);
        assert_eq!(SenderMessage::decode(&encoded), Ok(message));
    } else if let Ok(message) = StandbyMessage::decode(payload) {
        message.encode(&mut encoded);
        assert_eq!(StandbyMessage::decode(&encoded), Ok(message));
    }
});
