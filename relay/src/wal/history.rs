//! Timeline history files.

use anyhow::{Context, Result};
use syncrep::Lsn;

pub fn file_name(timeline: u32) -> String {
    format!("{timeline:08X}.history")
}

/// Where a timeline was left, and for which.
#[derive(Clone, Copy, Debug)]
pub struct Switch {
    pub from: u32,
    pub to: u32,
    pub at: Lsn,
}

/// The switches that led to `timeline`, oldest first.
pub fn parse(timeline: u32, content: &[u8]) -> Result<Vec<Switch>> {
    let mut switches: Vec<Switch> = Vec::new();
    for line in String::from_utf8_lossy(content).lines().map(str::trim) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let mut words = line.split_whitespace();
        let mut entry = || Some((words.next()?.parse().ok()?, words.next()?.parse().ok()?));
        let (from, at) = entry().with_context(|| format!("bad line in {}", file_name(timeline)))?;
        if let Some(previous) = switches.last_mut() {
            previous.to = from;
        }
        switches.push(Switch { from, to: timeline, at });
    }
    Ok(switches)
}
