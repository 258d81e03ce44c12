//! A node, as its host sees it.
//!
//! Only the writer task changes the log. Handles send it commands, and share a [`View`] with it
//! under a mutex. To wait for a change of the view, a handle registers with a `Notify` first and
//! looks second, so it misses none.
//!
//! The writer records why it has stopped before it closes its channel. So a command to a stopped
//! node fails with that reason.

use std::fmt;
use std::io;
use std::pin::pin;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Notify, mpsc, oneshot};

use super::connection::Connection;
use super::log::GuardedLog;
use super::writer::{Command, Writer};
use super::{Config, Error, Leader, Log, within};
use crate::failover::{ClusterRecord, NodeState, Store};
use crate::level::Level;
use crate::lsn::Lsn;
use crate::receiver::Receiver;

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
    pub(super) shared: Arc<Shared<L, S>>,
    /// This is not in `shared`, which the writer holds too. The writer stops when the last sender
    /// is gone.
    pub(super) commands: mpsc::Sender<Command>,
}

pub(super) struct Shared<L, S> {
    pub(super) log: GuardedLog<L>,
    pub(super) store: Arc<S>,
    pub(super) config: Config,
    /// Held through a failover. Following meanwhile would break off its fetch.
    pub(super) taking_over: tokio::sync::Mutex<()>,
    view: Mutex<View>,
    view_changed: Notify,
}

/// What the node's other tasks may know without asking the writer.
pub(super) struct View {
    /// The node's state as it was last stored.
    pub(super) state: NodeState,
    pub(super) confirmed: Lsn,
    /// The handle of the last term in which the node took office. That term may have ended.
    pub(super) leader: Option<Leader>,
    /// The primary's name, from the last cluster record that could be read.
    primary: Option<String>,
    pub(super) stopped: Option<Stop>,
}

pub(super) enum Stop {
    ShutDown,
    DiskFailed(Arc<io::Error>),
}

impl Stop {
    fn to_error(&self) -> Error {
        match self {
            Self::ShutDown => Error::Stopped,
            Self::DiskFailed(error) => Error::Disk(Arc::clone(error)),
        }
    }
}

impl<L, S> Shared<L, S> {
    pub(super) fn view<R>(&self, read: impl FnOnce(&View) -> R) -> R {
        read(&self.view.lock())
    }

    pub(super) fn change_view<R>(&self, change: impl FnOnce(&mut View) -> R) -> R {
        let result = change(&mut self.view.lock());
        self.view_changed.notify_waiters();
        result
    }

    async fn wait_for<R>(&self, mut look: impl FnMut(&View) -> Option<R>) -> R {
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

impl View {
    fn leader_in_office(&self) -> Option<Leader> {
        self.leader.as_ref().filter(|leader| !leader.rep().is_closed()).cloned()
    }
}

impl<L: Log, S: Store + 'static> Node<L, S> {
    /// Opens the node called `name`, and spawns the task that writes its log. `store` has the
    /// [cluster record](ClusterRecord::create). Only one `Node` may have a log open at a time.
    ///
    /// A node whose log has no state is [new](NodeState::new), and needs the store at once.
    ///
    /// # Errors
    ///
    /// If an option is out of range, the log cannot be read, or its state is damaged or another
    /// node's. For a new node, also if the record cannot be read.
    pub async fn open(name: &str, log: L, store: S, config: Config) -> Result<Self, Error> {
        config.check()?;
        let disk = |error| Error::Disk(Arc::new(error));
        let stored = log.state().load().await.map_err(disk)?;
        let state = match &stored {
            Some(bytes) => NodeState::decode(bytes)?,
            None => {
                NodeState::new(name, &within(config.timeout, ClusterRecord::load(&store)).await?)?
            }
        };
        if !state.name().eq_ignore_ascii_case(name) {
            return Err(Error::OtherNode(state.name().to_owned()));
        }
        let end = log.end_of_records(Lsn::ZERO).await.map_err(disk)?;
        let receiver = Receiver::new(state.clone(), end, config.for_receiver());
        let view = View { state, confirmed: Lsn::ZERO, leader: None, primary: None, stopped: None };
        let shared = Arc::new(Shared {
            log: GuardedLog::new(log),
            store: Arc::new(store),
            config,
            taking_over: tokio::sync::Mutex::new(()),
            view: Mutex::new(view),
            view_changed: Notify::new(),
        });
        let (commands, inbox) = mpsc::channel(16);
        tokio::spawn(Writer::new(Arc::clone(&shared), receiver, stored, inbox).run());
        let node = Self { shared, commands };
        // From here on the host may read its log, and finds no torn tail.
        node.ask(Command::Ping).await?;
        Ok(node)
    }

    /// Follows the primary that the cluster record names, until that connection ends, and returns
    /// why it did. Call it again, after a short pause, for as long as the node runs.
    ///
    /// While this node is the primary, or is taking over, it waits. While the store is down, it
    /// follows the primary that it last knew. `dial` connects to a node, given its name in ASCII
    /// lower case.
    pub async fn follow<C, F>(&self, dial: impl FnOnce(String) -> F) -> Error
    where
        C: AsyncRead + AsyncWrite + Send + 'static,
        F: Future<Output = io::Result<C>>,
    {
        let follow = async {
            drop(self.shared.taking_over.lock().await);
            if let Some(leader) = self.leader() {
                leader.ended().await;
            }
            let primary = self.primary().await?;
            let why = match within(self.shared.config.timeout, dial(primary.clone())).await {
                Ok(stream) => {
                    self.ask(|ended| Command::Follow(Connection::new(stream), ended)).await?
                }
                Err(error) => error.into(),
            };
            Ok(why.with_peer(&primary))
        };
        tokio::select! {
            biased;
            error = self.stopped() => error,
            ended = follow => ended.unwrap_or_else(|error| error),
        }
    }

    async fn primary(&self) -> Result<String, Error> {
        let primary = match self.load_record().await {
            Ok(record) => {
                let primary = record.primary().map(str::to_ascii_lowercase);
                self.shared.change_view(|view| view.primary.clone_from(&primary));
                primary
            }
            Err(error) => Some(self.shared.view(|view| view.primary.clone()).ok_or(error)?),
        };
        primary
            .filter(|primary| !primary.eq_ignore_ascii_case(self.state().name()))
            .ok_or(Error::NoPrimary)
    }

    /// Loads the record. Refuses one of another cluster, or one that is older than this node's
    /// promise.
    pub(super) async fn load_record(&self) -> Result<ClusterRecord, Error> {
        let state = self.state();
        let record =
            within(self.shared.config.timeout, ClusterRecord::load(&self.shared.store)).await?;
        record.check_source_of(&state.cluster, state.promised)?;
        Ok(record)
    }

    /// The handle for commits, while this node is the primary.
    pub fn leader(&self) -> Option<Leader> {
        self.shared.view(View::leader_in_office)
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
    pub async fn confirmed_beyond(&self, lsn: Lsn) -> Result<Lsn, Error> {
        loop {
            let news = self.shared.wait_for(|view| match &view.stopped {
                Some(stop) => Some(Err(stop.to_error())),
                None => {
                    let leader = view.leader_in_office();
                    (view.confirmed > lsn || leader.is_some())
                        .then_some(Ok((view.confirmed, leader)))
                }
            });
            let (as_standby, leader) = news.await?;
            let Some(leader) = leader.filter(|_| as_standby <= lsn) else { return Ok(as_standby) };
            let mut feed = leader.rep().subscribe(Level::Flush);
            while let Some(horizon) = feed.next().await {
                if horizon.lsn() > lsn {
                    return Ok(horizon.lsn());
                }
            }
        }
    }

    /// Says that the host has applied the log up to `lsn`, for commits that wait at
    /// [`Level::Apply`]. The log is never truncated below it, so never apply beyond what
    /// [`confirmed_beyond`](Self::confirmed_beyond) has returned.
    ///
    /// # Errors
    ///
    /// If the node has stopped.
    pub async fn applied(&self, lsn: Lsn) -> Result<(), Error> {
        self.tell(Command::Applied(lsn)).await
    }

    /// The node's name, promise and history, as they were last stored.
    pub fn state(&self) -> NodeState {
        self.shared.view(|view| view.state.clone())
    }

    /// The host's log, to read what is [confirmed](Self::confirmed_beyond).
    pub fn log(&self) -> &L {
        &self.shared.log.log
    }

    /// Stops the node, and waits until its log is no longer being changed. Commits that are not
    /// confirmed fail.
    pub async fn shut_down(&self) {
        let _ = self.tell(Command::Stop).await;
        self.stopped().await;
    }

    /// Waits until the node has stopped, and says why: [`Error::Disk`] or [`Error::Stopped`].
    pub async fn stopped(&self) -> Error {
        // The writer records why before it lets go of the channel.
        self.commands.closed().await;
        self.shared.view(|view| view.stopped.as_ref().map_or(Error::Stopped, Stop::to_error))
    }

    pub(super) async fn tell(&self, command: Command) -> Result<(), Error> {
        match self.commands.send(command).await {
            Ok(()) => Ok(()),
            Err(_) => Err(self.stopped().await),
        }
    }

    /// Sends a command and waits for its answer. The writer answers every command, unless it stops.
    pub(super) async fn ask<T>(
        &self,
        command: impl FnOnce(oneshot::Sender<T>) -> Command,
    ) -> Result<T, Error> {
        let (answer, answered) = oneshot::channel();
        self.tell(command(answer)).await?;
        match answered.await {
            Ok(answer) => Ok(answer),
            Err(_) => Err(self.stopped().await),
        }
    }
}

impl<L, S> Clone for Node<L, S> {
    fn clone(&self) -> Self {
        Self { shared: Arc::clone(&self.shared), commands: self.commands.clone() }
    }
}

impl<L, S> fmt::Debug for Node<L, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (state, leader) =
            self.shared.view(|view| (view.state.clone(), view.leader_in_office()));
        f.debug_struct("Node")
            .field("state", &state)
            .field("is_leading", &leader.is_some())
            .finish_non_exhaustive()
    }
}
