//! The samples of every format that the cluster stores or sends, whole and damaged.

use support::with_right_checksum;

use super::*;
use crate::cluster::failover::codec::Version;
use crate::cluster::failover::{ClusterRecord, FormatError, Stance};
use crate::cluster::status::{Condition, NodeRole, NodeStatus};
use crate::level::Positions;
use crate::limits;

macro_rules! samples {
    ($format:literal, $file:literal) => {
        [
            include_bytes!(concat!("../../../tests/data/formats/", $format, "-v1/", $file)),
            include_bytes!(concat!("../../../tests/data/formats/", $format, "-v2/", $file)),
        ]
    };
}

const RECORDS: [&[u8]; 2] = samples!("cluster-record", "record");
const STATES: [&[u8]; 2] = samples!("node-state", "state");
const MESSAGES: [&[u8]; 2] = samples!("messages", "messages");

/// One message of version 1 told a node to lead, and was for hosts to use among themselves.
fn frames(mut rest: &[u8]) -> Vec<&[u8]> {
    let next = || {
        let frame;
        (frame, rest) = rest.split_at(frame_length(rest).unwrap()?);
        Some(frame)
    };
    std::iter::from_fn(next).filter(|frame| frame[5] != b'L').collect()
}

fn decode(bytes: &[u8]) -> Result<Option<Message<'_>>, FormatError> {
    frame_length(bytes)?.map(|length| Ok(Message::decode(&bytes[..length])?.1)).transpose()
}

fn history() -> History {
    History::default().begin(Term::new(2), Lsn::ZERO).unwrap()
}

#[test]
fn the_samples_of_a_record_are_read_whole() {
    let records = RECORDS.map(|sample| ClusterRecord::decode(sample).unwrap());
    for (record, sample) in records.iter().zip(RECORDS) {
        let policies = Vec::from_iter(record.policies().map(ToString::to_string));
        assert_eq!(
            (record.cluster(), record.term().get(), record.primary()),
            ("test", 3, Some("a"))
        );
        assert_eq!(
            (policies.join("; "), record.term_in_office),
            ("ANY 1 (b, c); ALL (b, c)".into(), Some(Term::new(2)))
        );
        assert_eq!(record.encode().unwrap(), sample);
    }
    assert_eq!(records[1].preferred_policy().to_string(), "ALL (b, c, d)");
    let added = records.map(|it| (it.identity.is_some(), it.roster.len(), it.fallbacks().len()));
    assert_eq!(added, [(false, 0, 0), (true, 1, 2)]);
}

#[test]
fn the_samples_of_a_state_are_read_whole() {
    let [old, new] = STATES.map(|sample| NodeState::decode(sample).unwrap());
    for state in [&old, &new] {
        assert_eq!((&*state.cluster, state.name(), state.promised.get()), ("test", "b", 3));
        assert_eq!((state.history(), state.is_rebuilding()), (&history(), false));
    }
    let record = ClusterRecord::decode(RECORDS[1]).unwrap();
    assert_eq!(
        (new.identity, new.runs.latest(), new.seen.clone()),
        (record.identity, record.roster.get("b").copied(), record.stamp())
    );
    assert_eq!((new.synced.get(), new.confirmed.get(), new.losses), (4, 3, 0));
    assert_eq!(new.rewriting, Some((Lsn::new(4), b"two"[..].into())));
    assert_eq!(new.cut.map(|cut| (cut.end.get(), cut.held_end.get())), Some((4, 7)));
    assert_eq!(new.former_end.map(|it| (it.log.flushed.get(), it.is_exact)), Some((7, true)));
    assert_eq!(new.base.map(|base| (base.id, base.position.get(), base.bytes)), Some((9, 3, 4)));
    assert_eq!(new.encode(), STATES[1]);
}

fn overview() -> Overview {
    let node = NodeStatus {
        name: "a".into(),
        role: NodeRole::Seeding,
        lag_bytes: Some(1),
        lag_micros: None,
        apply_lag_bytes: Some(2),
    };
    Overview {
        condition: Condition::NoQuorum,
        why_commits_wait: Some("why".into()),
        policy: "ALL (b, c)".parse().unwrap(),
        has_fallen_back: true,
        confirmed: Lsn::new(7),
        survivable_losses: 3,
        nodes: vec![node],
    }
}

/// Every kind of message, as the node with `state` would send it.
fn messages(state: &NodeState) -> Vec<Message<'static>> {
    let (identity, seen, run) = (state.identity, state.seen.clone(), state.runs.latest());
    let earlier = NodeState { promised: Term::new(2), ..state.clone() };
    let (time, reply_requested) = (Default::default(), true);
    let hello = Hello::of(&earlier, Lsn::new(4), run.map(|_| Lsn::new(3)));
    let report = Report { history: run.map(|_| history()), ..Report::of(state, Lsn::new(4)) };
    let fence = Fence {
        cluster: "test".into(),
        term: Term::new(3),
        identity,
        seen,
        candidate: run.map(|_| "c".into()),
    };
    let cause = run.map_or(Cause::Other, |_| Cause::Promised(Term::new(3)));
    let positions = Positions::new(Lsn::new(3), Lsn::new(2), Lsn::new(1));
    let mut messages = vec![
        Message::Hello(hello.clone()),
        Message::Fetch(hello.clone()),
        Message::Welcome(Welcome::of(&earlier, Lsn::new(4), Lsn::new(7))),
        Message::Fence(Box::new(fence)),
        Message::Report(Box::new(report.clone())),
        Message::Refused(Refused { reason: "a reason".into(), cause }),
        Message::Sender(SenderMessage::Wal {
            start: Lsn::new(4),
            wal_end: Lsn::new(7),
            time,
            data: b"two",
        }),
        Message::Sender(SenderMessage::Keepalive { position: Lsn::new(7), time, reply_requested }),
        Message::Standby(StandbyMessage::Reply { positions, time, reply_requested }),
        Message::Confirmed(Lsn::new(7)),
    ];
    if run.is_some() {
        let stance =
            Stance { has_primary: true, is_handing_over: true, is_stalled: false, priority: 5 };
        let polled =
            Box::new(Report { unreadable: Some("why".into()), is_slow: true, stance, ..report });
        messages.extend([
            Message::Poll(hello.clone()),
            Message::Polled(polled),
            Message::Probe(1),
            Message::Echo(1, Readiness { may_lead: true, reaches_peers: false }),
            Message::Base(Welcome::of(&earlier, Lsn::new(4), Lsn::new(7))),
            Message::Chunk(2, b"se"),
            Message::BaseEnd(4),
            Message::Borrow(Lsn::new(1), hello),
            Message::Lent(b"ne "),
            Message::Heartbeat(true),
            Message::Overview(overview().into()),
            Message::Barrier(6),
            Message::BarrierAt(6, Lsn::new(7)),
            Message::Invite,
            Message::Declined("why".into()),
        ]);
    }
    messages
}

#[test]
fn the_samples_of_the_messages_are_read_whole() {
    for (index, version) in [Version::One, Version::Two].into_iter().enumerate() {
        let messages = messages(&NodeState::decode(STATES[index]).unwrap());
        assert_eq!(frames(MESSAGES[index]).len(), messages.len());
        for (frame, message) in frames(MESSAGES[index]).into_iter().zip(messages) {
            let mut encoded = Vec::new();
            message.encode(version, &mut encoded);
            assert_eq!((Message::decode(frame), &encoded[..]), (Ok((version, message)), frame));
        }
    }
}

/// Each bit flipped, and each way of cutting it short.
fn damaged(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let flipped = (0..8 * bytes.len()).map(|bit| {
        let mut bytes = bytes.to_vec();
        bytes[bit / 8] ^= 1 << (bit % 8);
        bytes
    });
    flipped.chain((4..bytes.len()).map(|end| bytes[..end].to_vec()))
}

fn damaged_frames() -> impl Iterator<Item = Vec<u8>> {
    MESSAGES.into_iter().flat_map(frames).flat_map(damaged)
}

#[test]
fn damage_is_an_error() {
    for bytes in RECORDS.into_iter().flat_map(damaged).chain([STATES[0].into(), Vec::new()]) {
        let error = ClusterRecord::decode(&bytes).unwrap_err();
        assert_eq!(
            error.to_string(),
            "the cluster record is damaged, or these bytes are something else"
        );
    }
    for bytes in STATES.into_iter().flat_map(damaged).chain([RECORDS[0].into(), Vec::new()]) {
        assert_eq!(NodeState::decode(&bytes), Err(FormatError::Damaged("node state")));
    }
    damaged_frames().for_each(|bytes| assert!(!matches!(decode(&bytes), Ok(Some(_))), "{bytes:?}"));
}

#[test]
fn a_later_version_is_told_from_damage() {
    let later = |bytes: &[u8], at: usize| {
        with_right_checksum([&bytes[..at], &[3], &bytes[at + 1..]].concat())
    };
    let errors = [
        ClusterRecord::decode(&later(RECORDS[1], 11)).unwrap_err().to_string(),
        NodeState::decode(&later(STATES[1], 11)).unwrap_err().to_string(),
        decode(&later(frames(MESSAGES[1])[0], 4)).unwrap_err().to_string(),
    ];
    let expected = |what| format!("the {what} has format version 3, which needs a later release");
    assert_eq!(errors, ["cluster record", "node state", "message"].map(expected));
}

#[test]
fn the_longest_history_fits_and_what_is_past_the_limit_is_refused_at_once() {
    let terms =
        (1..=limits::HISTORY_TERMS as u64).map(|term| (Term::new(term), Lsn::new(term - 1)));
    let (history, name) =
        (History::from_terms(terms.collect()).unwrap(), "n".repeat(limits::NAME_BYTES));
    let rewriting = Some((Lsn::ZERO, vec![0; 2 << 20].into()));
    let state = NodeState {
        cluster: name.clone(),
        name,
        history,
        rewriting,
        ..NodeState::decode(STATES[1]).unwrap()
    };
    assert_eq!(NodeState::decode(&state.encode()).as_ref(), Ok(&state));
    let (hello, mut bytes) = (Message::Hello(Hello::of(&state, Lsn::ZERO, None)), Vec::new());
    hello.encode(Version::LATEST, &mut bytes);
    assert_eq!(decode(&bytes), Ok(Some(hello)));
    assert_eq!(decode(b"GET "), Err(FormatError::TooLarge("message")));
}
