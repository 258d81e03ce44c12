//! The one task that changes a node's log and its stored state.
//!
//! # Algorithm
//!
//! It loops. First it takes the receiver's steps, until the receiver has nothing left to do. Then
//! it waits for one event: a command from another task, WAL from the primary, or, while the node
//! leads, records from its committers.
//!
//! # Invariants
//!
//! - No other task writes to the log or the state.
//! - A command is taken only between disk operations. So a fence never finds a write half done, and
//!   a caller that gives up cannot leave one half done.
//! - A primary publishes WAL only after it has synced it.

use std::future::{pending, poll_fn};
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use tokio::sync::{mpsc, oneshot};

use super::connection::{Connection, Timer};
use super::leader::PolicyRequest;
use super::log::LogGeneration;
use super::node::{Shared, Stop};
use super::{Error, Leader, Log, now};
use crate::failover::{Choice, Fence, NodeState, Report, Store, Term};
use crate::lsn::Lsn;
use crate::policy::Policy;
use crate::primary::Mandate;
use crate::protocol::{Hello, Welcome};
use crate::receiver::{Disconnect, Received, Receiver, Step, Task};
use crate::sender::Output;

/// A standby that is catching up syncs and replies at least this often.
const BYTES_PER_SYNC: usize = 4 * 1024 * 1024;

type Answer<T> = oneshot::Sender<Result<T, Error>>;

pub(super) enum Command {
    Ping(oneshot::Sender<()>),
    /// `Follow` and `Fetch` are answered with the reason why their connection ended.
    Follow(Connection, oneshot::Sender<Error>),
    Fetch(Connection, Choice, oneshot::Sender<Error>),
    Fence(Fence, Answer<Report>),
    Promise(Term),
    HandOn(Hello, Answer<(Welcome, LogGeneration)>),
    Lead(Choice, Policy, Answer<NewTerm>),
    Applied(Lsn),
    Stop,
}

pub(super) struct NewTerm {
    pub(super) mandate: Mandate,
    pub(super) leader: Leader,
    pub(super) policies: mpsc::Receiver<PolicyRequest>,
}

pub(super) struct Writer<L, S> {
    shared: Arc<Shared<L, S>>,
    receiver: Receiver,
    /// The node's state as it was last stored, for the next compare-and-swap.
    stored_state: Option<Vec<u8>>,
    commands: mpsc::Receiver<Command>,
    upstream: Option<Upstream>,
    leadership: Option<Leadership>,
    /// The answers to the last command, which must wait for the receiver's tasks.
    owed_report: Option<Answer<Report>>,
    owed_term: Option<Answer<NewTerm>>,
    /// The WAL for the next append. It is a field so that its capacity is reused.
    batch: Vec<u8>,
    timer: Timer,
    /// The time at the last event or task.
    now: Instant,
    /// The confirmed position that was last published in the view.
    confirmed: Lsn,
}

struct Upstream {
    connection: Connection,
    purpose: Purpose,
    ended: oneshot::Sender<Error>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Follow,
    /// Getting the log to lead from. A call of `follow` must not break this off.
    Fetch,
}

/// The node's time as the primary. Dropping it ends the term.
struct Leadership {
    leader: Leader,
    ended: Pin<Box<dyn Future<Output = ()> + Send>>,
}

impl Drop for Leadership {
    fn drop(&mut self) {
        self.leader.close();
    }
}

enum Event {
    Command(Command),
    Exchanged(io::Result<()>),
    Records,
    /// A deadline has passed, or the term has ended: the receiver knows what follows.
    Poll,
}

impl<L: Log, S> Writer<L, S> {
    pub(super) fn new(
        shared: Arc<Shared<L, S>>,
        receiver: Receiver,
        stored_state: Option<Vec<u8>>,
        commands: mpsc::Receiver<Command>,
    ) -> Self {
        Self {
            shared,
            receiver,
            stored_state,
            commands,
            upstream: None,
            leadership: None,
            owed_report: None,
            owed_term: None,
            batch: Vec::new(),
            timer: Timer::new(),
            now: now(),
            confirmed: Lsn::ZERO,
        }
    }

    pub(super) async fn run(mut self) {
        let outcome = self.run_until_stopped().await;
        self.leadership = None;
        // The host may open the log again as soon as it hears that we have stopped.
        self.shared.log.shut_out_readers().await;
        if let Err(error) = outcome {
            self.stop(Stop::DiskFailed(Arc::new(error)));
        }
    }

    /// Every `io::Error` that is returned in this file is the disk's.
    async fn run_until_stopped(&mut self) -> io::Result<()> {
        if self.stored_state.is_none() {
            self.store(self.receiver.state().clone()).await?;
        }
        loop {
            let deadline = self.take_steps().await?;
            let event = self.next_event(deadline).await;
            self.now = now();
            match event {
                Event::Command(Command::Stop) => return Ok(()),
                Event::Command(command) => self.handle(command).await?,
                Event::Exchanged(Ok(())) => self.receive_wal().await?,
                Event::Exchanged(Err(error)) => self.disconnect(error.into()),
                Event::Records => self.write_records().await?,
                Event::Poll => {}
            }
        }
    }

    /// Takes the receiver's steps until it would sleep, and returns its deadline.
    async fn take_steps(&mut self) -> io::Result<Option<Instant>> {
        loop {
            let output = self.upstream.as_ref().map_or(Output::Ready, |up| up.connection.output());
            match self.receiver.poll(self.now, output) {
                Step::Durably(task) => {
                    self.perform(task).await?;
                    self.receiver.done();
                    self.now = now();
                }
                Step::Send(message) => {
                    let Some(upstream) = &mut self.upstream else { continue };
                    if let Err(error) = upstream.connection.start_sending(&message).await {
                        self.disconnect(error);
                    }
                }
                Step::Lead(mandate) => self.begin_leading(mandate),
                Step::Disconnect(why) => self.disconnect(why.into()),
                Step::Sleep(deadline) => {
                    self.publish();
                    return Ok(deadline);
                }
            }
        }
    }

    async fn perform(&mut self, task: Task) -> io::Result<()> {
        match task {
            // The senders find out from the log, which will not let them read after the truncation.
            Task::StepDown => self.leadership = None,
            Task::Truncate(end) => self.shared.log.truncate(end).await?,
            Task::Store(state) => self.store(state).await?,
            Task::Sync => self.shared.log.log.sync().await?,
        }
        Ok(())
    }

    async fn store(&mut self, state: NodeState) -> io::Result<()> {
        let (store, bytes) = (self.shared.log.log.state(), state.encode());
        if !store.compare_and_swap(self.stored_state.as_deref(), &bytes).await? {
            return Err(io::Error::other("something else has changed the node's state"));
        }
        self.stored_state = Some(bytes);
        self.shared.change_view(|view| view.state = state);
        Ok(())
    }

    fn publish(&mut self) {
        if let Some(answer) = self.owed_report.take() {
            let _ = answer.send(self.receiver.report().ok_or(Disconnect::Leading.into()));
        }
        if self.confirmed != self.receiver.confirmed() {
            self.confirmed = self.receiver.confirmed();
            self.shared.change_view(|view| view.confirmed = self.confirmed);
        }
    }

    async fn next_event(&mut self, deadline: Option<Instant>) -> Event {
        let Self { commands, upstream, leadership, timer, .. } = self;
        let as_standby = poll_fn(|cx| {
            let Some(Upstream { connection, ended, .. }) = upstream else { return Poll::Pending };
            // The caller of `follow` has given up.
            if ended.poll_closed(cx).is_ready() {
                return Poll::Ready(Event::Exchanged(Err(io::ErrorKind::Interrupted.into())));
            }
            match connection.poll_exchange(cx) {
                Poll::Ready(outcome) => Poll::Ready(Event::Exchanged(outcome)),
                Poll::Pending => timer.poll_until(deadline, cx).map(|()| Event::Poll),
            }
        });
        let as_primary = async {
            let Some(Leadership { leader, ended }) = leadership else { return pending().await };
            tokio::select! {
                biased;
                () = ended => Event::Poll,
                () = leader.has_work() => Event::Records,
            }
        };
        tokio::select! {
            biased;
            command = commands.recv() => Event::Command(command.unwrap_or(Command::Stop)),
            event = as_standby => event,
            event = as_primary => event,
        }
    }

    /// Carries out a command. If its answer cannot be sent, the caller has stopped waiting for it.
    async fn handle(&mut self, command: Command) -> io::Result<()> {
        match command {
            Command::Ping(answer) => answer.send(()).unwrap_or(()),
            Command::Follow(_, ended)
                if self.upstream.as_ref().is_some_and(|up| up.purpose == Purpose::Fetch) =>
            {
                drop(ended.send(Error::Replaced));
            }
            Command::Follow(connection, ended) => {
                self.connect(Upstream { connection, purpose: Purpose::Follow, ended }, |r| {
                    r.connect(now())
                });
            }
            Command::Fetch(connection, choice, ended) => {
                self.connect(Upstream { connection, purpose: Purpose::Fetch, ended }, |r| {
                    r.fetch(&choice, now())
                });
            }
            Command::Fence(fence, answer) => match self.receiver.fence(&fence) {
                Ok(()) => self.owed_report = Some(answer),
                Err(why) => drop(answer.send(Err(why.into()))),
            },
            Command::Promise(term) => self.receiver.promise(term),
            Command::HandOn(hello, answer) => {
                let generation = self.shared.log.generation().await;
                let welcome = self.receiver.hand_on(&hello).map_err(Error::from);
                drop(answer.send(welcome.map(|welcome| (welcome, generation))));
            }
            Command::Lead(choice, policy, answer) => {
                let end = self.shared.log.log.end_of_records(self.receiver.record_end()).await?;
                match self.receiver.lead(&choice, end, policy, self.shared.config.slots) {
                    Ok(()) => self.owed_term = Some(answer),
                    Err(why) => drop(answer.send(Err(why.into()))),
                }
            }
            Command::Applied(lsn) => self.receiver.applied(lsn),
            Command::Stop => {}
        }
        Ok(())
    }

    fn connect(
        &mut self,
        upstream: Upstream,
        open: impl FnOnce(&mut Receiver) -> Result<(), Disconnect>,
    ) {
        self.disconnect(Error::Replaced);
        self.upstream = Some(upstream);
        if let Err(why) = open(&mut self.receiver) {
            self.disconnect(why.into());
        }
    }

    fn disconnect(&mut self, why: Error) {
        self.receiver.disconnected();
        if let Some(upstream) = self.upstream.take() {
            let _ = upstream.ended.send(why);
        }
    }

    /// Appends all the WAL that has arrived in one call, so that one sync covers it.
    async fn receive_wal(&mut self) -> io::Result<()> {
        self.batch.clear();
        let mut start = None;
        let outcome = poll_fn(|cx| Poll::Ready(self.gather_wal(&mut start, cx))).await;
        if let Some(start) = start {
            self.shared.log.log.append(start, &self.batch).await?;
        }
        if let Err(why) = outcome {
            self.disconnect(why);
        }
        Ok(())
    }

    /// Fills the batch without waiting, and sets `batch_start` if there is any WAL.
    fn gather_wal(
        &mut self,
        batch_start: &mut Option<Lsn>,
        cx: &mut Context<'_>,
    ) -> Result<(), Error> {
        let Some(Upstream { connection, .. }) = &mut self.upstream else { return Ok(()) };
        loop {
            while let Some(message) = connection.next_message()? {
                if let Received::Wal { start, data } = self.receiver.receive(message, self.now)? {
                    batch_start.get_or_insert(start);
                    self.batch.extend_from_slice(data);
                }
            }
            // A stream that has failed fails again, after what it brought has been synced.
            let wants_more = (1..BYTES_PER_SYNC).contains(&self.batch.len());
            if !wants_more || !matches!(connection.poll_fill(cx), Poll::Ready(Ok(()))) {
                return Ok(());
            }
        }
    }

    fn begin_leading(&mut self, mandate: Mandate) {
        let (requests, policies) = mpsc::channel(1);
        let leader = Leader::new(mandate.office.clone(), self.shared.config.queue_bytes, requests);
        let ended = Box::pin({
            let leader = leader.clone();
            async move { leader.ended().await }
        });
        self.leadership = Some(Leadership { leader: leader.clone(), ended });
        if let Some(answer) = self.owed_term.take() {
            let _ = answer.send(Ok(NewTerm { mandate, leader, policies }));
        }
    }

    async fn write_records(&mut self) -> io::Result<()> {
        let Self { leadership: Some(Leadership { leader, .. }), batch, shared, .. } = self else {
            return Ok(());
        };
        // Tokio runs a task that has just been woken next. That would give each of the committers
        // that one reply released a batch of its own, with a write to every standby.
        go_to_back_of_run_queue().await;
        let end = leader.take_batch(batch);
        if !batch.is_empty() {
            let log = &shared.log.log;
            log.append(Lsn::new(end.get() - batch.len() as u64), batch).await?;
            log.sync().await?;
            leader.rep().advance_wal_end(end);
        }
        Ok(())
    }
}

/// Unlike `yield_now`, this does not wait for the runtime's next system call to poll for I/O.
async fn go_to_back_of_run_queue() {
    let mut has_yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

impl<L, S> Writer<L, S> {
    fn stop(&mut self, why: Stop) {
        self.leadership = None;
        self.shared.change_view(|view| view.stopped = view.stopped.take().or(Some(why)));
    }
}

/// Records that the node has stopped, even if the host's log panicked.
impl<L, S> Drop for Writer<L, S> {
    fn drop(&mut self) {
        self.stop(Stop::ShutDown);
    }
}
