//! Connections that are slow, held up, or silent for good, and dials that are never answered.

use std::collections::VecDeque;
use std::future::pending;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep};

use crate::counts::Event;
use crate::world::{Order, Process, State};

/// A writer waits while this much is on its way.
const WINDOW_BYTES: usize = 8192;
/// On a slow link, messages arrive in pieces, and a standby can be far behind what it was sent.
const SLOW_BYTES_EACH_MILLISECOND: usize = 48;

/// One direction between two machines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Path {
    #[default]
    Open,
    /// What is sent arrives once it is open again.
    Held,
    /// A connection that sends anything falls silent for good.
    Severed,
}

#[derive(Default)]
struct Pipe {
    /// Each with the moment when it arrives. An empty one is the end.
    packets: VecDeque<(Instant, Vec<u8>)>,
    bytes: usize,
    is_silent: bool,
    has_no_reader: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

pub struct Stream {
    process: Process,
    peer: usize,
    incoming: Arc<Mutex<Pipe>>,
    outgoing: Arc<Mutex<Pipe>>,
    timer: Pin<Box<Sleep>>,
    /// When a slow link next gives anything.
    next_read: Instant,
}

fn path(state: &State, from: usize, to: usize) -> Path {
    state.machines[from].to_peers[to].get()
}

pub async fn dial(process: Process, peer: usize) -> io::Result<Stream> {
    let (world, node) = (&process.world, process.node);
    let paths = |state: &State| [path(state, node, peer), path(state, peer, node)];
    let latency = world.lock().pace.most_latency_millis;
    world.sleep_millis(0..=2 * latency).await;
    world.until(|state| !paths(state).contains(&Path::Held)).await;

    let (is_severed, orders, is_answered) = {
        let mut state = process.lock()?;
        (
            paths(&state).contains(&Path::Severed),
            state.machines[peer].orders.clone(),
            state.rng.bool(),
        )
    };
    let Some(orders) = orders.filter(|_| !is_severed) else {
        if is_answered {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        world.count(Event::DialsNeverAnswered);
        // Its caller will wait a whole timeout, whatever becomes of the peer.
        world.lock().machines[node].to_peers[peer].strike();
        return pending().await;
    };
    let (there, back) = (Arc::default(), Arc::default());
    let accepted =
        Stream::new(Process::boot(world, peer), node, Arc::clone(&there), Arc::clone(&back));
    let _ = orders.send(Order::Serve(node, accepted));
    Ok(Stream::new(process, peer, back, there))
}

impl Stream {
    fn new(
        process: Process,
        peer: usize,
        incoming: Arc<Mutex<Pipe>>,
        outgoing: Arc<Mutex<Pipe>>,
    ) -> Self {
        let timer = Box::pin(tokio::time::sleep(Duration::ZERO));
        Self { process, peer, incoming, outgoing, timer, next_read: Instant::now() }
    }

    fn send(&self, state: &mut State, bytes: &[u8]) {
        let mut pipe = self.outgoing.lock().unwrap();
        let latency = Duration::from_millis(state.rng.u64(0..=state.pace.most_latency_millis));
        pipe.is_silent |= path(state, self.process.node, self.peer) == Path::Severed;
        pipe.packets.push_back((Instant::now() + latency, bytes.to_vec()));
        pipe.bytes += bytes.len();
        pipe.reader.take().into_iter().for_each(Waker::wake);
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { process, peer, incoming, timer, next_read, .. } = self.get_mut();
        let (mut state, mut pipe) = (process.lock()?, incoming.lock().unwrap());
        let Some(&(arrival, _)) = pipe.packets.front().filter(|_| !pipe.is_silent) else {
            pipe.reader = Some(cx.waker().clone());
            return Poll::Pending;
        };
        if path(&state, *peer, process.node) != Path::Open {
            return state.wait(cx.waker());
        }
        let due = arrival.max(*next_read);
        if due > Instant::now() {
            if timer.deadline() != due {
                timer.as_mut().reset(due);
            }
            ready!(timer.as_mut().poll(cx));
        }

        let mut most = buffer.remaining();
        if state.odds.has_slow_links {
            (most, *next_read) =
                (SLOW_BYTES_EACH_MILLISECOND, Instant::now() + Duration::from_millis(1));
        }
        let packet = &mut pipe.packets[0].1;
        let bytes = packet.len().min(most);
        buffer.put_slice(packet.drain(..bytes).as_slice());
        if packet.is_empty() && bytes > 0 {
            pipe.packets.pop_front();
        }
        pipe.bytes -= bytes;
        pipe.writer.take().into_iter().for_each(Waker::wake);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let (mut state, mut pipe) = (self.process.lock()?, self.outgoing.lock().unwrap());
        if pipe.has_no_reader
            && !pipe.is_silent
            && path(&state, self.peer, self.process.node) == Path::Open
        {
            return Poll::Ready(Err(ErrorKind::ConnectionReset.into()));
        }
        let bytes = &bytes[..bytes.len().min(WINDOW_BYTES - pipe.bytes)];
        if bytes.is_empty() {
            pipe.writer = Some(cx.waker().clone());
            return Poll::Pending;
        }
        drop(pipe);
        self.send(&mut state, bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.process.lock().map(|mut state| self.send(&mut state, &[])))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let mut state = self.process.world.lock();
        // A machine that has lost power tells its peers nothing.
        if self.process.is_alive(&state) || !state.machines[self.process.node].has_lost_power {
            self.send(&mut state, &[]);
            let mut pipe = self.incoming.lock().unwrap();
            pipe.has_no_reader = true;
            pipe.writer.take().into_iter().for_each(Waker::wake);
        }
    }
}
