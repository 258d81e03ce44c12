//! WAL that is *set aside*, as damaged or as replaced by a base. The log counts as ending before it.
//!
//! It stays on the disk until it is mended or a history is taken. So if no peer has a copy, an operator
//! still finds all that was there.

use super::{Change, Disk};
use crate::cluster::failover::{LogEnd, NodeState};
use crate::cluster::shared_bytes::SharedBytes;
use crate::lsn::Lsn;

impl Disk {
    /// Like [`durable`](Self::durable), with the WAL that is set aside and may yet be mended.
    pub(in crate::cluster::engine) fn held_end(&self) -> Lsn {
        self.state.cut.filter(|_| self.has_set_aside()).map_or(self.durable, |cut| cut.held_end)
    }

    /// For a `change` that gives the state a cut.
    pub(in crate::cluster::engine) fn set_aside(&mut self, change: impl FnOnce(&mut NodeState)) {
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
    pub(in crate::cluster::engine) fn has_set_aside(&self) -> bool {
        self.state.cut.is_some() && self.new_history.is_none()
    }

    pub(in crate::cluster::engine) fn may_be_mended(&self) -> bool {
        self.held_end() > self.durable
    }

    /// Has `wal` put in the place of what is damaged from `start` on.
    pub(in crate::cluster::engine) fn patch(&mut self, start: Lsn, wal: SharedBytes) {
        self.wants_patch = Some((start, wal));
    }

    pub(in crate::cluster::engine) fn is_patching(&self) -> bool {
        self.wants_patch.is_some()
            || self.changing.is_some_and(|(_, change, _)| change == Change::Mend)
    }

    /// What is set aside will only be cut off.
    pub(in crate::cluster::engine) fn stop_mending(&mut self) {
        self.wants_patch = None;
        if self.may_be_mended() {
            self.urgently().cut.iter_mut().for_each(|cut| cut.held_end = cut.end);
        }
    }

    /// Puts back what was set aside up to `end`, where a record ends, since that has been mended.
    pub(in crate::cluster::engine) fn restore_up_to(&mut self, end: Lsn) {
        let held_end = self.held_end();
        if self.durable < end && end < held_end {
            self.urgently().cut_at(end, held_end);
            (self.durable, self.end, self.found_end) = (end, end, None);
        }
    }

    /// Puts all that was set aside back. If that is all that the node had, it is no longer rebuilding.
    pub(in crate::cluster::engine) fn restore(&mut self) {
        // An append that was under way when the damage was found is cut off.
        (self.durable, self.end, self.must_cut) = (self.held_end(), self.held_end(), true);
        let (log, state) = (LogEnd::of(&self.state.history, self.durable), self.urgently());
        state.cut = None;
        if state.former_end.is_some_and(|former| former.is_exact && former.log == log) {
            state.end_rebuilding();
        }
    }
}
