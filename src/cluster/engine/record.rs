//! Reads and changes the cluster record, a call at a time.

use std::task::{Poll, ready};
use std::time::Instant;

use super::action::{Call, Stored, Task};
use super::journal;
use super::local::Local;
use super::outside::Outside;
use crate::cluster::failover::{ClusterRecord, RecordError, SWAP_ATTEMPTS, Stamp};

/// One read. If it succeeds, [`Local::record`] is at least as late as the store was at its start.
#[derive(Debug)]
pub(super) struct Load {
    call: Call,
    since: Instant,
    seen: Stamp,
}

impl Load {
    pub(super) fn begin(outside: &mut Outside, local: &Local) -> Self {
        let call = outside.call(Task::Load(Stored::Record));
        Self { call, since: outside.now, seen: local.state().latest_stamp() }
    }

    pub(super) fn poll(
        &self,
        outside: &mut Outside,
        local: &mut Local,
    ) -> Poll<Result<(), RecordError>> {
        let answer = ready!(outside.answer_in_time::<Option<Vec<u8>>>(self.call, self.since));
        let bytes = answer.map_err(RecordError::from).and_then(|it| it.ok_or(RecordError::Missing));
        let outcome = bytes.and_then(|bytes| local.note_record(outside, bytes, &self.seen));
        local.is_store_reachable = outcome.is_ok();
        Poll::Ready(outcome)
    }

    pub(super) fn abandon(&self, outside: &mut Outside) {
        outside.abandon(self.call);
    }
}

/// One change. It begins from the record that is known, and reads the store only if that has moved.
#[derive(Debug)]
pub(super) struct Update {
    step: Step,
    since: Instant,
    swaps: usize,
    /// Only a primary has written the latest record itself, and so may write it back after a rollback.
    may_restore: bool,
}

#[derive(Debug)]
enum Step {
    Ready,
    Swapping(Call, Box<ClusterRecord>, Vec<u8>),
    Loading(Load),
}

impl Update {
    pub(super) fn new(outside: &Outside, may_restore: bool) -> Self {
        Self { step: Step::Ready, since: outside.now, swaps: 0, may_restore }
    }

    /// `change` is applied again whenever another write has come in between. Returns what was
    /// written.
    pub(super) fn poll(
        &mut self,
        outside: &mut Outside,
        local: &mut Local,
        mut change: impl FnMut(&mut ClusterRecord) -> Result<(), RecordError>,
    ) -> Poll<Result<ClusterRecord, RecordError>> {
        loop {
            let known = local.record.as_ref().filter(|it| self.may_restore || !it.has_gone_back);
            self.step = match (&mut self.step, known) {
                (Step::Ready, None) => Step::Loading(Load::begin(outside, local)),
                (Step::Ready, Some(known)) => {
                    self.swaps += 1;
                    if self.swaps > SWAP_ATTEMPTS {
                        return Poll::Ready(Err(RecordError::too_many_swaps()));
                    }
                    let record = known.record.changed(&mut change)?;
                    let (old, new) = (Some(known.bytes.clone()), record.encode()?);
                    let swap = Task::Swap { stored: Stored::Record, old, new: new.clone() };
                    Step::Swapping(outside.call(swap), Box::new(record), new)
                }
                (Step::Swapping(call, record, new), _) => {
                    let answer = ready!(outside.answer_in_time(*call, self.since));
                    local.is_store_reachable = answer.is_ok();
                    if answer? {
                        local.note_record(outside, std::mem::take(new), &record.stamp())?;
                        return Poll::Ready(Ok(ClusterRecord::clone(record)));
                    }
                    Step::Loading(Load { since: self.since, ..Load::begin(outside, local) })
                }
                (Step::Loading(load), _) => {
                    let loaded = ready!(load.poll(outside, local));
                    let has_gone_back = local.record.as_ref().is_some_and(|it| it.has_gone_back);
                    let is_mismatch = matches!(loaded, Err(RecordError::Mismatch { .. }));
                    if !(is_mismatch && has_gone_back && self.may_restore) {
                        loaded?;
                    }
                    Step::Ready
                }
            };
        }
    }

    pub(super) fn abandon(&self, outside: &mut Outside) {
        match &self.step {
            Step::Ready => {}
            Step::Swapping(call, ..) => outside.abandon(*call),
            Step::Loading(load) => load.abandon(outside),
        }
    }
}

/// Logs a failure of the store that no caller is waiting to hear of.
pub(super) fn warn(local: &Local, error: &RecordError) {
    journal::warn(local, "the cluster record could not be checked", error);
}
