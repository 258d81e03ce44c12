//! A request to a node's task, as its caller holds it, and the dials that are made for it.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, oneshot};

use super::shared::{Ask, Command, Notice, Shared};
use super::socket::{Socket, contain_panic};
use crate::cluster::engine::Link;
use crate::cluster::error::Error;
use crate::cluster::leader::Leader;

/// A request that the node's task is working on. Dropping it cancels the request.
pub(super) struct Pending {
    shared: Arc<Shared>,
    notices: mpsc::UnboundedReceiver<Notice>,
    is_finished: bool,
}

impl Pending {
    pub(super) fn begin(shared: &Arc<Shared>, ask: Ask) -> Self {
        let (sender, notices) = mpsc::unbounded_channel();
        // If the node has stopped, the sender is dropped with the command.
        let _ = shared.post(Command::Begin(ask, sender));
        Self { shared: Arc::clone(shared), notices, is_finished: false }
    }

    pub(super) async fn next(&mut self) -> Notice {
        let notice = self.notices.recv().await;
        let notice = notice.unwrap_or_else(|| Notice::Finished(Err(self.shared.why_stopped())));
        self.is_finished = matches!(notice, Notice::Finished(_));
        notice
    }

    /// For a request that dials nobody.
    pub(super) async fn finish(mut self) -> Result<(), Error> {
        loop {
            if let Notice::Finished(outcome) = self.next().await {
                return outcome.map(drop);
            }
        }
    }

    /// Each dial is a task of its own, since a fence that is slow goes on after the request has ended.
    pub(super) async fn dial_with<C, F>(
        mut self,
        dial: impl Fn(String) -> F,
    ) -> Result<Option<Leader>, Error>
    where
        C: AsyncRead + AsyncWrite + Send + 'static,
        F: Future<Output = io::Result<C>> + Send + 'static,
    {
        loop {
            match self.next().await {
                Notice::Dial(link, node, is_wanted) => {
                    tokio::spawn(connect(Arc::clone(&self.shared), link, dial(node), is_wanted));
                }
                Notice::Finished(outcome) => return outcome,
            }
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if !self.is_finished {
            self.notices.close();
            let _ = self.shared.post(Command::Cancel);
        }
    }
}

pub(super) async fn serve(
    shared: Arc<Shared>,
    peer: Option<String>,
    socket: Socket,
) -> Result<(), Error> {
    Pending::begin(&shared, Ask::Serve(peer, socket)).finish().await
}

/// Gives the node's task the stream, unless the task gives up on the dial first.
pub(super) async fn connect<C>(
    shared: Arc<Shared>,
    link: Link,
    dial: impl Future<Output = io::Result<C>>,
    is_wanted: oneshot::Receiver<()>,
) where
    C: AsyncRead + AsyncWrite + Send + 'static,
{
    let mut dial = pin!(dial);
    tokio::select! {
        biased;
        _ = is_wanted => {}
        stream = poll_fn(|cx| contain_panic(|| dial.as_mut().poll(cx))) => {
            let _ = shared.post(Command::Dialled(link, stream.map(Socket::new)));
        }
    }
}
