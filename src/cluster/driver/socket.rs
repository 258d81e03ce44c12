//! One of the host's streams, with the read and the write that the engine has asked for.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

use crate::cluster::shared_bytes::SharedBytes;

pub(super) trait Stream: AsyncRead + AsyncWrite + Send {}

impl<S: AsyncRead + AsyncWrite + Send> Stream for S {}

pub(super) struct Socket {
    stream: Pin<Box<dyn Stream>>,
    pub(super) wants_input: bool,
    /// `None` once all of it has been written and flushed.
    pub(super) output: Option<SharedBytes>,
    written: usize,
}

impl Socket {
    pub(super) fn new(stream: impl Stream + 'static) -> Self {
        Self::boxed(Box::pin(stream))
    }

    pub(super) fn boxed(stream: Pin<Box<dyn Stream>>) -> Self {
        Self { stream, wants_input: false, output: None, written: 0 }
    }

    /// Is ready when a write has ended. Without one, it is pending.
    pub(super) fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some(output) = &self.output else { return Poll::Pending };
        let outcome = ready!(contain_panic(|| {
            while self.written < output.len() {
                match ready!(self.stream.as_mut().poll_write(cx, &output[self.written..]))? {
                    0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                    bytes => self.written += bytes,
                }
            }
            self.stream.as_mut().poll_flush(cx)
        }));
        (self.output, self.written) = (None, 0);
        Poll::Ready(outcome)
    }

    /// Is ready with how much of `buffer` a read has filled. If none is wanted, it is pending.
    pub(super) fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        if !self.wants_input {
            return Poll::Pending;
        }
        let mut buffer = ReadBuf::new(buffer);
        let outcome = ready!(contain_panic(|| self.stream.as_mut().poll_read(cx, &mut buffer)));
        self.wants_input = false;
        Poll::Ready(outcome.map(|()| buffer.filled().len()))
    }

    /// Writes `last` and closes the stream, giving up after `patience`.
    pub(super) async fn close_with(mut self, last: SharedBytes, patience: Duration) {
        self.output.get_or_insert_default().extend_with(|output| output.extend_from_slice(&last));
        let close = async {
            poll_fn(|cx| self.poll_write(cx)).await?;
            self.stream.shutdown().await?;
            // Closing with input unread would reset the connection, and the peer might never read
            // what we wrote.
            tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await
        };
        let _ = tokio::time::timeout(patience, close).await;
    }
}

/// Makes a panic of the host's code count as an error of whatever it was doing.
pub(super) fn contain_panic<T>(poll: impl FnOnce() -> Poll<io::Result<T>>) -> Poll<io::Result<T>> {
    catch_unwind(AssertUnwindSafe(poll))
        .unwrap_or_else(|_| Poll::Ready(Err(io::Error::other("the host's code panicked"))))
}
