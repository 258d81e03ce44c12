//! What clients were told, held against the log that each later primary starts from.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use support::linearizable::{History, INITIAL};
use syncrep::failover::Term;

use crate::ledger::Digest;

#[derive(Default)]
pub struct Oracle {
    /// By position: each byte that was acknowledged or applied, and the earliest term in which it was.
    promised: Vec<Option<(u8, Term)>>,
    /// The log with which each term began.
    inherited: Vec<(Term, Vec<u8>)>,
    /// The records whose clients were told that they are in no log.
    pub never_appended: HashSet<Vec<u8>>,
    /// By the end of a record: the hash of the first ledger that applied it.
    hashes: HashMap<u64, u64>,
    /// Each record is a write of one register, and a read gives the last that is applied.
    pub history: History,
    /// By the end of a record that a ledger has applied: its value in that register.
    values: HashMap<u64, u64>,
    clock: u64,
    latest_term: Option<Term>,
    pub violation: Option<String>,
}

pub fn value_of(record: &[u8]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(record)
}

impl Oracle {
    /// Unlike the simulated clock, it orders any two events.
    pub fn now(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// The register's value once the log is applied up to `end`, if a record ends there.
    pub fn value_at(&self, end: u64) -> Option<u64> {
        if end == 0 { Some(INITIAL) } else { self.values.get(&end).copied() }
    }

    pub fn note_term(&mut self, term: Term) {
        self.latest_term = self.latest_term.max(Some(term));
    }

    /// In which some node has taken office.
    pub fn latest_term(&self) -> Term {
        self.latest_term.unwrap_or(Term::FIRST)
    }

    pub fn took_office(&mut self, term: Term, log: Vec<u8>) {
        if self.inherited.iter().any(|(earlier, _)| *earlier == term) {
            self.violation.get_or_insert(format!("term {term} has two primaries"));
        }
        let promised =
            self.promised.iter().enumerate().filter_map(|(at, byte)| Some((at, (*byte)?)));
        let lost =
            promised.filter(|&(at, (byte, of))| of < term && log.get(at) != Some(&byte)).min();
        if let Some((at, (_, of))) = lost {
            self.lose(at, of, term);
        }
        self.inherited.push((term, log));
    }

    /// A deposed primary may do this long after its successors have begun.
    pub fn acknowledged(&mut self, term: Term, start: usize, bytes: &[u8]) {
        let end = start + bytes.len();
        let lacks_it =
            |(later, log): &&(Term, Vec<u8>)| *later > term && log.get(start..end) != Some(bytes);
        if let Some(&(later, _)) = self.inherited.iter().find(lacks_it) {
            self.lose(start, term, later);
        }
        self.promised.resize(self.promised.len().max(end), None);
        for (at, &byte) in (start..).zip(bytes) {
            let (earlier, of) = self.promised[at].get_or_insert((byte, term));
            *of = term.min(*of);
            if *earlier != byte {
                self.violation
                    .get_or_insert(format!("data loss: two records were acknowledged at {at}"));
            }
        }
    }

    pub fn applied(&mut self, digest: Digest, record: &[u8]) {
        if *self.hashes.entry(digest.end).or_insert(digest.hash) != digest.hash {
            self.violation
                .get_or_insert(format!("data loss: two state machines differ at {}", digest.end));
        }
        self.values.insert(digest.end, value_of(record));
        if self.never_appended.contains(record) {
            self.violation.get_or_insert("a record that was not appended is applied".into());
        }
    }

    /// Whether the ledgers were ever in this state.
    pub fn knows(&self, digest: Digest) -> bool {
        digest == Digest::default() || self.hashes.get(&digest.end) == Some(&digest.hash)
    }

    pub fn acknowledged_bytes(&self) -> usize {
        self.promised.len()
    }

    pub fn is_superseded(&self, term: Term) -> bool {
        self.inherited.iter().any(|(later, _)| *later > term)
    }

    pub fn check_final_log(&mut self, log: &[u8]) {
        self.took_office(Term::new(u64::MAX), log.to_vec());
        // A drill may follow, and acknowledge more.
        self.inherited.pop();
        let mut rest = log;
        while let Some((record, after)) =
            rest.first().map(|&length| rest.split_at(length.max(1).into()))
        {
            if self.never_appended.contains(record) {
                self.violation.get_or_insert("a record that was not appended is in the log".into());
            }
            rest = after;
        }
    }

    fn lose(&mut self, at: usize, of: Term, later: Term) {
        let loss = format!("data loss: term {later} lacks what term {of} acknowledged at {at}");
        self.violation.get_or_insert(loss);
    }
}
