//! openraft with appends that return before their sync, one pipelined stream for each follower, and no
//! snapshots. Only the votes of the first election do not go over TCP.

use std::collections::{BTreeSet, VecDeque};
use std::fmt;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use openraft::alias::{EntryOf, LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf, VoteOf};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError};
use openraft::network::{RPCOption, RaftNetworkFactory, v2::RaftNetworkV2};
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, VoteRequest, VoteResponse,
};
use openraft::storage::{
    EntryResponder, IOFlushed, LogState, RaftLogReader, RaftLogStorage, RaftSnapshotBuilder,
    RaftStateMachine,
};
use openraft::{EntryPayload, SnapshotPolicy};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::disk::{Counted, Disk};
use crate::group_commit::{GroupCommit, Tuning};
use crate::measure::Cluster;
use crate::wire::Wire;

#[derive(Debug, serde::Serialize, serde::Deserialize, Clone)]
pub struct Records(Bytes);

impl fmt::Display for Records {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

openraft::declare_raft_types!(pub Types: D = Records, R = (), Node = ());

pub type Raft = openraft::Raft<Types, Applied>;

pub struct OpenRaft(Arc<GroupCommit>);

impl Cluster for OpenRaft {
    async fn start<D: Disk>(logs: [Counted<D>; 3], tuning: Tuning) -> Self {
        let (leader, queue) = (start(logs).await, Arc::new(GroupCommit::new(tuning)));
        tokio::spawn(Arc::clone(&queue).serve(move |bytes| {
            let leader = leader.clone();
            async move { leader.client_write(Records(bytes.into())).await.is_ok() }
        }));
        Self(queue)
    }

    fn commit(&self, record: &[u8]) -> impl Future<Output = ()> + Send {
        self.0.commit(record)
    }
}

/// Returns the leader.
pub async fn start<D: Disk>(logs: [Counted<D>; 3]) -> Raft {
    let config = openraft::Config {
        heartbeat_interval: 1_000,
        election_timeout_min: 10_000,
        election_timeout_max: 20_000,
        snapshot_policy: SnapshotPolicy::Never,
        broadcast_submitted_on_append: Some(true),
        ..Default::default()
    };
    let (config, network) = (Arc::new(config.validate().unwrap()), Network::default());
    let (applied, mut nodes) = (Arc::<[AtomicU64; 3]>::default(), Vec::new());
    for (node, log) in logs.into_iter().enumerate() {
        let (writes, unwritten) = mpsc::unbounded_channel();
        tokio::spawn(write(log, unwritten));
        let store = Store { kept: Arc::default(), writes, applied: Arc::clone(&applied) };
        let applied = Applied { node, by_node: Arc::clone(&applied) };
        nodes.push(
            Raft::new(node as u64, Arc::clone(&config), network.clone(), store, applied)
                .await
                .unwrap(),
        );
    }
    let leader = network.0.get_or_init(|| nodes)[0].clone();
    leader.initialize(BTreeSet::from([0, 1, 2])).await.unwrap();
    leader.wait(None).applied_index_at_least(Some(1), "the first entries").await.unwrap();
    leader
}

type Write = (Vec<Bytes>, IOFlushed<Types>);

async fn write<D: Disk>(log: Counted<D>, mut unwritten: mpsc::UnboundedReceiver<Write>) {
    let mut writes = Vec::new();
    while unwritten.recv_many(&mut writes, usize::MAX).await > 0 {
        log.clone()
            .persist(writes.iter_mut().flat_map(|(parts, _)| std::mem::take(parts)).collect())
            .await;
        writes.drain(..).for_each(|(_, flushed)| flushed.io_completed(Ok(())));
    }
}

#[derive(Clone)]
struct Store {
    kept: Arc<Mutex<Kept>>,
    writes: mpsc::UnboundedSender<Write>,
    /// The last index that each node has applied. Earlier entries leave memory.
    applied: Arc<[AtomicU64; 3]>,
}

#[derive(Default)]
struct Kept {
    vote: Option<VoteOf<Types>>,
    entries: VecDeque<EntryOf<Types>>,
}

impl RaftLogReader<Types> for Store {
    async fn try_get_log_entries<R: RangeBounds<u64>>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        let (kept, after_start) = (self.kept.lock(), (range.start_bound(), Bound::Unbounded));
        let first =
            kept.entries.partition_point(|entry| !after_start.contains(&entry.log_id.index));
        Ok(kept
            .entries
            .range(first..)
            .take_while(|entry| range.contains(&entry.log_id.index))
            .cloned()
            .collect())
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.kept.lock().vote)
    }
}

impl RaftLogStorage<Types> for Store {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        Ok(LogState {
            last_purged_log_id: None,
            last_log_id: self.kept.lock().entries.back().map(|it| it.log_id),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.kept.lock().vote = Some(*vote);
        Ok(())
    }

    async fn append<I: IntoIterator<Item = EntryOf<Types>>>(
        &mut self,
        entries: I,
        flushed: IOFlushed<Types>,
    ) -> io::Result<()> {
        let (kept, mut parts) = (&mut self.kept.lock().entries, Vec::new());
        for entry in entries {
            if let EntryPayload::Normal(Records(bytes)) = &entry.payload {
                parts.push(bytes.clone());
            }
            kept.push_back(entry);
        }
        let everywhere = self.applied.iter().map(|it| it.load(Ordering::Relaxed)).min().unwrap();
        while kept.pop_front_if(|entry| entry.log_id.index + 16 < everywhere).is_some() {}
        self.writes.send((parts, flushed)).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    async fn truncate_after(&mut self, _: Option<LogIdOf<Types>>) -> io::Result<()> {
        unreachable!("there is only one leader")
    }

    async fn purge(&mut self, _: LogIdOf<Types>) -> io::Result<()> {
        unreachable!("snapshots are off")
    }
}

pub struct Applied {
    node: usize,
    by_node: Arc<[AtomicU64; 3]>,
}

impl RaftStateMachine<Types> for Applied {
    type SnapshotData = ();
    type SnapshotBuilder = Self;

    async fn applied_state(
        &mut self,
    ) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        Ok(Default::default())
    }

    async fn apply<S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin>(
        &mut self,
        mut entries: S,
    ) -> io::Result<()> {
        while let Some((entry, responder)) = entries.next().await.transpose()? {
            self.by_node[self.node].store(entry.log_id.index, Ordering::Relaxed);
            responder.into_iter().for_each(|responder| responder.send(()));
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        unreachable!("snapshots are off")
    }

    async fn install_snapshot(&mut self, _: &SnapshotMetaOf<Types>, (): ()) -> io::Result<()> {
        unreachable!("snapshots are off")
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, ()>>> {
        Ok(None)
    }
}

impl RaftSnapshotBuilder<Types> for Applied {
    type SnapshotData = ();

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, ()>> {
        unreachable!("snapshots are off")
    }
}

#[derive(Clone, Default)]
struct Network(Arc<OnceLock<Vec<Raft>>>);

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, target: u64, (): &()) -> Peer {
        Peer { node: self.0.get().unwrap()[target as usize].clone(), connection: None }
    }
}

/// Each heartbeat is a stream of its own, so the connection is kept from one stream to the next.
struct Peer {
    node: Raft,
    connection: Option<Connection>,
}

struct Connection {
    wire: Wire,
    unanswered: isize,
    /// After a conflict the far end stops.
    has_conflicted: bool,
}

impl Connection {
    fn new(wire: Wire) -> Self {
        Self { wire, unanswered: 0, has_conflicted: false }
    }
}

type Appended = Result<AppendResult<Types>, RPCError<Types>>;

/// Sends what `outgoing` gives, and gives what arrives.
fn exchange<Out: serde::Serialize, In: serde::de::DeserializeOwned>(
    (wire, unanswered): (&mut Wire, &mut isize),
    outgoing: impl Stream<Item = Out> + Unpin,
) -> impl Stream<Item = In> {
    let mut outgoing = outgoing.fuse();
    stream::poll_fn(move |cx| {
        while let Poll::Ready(Some(message)) = outgoing.poll_next_unpin(cx) {
            wire.queue(|out| bincode::serialize_into(out, &message).unwrap());
            *unanswered += 1;
        }
        wire.flush(cx);
        if outgoing.is_done() && *unanswered == 0 {
            return Poll::Ready(None);
        }
        let bytes = std::task::ready!(wire.poll_message(cx));
        *unanswered -= 1;
        Poll::Ready(bytes.map(|bytes| bincode::deserialize(&bytes).unwrap()))
    })
}

async fn follow(node: Raft, mut wire: Wire) {
    let (arrived, mut requests) = mpsc::unbounded_channel();
    let answers = node.stream_append(stream::poll_fn(move |cx| requests.poll_recv(cx)));
    // It fails only as the runtime shuts down.
    let answers = Box::pin(answers.filter_map(async |answer| answer.ok())).map(|answer| {
        answer.map_err(|error| match error {
            AppendError::Conflict { log_id, .. } => log_id,
            AppendError::HigherVote(_) => unreachable!("there is only one leader"),
        })
    });
    exchange((&mut wire, &mut 0), answers)
        .for_each(async |request: AppendEntriesRequest<Types>| _ = arrived.send(request))
        .await;
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = ();

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> Appended {
        self.stream_append(stream::iter([request]), option).await?.next().await.unwrap()
    }

    fn stream_append<'s, S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static>(
        &'s mut self,
        requests: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Result<BoxStream<'s, Appended>, RPCError<Types>>> {
        Box::pin(async {
            let connection = match self.connection.take() {
                Some(idle) if idle.unanswered == 0 && !idle.has_conflicted => idle,
                _ => {
                    let [near, far] = Wire::pair().await;
                    tokio::spawn(follow(self.node.clone(), far));
                    Connection::new(near)
                }
            };
            let Connection { wire, unanswered, has_conflicted } =
                self.connection.insert(connection);
            let answers =
                exchange((wire, unanswered), requests).map(move |answer: Result<_, _>| {
                    *has_conflicted |= answer.is_err();
                    Ok(answer.map_err(|log_id| AppendError::Conflict { log_id, hint: None }))
                });
            Ok(answers.boxed())
        })
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.node.vote(request).await.unwrap())
    }

    async fn full_snapshot(
        &mut self,
        _: VoteOf<Types>,
        _: SnapshotOf<Types, ()>,
        _: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        unreachable!("snapshots are off")
    }
}
