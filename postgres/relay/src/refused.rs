//! The standbys that were found to have another history. They stay refused until an operator has
//! dealt with them: once the primary has written as much, their positions would look like any
//! other.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use parking_lot::Mutex;

use crate::exit::NeedsOperator;
use crate::wal::files;

const FILE: &str = "refused.json";
/// A client chooses its own name, so the list needs a bound.
const MOST_NAMES: usize = 1024;

/// By name in ASCII lower case, why it was refused.
type Reasons = BTreeMap<String, String>;

pub struct Refused {
    directory: PathBuf,
    reasons: Mutex<Reasons>,
    /// What the file contains. This lock is held while the file is written.
    stored: Mutex<Reasons>,
}

impl Refused {
    pub fn open(directory: &Path) -> Result<Self> {
        let path = directory.join(FILE);
        let reasons: Result<Reasons> = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Reasons::new()),
            Err(error) => Err(error.into()),
            Ok(bytes) => serde_json::from_slice(&bytes).map_err(NeedsOperator::from_error),
        };
        let reasons = reasons.with_context(|| format!("cannot read {path:?}"))?;
        let stored = Mutex::new(reasons.clone());
        Ok(Self { directory: directory.to_owned(), reasons: Mutex::new(reasons), stored })
    }

    pub fn all(&self) -> Reasons {
        self.reasons.lock().clone()
    }

    pub fn why(&self, name: &str) -> Option<String> {
        self.reasons.lock().get(&name.to_ascii_lowercase()).cloned()
    }

    pub fn add(&self, name: &str, why: String) {
        let mut reasons = self.reasons.lock();
        if reasons.len() < MOST_NAMES {
            reasons.insert(name.to_ascii_lowercase(), why);
        }
    }

    /// Returns whether it was refused.
    pub fn remove(&self, name: &str) -> bool {
        self.reasons.lock().remove(&name.to_ascii_lowercase()).is_some()
    }

    /// Makes any changes durable. Blocks.
    pub fn sync(&self) -> Result<()> {
        let mut stored = self.stored.lock();
        let reasons = self.all();
        if reasons != *stored {
            files::replace(&self.directory, FILE, [serde_json::to_vec_pretty(&reasons)?])?;
            *stored = reasons;
        }
        Ok(())
    }
}
