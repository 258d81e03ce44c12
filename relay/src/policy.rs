//! Where the policy comes from.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use syncrep::{Policy, limits};

/// Forgives what editors add, but never reads nothing as "no standby is needed".
pub fn parse(text: &str) -> Result<Policy> {
    let text = text.trim_start_matches('\u{feff}').trim_ascii();
    ensure!(!text.is_empty(), "the policy is empty, so the relay could acknowledge nothing");
    text.parse().context("bad policy")
}

pub fn read(path: &Path) -> Result<Policy> {
    read_text(path).and_then(|text| parse(&text)).with_context(|| format!("{path:?}"))
}

/// A small file that a person wrote.
pub fn read_text(path: &Path) -> Result<String> {
    // Room for a byte order mark and a line end.
    let (limit, mut bytes) = (limits::POLICY_BYTES + 5, Vec::new());
    File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= limit, "it is longer than the limit of {} bytes", limits::POLICY_BYTES);
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    text.context("it is not UTF-8 text: save it as UTF-8")
}
