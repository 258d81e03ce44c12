//! The latest WAL, kept in memory as it is sent. The log can be read only where it is synced, and
//! standbys that are in step need not wait for that.

use std::collections::VecDeque;

use crate::cluster::protocol::Piece;
use crate::lsn::Lsn;

/// A piece's estimated memory besides its frames. Without it, many small pieces would be undercounted.
const OVERHEAD_BYTES: usize = 128;

#[derive(Debug, Default)]
pub(super) struct Tail {
    /// Each starts where the last ends. They have all that is not synced.
    pieces: VecDeque<Piece>,
    bytes: usize,
}

impl Tail {
    pub(super) fn push(&mut self, piece: Piece) {
        self.bytes += piece.frames.len() + OVERHEAD_BYTES;
        self.pieces.push_back(piece);
    }

    /// The piece that holds the byte at `position` and those after it, or none.
    pub(super) fn from(&self, position: Lsn) -> impl Iterator<Item = &Piece> {
        let is_here = self.pieces.front().is_some_and(|first| first.span.start <= position);
        let first = self.pieces.partition_point(|piece| !is_here || piece.span.end <= position);
        self.pieces.range(first..)
    }

    /// Drops what is synced, unless some standby has been `sent` just up to it and there is `room`.
    /// So one that has stalled pins nothing: it goes on from the log.
    pub(super) fn trim(
        &mut self,
        durable_end: Lsn,
        sent: impl Iterator<Item = Lsn> + Clone,
        room: usize,
    ) {
        while let Some(first) = self.pieces.front().filter(|first| first.span.end <= durable_end) {
            if self.bytes <= room && sent.clone().any(|sent| first.span.contains(&sent)) {
                return;
            }
            self.bytes -= first.frames.len() + OVERHEAD_BYTES;
            self.pieces.pop_front();
        }
    }
}
