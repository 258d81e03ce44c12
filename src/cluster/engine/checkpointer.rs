//! Makes what is applied durable, so that the log can be trimmed, and keeps the bases tidy.
//!
//! A state machine with a disk of its own is only asked how far it is durable. An in-memory machine is
//! saved as a base, which counts once the node's stored state names it.

use std::sync::{Arc, Weak};
use std::task::Poll;

use super::action::{Call, MachineTask};
use super::disk::Disk;
use super::outside::Outside;
use crate::cluster::error::Error;
use crate::cluster::failover::{Base, Id, NodeState};
use crate::lsn::Lsn;

#[derive(Debug)]
pub(super) struct Checkpointer {
    /// What the machine has made durable by itself. `None` if it lives in memory.
    persisted: Option<Lsn>,
    /// What was applied when the last checkpoint began. `None` if one is owed.
    begun_at: Option<Lsn>,
    /// With the base that the state named when it began.
    persisting: Option<(Call, Option<Base>)>,
    saving: Option<(Call, u64)>,
    pruning: Option<Call>,
    /// Whether there may be bases that the state does not name.
    is_untidy: bool,
    /// While this lives, a peer's base wants to be written, and no checkpoint begins.
    awaited: Weak<()>,
    /// While this lives, a peer's base is being written, and its file is not removed as left over.
    arriving: Weak<()>,
}

/// Stands for one base from a peer. Dropping it tells the checkpointer that the transfer is over.
#[derive(Debug, Default)]
pub(super) struct Arrival(Arc<()>);

impl Checkpointer {
    pub(super) fn new(persisted: Option<Lsn>, disk: &Disk) -> Self {
        let mut this = Self {
            persisted,
            begun_at: persisted.or(Some(Lsn::ZERO)),
            persisting: None,
            saving: None,
            pruning: None,
            is_untidy: true,
            awaited: Weak::new(),
            arriving: Weak::new(),
        };
        disk.state().base.inspect(|base| this.start_over(base.position));
        this
    }

    /// The machine is about to load a base at `position`.
    pub(super) fn start_over(&mut self, position: Lsn) {
        // The base's file can go as soon as a machine with a disk says that it has it all.
        self.begun_at = self.persisted.is_none().then_some(position);
        self.persisted = self.persisted.and(Some(Lsn::ZERO));
    }

    /// The machine goes on from zero, without the base that it had.
    pub(super) fn forget_base(&mut self) {
        (self.begun_at, self.is_untidy) = (Some(Lsn::ZERO), true);
    }

    /// Where the machine would go on from after a crash, whether or not the state is stored first.
    pub(super) fn durably_applied(&self, disk: &Disk) -> Lsn {
        let position = |state: &NodeState| state.base.map(|base| base.position).or(self.persisted);
        position(disk.stored()).min(position(disk.state())).unwrap_or(Lsn::ZERO)
    }

    /// `applied` is `None` while the machine is not whole.
    pub(super) fn advance(
        &mut self,
        outside: &mut Outside,
        disk: &mut Disk,
        applied: Option<Lsn>,
    ) -> Result<(), Error> {
        self.collect(outside, disk)?;
        let Some(applied) = applied else { return Ok(()) };
        // A peer's base goes first. It cancels any save, so a new save each time would keep it out for ever.
        if self.is_tidy(outside, disk)
            && self.awaited.strong_count() == 0
            && self.persisting.is_none()
            && self.is_due(outside, disk, applied)
        {
            self.begun_at = Some(applied);
            if self.persisted.is_some() {
                self.persisting = Some((outside.call(MachineTask::Persist), disk.state().base));
            } else {
                let id = Id::random().get();
                self.saving = Some((outside.call(MachineTask::Save(id)), id));
            }
        }
        Ok(())
    }

    fn is_due(&self, outside: &Outside, disk: &Disk, applied: Lsn) -> bool {
        let Some(begun_at) = self.begun_at else { return true };
        // Saving a large base more often would write more than the log does.
        let saved = disk.state().base.filter(|_| self.persisted.is_none());
        let interval = saved.map_or(0, |base| base.bytes).max(outside.config.retained_bytes / 2);
        // After damage, the log alone could not bring the machine back to where it is.
        let cannot_replay = begun_at < disk.start() || disk.end() < applied;
        applied > begun_at && (cannot_replay || applied.get() - begun_at.get() >= interval)
    }

    fn collect(&mut self, outside: &mut Outside, disk: &mut Disk) -> Result<(), Error> {
        if let Some(Poll::Ready(outcome)) = self.pruning.map(|call| outside.answer::<()>(call)) {
            outcome.map_err(Error::disk)?;
            self.pruning = None;
        }
        if let Some((call, id)) = self.saving {
            if let Poll::Ready((position, bytes)) = outside.answer(call).map_err(Error::machine)? {
                disk.soon(outside.now).base = Some(Base { id, position, bytes });
                (self.saving, self.is_untidy) = (None, true);
            }
        }
        let Some((call, base)) = self.persisting else { return Ok(()) };
        let Poll::Ready(position) = outside.answer(call).map_err(Error::machine)? else {
            return Ok(());
        };
        self.persisting = None;
        // If the base has changed, `position` describes a state that a peer's base has since replaced.
        if disk.state().base == base {
            self.persisted = Some(position);
            #[cfg(feature = "tracing")]
            if self.begun_at.is_some_and(|at| {
                at.get().saturating_sub(position.get()) > outside.config.most_backlog(0)
            }) {
                tracing::warn!(durable = %position, "the log grows, since the state machine makes no more durable");
            }
            if base.is_some_and(|base| base.position <= position) {
                (disk.soon(outside.now).base, self.is_untidy) = (None, true);
            }
        }
        Ok(())
    }

    /// Whether no base is being written, and none is left over. Starts the removal of any left-over base.
    fn is_tidy(&mut self, outside: &mut Outside, disk: &Disk) -> bool {
        let base = disk.state().base;
        let is_idle =
            self.saving.is_none() && self.pruning.is_none() && self.arriving.strong_count() == 0;
        if self.is_untidy && is_idle && disk.stored().base == base {
            self.pruning = Some(outside.call(MachineTask::Prune(base.map(|base| base.id))));
            self.is_untidy = false;
            return false;
        }
        is_idle && !self.is_untidy
    }

    /// Is ready once a peer's base may be written, for as long as `arrival` is kept.
    pub(super) fn poll_arrival(
        &mut self,
        outside: &mut Outside,
        disk: &Disk,
        arrival: &Arrival,
    ) -> Poll<()> {
        self.awaited = Arc::downgrade(&arrival.0);
        if let Some((call, _)) = self.saving.take() {
            outside.abandon(call);
            (self.begun_at, self.is_untidy) = (None, true);
        }
        // Otherwise each attempt that broke off would leave its part, and could fill the disk.
        if !self.is_tidy(outside, disk) {
            return Poll::Pending;
        }
        (self.arriving, self.is_untidy) = (Arc::downgrade(&arrival.0), true);
        Poll::Ready(())
    }
}
