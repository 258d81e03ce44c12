//! What a primary with `pg_syncrep` tells its standbys through the WAL. postgres/docs/formats.md gives the format.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use syncrep::Policy;

const VERSION: u32 = 1;
/// A name that is left out only makes a failover more careful.
const MOST_PAST_STANDBYS: usize = 1024;

/// Who may confirm the commits that follow this record in the WAL, up to the next record.
///
/// A standby that has replayed it has every earlier commit. So a failover to that standby need not know any
/// earlier policy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PolicyRecord {
    version: u32,
    pub timeline: u32,
    /// There are several during a change. Under an empty one, commits wait for nobody.
    pub policies: Vec<Policy>,
    /// The clients that are streaming and may vote, in lower case.
    pub voters: BTreeSet<String>,
    /// All that have done so on this timeline. None of them is its primary.
    pub standbys: BTreeSet<String>,
}

impl PolicyRecord {
    /// The record that follows `last`.
    pub fn next(
        last: Option<&Self>,
        timeline: u32,
        policies: Vec<Policy>,
        voters: BTreeSet<String>,
    ) -> Self {
        let last = last.filter(|last| last.timeline == timeline);
        let mut standbys = last.map(|last| last.standbys.clone()).unwrap_or_default();
        if standbys.len() < MOST_PAST_STANDBYS {
            standbys.extend(voters.iter().cloned());
        }
        Self { version: VERSION, timeline, policies, voters, standbys }
    }

    /// JSON that is all ASCII, so that a database of any encoding can show it.
    pub fn encode(&self) -> String {
        let json = serde_json::to_string(self).expect("it has only strings and numbers");
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte) if byte.is_ascii() => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        json.encode_utf16().map(escape).collect()
    }

    pub fn decode(json: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let damaged = |error| format!("the policy record is damaged: {error}");
        match serde_json::from_str(json).map_err(damaged)? {
            Versioned { version: VERSION } => serde_json::from_str(json).map_err(damaged),
            Versioned { version } => {
                Err(format!("the policy record has version {version}, which is of a later release"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sample_reads_as_it_was_written_and_a_later_version_is_refused() {
        let sample = include_str!("../../../tests/data/formats/policy-record-v1/pg_syncrep.json");
        let names = |names: &[&str]| names.iter().map(|&name| name.into()).collect();
        let policies = ["ANY 1 (a, \"é\")", ""].map(|it| it.parse().unwrap()).to_vec();
        let first = PolicyRecord::next(None, 2, Vec::new(), names(&["b"]));
        let record = PolicyRecord::next(Some(&first), 2, policies, names(&["a"]));
        assert_eq!(record.encode(), sample);
        assert_eq!(PolicyRecord::decode(sample).as_ref(), Ok(&record));
        assert!(PolicyRecord::decode(r#"{"version":2}"#).unwrap_err().contains("later release"));
        assert!(PolicyRecord::next(Some(&record), 3, Vec::new(), names(&[])).standbys.is_empty());
    }
}
