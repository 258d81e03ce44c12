//! Carries out the engine's tasks for a state machine.
//!
//! Whatever runs the host's code is a task of its own, so that it cannot hold up the node's. Such a
//! task is aborted when its call is dropped, and the node has stopped only once it has ended.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::task::JoinSet;

use super::hosted::Hosted;
use super::shared::Running;
use super::state_machine::StateMachine;
use super::task::{Calling, Machine};
use crate::cluster::config::Config;
use crate::cluster::engine::{Answer, MachineTask};
use crate::cluster::file_log::TrimmableLog;

pub(super) struct MachineCalls<M: StateMachine, L> {
    hosted: Arc<Hosted<M>>,
    log: Arc<L>,
    config: Config,
    /// By id: the bases that are being written for peers.
    streams: BTreeMap<u64, Stream>,
}

struct Stream {
    /// An empty one is the end.
    chunks: Arc<Mutex<mpsc::Receiver<io::Result<Vec<u8>>>>>,
    _task: JoinSet<()>,
}

impl<M: StateMachine, L: TrimmableLog> MachineCalls<M, L> {
    pub(super) fn new(hosted: Arc<Hosted<M>>, log: Arc<L>, config: Config) -> Self {
        Self { hosted, log, config, streams: BTreeMap::new() }
    }

    fn begin_stream(&mut self, id: u64, running: &Arc<Running>) -> Calling {
        let ((begun, position), (sender, chunks)) = (oneshot::channel(), mpsc::channel(1));
        let (hosted, config) = (Arc::clone(&self.hosted), self.config.clone());
        let write = async move {
            let send = |chunk| async { sender.send(Ok(chunk)).await.map_err(io::Error::other) };
            match hosted.begin_base(&config, send).await {
                Ok((position, write)) => {
                    drop(begun.send(Ok(Answer::Position(position))));
                    drop(sender.send(write.await.map(|_| Vec::new())).await);
                }
                Err(error) => drop(begun.send(Err(error))),
            }
        };
        let stream = Stream { chunks: Arc::new(Mutex::new(chunks)), _task: spawn(running, write) };
        self.streams.insert(id, stream);
        Box::pin(async { position.await.map_err(|_| panicked())? })
    }
}

impl<M: StateMachine, L: TrimmableLog> Machine for MachineCalls<M, L> {
    fn begin(&mut self, task: MachineTask, running: &Arc<Running>) -> Calling {
        let (hosted, log, done) =
            (Arc::clone(&self.hosted), Arc::clone(&self.log), |()| Answer::Done);
        let config = self.config.clone();
        match task {
            MachineTask::Apply(start, wal) => {
                apart(
                    running,
                    async move { hosted.apply::<L>(start, &wal).await.map(Answer::Position) },
                )
            }
            MachineTask::Persist => {
                apart(running, async move { hosted.persist().await.map(Answer::Position) })
            }
            MachineTask::Save(id) => apart(running, async move {
                hosted
                    .save(log.bases(), id, &config)
                    .await
                    .map(|(position, bytes)| Answer::Saved(position, bytes))
            }),
            MachineTask::Load { id, position, bytes, check_first } => apart(running, async move {
                if check_first {
                    let mut chunks = log.bases().chunks(id, bytes);
                    while chunks.next().await?.is_some() {}
                }
                hosted.load(log.bases(), id, position, bytes).await.map(done)
            }),
            MachineTask::BeginStream(id) => self.begin_stream(id, running),
            MachineTask::ReadStream(id) => {
                let chunks = Arc::clone(&self.streams[&id].chunks);
                Box::pin(async move {
                    chunks.lock().await.recv().await.ok_or_else(panicked)?.map(Answer::Bytes)
                })
            }
            MachineTask::EndStream(id) => {
                self.streams.remove(&id);
                Box::pin(async { Ok(Answer::Done) })
            }
            MachineTask::Write(id, chunk) => {
                Box::pin(async move { log.bases().append(id, chunk).await.map(done) })
            }
            MachineTask::Finish(id) => {
                Box::pin(async move { log.bases().finish(id).await.map(done) })
            }
            MachineTask::Prune(kept) => {
                Box::pin(async move { log.bases().prune(kept).await.map(done) })
            }
            MachineTask::Trim(position) => {
                Box::pin(async move { log.trim(position).await.map(done) })
            }
            MachineTask::Restart(start) => {
                Box::pin(async move { log.restart(start).await.map(done) })
            }
        }
    }

    fn end_term(&mut self) {
        self.hosted.end_waits();
    }
}

impl<M: StateMachine, L> Drop for MachineCalls<M, L> {
    fn drop(&mut self) {
        self.hosted.end_waits();
    }
}

/// Dropping the set aborts the task.
fn spawn<T: Send + 'static>(
    running: &Arc<Running>,
    work: impl Future<Output = T> + Send + 'static,
) -> JoinSet<T> {
    // A tuple is dropped in order, so the host's future goes first.
    let (mut task, mut parts) = (JoinSet::new(), (Box::pin(work), Arc::clone(running)));
    task.spawn(std::future::poll_fn(move |cx| {
        let (work, _running) = &mut parts;
        work.as_mut().poll(cx)
    }));
    task
}

fn apart(
    running: &Arc<Running>,
    work: impl Future<Output = io::Result<Answer>> + Send + 'static,
) -> Calling {
    let mut task = spawn(running, work);
    Box::pin(async move { task.join_next().await.and_then(Result::ok).ok_or_else(panicked)? })
}

fn panicked() -> io::Error {
    io::Error::other("the state machine panicked")
}
