//! Whose WAL a directory holds. postgres/docs/formats.md gives the file's layout.

use std::fmt;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use syncrep::Lsn;

use super::files;
use crate::exit::NeedsOperator;

const FILE: &str = "relay.json";
const FORMAT: u64 = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Origin {
    format: u64,
    /// Text, since JSON's readers often round numbers this large.
    pub system: String,
    pub timeline: u32,
    pub segment_bytes: u64,
    pub server_version: String,
}

impl Origin {
    pub fn new(
        system: u64,
        timeline: u32,
        segment_bytes: u64,
        server_version: String,
    ) -> Result<Self> {
        Self { format: FORMAT, system: system.to_string(), timeline, segment_bytes, server_version }
            .checked()
    }

    pub fn read(directory: &Path) -> Result<Option<Self>> {
        let path = directory.join(FILE);
        let decode = |bytes: Vec<u8>| {
            let stored: serde_json::Value = serde_json::from_slice(&bytes)?;
            let format = &stored["format"];
            ensure!(*format == 1 || *format == FORMAT, "format {format} needs a later release");
            Self::deserialize(stored)?.checked()
        };
        let origin = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes.map_err(anyhow::Error::from).and_then(decode),
        };
        origin
            .map(Some)
            .with_context(|| format!("cannot read {path:?}"))
            .map_err(NeedsOperator::from_error)
    }

    fn checked(self) -> Result<Self> {
        let bytes = self.segment_bytes;
        let is_valid = bytes.is_power_of_two() && (1 << 20..=1 << 30).contains(&bytes);
        ensure!(is_valid, "{bytes} bytes is not a size of WAL segment");
        Ok(self)
    }

    pub fn write(&self, directory: &Path) -> Result<()> {
        let stored = serde_json::to_value(Self { format: FORMAT, ..self.clone() })?;
        files::replace(directory, FILE, [format!("{stored:#}\n")])
    }

    /// Raises the directory's format version, so that an older release, which would not keep the
    /// newer files up to date, refuses it.
    pub fn upgrade(&self, directory: &Path) -> Result<()> {
        if self.format == FORMAT { Ok(()) } else { self.write(directory) }
    }

    pub fn is_same_system(&self, other: &Self) -> bool {
        (&self.system, self.segment_bytes) == (&other.system, other.segment_bytes)
    }

    pub fn segment_start(&self, lsn: Lsn) -> Lsn {
        Lsn::new(lsn.get() - lsn.get() % self.segment_bytes)
    }

    pub fn segment_end(&self, lsn: Lsn) -> Lsn {
        Lsn::new(self.segment_start(lsn).get().saturating_add(self.segment_bytes))
    }

    pub fn segment_name(&self, timeline: u32, lsn: Lsn) -> String {
        let (high, low) = (lsn.get() >> 32, u64::from(lsn.get() as u32));
        format!("{timeline:08X}{high:08X}{:08X}", low / self.segment_bytes)
    }

    /// Where the segment of this name starts, on whichever timeline, if it is a segment's name.
    pub fn start_of_segment(&self, name: &str) -> Option<Lsn> {
        let timeline = u32::from_str_radix(name.get(..8)?, 16).ok()?;
        let number = u64::from_str_radix(name.get(8..)?, 16).ok()?;
        let start =
            Lsn::new((number >> 32 << 32) | (u64::from(number as u32) * self.segment_bytes));
        (self.segment_name(timeline, start) == name).then_some(start)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let megabytes = self.segment_bytes >> 20;
        write!(f, "system {}, timeline {} ({megabytes} MB segments)", self.system, self.timeline)
    }
}
