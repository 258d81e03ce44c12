//! The ids of one transaction's aborted subtransactions, of which there may be millions.
//!
//! The newest are in memory. The others are in sorted files, called runs. Each run is more than
//! twice as long as the next, so there are only a few, and a lookup searches each in turn.

use std::cmp::Ordering;
use std::path::Path;

use super::Xid;
use super::spill::{BLOCK_HEADER, SpillFile, words};
use crate::replslot::SlotError;

/// Every block of a run but the last has this many ids, so any block can be found by its number.
const BLOCK_IDS: u64 = 512;

#[derive(Debug, Default)]
pub(super) struct Aborted {
    recent: Vec<Xid>,
    runs: Vec<Run>,
}

impl Aborted {
    pub(super) fn memory(&self) -> usize {
        self.recent.capacity() * size_of::<Xid>()
    }

    pub(super) fn insert(&mut self, subtransaction: Xid) {
        self.recent.push(subtransaction);
    }

    /// Writes what is in memory as a new run in `directory`, merged with any that are too short.
    pub(super) fn spill(&mut self, directory: &Path, xid: Xid) -> Result<(), SlotError> {
        if self.recent.is_empty() {
            return Ok(());
        }
        self.sort();
        let recent = std::mem::take(&mut self.recent);
        let mut ids = recent.len() as u64;
        // This only grows, so it names the new file apart from the runs that it is made from.
        let total = ids + self.runs.iter().map(|run| run.ids).sum::<u64>();
        let file = SpillFile::create(directory.join(format!("{}.aborted{total}", xid.0)), xid)?;

        let mut sources: Vec<Source> = vec![Box::new(recent.into_iter().map(Ok))];
        while let Some(length) = self.runs.last().map(|run| run.ids).filter(|&it| it <= 2 * ids) {
            ids += length;
            sources.extend(self.runs.pop().map(Run::into_ids));
        }
        self.runs.push(Run::write(file, merge(sources))?);
        Ok(())
    }

    /// It must be called between the last insertion and the first lookup.
    pub(super) fn sort(&mut self) {
        self.recent.sort_unstable();
    }

    #[inline]
    pub(super) fn contains(&mut self, id: Xid) -> Result<bool, SlotError> {
        for run in &mut self.runs {
            if run.contains(id)? {
                return Ok(true);
            }
        }
        Ok(self.recent.binary_search(&id).is_ok())
    }
}

/// Ids in ascending order.
type Source = Box<dyn Iterator<Item = Result<Xid, SlotError>>>;

fn merge(sources: Vec<Source>) -> impl Iterator<Item = Result<Xid, SlotError>> {
    let mut sources: Vec<_> = sources.into_iter().map(Iterator::peekable).collect();
    std::iter::from_fn(move || {
        // An error has the key `None`, which is the lowest, and so it comes out at once.
        let heads = sources.iter_mut().filter_map(|source| {
            let key = source.peek()?.as_ref().ok().copied();
            Some((key, source))
        });
        heads.min_by_key(|&(key, _)| key)?.1.next()
    })
}

#[derive(Debug)]
struct Run {
    file: SpillFile,
    ids: u64,
    lowest: Xid,
    highest: Xid,
    /// The block that was read last. Ids are mostly looked up in order, so it mostly has the
    /// answer.
    cached: Vec<Xid>,
}

impl Run {
    fn write(
        file: SpillFile,
        mut ids: impl Iterator<Item = Result<Xid, SlotError>>,
    ) -> Result<Self, SlotError> {
        let mut run = Self { file, ids: 0, lowest: Xid(u64::MAX), highest: Xid(0), cached: vec![] };
        loop {
            let block = ids.by_ref().take(BLOCK_IDS as usize).collect::<Result<Vec<_>, _>>()?;
            let (Some(&first), Some(&last)) = (block.first(), block.last()) else { return Ok(run) };
            (run.lowest, run.highest) = (run.lowest.min(first), last);
            run.ids += block.len() as u64;
            run.file.append(&Vec::from_iter(block.iter().flat_map(|id| id.0.to_ne_bytes())))?;
        }
    }

    fn read_block(&mut self, number: u64) -> Result<Vec<Xid>, SlotError> {
        let mut bytes = Vec::new();
        self.file.read(number * (BLOCK_HEADER as u64 + 8 * BLOCK_IDS), &mut bytes)?;
        Ok(bytes.chunks_exact(8).map(|id| Xid(words::<1>(id)[0])).collect())
    }

    fn into_ids(mut self) -> Source {
        let blocks = 0..self.ids.div_ceil(BLOCK_IDS);
        Box::new(blocks.flat_map(move |number| match self.read_block(number) {
            Ok(ids) => ids.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        }))
    }

    fn contains(&mut self, id: Xid) -> Result<bool, SlotError> {
        if !(self.lowest..=self.highest).contains(&id) {
            return Ok(false);
        }
        let mut blocks = 0..self.ids.div_ceil(BLOCK_IDS);
        while !blocks.is_empty() && self.beside_cached(id) != Ordering::Equal {
            let middle = blocks.start.midpoint(blocks.end);
            self.cached = self.read_block(middle)?;
            match self.beside_cached(id) {
                Ordering::Less => blocks.end = middle,
                _ => blocks.start = middle + 1,
            }
        }
        Ok(self.cached.binary_search(&id).is_ok())
    }

    /// Whether `id` is before, within or after the span of the cached block.
    fn beside_cached(&self, id: Xid) -> Ordering {
        match (self.cached.first(), self.cached.last()) {
            (Some(&first), Some(&last)) => id.cmp(&id.clamp(first, last)),
            _ => Ordering::Greater,
        }
    }
}
