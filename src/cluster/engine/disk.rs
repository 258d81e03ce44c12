//! The log and the node's state: what they should become, and the calls that get them there.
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
//! - WAL that is *set aside*, as damaged or as replaced by a base, stays on the disk until a history is
//!   taken. So if no peer has a copy, an operator still finds all that was there.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::task::Poll;
use std::time::Instant;

use super::action::{Call, MachineTask, Stored, Task};
use super::outside::{Deadline, Outside};
use super::recent::Recent;
use crate::cluster::damage::Damage;
use crate::cluster::failover::{History, LogEnd, NodeState, next_revision};
use crate::cluster::shared_bytes::SharedBytes;
use crate::lsn::Lsn;

/// So this much of a log is in doubt after a crash or a failed sync. It must fit in the node's
/// state, beside the longest history.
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
    /// What the state takes on, once that is done.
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
    /// Whether that was begun on WAL which has since been set aside.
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
    /// This and a sync have the end that they take the log to. More may follow it, up to `goal`.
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

    /// For one that holds nothing up, but that something waits for.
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

    /// Like [`durable`](Self::durable), with the WAL that is set aside and may yet be mended.
    pub(super) fn held_end(&self) -> Lsn {
        self.state.cut.filter(|_| self.has_set_aside()).map_or(self.durable, |cut| cut.held_end)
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

    /// For a `change` that gives the state a cut.
    pub(super) fn set_aside(&mut self, change: impl FnOnce(&mut NodeState)) {
        change(self.urgently());
        let cut = self.state.cut.expect("the change makes one");
        self.start = if cut.is_total { cut.end } else { self.start.min(cut.end) };
        (self.durable, self.end, self.generation) = (cut.end, cut.end, self.generation + 1);
        (self.must_cut, self.new_history, self.found_end, self.wants_trim) =
            (false, None, None, None);
        (self.wants_end, self.wants_sync) = (false, self.wants_sync || self.changing.is_some());
        (self.is_change_void, self.wants_patch) = (self.changing.is_some(), None);
        self.unwritten.clear();
        self.recent.clear();
    }

    /// Whether some WAL has been set aside, and no history has been taken since.
    pub(super) fn has_set_aside(&self) -> bool {
        self.state.cut.is_some() && self.new_history.is_none()
    }

    pub(super) fn may_be_mended(&self) -> bool {
        self.held_end() > self.durable
    }

    /// Has `wal` put in the place of what is damaged from `start` on.
    pub(super) fn patch(&mut self, start: Lsn, wal: SharedBytes) {
        self.wants_patch = Some((start, wal));
    }

    pub(super) fn is_patching(&self) -> bool {
        self.wants_patch.is_some()
            || self.changing.is_some_and(|(_, change, _)| change == Change::Mend)
    }

    /// What is set aside will only be cut off.
    pub(super) fn stop_mending(&mut self) {
        self.wants_patch = None;
        if self.may_be_mended() {
            self.urgently().cut.iter_mut().for_each(|cut| cut.held_end = cut.end);
        }
    }

    /// Puts what was set aside back. If that is all that the node had, it is no longer rebuilding.
    pub(super) fn restore(&mut self) {
        // An append that was under way when the damage was found is cut off.
        (self.durable, self.end, self.must_cut) = (self.held_end(), self.held_end(), true);
        let (log, state) = (LogEnd::of(&self.state.history, self.durable), self.urgently());
        state.cut = None;
        if state.former_end.is_some_and(|former| former.is_exact && former.log == log) {
            state.end_rebuilding();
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

    /// Takes the answers that have come, and goes on writing the log. After an error, no further
    /// call may be begun.
    pub(super) fn collect(&mut self, outside: &mut Outside) -> io::Result<()> {
        self.collect_state(outside)?;
        self.collect_log(outside)?;
        if self.is_log_settled() {
            if std::mem::take(&mut self.is_recovering) {
                self.note_record_end(self.end);
                self.has_urgent_change |= self.state.rewriting.take().is_some();
            }
            self.adopt_history();
        }
        Ok(())
    }

    fn adopt_history(&mut self) {
        let Some(NewHistory { history, ends_rebuilding }) = self.new_history.take() else { return };
        if history != self.state.history {
            self.urgently().history = history;
        }
        if ends_rebuilding {
            self.urgently().end_rebuilding();
        }
        self.has_urgent_change |= self.state.cut.take().is_some();
    }

    fn collect_state(&mut self, outside: &mut Outside) -> io::Result<()> {
        let Some(call) = self.storing.as_ref().map(|storing| storing.call) else { return Ok(()) };
        let Poll::Ready(is_swapped) = outside.answer::<bool>(call) else { return Ok(()) };
        let storing = self.storing.take();
        let Some(Storing { state, bytes, .. }) = storing.filter(|_| matches!(is_swapped, Ok(true)))
        else {
            return is_swapped
                .and(Err(io::Error::other("something else has changed the node's state")));
        };
        (self.stored, self.stored_bytes) = (state, bytes);
        self.progress.stores += 1;
        Ok(())
    }

    fn collect_log(&mut self, outside: &mut Outside) -> io::Result<()> {
        let Some((call, change, _)) = self.changing else { return Ok(()) };
        let answer = match change {
            Change::FindEnd => outside.answer(call).map_ok(|end| self.found_end = Some(end)),
            _ => outside.answer(call),
        };
        let Poll::Ready(outcome) = answer else { return Ok(()) };
        self.changing = None;
        match outcome {
            Ok(()) => {}
            Err(error) if change == Change::Mend && error.kind() == io::ErrorKind::Unsupported => {
                self.stop_mending();
            }
            Err(error) => {
                // Each of these may have to read, to find where records end.
                let reads = matches!(change, Change::FindEnd | Change::Truncate | Change::Mend);
                let damage = Damage::of(&error).filter(|_| reads).cloned().ok_or(error)?;
                if damage.intact_end() < self.durable {
                    outside.damage.push((Lsn::MAX, damage));
                    // Nothing may build on this log until the damage has been taken in.
                    (self.must_cut, self.is_recovering) = (true, false);
                } else if change == Change::Mend {
                    self.stop_mending();
                } else {
                    return Err(damage.into());
                }
            }
        }
        match change {
            // What this wrote is about to be cut off again.
            _ if std::mem::take(&mut self.is_change_void) || self.must_cut => {}
            Change::Append { end, goal } if end < goal => self.append_next(outside, end, goal),
            Change::Append { end, .. } => self.begin(outside, Change::Sync(end), Task::Sync),
            Change::Truncate => self.begin(outside, Change::Sync(self.durable), Task::Sync),
            Change::Sync(end) => {
                (self.durable, self.progress.syncs) = (end, self.progress.syncs + 1);
                if self.durable < self.end && !self.has_urgent_work() {
                    self.change_log(outside);
                }
            }
            Change::FindEnd | Change::Trim | Change::Mend => {}
        }
        Ok(())
    }

    fn begin(&mut self, outside: &mut Outside, change: Change, task: Task) {
        self.wants_sync &= task != Task::Sync;
        self.found_end.take_if(|_| matches!(change, Change::Append { .. } | Change::Truncate));
        self.changing = Some((outside.call(task), change, outside.now));
    }

    /// Begins the calls that are due.
    pub(super) fn work(&mut self, outside: &mut Outside) {
        if self.new_history.is_some() && self.is_log_settled() {
            self.adopt_history();
            outside.must_repeat = true;
        }
        if self.storing.is_none() {
            if self.marks_due.is_none() && self.have_marks_moved() {
                self.marks_due = Some(outside.after(outside.config.grace()));
            }
            if self.has_urgent_change || outside.has_passed(self.marks_due.flatten()) {
                self.store(outside);
            }
        }
        if self.changing.is_none() && !self.has_urgent_work() {
            self.change_log(outside);
        }
    }

    fn have_marks_moved(&self) -> bool {
        let marks = |it: &NodeState| (it.synced, it.confirmed, it.losses, it.identity, it.base);
        marks(&self.state) != marks(&self.stored)
            || (&self.state.seen, &self.state.runs) != (&self.stored.seen, &self.stored.runs)
    }

    fn store(&mut self, outside: &mut Outside) {
        self.state.revision = next_revision(self.state.revision);
        let (state, bytes, old) =
            (self.state.clone(), self.state.encode(), Some(self.stored_bytes.clone()));
        let call = outside.call(Task::Swap { stored: Stored::State, old, new: bytes.clone() });
        let is_urgent = std::mem::take(&mut self.has_urgent_change);
        self.storing = Some(Storing { call, state, bytes, is_urgent, since: outside.now });
        self.marks_due = None;
    }

    fn change_log(&mut self, outside: &mut Outside) {
        if self.must_cut {
            if !outside.is_reading() {
                debug_assert!(self.stored.synced <= self.durable);
                self.must_cut = false;
                let task = match self.state.cut {
                    Some(cut) if cut.is_total => MachineTask::Restart(self.durable).into(),
                    _ => Task::Truncate(self.durable),
                };
                self.begin(outside, Change::Truncate, task);
            }
        } else if let Some((start, wal)) = self.wants_patch.take() {
            self.begin(outside, Change::Mend, Task::Mend(start, wal));
        } else if let Some(position) = self.wants_trim.take() {
            self.begin(outside, Change::Trim, MachineTask::Trim(position).into());
        } else if self.durable < self.end {
            debug_assert!(self.new_history.is_none());
            let most = Lsn::new(self.durable.get().saturating_add(MOST_UNSYNCED_BYTES as u64));
            self.append_next(outside, self.durable, self.end.min(most));
        } else if std::mem::take(&mut self.wants_end) {
            self.begin(outside, Change::FindEnd, Task::FindEnd(self.state.synced));
        } else if self.wants_sync {
            self.begin(outside, Change::Sync(self.durable), Task::Sync);
        }
    }

    fn append_next(&mut self, outside: &mut Outside, start: Lsn, goal: Lsn) {
        let mut bytes = self.unwritten.pop_front().expect("the log does not end before the goal");
        let room = (goal.get() - start.get()) as usize;
        if bytes.len() > room {
            self.unwritten.push_front(bytes.slice(room..bytes.len()));
            bytes = bytes.slice(0..room);
        }
        let end = Lsn::new(start.get() + bytes.len() as u64);
        self.recent.push(start, &bytes);
        self.begin(outside, Change::Append { end, goal }, Task::Append(start, bytes));
    }

    pub(super) fn has_call(&self, call: Call) -> bool {
        self.changing.is_some_and(|(ours, ..)| ours == call)
            || self.storing.as_ref().is_some_and(|storing| storing.call == call)
    }

    /// For a node that is stopping: begins no more changes of the log, and stores the marks if it
    /// `may_store`. Returns whether the node may say that it has stopped.
    ///
    /// After `deadline`, it waits only for a call that could harm whoever opens the log next. A sync
    /// cannot, and nor can a swap, which expects the state as it was.
    pub(super) fn wind_down(
        &mut self,
        outside: &mut Outside,
        may_store: &mut bool,
        deadline: Deadline,
    ) -> bool {
        // This keeps an append from being followed by its sync. It is never acted on.
        self.must_cut = true;
        *may_store &= self.collect_state(outside).is_ok() & self.collect_log(outside).is_ok();
        let has_time = *may_store && !outside.has_passed(deadline);
        if has_time && self.storing.is_none() && (self.has_urgent_change || self.have_marks_moved())
        {
            self.store(outside);
        }
        match self.changing {
            Some((
                _,
                Change::Append { .. } | Change::Truncate | Change::Trim | Change::Mend,
                _,
            )) => false,
            _ => !has_time || self.busy_since().is_none(),
        }
    }
}

#[cfg(test)]
mod tests;
