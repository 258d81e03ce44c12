//! How a standby becomes the primary, and a standby again.
//!
//! The receiver keeps a handle on the coordinator for the whole term. So it is closed before the
//! node can promise a later term, whatever the host forgets.

use super::{Disconnect, Receiver, Task};
use crate::coordinator::{PolicyChanges, SyncRep, TooManySlots};
use crate::failover::{Choice, HistoryError, Term};
use crate::lsn::Lsn;
use crate::policy::Policy;
use crate::primary::{Mandate, Office};

#[derive(Debug)]
pub(super) struct Leading {
    rep: SyncRep,
    /// Kept back until the history is durable.
    mandate: Option<Mandate>,
}

impl Leading {
    pub(super) fn take_mandate(&mut self) -> Option<Mandate> {
        self.mandate.take()
    }

    pub(super) fn wal_end(&self) -> Lsn {
        self.rep.wal_end()
    }
}

impl Drop for Leading {
    fn drop(&mut self) {
        self.rep.close();
    }
}

impl Receiver {
    /// Begins the term for which this node was chosen. [`Step::Lead`](super::Step::Lead) follows.
    ///
    /// The term starts at `end`, which is the end of the log's last whole record: a stream can
    /// break off in the middle of one. The coordinator gets `policy` and `slots`.
    ///
    /// From then on the host appends, and [publishes](SyncRep::advance_wal_end) the ends of whole
    /// records through the coordinator. The term ends when that is closed, or the node promises a
    /// later one. What was not published is then truncated, so publish a record *before* waiting
    /// for it: under an empty policy, the wait ends at once.
    ///
    /// # Errors
    ///
    /// If `choice` is not of this node and its latest promise, or its log is not the chosen one.
    /// Nothing has changed.
    pub fn lead(
        &mut self,
        choice: &Choice,
        end: Lsn,
        policy: Policy,
        slots: usize,
    ) -> Result<(), LeadError> {
        let state = &self.state;
        if choice.fence.cluster != state.cluster || choice.leader() != state.name {
            return Err(LeadError::NotChosen);
        }
        // The choice may be an old one, and the node may have led in its term before losing its
        // disk.
        if state.rebuilding_since.is_some_and(|term| term >= choice.term()) {
            return Err(LeadError::NewerThanTheFailover);
        }
        if choice.term() < state.promised {
            return Err(LeadError::Promised(state.promised));
        }
        if choice.term() > state.promised || self.log_end() != choice.log || !self.is_at_rest() {
            return Err(LeadError::NotTheChosenLog);
        }
        // Terms start between records, so no part of a record reaches back into an earlier term.
        if !(self.applied.max(self.record_end)..=self.end).contains(&end)
            || state.history.last_term(end) != choice.log.last_term
        {
            return Err(LeadError::NotARecordEnd(end));
        }
        let history = state.history.begin(choice.term(), end)?;
        let rep = SyncRep::named(&state.cluster, policy, end, slots)?
            .with_term(history.clone(), PolicyChanges::ByPrimary { name: state.name.clone() });
        let office =
            Office { rep: rep.clone(), fence: choice.fence.clone(), name: state.name.clone() };

        self.end_link(Disconnect::Leading);
        self.truncate(end);
        self.store(|state| (state.history, state.rebuilding_since) = (history, None));
        self.leading = Some(Leading { rep, mandate: Some(Mandate { office }) });
        Ok(())
    }

    pub(super) fn step_down_if_closed(&mut self) {
        if self.leading.as_ref().is_some_and(|leading| leading.rep.is_closed()) {
            self.step_down();
        }
    }

    pub(super) fn step_down(&mut self) {
        let Some(Leading { rep, .. }) = &self.leading.take() else { return };
        // Whatever the host has written beyond this was never acknowledged, and goes.
        self.end = rep.end_term();
        self.record_end = self.end;
        self.tasks.extend([Task::StepDown, Task::Truncate(self.end)]);
    }
}

/// A node cannot begin the term of a [`Choice`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LeadError {
    /// Another node was chosen.
    #[error("another node was chosen to lead")]
    NotChosen,
    /// The node got its state after the failover began. Begin another.
    #[error("this node is newer than the failover that chose it")]
    NewerThanTheFailover,
    /// The node has since promised this later term.
    #[error("this node has since promised term {0}")]
    Promised(Term),
    /// The node has yet to fetch the chosen log, or has tasks left, or has begun this term before.
    #[error("this node does not have the log that was chosen")]
    NotTheChosenLog,
    /// The end that the host gave is beyond the log, or would cut off more than part of a record.
    #[error("the log's last whole record cannot end at {0}")]
    NotARecordEnd(Lsn),
    /// The history cannot take the term.
    #[error(transparent)]
    History(#[from] HistoryError),
    /// Too many WalSnd slots were asked for.
    #[error(transparent)]
    TooManySlots(#[from] TooManySlots),
}
