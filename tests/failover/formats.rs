use syncrep::failover::Publishes::AfterSync;
use syncrep::failover::{ClusterRecord, Failover, FormatError, NodeState, RecordError};
use syncrep::protocol::Message;
use syncrep::sender::{SenderMessage, StandbyMessage};
use syncrep::{Lsn, limits};

use crate::machine::{Machine, at_once, cluster, new_store, record_in, wal};
use crate::memory::MemoryStore;
use crate::support::{policy, positions};

const RECORD: &[u8] = include_bytes!("../data/formats/cluster-record-v1/record");
const STATE: &[u8] = include_bytes!("../data/formats/node-state-v1/state");
const MESSAGES: &[u8] = include_bytes!("../data/formats/messages-v1/messages");

/// What the samples were written from.
fn originals() -> (MemoryStore, NodeState, Vec<Message<'static>>) {
    let (store, mut primary, [mut a, mut b, mut c]) = cluster("ANY 1 (b, c)", AfterSync);
    at_once(primary.set_policy(policy("ALL (b, c)"))).unwrap();
    a.write(primary.rep(), b"two");
    drop(c.catch_up(&primary, &a.log));
    let hello = b.hello();
    let welcome = primary.office().welcome(&hello, Default::default(), b.now).unwrap().1;
    let mut failover = at_once(Failover::begin(&store)).unwrap();
    let (fence, reports) = (failover.fence(), [b.report_to(&failover), c.report_to(&failover)]);
    assert!(reports.iter().all(|report| failover.add(report.clone())));
    let (time, reply_requested) = (Default::default(), true);
    let messages = vec![
        Message::Hello(hello.clone()),
        Message::Fetch(hello),
        Message::Welcome(welcome),
        Message::Fence(fence),
        Message::Report(reports[0].clone()),
        Message::Lead(failover.decide(|name| name == "b").unwrap()),
        Message::Refused("a reason".into()),
        wal(4, b"two"),
        Message::Sender(SenderMessage::Keepalive { position: Lsn::new(7), time, reply_requested }),
        Message::Standby(StandbyMessage::Reply {
            positions: positions(3, 2, 1),
            time,
            reply_requested,
        }),
        Message::Confirmed(Lsn::new(7)),
    ];
    (store, b.receiver.state().clone(), messages)
}

fn holding(bytes: &[u8]) -> MemoryStore {
    let store = MemoryStore::default();
    *store.value() = Some(bytes.to_vec());
    store
}

fn frames() -> Vec<&'static [u8]> {
    let mut rest = MESSAGES;
    let next = || {
        let frame;
        (frame, rest) = rest.split_at(Message::decode(rest).unwrap()?.1);
        Some(frame)
    };
    std::iter::from_fn(next).collect()
}

#[test]
fn the_samples_of_version_1_are_read_whole() {
    let (store, state, messages) = originals();
    assert_eq!(record_in(&holding(RECORD)), record_in(&store));
    assert_eq!(NodeState::decode(STATE), Ok(state));
    assert_eq!(frames().len(), messages.len());
    for (frame, message) in frames().into_iter().zip(messages) {
        let mut encoded = Vec::new();
        message.encode(&mut encoded).unwrap();
        assert_eq!(
            (Message::decode(frame), &encoded[..]),
            (Ok(Some((message, frame.len()))), frame)
        );
    }
}

/// Each bit flipped, and each way of cutting it short.
fn damaged(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let flipped = (0..8 * bytes.len()).map(|bit| {
        let mut bytes = bytes.to_vec();
        bytes[bit / 8] ^= 1 << (bit % 8);
        bytes
    });
    flipped.chain((0..bytes.len()).map(|end| bytes[..end].to_vec()))
}

#[test]
fn damage_is_an_error_and_changes_nothing() {
    for bytes in damaged(RECORD).chain([STATE.to_vec()]) {
        let store = holding(&bytes);
        let error = at_once(Failover::begin(&store)).unwrap_err();
        assert_eq!(error.to_string(), "the cluster record is damaged, or is not one");
        assert!(at_once(ClusterRecord::accept_loss(&store, policy("a"))).is_err());
        assert_eq!(*store.value(), Some(bytes));
    }
    for bytes in damaged(STATE).chain([RECORD.to_vec()]) {
        assert_eq!(NodeState::decode(&bytes), Err(FormatError::Damaged("node state")));
    }
    for bytes in frames().into_iter().flat_map(damaged) {
        assert!(!matches!(Message::decode(&bytes), Ok(Some(_))), "{bytes:?}");
    }
}

pub fn with_right_checksum(mut bytes: Vec<u8>) -> Vec<u8> {
    if let Some((checked, checksum)) = bytes.split_last_chunk_mut() {
        *checksum = crc32fast::hash(checked).to_be_bytes();
    }
    bytes
}

/// What a buggy writer could produce.
#[test]
fn nonsense_with_the_right_checksum_causes_no_panic() {
    let mut accepted = 0;
    for bytes in damaged(RECORD).map(with_right_checksum) {
        accepted += at_once(Failover::begin(&holding(&bytes)))
            .map(|failover| failover.decide(|_| true))
            .iter()
            .count();
    }
    for state in
        damaged(STATE).filter_map(|bytes| NodeState::decode(&with_right_checksum(bytes)).ok())
    {
        Machine::open(state, b"one ").hello();
    }
    for bytes in frames().into_iter().flat_map(damaged).map(with_right_checksum) {
        let Ok(Some((message, _))) = Message::decode(&bytes) else { continue };
        let (_, primary, [_, mut b]) = cluster("b", AfterSync);
        // Only a welcome may take WAL away, and only what it says.
        let kept =
            if let Message::Welcome(welcome) = &message { welcome.start().get().min(4) } else { 4 };
        match message {
            Message::Hello(hello) => {
                drop(primary.office().welcome(&hello, Default::default(), b.now))
            }
            Message::Fetch(hello) => drop(b.receiver.hand_on(&hello)),
            Message::Lead(choice) => drop(b.receiver.lead(&choice, Lsn::new(4), policy("a"), 1)),
            Message::Welcome(_) => drop((b.hello(), b.receive(message))),
            message => drop(b.receive(message)),
        }
        b.work();
        assert!(b.log.starts_with(&b"one "[..kept as usize]), "{bytes:?}");
    }
    assert!(accepted > 0);
}

#[test]
fn a_later_version_is_told_from_damage() {
    let later = |bytes: &[u8], at: usize| {
        with_right_checksum([&bytes[..at], &[2], &bytes[at + 1..]].concat())
    };
    let error = at_once(ClusterRecord::load(&holding(&later(RECORD, 11)))).unwrap_err();
    assert!(matches!(error, RecordError::Format(FormatError::UnknownVersion { version: 2, .. })));
    let error = NodeState::decode(&later(STATE, 11)).unwrap_err();
    assert_eq!(
        error.to_string(),
        "the node state has format version 2, which needs a later release"
    );
    assert!(matches!(
        Message::decode(&later(frames()[0], 4)),
        Err(FormatError::UnknownVersion { .. })
    ));
}

#[test]
fn the_longest_history_fits_and_what_is_past_the_limit_is_refused_at_once() {
    let state =
        NodeState::new(&"n".repeat(limits::NAME_BYTES), &record_in(&new_store("a"))).unwrap();
    let state = state.with_history(crate::history::longest());
    assert_eq!(NodeState::decode(&state.encode()).as_ref(), Ok(&state));
    let (hello, mut bytes) = (Message::Hello(Machine::open(state, b"").hello()), Vec::new());
    hello.encode(&mut bytes).unwrap();
    assert_eq!(Message::decode(&bytes), Ok(Some((hello, bytes.len()))));

    let (too_large, before) = (FormatError::TooLarge("message"), bytes.len());
    assert_eq!(wal(0, &vec![0; limits::ENCODED_BYTES]).encode(&mut bytes), Err(too_large.clone()));
    assert_eq!((bytes.len(), Message::decode(b"GET ")), (before, Err(too_large)));
}
