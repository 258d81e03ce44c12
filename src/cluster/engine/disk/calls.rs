//! The calls that bring the log and the state to what they should become, and their answers.

use std::io;
use std::task::Poll;

use super::{Change, Disk, MOST_UNSYNCED_BYTES, NewHistory, Storing};
use crate::cluster::damage::Damage;
use crate::cluster::engine::action::{Call, MachineTask, Stored, Task};
use crate::cluster::engine::outside::{Deadline, Outside};
use crate::cluster::failover::{NodeState, next_revision};
use crate::lsn::Lsn;

impl Disk {
    /// Takes the answers that have come, and goes on writing the log. After an error, no further
    /// call may be begun.
    pub(in crate::cluster::engine) fn collect(&mut self, outside: &mut Outside) -> io::Result<()> {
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
            return is_swapped.and(Err(io::Error::other(
                "something else has changed or removed the node's state",
            )));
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
    pub(in crate::cluster::engine) fn work(&mut self, outside: &mut Outside) {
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

    pub(in crate::cluster::engine) fn has_call(&self, call: Call) -> bool {
        self.changing.is_some_and(|(ours, ..)| ours == call)
            || self.storing.as_ref().is_some_and(|storing| storing.call == call)
    }

    /// For a node that is stopping: begins no more changes of the log, and stores the marks if it
    /// `may_store`. Returns whether the node may say that it has stopped.
    ///
    /// After `deadline`, it waits only for a call that could harm whoever opens the log next. A sync
    /// cannot, and nor can a swap, which expects the state as it was.
    pub(in crate::cluster::engine) fn wind_down(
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
