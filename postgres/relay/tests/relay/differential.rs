//! The same commands go to PostgreSQL and to a relay below it, and the answers are compared.

use std::collections::BTreeMap;

use syncrep_lab::{Lab, Server, Signal, conninfo, free_port, output};

use crate::script::Peer;
use crate::{lab, status, until};

/// A primary on timeline 2, and its relay.
fn pair(lab: &Lab) -> (Server, Server) {
    let mut first = lab.primary("first", 16).unwrap();
    lab.copy(&first, "second").unwrap();
    first.process.stop(Signal::INT).unwrap();
    let second = lab.follow("second", first.port, &["autovacuum=off"]).unwrap();
    lab.sql(&second, "SELECT pg_promote(); CHECKPOINT").unwrap();
    let relay = lab
        .relay(&conninfo(second.port, "relay"), free_port().unwrap(), &["--policy", "a"])
        .unwrap();
    until("the relay streams", || status(lab, &relay)["upstream_problem"].is_null());
    (second, relay)
}

fn strings(body: &[u8]) -> impl Iterator<Item = String> {
    body.split(|&byte| byte == 0).map(|text| String::from_utf8_lossy(text).into())
}

/// Returns the connection, its settings and its process id.
fn log_in(server: &Server, replication: &str) -> (Peer, BTreeMap<String, String>, Vec<u8>) {
    let (mut peer, mut settings, mut key) = (Peer::connect(server), BTreeMap::new(), Vec::new());
    let parameters = "user\0postgres\0application_name\0x\0client_encoding\0UTF8\0replication";
    peer.send(b"", format!("\0\x03\0\0{parameters}\0{replication}\0\0").as_bytes());
    loop {
        match peer.read().unwrap() {
            (b'S', body) => settings.extend(strings(&body).zip(strings(&body).skip(1)).take(1)),
            (b'K', body) => key = body,
            (b'Z', _) => return (peer, settings, key),
            (tag, _) => assert_eq!(tag, b'R'),
        }
    }
}

/// Every message of an answer. A description of a row has its names, types and sizes. An error
/// has its severity, code and text. Where a position depends on the moment, it is left out.
fn answer(peer: &mut Peer, command: &str) -> Vec<String> {
    peer.send(b"Q", format!("{command}\0").as_bytes());
    let is_moving =
        command.starts_with("IDENTIFY_SYSTEM") || command.starts_with("READ_REPLICATION_SLOT");
    let mut messages = Vec::new();
    loop {
        let (tag, body) = peer.read().unwrap();
        let text = match tag {
            b'E' => {
                // PostgreSQL may describe a row before it finds that it has none. Clients drop
                // that.
                messages.retain(|message: &String| !message.starts_with('T'));
                let fields = strings(&body).filter(|field| field.starts_with(['S', 'C', 'M']));
                // We name the holder of a slot, where PostgreSQL gives its process.
                fields
                    .collect::<Vec<_>>()
                    .join(" ")
                    .split(" is active for")
                    .next()
                    .unwrap()
                    .to_owned()
            }
            b'D' => {
                let (mut cells, mut rest) = (Vec::new(), &body[2..]);
                while let Some((length, after)) = rest.split_first_chunk() {
                    let length = usize::try_from(i32::from_be_bytes(*length)).ok();
                    let cell = length.map(|length| String::from_utf8_lossy(&after[..length]));
                    let is_position =
                        cell.as_ref().is_some_and(|it| it.parse::<syncrep::Lsn>().is_ok());
                    cells.push(if is_moving && is_position {
                        Some("a position".into())
                    } else {
                        cell
                    });
                    rest = &after[length.unwrap_or(0)..];
                }
                format!("{cells:?}")
            }
            b'T' => {
                let (mut columns, mut rest) = (Vec::new(), &body[2..]);
                while let Some(name) = strings(rest).next().filter(|_| !rest.is_empty()) {
                    // The type's modifier means nothing for these types, and PostgreSQL's own
                    // varies.
                    let fields;
                    (fields, rest) = rest[name.len() + 1..].split_at(18);
                    columns.push((name, &fields[..12], &fields[16..]));
                }
                format!("{columns:?}")
            }
            b'd' | b'N' => continue,
            _ => body.escape_ascii().to_string(),
        };
        messages.push(format!("{}: {text}", tag as char));
        match tag {
            b'W' => peer.send(b"c", b""),
            b'Z' => return messages,
            _ => {}
        }
    }
}

#[test]
fn settings_types_values_and_errors_are_a_walsenders() {
    let lab = lab();
    let (primary, relay) = pair(&lab);
    let history = std::fs::read_to_string(lab.path("second/pg_wal/00000002.history")).unwrap();
    let fork: syncrep::Lsn = history.split('\t').nth(1).unwrap().parse().unwrap();
    let (segment, long_name) = (syncrep::Lsn::new(fork.get() >> 24 << 24), "x".repeat(70));
    let script = format!(
        r#"IDENTIFY_SYSTEM
        IDENTIFY_SYSTEM;
        IDENTIFY_SYSTEM now
        SHOW wal_segment_size
        SHOW data_directory_mode
        SHOW server_version
        SHOW server_version_num
        SHOW "DATESTYLE"
        SHOW wal_level
        SHOW wal_block_size
        SHOW integer_datetimes
        SHOW in_hot_standby
        SHOW application_name
        SHOW nonsense
        TIMELINE_HISTORY 2
        TIMELINE_HISTORY 1
        TIMELINE_HISTORY 0
        TIMELINE_HISTORY x
        READ_REPLICATION_SLOT s
        CREATE_REPLICATION_SLOT s PHYSICAL (RESERVE_WAL)
        CREATE_REPLICATION_SLOT s PHYSICAL RESERVE_WAL
        CREATE_REPLICATION_SLOT "Upper" PHYSICAL
        CREATE_REPLICATION_SLOT "a b" PHYSICAL
        CREATE_REPLICATION_SLOT Folded PHYSICAL (RESERVE_WAL true)
        CREATE_REPLICATION_SLOT {long_name} PHYSICAL
        CREATE_REPLICATION_SLOT "open PHYSICAL
        CREATE_REPLICATION_SLOT s
        READ_REPLICATION_SLOT "s"
        CREATE_REPLICATION_SLOT t TEMPORARY PHYSICAL (RESERVE_WAL)
        READ_REPLICATION_SLOT t
        START_REPLICATION SLOT t PHYSICAL {segment}
        DROP_REPLICATION_SLOT missing
        READ_REPLICATION_SLOT t
        DROP_REPLICATION_SLOT busy
        START_REPLICATION SLOT busy {segment}
        START_REPLICATION SLOT missing {segment}
        START_REPLICATION SLOT s {segment} TIMELINE 2
        START_REPLICATION {fork} TIMELINE 1
        START_REPLICATION FF/0 TIMELINE 1
        START_REPLICATION {segment} TIMELINE 9
        START_REPLICATION {segment} TIMELINE 0
        START_REPLICATION soon
        DROP_REPLICATION_SLOT s WAIT
        DROP_REPLICATION_SLOT s
        SELECT 1
        "#
    );
    let mut holders = [&primary, &relay].map(|server| log_in(server, "true").0);
    holders
        .iter_mut()
        .for_each(|it| drop(answer(it, "CREATE_REPLICATION_SLOT busy TEMPORARY PHYSICAL")));
    let [(mut real, mut expected, _), (mut ours, mut settings, _)] =
        [&primary, &relay].map(|it| log_in(it, "true"));
    let mut differences = Vec::new();
    for command in script.lines().map(str::trim) {
        let (real, ours) = (answer(&mut real, command), answer(&mut ours, command));
        differences
            .extend((real != ours).then(|| format!("{command}\n real: {real:?}\n ours: {ours:?}")));
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));

    // Nobody is a superuser on a relay.
    expected.insert("is_superuser".into(), "off".into());
    settings.retain(|name, _| expected.contains_key(name));
    assert_eq!(settings, expected);
    let [real, ours] =
        [&primary, &relay].map(|it| answer(&mut log_in(it, "database").0, "IDENTIFY_SYSTEM"));
    assert_eq!(ours, real);
}

#[test]
fn dropping_a_slot_waits_for_its_holder_and_can_be_cancelled() {
    let lab = lab();
    let (primary, relay) = pair(&lab);
    for server in [&primary, &relay] {
        let ((mut holder, _, other_key), (mut dropper, _, key)) =
            (log_in(server, "true"), log_in(server, "true"));
        assert_ne!(key[..4], other_key[..4], "standbys name their temporary slots after this");
        holder.query("CREATE_REPLICATION_SLOT s PHYSICAL (RESERVE_WAL)");
        let end = lab.sql(&primary, "SELECT pg_current_wal_flush_lsn()").unwrap();
        assert!(holder.query(&format!("START_REPLICATION SLOT s {end}")).starts_with("W:"));

        dropper.send(b"Q", b"DROP_REPLICATION_SLOT s WAIT\0");
        let waiting = std::thread::spawn(move || (dropper.answer(), dropper));
        until("the command is cancelled", || {
            let mut canceller = Peer::connect(server);
            canceller.send(b"", &[&80_877_102_u32.to_be_bytes(), &key[..]].concat());
            canceller.read().is_none() && waiting.is_finished()
        });
        let (cancelled, _) = waiting.join().unwrap();
        assert!(cancelled.contains("57014"), "{cancelled}");

        let mut dropper = log_in(server, "true").0;
        dropper.send(b"Q", b"DROP_REPLICATION_SLOT s WAIT\0");
        drop(holder);
        assert!(dropper.answer().starts_with("C:DROP_REPLICATION_SLOT"));
    }
}

#[test]
fn psycopg2_sees_the_same_and_can_vote() {
    let lab = lab();
    let (primary, relay) = pair(&lab);
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/psycopg2_client.py");
    let [real, ours] = [&primary, &relay].map(|server| {
        let target = conninfo(server.port, "a") + " target_session_attrs=read-write";
        let ran = output(std::process::Command::new("python3").args([script, &target]));
        ran.expect("this needs python3 with psycopg2, which scripts/test installs")
    });
    assert!(ours == real && ours.contains("timeline 2 int"), "{ours}\n{real}");
    until("its vote has counted", || status(&lab, &relay)["watermarks"]["flush"] != "0/0");
}
