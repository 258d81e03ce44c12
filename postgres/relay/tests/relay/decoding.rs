//! The library's reorder buffer against PostgreSQL's own. It is here for the servers that it needs.

use std::collections::BTreeMap;

use ::postgres::{Client, NoTls, SimpleQueryMessage};
use syncrep::Lsn;
use syncrep::logical::{Record, ReorderBuffer, TableId, Xid};
use syncrep::replslot::{NewSlot, SlotStore};

use syncrep_lab::{Signal, conninfo};

fn rows(client: &mut Client, sql: &str) -> Vec<Vec<String>> {
    let messages = client.simple_query(sql).unwrap().into_iter();
    let row = |message| match message {
        SimpleQueryMessage::Row(row) => {
            Some((0..row.len()).map(|n| row.get(n).unwrap().into()).collect())
        }
        _ => None,
    };
    messages.filter_map(row).collect()
}

/// Interleaves four sessions. Returns the subtransaction that wrote the WAL from each position on,
/// which `test_decoding` leaves out of what it streams.
fn write(sessions: &mut [Client]) -> BTreeMap<Lsn, u64> {
    let (mut rng, mut writers) = (fastrand::Rng::with_seed(8), BTreeMap::new());
    let mut savepoints = [0; 4];
    sessions.iter_mut().for_each(|session| drop(rows(session, "BEGIN")));
    for _ in 0..600 {
        let index = rng.usize(..4);
        let (session, depth) = (&mut sessions[index], &mut savepoints[index]);
        let (sql, new_depth) = match rng.u8(..100) {
            0..5 => ("COMMIT; BEGIN", 0),
            5..7 => ("ROLLBACK; BEGIN", 0),
            7..22 => ("SAVEPOINT s", *depth + 1),
            22..30 if *depth > 0 => ("ROLLBACK TO s; RELEASE s", *depth - 1),
            30..36 if *depth > 0 => ("RELEASE s", *depth - 1),
            _ => {
                let start =
                    rows(session, "SELECT pg_current_wal_insert_lsn()")[0][0].parse().unwrap();
                let insert = "INSERT INTO t SELECT repeat('x', 1500) FROM generate_series(1, 15) RETURNING xmin";
                writers.insert(start, rows(session, insert)[0][0].parse().unwrap());
                continue;
            }
        };
        rows(session, sql);
        *depth = new_depth;
    }
    sessions.iter_mut().for_each(|session| drop(rows(session, "COMMIT")));
    writers
}

#[test]
fn streamed_changes_reorder_into_what_postgres_itself_delivers() {
    let lab = crate::lab();
    let mut server = lab.primary("primary", 16).unwrap();
    server.process.stop(Signal::INT).unwrap();
    let settings = ["wal_level=logical", "logical_decoding_work_mem=64kB", "autovacuum=off"];
    let server = lab.start("primary", server.port, &settings).unwrap();
    let mut sessions =
        [(); 4].map(|()| Client::connect(&conninfo(server.port, "test"), NoTls).unwrap());
    rows(&mut sessions[0], "CREATE TABLE t (padding text)");
    rows(&mut sessions[0], "SELECT pg_create_logical_replication_slot('s', 'test_decoding')");
    let writers = write(&mut sessions);
    let mut decode = |streams: u8| {
        let source =
            format!("pg_logical_slot_peek_changes('s', NULL, NULL, 'stream-changes', '{streams}')");
        let lines =
            rows(&mut sessions[0], &format!("SELECT lsn, xid, left(data, 60) FROM {source}"));
        let parse = |row: Vec<String>| {
            (row[0].parse::<Lsn>().unwrap(), row[1].parse::<u64>().unwrap(), row[2].clone())
        };
        lines.into_iter().map(parse).collect::<Vec<_>>()
    };
    let (ordered, mut streamed) = (decode(0), decode(1));
    let is_change = |text: &str| text.starts_with("table ") || text.starts_with("streaming change");
    let expected: Vec<_> =
        ordered.iter().filter(|line| is_change(&line.2)).map(|line| (line.1, line.0)).collect();

    let store = SlotStore::open(lab.path("slots"), Lsn::ZERO).unwrap();
    let lease = store.create(NewSlot::logical("s", Lsn::ZERO, Lsn::ZERO), "test").unwrap();
    let mut buffer = ReorderBuffer::open(lease, Lsn::ZERO, 4096).unwrap();
    // It streams a transaction at a time. In the WAL's order they interleave further.
    streamed.sort_by_key(|line| (line.0, is_change(&line.2)));
    let (mut tops, mut delivered, mut fed) = (BTreeMap::new(), Vec::new(), 0);
    for (lsn, top, text) in &streamed {
        let record = if is_change(text) {
            let writer =
                Some(*writers.range(..=lsn).next_back().unwrap().1).filter(|writer| writer != top);
            tops.extend(writer.map(|writer| (writer, *top)));
            fed += 1;
            let (xid, subtransaction) = (Xid::new(*top), writer.map(Xid::new));
            Record::Change { xid, subtransaction, table: TableId::new(1), data: text.as_bytes() }
        } else if text.starts_with("aborting") {
            let aborted = text.rsplit(' ').next().unwrap().parse().unwrap();
            match (tops.get(&aborted), Xid::new(aborted)) {
                (Some(&top), subtransaction) => {
                    Record::AbortSubtransaction { xid: Xid::new(top), subtransaction }
                }
                (None, xid) => Record::Abort { xid },
            }
        } else if text.to_lowercase().starts_with("commit") {
            Record::Commit { xid: Xid::new(*top) }
        } else {
            continue;
        };
        if let Some(mut transaction) = buffer.push(*lsn, record).unwrap() {
            let xid = transaction.xid().get();
            while let Some(change) = transaction.next_change().unwrap() {
                delivered.push((xid, change.lsn()));
            }
        }
    }
    assert!(delivered == expected, "{} changes, not {}", delivered.len(), expected.len());
    assert!(expected.len() > 1000 && fed > expected.len() + 100 && tops.len() > 20);
}
