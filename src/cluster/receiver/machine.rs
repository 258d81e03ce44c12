//! A node as a standby: its promises, its truncations and its replies, each in its order.
//!
//! Each input changes the state in memory at once, and queues the disk tasks that go with it. A
//! poll hands those out one at a time, and sends no message until the queue is empty.
//!
//! # Invariants
//!
//! - Nothing that a message says can be undone by a crash, since all earlier tasks are done.
//! - No WAL is taken from a peer that acts for a term below the promise.
//! - A diverged tail is truncated before the new history is stored.
//! - The log is never truncated below what the host has applied since this receiver was made.

use std::collections::VecDeque;
use std::time::Instant;

use super::leading::Leading;
use super::link::{Link, Phase};
use super::{Config, Disconnect, Received, Step, Task};
use crate::failover::{Choice, Fence, LogEnd, NodeState, Report, Term};
use crate::level::Positions;
use crate::lsn::Lsn;
use crate::protocol::{Hello, Message, Welcome};
use crate::sender::{Output, SenderMessage};
use crate::text::excerpt;

/// Owns a node's promise, its history and the end of its log. See the [module](super).
///
/// ```
/// # use std::time::Instant;
/// # use syncrep::{Lsn, receiver::*, sender::Output};
/// # use syncrep::failover::*;
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let directory = tempfile::tempdir()?;
/// # let store = FileStore::new(directory.path().join("cluster"));
/// # let record = ClusterRecord::create(&store, "orders", "a".parse()?).await?;
/// let (state, now) = (NodeState::new("a", &record)?, Instant::now());
/// let mut receiver = Receiver::new(state, Lsn::new(100), Config::default());
/// receiver.connect(now)?;
///
/// // It says nothing to the primary until its log is known to be durable.
/// assert!(matches!(receiver.poll(now, Output::Ready), Step::Durably(Task::Truncate(_))));
/// receiver.done();
/// assert!(matches!(receiver.poll(now, Output::Ready), Step::Send(_hello)));
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Receiver {
    config: Config,
    /// This and `end` run ahead of the disk: they are what it will hold once the tasks are done.
    pub(super) state: NodeState,
    /// The end of the log.
    pub(super) end: Lsn,
    /// The last position that is known to be between two records. Replies report no flush beyond
    /// it.
    ///
    /// A new primary removes a record that it has only part of, and writes others in its place. So
    /// a watermark inside a record would vouch for bytes that may still change.
    pub(super) record_end: Lsn,
    /// What must be done, in this order, before any message leaves.
    pub(super) tasks: VecDeque<Task>,
    /// Whether the host has been given the first of the tasks.
    is_task_begun: bool,
    pub(super) confirmed: Lsn,
    pub(super) applied: Lsn,
    link: Option<Link>,
    /// Why the last link ended, until the host has been told.
    disconnect: Option<Disconnect>,
    pub(super) leading: Option<Leading>,
}

impl Receiver {
    /// For a node that has `state` stored, and whose last whole record ends at `end`.
    ///
    /// Its first step truncates there. That removes a torn tail, and syncs whatever a process that
    /// was killed left in the page cache.
    pub fn new(state: NodeState, end: Lsn, config: Config) -> Self {
        Self {
            config,
            state,
            end,
            record_end: end,
            tasks: [Task::Truncate(end)].into(),
            is_task_begun: false,
            confirmed: Lsn::ZERO,
            applied: Lsn::ZERO,
            link: None,
            disconnect: None,
            leading: None,
        }
    }

    /// The node's state, as it will be stored once the pending [tasks](Task) are done.
    pub fn state(&self) -> &NodeState {
        &self.state
    }

    /// How far this node's own durable log is known to be confirmed. No failover can take away a
    /// record that ends at or before it, so those may be applied. It starts at zero, and can be
    /// inside a record of which the rest is on its way.
    pub fn confirmed(&self) -> Lsn {
        self.confirmed
    }

    /// The last position in the log that is known to be the end of a record. It is the last end of
    /// WAL that a primary's message gave, and that the log has reached.
    pub fn record_end(&self) -> Lsn {
        self.record_end
    }

    /// Says that the host has applied the log up to `lsn`, which the next reply reports. The log is
    /// never truncated below it. Positions beyond the log count as its end.
    pub fn applied(&mut self, lsn: Lsn) {
        let end = self.leading.as_ref().map_or(self.end, Leading::wal_end);
        self.applied = self.applied.max(lsn.min(end));
    }

    /// Starts to follow a primary over a new connection. Any earlier connection must be closed.
    ///
    /// # Errors
    ///
    /// If this node is the primary.
    pub fn connect(&mut self, now: Instant) -> Result<(), Disconnect> {
        self.open(Link::new(None, &self.config, now))
    }

    /// Like [`connect`](Self::connect), to the [source](Choice::source) of the log that this node
    /// must have before it can [lead](Self::lead). It ends with [`Disconnect::Fetched`].
    ///
    /// # Errors
    ///
    /// As for [`fence`](Self::fence), or if this node is the primary.
    pub fn fetch(&mut self, choice: &Choice, now: Instant) -> Result<(), Disconnect> {
        self.fence(&choice.fence)?;
        self.open(Link::new(Some(choice.log), &self.config, now))
    }

    fn open(&mut self, link: Link) -> Result<(), Disconnect> {
        self.step_down_if_closed();
        if self.leading.is_some() {
            return Err(Disconnect::Leading);
        }
        (self.link, self.disconnect) = (Some(link), None);
        Ok(())
    }

    /// Says that the host has lost or closed the connection.
    pub fn disconnected(&mut self) {
        (self.link, self.disconnect) = (None, None);
    }

    /// Promises the term of a failover. Answer with the [`report`](Self::report).
    ///
    /// # Errors
    ///
    /// If the node has promised a later term, belongs to another cluster, or leads in this very
    /// term.
    pub fn fence(&mut self, fence: &Fence) -> Result<(), Disconnect> {
        self.check_authority(&fence.cluster, fence.term)?;
        self.promise(fence.term);
        if self.leading.is_some() { Err(Disconnect::Leading) } else { Ok(()) }
    }

    /// Promises `term`, if it is later than any so far. That ends the connection, and the node's
    /// own term if it leads. A primary calls this on learning by any other way that it is deposed.
    pub fn promise(&mut self, term: Term) {
        if term > self.state.promised {
            self.end_link(Disconnect::Promised(term));
            self.step_down();
            self.store(|state| state.promised = term);
        }
    }

    /// What this node holds under its latest promise. `None` until the pending [tasks](Task) are
    /// done, and while it leads.
    pub fn report(&self) -> Option<Report> {
        let NodeState { cluster, name, promised, .. } = self.state.clone();
        let is_rebuilding = self.state.is_rebuilding();
        let fence = Fence { cluster, term: promised };
        self.is_at_rest().then(|| Report { fence, name, log: self.log_end(), is_rebuilding })
    }

    /// Answers a [`Fetch`](Message::Fetch). Once the peer has replied, send it the WAL from the
    /// welcome's start to its end. Stop if a [`Task::Truncate`] comes first.
    ///
    /// # Errors
    ///
    /// Unless this node was fenced for the peer's term, and for no later one.
    pub fn hand_on(&self, hello: &Hello) -> Result<Welcome, Disconnect> {
        self.check_authority(&hello.cluster, hello.promised)?;
        if hello.promised != self.state.promised || !self.is_at_rest() {
            return Err(Disconnect::LogChanged);
        }
        let NodeState { cluster, promised: term, history, .. } = self.state.clone();
        let start = history.common_prefix(self.end, &hello.history, hello.flushed);
        Ok(Welcome { cluster, term, history, start, wal_end: self.end })
    }

    /// Takes a message from the connection. Once that has ended, it is ignored.
    ///
    /// # Errors
    ///
    /// If the connection must end. [`poll`](Self::poll) does not say so again.
    pub fn receive<'a>(
        &mut self,
        message: Message<'a>,
        now: Instant,
    ) -> Result<Received<'a>, Disconnect> {
        let Some(link) = &mut self.link else {
            return self.disconnect.take().map_or(Ok(Received::Nothing), Err);
        };
        link.silence.restart(now);
        let received = match message {
            Message::Refused(reason) => Err(Disconnect::Refused(reason)),
            Message::Welcome(welcome) if link.phase == Phase::AwaitsWelcome => {
                self.welcomed(welcome).map(|()| Received::Nothing)
            }
            Message::Sender(SenderMessage::Wal { start, wal_end, data, .. })
                if link.has_replied() =>
            {
                self.append(start, data).inspect(|_| self.note_published_end(wal_end))
            }
            Message::Sender(SenderMessage::Keepalive { position, reply_requested, .. })
                if matches!(link.phase, Phase::Streaming { .. }) =>
            {
                link.owes_answer |= reply_requested;
                self.expect_at(position).map(|()| Received::Nothing)
            }
            Message::Confirmed(lsn) if matches!(link.phase, Phase::Streaming { .. }) => {
                link.confirmed = link.confirmed.max(lsn);
                Ok(Received::Nothing)
            }
            _ => Err(Disconnect::Unexpected),
        };
        received.inspect_err(|_| self.link = None)
    }

    fn welcomed(&mut self, welcome: Welcome) -> Result<(), Disconnect> {
        let Welcome { cluster, term, history, start, wal_end } = welcome;
        self.check_authority(&cluster, term)?;
        let offered = LogEnd { last_term: history.last_term(wal_end), flushed: wal_end };
        match self.link.as_ref().and_then(|link| link.fetching) {
            Some(chosen) if offered != chosen || term != self.state.promised => {
                return Err(Disconnect::LogChanged);
            }
            None if history.term() != term => return Err(Disconnect::Unexpected),
            _ => {}
        }
        if start != self.state.history.common_prefix(self.end, &history, wal_end) {
            return Err(Disconnect::Unexpected);
        }
        if start < self.applied {
            return Err(Disconnect::BelowApplied { start, applied: self.applied });
        }

        self.store(|state| state.promised = term);
        // Truncate first (rule 6 in docs/failover.md). With the new history and the old tail, a
        // crash would leave a log that claims to have the new term's WAL there.
        self.truncate(start);
        self.store(|state| state.history = history);
        self.link.iter_mut().for_each(|link| link.phase = Phase::Streaming { inherited: wal_end });
        self.note_published_end(wal_end);
        Ok(())
    }

    fn note_published_end(&mut self, wal_end: Lsn) {
        let reached =
            self.link.as_mut().and_then(|link| link.pass_published_ends(wal_end, self.end));
        self.record_end = self.record_end.max(reached.unwrap_or_default());
    }

    fn append<'a>(&mut self, start: Lsn, data: &'a [u8]) -> Result<Received<'a>, Disconnect> {
        self.expect_at(start)?;
        self.end = start.get().checked_add(data.len() as u64).ok_or(Disconnect::Unexpected)?.into();
        // A sync that the host has begun may not cover this WAL.
        let is_only_task_begun = self.is_task_begun && self.tasks.len() == 1;
        if self.tasks.back() != Some(&Task::Sync) || is_only_task_begun {
            self.tasks.push_back(Task::Sync);
        }
        Ok(Received::Wal { start, data })
    }

    fn expect_at(&self, got: Lsn) -> Result<(), Disconnect> {
        if got == self.end { Ok(()) } else { Err(Disconnect::Gap { expected: self.end, got }) }
    }

    /// Refuses a peer of another cluster, or of a term below our promise (rule 1 in
    /// docs/failover.md).
    fn check_authority(&self, cluster: &str, term: Term) -> Result<(), Disconnect> {
        if cluster != self.state.cluster {
            Err(Disconnect::OtherCluster(excerpt(cluster)))
        } else if term < self.state.promised {
            Err(Disconnect::Promised(self.state.promised))
        } else {
            Ok(())
        }
    }

    /// Says that the [task](Step::Durably) from the last poll is done. Without one, it does
    /// nothing.
    pub fn done(&mut self) {
        if std::mem::take(&mut self.is_task_begun) {
            self.tasks.pop_front();
            self.link.iter_mut().for_each(|link| link.was_busy = true);
        }
    }

    /// Says what to do next. Pass in the messages that have arrived first, or they cannot hold off
    /// the timeout. While the node leads, poll when its coordinator closes.
    pub fn poll(&mut self, now: Instant, output: Output) -> Step {
        self.step_down_if_closed();
        if self.tasks.is_empty() {
            self.note_durable_progress();
        }
        if let Some(why) = self.disconnect.take() {
            return Step::Disconnect(why);
        }
        if let Some(task) = self.tasks.front() {
            self.is_task_begun = true;
            return Step::Durably(task.clone());
        }
        match self.leading.as_mut().and_then(Leading::take_mandate) {
            Some(mandate) => Step::Lead(mandate),
            None => self.poll_link(now, output),
        }
    }

    /// Acts on what the log has reached. It is called only when the whole log is durable.
    fn note_durable_progress(&mut self) {
        let Some(Link { phase: Phase::Streaming { inherited }, confirmed, fetching, .. }) =
            self.link
        else {
            return;
        };
        self.confirmed = self.confirmed.max(confirmed.min(self.end));
        if self.end >= inherited {
            if fetching.is_some() {
                self.end_link(Disconnect::Fetched);
            } else if self.state.is_rebuilding() {
                // The node now has all that the primary had when it connected. That includes
                // any WAL that it voted for before it lost its disk.
                self.store(|state| state.rebuilding_since = None);
            }
        }
    }

    fn poll_link(&mut self, now: Instant, output: Output) -> Step {
        let Some(link) = &mut self.link else { return Step::Sleep(None) };
        if std::mem::take(&mut link.was_busy) {
            link.silence.restart(now);
        }
        let (mut message, mut deadline) = (None, link.silence.expires_at());
        match link.phase {
            _ if output == Output::Blocked => {}
            Phase::OwesHello => {
                link.phase = Phase::AwaitsWelcome;
                link.silence.restart(now);
                let NodeState { cluster, name, promised, history, .. } = self.state.clone();
                let hello = Hello { cluster, name, promised, history, flushed: self.end };
                let greeting =
                    if link.fetching.is_some() { Message::Fetch } else { Message::Hello };
                message = Some(greeting(hello));
            }
            Phase::AwaitsWelcome => {}
            Phase::Streaming { .. } => {
                let positions = Positions::new(self.end, self.record_end, self.applied);
                message = link.reply(positions, now).map(Message::Standby);
                deadline = link.next_timer();
            }
        }
        match message {
            Some(message) => Step::Send(message),
            None if deadline.is_some_and(|deadline| now >= deadline) => {
                self.link = None;
                Step::Disconnect(Disconnect::TimedOut)
            }
            None => Step::Sleep(deadline),
        }
    }

    pub(super) fn end_link(&mut self, why: Disconnect) {
        if self.link.take().is_some() {
            self.disconnect = Some(why);
        }
    }

    pub(super) fn store(&mut self, change: impl FnOnce(&mut NodeState)) {
        let before = self.state.clone();
        change(&mut self.state);
        if self.state != before {
            self.tasks.push_back(Task::Store(self.state.clone()));
        }
    }

    pub(super) fn truncate(&mut self, end: Lsn) {
        if end < self.end {
            self.tasks.push_back(Task::Truncate(end));
            (self.end, self.record_end) = (end, self.record_end.min(end));
            // Only after an operator has accepted a loss can this be lower.
            self.confirmed = self.confirmed.min(end);
        }
    }

    pub(super) fn log_end(&self) -> LogEnd {
        LogEnd { last_term: self.state.history.last_term(self.end), flushed: self.end }
    }

    pub(super) fn is_at_rest(&self) -> bool {
        self.tasks.is_empty() && self.leading.is_none()
    }
}
