//! A node, as its host sees it. Each call is a request to the node's task.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, oneshot};

use super::shared::{Ask, Command, Notice, Shared};
use super::socket::{Socket, contain_panic};
use super::task::NodeTask;
use crate::cluster::config::Config;
use crate::cluster::damage::Damage;
use crate::cluster::engine::Link;
use crate::cluster::error::Error;
use crate::cluster::failover::{NodeState, Store};
use crate::cluster::file_log::{FileLog, Records};
use crate::cluster::leader::Leader;
use crate::cluster::log::Log;
use crate::lsn::Lsn;

/// One node of a cluster. A cheap handle, to be cloned into every task. See the [module](super).
///
/// It starts as a standby, even if it was the primary when it last ran. It stops when it is
/// [shut down](Self::shut_down), when its disk fails, or when the last clone is dropped.
///
/// ```
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/snippets/memory_log.rs"));
/// # use syncrep::{driver::{Config, Node}, failover::ClusterRecord};
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let directory = tempfile::tempdir()?;
/// let store = FileStore::new(directory.path().join("cluster"));
/// ClusterRecord::create(&store, "orders", "a".parse()?).await?;
/// let state = FileStore::new(directory.path().join("a"));
/// let node = Node::open("a", MemoryLog { bytes: Mutex::default(), state }, store, Config::default()).await?;
/// assert!(node.leader().is_none());
///
/// // This cluster has no other node to dial.
/// let dial = |_peer| async { Err::<tokio::io::DuplexStream, _>(io::ErrorKind::NotFound.into()) };
/// let leader = node.take_over(dial).await?;
/// node.shut_down().await;
/// leader.ended().await;
/// # Ok(()) }
/// ```
pub struct Node<L, S> {
    handle: Arc<Handle>,
    log: Arc<L>,
    store: PhantomData<fn() -> S>,
}

/// Stops the node when it is dropped.
struct Handle(Arc<Shared>);

impl Drop for Handle {
    fn drop(&mut self) {
        let _ = self.0.post(Command::ShutDown);
    }
}

impl<L: Log, S: Store + 'static> Node<L, S> {
    /// Opens the node called `name`, and spawns its task. `store` has the
    /// [cluster record](crate::failover::ClusterRecord::create). Only one `Node` may have a log open
    /// at a time: wait until the last has [stopped](Self::stopped).
    ///
    /// A node whose log has no state is new, and needs the store at once.
    /// After a crash, the node goes on to write the last of its log again. So read no more of the
    /// log than is [confirmed](Self::confirmed_beyond).
    ///
    /// # Errors
    ///
    /// If an option is out of range, the log cannot be read, or its state is damaged or another
    /// node's. For a new node, also if the record cannot be read. A log that reports [`Damage`]
    /// opens, and is repaired from its peers.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the log has not been changed and nothing goes on running. The node
    /// may be opened again at once.
    pub async fn open(name: &str, log: L, store: S, config: Config) -> Result<Self, Error> {
        Self::run(NodeTask::new(name, Arc::new(log), store, None, config)?).await
    }

    pub(super) async fn run(mut task: NodeTask<L, S>) -> Result<Self, Error> {
        poll_fn(|cx| match task.poll(cx) {
            Poll::Ready(why) => Poll::Ready(Err(why)),
            Poll::Pending if task.has_opened() => Poll::Ready(Ok(())),
            Poll::Pending => Poll::Pending,
        })
        .await?;
        let (handle, log) = (Arc::new(Handle(task.shared())), Arc::clone(&task.log));
        tokio::spawn(poll_fn(move |cx| task.poll(cx).map(drop)));
        Ok(Self { handle, log, store: PhantomData })
    }

    /// Follows the primary until that connection ends, and returns why it did. Call it again, after a
    /// short pause, for as long as the node runs. That pause adds to the time of a failover.
    ///
    /// While this node is the primary, or is taking over, it waits. While the store is down, it
    /// follows the primary that it last knew. `dial` connects to a node, given its name in ASCII
    /// lower case.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes the connection. WAL that has arrived may still be written.
    pub async fn follow<C, F>(&self, dial: impl FnOnce(String) -> F) -> Error
    where
        C: AsyncRead + AsyncWrite + Send + 'static,
        F: Future<Output = io::Result<C>>,
    {
        let (mut request, mut dial) = (Pending::begin(self.shared(), Ask::Follow), Some(dial));
        loop {
            match request.next().await {
                Notice::Dial(link, node, is_wanted) => {
                    let Some(dial) = dial.take() else { continue };
                    connect(Arc::clone(self.shared()), link, dial(node), is_wanted).await;
                }
                Notice::Finished(outcome) => return outcome.err().unwrap_or(Error::Stopped),
            }
        }
    }

    /// Makes this node the primary, in a new term, with every commit that was ever confirmed. That
    /// is also how a cluster gets its first primary, and how one that has restarted goes on.
    ///
    /// It [asks first](Self::check_take_over). It then fences the other nodes side by side, and goes
    /// on as soon as enough have answered. If one of them has a better log, it fetches that. So any
    /// node may take over; a member that may not lead is one on which this is never called. The
    /// policy is the one that was stored last.
    ///
    /// If the old primary has answered but too few standbys have, they get a tenth of the
    /// [timeout](Config::timeout) to do so.
    ///
    /// `dial` connects to a node, given its name in ASCII lower case.
    ///
    /// # Errors
    ///
    /// If too few nodes can be fenced, another failover overtakes this one, or the store, our disk
    /// or every fetch fails. If that only happens after asking, **the old primary may be deposed all
    /// the same**. So try again, here or on another node, until one has taken over.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the old primary may be deposed, and this node may even be the
    /// [leader](Self::leader). No confirmed commit is lost.
    pub async fn take_over<C, F>(&self, dial: impl Fn(String) -> F) -> Result<Leader, Error>
    where
        C: AsyncRead + AsyncWrite + Send + 'static,
        F: Future<Output = io::Result<C>> + Send + 'static,
    {
        self.canvass(Ask::TakeOver, dial).await?.ok_or(Error::NotPrimary)
    }

    /// Finds out whether [`take_over`](Self::take_over) could succeed now, and deposes nobody.
    ///
    /// # Errors
    ///
    /// If our disk or the store does not answer, too few nodes do, the WAL that we lack cannot be
    /// read, or the history or the record is full. Also while the cluster is being upgraded from
    /// nodes that cannot be asked.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn check_take_over<C, F>(&self, dial: impl Fn(String) -> F) -> Result<(), Error>
    where
        C: AsyncRead + AsyncWrite + Send + 'static,
        F: Future<Output = io::Result<C>> + Send + 'static,
    {
        self.canvass(Ask::CheckTakeOver, dial).await.map(drop)
    }

    async fn canvass<C, F>(
        &self,
        ask: Ask,
        dial: impl Fn(String) -> F,
    ) -> Result<Option<Leader>, Error>
    where
        C: AsyncRead + AsyncWrite + Send + 'static,
        F: Future<Output = io::Result<C>> + Send + 'static,
    {
        let mut request = Pending::begin(self.shared(), ask);
        loop {
            match request.next().await {
                // A fence that is slow goes on after we have returned.
                Notice::Dial(link, node, is_wanted) => {
                    tokio::spawn(connect(Arc::clone(self.shared()), link, dial(node), is_wanted));
                }
                Notice::Finished(outcome) => return outcome,
            }
        }
    }

    /// Serves a connection that another node has made, for as long as it lasts. Spawn this for
    /// each. It does not keep the node from stopping.
    ///
    /// Whoever connects can read the log, vote under any name and depose the primary. So pass only
    /// connections that come from the cluster's own nodes, and if you know from which, use
    /// [`serve_peer`](Self::serve_peer). On TCP, turn off Nagle's algorithm.
    ///
    /// # Errors
    ///
    /// If the request is refused, or the connection breaks. Neither harms the node.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes the connection. A fence that has arrived may still be obeyed.
    pub fn serve<C>(
        &self,
        stream: C,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<C, L, S>
    where
        C: AsyncRead + AsyncWrite + Send + 'static,
    {
        serve(Arc::clone(self.shared()), None, Socket::new(stream))
    }

    /// Like [`serve`](Self::serve), for a connection that is known to come from the node called
    /// `peer`, as by its certificate. It cannot vote, fence or fetch under any other name.
    ///
    /// # Errors
    ///
    /// As for [`serve`](Self::serve).
    ///
    /// # Cancel safety
    ///
    /// As for [`serve`](Self::serve).
    pub fn serve_peer<C>(
        &self,
        peer: &str,
        stream: C,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<C, L, S>
    where
        C: AsyncRead + AsyncWrite + Send + 'static,
    {
        serve(Arc::clone(self.shared()), Some(peer.to_owned()), Socket::new(stream))
    }

    /// Waits until this node's log is known to be confirmed beyond `lsn`, and returns how far it
    /// is. No failover can take away a record that ends at or before that, so those may be applied.
    ///
    /// It works alike on a standby and on the primary. On a standby the position can be inside a
    /// record whose rest is on its way, so pass back what this returned, not what was applied.
    /// Under an empty policy all that the primary has synced counts, since no failover goes on
    /// without it.
    ///
    /// ```
    /// # use syncrep::{Lsn, driver::*, failover::FileStore};
    /// # async fn apply_whole_records(log: &impl Log, from: Lsn, up_to: Lsn) -> Lsn { up_to }
    /// # async fn run(node: Node<impl Log, FileStore>) -> Result<(), Error> {
    /// let (mut confirmed, mut applied) = (Lsn::ZERO, Lsn::ZERO);
    /// loop {
    ///     confirmed = node.confirmed_beyond(confirmed).await?;
    ///     applied = apply_whole_records(node.log(), applied, confirmed).await;
    ///     node.applied(applied).await?;
    /// }
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// If the node has stopped.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn confirmed_beyond(&self, lsn: Lsn) -> Result<Lsn, Error> {
        self.shared().wait_unless_stopped(|view| Some(view.confirmed).filter(|&it| it > lsn)).await
    }

    /// Reads what the log has of `range`, so that any [`Damage`] there is found and repaired. Call
    /// it if a read of your own has met some, or now and then with `Lsn::ZERO..Lsn::MAX`, to look
    /// for it.
    ///
    /// # Errors
    ///
    /// [`Error::Damaged`] for the first damage that it finds, whose repair has then begun. Also if
    /// the node has stopped, or a read fails otherwise.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future ends the search, but not a repair.
    pub async fn scrub(&self, range: Range<Lsn>) -> Result<(), Error> {
        Pending::begin(self.shared(), Ask::Scrub(range)).finish().await
    }

    /// Says that the host has applied the log up to `lsn`, for commits that wait at
    /// [`Level::Apply`](crate::Level::Apply). The log is never truncated below it, so never apply
    /// beyond what [`confirmed_beyond`](Self::confirmed_beyond) has returned.
    ///
    /// # Errors
    ///
    /// If the node has stopped, or is a [replica](super::Replica)'s, which knows for itself.
    ///
    /// # Cancel safety
    ///
    /// It never waits.
    pub async fn applied(&self, lsn: Lsn) -> Result<(), Error> {
        if self.shared().has_machine {
            return Err(Error::Config("a replica reports what its state machine has applied"));
        }
        self.shared().post(Command::Applied(lsn))
    }

    /// Stops the node, and waits until it has [stopped](Self::stopped). Commits that are not
    /// confirmed, and every other call, fail at once.
    ///
    /// # Cancel safety
    ///
    /// Once it has been polled, the node stops even if the future is dropped.
    pub async fn shut_down(&self) {
        let _ = self.shared().post(Command::ShutDown);
        self.stopped().await;
    }

    /// Waits until the node has stopped, and says why: [`Error::Disk`], [`Error::Machine`] or
    /// [`Error::Stopped`]. Its log may then be opened again.
    ///
    /// So this waits for an append or a truncation that is under way, however long that hangs. It
    /// gives any other call a tenth of the [timeout](Config::timeout).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn stopped(&self) -> Error {
        self.shared().wait_for(|view| view.has_stopped.then_some(())).await;
        self.shared().why_stopped()
    }
}

impl<S: Store + 'static> Node<FileLog, S> {
    /// Like [`FileLog::records`], once all of `range` is [confirmed](Self::confirmed_beyond). If it
    /// meets damage, it waits until that has been repaired from a peer.
    ///
    /// # Errors
    ///
    /// If the node has stopped, or the range is trimmed, starts inside a record, or cannot be read.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing, except that a repair goes on.
    pub async fn records(&self, range: Range<Lsn>) -> Result<Records, Error> {
        loop {
            self.shared()
                .wait_unless_stopped(|view| (view.confirmed >= range.end).then_some(()))
                .await?;
            match self.log.records(range.clone()).await {
                // A log that is being repaired may end before the range does.
                Err(error)
                    if Damage::of(&error).is_some() || error.kind() == ErrorKind::UnexpectedEof => {
                }
                outcome => return outcome.map_err(Error::Read),
            }
            match self.scrub(range.clone()).await {
                Ok(()) | Err(Error::Damaged(_)) => {}
                Err(error) => return Err(error),
            }
        }
    }
}

impl<L, S> Node<L, S> {
    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.handle.0
    }

    /// The handle for commits, while this node is the primary.
    pub fn leader(&self) -> Option<Leader> {
        self.shared().view(|view| view.leader.clone()).filter(|leader| !leader.rep().is_closed())
    }

    /// The node's name, promise and history, as they were last stored.
    #[allow(clippy::missing_panics_doc, reason = "a node is handed out only once it has opened")]
    pub fn state(&self) -> NodeState {
        self.shared().view(|view| view.state.clone()).expect("the node has opened")
    }

    /// The host's log, to read what is [confirmed](Self::confirmed_beyond).
    pub fn log(&self) -> &L {
        &self.log
    }
}

/// A request that the node's task is working on. Dropping it gives that up.
struct Pending {
    shared: Arc<Shared>,
    notices: mpsc::UnboundedReceiver<Notice>,
    is_finished: bool,
}

impl Pending {
    fn begin(shared: &Arc<Shared>, ask: Ask) -> Self {
        let (sender, notices) = mpsc::unbounded_channel();
        // If the node has stopped, the sender is dropped with the command.
        let _ = shared.post(Command::Begin(ask, sender));
        Self { shared: Arc::clone(shared), notices, is_finished: false }
    }

    async fn next(&mut self) -> Notice {
        let notice = self.notices.recv().await;
        let notice = notice.unwrap_or_else(|| Notice::Finished(Err(self.shared.why_stopped())));
        self.is_finished = matches!(notice, Notice::Finished(_));
        notice
    }

    /// For a request that dials nobody.
    async fn finish(mut self) -> Result<(), Error> {
        loop {
            if let Notice::Finished(outcome) = self.next().await {
                return outcome.map(drop);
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

async fn serve(shared: Arc<Shared>, peer: Option<String>, socket: Socket) -> Result<(), Error> {
    Pending::begin(&shared, Ask::Serve(peer, socket)).finish().await
}

/// Gives the node's task the stream, unless it stops wanting that first.
async fn connect<C>(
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

impl<L, S> Clone for Node<L, S> {
    fn clone(&self) -> Self {
        Self { handle: Arc::clone(&self.handle), log: Arc::clone(&self.log), store: self.store }
    }
}

impl<L, S> fmt::Debug for Node<L, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node")
            .field("state", &self.state())
            .field("is_leading", &self.leader().is_some())
            .finish_non_exhaustive()
    }
}
