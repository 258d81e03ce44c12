//! What a node's handles and its task have in common.
//!
//! Handles post commands, and read a [`View`] that the task keeps. To wait for a change of the view,
//! a handle registers with a `Notify` first and looks second, so it misses none.

use std::io;
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};

use super::readers::Reader;
use super::socket::Socket;
use crate::cluster::engine::Link;
use crate::cluster::error::Error;
use crate::cluster::failover::NodeState;
use crate::cluster::leader::Leader;
use crate::cluster::mailbox::Mailbox;
use crate::cluster::status::ClusterStatus;
use crate::lsn::Lsn;

pub(super) enum Command {
    Begin(Ask, mpsc::UnboundedSender<Notice>),
    /// Some caller has stopped listening to its notices.
    Cancel,
    Dialled(Link, io::Result<Socket>),
    Read(Reader),
    Status(oneshot::Sender<ClusterStatus>),
    Applied(Lsn),
    ShutDown,
}

pub(super) enum Ask {
    Run,
    HandOver(String),
    Follow,
    TakeOver,
    CheckTakeOver,
    Scrub(Range<Lsn>),
    Serve(Option<String>, Socket),
}

/// What the task tells the caller of one request.
pub(super) enum Notice {
    /// Only the caller knows how to dial. The channel closes when the link is no longer wanted.
    Dial(Link, String, oneshot::Receiver<()>),
    Finished(Result<Option<Leader>, Error>),
}

pub(super) struct Shared {
    pub(super) commands: Mailbox<Command>,
    pub(super) has_machine: bool,
    pub(super) timeout: Duration,
    view: Mutex<View>,
    view_changed: Notify,
}

#[derive(Default)]
pub(super) struct View {
    /// `None` until the node has opened.
    pub(super) state: Option<NodeState>,
    pub(super) confirmed: Lsn,
    pub(super) is_machine_ready: bool,
    pub(super) primary: Option<String>,
    /// Its term may have just ended.
    pub(super) leader: Option<Leader>,
    /// It is set before any request fails for that reason.
    pub(super) why_stopped: Option<Error>,
    /// Whether the log and the state machine are no longer being changed.
    pub(super) has_stopped: bool,
}

/// Each task of a node holds a reference. The node has stopped when the last reference is dropped.
pub(super) struct Running(pub(super) Arc<Shared>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.change_view(|view| view.has_stopped = true);
    }
}

impl Shared {
    pub(super) fn new(has_machine: bool, timeout: Duration) -> Self {
        Self {
            commands: Mailbox::new(),
            has_machine,
            timeout,
            view: Mutex::default(),
            view_changed: Notify::new(),
        }
    }

    pub(super) fn post(&self, command: Command) -> Result<(), Error> {
        self.commands.post(command).map_err(|_| self.why_stopped())
    }

    /// Posts a command that is answered once, unless the node stops.
    pub(super) async fn ask<T>(
        &self,
        command: impl FnOnce(oneshot::Sender<T>) -> Command,
    ) -> Result<T, Error> {
        let (answer, answered) = oneshot::channel();
        self.post(command(answer))?;
        answered.await.map_err(|_| self.why_stopped())
    }

    pub(super) fn why_stopped(&self) -> Error {
        self.view(|view| view.why_stopped.as_ref().map_or(Error::Stopped, Error::for_stopped_node))
    }

    pub(super) fn view<R>(&self, read: impl FnOnce(&View) -> R) -> R {
        read(&self.view.lock())
    }

    pub(super) fn change_view<R>(&self, change: impl FnOnce(&mut View) -> R) -> R {
        let result = change(&mut self.view.lock());
        self.view_changed.notify_waiters();
        result
    }

    pub(super) async fn wait_unless_stopped<R>(
        &self,
        mut look: impl FnMut(&View) -> Option<R>,
    ) -> Result<R, Error> {
        let look = |view: &View| match &view.why_stopped {
            Some(why) => Some(Err(why.for_stopped_node())),
            None => look(view).map(Ok),
        };
        self.wait_for(look).await
    }

    pub(super) async fn wait_for<R>(&self, mut look: impl FnMut(&View) -> Option<R>) -> R {
        loop {
            let mut changed = pin!(self.view_changed.notified());
            changed.as_mut().enable();
            match self.view(&mut look) {
                Some(found) => return found,
                None => changed.await,
            }
        }
    }
}
