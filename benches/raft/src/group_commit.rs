//! What a host of a Raft crate adds to be fast: all the records that are queued become one entry.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::oneshot;

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// How many entries may be on their way at once.
    pub depth: usize,
    /// Whether to let other tasks run first, for as long as that brings more records.
    gathers: bool,
}

impl Tuning {
    pub const ALL: [Self; 6] = [
        Self { depth: 1, gathers: true },
        Self { depth: 2, gathers: true },
        Self { depth: 8, gathers: true },
        Self { depth: 1, gathers: false },
        Self { depth: 2, gathers: false },
        Self { depth: 8, gathers: false },
    ];
}

#[derive(Default)]
pub struct Batch {
    pub bytes: Vec<u8>,
    pub clients: Vec<oneshot::Sender<()>>,
}

pub fn release(clients: Vec<oneshot::Sender<()>>) {
    clients.into_iter().for_each(|client| _ = client.send(()));
}

pub struct GroupCommit {
    pub tuning: Tuning,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    batch: Batch,
    proposer: Option<Waker>,
    /// How many records there were when the proposer last looked.
    seen: usize,
}

impl GroupCommit {
    pub fn new(tuning: Tuning) -> Self {
        Self { tuning, state: Mutex::default() }
    }

    pub async fn commit(&self, record: &[u8]) {
        let (client, released) = oneshot::channel();
        let proposer = {
            let mut state = self.state.lock();
            state.batch.bytes.extend((record.len() as u32).to_be_bytes());
            state.batch.bytes.extend_from_slice(record);
            state.batch.clients.push(client);
            state.proposer.take()
        };
        proposer.into_iter().for_each(Waker::wake);
        released.await.unwrap();
    }

    /// Has `perform` do each batch. That gives `false` only as the runtime shuts down.
    pub async fn serve<F: Future<Output = bool>>(self: Arc<Self>, perform: impl Fn(Vec<u8>) -> F) {
        let mut begun = FuturesOrdered::new();
        poll_fn(move |cx| {
            loop {
                while let Poll::Ready(Some(clients)) = begun.poll_next_unpin(cx) {
                    release(clients);
                }
                if begun.len() == self.tuning.depth {
                    return Poll::Pending;
                }
                let Batch { bytes, clients } = ready!(self.poll_batch(cx));
                begun.push_back(perform(bytes).map(|done| if done { clients } else { Vec::new() }));
            }
        })
        .await
    }

    pub fn poll_batch(&self, cx: &mut Context<'_>) -> Poll<Batch> {
        let mut state = self.state.lock();
        let (bytes, records) = (state.batch.bytes.len(), state.batch.clients.len());
        if records == 0 {
            state.proposer = Some(cx.waker().clone());
        } else if self.tuning.gathers && std::mem::replace(&mut state.seen, records) != records {
            cx.waker().wake_by_ref();
        } else {
            state.seen = 0;
            let next =
                Batch { bytes: Vec::with_capacity(bytes), clients: Vec::with_capacity(records) };
            return Poll::Ready(std::mem::replace(&mut state.batch, next));
        }
        Poll::Pending
    }
}
