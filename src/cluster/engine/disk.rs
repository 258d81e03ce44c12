//! The log and the node's state: what they are, and what they should become.
//!
//! The other parts say what they want at once, and never wait. The log has one change under way at
//! a time, and so has the state. The two go side by side, so a node can promise while a sync hangs.
//!
//! # Invariants
//!
//! - Each run of appends and each truncation is followed by a sync, or by a truncation that takes
//!   it back, before any other change.
//! - At most [`MOST_UNSYNCED_BYTES`] are ever written and not synced.
//! - The log does not change while the state has an *urgent* change to store. So the stored mark
//!   of what is synced is lowered before the log is cut, and a history is stored before its WAL.
//! - A new history is stored only once the cut that goes with it is durable (rule 6).
//! - No read overlaps a truncation.

mod aside;
mod calls;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use super::action::Call;
use super::outside::Deadline;
use super::recent::Recent;
use crate::cluster::failover::{History, NodeState};
use crate::cluster::shared_bytes::SharedBytes;
use crate::lsn::Lsn;

/// At most this much of a log is in doubt after a crash or a failed sync. It must fit in the node's state,
/// beside the longest history.
pub(super) const MOST_UNSYNCED_BYTES: usize = 2 << 20;

const JOINED_BYTES: usize = 64 * 1024;

#[derive(Debug)]
pub(super) struct Disk {
    /// What the state should become. Its marks move with every commit, and are stored now and then.
    state: NodeState,
    stored: NodeState,
    stored_bytes: Vec<u8>,
    storing: Option<Storing>,
    has_urgent_change: bool,
    /// When the marks are to be stored, if they have moved.
    marks_due: Option<Deadline>,

    /// Nothing before this may be read, though it may still be on the disk.
    start: Lsn,
    /// The log is synced up to here, and is not about to be cut below it.
    durable: Lsn,
    /// Where it will end, once all has been written.
    end: Lsn,
    /// What has yet to be appended.
    unwritten: VecDeque<SharedBytes>,
    /// Whether the log must be truncated to `durable`.
    must_cut: bool,
    /// The history to store once the truncation is durable.
    new_history: Option<NewHistory>,
    /// Whether the tail that the log was opened with is still to be put right.
    is_recovering: bool,
    wants_sync: bool,
    wants_end: bool,
    wants_trim: Option<Lsn>,
    wants_patch: Option<(Lsn, SharedBytes)>,
    /// It is kept until the log changes, since a search can outlast the failover that wanted it.
    found_end: Option<Lsn>,
    changing: Option<(Call, Change, Instant)>,
    /// Whether the change under way was begun on WAL which has since been set aside.
    is_change_void: bool,
    /// Rises whenever durable WAL is cut. Within one generation, the byte at a position is fixed.
    generation: u64,
    progress: Progress,
    pub(super) recent: Recent,
}

#[derive(Debug)]
struct Storing {
    call: Call,
    state: NodeState,
    bytes: Vec<u8>,
    is_urgent: bool,
    since: Instant,
}

#[derive(Debug)]
struct NewHistory {
    history: History,
    ends_rebuilding: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Change {
    /// `end`, here and in `Sync`, is the log's end after the call. More appends may follow, up to `goal`.
    Append {
        end: Lsn,
        goal: Lsn,
    },
    Truncate,
    Sync(Lsn),
    FindEnd,
    Trim,
    Mend,
}

/// How many syncs of the log and writes of the state have succeeded.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Progress {
    syncs: u64,
    stores: u64,
}

impl Disk {
    /// For a log whose whole records are in `log`, and a state that is stored as `bytes`.
    pub(super) fn new(state: NodeState, bytes: Vec<u8>, log: Range<Lsn>) -> Self {
        let Range { start, end } = log;
        let must_cut = state.cut.is_none();
        let (durable, tail) = state.rewriting.clone().unwrap_or((end, [].into()));
        Self {
            stored: state.clone(),
            state,
            stored_bytes: bytes,
            storing: None,
            has_urgent_change: false,
            marks_due: None,
            start,
            durable,
            end: Lsn::new(durable.get() + tail.len() as u64),
            unwritten: VecDeque::from_iter((!tail.is_empty()).then(|| tail.to_vec().into())),
            must_cut,
            new_history: None,
            is_recovering: true,
            wants_sync: false,
            wants_end: false,
            wants_trim: None,
            wants_patch: None,
            found_end: None,
            changing: None,
            is_change_void: false,
            generation: 0,
            progress: Progress::default(),
            recent: Recent::default(),
        }
    }

    pub(super) fn state(&self) -> &NodeState {
        &self.state
    }

    pub(super) fn stored(&self) -> &NodeState {
        &self.stored
    }

    /// For a change that must be durable before the node says anything more.
    pub(super) fn urgently(&mut self) -> &mut NodeState {
        self.has_urgent_change = true;
        &mut self.state
    }

    /// For a change that a crash may take back.
    pub(super) fn in_time(&mut self) -> &mut NodeState {
        &mut self.state
    }

    /// For a change that is stored at once, but does not hold up the log or any reply.
    pub(super) fn soon(&mut self, now: Instant) -> &mut NodeState {
        self.marks_due = Some(Some(now));
        &mut self.state
    }

    pub(super) fn start(&self) -> Lsn {
        self.start
    }

    pub(super) fn durable(&self) -> Lsn {
        self.durable
    }

    pub(super) fn end(&self) -> Lsn {
        self.end
    }

    pub(super) fn generation(&self) -> u64 {
        self.generation
    }

    pub(super) fn is_recovering(&self) -> bool {
        self.is_recovering
    }

    /// Whether a crash could not take back the state, nor the log up to [`durable`](Self::durable).
    pub(super) fn is_dependable(&self) -> bool {
        !self.has_urgent_work() && self.new_history.is_none() && !self.is_recovering
    }

    fn has_urgent_work(&self) -> bool {
        self.has_urgent_change || self.storing.as_ref().is_some_and(|storing| storing.is_urgent)
    }

    /// Whether it is dependable, and the log has nothing more to do.
    pub(super) fn is_settled(&self) -> bool {
        self.is_dependable() && self.is_log_settled()
    }

    fn is_log_settled(&self) -> bool {
        self.changing.is_none() && !self.must_cut && self.durable == self.end
    }

    pub(super) fn has_room(&self) -> bool {
        self.unwritten.iter().map(|bytes| bytes.len()).sum::<usize>() < MOST_UNSYNCED_BYTES
    }

    /// A read may go beside a change that hangs, but must not put off a truncation that is ready.
    pub(super) fn may_read(&self) -> bool {
        self.changing.map_or(!self.must_cut, |(_, change, _)| change != Change::Truncate)
    }

    /// When the oldest call that is under way began.
    pub(super) fn busy_since(&self) -> Option<Instant> {
        let storing = self.storing.as_ref().map(|storing| storing.since);
        self.changing.map(|(.., since)| since).into_iter().chain(storing).min()
    }

    pub(super) fn append(&mut self, bytes: SharedBytes) {
        self.end = Lsn::new(self.end.get() + bytes.len() as u64);
        self.unwritten.push_back(bytes);
    }

    /// Small messages that arrive during a sync are joined, to share the next append.
    pub(super) fn append_copy(&mut self, bytes: &[u8]) {
        match self.unwritten.back_mut() {
            Some(last) if last.len() + bytes.len() <= JOINED_BYTES => {
                last.extend_with(|last| last.extend_from_slice(bytes));
                self.end = Lsn::new(self.end.get() + bytes.len() as u64);
            }
            _ if bytes.is_empty() => {}
            _ => self.append(bytes.to_vec().into()),
        }
    }

    /// Says that a record ends at `lsn`, which is durable.
    pub(super) fn note_record_end(&mut self, lsn: Lsn) {
        debug_assert!(lsn <= self.durable);
        self.state.synced = self.state.synced.max(lsn);
    }

    /// Gives up the WAL that is not durable yet, so that the log stays as it can be reported now.
    pub(super) fn discard_unsynced(&mut self) {
        if !self.is_recovering {
            self.cut(self.durable);
        }
    }

    /// Cuts the log back to `start`, and then takes `history`.
    pub(super) fn take_history(&mut self, start: Lsn, history: History, ends_rebuilding: bool) {
        debug_assert!(self.durable == self.end);
        self.stop_mending();
        self.must_cut |= self.state.cut.is_some();
        self.cut(start);
        self.new_history = Some(NewHistory { history, ends_rebuilding });
    }

    fn cut(&mut self, end: Lsn) {
        debug_assert!(end <= self.durable);
        self.must_cut |= end < self.end;
        self.generation += u64::from(end < self.durable);
        (self.start, self.durable, self.end) = (self.start.min(end), end, end);
        self.wants_trim.take_if(|position| *position > end);
        self.unwritten.clear();
        self.recent.clear();
        if end < self.state.synced {
            self.urgently().synced = end;
        }
    }

    /// Has the log trimmed up to `start`, unless some of it is set aside.
    pub(super) fn trim(&mut self, start: Lsn) {
        if self.state.cut.is_none() && start <= self.durable {
            self.stop_reading_before(start);
            self.wants_trim = Some(start);
        }
    }

    pub(super) fn stop_reading_before(&mut self, start: Lsn) {
        self.start = self.start.max(start.min(self.durable));
    }

    /// Asks the host where the last whole record ends, unless that is known.
    pub(super) fn find_end(&mut self) {
        debug_assert!(self.is_log_settled());
        self.wants_end = self.found_end().is_none();
    }

    pub(super) fn found_end(&self) -> Option<Lsn> {
        self.found_end.or(Some(self.durable).filter(|&end| end == self.state.synced))
    }

    /// Has the log synced and the state written, to see that they [answer](Self::has_answered_since).
    pub(super) fn exercise(&mut self, now: Instant) -> Progress {
        (self.wants_sync, self.marks_due) = (true, Some(Some(now)));
        self.progress
    }

    pub(super) fn has_answered_since(&self, earlier: Progress) -> bool {
        self.progress.syncs > earlier.syncs && self.progress.stores > earlier.stores
    }
}

#[cfg(test)]
mod tests;
