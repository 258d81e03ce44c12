//! Finds which of a directory's segments make up the log.
//!
//! The *head* is a file with a copy of the last segment's header, and each header leads to the one
//! before. Without it, a log that had lost its last segment would look whole, and would have the
//! bytes again that this segment had cut off.

use std::collections::BTreeMap;
use std::io;

use super::catalog::{Indexed, Segment, invalid, load_header};
use super::files::Directory;
use super::format::{HEADER_BYTES, Header};
use crate::lsn::Lsn;

pub(super) const HEAD: &str = "head";

/// The log's segments, in order. Any others among `names` hold nothing that is needed.
pub(super) fn load(directory: &dyn Directory, names: &[String]) -> io::Result<Vec<Segment>> {
    let numbers = names.iter().filter_map(|name| Segment::number_in(name));
    let all =
        numbers.map(|number| Segment::load(directory, number)).collect::<io::Result<Vec<_>>>()?;
    let last = last_of(directory, names, &all)?;

    // A crash can leave a segment that the head does not lead to yet, but never with frames in it.
    for later in all.iter().filter(|it| last.is_none_or(|last| it.number > last.number)) {
        if Indexed::scan(directory, later)?.end.offset > HEADER_BYTES {
            let why = "this is another log's segment, or the file called head is missing or old";
            return Err(invalid(directory, &later.name(), why));
        }
    }

    let by_id = BTreeMap::from_iter(all.iter().map(|segment| (segment.header.id, *segment)));
    let mut chain = Vec::from_iter(last);
    while let Some(&segment @ Segment { header: Header { previous, start: start @ 1.., .. }, .. }) =
        chain.last()
    {
        let why = || {
            format!(
                "the segment before this one, with the log up to {}, is missing",
                Lsn::new(start)
            )
        };
        let previous = by_id.get(&previous).filter(|previous| previous.header.start < start);
        chain.push(*previous.ok_or_else(|| invalid(directory, &segment.name(), why()))?);
    }
    chain.reverse();
    Ok(chain)
}

fn last_of(
    directory: &dyn Directory,
    names: &[String],
    all: &[Segment],
) -> io::Result<Option<Segment>> {
    if !names.iter().any(|name| name == HEAD) {
        return Ok(None);
    }
    let head = load_header(directory, HEAD)?;
    let last = all.iter().find(|segment| segment.header == head).ok_or_else(|| {
        let why =
            format!("the last segment, with the log from {} on, is missing", Lsn::new(head.start));
        invalid(directory, HEAD, why)
    })?;
    Ok(Some(*last))
}
