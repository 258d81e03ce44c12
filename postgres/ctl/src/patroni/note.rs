//! What the hooks of one election tell each other, under `syncrep` in Patroni's shared configuration.
//!
//! Evidence does not last by itself. Patroni overwrites the lost leader's position with that of a member that is
//! refused, and an operator may restore a policy while the election goes on.

use std::collections::BTreeSet;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use syncrep::{Lsn, Policy};

use super::api::Fork;

const VERSION: u32 = 1;
/// An election can end with no promotion, and so leave its note for the next. The operator's word must not last so long.
const WORD_LASTS_MINUTES: u64 = 10;

/// An operator may have written it, with only `after` and `accept_loss`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Note {
    version: u32,
    /// Where the lost primary's timeline began. A note of an earlier election has another.
    pub after: String,
    /// When the first hook ran, in seconds since 1970.
    began: u64,
    /// When a hook last ran, in minutes since 1970.
    seen: u64,
    /// The lost primary had written this much WAL.
    pub wal_end: Option<Lsn>,
    /// The ends of WAL of members on other timelines. Patroni may show one in place of the lost primary's.
    pub dead_ends: BTreeSet<Lsn>,
    /// Each that Patroni or a member has been seen to have.
    pub policies: Vec<Policy>,
    /// Each that has been seen, since Patroni forgets those that stay away.
    pub members: BTreeSet<String>,
    /// These have been cloned again, so they no longer show what they had confirmed.
    pub rebuilt: BTreeSet<String>,
    /// These have let another member lead instead, and will not do so twice.
    pub yielded: BTreeSet<String>,
    /// These were allowed to promote, and may have led a timeline that Patroni has not heard of.
    pub promoted: BTreeSet<String>,
    /// Only the operator sets it.
    #[serde(skip_serializing)]
    pub accept_loss: Option<String>,
}

impl Note {
    /// `None` unless it is of the election that follows `fork`.
    pub fn read(stored: &Value, fork: Option<&Fork>) -> Result<Option<Self>> {
        let version = stored["version"].as_u64().unwrap_or_default();
        ensure!(
            version <= VERSION.into(),
            "the note under `syncrep` has version {version}, which is of a later release"
        );
        let new = Self::new(fork);
        if stored["after"] != new.after {
            return Ok(None);
        }
        let note = Self::deserialize(stored)
            .context("cannot read the note under `syncrep` in Patroni's configuration")?;
        Ok(Some(if version == 0 { Self { accept_loss: note.accept_loss, ..new } } else { note }))
    }

    pub fn new(fork: Option<&Fork>) -> Self {
        let after = fork.map_or("the bootstrap".into(), |fork| {
            format!("timeline {} at {}", fork.parent, fork.at)
        });
        Self { version: VERSION, after, began: now().as_secs(), seen: minutes(), ..Self::default() }
    }

    /// How long this election has lasted.
    pub fn age(&self) -> Duration {
        now().saturating_sub(Duration::from_secs(self.began))
    }

    /// Takes the operator's word from the note that Patroni has, if that is current.
    pub fn renew(&mut self, stored: Option<&Self>) {
        self.seen = minutes();
        self.accept_loss =
            stored.filter(|it| it.is_current()).and_then(|it| it.accept_loss.clone());
    }

    fn is_current(&self) -> bool {
        minutes().abs_diff(self.seen) <= WORD_LASTS_MINUTES
    }

    /// For `PATCH /config`. It takes back the operator's word from an earlier election.
    pub fn patch(&self, stored: Option<&Self>) -> Value {
        let mut note = json!(self);
        if !stored.is_some_and(Self::is_current) {
            note["accept_loss"] = Value::Null;
        }
        json!({ "syncrep": note })
    }
}

fn minutes() -> u64 {
    now().as_secs() / 60
}

fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sample_counts_only_for_its_own_election() {
        let sample = include_str!("../../../../tests/data/formats/election-note-v1/config.json");
        let sample: Value = serde_json::from_str(sample).unwrap();
        let fork = Fork { parent: 2, at: Lsn::new(0x100), leader: None };
        let note = Note::read(&sample["syncrep"], Some(&fork)).unwrap().unwrap();
        assert_eq!(note.patch(Some(&Note::new(None))), sample);
        assert!(Note::read(&sample["syncrep"], None).unwrap().is_none());
        assert!(Note::read(&json!({ "version": 2 }), None).is_err());
    }

    #[test]
    fn the_operators_word_lapses_when_no_hook_runs() {
        for (idle_minutes, word) in [(1, Some("b")), (60, None)] {
            let seen = minutes() - idle_minutes;
            let stored = Note { seen, accept_loss: Some("b".into()), ..Note::new(None) };
            let mut note = stored.clone();
            note.renew(Some(&stored));
            assert_eq!(note.accept_loss.as_deref(), word);
            assert_eq!(
                note.patch(Some(&stored))["syncrep"].get("accept_loss").is_some(),
                word.is_none()
            );
        }
    }

    #[test]
    fn an_operator_can_give_the_word_where_no_hook_may_write() {
        let word = json!({ "after": "the bootstrap", "accept_loss": "b" });
        let note = Note::read(&word, None).unwrap().unwrap();
        assert_eq!((note.version, note.accept_loss.as_deref()), (VERSION, Some("b")));
    }
}
