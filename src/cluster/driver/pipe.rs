//! Converts a base between a byte stream, for the state machine, and chunks, for the node.
//!
//! Tokio's own pipes would copy each byte twice more, and wake their reader for each small write.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::mpsc;

/// The chunk that is being filled. The writer waits while it is full, and the drain while it is not.
struct Filling {
    chunk: Vec<u8>,
    chunk_bytes: usize,
    /// By either end.
    is_closed: bool,
    waiting: Option<Waker>,
}

/// One end of a pipe from the state machine. Dropping either end closes the pipe.
pub(super) struct End(Arc<Mutex<Filling>>);

/// The end for the machine to write to, and the one to [drain](End::poll_chunk).
pub(super) fn from_machine(chunk_bytes: usize) -> (End, End) {
    let filling = Filling { chunk: Vec::new(), chunk_bytes, is_closed: false, waiting: None };
    let filling = Arc::new(Mutex::new(filling));
    (End(Arc::clone(&filling)), End(filling))
}

impl End {
    /// The next whole chunk, or the last. An empty one is the end.
    pub(super) fn poll_chunk(&self, cx: &mut Context<'_>) -> Poll<Vec<u8>> {
        let mut filling = self.0.lock();
        if filling.chunk.len() < filling.chunk_bytes && !filling.is_closed {
            filling.waiting = Some(cx.waker().clone());
            return Poll::Pending;
        }
        let (chunk, writer) = (std::mem::take(&mut filling.chunk), filling.waiting.take());
        drop(filling);
        writer.into_iter().for_each(Waker::wake);
        Poll::Ready(chunk)
    }

    fn close(&self) {
        let mut filling = self.0.lock();
        filling.is_closed = true;
        let other = filling.waiting.take();
        drop(filling);
        other.into_iter().for_each(Waker::wake);
    }
}

impl AsyncWrite for End {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let mut filling = self.0.lock();
        let room = filling.chunk_bytes - filling.chunk.len();
        if filling.is_closed {
            return Poll::Ready(Err(ErrorKind::BrokenPipe.into()));
        } else if room == 0 {
            filling.waiting = Some(cx.waker().clone());
            return Poll::Pending;
        }
        filling.chunk.reserve_exact(room);
        filling.chunk.extend_from_slice(&bytes[..bytes.len().min(room)]);
        let drain = filling.waiting.take_if(|_| bytes.len() >= room);
        drop(filling);
        drain.into_iter().for_each(Waker::wake);
        Poll::Ready(Ok(bytes.len().min(room)))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.close();
        Poll::Ready(Ok(()))
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.close();
    }
}

/// What the state machine reads. An empty chunk is the end, and a channel that closes without one
/// is an error.
pub(super) struct ToMachine {
    chunks: mpsc::Receiver<Vec<u8>>,
    chunk: io::Cursor<Vec<u8>>,
    has_ended: bool,
}

pub(super) fn to_machine() -> (mpsc::Sender<Vec<u8>>, ToMachine) {
    let (sender, chunks) = mpsc::channel(2);
    (sender, ToMachine { chunks, chunk: io::Cursor::default(), has_ended: false })
}

impl AsyncBufRead for ToMachine {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let this = self.get_mut();
        if this.chunk.position() >= this.chunk.get_ref().len() as u64 && !this.has_ended {
            let chunk = ready!(this.chunks.poll_recv(cx)).ok_or(ErrorKind::BrokenPipe)?;
            (this.has_ended, this.chunk) = (chunk.is_empty(), io::Cursor::new(chunk));
        }
        Pin::new(&mut this.chunk).poll_fill_buf(cx)
    }

    fn consume(self: Pin<&mut Self>, bytes: usize) {
        Pin::new(&mut self.get_mut().chunk).consume(bytes);
    }
}

impl AsyncRead for ToMachine {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_fill_buf(cx))?;
        Pin::new(&mut self.chunk).poll_read(cx, buffer)
    }
}
