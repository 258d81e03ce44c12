//! Clients that write, read and decode, and remember each row that they have been told of.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use postgres::{Client, NoTls};
use syncrep_lab::{Lab, Process, Server, conninfo};

use crate::until;

#[derive(Default)]
pub struct Witnesses {
    pub should_stop: AtomicBool,
    next_id: AtomicI64,
    /// Whether they were answered or refused.
    attempts_to_read: AtomicUsize,
    /// The rows that were acknowledged, read and decoded.
    seen: [Mutex<HashSet<i64>>; 3],
}

impl Witnesses {
    pub const SCHEMA: &str =
        "CREATE ROLE app LOGIN; CREATE TABLE t (id bigint PRIMARY KEY); GRANT ALL ON t TO app";

    /// As an application would, it connects again after any error, and takes no notice of warnings.
    fn run(
        &self,
        port: u16,
        name: &str,
        step: impl Fn(&mut Client) -> Result<(), postgres::Error>,
    ) {
        let settings = conninfo(port, name) + " user=app dbname=postgres";
        let mut client = None;
        while !self.should_stop.load(SeqCst) {
            client = client.or_else(|| Client::connect(&settings, NoTls).ok());
            client.take_if(|client| step(client).is_err());
            self.attempts_to_read.fetch_add(usize::from(name == "reader"), SeqCst);
            std::thread::sleep(Duration::from_millis(if client.is_some() { 1 } else { 10 }));
        }
    }

    pub fn write(&self, port: u16) {
        self.run(port, "writer", |client| {
            let id = self.next_id.fetch_add(1, SeqCst);
            // The message is WAL that is not kept, so that records cross pages.
            let padding =
                format!("pg_logical_emit_message(true, 'x', repeat('x', {}))", id % 7 * 2000);
            let insert = format!("INSERT INTO t VALUES ({id})");
            client.batch_execute(&match id % 2 {
                0 => format!("SELECT {padding}; {insert}"),
                _ => format!("DO $$ BEGIN PERFORM {padding}; {insert}; COMMIT; END $$"),
            })?;
            self.seen[0].lock().unwrap().insert(id);
            Ok(())
        });
    }

    pub fn read(&self, port: u16) {
        self.run(port, "reader", |client| {
            let rows = client.query("SELECT id FROM t ORDER BY id DESC LIMIT 50", &[])?;
            self.seen[1].lock().unwrap().extend(rows.iter().map(|row| row.get::<_, i64>(0)));
            Ok(())
        });
    }

    pub fn start_consumer(lab: &Lab, primary: &Server) -> Process {
        lab.sql(primary, "SELECT pg_create_logical_replication_slot('cdc', 'test_decoding')")
            .unwrap();
        let (mut command, source) = (lab.program("pg_recvlogical"), conninfo(primary.port, "cdc"));
        command.args(["--start", "-Scdc", "-f-", "-n", "-d", &(source + " dbname=postgres")]);
        lab.spawn("cdc", &mut command).unwrap()
    }

    pub fn note_decoded(&self, consumer: &Process) {
        let log = consumer.log();
        let ids =
            log.lines().filter_map(|line| line.split_once("id[bigint]:")?.1.parse::<i64>().ok());
        self.seen[2].lock().unwrap().extend(ids);
    }

    pub fn until_more_commits(&self) {
        let count = || self.seen[0].lock().unwrap().len();
        let goal = count() + 50;
        until("commits go on", || count() >= goal);
    }

    pub fn until_read_again(&self) {
        let goal = self.attempts_to_read.load(SeqCst) + 2;
        until("the reader tries again", || self.attempts_to_read.load(SeqCst) >= goal);
    }

    /// For each kind of witness: how many of its rows `server` has, and how many it lacks. Those are forgotten.
    pub fn count(&self, lab: &Lab, server: &Server) -> [[usize; 2]; 3] {
        let rows =
            syncrep_lab::until("readers get in", || lab.sql(server, "TABLE t").ok()).unwrap();
        let rows: HashSet<i64> = rows.lines().map(|id| id.parse().unwrap()).collect();
        self.seen.each_ref().map(|seen| {
            let mut seen = seen.lock().unwrap();
            let lost = seen.extract_if(|id| !rows.contains(id)).count();
            [seen.len(), lost]
        })
    }
}
