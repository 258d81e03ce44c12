//! Replication messages, as real clients and servers sent them.

use std::time::{Duration, SystemTime};

use syncrep::sender::{DecodeError, SenderMessage, StandbyMessage, Timestamp};
use syncrep::{Feedback, Level, Lsn};

/// Each payload, and what `pg_stat_replication` showed for it.
fn captured() -> Vec<(Vec<u8>, String)> {
    let parse = |line| {
        let row: serde_json::Value = serde_json::from_str(line).unwrap();
        let hex = row["hex"].as_str().unwrap();
        let byte = |at: usize| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        ((0..hex.len()).step_by(2).map(byte).collect(), row["server_saw"].as_str().unwrap().into())
    };
    include_str!("../data/wire.jsonl").lines().map(parse).collect()
}

/// What a payload says, and its encoding.
fn decode(payload: &[u8], tag: u8) -> Result<(String, Vec<u8>), DecodeError> {
    let mut encoded = Vec::new();
    let says = if b"wk".contains(&tag) {
        match SenderMessage::decode(payload).inspect(|message| message.encode(&mut encoded))? {
            SenderMessage::Wal { start, data, .. } => {
                Lsn::new(start.get() + data.len() as u64).to_string()
            }
            SenderMessage::Keepalive { position, reply_requested: true, .. } => {
                position.to_string()
            }
            other => panic!("{other:?}"),
        }
    } else {
        match StandbyMessage::decode(payload).inspect(|message| message.encode(&mut encoded))? {
            StandbyMessage::Reply { positions, reply_requested: false, .. } => {
                Level::ALL.map(|level| positions.get(level).to_string()).join(" ")
            }
            StandbyMessage::Feedback { feedback, .. } => feedback.xmin().unwrap().to_string(),
            other => panic!("{other:?}"),
        }
    };
    Ok((says, encoded))
}

#[test]
fn captured_messages_read_as_postgres_read_them_and_encode_back() {
    assert_eq!(captured().len(), 12);
    for (payload, server_saw) in captured() {
        assert_eq!(decode(&payload, payload[0]), Ok((server_saw, payload)));
    }
}

#[test]
fn short_and_unknown_messages_are_errors_and_trailing_bytes_are_not() {
    for (payload, _) in captured() {
        let tag = payload[0];
        assert_eq!(decode(&[], tag), Err(DecodeError::Empty));
        for length in 1..if tag == b'w' { 25 } else { payload.len() } {
            let error = decode(&payload[..length], tag).unwrap_err();
            assert!(matches!(error, DecodeError::TooShort { bytes, .. } if bytes == length));
        }
        assert!(decode(&[&payload[..], b"more"].concat(), tag).is_ok());
        let wrong_way = if b"wk".contains(&tag) { b'r' } else { b'w' };
        assert_eq!(decode(&payload, wrong_way), Err(DecodeError::UnknownTag(tag)));
    }
    assert_eq!(DecodeError::UnknownTag(27).to_string(), r"unexpected replication message '\x1b'");
}

#[test]
fn feedback_carries_its_epochs() {
    let payload =
        [b"h", &[0; 8][..], &[0, 0, 0, 9, 0, 0, 0, 1], &[0, 0, 0, 0, 0, 0, 0, 1]].concat();
    let (feedback, time) = (Feedback::new(Some(1 << 32 | 9), None), Timestamp::default());
    assert_eq!(StandbyMessage::decode(&payload), Ok(StandbyMessage::Feedback { feedback, time }));
}

#[test]
fn time_counts_from_the_year_2000() {
    let unix = |seconds| Timestamp::from(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds));
    assert_eq!([946_684_799, 946_684_801].map(|s| unix(s).as_micros()), [-1_000_000, 1_000_000]);
}
