//! Replication with no library, and with no frames, checksums, terms or timeouts either. The primary
//! sends raw bytes, and each standby answers with the length of its log.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{Notify, oneshot};

use crate::{Cluster, listen, without_delay};
use support::memory::MemoryLog;

const MOST_BYTES: usize = 128 * 1024;

#[derive(Clone, Default)]
pub struct Bare(Arc<Primary>);

#[derive(Default)]
struct Primary {
    state: Mutex<State>,
    has_wal: [Notify; 3],
}

#[derive(Default)]
struct State {
    log: Vec<u8>,
    flushed: [u64; 3],
    waiters: VecDeque<(u64, oneshot::Sender<()>)>,
}

impl Cluster for Bare {
    async fn start() -> (Self, [MemoryLog; 3]) {
        let (primary, logs, listener) =
            (Self::default(), <[MemoryLog; 3]>::default(), listen().await);
        for (index, log) in logs.iter().enumerate() {
            let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
            tokio::spawn(standby(without_delay(stream), log.clone()));
            let (replies, wal) = without_delay(listener.accept().await.unwrap().0).into_split();
            tokio::spawn(primary.clone().send(index, wal));
            tokio::spawn(primary.clone().release(index, replies));
        }
        (primary, logs)
    }

    async fn commit(&self, record: &[u8]) {
        let (release, released) = oneshot::channel();
        {
            let mut state = self.0.state.lock();
            state.log.extend_from_slice(record);
            let end = state.log.len() as u64;
            state.waiters.push_back((end, release));
        }
        self.0.has_wal.iter().for_each(Notify::notify_one);
        released.await.unwrap();
    }
}

impl Bare {
    async fn send(self, index: usize, mut stream: OwnedWriteHalf) -> std::io::Result<()> {
        let (mut sent, mut buffer) = (0, Vec::new());
        loop {
            buffer.clear();
            {
                let unsent = &self.0.state.lock().log[sent..];
                buffer.extend_from_slice(&unsent[..unsent.len().min(MOST_BYTES)]);
            }
            if buffer.is_empty() {
                self.0.has_wal[index].notified().await;
                // Let the other committers that are ready add their records first. Without this,
                // 256 of them get a fraction of the commits.
                go_to_back_of_run_queue().await;
            } else {
                stream.write_all(&buffer).await?;
                sent += buffer.len();
            }
        }
    }

    async fn release(self, index: usize, stream: OwnedReadHalf) -> std::io::Result<()> {
        let (mut replies, mut due) = (tokio::io::BufReader::new(stream), Vec::new());
        loop {
            let flushed = replies.read_u64().await?;
            {
                let mut state = self.0.state.lock();
                state.flushed[index] = flushed;
                let mut ranked = state.flushed;
                ranked.sort_unstable();
                let count = state.waiters.partition_point(|&(end, _)| end <= ranked[1]);
                due.extend(state.waiters.drain(..count));
            }
            due.drain(..).for_each(|(_, release)| release.send(()).unwrap_or(()));
        }
    }
}

async fn standby(mut stream: TcpStream, log: MemoryLog) -> std::io::Result<()> {
    let mut buffer = vec![0; 2 * MOST_BYTES];
    while let bytes @ 1.. = stream.read(&mut buffer).await? {
        let end = {
            let mut log = log.bytes();
            log.extend_from_slice(&buffer[..bytes]);
            log.len()
        };
        stream.write_u64(end as u64).await?;
    }
    Ok(())
}

/// The loop is faster with this than with `yield_now`, which waits for a system call.
async fn go_to_back_of_run_queue() {
    let mut polls = 0;
    let requeue = |cx: &mut std::task::Context<'_>| {
        polls += 1;
        if polls == 1 {
            cx.waker().wake_by_ref();
        }
        if polls == 1 { Poll::Pending } else { Poll::Ready(()) }
    };
    std::future::poll_fn(requeue).await;
}
