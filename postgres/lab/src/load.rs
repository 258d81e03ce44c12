//! Clients that commit rows, and remember which were acknowledged.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::{Lab, Server, Wire, until};

#[derive(Debug, Default)]
pub struct Load {
    next_id: AtomicU64,
    acknowledged: Mutex<Vec<u64>>,
}

impl Load {
    pub const TABLE: &str = "CREATE TABLE t (id bigint)";
    /// With that setting, pg_syncrep lets us read before the server has a quorum.
    pub const ROWS: &str = "SET synchronous_commit = local; SELECT id FROM t";

    /// Until a commit is not acknowledged, as when the server dies.
    pub fn write(&self, port: u16) {
        let (mut client, _) = Wire::log_in(port, &[("application_name", "writer")]);
        loop {
            let id = self.next_id.fetch_add(1, SeqCst);
            // The message is WAL that is not kept, so that records cross pages.
            let query = format!(
                "SELECT pg_logical_emit_message(true, 'x', repeat('x', {})); INSERT INTO t VALUES ({id})\0",
                id % 7 * 2000
            );
            if client.try_send(b"Q", query.as_bytes()).is_err() || !client.is_acknowledged() {
                return;
            }
            self.acknowledged.lock().unwrap().push(id);
        }
    }

    pub fn count(&self) -> usize {
        self.acknowledged.lock().unwrap().len()
    }

    pub fn make_progress(&self) {
        let goal = self.count() + 50;
        until("commits go on", || (self.count() >= goal).then_some(())).unwrap();
    }

    /// The rows that were acknowledged, and that `server` does not have.
    pub fn missing_from(&self, lab: &Lab, server: &Server) -> Vec<u64> {
        self.missing_among(&lab.sql(server, Self::ROWS).unwrap())
    }

    /// The same, given a server's rows as lines.
    pub fn missing_among(&self, rows: &str) -> Vec<u64> {
        let mut missing = self.acknowledged.lock().unwrap().clone();
        let rows: HashSet<u64> = rows.lines().map(|id| id.parse().unwrap()).collect();
        missing.retain(|id| !rows.contains(id));
        missing
    }
}
