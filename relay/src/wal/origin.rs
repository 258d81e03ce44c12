//! Whose WAL a directory holds. docs/formats.md gives the file's layout.

use std::fmt;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use syncrep::Lsn;

const FILE: &str = "relay.json";
const FORMAT: u64 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Origin {
    /// Text, since JSON's readers often round numbers this large.
    pub system: String,
    pub timeline: u32,
    pub segment_bytes: u64,
    pub server_version: String,
}

impl Origin {
    pub fn read(directory: &Path) -> Result<Option<Self>> {
        let path = directory.join(FILE);
        let read = || match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            bytes => {
                let stored: serde_json::Value = serde_json::from_slice(&bytes?)?;
                ensure!(
                    stored["format"] == FORMAT,
                    "format {} needs a later release",
                    stored["format"]
                );
                Self::deserialize(stored)?.checked().map(Some)
            }
        };
        read().with_context(|| format!("cannot read {path:?}"))
    }

    pub fn checked(self) -> Result<Self> {
        let bytes = self.segment_bytes;
        let is_valid = bytes.is_power_of_two() && (1 << 20..=1 << 30).contains(&bytes);
        ensure!(is_valid, "{bytes} bytes is not a size of WAL segment");
        Ok(self)
    }

    pub fn write(&self, directory: &Path) -> Result<()> {
        let mut stored = serde_json::to_value(self)?;
        stored["format"] = FORMAT.into();
        super::create_whole(directory, FILE, [format!("{stored:#}\n")])
    }

    pub fn is_same_log(&self, other: &Self) -> bool {
        (&self.system, self.timeline, self.segment_bytes)
            == (&other.system, other.timeline, other.segment_bytes)
    }

    pub fn segment_start(&self, lsn: Lsn) -> Lsn {
        Lsn::new(lsn.get() - lsn.get() % self.segment_bytes)
    }

    pub fn segment_end(&self, lsn: Lsn) -> Lsn {
        Lsn::new(self.segment_start(lsn).get().saturating_add(self.segment_bytes))
    }

    pub fn segment_name(&self, lsn: Lsn) -> String {
        let (high, low) = (lsn.get() >> 32, u64::from(lsn.get() as u32));
        format!("{:08X}{high:08X}{:08X}", self.timeline, low / self.segment_bytes)
    }

    /// Where the segment of this name starts, if it is one of this log's.
    pub fn parse_segment_name(&self, name: &str) -> Option<Lsn> {
        let number = u64::from_str_radix(name.get(8..)?, 16).ok()?;
        let start =
            Lsn::new((number >> 32 << 32) | (u64::from(number as u32) * self.segment_bytes));
        (self.segment_name(start) == name).then_some(start)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let megabytes = self.segment_bytes >> 20;
        write!(f, "system {}, timeline {} ({megabytes} MB segments)", self.system, self.timeline)
    }
}
