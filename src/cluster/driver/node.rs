//! A node, as its host sees it. Each call is a request to the node's task.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;

use tokio::io::{AsyncRead, AsyncWrite};

use super::request::{Pending, connect, serve};
use super::shared::{Ask, Command, Notice, Shared, View};
use super::socket::Socket;
use super::task::NodeTask;
use crate::cluster::config::Config;
use crate::cluster::damage::Damage;
use crate::cluster::error::Error;
use crate::cluster::failover::{NodeState, Store};
use crate::cluster::file_log::{FileLog, Records};
use crate::cluster::leader::Leader;
use crate::cluster::log::Log;
use crate::cluster::status::ClusterStatus;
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
struct Handle {
    shared: Arc<Shared>,
    #[cfg(feature = "transport")]
    running: std::sync::Weak<super::shared::Running>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        let _ = self.shared.post(Command::ShutDown);
    }
}

impl<L: Log, S: Store + 'static> Node<L, S> {
    /// Opens the node called `name`, and spawns its task. `store` holds the
    /// [cluster record](crate::failover::ClusterRecord::create). Only one `Node` may have a log open at a
    /// time: wait until the previous one has [stopped](Self::stopped).
    ///
    /// If the log has no stored state, the node is new, and cannot open without reading `store`. After a
    /// crash, the node rewrites the tail of its log in the background, so read the log only as far as it is
    /// [confirmed](Self::confirmed_beyond).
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
        Self::spawn(NodeTask::new(name, Arc::new(log), store, None, config)?).await
    }

    pub(super) async fn spawn(mut task: NodeTask<L, S>) -> Result<Self, Error> {
        poll_fn(|cx| match task.poll(cx) {
            Poll::Ready(why) => Poll::Ready(Err(why)),
            Poll::Pending if task.has_opened() => Poll::Ready(Ok(())),
            Poll::Pending => Poll::Pending,
        })
        .await?;
        let handle = Arc::new(Handle {
            shared: task.shared(),
            #[cfg(feature = "transport")]
            running: Arc::downgrade(&task.running),
        });
        let log = Arc::clone(&task.log);
        tokio::spawn(poll_fn(move |cx| task.poll(cx).map(drop)));
        Ok(Self { handle, log, store: PhantomData })
    }

    /// Runs the node with automatic failover, over a transport of your own: the node follows the primary,
    /// and takes over if the primary is lost. Spawn this future, and pass each incoming connection to
    /// [`serve_peer`](Self::serve_peer). With the `transport` feature, a `Transport` does both.
    ///
    /// The future returns why the node has stopped, and does not keep the node alive. A later call to `run`
    /// or [`follow`](Self::follow) ends it with [`Error::Replaced`]. `dial` connects to a node, given its
    /// name in ASCII lower case.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes the connection to the primary, and gives up a failover as for
    /// [`take_over`](Self::take_over). A node that leads goes on leading.
    pub fn run<C, F, D>(&self, dial: D) -> impl Future<Output = Error> + use<C, F, D, L, S>
    where
        C: AsyncRead + AsyncWrite + Send + 'static,
        F: Future<Output = io::Result<C>> + Send + 'static,
        D: Fn(String) -> F,
    {
        let shared = Arc::clone(self.shared());
        async move {
            let outcome = Pending::begin(&shared, Ask::Run).dial_with(dial).await;
            outcome.err().unwrap_or(Error::Stopped)
        }
    }

    /// The alternative to [`run`](Self::run), for a host that decides on failovers itself. Follows the
    /// primary until the connection ends, and returns the reason. Call it again, after a short pause, for
    /// as long as the node runs. That pause adds to the time of a failover.
    ///
    /// While this node is the primary, or is taking over, the call waits. While the store is down, the node
    /// follows the last primary that it knew of. `dial` connects to a node, given its name in ASCII lower
    /// case.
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

    /// Makes this node the primary, in a new term, with every commit that was ever confirmed. This is also
    /// how a new or restarted cluster gets a primary.
    ///
    /// The node first runs a [pre-vote](Self::check_take_over). It then fences the other nodes in parallel,
    /// and goes on as soon as enough have answered. If one of them has a better log, this node fetches that
    /// log. So any node may take over, unless its [priority](Config::priority) is 0. The new term uses the
    /// latest policy in the cluster record.
    ///
    /// If the old primary has answered but too few standbys have, this node waits up to a tenth of the
    /// [timeout](Config::timeout) for more standbys.
    ///
    /// `dial` connects to a node, given its name in ASCII lower case.
    ///
    /// # Errors
    ///
    /// If too few nodes can be fenced, another failover overtakes this one, or the store, this node's disk
    /// or every fetch fails. After a failure past the pre-vote, **the old primary may already be deposed**.
    /// So try again, here or on another node, until some node has taken over.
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
        Pending::begin(self.shared(), Ask::TakeOver).dial_with(dial).await?.ok_or(Error::NotPrimary)
    }

    /// A pre-vote: checks whether [`take_over`](Self::take_over) could succeed now, without deposing the
    /// primary.
    ///
    /// # Errors
    ///
    /// If this node's disk or the store does not answer, too few nodes answer, the WAL that this node lacks
    /// cannot be read, or the history or the cluster record is full. Also while the cluster is being
    /// upgraded from a release that has no pre-vote.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn check_take_over<C, F>(&self, dial: impl Fn(String) -> F) -> Result<(), Error>
    where
        C: AsyncRead + AsyncWrite + Send + 'static,
        F: Future<Output = io::Result<C>> + Send + 'static,
    {
        Pending::begin(self.shared(), Ask::CheckTakeOver).dial_with(dial).await.map(drop)
    }

    /// On the primary: makes the node called `successor` the primary, and waits until this node follows it.
    /// The successor must be under [`run`](Self::run), not `follow`.
    ///
    /// Once the successor has caught up, this node pauses new commits and confirms all those already
    /// appended. Commits that arrive during the pause fail as
    /// [not appended](crate::Unconfirmed::NotAppended), so no commit is left in doubt.
    ///
    /// # Errors
    ///
    /// If this node is not the primary, or the successor does not catch up within the timeout, may not
    /// lead, or cannot take over. Unless a failover has deposed this node, commits then resume here, at
    /// most two failover timeouts after they paused.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, commits go on here, but a successor that is already raising the term may
    /// still take over.
    pub async fn hand_over(&self, successor: &str) -> Result<(), Error> {
        Pending::begin(self.shared(), Ask::HandOver(successor.to_owned())).finish().await
    }

    /// Returns a position that covers every commit which any node had acknowledged before this call. Apply
    /// the log up to there, and a read is linearizable. By the time this returns, this node's log is
    /// [confirmed](Self::confirmed_beyond) that far. On a replica, use [`read`](super::Replica::read)
    /// instead.
    ///
    /// This is Raft's ReadIndex. It works on the primary and on standbys, and waits through a failover. It
    /// writes nothing and trusts no clock: the primary checks that it still leads with one round trip to
    /// the policy's standbys. Concurrent reads share that round trip. A commit that was acknowledged at
    /// [`Level::Write`](crate::Level::Write) is covered only once it has been flushed.
    ///
    /// # Errors
    ///
    /// [`Error::ReadTimedOut`] after the [timeout](Config::timeout). Also if the node has stopped, or the
    /// cluster is still being upgraded.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn read_barrier(&self) -> Result<Lsn, Error> {
        self.shared().ask(Command::Read).await?
    }

    /// The cluster as this node sees it: who leads, each node's lag, why commits wait, and how many more
    /// nodes may be lost. The call waits for no peer and no disk.
    ///
    /// # Errors
    ///
    /// If the node has stopped.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn status(&self) -> Result<ClusterStatus, Error> {
        self.shared().ask(Command::Status).await
    }

    /// Serves a connection that another node has made, for as long as it lasts. Spawn one such future per
    /// connection. It does not keep the node alive.
    ///
    /// Whoever connects can read the log, vote under any name and depose the primary. So pass only
    /// connections that come from the cluster's own nodes, and if you know which node is calling, use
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

    /// Like [`serve`](Self::serve), for a connection that is known to come from the node called `peer`, for
    /// example by its certificate. The caller cannot vote, fence or fetch under any other name.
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

    /// Waits until this node's log is known to be confirmed beyond `lsn`, and returns the confirmed
    /// position. No failover can remove a record that ends at or before that position, so such records may
    /// be applied.
    ///
    /// It works alike on a standby and on the primary. On a standby the position can be inside a record
    /// that has not fully arrived. So pass the returned position to the next call: the applied position
    /// could make it return at once, in a busy loop. Under an empty policy, all that the primary has synced
    /// counts as confirmed, since a failover then requires the primary's log.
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

    /// Reads the part of `range` that is in the log, to find and repair any [`Damage`] there. Call it when
    /// a read of your own has met damage, or periodically with `Lsn::ZERO..Lsn::MAX` to check the whole
    /// log.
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
    /// [`Level::Apply`](crate::Level::Apply). The node refuses to truncate its log below `lsn`, so never
    /// apply beyond what [`confirmed_beyond`](Self::confirmed_beyond) has returned.
    ///
    /// # Errors
    ///
    /// If the node has stopped, or belongs to a [replica](super::Replica), which tracks the applied
    /// position itself.
    ///
    /// # Cancel safety
    ///
    /// It never waits.
    pub async fn applied(&self, lsn: Lsn) -> Result<(), Error> {
        if self.shared().has_machine {
            return Err(Error::Config(
                "do not call `applied` on a replica, which tracks that itself",
            ));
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
    /// [`Error::Stopped`]. Its log may then be opened again, though a [`FileLog`] keeps its directory
    /// locked until the last clone of this node is dropped.
    ///
    /// To make reopening safe, the node waits without limit for an append, truncation, trim or mend that is
    /// under way. It waits for any other call to the log for a tenth of the [timeout](Config::timeout).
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
    /// Like [`FileLog::records`], once all of `range` is [confirmed](Self::confirmed_beyond). If the range
    /// is damaged, the call waits until it has been repaired from a peer.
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
        &self.handle.shared
    }

    /// For a task that must end before the node has stopped. `None` if the node has stopped already.
    #[cfg(feature = "transport")]
    pub(super) fn running(&self) -> Option<Arc<super::shared::Running>> {
        self.handle.running.upgrade()
    }

    /// The handle for commits, while this node is the primary.
    pub fn leader(&self) -> Option<Leader> {
        self.shared().view(|view| view.leader.clone()).filter(|leader| !leader.rep().is_closed())
    }

    /// The name, in ASCII lower case, of the node that leads or is taking over, if this node has heard from
    /// it within the failover timeout. It may be this node's own name. Redirect clients there.
    pub fn primary(&self) -> Option<String> {
        self.shared().view(|view| view.primary.clone())
    }

    /// Waits until this node is the primary.
    ///
    /// # Errors
    ///
    /// If the node has stopped.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn elected(&self) -> Result<Leader, Error> {
        let leading = |view: &View| view.leader.clone().filter(|leader| !leader.rep().is_closed());
        self.shared().wait_unless_stopped(leading).await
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
