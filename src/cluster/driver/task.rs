//! The one task of a node. It carries out the engine's actions, and decides nothing.
//!
//! It polls every call and every socket itself, and awaits none. So one that hangs holds up no other,
//! and a reply reaches its commit without passing from task to task.

use std::collections::BTreeMap;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use tokio::sync::{mpsc, oneshot};

use super::latest::LatestTasks;
use super::readers::Readers;
use super::shared::{Ask, Command, Notice, Running, Shared};
use super::socket::{Socket, contain_panic};
use super::timer::{Timer, now};
use crate::cluster::config::Config;
use crate::cluster::engine::{
    Action, Answer, Call, Engine, Event, Link, MachineTask, Request, Stored, Task,
};
use crate::cluster::error::Error;
use crate::cluster::failover::{Store, Term};
use crate::cluster::leader::Leader;
use crate::cluster::log::Log;
use crate::lsn::Lsn;

const READ_BYTES: usize = 256 * 1024;
/// A log and streams that never have to wait would otherwise keep the task's thread for good.
const ACTIONS_IN_A_ROW: usize = 1024;

pub(super) type Calling = Pin<Box<dyn Future<Output = io::Result<Answer>> + Send>>;

/// A state machine, of whatever type.
pub(super) trait Machine: Send {
    fn begin(&mut self, task: MachineTask, running: &Arc<Running>) -> Calling;

    /// Fails the callers that wait for outputs, since the ended term's records may never be applied here.
    fn end_term(&mut self);
}

pub(super) struct NodeTask<L, S> {
    engine: Engine,
    pub(super) log: Arc<L>,
    store: Arc<S>,
    machine: Option<Box<dyn Machine>>,
    calls: Vec<(Call, Calling)>,
    sockets: BTreeMap<Link, Socket>,
    /// Tasks that wait until the peer has read why its link is closed.
    closing: LatestTasks,
    /// Dropping one of these ends its dial.
    dials: BTreeMap<Link, oneshot::Sender<()>>,
    callers: BTreeMap<Request, mpsc::UnboundedSender<Notice>>,
    readers: Readers,
    buffer: Box<[u8]>,
    timer: Timer,
    /// As in the view: the revision of the state, the confirmed position, whether the state machine is
    /// ready, and whether the node is stopping.
    published: (Option<u64>, Lsn, bool, bool),
    led_term: Option<Term>,
    primary: Option<String>,
    shared: StoppingOnDrop,
    /// Last, so that the node has stopped only once the engine, its calls and its log are dropped.
    pub(super) running: Arc<Running>,
}

struct StoppingOnDrop(Arc<Shared>);

impl<L: Log, S: Store + 'static> NodeTask<L, S> {
    /// A `machine` comes with what it has made durable.
    pub(super) fn new(
        name: &str,
        log: Arc<L>,
        store: S,
        machine: Option<(Box<dyn Machine>, Option<Lsn>)>,
        config: Config,
    ) -> Result<Self, Error> {
        let config = if L::IS_LENGTH_PREFIXED { config.length_prefixed() } else { config };
        let ((machine, durable), timeout) = (machine.unzip(), config.timeout);
        let engine = match durable {
            Some(durable) => Engine::with_machine(name, durable, config, now())?,
            None => Engine::new(name, config, now())?,
        };
        let shared = Arc::new(Shared::new(machine.is_some(), timeout));
        Ok(Self {
            engine,
            log,
            store: Arc::new(store),
            machine,
            led_term: None,
            primary: None,
            running: Arc::new(Running(Arc::clone(&shared))),
            shared: StoppingOnDrop(shared),
            calls: Vec::new(),
            sockets: BTreeMap::new(),
            closing: LatestTasks::default(),
            dials: BTreeMap::new(),
            callers: BTreeMap::new(),
            readers: Readers::default(),
            buffer: vec![0; READ_BYTES].into(),
            timer: Timer::new(),
            published: (None, Lsn::ZERO, false, false),
        })
    }

    pub(super) fn shared(&self) -> Arc<Shared> {
        Arc::clone(&self.shared.0)
    }

    pub(super) fn has_opened(&self) -> bool {
        self.engine.state().is_some()
    }

    /// Does all that can be done now. Is ready once the node has stopped.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        let now = now();
        self.shared.0.commands.take(cx.waker()).into_iter().for_each(|it| self.obey(it, now));
        self.calls.retain_mut(|(call, future)| poll_call(&mut self.engine, *call, future, cx, now));
        for (&link, socket) in &mut self.sockets {
            poll_socket(&mut self.engine, link, socket, &mut self.buffer, cx, now);
        }

        self.readers.advance(now, || self.engine.read_barrier(now));

        let mut is_idle = false;
        for _ in 0..ACTIONS_IN_A_ROW {
            match self.engine.poll(now, cx.waker()) {
                Action::Yield => break,
                Action::Sleep(deadline) => {
                    let deadline = deadline.into_iter().chain(self.readers.due(now)).min();
                    is_idle =
                        deadline != Some(now) && self.timer.poll_until(deadline, cx).is_pending();
                    break;
                }
                Action::Stopped(why) => {
                    self.publish();
                    return Poll::Ready(why);
                }
                action => self.carry_out(action, cx, now),
            }
        }
        self.publish();
        if !is_idle {
            // Unlike `yield_now`, this does not wait for the runtime's next system call.
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    fn obey(&mut self, command: Command, now: Instant) {
        match command {
            Command::Begin(ask, notices) => {
                let request = match ask {
                    Ask::Run => self.engine.run(),
                    Ask::HandOver(successor) => self.engine.hand_over(&successor),
                    Ask::Follow => self.engine.follow(),
                    Ask::TakeOver => self.engine.take_over(),
                    Ask::CheckTakeOver => self.engine.check_take_over(),
                    Ask::Scrub(range) => self.engine.scrub(range),
                    Ask::Serve(peer, socket) => {
                        let (request, link) = self.engine.serve(peer.as_deref(), now);
                        self.sockets.insert(link, socket);
                        request
                    }
                };
                self.callers.insert(request, notices);
            }
            Command::Cancel => self.callers.retain(|&request, notices| {
                notices.is_closed().then(|| self.engine.cancel(request)).is_none()
            }),
            Command::Dialled(link, _) if self.dials.remove(&link).is_none() => {}
            Command::Dialled(link, Ok(socket)) => {
                self.sockets.insert(link, socket);
                self.engine.handle(Event::Connected(link), now);
            }
            Command::Dialled(link, Err(error)) => {
                self.engine.handle(Event::Broken(link, error), now)
            }
            Command::Read(reader) => self.readers.push(reader),
            Command::Status(answer) => {
                if let Some(status) = self.engine.status(now) {
                    let _ = answer.send(status);
                }
            }
            Command::Applied(lsn) => self.engine.applied(lsn),
            Command::ShutDown => self.engine.shut_down(now),
        }
    }

    fn carry_out(&mut self, action: Action, cx: &mut Context<'_>, now: Instant) {
        match action {
            Action::Call(call, task) => {
                let mut future: Calling = match (task, &mut self.machine) {
                    (Task::Machine(task), Some(machine)) => machine.begin(task, &self.running),
                    (task, _) => {
                        let (log, store) = (Arc::clone(&self.log), Arc::clone(&self.store));
                        Box::pin(async move { perform(task, &*log, &*store).await })
                    }
                };
                if poll_call(&mut self.engine, call, &mut future, cx, now) {
                    self.calls.push((call, future));
                }
            }
            Action::Abandon(call) => self.calls.retain(|(other, _)| *other != call),
            Action::Dial { request, link, node } => {
                let (wanted, is_wanted) = oneshot::channel();
                self.dials.insert(link, wanted);
                self.callers.get(&request).map(|it| it.send(Notice::Dial(link, node, is_wanted)));
            }
            Action::Receive(link) => {
                self.on_socket(link, cx, now, |socket| socket.wants_input = true)
            }
            Action::Send(link, bytes) => {
                self.on_socket(link, cx, now, |socket| socket.output = Some(bytes))
            }
            Action::Close(link, last) => {
                self.dials.remove(&link);
                if let Some(socket) = self.sockets.remove(&link).filter(|_| !last.is_empty()) {
                    let closing = tokio::spawn(socket.close_with(last, self.shared.0.timeout));
                    self.closing.add(closing.abort_handle());
                }
            }
            Action::Finished(request, outcome) => {
                self.publish();
                if let Err(why) = &outcome {
                    self.readers.release(request, Err(why));
                }
                self.callers.remove(&request).map(|it| it.send(Notice::Finished(outcome)));
            }
            Action::Readable(request, position) => {
                self.publish();
                self.readers.release(request, Ok(position));
            }
            Action::Opened | Action::Yield | Action::Sleep(_) | Action::Stopped(_) => {}
        }
    }

    fn on_socket(
        &mut self,
        link: Link,
        cx: &mut Context<'_>,
        now: Instant,
        ask: impl FnOnce(&mut Socket),
    ) {
        if let Some(socket) = self.sockets.get_mut(&link) {
            ask(socket);
            poll_socket(&mut self.engine, link, socket, &mut self.buffer, cx, now);
        }
    }

    fn publish(&mut self) {
        let term = self.engine.leader().map(Leader::term);
        if self.primary.as_deref() != self.engine.primary() {
            self.primary = self.engine.primary().map(String::from);
            let name = self.primary.as_deref().map(str::to_ascii_lowercase);
            self.shared.0.change_view(|view| view.primary = name);
        }
        let led_term = std::mem::replace(&mut self.led_term, term);
        if led_term != term {
            if led_term.is_some() {
                self.machine.iter_mut().for_each(|machine| machine.end_term());
            }
            // The last term's handle is dropped only once the view is unlocked.
            let leader = self.engine.leader().cloned();
            drop(self.shared.0.change_view(|view| std::mem::replace(&mut view.leader, leader)));
        }
        let (state, why_stopped) = (self.engine.state(), self.engine.why_stopped());
        let (confirmed, is_ready) = (self.engine.confirmed(), self.engine.is_machine_ready());
        let latest = (state.map(|it| it.revision), confirmed, is_ready, why_stopped.is_some());
        let before = std::mem::replace(&mut self.published, latest);
        if latest != before {
            self.shared.0.change_view(|view| {
                if latest.0 != before.0 {
                    view.state = state.cloned();
                }
                (view.confirmed, view.is_machine_ready, view.why_stopped) =
                    (confirmed, is_ready, why_stopped);
            });
        }
    }
}

/// Does `task` on the log, on its state, or on the store of the cluster record.
async fn perform(task: Task, log: &impl Log, store: &impl Store) -> io::Result<Answer> {
    match task {
        Task::FindStart => log.start().await.map(Answer::Position),
        Task::FindEnd(known) => log.end_of_records(known).await.map(Answer::Position),
        Task::Append(start, data) => log.append(start, &data).await.map(|()| Answer::Done),
        Task::Truncate(end) => log.truncate(end).await.map(|()| Answer::Done),
        Task::Sync => log.sync().await.map(|()| Answer::Done),
        Task::Read(start, length) => {
            let mut bytes = vec![0; length];
            log.read(start, &mut bytes).await.map(|()| Answer::Bytes(bytes))
        }
        Task::Mend(start, data) => log.mend(start, &data).await.map(|()| Answer::Done),
        Task::Load(Stored::State) => log.state().load().await.map(Answer::Value),
        Task::Load(Stored::Record) => store.load().await.map(Answer::Value),
        Task::Swap { stored, old, new } => match stored {
            Stored::State => log.state().compare_and_swap(old.as_deref(), &new).await,
            Stored::Record => store.compare_and_swap(old.as_deref(), &new).await,
        }
        .map(Answer::Swapped),
        Task::Machine(_) => Err(io::Error::other("the node has no state machine")),
    }
}

/// Returns whether it is still under way.
fn poll_call(
    engine: &mut Engine,
    call: Call,
    future: &mut Calling,
    cx: &mut Context<'_>,
    now: Instant,
) -> bool {
    let answer = contain_panic(|| future.as_mut().poll(cx));
    answer.map(|answer| engine.handle(Event::Answered(call, answer), now)).is_pending()
}

fn poll_socket(
    engine: &mut Engine,
    link: Link,
    socket: &mut Socket,
    buffer: &mut [u8],
    cx: &mut Context<'_>,
    now: Instant,
) {
    let written = socket.poll_write(cx);
    // This comes first, since a peer that has closed the connection may have said why.
    if let Poll::Ready(read) = socket.poll_read(cx, buffer) {
        let received = |bytes| Event::Received(link, &buffer[..bytes]);
        engine.handle(read.map_or_else(|error| Event::Broken(link, error), received), now);
    }
    if let Poll::Ready(written) = written {
        engine.handle(
            written.map_or_else(|error| Event::Broken(link, error), |()| Event::Sent(link)),
            now,
        );
    }
}

/// Tells the handles, also if it is the runtime that has shut down.
impl Drop for StoppingOnDrop {
    fn drop(&mut self) {
        self.0.change_view(|view| _ = view.why_stopped.get_or_insert(Error::Stopped));
        self.0.commands.close();
    }
}
