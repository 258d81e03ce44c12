//! Messages with a length in front, on loopback TCP. Unlike ours, they have no checksum.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};

pub struct Wire {
    stream: TcpStream,
    input: BytesMut,
    output: Vec<u8>,
    written: usize,
}

pub fn without_delay(stream: TcpStream) -> TcpStream {
    stream.set_nodelay(true).unwrap();
    stream
}

pub async fn listen() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").await.unwrap()
}

impl Wire {
    pub async fn pair() -> [Self; 2] {
        let listener = listen().await;
        let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let streams = [near, listener.accept().await.unwrap().0].map(without_delay);
        streams.map(|stream| Self {
            stream,
            input: BytesMut::new(),
            output: Vec::new(),
            written: 0,
        })
    }

    /// All that is queued goes out in one write.
    pub fn queue(&mut self, encode: impl FnOnce(&mut Vec<u8>)) {
        let start = self.output.len() + 4;
        self.output.extend([0; 4]);
        encode(&mut self.output);
        let length = (self.output.len() - start) as u32;
        self.output[start - 4..start].copy_from_slice(&length.to_be_bytes());
    }

    /// Writes what the socket takes, and has the task woken if there is more.
    pub fn flush(&mut self, cx: &mut Context<'_>) {
        while self.written < self.output.len() {
            let Poll::Ready(Ok(bytes)) =
                Pin::new(&mut self.stream).poll_write(cx, &self.output[self.written..])
            else {
                return;
            };
            self.written += bytes;
        }
        self.output.clear();
        self.written = 0;
    }

    /// Is ready with `None` once the connection has ended.
    pub fn poll_message(&mut self, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        loop {
            let needed = self
                .input
                .first_chunk()
                .map_or(usize::MAX, |&length| 4 + u32::from_be_bytes(length) as usize);
            if self.input.len() >= needed {
                let mut message = self.input.split_to(needed).freeze();
                message.advance(4);
                return Poll::Ready(Some(message));
            }
            if self.input.capacity() - self.input.len() < 16 << 10 {
                self.input.reserve(if needed == usize::MAX { 0 } else { needed }.max(256 << 10));
            }
            if !matches!(
                ready!(std::pin::pin!(self.stream.read_buf(&mut self.input)).poll(cx)),
                Ok(1..)
            ) {
                return Poll::Ready(None);
            }
        }
    }
}
