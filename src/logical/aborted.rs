//! The ids of one transaction's aborted subtransactions, of which there may be millions.
//!
//! The newest are in memory. The others are in sorted files, called runs. Each run is more than
//! twice as long as the next, so there are only a few.
//!
//! A transaction's changes do not come in the order of their ids: an outer savepoint's alternate
//! with an inner one's. Looking each up by itself would read a block of a run for every change. So
//! the ids of a whole window of changes are sorted and looked up together, which reads each block
//! at most once for the window.

use std::path::Path;

use super::Xid;
use super::spill::{BLOCK_HEADER, SpillFile, words};
use crate::replslot::SlotError;

/// Every block of a run but the last has this many ids, so any block can be found by its number.
const BLOCK_IDS: u64 = 512;

const SMALLEST_WINDOW_BYTES: usize = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct Aborted {
    recent: Vec<Xid>,
    runs: Vec<Run>,
    /// The aborted ids from the runs that occur in the current window of changes, in ascending order.
    loaded: Vec<Xid>,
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
        // The total only grows, so the new file's name differs from those of the runs that it merges.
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

    /// How many bytes of changes to [load](Self::load) for at once.
    pub(super) fn window_bytes(&self, memory_budget: usize) -> usize {
        if self.runs.is_empty() { 0 } else { (memory_budget / 2).max(SMALLEST_WINDOW_BYTES) }
    }

    /// Reads what [`contains`](Self::contains) needs to answer for `ids`, and for no others.
    pub(super) fn load(&mut self, ids: impl Iterator<Item = Xid>) -> Result<(), SlotError> {
        if self.runs.is_empty() {
            return Ok(());
        }
        let mut ids = Vec::from_iter(ids);
        ids.sort_unstable();
        ids.dedup();
        self.loaded.clear();
        self.runs.iter_mut().try_for_each(|run| run.find(&ids, &mut self.loaded))?;
        self.loaded.sort_unstable();
        Ok(())
    }

    #[inline]
    pub(super) fn contains(&self, id: Xid) -> bool {
        self.recent.binary_search(&id).is_ok() || self.loaded.binary_search(&id).is_ok()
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
    /// The lowest and the highest id of each block.
    spans: Vec<(Xid, Xid)>,
}

impl Run {
    fn write(
        file: SpillFile,
        mut ids: impl Iterator<Item = Result<Xid, SlotError>>,
    ) -> Result<Self, SlotError> {
        let mut run = Self { file, ids: 0, spans: Vec::new() };
        loop {
            let block = ids.by_ref().take(BLOCK_IDS as usize).collect::<Result<Vec<_>, _>>()?;
            let (Some(&first), Some(&last)) = (block.first(), block.last()) else { return Ok(run) };
            run.spans.push((first, last));
            run.ids += block.len() as u64;
            run.file.append(&Vec::from_iter(block.iter().flat_map(|id| id.0.to_ne_bytes())))?;
        }
    }

    fn read_block(&mut self, number: u64) -> Result<Vec<Xid>, SlotError> {
        let mut bytes = Vec::new();
        self.file.read(number * (BLOCK_HEADER as u64 + 8 * BLOCK_IDS), &mut bytes, 0)?;
        Ok(bytes.chunks_exact(8).map(|id| Xid(words::<1>(id)[0])).collect())
    }

    fn into_ids(mut self) -> Source {
        let blocks = 0..self.ids.div_ceil(BLOCK_IDS);
        Box::new(blocks.flat_map(move |number| match self.read_block(number) {
            Ok(ids) => ids.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        }))
    }

    /// Adds to `found` those of the sorted `ids` that are in this run.
    fn find(&mut self, mut ids: &[Xid], found: &mut Vec<Xid>) -> Result<(), SlotError> {
        while let Some(&next) = ids.first() {
            let number = self.spans.partition_point(|&(_, highest)| highest < next);
            let Some(&(lowest, highest)) = self.spans.get(number) else { break };
            let up_to_highest;
            (up_to_highest, ids) = ids.split_at(ids.partition_point(|&id| id <= highest));
            if up_to_highest.last() >= Some(&lowest) {
                let block = self.read_block(number as u64)?;
                found.extend(up_to_highest.iter().filter(|id| block.binary_search(id).is_ok()));
            }
        }
        Ok(())
    }
}
