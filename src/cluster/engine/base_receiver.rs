//! Takes a base from a peer, and writes it beside the log.
//!
//! Until all of it is durable, nothing else is touched. One write of the node's state then installs
//! it, together with its history. So a crash or a broken link leaves the node as it was.

use std::collections::VecDeque;
use std::task::{Poll, ready};
use std::time::Instant;

use super::action::{Call, MachineTask};
use super::checkpointer::Arrival;
use super::local::Local;
use super::outside::Outside;
use crate::cluster::error::Error;
use crate::cluster::failover::{Base, Id};
use crate::cluster::protocol::Welcome;
use crate::cluster::shared_bytes::SharedBytes;

/// Lets the link be read while a chunk is being written.
const WAITING_CHUNKS: usize = 2;

#[derive(Debug)]
pub(super) struct BaseReceiver {
    /// Its `start` is the base's position.
    offer: Box<Welcome>,
    id: u64,
    received: u64,
    unwritten: VecDeque<SharedBytes>,
    has_all: bool,
    phase: Phase,
    moved_at: Instant,
    arrival: Arrival,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// For the bases that are left over to be removed.
    Waiting,
    Writing(Option<Call>),
    Finishing(Call),
    Durable,
}

impl BaseReceiver {
    pub(super) fn new(outside: &Outside, offer: Box<Welcome>) -> Self {
        Self {
            offer,
            id: Id::random().get(),
            received: 0,
            unwritten: VecDeque::new(),
            has_all: false,
            phase: Phase::Waiting,
            moved_at: outside.now,
            arrival: Arrival::default(),
        }
    }

    /// False once the whole base has arrived, so that a link which then breaks cannot stop the install.
    pub(super) fn has_room(&self) -> bool {
        self.unwritten.len() < WAITING_CHUNKS && !self.has_all
    }

    /// `None` is the end.
    pub(super) fn receive(&mut self, offset: u64, chunk: Option<&[u8]>) -> Result<(), Error> {
        if offset != self.received {
            return Err(Error::Unexpected);
        }
        self.has_all = chunk.is_none();
        self.received += chunk.map_or(0, |chunk| chunk.len() as u64);
        self.unwritten.extend(chunk.map(|chunk| chunk.to_vec().into()));
        Ok(())
    }

    /// Is ready once the base is installed.
    pub(super) fn advance(
        &mut self,
        outside: &mut Outside,
        local: &mut Local,
    ) -> Poll<Result<(), Error>> {
        while let Poll::Ready(phase) = self.step(outside, local) {
            (self.phase, self.moved_at, outside.must_repeat) = (phase, outside.now, true);
        }
        if self.phase == Phase::Durable && local.disk.is_settled() {
            let base = Base { id: self.id, position: self.offer.start, bytes: self.received };
            local.install(outside, base, &self.offer);
            return Poll::Ready(Ok(()));
        }
        if self.phase != Phase::Writing(None) {
            outside.check_base_timeout(self.moved_at).map_err(|_| Error::DiskStalled)?;
        }
        Poll::Pending
    }

    fn step(&mut self, outside: &mut Outside, local: &mut Local) -> Poll<Phase> {
        let (call, next) = match self.phase {
            Phase::Waiting => {
                ready!(local.poll_arrival(outside, &self.arrival));
                return Poll::Ready(Phase::Writing(None));
            }
            Phase::Writing(None) => {
                return match self.unwritten.pop_front() {
                    Some(chunk) => {
                        let call = outside.call(MachineTask::Write(self.id, chunk));
                        Poll::Ready(Phase::Writing(Some(call)))
                    }
                    None if self.has_all => {
                        Poll::Ready(Phase::Finishing(outside.call(MachineTask::Finish(self.id))))
                    }
                    None => Poll::Pending,
                };
            }
            Phase::Writing(Some(call)) => (call, Phase::Writing(None)),
            Phase::Finishing(call) => (call, Phase::Durable),
            Phase::Durable => return Poll::Pending,
        };
        match outside.answer::<()>(call) {
            Poll::Ready(Ok(())) => Poll::Ready(next),
            Poll::Ready(Err(error)) => {
                outside.failure.get_or_insert(Error::disk(error));
                Poll::Pending
            }
            Poll::Pending => Poll::Pending,
        }
    }

    pub(super) fn abandon(&self, outside: &mut Outside) {
        if let Phase::Writing(Some(call)) | Phase::Finishing(call) = self.phase {
            outside.abandon(call);
        }
    }
}
