//! A state machine whose state is all that it has applied, and the bases that are kept for it.

use std::collections::BTreeMap;
use std::io;

use crate::cluster::damage::Damage;
use crate::cluster::engine::{Answer, MachineTask};
use crate::lsn::Lsn;

const CHUNK_BYTES: usize = 16;

#[derive(Default)]
pub(crate) struct Machine {
    pub(crate) applied: Vec<u8>,
    /// What it has on a disk of its own, if it has one.
    pub(crate) durable: Option<Vec<u8>>,
    /// Whether it leaves that as it is when it is asked about it.
    pub(crate) is_lazy: bool,
    pub(crate) bases: BTreeMap<u64, Vec<u8>>,
    pub(crate) streams: BTreeMap<u64, Vec<u8>>,
    pub(crate) partial: Vec<u8>,
}

pub(super) fn describe(task: &MachineTask) -> String {
    match task {
        MachineTask::Apply(start, wal) => {
            format!("apply {}..{}", start.get(), start.get() + wal.len() as u64)
        }
        MachineTask::Trim(position) => format!("trim {}", position.get()),
        MachineTask::Restart(start) => format!("restart {}", start.get()),
        MachineTask::Load { position, .. } => format!("load base {}", position.get()),
        MachineTask::ReadStream(_) => "stream".into(),
        other => format!("{other:?}").split('(').next().unwrap().to_lowercase(),
    }
}

fn end_of(bytes: &[u8]) -> Lsn {
    Lsn::new(bytes.len() as u64)
}

impl Machine {
    pub(crate) fn with_a_disk() -> Self {
        Self { durable: Some(Vec::new()), ..Self::default() }
    }

    /// Leaves what a crash would, and says how far that is durable.
    pub(super) fn restart(&mut self) -> Option<Lsn> {
        self.applied = self.durable.clone().unwrap_or_default();
        (self.streams, self.partial) = Default::default();
        self.durable.as_deref().map(end_of)
    }

    pub(super) fn perform(&mut self, task: MachineTask) -> io::Result<Answer> {
        match task {
            MachineTask::Apply(start, wal) => {
                drop(self.partial.split_off(start.get() as usize - self.applied.len()));
                self.partial.extend(&*wal);
                let whole =
                    self.partial.iter().rposition(|&byte| byte == b' ').map_or(0, |it| it + 1);
                self.applied.extend(self.partial.drain(..whole));
                return Ok(Answer::Position(end_of(&self.applied)));
            }
            MachineTask::Persist => {
                let durable = self.durable.as_mut().unwrap();
                if !self.is_lazy {
                    durable.clone_from(&self.applied);
                }
                return Ok(Answer::Position(end_of(durable)));
            }
            MachineTask::Save(id) => {
                self.bases.insert(id, self.applied.clone());
                return Ok(Answer::Saved(end_of(&self.applied), self.applied.len() as u64));
            }
            MachineTask::Load { id, position, bytes, .. } => {
                let base =
                    self.bases.get(&id).ok_or(Damage::new(Lsn::ZERO, "the base is missing"))?;
                assert_eq!((end_of(base), base.len() as u64), (position, bytes));
                (self.applied, self.partial) = (base.clone(), Vec::new());
                self.durable.iter_mut().for_each(Vec::clear);
            }
            MachineTask::BeginStream(id) => {
                self.streams.insert(id, self.applied.clone());
                return Ok(Answer::Position(end_of(&self.applied)));
            }
            MachineTask::ReadStream(id) => {
                let rest = self.streams.get_mut(&id).unwrap();
                return Ok(Answer::Bytes(rest.drain(..rest.len().min(CHUNK_BYTES)).collect()));
            }
            MachineTask::EndStream(id) => drop(self.streams.remove(&id)),
            MachineTask::Write(id, chunk) => self.bases.entry(id).or_default().extend(&*chunk),
            MachineTask::Finish(id) => drop(self.bases.entry(id).or_default()),
            MachineTask::Prune(kept) => self.bases.retain(|&id, _| Some(id) == kept),
            MachineTask::Trim(_) | MachineTask::Restart(_) => unreachable!("those are the log's"),
        }
        Ok(Answer::Done)
    }
}
