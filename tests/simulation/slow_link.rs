//! A link with little bandwidth, which turmoil's do not have. Messages then arrive in pieces, and a
//! standby can be far behind what it has been sent.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep};
use turmoil::net::TcpStream;

use crate::world::World;

const BYTES_EACH_MILLISECOND: usize = 48;

pub struct SlowLink {
    stream: TcpStream,
    world: World,
    pause: Pin<Box<Sleep>>,
}

impl SlowLink {
    pub fn new(stream: TcpStream, world: World) -> Self {
        Self { stream, world, pause: Box::pin(tokio::time::sleep(Duration::ZERO)) }
    }
}

impl AsyncRead for SlowLink {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.world.lock().odds.has_slow_links {
            return Pin::new(&mut self.stream).poll_read(cx, buffer);
        }
        ready!(self.pause.as_mut().poll(cx));
        let mut part = ReadBuf::new(
            buffer.initialize_unfilled_to(BYTES_EACH_MILLISECOND.min(buffer.remaining())),
        );
        ready!(Pin::new(&mut self.stream).poll_read(cx, &mut part))?;
        let bytes = part.filled().len();
        buffer.advance(bytes);
        self.pause.as_mut().reset(Instant::now() + Duration::from_millis(1));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for SlowLink {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
