//! The file that says where the log starts, and which segments make it up.
//!
//! A truncation leaves the frames that it cuts off in their file. So a segment alone cannot say how
//! much of it counts, and if its successor were lost, those bytes would come back.

use std::io;

use super::files::{self, Directory, invalid};
use super::format::Header;
use super::mirrored::Mirrored;
use crate::cluster::failover::FormatError;
use crate::cluster::failover::codec::{Field, fields};

pub(super) const HEAD: Mirrored = Mirrored { name: "head", magic: b"SYNCHEAD" };
const SUFFIX: &str = ".wal";
const PATCH_SUFFIX: &str = ".patch";
/// No number in a head is near overflowing.
const MOST: u64 = u64::MAX / 2;

#[derive(Clone, Debug, Default)]
pub(super) struct Head {
    /// The end of a record.
    pub(super) start: u64,
    /// No segment has had this number, or a higher one.
    pub(super) next_number: u64,
    /// With rising starts, of which only the first can be at or before the log's. Each holds the log
    /// up to the next.
    pub(super) segments: Vec<Segment>,
    /// Each holds the log up to its end, in the place of whatever was there before it. Oldest first.
    pub(super) patches: Vec<(Segment, u64)>,
}

fields!(Head { start, next_number, segments, patches });

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Segment {
    /// It names the file.
    pub(super) number: u64,
    pub(super) header: Header,
    pub(super) is_patch: bool,
}

fields!(Segment { number, header, is_patch });

impl Segment {
    pub(super) fn name(&self) -> String {
        files::numbered(self.number, if self.is_patch { PATCH_SUFFIX } else { SUFFIX })
    }

    /// Returns `None` if `name` is not that of a segment.
    pub(super) fn number_in(name: &str) -> Option<u64> {
        files::number_in(name, SUFFIX).filter(|&number| number < MOST)
    }

    pub(super) fn patch_number_in(name: &str) -> Option<u64> {
        files::number_in(name, PATCH_SUFFIX)
    }
}

impl Head {
    /// Returns `None` if it is missing, or damaged.
    pub(super) fn load(directory: &dyn Directory) -> io::Result<Option<Self>> {
        let decode = |bytes: Vec<u8>| {
            let head = Self::from_whole(&bytes).filter(Self::is_valid);
            head.ok_or_else(|| invalid(directory, HEAD.name, FormatError::Damaged("log's head")))
        };
        HEAD.load(directory)?.map(decode).transpose()
    }

    fn is_valid(&self) -> bool {
        let starts = self.segments.iter().map(|segment| segment.header.start);
        starts.clone().is_sorted_by(|earlier, later| earlier < later)
            && starts.clone().next().is_none_or(|first| first <= self.start)
            && starts.chain([self.start, self.next_number]).all(|number| number <= MOST)
    }

    pub(super) fn store(&self, directory: &dyn Directory) -> io::Result<()> {
        let mut bytes = Vec::new();
        self.put(&mut bytes);
        HEAD.replace(directory, &bytes)
    }

    /// The segment or patch that holds the byte at `position`, and where another takes over.
    pub(super) fn holding(&self, position: u64) -> Option<(Segment, Option<u64>)> {
        let next = self.segments.partition_point(|it| it.header.start <= position);
        let (segment, end) = match self.patch_at(position) {
            Some((patch, end)) => (patch, Some(end)),
            None => (
                self.segments[next.checked_sub(1)?],
                self.segments.get(next).map(|it| it.header.start),
            ),
        };
        let later = self
            .patches
            .iter()
            .map(|(patch, _)| patch.header.start)
            .filter(|&start| start > position);
        Some((segment, later.chain(end).min()))
    }

    pub(super) fn patch_at(&self, position: u64) -> Option<(Segment, u64)> {
        self.patches
            .iter()
            .rfind(|(patch, end)| (patch.header.start..*end).contains(&position))
            .copied()
    }

    pub(super) fn push_patch(&mut self, patch: Segment, end: u64) {
        self.patches.retain(|(earlier, its_end)| {
            earlier.header.start < patch.header.start || *its_end > end
        });
        self.patches.push((patch, end));
        self.next_number = patch.number + 1;
    }

    /// Makes `segment` the last, which cuts off whatever the others have beyond its start.
    pub(super) fn push(&mut self, segment: Segment) {
        self.segments.retain(|earlier| earlier.header.start < segment.header.start);
        self.segments.push(segment);
        self.patches.retain_mut(|(patch, end)| {
            *end = segment.header.start.min(*end);
            patch.header.start < *end
        });
        self.next_number = segment.number + 1;
        self.trim(self.start.min(segment.header.start));
    }

    pub(super) fn trim(&mut self, start: u64) {
        let next = self.segments.partition_point(|it| it.header.start <= start);
        self.segments.drain(..next.saturating_sub(1));
        self.patches.retain(|&(_, end)| end > start);
        self.start = start;
    }

    pub(super) fn has(&self, number: u64) -> bool {
        self.segments.binary_search_by_key(&number, |segment| segment.number).is_ok()
            || self.patches.iter().any(|(patch, _)| patch.number == number)
    }

    pub(super) fn files(&self) -> impl Iterator<Item = Segment> {
        self.segments.iter().copied().chain(self.patches.iter().map(|&(patch, _)| patch))
    }
}
