//! Answers a connection from another node: a standby's, a failover's, or a new primary's.
//!
//! The first message says which it is. A fence is passed to the writer task, and answered once the
//! promise is durable. The other two are streams, which read the log directly. Each reads the next
//! message's worth only when the last has been written, so a slow peer costs a bounded amount of
//! memory.
//!
//! A stream is tied to the generation of the log in which it was accepted. Once that has ended, its
//! next read fails.

use std::future::poll_fn;
use std::ops::Range;
use std::task::Poll;

use tokio::io::{AsyncRead, AsyncWrite};

use super::connection::{Connection, Timer};
use super::log::LogGeneration;
use super::writer::Command;
use super::{Error, Log, Node, now, within};
use crate::failover::Store;
use crate::lsn::Lsn;
use crate::primary::Unwelcome;
use crate::protocol::{Hello, Message, Welcome};
use crate::receiver;
use crate::sender::{Disconnect, Output, Sender, SenderMessage, Step, Timestamp};

/// No receiver looks at the clock in a message, so it is not read for one.
const NO_TIME: Timestamp = Timestamp::from_micros(0);

/// What to do next for a request that was accepted.
enum Accepted {
    Answer(Message<'static>),
    Stream(Box<Sender>, Welcome, LogGeneration),
    HandOn(Welcome, LogGeneration),
}

impl<L: Log, S: Store + 'static> Node<L, S> {
    /// Serves a connection that another node has made, for as long as it lasts. Spawn this for
    /// each.
    ///
    /// Whoever connects can read the log, vote and depose the primary, so pass only connections
    /// that you know to come from the cluster's own nodes. On TCP, turn off Nagle's algorithm.
    ///
    /// # Errors
    ///
    /// If the request is refused, or the connection breaks. Neither harms the node.
    pub fn serve<C>(
        &self,
        stream: C,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<C, L, S>
    where
        C: AsyncRead + AsyncWrite + Send + 'static,
    {
        let node = self.clone();
        async move { node.converse(Connection::new(stream)).await }
    }

    async fn converse(&self, mut connection: Connection) -> Result<(), Error> {
        let timeout = self.shared.config.timeout;
        let request = within(timeout, connection.receive()).await?;
        match self.accept(request).await {
            Ok(Accepted::Answer(answer)) => within(timeout, connection.send_last(&answer)).await,
            Ok(Accepted::Stream(sender, welcome, generation)) => {
                connection.queue(&Message::Welcome(welcome))?;
                self.stream(connection, *sender, WalReader::new(generation)).await
            }
            Ok(Accepted::HandOn(welcome, generation)) => {
                self.hand_on(connection, welcome, WalReader::new(generation)).await
            }
            Err(error) => {
                let refusal = Message::Refused(error.to_string());
                let _ = within(timeout, connection.send_last(&refusal)).await;
                Err(error)
            }
        }
    }

    async fn accept(&self, request: Message<'_>) -> Result<Accepted, Error> {
        match request {
            Message::Hello(hello) => self.welcome(&hello).await,
            Message::Fence(fence) => {
                let report = self.ask(|answer| Command::Fence(fence, answer)).await??;
                Ok(Accepted::Answer(Message::Report(report)))
            }
            Message::Fetch(hello) => {
                let (welcome, generation) =
                    self.ask(|answer| Command::HandOn(hello, answer)).await??;
                Ok(Accepted::HandOn(welcome, generation))
            }
            _ => Err(receiver::Disconnect::Unexpected.into()),
        }
    }

    async fn welcome(&self, hello: &Hello) -> Result<Accepted, Error> {
        // Read the generation before checking that we lead. If we still do, the truncation that
        // follows this term is yet to come, and will end this generation.
        let generation = self.shared.log.generation().await;
        let leader = self.leader().ok_or(Error::NotPrimary)?;
        match leader.office().welcome(hello, self.shared.config.for_sender(), now()) {
            Ok((sender, welcome)) => Ok(Accepted::Stream(Box::new(sender), welcome, generation)),
            Err(why) => {
                if let Unwelcome::Sender(Disconnect::Deposed(term)) = why {
                    self.tell(Command::Promise(term)).await?;
                }
                Err(why.into())
            }
        }
    }

    async fn stream(
        &self,
        mut connection: Connection,
        mut sender: Sender,
        mut reader: WalReader,
    ) -> Result<(), Error> {
        let (mut timer, mut told) = (Timer::new(), Lsn::ZERO);
        loop {
            match next_step(&mut sender, &mut connection, &mut timer, &mut told).await? {
                Step::Send(unsent) => match reader.next(self, unsent).await {
                    Ok((message, end)) => {
                        connection.queue(&message)?;
                        sender.sent(end);
                    }
                    // The standby should hear why, if it needs WAL that is no longer kept.
                    Err(error) => {
                        let refusal = Message::Refused(error.to_string());
                        drop(sender);
                        let _ = within(self.shared.config.timeout, connection.send_last(&refusal))
                            .await;
                        return Err(error);
                    }
                },
                Step::Keepalive { position, reply_requested } => {
                    connection.queue(&Message::Sender(SenderMessage::Keepalive {
                        position,
                        time: NO_TIME,
                        reply_requested,
                    }))?;
                }
                Step::Disconnect(Disconnect::Stopped) | Step::EndOfStream => return Ok(()),
                Step::Disconnect(why) => return Err(why.into()),
                Step::Sleep(_) => {}
            }
        }
    }

    async fn hand_on(
        &self,
        mut connection: Connection,
        welcome: Welcome,
        mut reader: WalReader,
    ) -> Result<(), Error> {
        let (timeout, mut unsent) =
            (self.shared.config.timeout, welcome.start()..welcome.wal_end());
        within(timeout, connection.send(&Message::Welcome(welcome))).await?;
        // Wait for the peer's reply, which says that it has truncated. With nothing to fetch, it
        // just closes.
        if !unsent.is_empty()
            && !matches!(within(timeout, connection.receive()).await?, Message::Standby(_))
        {
            return Err(receiver::Disconnect::Unexpected.into());
        }
        while !unsent.is_empty() {
            let (message, end) = reader.next(self, unsent.clone()).await?;
            within(timeout, connection.send(&message)).await?;
            unsent.start = end;
        }
        // If we closed first, the network might discard what is still on its way.
        let _ = within(timeout, connection.receive()).await;
        Ok(())
    }
}

/// Exchanges messages until the sender has something other than a sleep for us. `told` is how far
/// the standby knows the log to be confirmed.
fn next_step(
    sender: &mut Sender,
    connection: &mut Connection,
    timer: &mut Timer,
    told: &mut Lsn,
) -> impl Future<Output = Result<Step, Error>> {
    poll_fn(|cx| {
        loop {
            let _ = connection.poll_flush(cx)?;
            let now = now();
            // Tokio's budget ends this loop even if the standby never pauses.
            loop {
                while let Some(message) = connection.next_message()? {
                    let Message::Standby(message) = message else {
                        return Poll::Ready(Err(receiver::Disconnect::Unexpected.into()));
                    };
                    sender.receive(message, now)?;
                }
                if connection.poll_fill(cx)?.is_pending() {
                    break;
                }
            }
            let step = sender.poll(now, connection.output(), cx.waker());
            // Under an empty policy, all that we have published is safe: we sync first, so no
            // failover goes on without us. The sender wakes us when the policy is emptied.
            let safe = sender.handle().rep().wal_end_without_policy().unwrap_or(sender.confirmed());
            let has_news = *told < safe && connection.output() == Output::Ready;
            if has_news {
                *told = safe;
                connection.queue(&Message::Confirmed(safe))?;
            }
            match step {
                Step::Sleep(deadline)
                    if !has_news && timer.poll_until(deadline, cx).is_pending() =>
                {
                    return Poll::Pending;
                }
                Step::Sleep(_) => {}
                step => return Poll::Ready(Ok(step)),
            }
        }
    })
}

/// Turns one generation of the log into messages.
struct WalReader {
    generation: LogGeneration,
    buffer: Vec<u8>,
}

impl WalReader {
    fn new(generation: LogGeneration) -> Self {
        Self { generation, buffer: Vec::new() }
    }

    /// As much of the start of `unsent` as goes in one message, and where that ends.
    async fn next<L: Log, S>(
        &mut self,
        node: &Node<L, S>,
        unsent: Range<Lsn>,
    ) -> Result<(Message<'_>, Lsn), Error> {
        let Range { start, end: wal_end } = unsent;
        let bytes = (wal_end.get() - start.get()).min(node.shared.config.send_bytes as u64);
        self.buffer.resize(bytes as usize, 0);
        node.shared.log.read(self.generation, start, &mut self.buffer).await?;
        let wal = SenderMessage::Wal { start, wal_end, time: NO_TIME, data: &self.buffer };
        Ok((Message::Sender(wal), Lsn::new(start.get() + bytes)))
    }
}
