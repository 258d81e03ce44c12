//! Messages over a byte stream, and a timer that is cheap to move.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::time::Sleep;

use super::Error;
use crate::failover::FormatError;
use crate::protocol::{Message, frame_length};
use crate::sender::Output;

const FIRST_INPUT_BYTES: usize = 16 * 1024;
/// The input buffer grows beyond this only for a frame that needs it.
const USUAL_INPUT_BYTES: usize = 256 * 1024;

trait Stream: AsyncRead + AsyncWrite + Send {}

impl<S: AsyncRead + AsyncWrite + Send> Stream for S {}

pub(super) struct Connection {
    stream: Pin<Box<dyn Stream>>,
    /// The bytes in `decoded..filled` have arrived, and are still to be decoded.
    input: Vec<u8>,
    decoded: usize,
    filled: usize,
    /// Empty once all of it has been written and flushed.
    output: Vec<u8>,
    written: usize,
}

impl Connection {
    pub(super) fn new(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        let (stream, input) = (Box::pin(stream), vec![0; FIRST_INPUT_BYTES]);
        Self { stream, input, decoded: 0, filled: 0, output: Vec::new(), written: 0 }
    }

    pub(super) fn queue(&mut self, message: &Message<'_>) -> Result<(), FormatError> {
        message.encode(&mut self.output)
    }

    pub(super) fn output(&self) -> Output {
        if self.output.is_empty() { Output::Ready } else { Output::Blocked }
    }

    /// The next message, if all of it has arrived.
    pub(super) fn next_message(&mut self) -> Result<Option<Message<'_>>, FormatError> {
        let decoded = Message::decode(&self.input[self.decoded..self.filled])?;
        Ok(decoded.map(|(message, length)| {
            self.decoded += length;
            message
        }))
    }

    /// Writes and reads. It is ready once the output has drained, or input has arrived. The caller
    /// must have taken every whole message.
    pub(super) fn poll_exchange(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let has_drained = self.output() == Output::Blocked && self.poll_flush(cx)?.is_ready();
        let has_read = self.poll_fill(cx)?.is_ready();
        if has_drained || has_read { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    pub(super) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.output.is_empty() {
            return Poll::Ready(Ok(()));
        }
        while self.written < self.output.len() {
            match ready!(self.stream.as_mut().poll_write(cx, &self.output[self.written..]))? {
                0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                bytes => self.written += bytes,
            }
        }
        ready!(self.stream.as_mut().poll_flush(cx))?;
        self.output.clear();
        self.written = 0;
        Poll::Ready(Ok(()))
    }

    pub(super) fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.make_room();
        let mut room = ReadBuf::new(&mut self.input[self.filled..]);
        ready!(self.stream.as_mut().poll_read(cx, &mut room))?;
        self.filled += room.filled().len();
        if room.filled().is_empty() {
            return Poll::Ready(Err(io::Error::new(
                ErrorKind::UnexpectedEof,
                "the peer closed it",
            )));
        }
        Poll::Ready(Ok(()))
    }

    /// Makes room for more input. The buffer grows with the bytes that really arrive, and not with
    /// the length that a frame claims.
    fn make_room(&mut self) {
        let was_full = self.filled == self.input.len();
        if self.decoded > 0 {
            self.input.copy_within(self.decoded..self.filled, 0);
            (self.decoded, self.filled) = (0, self.filled - self.decoded);
        }
        if was_full && (self.filled == self.input.len() || self.input.len() < USUAL_INPUT_BYTES) {
            self.input.resize(2 * self.input.len(), 0);
        }
    }

    /// Queues `message`, and writes as much as can be written without waiting.
    pub(super) async fn start_sending(&mut self, message: &Message<'_>) -> Result<(), Error> {
        self.queue(message)?;
        let _ = poll_fn(|cx| Poll::Ready(self.poll_flush(cx))).await?;
        Ok(())
    }

    pub(super) async fn send(&mut self, message: &Message<'_>) -> Result<(), Error> {
        self.queue(message)?;
        Ok(poll_fn(|cx| self.poll_flush(cx)).await?)
    }

    pub(super) async fn send_last(mut self, message: &Message<'_>) -> Result<(), Error> {
        self.send(message).await?;
        // The peer may have had its answer and gone already.
        let _ = self.stream.shutdown().await;
        Ok(())
    }

    pub(super) async fn receive(&mut self) -> Result<Message<'_>, Error> {
        loop {
            let arrived = &self.input[self.decoded..self.filled];
            if frame_length(arrived)?.is_some_and(|length| length <= arrived.len()) {
                return Ok(self.next_message()?.expect("a whole frame has arrived"));
            }
            poll_fn(|cx| self.poll_fill(cx)).await?;
        }
    }
}

/// A timer for a deadline that moves with every message. It resets tokio's timer only when that
/// fires, or the deadline comes nearer.
pub(super) struct Timer(Pin<Box<Sleep>>);

impl Timer {
    pub(super) fn new() -> Self {
        Self(Box::pin(tokio::time::sleep_until(tokio::time::Instant::now())))
    }

    pub(super) fn poll_until(
        &mut self,
        deadline: Option<Instant>,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let Some(deadline) = deadline.map(tokio::time::Instant::from_std) else {
            return Poll::Pending;
        };
        if deadline < self.0.deadline() {
            self.0.as_mut().reset(deadline);
        }
        ready!(self.0.as_mut().poll(cx));
        if self.0.deadline() == deadline {
            return Poll::Ready(());
        }
        self.0.as_mut().reset(deadline);
        self.0.as_mut().poll(cx)
    }
}
