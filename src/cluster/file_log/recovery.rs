//! Finds what a directory holds, when its log is opened. Damage does not keep it from opening, since
//! the node can repair that. Of a damaged log, nothing is removed here.
//!
//! Only the last segment is read. Damage in the other segments is found when they are first read.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::catalog::Catalog;
use super::files::{self, Directory, invalid};
use super::format::{HEADER_BYTES, Header};
use super::head::{HEAD, Head, Segment};
use super::index::{Index, Scan};
use super::spare::Spare;
use super::state::STATE;

/// The end of a hole after which the log may have had more.
pub(super) const UNKNOWN_END: u64 = u64::MAX;

pub(super) struct Recovered {
    pub(super) catalog: Catalog,
    /// The parts of the log that are known to be damaged, in order.
    pub(super) holes: Vec<Range<u64>>,
    /// The segments of a log that has lost its head. They stay until there is a new one.
    pub(super) orphans: Vec<String>,
}

pub(super) fn recover(directory: &Arc<dyn Directory>) -> io::Result<Recovered> {
    // The last writer may have died between a rename and its sync.
    directory.sync()?;
    let names = directory.names()?;
    let segments = || names.iter().filter_map(|name| Some((Segment::number_in(name)?, name)));
    let (mut holes, mut orphans) = (Vec::new(), Vec::new());
    let is_in_use = |name: &String| name == HEAD.name || name == STATE.name;
    let head = match Head::load(&**directory)? {
        Some(head) => head,
        None if names.iter().any(is_in_use) || segments().next().is_some() => {
            holes.push(0..UNKNOWN_END);
            orphans.extend(segments().map(|(_, name)| name.clone()));
            let next_number = segments().map(|(number, _)| number + 1).max().unwrap_or(0);
            Head { next_number, ..Head::default() }
        }
        None => Head::default().store(&**directory).map(|()| Head::default())?,
    };
    for (number, name) in segments().filter(|&(number, _)| number >= head.next_number) {
        refuse_frames(&**directory, number, name)?;
    }

    let present = BTreeSet::from_iter(segments().map(|(number, _)| number));
    let missing = head.segments.windows(2).filter(|pair| !present.contains(&pair[0].number));
    holes.extend(missing.map(|pair| pair[0].header.start..pair[1].header.start));
    let scan = head.segments.last().map(|last| scan_last(&**directory, last, &mut holes));
    let (end, last) = scan.transpose()?.unwrap_or((head.start, None));
    if end < head.start {
        holes.push(head.start..UNKNOWN_END);
    }

    let patches = names.iter().filter_map(|name| Some((Segment::patch_number_in(name)?, name)));
    let unlisted =
        segments().chain(patches).filter(|&(number, _)| orphans.is_empty() && !head.has(number));
    let spares = names.iter().filter(|name| Spare::has_name(name));
    // One that stays does no harm, and is tried again at the next opening.
    unlisted.map(|(_, name)| name).chain(spares).for_each(|name| drop(directory.remove(name)));
    let end = end.max(head.start);
    Ok(Recovered { catalog: Catalog::new(Arc::clone(directory), head, end, last), holes, orphans })
}

/// Returns where the log ends.
fn scan_last(
    directory: &dyn Directory,
    last: &Segment,
    all_holes: &mut Vec<Range<u64>>,
) -> io::Result<(u64, Option<Index>)> {
    let Some(Scan { index, end, holes, is_end_in_doubt }) = Index::scan(directory, last)? else {
        all_holes.push(last.header.start..UNKNOWN_END);
        return Ok((last.header.start, None));
    };
    index.file.sync()?;
    all_holes.extend(holes);
    all_holes.extend(is_end_in_doubt.then_some(end..UNKNOWN_END));
    Ok((end, Some(index)))
}

/// A crash can leave a segment that the head does not have yet, but never with frames in it.
fn refuse_frames(directory: &dyn Directory, number: u64, name: &str) -> io::Result<()> {
    let header = files::salvage(&*directory.open(name)?, 0, HEADER_BYTES as usize)?.bytes;
    let scan = Header::decode(&header)
        .map(|header| Index::scan(directory, &Segment { number, header, is_patch: false }));
    if scan.transpose()?.flatten().is_none_or(|scan| scan.index.end.offset == HEADER_BYTES) {
        return Ok(());
    }
    Err(invalid(
        directory,
        name,
        "this is another log's segment, or the `head` file was restored from an older copy",
    ))
}
