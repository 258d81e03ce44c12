//! The WAL that was appended last, kept so that the state machine need not read it back.

use std::collections::VecDeque;
use std::ops::Range;

use crate::cluster::shared_bytes::SharedBytes;
use crate::lsn::Lsn;

/// A standby hears a little late what is confirmed, so this must hold a few batches.
const MOST_BYTES: usize = 4 << 20;
/// What an append takes besides its bytes, at a guess.
const OVERHEAD_BYTES: usize = 192;
const JOINED_BYTES: usize = 256 * 1024;

#[derive(Debug, Default)]
pub(super) struct Recent {
    is_wanted: bool,
    /// Each with its start, which is where the last ends.
    appends: VecDeque<(u64, SharedBytes)>,
    bytes: usize,
}

impl Recent {
    pub(super) fn wanted() -> Self {
        Self { is_wanted: true, ..Self::default() }
    }

    pub(super) fn push(&mut self, start: Lsn, wal: &SharedBytes) {
        if self.is_wanted {
            self.bytes += wal.len() + OVERHEAD_BYTES;
            self.appends.push_back((start.get(), wal.clone()));
            while self.bytes > MOST_BYTES {
                self.pop();
            }
        }
    }

    pub(super) fn clear(&mut self) {
        self.appends.clear();
        self.bytes = 0;
    }

    fn pop(&mut self) {
        self.bytes -= self.appends.pop_front().map_or(0, |(_, wal)| wal.len() + OVERHEAD_BYTES);
    }

    /// The first part of `range`, if it is here. All before the end of that part is forgotten.
    pub(super) fn take(&mut self, range: Range<Lsn>) -> Option<SharedBytes> {
        let (mut position, mut taken) = (range.start.get(), None::<SharedBytes>);
        while let Some((start, wal)) = self.appends.front().filter(|(start, _)| *start <= position)
        {
            let wal_end = start + wal.len() as u64;
            let end = wal_end.min(range.end.get());
            if position < end {
                let part = wal.slice((position - start) as usize..(end - start) as usize);
                match &mut taken {
                    None => taken = Some(part),
                    Some(earlier) if earlier.len() + part.len() > JOINED_BYTES => break,
                    Some(earlier) => earlier.extend_with(|it| it.extend_from_slice(&part)),
                }
                position = end;
            }
            if end < wal_end {
                break;
            }
            self.pop();
        }
        taken
    }
}
