//! Sizes in PostgreSQL's units, which go by 1,024.

use anyhow::{Context, Result};

pub fn parse(text: &str) -> Result<u64> {
    let size = parse_size::Config::new().with_binary().parse_size(text);
    size.with_context(|| format!("{text:?} is not a size such as 512MB"))
}
